//! Allocating GPU memory, and freeing allocations of every kind.

use std::sync::Arc;

use evenbeat_core::device::{DeviceAddr, Extent, GpuId};
use evenbeat_core::order::{EventId, StreamKind};
use evenbeat_core::program::{Notice, Op, Request, StreamId};
use evenbeat_core::share::{ShareAnswer, ShareId, ShareRequest};

use super::address_map::AddressMap;
use super::host::HostMemory;
use super::removal::remove_when_idle;
use crate::arena::take_from_arena;
use crate::buffers::{Buffer, Kind};
use crate::channel::Channel;
use crate::error::{Error, Unsupported, wrong_answer};
use crate::order::{Events, Streams};

/// Allocates GPU memory, and frees it or host memory.
pub struct Memory {
    pub(crate) channel: Arc<Channel>,
    pub(crate) streams: Arc<Streams>,
    pub(crate) events: Arc<Events>,
    pub(crate) addresses: Arc<AddressMap>,
    pub(crate) host_memory: Arc<HostMemory>,
}

impl Memory {
    /// Allocates GPU memory, aligned to 256 bytes, with no round trip to the GPU. `flags` are
    /// kept for [`AddressMap::locate`]. Even an empty allocation has an address of its own.
    pub fn allocate(&self, gpu: GpuId, len: u64, flags: u32) -> Result<DeviceAddr, Error> {
        let len = len.max(1);
        let addr = take_from_arena(&self.channel, gpu, len)?;
        self.addresses.buffers()?.insert(gpu, Extent { addr, len }, Kind::Device, flags);
        Ok(addr)
    }

    /// Waits for all streams that could use it, and frees the allocation of any kind that starts at
    /// an address.
    pub fn free(&self, addr: DeviceAddr) -> Result<(), Error> {
        let kinds = [Kind::Device, Kind::Pinned, Kind::Managed];
        self.release(remove_when_idle(&self.addresses, &self.streams, addr, &kinds)?)
    }

    /// Frees GPU memory once a stream's earlier work is done, without waiting.
    pub fn free_after(&self, stream: StreamId, addr: DeviceAddr) -> Result<(), Error> {
        let mut admitted = self.channel.admit(stream)?;
        self.addresses.buffers()?.remove(addr, &[Kind::Device]).ok_or(Error::NoBuffer)?;
        admitted.append(Op::Free(addr));
        Ok(())
    }

    /// Waits for an event, and frees GPU memory that no work after that event uses.
    pub fn free_at(&self, event: EventId, addr: DeviceAddr) -> Result<(), Error> {
        self.events.synchronize(event)?;
        let buffer =
            self.addresses.buffers()?.remove(addr, &[Kind::Device]).ok_or(Error::NoBuffer)?;
        self.release(buffer)
    }

    /// Frees GPU memory once all work so far on its GPU is done, without waiting.
    pub fn free_soon(&self, addr: DeviceAddr) -> Result<(), Error> {
        let gpu = self.addresses.locate(addr).ok_or(Error::NoBuffer)?.buffer.gpu;
        let points = self.channel.state()?.order.gpu_frontier(gpu);
        // After a fault no stream moves, and the process can go on only once it has freed everything.
        if points.is_empty() {
            let buffer = self.addresses.buffers()?.remove(addr, &[Kind::Device]);
            return self.release(buffer.ok_or(Error::NoBuffer)?);
        }
        let stream = self.streams.create(gpu, StreamKind::NonBlocking)?;
        let waited = points.into_iter().try_for_each(|point| self.streams.follow(stream, point));
        waited.and_then(|()| self.free_after(stream, addr)).and(self.streams.destroy(stream))
    }

    /// Names the allocation that starts at an address, so that the session's other processes can
    /// [import](Self::import) it.
    pub fn export(&self, addr: DeviceAddr) -> Result<ShareId, Error> {
        let is_it = |it: &Buffer| it.kind == Kind::Device && it.extent.addr == addr;
        let buffer = self.addresses.locate(addr).map(|pos| pos.buffer).filter(is_it);
        let Buffer { gpu, extent, .. } = buffer.ok_or(Error::NoBuffer)?;
        let promised = self.channel.state()?.order.stop_promising();
        self.channel.settle(promised.as_slice())?;
        match self.channel.share(ShareRequest::ExportMemory(gpu, extent))? {
            ShareAnswer::Exported(name) => Ok(name),
            _ => Err(wrong_answer()),
        }
    }

    /// Gives this process an exported allocation, at the same address, and says whether it lacked that.
    /// It is freed as any other is, and lasts until every process that has it has freed it or gone.
    pub fn import(&self, name: ShareId) -> Result<(Buffer, bool), Error> {
        self.channel.state()?.order.stop_promising();
        let ShareAnswer::Memory(gpu, extent) =
            self.channel.share(ShareRequest::ImportMemory(name))?
        else {
            return Err(wrong_answer());
        };
        let is_taken = self.addresses.reservation().and_then(|it| it.collision(extent)).is_some();
        let mut buffers = self.addresses.buffers()?;
        let is_new = !is_taken && !buffers.overlaps(extent);
        if is_new {
            buffers.insert(gpu, extent, Kind::Device, 0);
        }
        let pos = buffers.locate(extent.addr).filter(|_| !is_taken);
        drop(buffers);
        if !is_new {
            self.channel.send(&Request::Free(extent.addr));
        }
        Ok((pos.ok_or(Unsupported::SharedAddressTaken)?.buffer, is_new))
    }

    /// The bytes of a GPU's arena that no process has.
    pub fn free_bytes(&self, gpu: GpuId) -> Result<u64, Error> {
        match self.channel.ask(|question| Request::FreeBytes(question, gpu))? {
            Notice::FreeBytes(_, bytes) => Ok(bytes),
            _ => Err(wrong_answer()),
        }
    }

    fn release(&self, buffer: Buffer) -> Result<(), Error> {
        if buffer.kind.is_host() {
            return self.host_memory.release(buffer.extent);
        }
        self.channel.send(&Request::Free(buffer.extent.addr));
        Ok(())
    }
}
