//! Sums up samples over about a tenth of a second. Times here are seconds, and rates bits a second.

use super::Sample;

const LEAST_TIME: f64 = 0.1;
/// Fewer say too little about loss.
const LEAST_PACKETS: u64 = 8;
/// A stall on the way shows as this rise of the delay at least, after so many usual gaps with nothing.
const STALL_RISE: f64 = 0.003;
const STALL_GAPS: f64 = 8.0;
const LONG_STALL: f64 = 0.015;
/// A delay that is still up this long after a stall has some other cause.
const STALL_TIME: f64 = 0.2;
/// Smaller differences of delay are the ends' own doing.
const LEAST_SPREAD: f64 = 0.0001;

/// What happened from one sample to the next.
#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    /// One way, with the offset between the clocks in it.
    pub(super) delay: f64,
    pub(super) rise: f64,
    /// The time between the two arrivals.
    pub(super) gap: f64,
    pub(super) lost: u64,
    /// Whether a stall has raised the delay of either sample.
    pub(super) stalled: bool,
}

/// A run of samples.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Epoch {
    /// The least delays. Jitter only adds to a delay, but a queue raises even the least.
    pub(super) delay: f64,
    pub(super) round_trip: f64,
    pub(super) packets: f64,
    pub(super) lost: f64,
    /// What was sent, and the times over which it left and arrived.
    pub(super) bits: f64,
    pub(super) sending: f64,
    pub(super) arriving: f64,
    /// Whether the path stopped for a while, as a relay does when its thread is not run.
    pub(super) stalled: bool,
    /// The mean change of the delay between samples, if there were enough.
    pub(super) jitter: Option<f64>,
    /// How much higher the delay was at its losses than chance would have it, in standard errors.
    pub(super) loss_bias: Option<f64>,
}

/// Gathers samples into epochs.
#[derive(Clone, Debug, Default)]
pub(super) struct Epochs {
    last: Option<Sample>,
    /// The most packets that have been missing. Those that are overtaken come and go below this.
    missing: u64,
    usual_gap: f64,
    stall: Option<Stall>,
    open: Option<Open>,
}

/// A stall whose backlog is still arriving.
#[derive(Clone, Copy, Debug)]
struct Stall {
    delay_before: f64,
    age: f64,
}

#[derive(Clone, Debug, Default)]
struct Open {
    epoch: Epoch,
    since: f64,
    samples: f64,
    changes: f64,
    /// The rest leave stalls out. The sums are of the delay less the first one: over packets, of its
    /// square, and over losses.
    packets: f64,
    lost: f64,
    first_delay: f64,
    delays: f64,
    squares: f64,
    lost_delays: f64,
}

impl Epoch {
    pub(super) fn delivered_bits(&self) -> f64 {
        self.bits * (1.0 - self.lost / self.packets.max(1.0)).max(0.0)
    }
}

impl Epochs {
    /// Gives nothing for the first sample, or for one that is out of order.
    pub(super) fn add(&mut self, sample: Sample, now: f64) -> Option<Step> {
        if self.last.is_some_and(|last| sample.number <= last.number) {
            return None;
        }
        let missing = sample.number.saturating_add(1).saturating_sub(sample.received);
        let lost = missing.saturating_sub(self.missing);
        self.missing += lost;
        let last = self.last.replace(sample)?;
        let delay = one_way(sample);
        let gap = sample.arrived.saturating_sub(last.arrived).as_secs_f64();
        let rise = delay - one_way(last);
        let step = Step { delay, rise, gap, lost, stalled: self.follow_stall(delay, rise, gap) };

        let round_trip = sample.round_trip.as_secs_f64();
        let open = self.open.get_or_insert(Open {
            epoch: Epoch { delay, round_trip, ..Epoch::default() },
            since: now,
            first_delay: delay,
            ..Open::default()
        });
        open.samples += 1.0;
        open.changes += rise.abs();
        let packets = (sample.number - last.number) as f64;
        if !step.stalled {
            let between = delay - rise / 2.0 - open.first_delay;
            open.packets += packets;
            open.lost += lost as f64;
            open.delays += packets * between;
            open.squares += packets * between * between;
            open.lost_delays += lost as f64 * between;
        }
        let epoch = &mut open.epoch;
        // Short stalls cannot raise an epoch's least delay, and a sender's bursts look like them.
        epoch.stalled |= step.stalled && (gap > LONG_STALL || lost > 0 && rise < -STALL_RISE);
        epoch.delay = epoch.delay.min(delay);
        epoch.round_trip = epoch.round_trip.min(round_trip);
        epoch.packets += packets;
        epoch.lost += lost as f64;
        epoch.bits += sample.sent_bytes.saturating_sub(last.sent_bytes) as f64 * 8.0;
        epoch.sending += sample.sent.saturating_sub(last.sent).as_secs_f64();
        epoch.arriving += gap;
        Some(step)
    }

    /// The epoch that the last sample completed, if it did.
    pub(super) fn take(&mut self, now: f64) -> Option<Epoch> {
        let is_complete = |open: &mut Open| {
            // A sample stands for the gap before it, too.
            let waited = (now - open.since) + open.epoch.arriving / open.samples;
            waited.min(open.epoch.arriving) >= LEAST_TIME
                && open.epoch.packets >= LEAST_PACKETS as f64
        };
        let open = self.open.take_if(is_complete)?;
        Some(Epoch {
            jitter: (open.samples >= 10.0).then(|| open.changes / open.samples),
            loss_bias: open.loss_bias(),
            ..open.epoch
        })
    }

    /// Drops the samples of the open epoch.
    pub(super) fn restart(&mut self) {
        self.open = None;
    }

    /// Whether this sample or the last was held up by a stall.
    fn follow_stall(&mut self, delay: f64, rise: f64, gap: f64) -> bool {
        let stalls = rise > STALL_RISE && gap > STALL_GAPS * self.usual_gap;
        self.usual_gap += (gap.min(4.0 * self.usual_gap + 1e-4) - self.usual_gap) / 8.0;
        let was_stalled = self.stall.is_some();
        if stalls {
            self.stall.get_or_insert(Stall { delay_before: delay - rise, age: 0.0 }).age = 0.0;
        } else if let Some(stall) = &mut self.stall {
            stall.age += gap;
        }
        self.stall.take_if(|it| it.age > STALL_TIME || delay < it.delay_before + STALL_RISE / 3.0);
        stalls || was_stalled
    }
}

impl Open {
    fn mean(&self) -> f64 {
        self.delays / self.packets.max(1.0)
    }

    fn spread(&self) -> f64 {
        (self.squares / self.packets.max(1.0) - self.mean().powi(2)).max(0.0).sqrt()
    }

    fn loss_bias(&self) -> Option<f64> {
        let error = self.lost.sqrt() * self.spread().max(LEAST_SPREAD);
        (self.lost > 0.0).then(|| (self.lost_delays - self.lost * self.mean()) / error)
    }
}

fn one_way(sample: Sample) -> f64 {
    sample.arrived.as_secs_f64() - sample.sent.as_secs_f64()
}
