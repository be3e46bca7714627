//! Looking up addresses.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use evenbeat_core::device::{DeviceAddr, Extent, GpuId, Region};
use evenbeat_core::program::VIRTUAL_ADDRESSES;

use crate::access::Access;
use crate::buffers::{Buffer, BufferPos, Buffers};
use crate::channel::Channel;
use crate::error::Error;
use crate::host::HostState;
use crate::os::address_space::{Reservation, is_mapped, pages_around};
use crate::os::lock;

/// Says what an address is: which buffer it lies in, and where each GPU has it.
pub struct AddressMap {
    pub(crate) channel: Arc<Channel>,
    pub(crate) host: Arc<HostState>,
    pub(crate) table: Arc<Mutex<Buffers>>,
    pub(crate) reservation: OnceLock<&'static Reservation>,
}

impl AddressMap {
    /// The buffer that an address lies in, on the host or on a GPU.
    pub fn locate(&self, addr: DeviceAddr) -> Option<BufferPos> {
        let buffers = self.buffers().ok()?;
        buffers.locate(addr).or_else(|| buffers.locate(lock(&self.host.blocks).on_host(addr)?))
    }

    /// Every buffer of this process.
    pub fn all_buffers(&self) -> Result<Vec<Buffer>, Error> {
        Ok(self.buffers()?.iter().copied().collect())
    }

    /// Where a GPU's kernels have a byte, if they can reach it yet.
    pub fn on_gpu(&self, pos: &BufferPos, gpu: GpuId) -> Option<DeviceAddr> {
        self.channel.check_not_forked().ok()?;
        match pos.buffer.kind.is_host() {
            true => lock(&self.host.blocks).on_gpu(pos.addr(), gpu),
            false => (pos.buffer.gpu == gpu).then(|| pos.addr()),
        }
    }

    /// Whether an address is in no buffer, no arena and none of the host's memory.
    pub fn is_unknown(&self, addr: DeviceAddr) -> bool {
        self.locate(addr).is_none()
            && !self.is_in_arena(addr)
            && !is_mapped(pages_around(Extent { addr, len: 1 }))
    }

    /// What the program may do with a byte of a buffer.
    pub fn access(&self, addr: DeviceAddr) -> Access {
        self.buffers().map_or(Access::None, |buffers| buffers.access.at(addr))
    }

    /// Fails unless the program has given all of a region some access.
    pub(crate) fn check_access(&self, region: Region, needed: Access) -> Result<(), Error> {
        let lack = self.buffers()?.access.lack(region, needed);
        lack.map_or(Ok(()), |(addr, access)| Err(Error::NoAccess(addr, access)))
    }

    /// The table. A thread that needs the channel's state too takes that first.
    pub(crate) fn buffers(&self) -> Result<MutexGuard<'_, Buffers>, Error> {
        self.channel.check_not_forked()?;
        Ok(lock(&self.table))
    }

    /// Whether an address belongs to an arena or can be reserved, in use or not, and so is no host memory.
    pub(crate) fn is_in_arena(&self, addr: DeviceAddr) -> bool {
        let byte = Extent { addr, len: 1 };
        self.reservation().is_some_and(|it| it.is_clear(byte))
            || VIRTUAL_ADDRESSES.contains(byte) && !is_mapped(pages_around(byte))
    }

    /// The arenas' addresses, if the process has reserved them.
    pub(crate) fn reservation(&self) -> Option<&'static Reservation> {
        self.reservation.get().copied()
    }
}
