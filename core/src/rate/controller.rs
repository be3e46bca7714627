//! The rate of one direction of one stream, from loss and delay alone.
//!
//! Each change of rate is public, and a steady one is the point of the stream. So this does not
//! saw up and down as TCP does. It holds a rung until the path is plainly overloaded, and tries a
//! higher one only now and then.
//!
//! ```text
//!   Probing <---- Steady ----> Sharing <----> Sounding
//!      |   ---->  ^   |   <----  ^  |
//!      |          |   v          |  |
//!      +-------> Draining -------+  |
//!                    ^--------------+
//! ```
//!
//! Inside, times are seconds and rates bits a second.

use std::time::Duration;

use super::Rate;
use super::epoch::{Epoch, Epochs};
use super::ladder::Ladder;
use super::path::{LONG_QUEUE, Path};
use super::rival::{Rival, Sign, Swings, TailDrops};

/// The most that we take of a link's capacity: alone, and beside a rival.
const ALONE: f64 = 0.95;
const SHARED: f64 = 0.45;
/// How long we share after the last sign of a rival. CUBIC's slowest cycles take about this.
const SHARING_TIME: f64 = 30.0;
/// For how long a rate that was delivered counts as the link's capacity.
const CAPACITY_TIME: f64 = 20.0;
/// The epochs that a higher rate must pass.
const PROBE_EPOCHS: u32 = 4;
const SOUNDING_EPOCHS: u32 = 6;
/// So many with no queue show that no rival was filling the link.
const CALM_EPOCHS: u32 = 30;
/// Within this round trip, a rival soon recovers from a loss.
const NEAR: f64 = 0.03;
/// The wait after a probe has failed doubles from a quarter of its limit. That is the first of these just
/// after the capacity has fallen, and grows to the second. Each probe sets back a flow that is starting.
const WAIT_AFTER_FALL: f64 = 4.0;
const LONGEST_WAIT: f64 = 32.0;
/// With no sample for this long the rate halves (RFC 8084), and again after each half of it.
const SILENCE: f64 = 2.0;
/// A longer gap between polls is a stall of our own, in which we could have heard nothing.
const LONGEST_TICK: f64 = 0.25;

/// News of the highest-numbered packet that the peer had when it wrote an acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    /// Its number, so one more than this had been sent. It rises from each sample to the next.
    pub number: u64,
    /// When it really left, on our clock.
    pub sent: Duration,
    /// The wire bytes sent up to and with it.
    pub sent_bytes: u64,
    /// When the peer's kernel had it, on the peer's clock, which has any offset and may drift.
    pub arrived: Duration,
    /// The packets that the peer had by then. Drops in its own socket count as received.
    pub received: u64,
    /// Its round trip, less the peer's delay of the acknowledgement.
    pub round_trip: Duration,
}

/// Moves the rate along the public ladder. It is never told what the packets hold.
#[derive(Clone, Debug)]
pub struct Controller {
    ladder: Ladder,
    rate: Rate,
    cap: Option<Rate>,
    phase: Phase,
    /// When the rate on the wire last changed, until a packet that was sent since is heard of.
    changed: Option<f64>,
    /// The epochs that have been sent and heard of in this phase.
    age: u32,
    epochs: Epochs,
    path: Path,
    rival: Rival,
    tail_drops: TailDrops,
    swings: Swings,
    /// When the delay last swung, with loss.
    swung: f64,
    /// The most that the link has lately delivered, and when.
    capacity: f64,
    capacity_seen: f64,
    /// When the capacity last fell far. It may soon be back.
    fell: f64,
    /// When a steady rate last overloaded the link, unless a higher one has passed since.
    overloaded: f64,
    /// The wait before the next probe or sounding, and when that is.
    wait: f64,
    next_try: f64,
    /// The probes in a row that have passed.
    passed: u32,
    /// The steady epochs that have had no queue, since the link was last shared.
    calm: u32,
    /// Until when a rival is believed in.
    rival_until: f64,
    polled: f64,
    silence: f64,
    /// The rate before the present silence cut it.
    before_silence: Option<Rate>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Steady,
    /// Trying a higher rung. `strikes` counts the epochs that spoke against it.
    Probing {
        from: Rate,
        queue: f64,
        strikes: u32,
    },
    /// Sending less than the link carries, until the queue has gone or proves not to be ours.
    Draining {
        then: Rate,
        least_queue: f64,
        stuck: u32,
    },
    /// Leaving over half of the link to a rival.
    Sharing,
    /// Sending more than the known capacity for a moment. A rival hides any more that there is.
    Sounding,
}

