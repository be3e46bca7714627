//! Holds one direction's datagrams back until their time.

use std::collections::VecDeque;
use std::time::Instant;

/// The most that is held for flows that the server has answered: over 2 Gb/s for 200 ms.
const ANSWERED_BYTES: usize = 64 << 20;
/// The most for all others. They have room of their own, so that strangers cannot take the rest.
const UNANSWERED_BYTES: usize = 4 << 20;
/// What an entry costs beside its bytes, so that empty datagrams are limited too.
const ENTRY_BYTES: usize = 128;

/// Entries leave in the order in which they came.
pub(super) struct DelayLine<T> {
    entries: VecDeque<Entry<T>>,
    /// The room that is left for unanswered flows, and for answered ones.
    room: [usize; 2],
}

struct Entry<T> {
    due: Instant,
    cost: usize,
    is_answered: bool,
    item: T,
}

impl<T> DelayLine<T> {
    pub(super) fn new() -> Self {
        Self { entries: VecDeque::new(), room: [UNANSWERED_BYTES, ANSWERED_BYTES] }
    }

    /// Makes and holds an item of so many bytes, if there is room. Says whether there was.
    pub(super) fn hold(
        &mut self,
        due: Instant,
        bytes: usize,
        is_answered: bool,
        make: impl FnOnce() -> T,
    ) -> bool {
        let cost = bytes + ENTRY_BYTES;
        let room = &mut self.room[usize::from(is_answered)];
        let Some(left) = room.checked_sub(cost) else { return false };
        *room = left;
        self.entries.push_back(Entry { due, cost, is_answered, item: make() });
        true
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.entries.front().map(|entry| entry.due)
    }

    pub(super) fn take_due(&mut self, now: Instant) -> Option<T> {
        let entry = self.entries.pop_front_if(|entry| entry.due <= now)?;
        self.room[usize::from(entry.is_answered)] += entry.cost;
        Some(entry.item)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn strangers_fill_only_their_own_room_and_the_rest_holds_the_fastest_flow() {
        let now = Instant::now();
        let due = now + Duration::from_millis(100);
        let mut line = DelayLine::new();
        let mut fill = |bytes, is_answered| {
            (0..).take_while(|&number| line.hold(due, bytes, is_answered, || number)).count()
        };
        assert_eq!(fill(0, false), UNANSWERED_BYTES / ENTRY_BYTES);
        let held = fill(1232, true) * 1232;
        assert!((2_000_000_000 / 8 / 10..=ANSWERED_BYTES).contains(&held), "{held}");

        assert_eq!((line.next_due(), line.take_due(now)), (Some(due), None));
        assert_eq!([line.take_due(due), line.take_due(due)], [Some(0), Some(1)]);
        assert!(!line.hold(due, 1232, true, || 0));
        assert!(line.hold(due, ENTRY_BYTES, false, || 0) && !line.hold(due, 0, false, || 0));
    }
}
