//! One block that both sides touch, with its copy and its shadows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::slice;

use evenbeat_core::device::{DeviceAddr, Extent, Patch};

use crate::error::Error;
use crate::host::Block;
use crate::os::address_space::{self, pointer};
use crate::os::maps::{self, FilePages};

pub(super) const LINE: u64 = Patch::LINE as u64;

/// Its *offsets* count from the start of the line that the block starts in. The block, its copy and
/// both shadows have the same alignment within a line.
pub(super) struct Mirror {
    /// Its `used` part is what is kept coherent.
    pub(super) block: Block,
    /// Where the GPU's copy of the block starts.
    pub(super) on_gpu: DeviceAddr,
    /// The GPU's shadow: an allocation, which starts at offset zero.
    pub(super) gpu_shadow: DeviceAddr,
    pub(super) backing: Backing,
    /// The whole pages of the block, if they are private memory.
    pub(super) pages: Option<Extent>,
    /// What other processes could map of it.
    pub(super) file_pages: Vec<FilePages>,
    /// The host's shadow.
    shadow: Extent,
}

/// What holds the GPU's copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Backing {
    /// The GPU had memory for it already.
    Given,
    /// Pages that were moved to the host's addresses.
    Pages,
    /// This allocation, at other addresses.
    Allocation(DeviceAddr),
}

#[derive(Default)]
pub(super) struct Mirrors {
    /// By the host's address.
    all: BTreeMap<DeviceAddr, Mirror>,
    /// From each shadow on the GPU to its block's host address.
    by_shadow: BTreeMap<DeviceAddr, DeviceAddr>,
    /// Room for reading lines, which is kept so that a launch allocates nothing.
    pub(super) spare_lines: Vec<u8>,
}

impl Mirror {
    /// Its shadow holds zeros, and none of the block counts as used yet.
    pub(super) fn new(
        block: Block,
        (on_gpu, backing): (DeviceAddr, Backing),
        gpu_shadow: DeviceAddr,
    ) -> Result<Self, Error> {
        let shadow = address_space::map(shadow_bytes(&block))?;
        let (pages, file_pages) = match block.is_own() {
            true => (Some(address_space::pages_around(block.extent)), Vec::new()),
            false => (maps::private_pages_within(block.extent), maps::shared_within(block.extent)),
        };
        let block = Block { used: 0, ..block };
        Ok(Self { block, on_gpu, gpu_shadow, backing, pages, file_pages, shadow })
    }

    pub(super) fn addr(&self) -> DeviceAddr {
        self.block.extent.addr
    }

    /// The offsets of the part of a range of host addresses that is kept coherent.
    pub(super) fn offsets(&self, host: Extent) -> Range<u64> {
        let used = self.block.used_extent();
        let within = |addr: u64| addr.clamp(used.addr.0, used.addr.0 + used.len) - self.host(0).0;
        within(host.addr.0)..within(host.addr.0 + host.len)
    }

    pub(super) fn host(&self, offset: u64) -> DeviceAddr {
        DeviceAddr(self.addr().0 / LINE * LINE + offset)
    }

    pub(super) fn gpu(&self, offset: u64) -> DeviceAddr {
        DeviceAddr(self.on_gpu.0 / LINE * LINE + offset)
    }

    /// The offset of one of its patches.
    pub(super) fn offset_of(&self, patch: &Patch) -> u64 {
        patch.shadow.0 - self.gpu_shadow.0
    }

    pub(super) fn shadow(&self) -> &[u8] {
        // SAFETY: the mapping is the mirror's, and only `shadow_mut` writes it.
        unsafe { slice::from_raw_parts(pointer(self.shadow.addr), self.shadow.len as usize) }
    }

    pub(super) fn shadow_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. An upload may still read it, and its bytes are then sent again.
        unsafe { slice::from_raw_parts_mut(pointer(self.shadow.addr), self.shadow.len as usize) }
    }

    /// The shadow's words under one of its patches.
    pub(super) fn shadow_words(&self, patch: &Patch) -> &[[u8; 8]] {
        self.shadow()[self.offset_of(patch) as usize..][..Patch::LINE].as_chunks().0
    }

    /// Reads the whole lines around some offsets, if the host's bytes there differ from the shadow.
    /// The rest of those lines is the shadow's. Memory that the program has unmapped has no
    /// changes.
    pub(super) fn read_changed(&self, offsets: Range<u64>, lines: &mut Vec<u8>) -> bool {
        let from = self.host(offsets.start);
        let first = (offsets.start / LINE * LINE) as usize;
        let known = &self.shadow()[offsets.start as usize..offsets.end as usize];
        // SAFETY: our own blocks stay mapped. The program may be writing, so they are only compared
        // and copied.
        let differs = || unsafe {
            libc::memcmp(pointer(from).cast(), known.as_ptr().cast(), known.len()) != 0
        };
        if self.block.is_own() && !differs() {
            return false;
        }
        self.shadow()[first..offsets.end.next_multiple_of(LINE) as usize].clone_into(lines);
        let room = &mut lines[offsets.start as usize - first..][..known.len()];
        match self.block.is_own() {
            // SAFETY: as above.
            true => unsafe { pointer(from).copy_to_nonoverlapping(room.as_mut_ptr(), room.len()) },
            false => _ = address_space::read_if_mapped(from, room),
        }
        room != known
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        // SAFETY: a mirror goes only after its transfers have settled or the session has failed.
        unsafe { address_space::unmap(self.shadow) };
    }
}

impl Mirrors {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn insert(&mut self, mirror: Mirror) {
        self.by_shadow.insert(mirror.gpu_shadow, mirror.addr());
        self.all.insert(mirror.addr(), mirror);
    }

    pub(super) fn remove(&mut self, block: DeviceAddr) -> Option<Mirror> {
        self.all.remove(&block).inspect(|mirror| _ = self.by_shadow.remove(&mirror.gpu_shadow))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Mirror> {
        self.all.values()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Mirror> {
        self.all.values_mut()
    }

    pub(super) fn get_mut(&mut self, block: DeviceAddr) -> Option<&mut Mirror> {
        self.all.get_mut(&block)
    }

    /// The one that a host address lies in.
    pub(super) fn at(&self, addr: DeviceAddr) -> Option<&Mirror> {
        let (_, mirror) = self.all.range(..=addr).next_back()?;
        mirror.block.extent.contains(Extent { addr, len: 1 }).then_some(mirror)
    }

    /// The one that has a whole line of its shadow where a patch says.
    pub(super) fn of(&self, patch: &Patch) -> Option<&Mirror> {
        let (_, block) = self.by_shadow.range(..=patch.shadow).next_back()?;
        let mirror = self.all.get(block)?;
        let offset = mirror.offset_of(patch);
        (offset.is_multiple_of(LINE) && offset < mirror.shadow.len).then_some(mirror)
    }

    pub(super) fn of_mut(&mut self, patch: &Patch) -> Option<&mut Mirror> {
        let block = self.of(patch)?.addr();
        self.get_mut(block)
    }
}

/// The size of each shadow of a block: its whole lines.
pub(super) fn shadow_bytes(block: &Block) -> u64 {
    (block.extent.addr.0 % LINE + block.extent.len).next_multiple_of(LINE)
}
