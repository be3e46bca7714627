//! The kernels for memory that has a shadow, and the pages that such memory may lie in.

use evenbeat_core::device::{
    Builtin, ChangeList, DeviceAddr, Extent, Isolation, PageMove, Patch, Patches, Region,
    SCRATCH_BYTES, Scan, ScanEntry, ScanSummary,
};
use evenbeat_core::program::HOST_ADDRESSES;

use crate::harness::{Harness, PROGRAM};

pub fn patches_write_only_their_bytes_and_shadows(harness: &mut Harness<'_>) {
    // One word more than a patch covers, so that they lie at every alignment.
    const PITCH: u64 = Patch::LINE as u64 + 8;
    for (case, count) in [0, 1, 16, 17, 300].into_iter().enumerate() {
        let len = u64::from(count) * PITCH + 48;
        let [base, shadow, from, conflict] =
            [len, len, 2 * len, 8].map(|len| harness.allocate(len));
        let old = harness.write_random(base, len);
        harness.write(shadow, &old);
        let mut expected = old.clone();
        let mut patches = Vec::new();
        for at in (0..u64::from(count)).map(|index| index * PITCH) {
            let masks = harness.array().map(|mask: u8| [0, 0xff, mask][harness.below(3) as usize]);
            let words = std::array::from_fn(|_| harness.array());
            let patch = Patch { to: base.offset(at), shadow: shadow.offset(at), masks, words };
            patch.bytes().for_each(|(addr, byte)| expected[(addr.0 - base.0) as usize] = byte);
            patches.extend(patch.encode());
        }
        harness.write(from, &patches);
        let only_shadows = count == 17;
        let patch = Builtin::Patch(Patches {
            from,
            count,
            conflict: (!only_shadows).then_some(conflict),
            isolation: Isolation::None,
        });
        harness.run(Harness::either_queue(case), &patch);
        harness.expect(base, if only_shadows { &old } else { &expected }, &patch);
        harness.expect(shadow, &expected, &patch);
        assert_eq!(harness.read_word(conflict), 0);
    }
}

pub fn a_patch_over_a_change_is_a_conflict(harness: &mut Harness<'_>) {
    let [to, shadow, from, conflict] = [256; 4].map(|len| harness.allocate(len));
    harness.write(to.offset(25), &[9]);
    for (mask, expected) in [(0b1101, 0), (0b0010, to.offset(24).0)] {
        let mut patch = Patch { to, shadow, words: [[9; 8]; Patch::WORDS], ..Patch::default() };
        patch.masks[3] = mask;
        harness.write(from, &patch.encode());
        harness.run(
            PROGRAM,
            &Builtin::Patch(Patches {
                from,
                count: 1,
                conflict: Some(conflict),
                isolation: Isolation::None,
            }),
        );
        assert_eq!(harness.read_word(conflict), expected);
    }
}

pub fn scans_list_each_change_once(harness: &mut Harness<'_>) {
    let lengths = [1, 300, 128, 0, ScanEntry::TILE, harness.size.bytes()];
    let mut entries: Vec<ScanEntry> = Vec::new();
    let mut expected = Vec::new();
    for len in lengths {
        let [base, shadow] = [len + 512; 2].map(|len| harness.allocate(len));
        let skipped = 8 + harness.below(200);
        let extent = Extent { addr: base.offset(skipped), len };
        // The bytes on both sides differ from their shadows too, and are not to be listed.
        let inside = (0..len.min(20)).map(|_| skipped + harness.below(len));
        for at in inside
            .chain([skipped - 1, skipped, skipped + len - 1, skipped + len])
            .collect::<Vec<_>>()
        {
            harness.write(base.offset(at), &[7]);
            expected.extend(
                Some((base.offset(at), 7))
                    .filter(|it| extent.contains(Extent { addr: it.0, len: 1 })),
            );
        }
        let first_tile = entries.last().map_or(0, |last| last.first_tile + last.tiles());
        entries.push(ScanEntry { extent, shadow: shadow.offset(skipped), first_tile });
    }
    expected.sort();
    expected.dedup();
    let scanner = Scanner::new(harness, &entries);
    harness.write(scanner.scan.conflict, &[5]);

    let (summary, all) = scanner.run(harness, 0, 200, false);
    assert_eq!((summary.count as usize, summary.conflict), (all.len(), 5));
    assert_eq!(bytes_of(&all), expected);
    let mut taken = Vec::new();
    for round in 0..all.len().div_ceil(7) + 1 {
        let (summary, some) = scanner.run(harness, round, 7, true);
        assert_eq!(summary.count as usize, all.len() - taken.len());
        taken.extend(some);
    }
    assert_eq!(bytes_of(&taken), expected);
}

