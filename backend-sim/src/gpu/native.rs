//! DMA, and our own kernels as native code. Both run a chunk at a time.

use std::ops::Range;

use evenbeat_core::device::{
    Builtin, DeviceAddr, Direction, Dma, Extent, Fence, KEY_CELL_BYTES, MAC_BYTES, Operation,
    Patch, Reduce, Reduction, Region, ScanEntry, TagAt,
};
use evenbeat_core::failure::FaultKind;

use super::changes;
use super::gcm::Gcm;
use super::hardware::Hardware;
use super::model::{CHUNK_BYTES, Cost};
use crate::arch::TIMER_KHZ;
use crate::{Fault, Memory};

/// The most rows of a region in one turn.
const CHUNK_ROWS: u64 = 256;
const PATCH_BYTES: u64 = Patch::BYTES as u64;

pub struct NativeJob {
    kind: Kind,
    /// Bytes moved so far.
    done: u64,
    finished: bool,
    gcm: Option<Box<Gcm>>,
    /// The changed lines that a scan has found.
    found: u32,
}

enum Kind {
    Dma(Dma),
    Builtin(Builtin),
    /// Notes the time for a fence, or does nothing.
    Marker(Option<Fence>),
}

impl NativeJob {
    pub fn dma(dma: Dma) -> Self {
        Self::new(Kind::Dma(dma))
    }

    pub fn builtin(kernel: Builtin) -> Self {
        Self::new(Kind::Builtin(kernel))
    }

    pub fn marker(timed: Option<Fence>) -> Self {
        Self::new(Kind::Marker(timed))
    }

    fn new(kind: Kind) -> Self {
        Self { kind, done: 0, finished: false, gcm: None, found: 0 }
    }

    pub fn finished(&self) -> bool {
        self.finished
    }

    pub fn turn(&mut self, on: &mut Hardware, now: u64) -> Result<Cost, Fault> {
        let (total, width) = self.kind.size();
        let most = match self.kind {
            // No kernel runs during a turn.
            Kind::Builtin(ref kernel) if kernel.preempts() => total,
            // A real GPU writes these too close together for a kernel to see a part.
            Kind::Builtin(Builtin::Patch(_)) => Patch::AT_ONCE as u64 * PATCH_BYTES,
            _ => CHUNK_BYTES.min(width.saturating_mul(CHUNK_ROWS)),
        };
        let len = (total - self.done).min(most);
        let mut chunk = Chunk {
            memory: &mut on.machine.memory,
            at: self.done,
            len: len as usize,
            bytes: Vec::new(),
            last: self.done + len == total,
        };
        match &self.kind {
            Kind::Dma(dma) => chunk.dma(dma, on.buffers.bytes(dma.buffer)),
            Kind::Builtin(kernel) => chunk.builtin(kernel, &mut self.gcm, &mut self.found, now),
            Kind::Marker(timed) => {
                timed.iter().for_each(|fence| on.fence_times[fence.0 as usize] = timer(now));
                Ok(())
            }
        }
        .map_err(|fault| fault.within(self.kind.name()))?;
        self.done += len;
        self.finished = chunk.last;
        Ok(match self.gcm {
            Some(_) => Cost::ciphering(len),
            None => Cost::moving(len, len.div_ceil(width.max(1))),
        })
    }
}

impl Kind {
    /// The bytes that it moves, and how many of them lie together.
    fn size(&self) -> (u64, u64) {
        match *self {
            Self::Dma(dma) => (dma.region.bytes(), dma.region.width),
            Self::Marker(_) => (0, 0),
            Self::Builtin(ref kernel) => match *kernel {
                Builtin::NoOp | Builtin::Progress { .. } | Builtin::InstallKey { .. } => (0, 0),
                Builtin::Seal { len, .. } | Builtin::Open { len, .. } => (len.into(), u64::MAX),
                Builtin::CopyIn { to: region, len, .. }
                | Builtin::CopyOut { from: region, len, .. } => (len, region.width),
                Builtin::Copy { to, .. } | Builtin::Fill { to, .. } => (to.bytes(), to.width),
                Builtin::Patch(patches) => (u64::from(patches.count) * PATCH_BYTES, PATCH_BYTES),
                Builtin::Scan { scan, .. } => (u64::from(scan.tiles) * ScanEntry::TILE, u64::MAX),
                Builtin::Snapshot(_) | Builtin::Announce { .. } => (0, 0),
                Builtin::Reduce(it) => {
                    (it.count.saturating_mul(it.reduction.element.bytes()), u64::MAX)
                }
            },
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Dma(_) => "DMA",
            Self::Marker(_) => "fence",
            Self::Builtin(Builtin::NoOp) => "kernel no_op",
            Self::Builtin(Builtin::Progress { .. }) => "kernel progress",
            Self::Builtin(Builtin::InstallKey { .. }) => "kernel install_key",
            Self::Builtin(Builtin::Seal { .. }) => "kernel seal",
            Self::Builtin(Builtin::Open { .. }) => "kernel open",
            Self::Builtin(Builtin::CopyIn { .. }) => "kernel copy_in",
            Self::Builtin(Builtin::CopyOut { .. }) => "kernel copy_out",
            Self::Builtin(Builtin::Copy { .. }) => "kernel copy",
            Self::Builtin(Builtin::Fill { .. }) => "kernel fill",
            Self::Builtin(Builtin::Patch(_)) => "kernel patch",
            Self::Builtin(Builtin::Scan { .. }) => "kernel scan",
            Self::Builtin(Builtin::Snapshot(_)) => "kernel snapshot",
            Self::Builtin(Builtin::Reduce(_)) => "kernel reduce",
            Self::Builtin(Builtin::Announce { .. }) => "kernel announce",
        }
    }
}

