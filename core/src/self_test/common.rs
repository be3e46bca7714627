//! What the self-test and the measurement share.

use crate::device::{
    Builtin, Device, DeviceAddr, DeviceError, Direction, Dma, HostBuffer, Nonce, Queue, Region,
};

pub(super) const KEY: [u8; 32] = *b"evenbeat's key for known answers";
pub(super) const NONCE: Nonce = *b"only a test.";
pub(super) const PATTERN: [u8; 4] = *b"beat";

/// Reads GPU memory through host buffer 0, once the device has drained.
pub(super) fn read<const N: usize>(
    device: &mut dyn Device,
    queue: Queue,
    addr: DeviceAddr,
) -> Result<[u8; N], DeviceError> {
    let buffer = HostBuffer(0);
    if device.host_buffer(buffer).len() < N {
        return Err(DeviceError::Refused(format!("host buffer 0 must hold {N} bytes")));
    }
    device.dma(queue, Dma::new(Direction::Down, buffer, addr, N))?;
    device.drain()?;
    let mut bytes = [0; N];
    device.host_buffer(buffer)[..N].swap_with_slice(&mut bytes);
    Ok(bytes)
}

pub(super) fn clear(device: &mut dyn Device, queue: Queue, to: Region) -> Result<(), DeviceError> {
    device.builtin(queue, &Builtin::Fill { to, pattern: [0; 4] })?;
    device.drain()
}
