//! Passes the [console's](crate::console) words on to the client, ahead of the news that their kernels
//! have ended.
//!
//! On a padded bus the status block holds the count of words and a window on the ring. The kernels that
//! move the window and give credit take the places of no-ops, so the bus shows no text.

use super::layout::Layout;
use crate::codec::Outbox;
use crate::console::{CREDIT, RESERVED, RING_WORDS, UNCOUNTED, WINDOW_WORDS, Words, bytes_at};
use crate::device::{Builtin, Region, Tag, TagAt};
use crate::limits::QUEUES;
use crate::message::Report;

type Completed = [u64; QUEUES];

#[derive(Default)]
pub(super) struct Console {
    /// The words that kernels have taken places for, those that have been read, and those that have
    /// left the outbox.
    reserved: u64,
    taken: u64,
    sent: u64,
    /// The latest credit that the GPU was given.
    credit: u64,
    /// Whether the status block has been read since the window was last filled.
    is_window_read: bool,
    /// What the client may know to be complete.
    shown: Completed,
    /// Later progress, and once it is known, the end of the words that must go before it.
    held: Option<(Completed, Option<u64>)>,
}

impl Console {
    /// Takes a copy of the status block.
    pub(super) fn observe(&mut self, layout: &Layout, status: &[u8], outbox: &mut Outbox) {
        let (reserved, window) = layout.read_console(status);
        self.is_window_read = true;
        self.read(reserved, outbox, |place| {
            u64::from_le_bytes(window[(place % WINDOW_WORDS) as usize])
        });
    }

    /// The kernel that the next batch should have, if any.
    pub(super) fn plan(&mut self, layout: &Layout) -> Option<Builtin> {
        let credit = 2 * self.sent + 1;
        let has_unread = self.taken < self.reserved;
        // In a flood, credit is given seldom, so that most turns go to the window.
        let is_due = !has_unread || self.credit == 0 || credit - self.credit > 16 * WINDOW_WORDS;
        if has_unread && std::mem::take(&mut self.is_window_read) && !is_due {
            let first = self.taken % RING_WORDS / WINDOW_WORDS * WINDOW_WORDS;
            let from = Region::linear(layout.console_word(first), WINDOW_WORDS * 8);
            return Some(Builtin::Copy { from, to: Region { addr: layout.window(), ..from } });
        }
        (self.reserved > 0 && self.credit != credit).then(|| {
            self.credit = credit;
            let tag = TagAt { word: layout.console_word(CREDIT), tag: Tag(credit) };
            Builtin::Progress { tag, stamp: None }
        })
    }

    /// Reads a direct device's console. Call it after looking at the fences.
    pub(super) fn poll(&mut self, words: &mut dyn Words, outbox: &mut Outbox) {
        let reserved = words.load(RESERVED);
        self.read(reserved, outbox, |place| words.load(place % RING_WORDS));
        if reserved > 0 {
            self.credit = 2 * self.sent + 1;
            words.store(CREDIT, self.credit);
        }
    }

    /// Whether a direct worker must go on polling.
    pub(super) fn is_busy(&self) -> bool {
        self.held.is_some() || self.sent < self.reserved
    }

    /// As much of this progress as has no text still to come.
    ///
    /// A copy of the status block is not of one moment. So it is the next copy that says how many words
    /// the kernels that have ended had written.
    pub(super) fn admit(&mut self, completed: Completed) -> Completed {
        let is_sent = |(_, end): &mut (_, Option<u64>)| end.is_some_and(|end| end <= self.taken);
        if self.reserved == 0 {
            self.shown = completed;
        } else if let Some((held, _)) = self.held.take_if(is_sent) {
            self.shown = held;
        }
        if self.held.is_none() && self.shown != completed {
            self.held = Some((completed, None));
        }
        self.shown
    }

    /// Reads up to a window's end, unless earlier reports still wait.
    fn read(&mut self, reserved: u64, outbox: &mut Outbox, mut word_at: impl FnMut(u64) -> u64) {
        self.reserved = reserved;
        if let Some((_, end @ None)) = &mut self.held {
            *end = Some(reserved).filter(|&end| end != UNCOUNTED);
        }
        if outbox.waiting() > 0 {
            return;
        }
        self.sent = self.taken;
        let places = self.taken..reserved.min((self.taken + 1).next_multiple_of(WINDOW_WORDS));
        let words: Vec<_> = places.map_while(|place| bytes_at(place, word_at(place))).collect();
        if !words.is_empty() {
            self.taken += words.len() as u64;
            outbox.push(&Report::Printed(words.into_flattened().into()));
        }
    }
}