/// The GPU's timer at a time in nanoseconds. It is never zero.
fn timer(now: u64) -> u64 {
    (now / u64::from(1_000_000 / TIMER_KHZ)).max(1)
}

/// The part of a job that one turn does.
struct Chunk<'a> {
    memory: &'a mut Memory,
    at: u64,
    len: usize,
    /// What it has read, if it does not move the bytes directly.
    bytes: Vec<u8>,
    last: bool,
}

impl Chunk<'_> {
    fn dma(&mut self, dma: &Dma, buffer: &mut [u8]) -> Result<(), Fault> {
        let mut host = &mut buffer[dma.offset + self.at as usize..][..self.len];
        for run in self.runs(dma.region, 0)? {
            let part =
                host.split_off_mut(..run.len as usize).expect("the runs add up to the chunk");
            match dma.direction {
                Direction::Up => self.memory.write(run.addr.0, part)?,
                Direction::Down => self.memory.read(run.addr.0, part)?,
            }
        }
        Ok(())
    }

    fn builtin(
        &mut self,
        kernel: &Builtin,
        gcm: &mut Option<Box<Gcm>>,
        found: &mut u32,
        now: u64,
    ) -> Result<(), Fault> {
        let mut start_gcm = |memory: &Memory, cell: DeviceAddr, nonce| match gcm.take() {
            Some(started) => Ok::<_, Fault>(started),
            None => Ok(Box::new(Gcm::new(&memory.array(cell.0)?, nonce))),
        };
        match *kernel {
            Builtin::NoOp => {}
            Builtin::Announce { word, owner } => self.memory.set_word(word.0, owner.0.into())?,
            Builtin::Progress { tag, stamp } => {
                if let Some(stamp) = stamp {
                    self.memory.set_word(stamp.0, timer(now))?;
                }
                self.publish(tag)?;
            }
            Builtin::InstallKey { cell, ref key } => {
                self.memory.check(cell.0, KEY_CELL_BYTES as usize)?;
                self.memory.write(cell.0, &key.0)?;
            }
            Builtin::Seal { cell, ref nonce, after, from, used, len, to, .. } => {
                self.demand(after, |word| word >= after.tag.0)?;
                let mut cipher = start_gcm(self.memory, cell, nonce)?;
                self.read(Region::linear(from, len.into()), 0)?;
                let used_here = self.share_of(used);
                if self.last {
                    self.bytes.resize(self.len.next_multiple_of(16) + MAC_BYTES, 0);
                }
                cipher.seal(&mut self.bytes, used_here);
                self.memory.write(to.offset(self.at).0, &self.bytes)?;
                if self.last {
                    self.memory.write(to.offset(used.into()).0, &cipher.mac(used))?;
                }
                *gcm = Some(cipher);
            }
            Builtin::Open { cell, ref nonce, from, used, len, to, tag, failures, .. } => {
                let mut cipher = start_gcm(self.memory, cell, nonce)?;
                self.read(Region::linear(from, len.into()), 0)?;
                let used_here = self.share_of(used);
                self.bytes.resize(self.len.next_multiple_of(16), 0);
                cipher.open(&mut self.bytes, used_here);
                if len > 0 {
                    self.memory.write(to.offset(self.at).0, &self.bytes)?;
                }
                if self.last {
                    let mac: [u8; MAC_BYTES] = self.memory.array(from.offset(used.into()).0)?;
                    if mac == cipher.mac(used) {
                        self.publish(tag)?;
                    } else {
                        let count = self.memory.word(failures.0)?.wrapping_add(1);
                        self.memory.set_word(failures.0, count)?;
                    }
                }
                *gcm = Some(cipher);
            }
            Builtin::CopyIn { tag, from, to, start, len } => {
                self.demand(tag, |word| word == tag.tag.0)?;
                self.copy((Region::linear(from, len), 0), (to, start))?;
            }
            Builtin::CopyOut { from, start, len, to, tag, .. } => {
                self.copy((from, start), (Region::linear(to, len), 0))?;
                if self.last && len % 16 != 0 {
                    self.memory.write(to.offset(len).0, &[0; 16][len as usize % 16..])?;
                }
                self.publish(tag)?;
            }
            Builtin::Copy { from, to } => self.copy((from, 0), (to, 0))?,
            Builtin::Fill { to, pattern } => {
                let longest = self.len.min(to.width as usize);
                let row = pattern.repeat(longest / 4 + 2);
                let mut at = self.at;
                for run in self.runs(to, 0)? {
                    let phase = (at % to.width % 4) as usize;
                    self.memory.write(run.addr.0, &row[phase..][..run.len as usize])?;
                    at += run.len;
                }
            }
            Builtin::Patch(patches) => {
                for index in self.units_of(PATCH_BYTES) {
                    changes::patch(self.memory, patches, index)?;
                }
            }
            Builtin::Scan { ref scan, .. } => {
                for tile in self.units_of(ScanEntry::TILE) {
                    changes::scan_tile(self.memory, scan, tile, found)?;
                }
                if self.last {
                    changes::finish_scan(self.memory, scan, *found)?;
                }
            }
            Builtin::Snapshot(list) => changes::snapshot(self.memory, list)?,
            Builtin::Reduce(ref reduce) if self.len > 0 => self.reduce(reduce)?,
            Builtin::Reduce(_) => {}
        }
        Ok(())
    }

    fn reduce(&mut self, reduce: &Reduce) -> Result<(), Fault> {
        let Reduction { element, operation } = reduce.reduction;
        let input = |rank: u8| {
            let mut bytes = vec![0; self.len];
            self.memory.read(reduce.input(rank).offset(self.at).0, &mut bytes)?;
            let mut factor = [0; 8];
            if operation == Operation::ScaledSum {
                let at = reduce.factors.offset(u64::from(rank) * Reduce::FACTOR_BYTES);
                self.memory.read(at.0, &mut factor[..element.bytes() as usize])?;
            }
            Ok((bytes, u64::from_le_bytes(factor)))
        };
        let inputs = (0..reduce.ranks).map(input).collect::<Result<Vec<_>, Fault>>()?;
        self.memory.write(reduce.to.offset(self.at).0, &reduce.reduction.apply(&inputs))
    }

    /// How many of a job's first `used` bytes lie in this chunk.
    fn share_of(&self, used: u32) -> usize {
        self.len.min(u64::from(used).saturating_sub(self.at) as usize)
    }

    /// The numbers of the things of a size that start in this chunk.
    fn units_of(&self, bytes: u64) -> Range<u64> {
        self.at.div_ceil(bytes)..(self.at + self.len as u64).div_ceil(bytes)
    }

    /// Traps before the first chunk unless a tag's word is right.
    fn demand(&self, tag: TagAt, right: impl Fn(u64) -> bool) -> Result<(), Fault> {
        if self.at == 0 && !right(self.memory.word(tag.word.0)?) {
            let why = format!("trap: the word at {:?} lacks tag {}", tag.word, tag.tag.0);
            return Err(Fault::new(FaultKind::Trap, why));
        }
        Ok(())
    }

    /// Writes a tag after the last chunk.
    fn publish(&mut self, tag: TagAt) -> Result<(), Fault> {
        if self.last { self.memory.set_word(tag.word.0, tag.tag.0) } else { Ok(()) }
    }

    /// Where this chunk lies in a region, if the job starts at byte `start` of it.
    fn runs(
        &self,
        region: Region,
        start: u64,
    ) -> Result<impl Iterator<Item = Extent> + use<>, Fault> {
        let start = start.saturating_add(self.at);
        let len = self.len as u64;
        let holds = region.span().is_some() && len <= region.bytes().saturating_sub(start);
        if !holds && (len > 0 || !self.last) {
            return Err(Fault::new(FaultKind::Address, format_args!("{region:?} lacks the bytes")));
        }
        Ok(region.runs(start, len))
    }

    /// Each region comes with the byte of it at which the job starts.
    fn copy(&mut self, from: (Region, u64), to: (Region, u64)) -> Result<(), Fault> {
        let len = self.len;
        let whole = |run: &Extent| run.len == len as u64;
        match (self.runs(from.0, from.1)?.next(), self.runs(to.0, to.1)?.next()) {
            (Some(from), Some(to)) if whole(&from) && whole(&to) => {
                self.memory.copy(from.addr.0, to.addr.0, len)
            }
            _ => self.read(from.0, from.1).and_then(|()| self.write(to.0, to.1)),
        }
    }

    fn read(&mut self, region: Region, start: u64) -> Result<(), Fault> {
        self.bytes = vec![0; self.len];
        let mut at = 0;
        for run in self.runs(region, start)? {
            self.memory.read(run.addr.0, &mut self.bytes[at..][..run.len as usize])?;
            at += run.len as usize;
        }
        Ok(())
    }

    fn write(&mut self, region: Region, start: u64) -> Result<(), Fault> {
        let mut at = 0;
        for run in self.runs(region, start)? {
            self.memory.write(run.addr.0, &self.bytes[at..][..run.len as usize])?;
            at += run.len as usize;
        }
        Ok(())
    }
}
