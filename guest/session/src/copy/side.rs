//! The two ends of a copy, and what kind of memory each is.

use evenbeat_core::device::{DeviceAddr, GpuId, Region};

use crate::buffers::BufferPos;
use crate::error::Error;
use crate::memory::AddressMap;

/// One end of a copy, at the addresses where the program has it.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub(super) region: Region,
    /// `None` for pageable memory.
    pub(super) pos: Option<BufferPos>,
    /// Whether it may be used after the call.
    pub(super) outlives_call: bool,
}

impl Side {
    pub(super) fn pageable(region: Region) -> Self {
        Self { region, pos: None, outlives_call: false }
    }

    /// Where its buffer starts. All pageable memory counts as one buffer, at no address.
    pub(super) fn buffer(&self) -> DeviceAddr {
        self.pos.map(|pos| pos.buffer.extent.addr).unwrap_or_default()
    }

    pub(super) fn is_host(&self) -> bool {
        self.pos.is_none_or(|pos| pos.buffer.kind.is_host())
    }

    /// `None` for host memory.
    pub(super) fn gpu(&self) -> Option<GpuId> {
        self.pos.filter(|_| !self.is_host()).map(|pos| pos.buffer.gpu)
    }
}

impl AddressMap {
    /// Looks a region up, and checks that it fits its buffer.
    pub(super) fn side(&self, region: Region) -> Result<Side, Error> {
        let span = region.span().ok_or(Error::BadRegion)?;
        self.channel.check_not_forked()?;
        match self.locate(region.addr) {
            Some(pos) if span.len > pos.room() => Err(Error::BadRegion),
            Some(pos) => Ok(Side {
                region: Region { addr: pos.addr(), ..region },
                pos: Some(pos),
                outlives_call: true,
            }),
            None if region.addr.0 == 0 || self.is_in_arena(region.addr) => Err(Error::NoBuffer),
            None => Ok(Side::pageable(region)),
        }
    }

    /// The same, for a region that a GPU must be able to reach.
    pub(super) fn gpu_side(&self, region: Region) -> Result<Side, Error> {
        let on_gpu = |pos: BufferPos| self.on_gpu(&pos, pos.buffer.gpu).is_some();
        Some(self.side(region)?).filter(|side| side.pos.is_some_and(on_gpu)).ok_or(Error::NoBuffer)
    }

    /// The GPU that a region is on, or `None` for host memory.
    pub(super) fn gpu_of(&self, region: Region) -> Result<Option<GpuId>, Error> {
        Ok(self.side(region)?.gpu())
    }

    /// The GPU that a region must be on, unless it is empty.
    pub(super) fn home_of(&self, region: Region) -> Result<Option<GpuId>, Error> {
        match region.bytes() {
            0 => Ok(None),
            _ => self.gpu_of(region)?.ok_or(Error::NoBuffer).map(Some),
        }
    }
}

/// Whether a copy has nothing to do. It fails if the two shapes differ.
pub(super) fn is_empty(to: Region, from: Region) -> Result<bool, Error> {
    let shape = |region: Region| [region.width, region.height, region.depth];
    if shape(to) == shape(from) { Ok(to.bytes() == 0) } else { Err(Error::BadRegion) }
}