impl Controller {
    /// `measured` is what the handshake found the link to carry, or `None` if it carried the ceiling.
    pub fn new(ceiling: Rate, measured: Option<Rate>, now: Duration) -> Self {
        let ladder = Ladder::new(ceiling);
        let now = now.as_secs_f64();
        let capacity = measured.map_or(ceiling, |rate| rate.min(ceiling)).0 as f64;
        Self {
            ladder,
            rate: measured.map_or(ceiling, |rate| ladder.at_most(ALONE * rate.0 as f64)),
            cap: None,
            phase: Phase::Steady,
            changed: None,
            age: 0,
            epochs: Epochs::default(),
            path: Path::new(),
            rival: Rival::default(),
            tail_drops: TailDrops::default(),
            swings: Swings::default(),
            swung: f64::NEG_INFINITY,
            capacity,
            capacity_seen: now,
            fell: f64::NEG_INFINITY,
            overloaded: f64::NEG_INFINITY,
            wait: 0.0,
            next_try: now,
            passed: 0,
            calm: 0,
            rival_until: now,
            polled: now,
            silence: 0.0,
            before_silence: None,
        }
    }

    /// Takes what an acknowledgement told.
    pub fn on_sample(&mut self, sample: Sample, now: Duration) {
        let now = now.as_secs_f64();
        self.silence = 0.0;
        if let Some(before) = self.before_silence.take() {
            self.resume(before, now);
        }
        let Some(step) = self.epochs.add(sample, now) else { return };
        if self.changed.take_if(|&mut at| sample.sent.as_secs_f64() >= at).is_some() {
            self.epochs.restart();
            self.path.forget_trouble();
            self.swings = Swings::default();
        }
        let steady = self.changed.is_none() && matches!(self.phase, Phase::Steady | Phase::Sharing);
        let eased = !steady && !matches!(self.phase, Phase::Probing { .. });
        match (self.rival.watch(step, sample.round_trip.as_secs_f64(), eased), self.phase) {
            (Sign::Proof, Phase::Steady | Phase::Probing { .. }) => self.start_sharing(now),
            (Sign::Proof | Sign::Hint, Phase::Sharing) => self.rival_until = now + SHARING_TIME,
            _ => {}
        }
        if let Some(epoch) = self.epochs.take(now) {
            self.path.add(epoch, steady);
            if self.changed.is_none() {
                self.age = self.age.saturating_add(1);
                self.on_epoch(epoch, now);
            }
        }
    }

    /// The rate to send at. Call it once a tick. `cap` is the low rate of `--leak-bits` while that
    /// holds.
    pub fn poll(&mut self, now: Duration, cap: Option<Rate>) -> Rate {
        let now = now.as_secs_f64();
        self.silence += (now - self.polled).clamp(0.0, LONGEST_TICK);
        self.polled = self.polled.max(now);
        if self.silence > SILENCE {
            self.silence = SILENCE / 2.0;
            self.before_silence.get_or_insert(self.proven_rate());
            self.enter(Phase::Steady, self.ladder.at_most(0.51 * self.rate.0 as f64), now);
        }
        if cap != self.cap {
            let before = self.sending();
            self.cap = cap;
            if self.sending() != before {
                self.changed = Some(now);
                self.abandon_try(now);
            }
        }
        self.sending()
    }

    /// The rung that the link allows, whatever the cap.
    pub fn link_rate(&self) -> Rate {
        self.rate
    }

