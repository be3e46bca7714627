//! The copy, fill and patch kernels. Each case compares all the bytes around its region too.

use evenbeat_core::device::{Builtin, DeviceAddr, Region, SCRATCH_BYTES};

use crate::rig::{PROGRAM, Rig};

/// GPU memory of random bytes, and what it should hold.
struct Mirror {
    base: DeviceAddr,
    bytes: Vec<u8>,
}

impl Mirror {
    /// The first bytes at `base`, enough for `region` and a margin.
    fn around(rig: &mut Rig<'_>, base: DeviceAddr, region: &Region) -> Self {
        let len = region.addr.0 - base.0 + region.span().map_or(0, |span| span.len);
        Self { base, bytes: rig.scribble(base, len + 48) }
    }

    /// Bytes `start..start + len` of a region.
    fn get(&self, region: &Region, start: u64, len: u64) -> Vec<u8> {
        let runs = region.runs(start, len);
        let pieces = runs.map(|run| &self.bytes[self.index(run.addr)..][..run.len as usize]);
        pieces.collect::<Vec<_>>().concat()
    }

    fn set(&mut self, region: &Region, start: u64, mut bytes: &[u8]) {
        for run in region.runs(start, bytes.len() as u64) {
            let at = self.index(run.addr);
            let len = run.len as usize;
            self.bytes[at..][..len].copy_from_slice(bytes.split_off(..len).unwrap());
        }
    }

    fn index(&self, addr: DeviceAddr) -> usize {
        (addr.0 - self.base.0) as usize
    }
}

pub fn fill_writes_its_region(rig: &mut Rig<'_>) {
    let base = room(rig);
    for (case, shape) in shapes(rig).into_iter().enumerate() {
        let to = place(rig, base, shape);
        let pattern = rig.array();
        let mut mirror = Mirror::around(rig, base, &to);
        let fill = Builtin::Fill { to, pattern };
        rig.run(Rig::either_queue(case), &fill);
        let row: Vec<u8> = pattern.into_iter().cycle().take(to.width as usize).collect();
        mirror.set(&to, 0, &row.repeat((to.height * to.depth) as usize));
        rig.expect(base, &mirror.bytes, fill);
    }
}

pub fn copy_writes_its_region(rig: &mut Rig<'_>) {
    let bases = [room(rig), room(rig)];
    for (case, shape) in shapes(rig).into_iter().enumerate() {
        let [from, to] = bases.map(|base| place(rig, base, shape));
        let source = Mirror::around(rig, bases[0], &from);
        let mut mirror = Mirror::around(rig, bases[1], &to);
        let copy = Builtin::Copy { from, to };
        rig.run(Rig::either_queue(case), &copy);
        mirror.set(&to, 0, &source.get(&from, 0, from.bytes()));
        rig.expect(bases[1], &mirror.bytes, copy);
    }
}

pub fn copy_in_writes_its_range(rig: &mut Rig<'_>) {
    let base = room(rig);
    let slot = room(rig);
    let tag = rig.tag();
    rig.write(tag.word, &tag.tag.0.to_le_bytes());
    for (case, shape) in shapes(rig).into_iter().enumerate() {
        let to = place(rig, base, shape);
        let from = slot.offset(misalignment(rig));
        let (start, len) = range(rig, &to);
        let data = rig.scribble(from, len);
        let mut mirror = Mirror::around(rig, base, &to);
        let copy = Builtin::CopyIn { tag, from, to, start, len };
        rig.run(Rig::either_queue(case), &copy);
        mirror.set(&to, start, &data);
        rig.expect(base, &mirror.bytes, copy);
    }
}

