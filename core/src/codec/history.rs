//! The latest byte strings that both ends have seen, under numbers that they agree on.

use std::collections::VecDeque;

use crate::limits::{LAUNCH_HISTORY, LAUNCH_HISTORY_BYTES};

const BYTES: u64 = LAUNCH_HISTORY_BYTES as u64;

/// Entries are numbered from one. The oldest are forgotten to make room.
pub(super) struct History {
    /// A ring, in which no entry wraps.
    bytes: Vec<u8>,
    /// Where each entry starts, counted without wrapping, and its length.
    entries: VecDeque<(u64, usize)>,
    latest: u64,
}

impl History {
    /// Takes all its memory now. Were a page faulted in by the first launch to reach it, the
    /// worker's next call could be late.
    pub(super) fn new() -> Self {
        let mut entries = VecDeque::from(vec![(1, 1); LAUNCH_HISTORY]);
        entries.clear();
        Self { bytes: vec![1; LAUNCH_HISTORY_BYTES], entries, latest: 0 }
    }

    /// The number of the latest entry.
    pub(super) fn latest(&self) -> u64 {
        self.latest
    }

    pub(super) fn get(&self, number: u64) -> Option<&[u8]> {
        let age = usize::try_from(self.latest.checked_sub(number)?).ok()?;
        let &(start, len) = self.entries.iter().nth_back(age)?;
        Some(&self.bytes[(start % BYTES) as usize..][..len])
    }

    /// Adds an entry that is no longer than the whole ring, and returns its number.
    pub(super) fn add(&mut self, entry: &[u8]) -> u64 {
        let len = entry.len() as u64;
        let free = self.entries.back().map_or(0, |&(start, len)| start + len as u64);
        let start = if free % BYTES + len > BYTES { free.next_multiple_of(BYTES) } else { free };
        while self.entries.pop_front_if(|(oldest, _)| *oldest + BYTES < start + len).is_some() {}
        if self.entries.len() == LAUNCH_HISTORY {
            self.entries.pop_front();
        }
        self.entries.push_back((start, entry.len()));
        self.bytes[(start % BYTES) as usize..][..entry.len()].copy_from_slice(entry);
        self.latest += 1;
        self.latest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_latest_entries_whole_up_to_either_limit() {
        for (len, kept) in [(3, LAUNCH_HISTORY), (30_000, LAUNCH_HISTORY_BYTES / 30_000)] {
            let mut history = History::new();
            let count = 2 * kept as u64 + 5;
            (1..=count).for_each(|it| assert_eq!(history.add(&vec![it as u8; len]), it));
            for number in 0..=count + 1 {
                let is_kept = (count + 1 - kept as u64..=count).contains(&number);
                let expected = is_kept.then(|| vec![number as u8; len]);
                assert!(history.get(number) == expected.as_deref(), "entry {number} of {len}");
            }
        }
    }
}
