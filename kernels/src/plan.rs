//! From a [`Builtin`] to a launch. The arguments mirror the structures of the kernels' source.

use evenbeat_core::device::{
    Builtin, DeviceAddr, Element, Isolation, Nonce, Patch, Patches, Reduce, Region, TagAt,
};
use zeroize::Zeroize;

use crate::Kernel;
use crate::walk::{COPY_THREADS, SLOT_COPY_THREADS, Walk, flatten};

/// `CIPHER_THREADS` in the source.
const CIPHER_THREADS: u32 = 512;
/// Enough to keep the memory busy.
const BLOCKS_PER_UNIT: u32 = 8;
/// A scan runs before each wait. With more blocks it starves the pipeline of memory, and on an H200 the
/// result of one over 1 GiB then comes 0.7 ms later.
const SCAN_BLOCKS_PER_UNIT: u32 = 2;
/// The size of the largest structure, `CopyOutArgs`.
const MOST_ARGUMENT_BYTES: usize = 144;

/// The one launch that carries out a [`Builtin`]. It has one dimension, and needs neither hidden
/// arguments nor shared memory beyond what the kernel declares.
pub struct Plan {
    /// The entry point.
    pub kernel: Kernel,
    /// Blocks in the grid.
    pub blocks: u32,
    /// Threads in a block.
    pub threads: u32,
    args: [u8; MOST_ARGUMENT_BYTES],
    len: usize,
}

impl Plan {
    /// Plans a launch on a queue that has `units` compute units, and lends the plan to `submit`.
    ///
    /// It is lent because it may hold a key: one that is never moved leaves no copy to wipe.
    pub fn with<T>(builtin: &Builtin, units: u32, submit: impl FnOnce(&Self) -> T) -> T {
        let args = [0; MOST_ARGUMENT_BYTES];
        let mut plan = Self { kernel: Kernel::NoOp, blocks: 1, threads: 1, args, len: 0 };
        plan.kernel = plan.fill(builtin, units.max(1));
        submit(&plan)
    }

    /// The kernel's only argument, or nothing if it has none.
    pub fn args(&self) -> &[u8] {
        &self.args[..self.len]
    }

    fn fill(&mut self, builtin: &Builtin, units: u32) -> Kernel {
        match *builtin {
            Builtin::NoOp => Kernel::NoOp,
            Builtin::Progress { tag, stamp } => {
                self.tag(tag).longs([stamp.unwrap_or_default().0]);
                Kernel::Progress
            }
            Builtin::InstallKey { cell, ref key } => {
                self.threads = CIPHER_THREADS;
                self.longs([cell.0]).bytes(&key.0);
                Kernel::InstallKey
            }
            Builtin::Seal { cell, nonce, scratch, after, from, used, len, to } => {
                self.record([cell, scratch, from, to], nonce, used, len, units);
                self.tag(after);
                Kernel::Seal
            }
            Builtin::Open { cell, nonce, scratch, from, used, len, to, tag, failures } => {
                self.record([cell, scratch, from, to], nonce, used, len, units);
                self.tag(tag).longs([failures.0]);
                Kernel::Open
            }
            Builtin::CopyIn { tag, from, to, start, len } => {
                let [to] = flatten([to]);
                self.threads = SLOT_COPY_THREADS;
                self.walk(&to, start, len, units).side(&slot(from, &to, start)).side(&to).tag(tag);
                Kernel::CopyIn
            }
            Builtin::CopyOut { from, start, len, to, tag, scratch } => {
                let [from] = flatten([from]);
                self.threads = SLOT_COPY_THREADS;
                self.walk(&from, start, len, units).side(&from).side(&slot(to, &from, start));
                let counts = [(len.wrapping_neg() % 16) as u32, self.blocks];
                self.tag(tag).longs([scratch.0, to.offset(len).0]).words(counts);
                Kernel::CopyOut
            }
            Builtin::Copy { from, to } => {
                let [from, to] = flatten([from, to]);
                self.threads = COPY_THREADS;
                self.walk(&to, 0, to.bytes(), units).side(&from).side(&to);
                Kernel::Copy
            }
            Builtin::Fill { to, pattern } => {
                // The pattern starts again with each row, so only rows of whole patterns join up.
                let [to] = if to.width % 4 == 0 { flatten([to]) } else { [to] };
                self.threads = COPY_THREADS;
                self.walk(&to, 0, to.bytes(), units).side(&to).bytes(&pattern).bytes(&pattern);
                Kernel::Fill
            }
            Builtin::Patch(Patches { from, count, conflict, .. }) => {
                let blocks = count.div_ceil(COPY_THREADS / Patch::WORDS as u32);
                self.blocks = blocks.max(1);
                self.threads = COPY_THREADS;
                self.longs([from.0, count.into(), conflict.unwrap_or_default().0]);
                Kernel::Patch
            }
            Builtin::Scan { scan, scratch } => {
                let most = match scan.isolation {
                    Isolation::Preempting => units * BLOCKS_PER_UNIT,
                    _ => (units * SCAN_BLOCKS_PER_UNIT).max(BLOCKS_PER_UNIT),
                };
                self.blocks = scan.tiles.clamp(1, most);
                self.threads = COPY_THREADS;
                let updates = scan.updates_shadows.into();
                let counts = [scan.entries, scan.tiles, scan.to.capacity, updates, self.blocks, 0];
                self.longs([scan.table.0, scan.conflict.0, scan.to.addr.0, scratch.0])
                    .words(counts);
                Kernel::Scan
            }
            Builtin::Snapshot(list) => {
                self.threads = COPY_THREADS;
                self.longs([list.addr.0, list.capacity.into()]);
                Kernel::Snapshot
            }
            Builtin::Reduce(ref reduce) => {
                self.reduce(reduce, units);
                Kernel::Reduce
            }
            Builtin::Announce { word, owner } => {
                self.longs([word.0, owner.0.into()]);
                Kernel::Announce
            }
        }
    }

