//! Streams that write a word of memory, or wait for one.
//!
//! A local GPU waits by spinning. Here a host function polls, and the GPU does not spin.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use evenbeat_core::device::Region;
use evenbeat_guest::{BufferPos, Until};

use crate::abi::Abi;
use crate::ffi::{Handle, Ptr, require};
use crate::runtime::Runtime;
use crate::status::{Error, Result};

const POLL: Duration = Duration::from_millis(1);

pub fn write_value32(
    rt: &'static Runtime,
    stream: Handle,
    ptr: Ptr,
    value: u32,
    _flags: u32,
) -> Result {
    write(rt, stream, ptr, value.into(), 4)
}

pub fn write_value64(
    rt: &'static Runtime,
    stream: Handle,
    ptr: Ptr,
    value: u64,
    _flags: u32,
) -> Result {
    write(rt, stream, ptr, value, 8)
}

pub fn wait_value32(
    rt: &'static Runtime,
    stream: Handle,
    ptr: Ptr,
    value: u32,
    test: u32,
    mask: u32,
) -> Result {
    wait(rt, stream, ptr, 4, condition(rt, 32, test, value.into(), mask.into())?)
}

pub fn wait_value64(
    rt: &'static Runtime,
    stream: Handle,
    ptr: Ptr,
    value: u64,
    test: u32,
    mask: u64,
) -> Result {
    wait(rt, stream, ptr, 8, condition(rt, 64, test, value, mask)?)
}

fn write(rt: &'static Runtime, stream: Handle, ptr: Ptr, value: u64, len: u64) -> Result {
    let pos = word(rt, ptr, len)?;
    let stream = rt.stream(stream)?;
    if pos.buffer.kind.is_host() {
        let ptr = Ptr::from(pos.addr());
        // SAFETY: the word is aligned and in a buffer, and freeing that waits for this stream.
        let store = move || unsafe {
            match len {
                4 => AtomicU32::from_ptr(ptr.raw()).store(value as u32, Ordering::Release),
                _ => AtomicU64::from_ptr(ptr.raw()).store(value, Ordering::Release),
            }
        };
        return Ok(rt.process.streams().call(stream, store)?);
    }
    // The low half goes first, so a counter that grows is never seen ahead of itself.
    for (half, &pattern) in value.to_le_bytes()[..len as usize].as_chunks().0.iter().enumerate() {
        let to = Region::linear(pos.addr().offset(4 * half as u64), 4);
        rt.process.copies().fill(stream, to, pattern, Until::Enqueued)?;
    }
    Ok(())
}

fn wait(
    rt: &'static Runtime,
    stream: Handle,
    ptr: Ptr,
    len: u64,
    holds: impl Fn(u64) -> bool + Send + 'static,
) -> Result {
    let pos = word(rt, ptr, len)?;
    let from = Region::linear(pos.addr(), len);
    let own = rt.device(pos.buffer.gpu).own_stream;
    let read = move || -> Result<u64> {
        let mut value = 0u64;
        let to = Region::linear(Ptr::of(&raw mut value).addr()?, len);
        // SAFETY: `value` has room for the word, and outlives the call.
        unsafe { rt.process.copies().copy(own, to, from, Until::Done) }?;
        Ok(value)
    };
    let poll = move || {
        while read().is_ok_and(|value| !holds(value)) {
            thread::sleep(POLL);
        }
    };
    Ok(rt.process.streams().call(rt.stream(stream)?, poll)?)
}

fn condition(
    rt: &Runtime,
    bits: u32,
    test: u32,
    value: u64,
    mask: u64,
) -> Result<impl Fn(u64) -> bool + Send + use<>> {
    let wraps = rt.abi == Abi::Cuda;
    require(test <= 3)?;
    Ok(move |word: u64| match test {
        0 if wraps => word.wrapping_sub(value) >> (bits - 1) & 1 == 0,
        0 => word & mask >= value,
        1 => word & mask == value,
        2 => word & mask & value != 0,
        _ => !(word | value) & mask != 0,
    })
}

fn word(rt: &Runtime, ptr: Ptr, len: u64) -> Result<BufferPos> {
    let fits = |pos: &BufferPos| pos.room() >= len && pos.addr().0.is_multiple_of(len);
    rt.process.addresses().locate(ptr.addr()?).filter(fits).ok_or(Error::InvalidValue)
}
