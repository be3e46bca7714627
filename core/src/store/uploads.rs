//! Moves kept uploads between a store's packs and the arena. The GPU does the cipher's work, so the
//! host sees only ciphertext.
//!
//! Both ways run outside the schedule: before a session's start, and after its end. The calls on the
//! device follow from the padded sizes alone.

use std::io::{Read, Write};

use super::entry::{Entry, Kind, Place};
use super::keys::StoreKeys;
use super::manifest::Pack;
use super::padding::BLOCK_BYTES;
use super::version::{Disk, Miss, SaveError, Summary, Version};
use super::workspace::Workspace;
use crate::device::{
    Builtin, Device, DeviceAddr, DeviceError, Direction, Dma, Extent, HostBuffer, KEY_CELL_BYTES,
    Key, MAC_BYTES, Queue, Region, SCRATCH_BYTES, Setup, Tag, TagAt,
};
use crate::keys::{Cipher, nonce};
use crate::limits::PIECE_BYTES;

const QUEUE: Queue = Queue::Pipeline(0);
/// Blocks in one DMA, and pieces that are checked between two waits.
const BATCH_BLOCKS: u64 = 16;
const BATCH_PIECES: usize = 64;
const SEALED_BLOCK_BYTES: u64 = BLOCK_BYTES + MAC_BYTES as u64;
const ALIGNMENT: u64 = 256;

/// Where each part lies in the staging memory. The three words are a tag that a seal reads, one that
/// an open writes, and the count of failures.
const SCRATCH: u64 = KEY_CELL_BYTES;
const WORDS: u64 = SCRATCH + SCRATCH_BYTES;
const MACS: u64 = WORDS + ALIGNMENT;
const ZEROS: u64 = MACS + (BATCH_PIECES * MAC_BYTES) as u64;
const PLAIN: u64 = ZEROS + BLOCK_BYTES;
const SEALED: u64 = PLAIN + BLOCK_BYTES;
const STAGING_BYTES: u64 = SEALED + BATCH_BLOCKS * SEALED_BLOCK_BYTES;

/// Where a store's bytes lie in an arena. They run down from its top, and the program's allocations
/// run up from its bottom, so either can have what the other leaves.
#[derive(Clone, Copy, Debug)]
pub struct Area {
    top: u64,
    /// The whole blocks that fit.
    blocks: u64,
}

/// The private memory and the host buffer through which packs pass.
#[derive(Clone, Copy, Debug)]
pub struct Staging {
    offset: u64,
    buffer: HostBuffer,
}

/// A client's store of uploads for one GPU, as one session has opened it.
pub struct UploadStore {
    version: Version,
    staging: Staging,
}

/// A device, with the addresses that these calls use.
struct Gpu<'a> {
    device: &'a mut dyn Device,
    area: Area,
    base: DeviceAddr,
    buffer: HostBuffer,
}

impl Area {
    /// One block is left above it, since a seal reads as far for a short piece as for a whole one.
    pub fn of(arena: Extent) -> Self {
        let end = arena.addr.0.saturating_add(arena.len) / ALIGNMENT * ALIGNMENT;
        let top = end.saturating_sub(BLOCK_BYTES);
        Self { top, blocks: top.saturating_sub(arena.addr.0) / BLOCK_BYTES }
    }

    /// That block.
    pub(crate) fn margin(self) -> Extent {
        Extent { addr: DeviceAddr(self.top), len: BLOCK_BYTES }
    }

    /// One of the store's blocks, if the arena reaches so far.
    pub(crate) fn block(self, number: u64) -> Option<Extent> {
        let addr = (number < self.blocks).then(|| self.top - (number + 1) * BLOCK_BYTES)?;
        Some(Extent { addr: DeviceAddr(addr), len: BLOCK_BYTES })
    }

    /// The first offset after a piece at which the next can lie.
    pub(crate) fn after(place: Place) -> u64 {
        place.end().checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX)
    }

    /// The address of a piece, if the arena reaches so far.
    pub fn address(self, place: Place) -> Option<DeviceAddr> {
        let depth = Self::after(place);
        (depth <= self.blocks * BLOCK_BYTES).then(|| DeviceAddr(self.top - depth))
    }
}

impl Staging {
    /// Adds it to what a device is to be opened with.
    pub fn add_to(setup: &mut Setup) -> Self {
        let offset = setup.private_bytes.next_multiple_of(ALIGNMENT);
        setup.private_bytes = offset + STAGING_BYTES;
        setup.host_buffers.push((BATCH_BLOCKS * SEALED_BLOCK_BYTES) as usize);
        Self { offset, buffer: HostBuffer(setup.host_buffers.len() as u32 - 1) }
    }

