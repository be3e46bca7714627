//! Lists of patches. A *normalized* list has one patch for each changed line, in the order of their
//! shadows' addresses.

use evenbeat_core::device::{DeviceAddr, Patch, Region};
use evenbeat_core::program::GpuOp;

use super::mirror::LINE;

/// Normalizes a list. Of two values for a byte, the later in the list stays.
pub(super) fn normalize(patches: &mut Vec<Patch>) {
    patches.sort_by_cached_key(|patch| patch.shadow);
    patches.dedup_by(|later, earlier| {
        let is_same_line = later.shadow == earlier.shadow;
        for at in (0..Patch::WORDS).filter(|_| is_same_line) {
            earlier.words[at] = later.word_over(at, earlier.words[at]);
            earlier.masks[at] |= later.masks[at];
        }
        is_same_line
    });
}

/// The masks that a normalized list has for the line of a patch.
pub(super) fn masks_in(list: &[Patch], patch: &Patch) -> [u8; Patch::WORDS] {
    let found = list.binary_search_by_key(&patch.shadow, |other| other.shadow);
    found.map_or([0; Patch::WORDS], |index| list[index].masks)
}

/// Orders a normalized list for a reader who cannot be kept out until all of it is written. A flag
/// is most often alone or at an end of its data, so such lines go last.
pub(super) fn flags_last(patches: &[Patch]) -> Vec<&Patch> {
    let runs = || patches.chunk_by(|one, next| one.shadow.offset(LINE) == next.shadow);
    let insides = runs().flat_map(|run| run.get(1..run.len() - 1).unwrap_or_default());
    let ends = runs().filter(|run| run.len() > 1).flat_map(|run| [&run[0], &run[run.len() - 1]]);
    insides.chain(ends).chain(runs().filter(|run| run.len() == 1).flatten()).collect()
}

/// Fills that write the same bytes as a patch, and the same to its shadow. They are not atomic.
pub(super) fn as_fills(patch: &Patch) -> impl Iterator<Item = GpuOp> {
    let bytes = patch.words.as_flattened();
    let is_changed = |at: &usize| patch.masks[at / 8] >> (at % 8) & 1 == 1;
    let mut changed = (0..Patch::LINE).filter(is_changed).peekable();
    let runs = std::iter::from_fn(move || {
        let start = changed.next()?;
        let more = (1..4).take_while(|at| changed.next_if_eq(&(start + at)).is_some()).count();
        Some((start, 1 + more))
    });
    runs.flat_map(move |(start, len)| {
        let mut pattern = [0; 4];
        pattern[..len].copy_from_slice(&bytes[start..][..len]);
        let region = |line: DeviceAddr| Region::linear(line.offset(start as u64), len as u64);
        [patch.to, patch.shadow].map(|line| GpuOp::Fill { to: region(line), pattern })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patch(line: u64, mask: u8, byte: u8) -> Patch {
        let shadow = DeviceAddr(line * LINE);
        Patch { to: shadow, shadow, masks: [mask; Patch::WORDS], words: [[byte; 8]; Patch::WORDS] }
    }

    #[test]
    fn a_later_value_wins_and_other_bytes_stay() {
        let mut list = vec![patch(2, 0b011, 1), patch(1, 1, 9), patch(2, 0b110, 2)];
        normalize(&mut list);
        let bytes: Vec<_> = list[1].bytes().take(3).map(|(_, byte)| byte).collect();
        assert_eq!((list.len(), bytes), (2, vec![1, 2, 2]));
        assert_eq!(masks_in(&list, &patch(2, 0, 0)), [0b111; Patch::WORDS]);
    }

    #[test]
    fn fills_write_the_changed_bytes_and_no_others() {
        let new = std::array::from_fn(|at| if matches!(at, 6..=10 | 127) { at as u8 } else { 0 });
        let patch = Patch::between(DeviceAddr(1024), DeviceAddr(2048), &[0; Patch::LINE], &new);
        let runs = [(6, 4, [6, 7, 8, 9]), (10, 1, [10, 0, 0, 0]), (127, 1, [127, 0, 0, 0])];
        let expected = runs.into_iter().flat_map(|(at, len, pattern)| {
            [1024, 2048]
                .map(|line| GpuOp::Fill { to: Region::linear(DeviceAddr(line + at), len), pattern })
        });
        assert_eq!(as_fills(&patch).collect::<Vec<_>>(), expected.collect::<Vec<_>>());
    }

    #[test]
    fn lone_lines_and_the_ends_of_runs_go_last() {
        let list = [1, 3, 4, 5, 6, 8, 9].map(|line| patch(line, 1, 1));
        let order: Vec<_> = flags_last(&list).iter().map(|patch| patch.to.0 / LINE).collect();
        assert_eq!(order, [4, 5, 3, 6, 8, 9, 1]);
    }
}
