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

    /// Checks its next part. An empty one is the last.
    pub(super) fn check(&mut self, part: &[(u32, Entry)]) -> Result<(), Failure> {
        let next = self.next.as_mut().filter(|_| !self.has_ended).ok_or(Violation::UnaskedEntry)?;
        for (slot, entry) in part {
            let is_inside = !entry.is_empty() && entry.place.end() <= self.summary.bytes;
            ensure(
                is_inside && (*next..self.summary.slots).contains(slot),
                Violation::UnaskedEntry,
            )?;
            *next = slot + 1;
        }
        self.has_ended = part.is_empty();
        Ok(())
    }

    /// The worker has gone, so the next must be asked.
    pub(super) fn reset(&mut self) {
        self.next = None;
    }
}