pub fn copy_out_pads_and_tags(rig: &mut Rig<'_>) {
    let base = room(rig);
    let to = room(rig);
    let mut tag = rig.tag();
    let scratches = [rig.allocate(SCRATCH_BYTES), rig.allocate(SCRATCH_BYTES)];
    for (case, shape) in shapes(rig).into_iter().enumerate() {
        let from = place(rig, base, shape);
        let (start, len) = range(rig, &from);
        let source = Mirror::around(rig, base, &from);
        let mut slot = rig.scribble(to, len + 48);
        tag.tag.0 += 1;
        let copy = Builtin::CopyOut { from, start, len, to, tag, scratch: scratches[case % 2] };
        rig.submit(Rig::either_queue(case), &copy);
        rig.await_tag(tag);
        slot[..len.next_multiple_of(16) as usize].fill(0);
        slot[..len as usize].copy_from_slice(&source.get(&from, start, len));
        rig.expect(to, &slot, copy);
    }
}

/// On a real GPU, sizes and offsets here do not fit in 32 bits.
pub fn long_rows_are_copied_whole(rig: &mut Rig<'_>) {
    let len = rig.size.pick(200 << 10, 4 << 20, 5 << 30) + 7;
    rig.setup.arena_bytes = Some((3 * len).next_multiple_of(1 << 20));
    let first = rig.allocate(len);
    let second = rig.allocate(len + 16).offset(3);
    let from = Region::linear(first, len);
    let to = Region::linear(second, len);
    rig.run(PROGRAM, &Builtin::Fill { to: from, pattern: *b"abcd" });
    rig.write(first.offset(len - 2), b"yz");
    rig.run(PROGRAM, &Builtin::Copy { from, to });
    for _ in 0..rig.size.cases() {
        let at = rig.below(len / 4 - 16) * 4;
        rig.expect(second.offset(at), &b"abcd".repeat(16), ("the copy at", at));
    }
    rig.expect(second.offset(len - 7), b"abcdayz\0", "the end of the copy");

    // Two rows, with a gap that keeps them from being treated as one.
    let from = Region { height: 2, row_pitch: second.0 - first.0, ..from };
    let tag = rig.tag();
    let to = rig.allocate(16);
    let scratch = rig.allocate(SCRATCH_BYTES);
    rig.run(PROGRAM, &Builtin::CopyOut { from, start: len - 3, len: 8, to, tag, scratch });
    rig.expect(to, b"ayzabcda", "a range across two rows");
}

/// Memory for any region that [`place`] gives.
fn room(rig: &mut Rig<'_>) -> DeviceAddr {
    rig.allocate(5 * rig.size.bytes())
}

/// Widths, heights and depths: the edges, and then random ones.
fn shapes(rig: &mut Rig<'_>) -> Vec<[u64; 3]> {
    let most = rig.size.bytes();
    let mut shapes = vec![[0, 1, 1], [1, 1, 1], [15, 1, 1], [33, 1, 1], [1, 700, 2], [6, 3, 5]];
    shapes.extend([[most, 1, 1], [most / 8, 4, 2]]);
    for _ in 0..rig.size.cases() {
        let width = rig.length(most).max(1);
        let height = rig.length((most / width).min(2000)).max(1);
        shapes.push([width, height, rig.length((most / width / height).min(50)).max(1)]);
    }
    shapes
}

/// A region near `base`. Half of them have no gaps between rows, and half none between layers.
fn place(rig: &mut Rig<'_>, base: DeviceAddr, [width, height, depth]: [u64; 3]) -> Region {
    let mut pitch = |least: u64| least + rig.below(2) * rig.below(least.min(40) + 1);
    let row_pitch = pitch(width);
    let layer_pitch = pitch(row_pitch * height);
    let addr = base.offset(16 + misalignment(rig));
    Region { addr, width, height, depth, row_pitch, layer_pitch }
}

/// A multiple of 16, of 4 or of 1, since each has its own path.
fn misalignment(rig: &mut Rig<'_>) -> u64 {
    [16, 4, 1][rig.below(3) as usize] * rig.below(16)
}

fn range(rig: &mut Rig<'_>, region: &Region) -> (u64, u64) {
    let start = rig.length(region.bytes());
    (start, region.bytes() - start - rig.length(region.bytes() - start))
}