    fn reduce(&mut self, reduce: &Reduce, units: u32) {
        let &Reduce { reduction, count, ranks, rank, own, others, stride, factors, to } = reduce;
        let element = reduction.element;
        let most = u64::from(units * BLOCKS_PER_UNIT);
        self.blocks = count.div_ceil(COPY_THREADS.into()).clamp(1, most) as u32;
        self.threads = COPY_THREADS;
        let share = 1.0 / f64::from(ranks);
        let single_share = (share as f32).to_bits().into();
        // The numbers are those of `Number` in the source.
        let (number, share) = match element {
            Element::F64 => (4, share.to_bits()),
            Element::F32 => (3, single_share),
            _ if element.small_float().is_some() => (2, single_share),
            _ => (element.is_signed().into(), 0),
        };
        let format = element.small_float().map_or([0; 6], |it| {
            let infinity = it.infinity.unwrap_or(u32::MAX);
            [it.mantissa_bits, it.bias, it.largest, infinity, it.overflow, it.nan]
        });
        let sizes = [ranks.into(), rank.into(), element.bytes() as u32, self.blocks * COPY_THREADS];
        self.longs([to.0, own.0, others.0, factors.0, stride, count, share]).words(sizes);
        self.words([reduction.operation as u32, number]).words(format);
    }

    fn record(
        &mut self,
        addresses: [DeviceAddr; 4],
        nonce: Nonce,
        used: u32,
        len: u32,
        units: u32,
    ) {
        // The record's 16-byte words, one for the room for its MAC, and one for its length.
        let words = len.div_ceil(16) + 2;
        // A block has a fixed cost. Half a row of work is enough to repay it on an idle compute
        // unit, but a second block there only hides latency, which takes many rows to matter. It
        // also leaves no room for another queue's kernel.
        let blocks = if words / units >= 128 * CIPHER_THREADS {
            2 * units
        } else {
            (words / (CIPHER_THREADS / 2)).clamp(1, units)
        };
        let span = words.div_ceil(blocks);
        self.blocks = words.div_ceil(span);
        self.threads = CIPHER_THREADS;
        let counts = [len, span, self.blocks];
        self.longs(addresses.map(|addr| addr.0)).bytes(&nonce).words(counts).longs([used.into()]);
    }

    /// The size of a block must be set.
    fn walk(&mut self, region: &Region, start: u64, len: u64, units: u32) -> &mut Self {
        let walk = Walk::new(region.width, start, len, units);
        self.blocks = walk.blocks(self.threads);
        self.longs([region.width, region.height, walk.first_row, walk.rows, walk.start, walk.stop])
            .words([walk.team, walk.teams])
    }

    fn side(&mut self, region: &Region) -> &mut Self {
        self.longs([region.addr.0, region.row_pitch, region.layer_pitch])
    }

    fn tag(&mut self, at: TagAt) -> &mut Self {
        self.longs([at.word.0, at.tag.0])
    }

    fn longs<const N: usize>(&mut self, values: [u64; N]) -> &mut Self {
        self.bytes(values.map(u64::to_le_bytes).as_flattened())
    }

    fn words<const N: usize>(&mut self, values: [u32; N]) -> &mut Self {
        self.bytes(values.map(u32::to_le_bytes).as_flattened())
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.args[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
        self
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        self.args.zeroize();
    }
}

/// A region of the shape of `like`, with no gaps, whose byte `start` lies at `addr`.
fn slot(addr: DeviceAddr, like: &Region, start: u64) -> Region {
    Region {
        addr: addr.offset(start.wrapping_neg()),
        row_pitch: like.width,
        layer_pitch: like.width.wrapping_mul(like.height),
        ..*like
    }
}