pub fn digests_show_which_tiles_have_changed(harness: &mut Harness<'_>) {
    const TILE: u64 = ScanEntry::TILE;
    let len = 3 * TILE + 256;
    let [plain, shadow, addr, digests] = [128, 128, len + 8, 32].map(|len| harness.allocate(len));
    let bytes = harness.write_random(addr, len);
    let before = ScanEntry { extent: Extent { addr: plain, len: 128 }, shadow, first_tile: 0 };
    let entry = ScanEntry::with_digests(Extent { addr, len }, digests, 1);
    let scanner = Scanner::new(harness, &[before, entry]);
    assert_eq!(scanner.run(harness, 0, 0, true).0.count, 4);
    for (tile, bytes) in (0..).zip(bytes.chunks(TILE as usize)) {
        let wanted = ScanEntry::digest(addr.offset(tile * TILE), bytes);
        assert_eq!(harness.read_word(digests.offset(8 * tile)), wanted);
    }

    // Two words change places, one bit is flipped, and the byte past the end is not its own.
    harness.write(
        addr.offset(TILE),
        &[&bytes[TILE as usize + 8..][..8], &bytes[TILE as usize..][..8]].concat(),
    );
    harness.write(addr.offset(len - 1), &[bytes[len as usize - 1] ^ 0x80]);
    let (summary, mut patches) = scanner.run(harness, 1, 9, false);
    patches.sort_by_key(|patch| patch.to);
    let found = Vec::from_iter(patches.iter().map(|patch| (patch.to, patch.shadow)));
    assert_eq!(found, [1, 3].map(|tile| (addr.offset(tile * TILE), digests.offset(8 * tile))));
    assert!(summary.count == 2 && patches.iter().all(|patch| !patch.is_empty()));
    for left in [2, 1, 0] {
        harness.write(addr.offset(len), &[left as u8 + 1]);
        assert_eq!(scanner.run(harness, 0, 1, true).0.count, left);
    }
}

pub fn a_snapshot_brings_listed_words_up_to_date(harness: &mut Harness<'_>) {
    let len = u64::from(ChangeList::SNAPSHOT_LINES + 1) * Patch::LINE as u64;
    let [addr, shadow] = [len; 2].map(|len| harness.allocate(len));
    let scanner =
        Scanner::new(harness, &[ScanEntry { extent: Extent { addr, len }, shadow, first_tile: 0 }]);
    let list = ChangeList { capacity: 200, ..scanner.scan.to };
    harness.write(addr.offset(8), &[1]);
    scanner.run(harness, 0, list.capacity, true);
    harness.write(addr.offset(9), &[2]);
    harness.write(addr.offset(16), &[3]);
    harness.run(PROGRAM, &Builtin::Snapshot(list));
    let (summary, patches) = read_list(harness, list);
    assert!(summary.is_snapshot);
    assert_eq!(bytes_of(&patches), [(addr.offset(8), 1), (addr.offset(9), 2)]);
    assert_eq!(bytes_of(&scanner.run(harness, 0, list.capacity, true).1), [(addr.offset(16), 3)]);

    harness.run(PROGRAM, &Builtin::Fill { to: Region::linear(addr, len), pattern: [4; 4] });
    scanner.run(harness, 0, list.capacity, true);
    harness.run(PROGRAM, &Builtin::Snapshot(list));
    assert!(!read_list(harness, list).0.is_snapshot, "a list that is too long");
}

