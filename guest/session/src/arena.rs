//! Asks the client for GPU memory, and for addresses for host memory.
//!
//! The client allocates within an arena that the server took at the start, so this never waits for
//! a GPU.

use evenbeat_core::device::{DeviceAddr, Extent, GpuId};
use evenbeat_core::program::{Notice, Request};

use crate::channel::Channel;
use crate::error::{Error, wrong_answer};
use crate::os::address_space::Reservation;

/// What the client aligns allocations to.
pub(crate) const ALIGNMENT: u64 = 256;

/// Allocates GPU memory at addresses where the process has no host memory.
pub(crate) fn take_from_arena(
    channel: &Channel,
    gpu: GpuId,
    len: u64,
) -> Result<DeviceAddr, Error> {
    let ask = |len| ask_arena(channel, gpu, len);
    // What collides with host memory is held until the search is over, and so is the rest of
    // that range, so that the next try lies beyond it.
    let mut held = Vec::new();
    let found = loop {
        let Some(addr) = ask(len)? else { break None };
        let extent = Extent { addr, len: len.next_multiple_of(ALIGNMENT) };
        let Some(taken) = Reservation::current().and_then(|it| it.collision(extent)) else {
            break Some(addr);
        };
        held.push(addr);
        if let rest @ 1.. = taken.end.saturating_sub(addr.0 + extent.len) {
            held.extend(ask(rest)?);
        }
    };
    held.into_iter().for_each(|addr| channel.send(&Request::Free(addr)));
    found.ok_or(Error::OutOfMemory)
}

/// Takes some of the session's addresses for host memory.
pub(crate) fn ask_for_addresses(channel: &Channel, len: u64) -> Result<DeviceAddr, Error> {
    match channel.ask(|question| Request::AllocateAddresses(question, len))? {
        Notice::Allocated(_, addr) => addr.ok_or(Error::OutOfMemory),
        _ => Err(wrong_answer()),
    }
}

/// Allocates GPU memory, if there is room, at addresses that the host's memory may have too.
pub(crate) fn ask_arena(
    channel: &Channel,
    gpu: GpuId,
    len: u64,
) -> Result<Option<DeviceAddr>, Error> {
    match channel.ask(|question| Request::Allocate(question, gpu, len))? {
        Notice::Allocated(_, addr) => Ok(addr),
        _ => Err(wrong_answer()),
    }
}