    fn on_epoch(&mut self, epoch: Epoch, now: f64) {
        let sending = self.sending().0 as f64;
        let may_try = now >= self.next_try && self.cap.is_none_or(|cap| self.rate < cap);
        let is_steady = matches!(self.phase, Phase::Steady | Phase::Sharing);
        let drops_at_tail = is_steady && self.tail_drops.add(&epoch);
        let has_rival =
            is_steady && (self.swings_show_rival(&epoch, now) || self.tail_drops.are_lasting());
        if has_rival {
            self.rival_until = now + SHARING_TIME;
        }
        match self.phase {
            Phase::Sharing if self.path.is_swamped(sending) => self.back_off(now),
            Phase::Sharing if now >= self.rival_until => self.climb(self.rate, now),
            Phase::Sharing
                if may_try && self.rate < self.share_of(self.ladder.ceiling().0 as f64) =>
            {
                self.enter(Phase::Sounding, self.ladder.at_most(1.7 * self.capacity), now);
            }
            Phase::Sharing => {}
            Phase::Sounding => self.sound(epoch, now),
            Phase::Probing { from, queue, strikes } => self.probe(epoch, from, queue, strikes, now),
            Phase::Draining { then, least_queue, stuck } => {
                self.drain(then, least_queue, stuck, now)
            }
            Phase::Steady if has_rival => self.start_sharing(now),
            Phase::Steady if drops_at_tail || self.path.is_overloaded(sending) => {
                self.back_off(now)
            }
            Phase::Steady => {
                self.calm = self.calm.saturating_add(self.path.is_calm().into());
                let delivered = self.path.delivered(4).min(sending);
                if self.age >= PROBE_EPOCHS && delivered > 0.95 * self.capacity {
                    self.note_capacity(delivered.max(self.capacity), now);
                }
                if may_try && self.rate < self.ladder.ceiling() && self.age >= PROBE_EPOCHS {
                    self.start_probe(now);
                }
            }
        }
    }

    /// Delay swings for many reasons, so it takes more to leave the ceiling than a link's own limit.
    fn swings_show_rival(&mut self, epoch: &Epoch, now: f64) -> bool {
        let Some(swing) = self.swings.add(epoch, self.path.short_queue()) else { return false };
        self.rate < self.ladder.ceiling()
            || (swing.lossy && now < std::mem::replace(&mut self.swung, now) + SHARING_TIME)
    }

    fn start_probe(&mut self, now: f64) {
        let rungs = [1, 1, 2].get(self.passed as usize).copied().unwrap_or(4);
        let rate = (0..rungs).fold(self.rate, |rate, _| self.ladder.above(rate));
        let phase = Phase::Probing { from: self.rate, queue: self.path.queue(), strikes: 0 };
        self.enter(phase, rate, now);
    }

    fn probe(&mut self, epoch: Epoch, from: Rate, queue: f64, strikes: u32, now: f64) {
        let queued = self.path.queue() > queue + self.path.short_queue();
        let against = queued || self.path.loses_more(1);
        // One stall proves nothing either way.
        let strikes = if against { strikes + 2 - u32::from(epoch.stalled) } else { 0 };
        if strikes >= 4 {
            let delivered = self.path.delivered(2).min(self.rate.0 as f64);
            self.note_capacity(delivered, now);
            // This may be under `from`: a rung that all but fills the link lets no rival start.
            let then = self.ladder.at_most(ALONE * delivered.max(from.0 as f64));
            self.start_draining(delivered, then, now);
        } else if against || self.age < PROBE_EPOCHS {
            self.phase = Phase::Probing { from, queue, strikes };
        } else {
            self.note_capacity(self.path.delivered(3).min(self.rate.0 as f64), now);
            self.passed += 1;
            self.overloaded = f64::NEG_INFINITY;
            if self.passed > 1 {
                self.wait /= 2.0;
            }
            if self.rate < self.ladder.ceiling() && self.cap.is_none_or(|cap| self.rate < cap) {
                self.start_probe(now);
            } else {
                self.enter(Phase::Steady, self.rate, now);
            }
        }
    }

    fn back_off(&mut self, now: f64) {
        let delivered = self.path.delivered(3).min(self.sending().0 as f64);
        let is_again = now < std::mem::replace(&mut self.overloaded, now) + CAPACITY_TIME;
        if delivered < SHARED * self.capacity {
            // A rival's arrival does not cost us this much.
            self.capacity = delivered;
            self.capacity_seen = now;
        } else if is_again
            && delivered > 0.8 * self.sending().0 as f64
            && self.phase == Phase::Steady
        {
            // Something takes up whatever we give way.
            return self.start_sharing(now);
        }
        self.note_capacity(delivered, now);
        if delivered < 0.8 * self.sending().0 as f64 {
            self.fell = now;
            self.wait = 0.0;
        }
        self.start_draining(delivered, self.ladder.at_most(ALONE * delivered), now);
    }

    fn start_draining(&mut self, delivered: f64, then: Rate, now: f64) {
        self.passed = 0;
        let share = (1.0 - self.path.queue()).clamp(0.5, 0.85);
        let phase = Phase::Draining { then, least_queue: f64::INFINITY, stuck: 0 };
        self.enter(phase, self.ladder.at_most(share * delivered), now);
    }

