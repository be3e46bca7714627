//! Allocation on the GPU, and the end of every kind of buffer.

use std::sync::MutexGuard;

use evenbeat_core::device::{DeviceAddr, Extent, GpuId};
use evenbeat_core::failure::Failure;
use evenbeat_core::order::EventId;
use evenbeat_core::program::{Notice, Op, Request, StreamId};

use crate::address_space::Reservation;
use crate::buffers::{Buffer, Buffers, Kind, Place};
use crate::link::Link;
use crate::{Error, Process, lock};

/// What the client aligns allocations to.
pub(crate) const ALIGNMENT: u64 = 256;

impl Process {
    /// Allocates GPU memory, aligned to 256 bytes, with no round trip to the GPU. `flags` are
    /// kept for [`locate`](Self::locate). Even an empty allocation has an address of its own.
    pub fn allocate(&self, gpu: GpuId, len: u64, flags: u32) -> Result<DeviceAddr, Error> {
        let len = len.max(1);
        let addr = take_from_arena(&self.link, gpu, len)?;
        self.buffers()?.insert(gpu, Extent { addr, len }, Kind::Device, flags);
        Ok(addr)
    }

    /// Waits for all streams, and forgets the registered memory that starts at an address.
    pub fn unregister(&self, addr: DeviceAddr) -> Result<(), Error> {
        self.remove(addr, &[Kind::Registered])
    }

    /// Waits for all streams that can use it, and frees the allocation of any kind that starts at an address.
    pub fn free(&self, addr: DeviceAddr) -> Result<(), Error> {
        self.remove(addr, &[Kind::Device, Kind::Pinned, Kind::Managed])
    }

    /// Frees GPU memory once a stream's earlier work is done, without waiting.
    pub fn free_after(&self, stream: StreamId, addr: DeviceAddr) -> Result<(), Error> {
        let mut admitted = self.link.admit(stream)?;
        self.buffers()?.remove(addr, &[Kind::Device]).ok_or(Error::NoBuffer)?;
        admitted.append(Op::Free(addr));
        Ok(())
    }

    /// Waits for an event, and frees GPU memory that no work after that event uses.
    pub fn free_at(&self, event: EventId, addr: DeviceAddr) -> Result<(), Error> {
        self.synchronize_event(event)?;
        let buffer = self.buffers()?.remove(addr, &[Kind::Device]).ok_or(Error::NoBuffer)?;
        self.release(buffer)
    }

    /// The bytes of a GPU's arena that no process has.
    pub fn free_bytes(&self, gpu: GpuId) -> Result<u64, Error> {
        match self.link.ask(|question| Request::FreeBytes(question, gpu))? {
            Notice::FreeBytes(_, bytes) => Ok(bytes),
            _ => Err(wrong_answer()),
        }
    }

    /// The buffer that an address of either side lies in.
    pub fn locate(&self, addr: DeviceAddr) -> Option<Place> {
        let buffers = self.buffers().ok()?;
        buffers.locate(addr).or_else(|| buffers.locate(lock(&self.host.blocks).on_host(addr)?))
    }

    /// Every buffer of this process.
    pub fn all_buffers(&self) -> Result<Vec<Buffer>, Error> {
        Ok(self.buffers()?.iter().copied().collect())
    }

    /// Taken after the link's state, where both are.
    pub(crate) fn buffers(&self) -> Result<MutexGuard<'_, Buffers>, Error> {
        self.link.socket.get()?;
        Ok(lock(&self.buffers))
    }

    /// Whether an address is one of an arena's, allocated or not, and so no host memory.
    pub(crate) fn is_on_gpu(&self, addr: DeviceAddr) -> bool {
        self.reservation.is_some_and(|it| it.is_clear(Extent { addr, len: 1 }))
    }

    fn remove(&self, addr: DeviceAddr, kinds: &[Kind]) -> Result<(), Error> {
        let fits = |place: &Place| place.offset == 0 && kinds.contains(&place.buffer.kind);
        self.check()?;
        let buffer = self.locate(addr).filter(fits).ok_or(Error::NoBuffer)?.buffer;
        if buffer.kind.is_host() { self.synchronize() } else { self.synchronize_gpu(buffer.gpu) }?;
        let buffer = self.buffers()?.remove(addr, kinds).ok_or(Error::NoBuffer)?;
        self.release(buffer)
    }

    fn release(&self, buffer: Buffer) -> Result<(), Error> {
        if buffer.kind.is_host() {
            return self.release_host(buffer.extent);
        }
        self.link.send(&Request::Free(buffer.extent.addr));
        Ok(())
    }
}

/// Allocates GPU memory at addresses where the process has no host memory.
pub(crate) fn take_from_arena(link: &Link, gpu: GpuId, len: u64) -> Result<DeviceAddr, Error> {
    let ask = |len| ask_arena(link, gpu, len);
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
    held.into_iter().for_each(|addr| link.send(&Request::Free(addr)));
    found.ok_or(Error::OutOfMemory)
}

/// Takes some of the session's addresses for host memory.
pub(crate) fn ask_for_addresses(link: &Link, len: u64) -> Result<DeviceAddr, Error> {
    match link.ask(|question| Request::AllocateAddresses(question, len))? {
        Notice::Allocated(_, addr) => addr.ok_or(Error::OutOfMemory),
        _ => Err(wrong_answer()),
    }
}

/// Allocates GPU memory, if there is room, at addresses that the host's memory may have too.
pub(crate) fn ask_arena(link: &Link, gpu: GpuId, len: u64) -> Result<Option<DeviceAddr>, Error> {
    match link.ask(|question| Request::Allocate(question, gpu, len))? {
        Notice::Allocated(_, addr) => Ok(addr),
        _ => Err(wrong_answer()),
    }
}

pub(crate) fn wrong_answer() -> Error {
    Failure::Protocol("the client answered another question".into()).into()
}