    fn on(self, device: &mut dyn Device) -> Gpu<'_> {
        let area = Area::of(device.info().arena);
        Gpu { area, base: device.private_memory().offset(self.offset), buffer: self.buffer, device }
    }
}

impl UploadStore {
    /// Brings all of a store to an idle GPU, and its table to a workspace. Its files may take `limit`
    /// bytes. What the arena has no room for is only verified.
    pub fn open<C: Cipher>(
        disk: &dyn Disk,
        (keys, limit): (StoreKeys, u64),
        workspace: &Workspace,
        (device, staging): (&mut dyn Device, Staging),
    ) -> Self {
        let mut gpu = staging.on(device);
        let open = |pack: &Pack, base, file: &mut dyn Read| gpu.open_pack(pack, base, file);
        let version = Version::open::<C>(disk, (Kind::Uploads, keys, limit), workspace, open);
        Self { version, staging }
    }

    /// What the client is told.
    pub fn summary(&self) -> Summary {
        self.version.summary
    }

    /// Writes the next version, if the session has added anything. It waits for the program's kernels,
    /// and calls `on_step` every few milliseconds after that.
    pub fn save<C: Cipher>(
        self,
        disk: &dyn Disk,
        workspace: &Workspace,
        device: &mut dyn Device,
        on_step: &dyn Fn(),
    ) -> Result<(), SaveError> {
        let Self { version, staging } = self;
        let mut gpu = staging.on(device);
        let Summary { slots, bytes: base, .. } = version.summary;
        let mut additions = version.additions(&workspace.entries(Kind::Uploads)?);
        // The client empties the first slot whose memory it has given to the program.
        let is_kept = |entry: &&Entry| {
            let place = Place { at: base + entry.place.at, ..entry.place };
            (1..=PIECE_BYTES).contains(&(place.len as usize)) && gpu.area.address(place).is_some()
        };
        additions.truncate(additions.iter().take_while(is_kept).count());
        if additions.is_empty() {
            return Ok(());
        }
        let check = version.keys.check.clone();
        version.save::<C>(disk, &[], additions, |pack, file| {
            gpu.device.drain()?;
            gpu.seal_pack(pack, base, file, on_step)?;
            Ok(gpu.check(&mut pack.entries, (slots, base), check, on_step)?)
        })
    }
}

impl From<DeviceError> for Miss {
    fn from(_: DeviceError) -> Self {
        Self::Unreadable
    }
}

