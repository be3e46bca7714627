//! Passes the [console's](crate::console) words on to the client, ahead of the news that their kernels
//! have ended.
//!
//! On a padded bus the status block holds the count of words and a window on the ring. The kernels that
//! move the window and give credit take the places of no-ops, so the bus shows no text.

use std::hint::{black_box, select_unpredictable};

use bytes::Bytes;

use super::layout::Layout;
use crate::codec::Outbox;
use crate::console::{CREDIT, RESERVED, RING_WORDS, WINDOW_WORDS, WORD_BYTES, Words, mark};
use crate::device::{Builtin, Region, Tag, TagAt};
use crate::limits::QUEUES;
use crate::message::Report;

type Completed = [u64; QUEUES];

const WINDOW: usize = WINDOW_WORDS as usize;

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
        self.note(reserved, outbox);
        self.read(window, outbox);
    }

    /// The kernel that the next batch should have, if any.
    pub(super) fn plan(&mut self, layout: &Layout) -> Option<Builtin> {
        let credit = 2 * self.sent + 1;
        let has_unread = self.taken < self.reserved;
        // In a flood, credit is given seldom, so that most turns go to the window.
        let is_due = !has_unread || self.credit == 0 || credit - self.credit > 64 * WINDOW_WORDS;
        if has_unread && std::mem::take(&mut self.is_window_read) && !is_due {
            let first = self.first_of_window();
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
        self.note(reserved, outbox);
        if self.taken < reserved {
            let first = self.first_of_window();
            let window: [_; WINDOW] =
                std::array::from_fn(|at| words.load(first + at as u64).to_le_bytes());
            self.read(&window, outbox);
        }
        if reserved > 0 {
            self.credit = 2 * self.sent + 1;
            words.store(CREDIT, self.credit);
        }
    }

    /// Whether it has seen text that is still on the GPU, or in the outbox.
    pub(super) fn has_unsent(&self) -> bool {
        self.sent < self.reserved
    }

    /// Whether a direct worker must go on polling.
    pub(super) fn is_busy(&self) -> bool {
        self.held.is_some() || self.has_unsent()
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

    fn first_of_window(&self) -> u64 {
        self.taken % RING_WORDS / WINDOW_WORDS * WINDOW_WORDS
    }

    fn note(&mut self, reserved: u64, outbox: &Outbox) {
        self.reserved = reserved;
        if let Some((_, end @ None)) = &mut self.held {
            *end = Some(reserved);
        }
        if outbox.waiting() == 0 {
            self.sent = self.taken;
        }
    }

    /// Takes the next words from their window, unless earlier reports still wait. It works through the
    /// whole window either way, so that the next call on the driver is no later for text.
    fn read(&mut self, window: &[[u8; 8]], outbox: &mut Outbox) {
        let first = (self.taken % WINDOW_WORDS) as usize;
        let wanted = mark(self.taken);
        let mut packed = [[0; WORD_BYTES]; WINDOW];
        let mut end = WINDOW;
        for (at, (bytes, &[its @ .., its_mark])) in packed.iter_mut().zip(window).enumerate().rev()
        {
            *bytes = its;
            end = select_unpredictable((at >= first) & (its_mark != wanted), at, end);
        }
        let words = &black_box(&packed)[first..end];
        if !words.is_empty() && self.taken < self.reserved && outbox.waiting() == 0 {
            self.taken += words.len() as u64;
            outbox.push(&Report::Printed(Bytes::copy_from_slice(words.as_flattened())));
        }
    }
}
