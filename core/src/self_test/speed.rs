//! Times seal and open by the GPU's own timer.

use std::time::Duration;

use super::common::{KEY, NONCE, PATTERN, clear, read};
use crate::device::{
    Builtin, Device, DeviceError, KEY_CELL_BYTES, Key, MAC_BYTES, Queue, Region, SCRATCH_BYTES,
    Tag, TagAt,
};

/// Launches that each time is the mean of.
const ROUNDS: u32 = 20;
/// Three stamps, the tags of progress and of open, and the count of failures.
const REPORT_BYTES: usize = 48;

/// The time of one record, when launches follow each other with no wait between them.
#[derive(Clone, Copy, Debug)]
pub struct CipherTimes {
    /// To seal it.
    pub seal: Duration,
    /// To open it.
    pub open: Duration,
}

/// Times records of `len` bytes on a queue. With no units reserved, that is on the whole GPU.
///
/// It uses twice `len` and 1 MiB at the front of the arena, and 48 bytes of host buffer 0, and
/// leaves both as zeros. It drains the device.
pub fn time_cipher(
    device: &mut dyn Device,
    queue: Queue,
    len: u32,
) -> Result<CipherTimes, DeviceError> {
    let arena = device.info().arena;
    let timer_khz = device.info().timer_khz;
    let slot = (u64::from(len) + MAC_BYTES as u64).next_multiple_of(256);
    let needed = KEY_CELL_BYTES + SCRATCH_BYTES + 256 + 2 * slot;
    if needed > arena.len {
        return Err(DeviceError::Refused(format!("timing needs an arena of {needed} bytes")));
    }
    let cell = arena.addr;
    let nonce = NONCE;
    let scratch = cell.offset(KEY_CELL_BYTES);
    let report = scratch.offset(SCRATCH_BYTES);
    let plain = report.offset(256);
    let sealed = report.offset(256 + slot);
    let after = TagAt { word: report.offset(24), tag: Tag(1) };
    let tag = TagAt { word: report.offset(32), tag: Tag(1) };
    let stamp =
        |index: u64| Builtin::Progress { tag: after, stamp: Some(report.offset(8 * index)) };
    let seal =
        Builtin::Seal { cell, nonce, scratch, after, from: plain, used: len, len, to: sealed };
    let failures = report.offset(40);
    let open = Builtin::Open {
        cell,
        nonce,
        scratch,
        from: sealed,
        used: len,
        len,
        to: plain,
        tag,
        failures,
    };

    clear(device, queue, Region::linear(cell, needed))?;
    device.builtin(queue, &Builtin::InstallKey { cell, key: Key(KEY) })?;
    device.builtin(queue, &Builtin::Fill { to: Region::linear(plain, slot), pattern: PATTERN })?;
    device.builtin(queue, &stamp(0))?;
    for (index, timed) in [(1, &seal), (2, &open)] {
        (0..ROUNDS).try_for_each(|_| device.builtin(queue, timed))?;
        device.builtin(queue, &stamp(index))?;
    }
    let report = read::<REPORT_BYTES>(device, queue, report)?;
    clear(device, queue, Region::linear(cell, needed))?;

    let word = |index: usize| u64::from_le_bytes(report.as_chunks().0[index]);
    if (word(4), word(5)) != (1, 0) {
        return Err(DeviceError::Refused("a record that the GPU sealed would not open".into()));
    }
    let mean = |index: usize| {
        let ticks = word(index).saturating_sub(word(index - 1));
        Duration::from_millis(ticks) / timer_khz.max(1) / ROUNDS
    };
    Ok(CipherTimes { seal: mean(1), open: mean(2) })
}