impl Gpu<'_> {
    fn open_pack(&mut self, pack: &Pack, base: u64, file: &mut dyn Read) -> Result<(), Miss> {
        self.run(&Builtin::InstallKey { cell: self.base, key: pack.key.clone() })?;
        for (first, count) in batches(pack) {
            let len = (count * SEALED_BLOCK_BYTES) as usize;
            file.read_exact(&mut self.device.host_buffer(self.buffer)[..len])?;
            self.dma(Direction::Up, SEALED, len)?;
            for index in 0..count {
                let block = self.area.block(base / BLOCK_BYTES + first + index);
                self.run(&Builtin::Open {
                    cell: self.base,
                    nonce: nonce(first + index),
                    scratch: self.at(SCRATCH),
                    from: self.at(SEALED + index * SEALED_BLOCK_BYTES),
                    used: BLOCK_BYTES as u32,
                    len: BLOCK_BYTES as u32,
                    to: block.map_or(self.at(PLAIN), |block| block.addr),
                    tag: TagAt { word: self.at(WORDS + 8), tag: Tag(0) },
                    failures: self.at(WORDS + 16),
                })?;
            }
            self.device.drain()?;
        }
        if self.fetch(WORDS + 16, 8)? == [0; 8] { Ok(()) } else { Err(Miss::Damaged) }
    }

    /// Each block is copied first, since the memory of its padding may be the program's.
    fn seal_pack(
        &mut self,
        pack: &Pack,
        base: u64,
        file: &mut dyn Write,
        on_step: &dyn Fn(),
    ) -> Result<(), SaveError> {
        let end = pack.entries.iter().map(|entry| Area::after(entry.place)).max().unwrap_or(0);
        self.run(&Builtin::InstallKey { cell: self.base, key: pack.key.clone() })?;
        for (first, count) in batches(pack) {
            for index in 0..count {
                let number = first + index;
                let used = end.saturating_sub(number * BLOCK_BYTES).min(BLOCK_BYTES);
                let block = self.area.block(base / BLOCK_BYTES + number).filter(|_| used > 0);
                let (from, skip) =
                    block.map_or((self.at(ZEROS), 0), |block| (block.addr, BLOCK_BYTES - used));
                let to = Region::linear(self.at(PLAIN), BLOCK_BYTES);
                self.run(&Builtin::Fill { to, pattern: [0; 4] })?;
                self.copy(from.offset(skip), PLAIN + skip, BLOCK_BYTES - skip)?;
                let sizes = [BLOCK_BYTES as u32; 2];
                self.seal(number, self.at(PLAIN), sizes, SEALED + index * SEALED_BLOCK_BYTES)?;
            }
            file.write_all(self.fetch(SEALED, (count * SEALED_BLOCK_BYTES) as usize)?)?;
            on_step();
        }
        Ok(())
    }

    /// Empties the slots of the pieces that are not as the client sent them. An upload may have been
    /// cut off, or a kernel may have written out of its bounds, and a later session must not inherit that.
    fn check(
        &mut self,
        entries: &mut [Entry],
        (first_slot, base): (u32, u64),
        key: Key,
        on_step: &dyn Fn(),
    ) -> Result<(), DeviceError> {
        self.run(&Builtin::InstallKey { cell: self.base, key })?;
        let mut slots = u64::from(first_slot)..;
        for batch in entries.chunks_mut(BATCH_PIECES) {
            for ((index, entry), slot) in (0..).zip(&*batch).zip(&mut slots) {
                let place = Place { at: base + entry.place.at, ..entry.place };
                let from = self.area.address(place).filter(|_| !entry.is_empty());
                let sizes = [place.len, PIECE_BYTES as u32];
                self.seal(slot, from.unwrap_or(self.at(ZEROS)), sizes, SEALED)?;
                let mac = self.at(SEALED + u64::from(place.len));
                self.copy(mac, MACS + index * MAC_BYTES as u64, MAC_BYTES as u64)?;
            }
            let (macs, _) = self.fetch(MACS, BATCH_PIECES * MAC_BYTES)?.as_chunks::<MAC_BYTES>();
            for (entry, mac) in batch.iter_mut().zip(macs) {
                let is_right = std::mem::take(&mut entry.extra).starts_with(mac);
                *entry = if is_right { *entry } else { Entry::default() };
            }
            on_step();
        }
        Ok(())
    }

    fn seal(
        &mut self,
        counter: u64,
        from: DeviceAddr,
        [used, len]: [u32; 2],
        to: u64,
    ) -> Result<(), DeviceError> {
        self.run(&Builtin::Seal {
            cell: self.base,
            nonce: nonce(counter),
            scratch: self.at(SCRATCH),
            after: TagAt { word: self.at(WORDS), tag: Tag(0) },
            from,
            used,
            len,
            to: self.at(to),
        })
    }

    fn copy(&mut self, from: DeviceAddr, to: u64, len: u64) -> Result<(), DeviceError> {
        let [from, to] = [from, self.at(to)].map(|addr| Region::linear(addr, len));
        self.run(&Builtin::Copy { from, to })
    }

    /// Reads some of the staging memory, once all earlier work is done.
    fn fetch(&mut self, from: u64, len: usize) -> Result<&[u8], DeviceError> {
        self.dma(Direction::Down, from, len)?;
        self.device.drain()?;
        Ok(&self.device.host_buffer(self.buffer)[..len])
    }

    fn dma(&mut self, direction: Direction, at: u64, len: usize) -> Result<(), DeviceError> {
        self.device.dma(QUEUE, Dma::new(direction, self.buffer, self.at(at), len))
    }

    fn run(&mut self, kernel: &Builtin) -> Result<(), DeviceError> {
        self.device.builtin(QUEUE, kernel)
    }

    fn at(&self, offset: u64) -> DeviceAddr {
        self.base.offset(offset)
    }
}

/// The first block of each of a pack's batches, and how many it has.
fn batches(pack: &Pack) -> impl Iterator<Item = (u64, u64)> {
    let blocks = pack.label.blocks();
    let firsts = (0..blocks).step_by(BATCH_BLOCKS as usize);
    firsts.map(move |first| (first, BATCH_BLOCKS.min(blocks - first)))
}
