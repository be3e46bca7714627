//! The first half of freeing a buffer of any kind.

use evenbeat_core::device::DeviceAddr;

use super::address_map::AddressMap;
use crate::buffers::{Buffer, BufferPos, Kind};
use crate::error::Error;
use crate::order::Streams;

/// Waits for all streams that could use the buffer that starts at an address, and takes it out of
/// the table. It must be of one of these kinds.
pub(super) fn remove_when_idle(
    addresses: &AddressMap,
    streams: &Streams,
    addr: DeviceAddr,
    kinds: &[Kind],
) -> Result<Buffer, Error> {
    let fits = |pos: &BufferPos| pos.offset == 0 && kinds.contains(&pos.buffer.kind);
    addresses.channel.check()?;
    let buffer = addresses.locate(addr).filter(fits).ok_or(Error::NoBuffer)?.buffer;
    if buffer.kind.is_host() {
        streams.synchronize_all()
    } else {
        streams.synchronize_gpu(buffer.gpu)
    }?;
    addresses.buffers()?.remove(addr, kinds).ok_or(Error::NoBuffer)
}
