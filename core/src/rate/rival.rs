//! Notices a flow that competes for the link by filling its queue until it overflows, as CUBIC does.
//!
//! Such a flow gives way to ours, so we would get all that we send and see little harm. What gives
//! it away is a sawtooth: the delay climbs, we lose a packet at the top, and the delay falls with no
//! change of ours. Each tooth adds to a score. Random loss also strikes when the delay is low, which
//! takes from the score.
//!
//! A rival with a window of a few packets has teeth that are too small and quick to tell apart. It
//! loses often, though, so [`TailDrops`] can find it by statistics. And where the path stalls all the time,
//! or the rival takes all the losses, only the [`Swings`] of each epoch's least delay are left.

use super::epoch::{Epoch, Step};

/// The score at which there is a rival. It goes as far below nothing.
const CERTAIN: f64 = 24.0;
/// What a loss costs that no overflow explains.
const STRAY_LOSS: f64 = 3.0;
/// How fast the score returns to nothing, each second.
const FADING: f64 = 0.3;
/// The time over which the mean delay is taken.
const MEAN_TIME: f64 = 3.0;
/// A rival's queue does not rise by this much from one sample to the next.
const JUMP: f64 = 0.015;
/// The least fall after an overflow.
const FALL: f64 = 0.0015;
/// The longest that an overflow, and the fall after it, take beyond a few round trips.
const OVERFLOW_TIME: f64 = 0.5;

/// Looks for the sawtooth.
#[derive(Clone, Debug, Default)]
pub(super) struct Rival {
    mean: f64,
    samples: f64,
    /// The present stay above the mean.
    crest: Crest,
    overflow: Option<Overflow>,
    score: f64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Crest {
    time: f64,
    samples: f64,
    /// Whether it is no rival's: a jump or a change of our own rate made it, or it outlasted a loss.
    explained: bool,
    /// Whether it has had its tooth.
    counted: bool,
}

/// A loss on a crest, which is a tooth if the delay falls soon.
#[derive(Clone, Copy, Debug)]
struct Overflow {
    delay: f64,
    age: f64,
    weight: f64,
}

/// What a sample showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sign {
    Nothing,
    /// Enough to go on believing in a rival.
    Hint,
    Proof,
}

/// The evidence that packets are lost when the delay is high, as at the tail of a full queue.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TailDrops(f64);

/// Finds a least delay that rises, stays up and falls again while our rate is steady.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Swings {
    /// Of the last three epochs. Their median leaves out what happens only once.
    delays: [f64; 3],
    epochs: usize,
    low: f64,
    high: f64,
    /// The epochs in a row for which the delay has been up, and whether any lost a packet.
    raised: u32,
    lossy: bool,
}

/// A whole rise and fall.
#[derive(Clone, Copy, Debug)]
pub(super) struct Swing {
    pub(super) lossy: bool,
}

impl Rival {
    /// `eased` is whether a cut of our own rate may be making the delay fall.
    pub(super) fn watch(&mut self, step: Step, round_trip: f64, eased: bool) -> Sign {
        if step.stalled {
            return Sign::Nothing;
        }
        self.samples += 1.0;
        self.mean +=
            (step.delay - self.mean) * (step.gap / MEAN_TIME).min(0.1).max(1.0 / self.samples);
        let height = step.delay - self.mean;
        self.score -= self.score.clamp(-FADING * step.gap, FADING * step.gap);

        if height > 0.0 {
            self.crest.time += step.gap;
            self.crest.samples += 1.0;
        } else {
            self.crest = Crest::default();
        }
        if eased || step.rise > JUMP {
            self.crest.explained = true;
            self.overflow = None;
        }
        if self.crest.explained {
            return Sign::Nothing;
        }

        let patience = OVERFLOW_TIME + 3.0 * round_trip;
        if let Some(overflow) = &mut self.overflow {
            overflow.age += step.gap;
        }
        if self.overflow.take_if(|overflow| overflow.age > patience).is_some() {
            self.crest.explained = height > 0.0;
            self.add_stray_loss();
            return Sign::Nothing;
        }
        // The loss lies between two samples.
        let is_high = height > step.rise / 2.0 && !self.crest.counted;
        if step.lost > 0 && !is_high {
            self.add_stray_loss();
        }
        if step.lost > 0 && is_high {
            let age = self.overflow.map_or(0.0, |overflow| overflow.age);
            let delay = step.delay - step.rise / 2.0;
            self.overflow = Some(Overflow { delay, age, weight: self.crest.weight() });
        } else if let Some(tooth) = self.overflow.take_if(|top| step.delay < top.delay - FALL) {
            self.crest.counted = height > 0.0;
            self.score = (self.score + tooth.weight).min(CERTAIN);
            if self.score >= CERTAIN {
                return Sign::Proof;
            } else if self.score > CERTAIN / 2.0 {
                return Sign::Hint;
            }
        }
        // A slow rival overflows seldom, and the packet that is lost need not be ours.
        if height > FALL && self.crest.weight() >= CERTAIN { Sign::Hint } else { Sign::Nothing }
    }

    fn add_stray_loss(&mut self) {
        self.score = (self.score - STRAY_LOSS).max(-CERTAIN);
    }
}

impl Swings {
    const LEAST_HEIGHT: f64 = 0.005;
    /// More epochs than a stall can raise.
    const LEAST_EPOCHS: u32 = 4;

    /// `noise` is the height that chance can give.
    pub(super) fn add(&mut self, epoch: &Epoch, noise: f64) -> Option<Swing> {
        // The least of only a few samples still has the jitter in it.
        epoch.jitter?;
        self.delays[self.epochs % 3] = epoch.delay;
        self.epochs += 1;
        let [a, b, c] = self.delays;
        let delay = a.min(b).max(a.max(b).min(c));
        let height = noise.max(Self::LEAST_HEIGHT);
        let has_fallen = self.raised >= Self::LEAST_EPOCHS && delay < self.high - height;
        let swing = has_fallen.then_some(Swing { lossy: self.lossy });
        if has_fallen || self.epochs <= 3 || delay < self.low {
            self.low = delay;
        }
        if delay > self.low + height {
            self.high = self.high.max(delay);
            self.raised = self.raised.saturating_add(1);
            self.lossy |= epoch.lost > 0.0;
        } else {
            *self = Self { high: delay, raised: 0, lossy: false, ..*self };
        }
        swing
    }
}

impl TailDrops {
    /// Enough to step down, in case the queue is ours.
    const LIKELY: f64 = 16.0;
    /// So much only if the drops went on after that.
    const LASTING: f64 = 26.0;

    /// Returns whether they have just become likely.
    pub(super) fn add(&mut self, epoch: &Epoch) -> bool {
        let before = self.0;
        // A cumulative sum: under random loss the bias is 0 on average, so this stays near 0.
        let evidence = epoch.loss_bias.map_or(-0.03, |bias| bias.clamp(-2.0, 2.0) - 0.6);
        self.0 = (self.0 + evidence).clamp(0.0, Self::LASTING);
        before < Self::LIKELY && self.0 >= Self::LIKELY
    }

    pub(super) fn are_lasting(self) -> bool {
        self.0 >= Self::LASTING
    }
}

impl Crest {
    /// Jitter makes only short crests, so a long one counts for more.
    fn weight(self) -> f64 {
        (self.time / 0.01).min(self.samples / 2.0).clamp(0.5, CERTAIN)
    }
}
