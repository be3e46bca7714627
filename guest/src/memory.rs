//! Allocation, on the GPU and on the host.

use std::sync::MutexGuard;

use evenbeat_core::device::{DeviceAddr, Extent, GpuId};
use evenbeat_core::failure::Failure;
use evenbeat_core::order::EventId;
use evenbeat_core::program::{Notice, Op, Request, StreamId};

use crate::address_space::{self, page_bytes};
use crate::buffers::{Buffer, Buffers, Kind, Place, Shadow};
use crate::link::Link;
use crate::{Error, Process, lock};

/// What the client aligns allocations to. A shadow keeps its buffer's alignment up to this.
const ALIGNMENT: u64 = 256;

impl Process {
    /// Allocates GPU memory, aligned to 256 bytes, with no round trip to the GPU. `flags` are
    /// kept for [`locate`](Self::locate). Even an empty allocation has an address of its own.
    pub fn allocate(&self, gpu: GpuId, len: u64, flags: u32) -> Result<DeviceAddr, Error> {
        let len = len.max(1);
        let addr = self.take_from_arena(gpu, len)?;
        self.buffers()?.insert(gpu, Extent { addr, len }, Kind::Device, flags, Some(addr));
        Ok(addr)
    }

    /// Allocates zeroed host memory that copies read and write in stream order. It takes no GPU
    /// memory until a kernel can reach it.
    pub fn allocate_pinned(&self, gpu: GpuId, len: u64, flags: u32) -> Result<DeviceAddr, Error> {
        self.check()?;
        let extent = address_space::map(len.max(1))?;
        self.buffers()?.insert(gpu, extent, Kind::Pinned, flags, None);
        Ok(extent.addr)
    }

    /// Allocates zeroed memory that has one address on the host and on one GPU, and is coherent
    /// between the two.
    pub fn allocate_managed(&self, gpu: GpuId, len: u64, flags: u32) -> Result<DeviceAddr, Error> {
        let reservation = self.reservation.ok_or(Error::Unsupported("managed memory"))?;
        let (len, page) = (len.max(1), page_bytes());
        let pages = len.checked_next_multiple_of(page).ok_or(Error::OutOfMemory)?;
        let allocation = self.take_from_arena(gpu, pages.saturating_add(page - ALIGNMENT))?;
        let extent = Extent { addr: DeviceAddr(allocation.0.next_multiple_of(page)), len };
        // SAFETY: the pages lie within the new allocation, so nothing else has them.
        unsafe { reservation.back(extent, true) }
            // SAFETY: the memory stays until `release`, which ends the sharing first.
            .and_then(|()| unsafe { self.coherence[gpu.index()].share(extent, extent.addr) })
            .inspect_err(|_| self.link.send(&Request::Free(allocation)))?;
        self.buffers()?.insert(gpu, extent, Kind::Managed, flags, Some(allocation));
        Ok(extent.addr)
    }

    /// Gives a module's variable a copy on the host, which is kept coherent with it for as long as
    /// the process lives. No kernel may be using it. The stream is on its GPU.
    pub fn share_variable(&self, stream: StreamId, variable: Extent) -> Result<Extent, Error> {
        let (gpu, mut value) = (stream.gpu(), vec![0; variable.len as usize]);
        self.download(stream, &mut value, variable.addr)?;
        let skipped = variable.addr.0 % ALIGNMENT;
        let host = Extent {
            addr: address_space::map(skipped + variable.len)?.addr.offset(skipped),
            ..variable
        };
        // SAFETY: the memory is new, is as long as the value, and is never unmapped.
        unsafe {
            address_space::pointer(host.addr).copy_from(value.as_ptr(), value.len());
            self.coherence[gpu.index()].share(host, variable.addr)?;
        }
        let mut buffers = self.buffers()?;
        buffers.remove(variable.addr, &[Kind::Global]);
        buffers.insert(gpu, host, Kind::Registered, 0, None);
        buffers.shadow(host.addr, gpu, Shadow { addr: variable.addr, allocation: None });
        Ok(host)
    }

    /// Treats memory of the program's own as pinned.
    ///
    /// # Safety
    ///
    /// The memory stays valid until it is [unregistered](Self::unregister).
    pub unsafe fn register(&self, gpu: GpuId, extent: Extent, flags: u32) -> Result<(), Error> {
        if extent.len == 0 || !address_space::is_mapped(extent) {
            return Err(Error::BadRegion);
        }
        let mut buffers = self.buffers()?;
        if buffers.overlaps(extent) {
            return Err(Error::Registered);
        }
        if self.is_on_gpu(extent.addr) {
            return Err(Error::BadRegion);
        }
        buffers.insert(gpu, extent, Kind::Registered, flags, None);
        Ok(())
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
        self.buffers().ok()?.locate(addr)
    }

