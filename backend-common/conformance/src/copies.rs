//! The copy, fill and patch kernels. Each case compares all the bytes around its region too.

use evenbeat_core::device::{Builtin, DeviceAddr, Region, SCRATCH_BYTES};

use crate::harness::{Harness, PROGRAM};

/// GPU memory of random bytes, and what it should hold.
struct Mirror {
    base: DeviceAddr,
    bytes: Vec<u8>,
}

impl Mirror {
    /// The first bytes at `base`, enough for `region` and a margin.
    fn around(harness: &mut Harness<'_>, base: DeviceAddr, region: &Region) -> Self {
        let len = region.addr.0 - base.0 + region.span().map_or(0, |span| span.len);
        Self { base, bytes: harness.write_random(base, len + 48) }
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

pub fn fill_writes_its_region(harness: &mut Harness<'_>) {
    let base = room(harness);
    for (case, shape) in shapes(harness).into_iter().enumerate() {
        let to = random_region(harness, base, shape);
        let pattern = harness.array();
        let mut mirror = Mirror::around(harness, base, &to);
        let fill = Builtin::Fill { to, pattern };
        harness.run(Harness::either_queue(case), &fill);
        let row: Vec<u8> = pattern.into_iter().cycle().take(to.width as usize).collect();
        mirror.set(&to, 0, &row.repeat((to.height * to.depth) as usize));
        harness.expect(base, &mirror.bytes, fill);
    }
}

pub fn copy_writes_its_region(harness: &mut Harness<'_>) {
    let bases = [room(harness), room(harness)];
    for (case, shape) in shapes(harness).into_iter().enumerate() {
        let [from, to] = bases.map(|base| random_region(harness, base, shape));
        let source = Mirror::around(harness, bases[0], &from);
        let mut mirror = Mirror::around(harness, bases[1], &to);
        let copy = Builtin::Copy { from, to };
        harness.run(Harness::either_queue(case), &copy);
        mirror.set(&to, 0, &source.get(&from, 0, from.bytes()));
        harness.expect(bases[1], &mirror.bytes, copy);
    }
}

pub fn copy_in_writes_its_range(harness: &mut Harness<'_>) {
    let base = room(harness);
    let slot = room(harness);
    let tag = harness.tag();
    harness.write(tag.word, &tag.tag.0.to_le_bytes());
    for (case, shape) in shapes(harness).into_iter().enumerate() {
        let to = random_region(harness, base, shape);
        let from = slot.offset(misalignment(harness));
        let (start, len) = range(harness, &to);
        let data = harness.write_random(from, len);
        let mut mirror = Mirror::around(harness, base, &to);
        let copy = Builtin::CopyIn { tag, from, to, start, len };
        harness.run(Harness::either_queue(case), &copy);
        mirror.set(&to, start, &data);
        harness.expect(base, &mirror.bytes, copy);
    }
}

pub fn copy_out_pads_and_tags(harness: &mut Harness<'_>) {
    let base = room(harness);
    let to = room(harness);
    let mut tag = harness.tag();
    let scratches = [harness.allocate(SCRATCH_BYTES), harness.allocate(SCRATCH_BYTES)];
    for (case, shape) in shapes(harness).into_iter().enumerate() {
        let from = random_region(harness, base, shape);
        let (start, len) = range(harness, &from);
        let source = Mirror::around(harness, base, &from);
        let mut slot = harness.write_random(to, len + 48);
        tag.tag.0 += 1;
        let copy = Builtin::CopyOut { from, start, len, to, tag, scratch: scratches[case % 2] };
        harness.submit(Harness::either_queue(case), &copy);
        harness.await_tag(tag);
        slot[..len.next_multiple_of(16) as usize].fill(0);
        slot[..len as usize].copy_from_slice(&source.get(&from, start, len));
        harness.expect(to, &slot, copy);
    }
}

/// On a real GPU, sizes and offsets here do not fit in 32 bits.
pub fn long_rows_are_copied_whole(harness: &mut Harness<'_>) {
    let len = harness.size.pick(200 << 10, 4 << 20, 5 << 30) + 7;
    harness.setup.arena_bytes = Some((3 * len).next_multiple_of(1 << 20));
    let first = harness.allocate(len);
    let second = harness.allocate(len + 16).offset(3);
    let from = Region::linear(first, len);
    let to = Region::linear(second, len);
    harness.run(PROGRAM, &Builtin::Fill { to: from, pattern: *b"abcd" });
    harness.write(first.offset(len - 2), b"yz");
    harness.run(PROGRAM, &Builtin::Copy { from, to });
    for _ in 0..harness.size.cases() {
        let at = harness.below(len / 4 - 16) * 4;
        harness.expect(second.offset(at), &b"abcd".repeat(16), ("the copy at", at));
    }
    harness.expect(second.offset(len - 7), b"abcdayz\0", "the end of the copy");

    // Two rows, with a gap that keeps them from being treated as one.
    let from = Region { height: 2, row_pitch: second.0 - first.0, ..from };
    let tag = harness.tag();
    let to = harness.allocate(16);
    let scratch = harness.allocate(SCRATCH_BYTES);
    harness.run(PROGRAM, &Builtin::CopyOut { from, start: len - 3, len: 8, to, tag, scratch });
    harness.expect(to, b"ayzabcda", "a range across two rows");
}

/// Memory for any region that [`random_region`] gives.
fn room(harness: &mut Harness<'_>) -> DeviceAddr {
    harness.allocate(5 * harness.size.bytes())
}

/// Widths, heights and depths: the edges, and then random ones.
fn shapes(harness: &mut Harness<'_>) -> Vec<[u64; 3]> {
    let most = harness.size.bytes();
    let mut shapes = vec![[0, 1, 1], [1, 1, 1], [15, 1, 1], [33, 1, 1], [1, 700, 2], [6, 3, 5]];
    shapes.extend([[most, 1, 1], [most / 8, 4, 2]]);
    for _ in 0..harness.size.cases() {
        let width = harness.length(most).max(1);
        let height = harness.length((most / width).min(2000)).max(1);
        shapes.push([width, height, harness.length((most / width / height).min(50)).max(1)]);
    }
    shapes
}

/// A region near `base`. Half of them have no gaps between rows, and half none between layers.
fn random_region(
    harness: &mut Harness<'_>,
    base: DeviceAddr,
    [width, height, depth]: [u64; 3],
) -> Region {
    let mut pitch = |least: u64| least + harness.below(2) * harness.below(least.min(40) + 1);
    let row_pitch = pitch(width);
    let layer_pitch = pitch(row_pitch * height);
    let addr = base.offset(16 + misalignment(harness));
    Region { addr, width, height, depth, row_pitch, layer_pitch }
}

/// A multiple of 16, of 4 or of 1, since each has its own path.
fn misalignment(harness: &mut Harness<'_>) -> u64 {
    [16, 4, 1][harness.below(3) as usize] * harness.below(16)
}

fn range(harness: &mut Harness<'_>, region: &Region) -> (u64, u64) {
    let start = harness.length(region.bytes());
    (start, region.bytes() - start - harness.length(region.bytes() - start))
}
