//! A store's table on its way from a worker.
//!
//! It comes in reports, since in the handshake its size would show on the wire.

use super::queues::Queues;
use crate::failure::{Failure, Violation, ensure};
use crate::message::Instruction;
use crate::store::{Entry, Kind, Summary};

#[derive(Default)]
pub(super) struct Listing {
    summary: Summary,
    /// Once it has been asked for, the first slot that may still come.
    next: Option<u32>,
    has_ended: bool,
}

impl Listing {
    pub(super) fn new(summary: Summary) -> Self {
        Self { summary, ..Self::default() }
    }

    pub(super) fn is_whole(&self) -> bool {
        self.has_ended || self.summary.slots == 0
    }

    /// Asks for it, if that has yet to be done. Says whether it did.
    pub(super) fn ask(&mut self, kind: Kind, queues: &mut Queues) -> bool {
        let is_due = !self.is_whole() && self.next.is_none();
        if is_due {
            self.next = Some(0);
            queues.instruct(&Instruction::List(kind));
        }
        is_due
    }

    /// Checks its next part, and gives the full slots in that. An empty part is the last.
    pub(super) fn check(&mut self, part: &[u8]) -> Result<Vec<(u32, Entry)>, Failure> {
        let next = self.next.as_mut().filter(|_| !self.has_ended).ok_or(Violation::UnaskedEntry)?;
        let (entries, rest) = part.as_chunks();
        let slots = *next..self.summary.slots;
        let mut full: Vec<_> = slots.zip(entries.iter().map(Entry::from_bytes)).collect();
        *next += full.len() as u32;
        full.retain(|(_, entry)| !entry.is_empty());
        let are_inside = full.iter().all(|(_, entry)| entry.place.end() <= self.summary.bytes);
        ensure(rest.is_empty() && are_inside, Violation::UnaskedEntry)?;
        self.has_ended = part.is_empty();
        Ok(full)
    }

    /// The worker has gone, so the next must be asked.
    pub(super) fn reset(&mut self) {
        self.next = None;
    }
}