    /// Every buffer of this process.
    pub fn all_buffers(&self) -> Result<Vec<Buffer>, Error> {
        Ok(self.buffers()?.iter().copied().collect())
    }

    /// Where a GPU's kernels have a byte, if they can reach it yet.
    pub fn on_gpu(&self, place: &Place, gpu: GpuId) -> Option<DeviceAddr> {
        self.buffers().ok()?.on_gpu(place, gpu)
    }

    /// Where a GPU's kernels have a byte. Host memory gets a shadow there at the first asking, and
    /// is kept coherent from then on. Another GPU's memory is out of reach.
    pub fn reach(&self, place: Place, gpu: GpuId) -> Result<DeviceAddr, Error> {
        if let Some(on_gpu) = self.on_gpu(&place, gpu) {
            return Ok(on_gpu);
        }
        let extent = place.buffer.extent;
        let _alone = lock(&self.shadowing);
        self.locate(extent.addr).filter(|it| it.buffer.kind.is_host()).ok_or(Error::NoBuffer)?;
        if let Some(on_gpu) = self.on_gpu(&place, gpu) {
            return Ok(on_gpu);
        }
        let skipped = extent.addr.0 % ALIGNMENT;
        let allocation = self.take_from_arena(gpu, extent.len + skipped)?;
        let on_gpu = allocation.offset(skipped);
        // SAFETY: the memory stays until `release`, which ends the sharing first.
        unsafe { self.coherence[gpu.index()].share(extent, on_gpu) }
            .inspect_err(|_| self.link.send(&Request::Free(allocation)))?;
        self.buffers()?.shadow(
            extent.addr,
            gpu,
            Shadow { addr: on_gpu, allocation: Some(allocation) },
        );
        Ok(on_gpu.offset(place.offset))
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

    fn take_from_arena(&self, gpu: GpuId, len: u64) -> Result<DeviceAddr, Error> {
        let ask = |len| ask_arena(&self.link, gpu, len);
        // What collides with host memory is held until the search is over, and so is the rest of
        // that range, so that the next try lies beyond it.
        let mut held = Vec::new();
        let found = loop {
            let Some(addr) = ask(len)? else { break None };
            let extent = Extent { addr, len: len.next_multiple_of(ALIGNMENT) };
            let Some(taken) = self.reservation.and_then(|it| it.collision(extent)) else {
                break Some(addr);
            };
            held.push(addr);
            if let rest @ 1.. = taken.end.saturating_sub(addr.0 + extent.len) {
                held.extend(ask(rest)?);
            }
        };
        held.into_iter().for_each(|addr| self.link.send(&Request::Free(addr)));
        found.ok_or(Error::OutOfMemory)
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
        let shadows = self.buffers()?.remove_shadows(buffer.extent.addr);
        for (gpu, shadow) in shadows {
            self.coherence[gpu.index()].unshare(buffer.extent.addr)?;
            shadow.allocation.inspect(|&allocation| self.link.send(&Request::Free(allocation)));
        }
        match (buffer.kind, self.reservation) {
            // SAFETY: the buffer was mapped here, and its last use has settled.
            (Kind::Pinned, _) => unsafe { address_space::unmap(buffer.extent) },
            (Kind::Managed, Some(reservation)) => {
                self.coherence[buffer.gpu.index()].unshare(buffer.extent.addr)?;
                // SAFETY: as above.
                unsafe { reservation.back(buffer.extent, false) }?
            }
            _ => {}
        }
        if let Some(allocation) = buffer.allocation {
            self.link.send(&Request::Free(allocation));
        }
        Ok(())
    }
}

/// Allocates GPU memory, if there is room, at addresses that the host's memory may have too.
pub(crate) fn ask_arena(link: &Link, gpu: GpuId, len: u64) -> Result<Option<DeviceAddr>, Error> {
    match link.ask(|question| Request::Allocate(question, gpu, len))? {
        Notice::Allocated(_, addr) => Ok(addr),
        _ => Err(wrong_answer()),
    }
}

fn wrong_answer() -> Error {
    Failure::Protocol("the client answered another question".into()).into()
}