    fn drain(&mut self, then: Rate, least_queue: f64, stuck: u32, now: f64) {
        let queue = self.path.queue();
        // Were the queue ours, it would fall by 15 ms an epoch or more.
        let stuck = if queue < least_queue - 0.004 { 0 } else { stuck + 1 };
        if queue > self.path.short_queue() && stuck < 5 {
            self.phase = Phase::Draining { then, least_queue: least_queue.min(queue), stuck };
        } else if stuck > 0 && self.path.delivered(3) < 0.8 * self.sending().0 as f64 {
            self.back_off(now);
        } else if queue > LONG_QUEUE {
            self.start_sharing(now);
        } else {
            if stuck > 0 {
                self.path.accept_delay();
            }
            let longest = ((now - self.fell) / 10.0).clamp(WAIT_AFTER_FALL, LONGEST_WAIT);
            self.wait = (2.0 * self.wait).clamp(longest / 4.0, longest);
            self.next_try = now + self.wait;
            self.enter(Phase::Steady, then, now);
        }
    }

    fn start_sharing(&mut self, now: f64) {
        self.rival_until = now + SHARING_TIME;
        // A sounding sets a distant rival back for seconds. One that has only just started hides little.
        let is_new = self.calm >= CALM_EPOCHS && self.path.round_trip() > NEAR;
        self.wait = if is_new { 2.0 * LONGEST_WAIT } else { WAIT_AFTER_FALL };
        self.calm = 0;
        self.next_try = now + self.wait;
        self.enter(Phase::Sharing, self.share_of(self.capacity), now);
    }

    fn sound(&mut self, epoch: Epoch, now: f64) {
        let hidden = if self.age >= SOUNDING_EPOCHS {
            // Over a long round trip the rival has not yet given way, and still has its part.
            if epoch.round_trip > 0.2 { 1.3 } else { 1.0 }
        } else if self.path.round_trip() > NEAR
            && epoch.lost > 0.1 * epoch.packets
            && !epoch.stalled
        {
            // The link is full, and each further round trip would cost the rival three tenths.
            1.15
        } else {
            return;
        };
        let epochs = self.age.min(3) as usize;
        let delivered = (hidden * self.path.delivered(epochs)).min(self.rate.0 as f64);
        let has_grown = delivered > 1.2 * self.capacity;
        // It never finds all of the capacity, so a little less than before is no news.
        self.capacity = self.capacity.clamp(delivered, 1.4 * delivered);
        self.capacity_seen = now;
        self.wait = if has_grown { WAIT_AFTER_FALL } else { 2.0 * LONGEST_WAIT };
        self.next_try = now + self.wait;
        self.enter(Phase::Sharing, self.share_of(self.capacity), now);
    }

    /// After a silence the link is likely what it was, but that is not yet known.
    fn resume(&mut self, before: Rate, now: f64) {
        self.fell = now;
        self.climb(self.ladder.at_most(0.51 * before.0 as f64).max(self.rate), now);
    }

    fn climb(&mut self, from: Rate, now: f64) {
        self.wait = 0.0;
        self.next_try = now;
        self.passed = 0;
        self.enter(Phase::Steady, from, now);
    }

    /// Under a cap, a higher rate would pass without having been tried.
    fn abandon_try(&mut self, now: f64) {
        match self.phase {
            Phase::Probing { from, .. } => self.enter(Phase::Steady, from, now),
            Phase::Sounding => self.enter(Phase::Sharing, self.proven_rate(), now),
            _ => self.age = 0,
        }
    }

    fn enter(&mut self, phase: Phase, rate: Rate, now: f64) {
        let before = self.sending();
        self.phase = phase;
        self.rate = rate;
        self.age = 0;
        if self.sending() != before {
            self.changed = Some(now);
        }
    }

    fn note_capacity(&mut self, delivered: f64, now: f64) {
        if delivered >= self.capacity || now > self.capacity_seen + CAPACITY_TIME {
            self.capacity = delivered;
            self.capacity_seen = now;
        }
    }

    fn share_of(&self, capacity: f64) -> Rate {
        self.ladder.at_most(SHARED * capacity)
    }

    /// The rate, leaving out what is only being tried.
    fn proven_rate(&self) -> Rate {
        match self.phase {
            Phase::Probing { from, .. } => from,
            Phase::Sounding => self.share_of(self.capacity),
            _ => self.rate,
        }
    }

    fn sending(&self) -> Rate {
        self.cap.map_or(self.rate, |cap| cap.min(self.rate))
    }
}