pub fn pages_move_out_and_back(harness: &mut Harness<'_>) {
    let page = harness.device().info().page_bytes;
    let arena = harness.device().info().arena;
    if page == 0 {
        return;
    }
    let mut moves = |step: Option<[DeviceAddr; 2]>| {
        harness
            .device()
            .move_page(step.map(|[from, to]| PageMove { from, to }))
            .expect("starting a move");
        let mut moved = None;
        let ended = |harness: &mut Harness<'_>| {
            moved = harness.device().page_moved()?;
            Ok(moved.is_some())
        };
        harness.poll(step, ended).expect("moving a page");
        moved == Some(true)
    };
    let [first, second, third] = [0, 1, 3].map(|index| arena.addr.offset(index * page));
    let [low, high] = [0, page].map(|at| HOST_ADDRESSES.addr.offset(at));
    assert!(moves(None) && moves(None));
    assert!(moves(Some([third, low])) && moves(Some([first, high])));
    assert!(!moves(Some([second, low])), "the addresses are taken");
    assert!(!moves(Some([first, high.offset(page)])), "the page has left");
    assert!(moves(Some([high, first])) && moves(Some([second, high])));
    let PageMove { to: nowhere, .. } = PageMove::out_of_reach(first);
    assert!(moves(Some([first, nowhere])) && moves(Some([nowhere, first])));
    let across = Region::linear(DeviceAddr(high.0 - 20), 40);
    harness.run(PROGRAM, &Builtin::Fill { to: across, pattern: *b"page" });
    harness.run(PROGRAM, &Builtin::Copy { from: across, to: Region::linear(first, 40) });
    harness.expect(first, &b"page".repeat(10), "a copy across two pages that have moved");
}

struct Scanner {
    scan: Scan,
    scratch: DeviceAddr,
}

impl Scanner {
    fn new(harness: &mut Harness<'_>, entries: &[ScanEntry]) -> Self {
        let bytes: Vec<_> = entries.iter().flat_map(ScanEntry::encode).collect();
        let lengths = [bytes.len() as u64, 8, ChangeList::bytes_for(200), SCRATCH_BYTES];
        let [table, conflict, addr, scratch] = lengths.map(|len| harness.allocate(len));
        harness.write(table, &bytes);
        let tiles = entries.iter().map(ScanEntry::tiles).sum::<u64>() as u32;
        let to = ChangeList { addr, capacity: 0 };
        let entries = entries.len() as u32;
        Self {
            scan: Scan {
                table,
                entries,
                tiles,
                conflict,
                to,
                updates_shadows: false,
                isolation: Isolation::None,
            },
            scratch,
        }
    }

    fn run(
        &self,
        harness: &mut Harness<'_>,
        case: usize,
        capacity: u32,
        updates_shadows: bool,
    ) -> (ScanSummary, Vec<Patch>) {
        let to = ChangeList { capacity, ..self.scan.to };
        let scan = Scan { to, updates_shadows, ..self.scan };
        harness.run(Harness::either_queue(case), &Builtin::Scan { scan, scratch: self.scratch });
        read_list(harness, to)
    }
}

fn read_list(harness: &mut Harness<'_>, list: ChangeList) -> (ScanSummary, Vec<Patch>) {
    let bytes = harness.read(list.addr, ChangeList::bytes_for(list.capacity));
    let (summary, patches) = bytes.split_first_chunk().expect("a list has a summary");
    let summary = ScanSummary::decode(summary);
    (
        summary,
        patches.as_chunks().0.iter().take(summary.count as usize).map(Patch::decode).collect(),
    )
}

fn bytes_of(patches: &[Patch]) -> Vec<(DeviceAddr, u8)> {
    let mut bytes: Vec<_> = patches.iter().flat_map(Patch::bytes).collect();
    bytes.sort();
    bytes
}
