//! The rate of one direction of one stream, from loss and delay alone.

use std::time::Duration;

use super::Rate;
use super::ladder::Ladder;

const EPOCH: Duration = Duration::from_millis(120);
const SILENCE: Duration = Duration::from_secs(2);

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
    start: Option<Sample>,
    bad: u32,
    heard: Duration,
    changed: Duration,
}

impl Controller {
    /// `measured` is what the handshake found the link to carry, or `None` if it carried the ceiling.
    pub fn new(ceiling: Rate, measured: Option<Rate>, now: Duration) -> Self {
        let ladder = Ladder::new(ceiling);
        let rate = measured.map_or(ladder.ceiling(), |rate| ladder.at_most(Rate(rate.0 / 10 * 9)));
        Self { ladder, rate, start: None, bad: 0, heard: now, changed: now }
    }

    /// Takes what an acknowledgement told.
    pub fn on_sample(&mut self, sample: Sample, now: Duration) {
        self.heard = now;
        let start = *self.start.get_or_insert(sample);
        let arriving = sample.arrived.saturating_sub(start.arrived);
        if arriving < EPOCH {
            return;
        }
        self.start = Some(sample);
        let packets = sample.number.saturating_sub(start.number).max(1) as f64;
        let kept = (sample.received.saturating_sub(start.received) as f64 / packets).min(1.0);
        let bytes = sample.sent_bytes.saturating_sub(start.sent_bytes) as f64 * kept;
        let pace = sample.sent.saturating_sub(start.sent).div_duration_f64(arriving);
        self.bad = if kept * pace < 0.88 { self.bad + 1 } else { 0 };
        if self.bad >= 4 {
            self.rate =
                self.rate.min(self.ladder.at_most(Rate::of((bytes * 0.85) as u64, arriving)));
            self.bad = 0;
            self.changed = now;
        } else if self.bad == 0 && now.saturating_sub(self.changed) > EPOCH * 6 {
            self.rate = self.ladder.above(self.rate);
            self.changed = now;
        }
    }

    /// The rate to send at. Call it once a tick. `cap` is the low rate of `--leak-bits` while that holds.
    pub fn poll(&mut self, now: Duration, cap: Option<Rate>) -> Rate {
        if now.saturating_sub(self.heard) > SILENCE {
            self.heard = now;
            self.rate = self.ladder.at_most(Rate(self.rate.0 / 2));
        }
        cap.map_or(self.rate, |cap| cap.min(self.rate))
    }

    /// The rung that the link allows, whatever the cap.
    pub fn link_rate(&self) -> Rate {
        self.rate
    }
}
