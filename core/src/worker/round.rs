//! One [round](crate::loading) of preloads: what it holds, when it begins, and how far it has come.

use super::load_times::LoadTime;
use crate::codec::Outbox;
use crate::device::{Device, DeviceError, ModuleId};
use crate::failure::{Failure, Violation, ensure};
use crate::limits::PRELOAD_MARGIN;
use crate::loading::{Preloaded, RoundStart};
use crate::message::Report;
use crate::store::Place;

/// The GPU's free memory is read again after this much code, which expands some fifteen times.
const UNCHECKED_BYTES: u64 = 2 << 20;

#[derive(Default)]
pub(super) struct Round {
    preloads: Vec<Preload>,
    /// There is none until the client has sent them all.
    start: Option<RoundStart>,
    /// Once it has begun, the step at which it did, or zero.
    begun: Option<u32>,
    outcomes: Vec<Preloaded>,
    /// The code that may load before the free memory is read again.
    allowance: u64,
    holds_opening: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Preload {
    pub(super) module: ModuleId,
    pub(super) place: Place,
    pub(super) is_padded: bool,
}

impl Round {
    pub(super) fn add(&mut self, preload: Preload) -> Result<(), Failure> {
        ensure(self.start.is_none(), Violation::RoundsOverlap)?;
        self.preloads.push(preload);
        Ok(())
    }

    pub(super) fn end(&mut self, start: RoundStart) -> Result<(), Failure> {
        ensure(self.start.replace(start).is_none(), Violation::RoundsOverlap)
    }

    /// Has the opening phase last until this round is over.
    pub(super) fn hold_opening(&mut self) {
        self.holds_opening = true;
    }

    pub(super) fn holds_opening(&self) -> bool {
        self.holds_opening
    }

    /// The loads that it has yet to make.
    pub(super) fn left(&self) -> usize {
        self.preloads.len() - self.outcomes.len()
    }

    pub(super) fn has_begun(&self) -> bool {
        self.begun.is_some()
    }

    /// Whether the GPU must be emptied for it. If that was not done in time for one step, it stays
    /// empty until the next.
    pub(super) fn is_near(&self, time: LoadTime, is_draining: bool) -> bool {
        match self.start {
            Some(RoundStart::Step) => time.is_near_step || is_draining || self.has_begun(),
            start => start.is_some(),
        }
    }

    pub(super) fn begin_if_due(&mut self, time: LoadTime) {
        self.begun = self.begun.or(match self.start {
            Some(RoundStart::Opening) => Some(0),
            Some(RoundStart::Step) => time.step,
            Some(RoundStart::Moment) => time.is_moment.then_some(0),
            None => None,
        });
    }

    /// The load to make next, unless all have been made or the GPU is nearly full.
    pub(super) fn next(&mut self, device: &mut dyn Device) -> Result<Option<Preload>, DeviceError> {
        let Some(&preload) = self.preloads.get(self.outcomes.len()) else { return Ok(None) };
        if self.allowance == 0 {
            if device.spare_bytes()? < PRELOAD_MARGIN {
                return Ok(None);
            }
            self.allowance = UNCHECKED_BYTES;
        }
        self.allowance = self.allowance.saturating_sub(preload.place.len.into());
        Ok(Some(preload))
    }

    /// Takes the outcome of that load.
    pub(super) fn note(&mut self, outcome: Preloaded) {
        self.outcomes.push(outcome);
    }

    /// Answers the client, if it has sent a whole round. `rest` is for the loads that were not made.
    pub(super) fn finish(&mut self, rest: Preloaded, outbox: &mut Outbox) {
        if self.start.is_some() {
            let Self { preloads, begun, mut outcomes, .. } = std::mem::take(self);
            outcomes.resize(preloads.len(), rest);
            outbox.push(&Report::Preloaded(begun.unwrap_or(0), outcomes));
        }
    }
}
