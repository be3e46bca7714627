//! A bulk TCP flow with CUBIC (RFC 9438) and selective acknowledgements. Windows are in segments.

use std::collections::VecDeque;

pub const SEGMENT_BYTES: f64 = 1514.0;
const C: f64 = 0.4;
const BETA: f64 = 0.7;
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

#[derive(Default)]
pub struct Cubic {
    window: f64,
    threshold: f64,
    w_max: f64,
    w_est: f64,
    k: f64,
    epoch: f64,
    next: u64,
    /// All below this have been acknowledged or found lost.
    settled: u64,
    /// Losses below this belong to the last congestion event.
    recovery: u64,
    /// What may be sent in recovery, which spreads the reduction over a round trip (RFC 6937).
    credit: f64,
    least_round_trip: f64,
    round_trip: f64,
    heard: f64,
    /// When each acknowledgement comes, its segment, and when that was sent.
    acks: VecDeque<(f64, u64, f64)>,
}

impl Cubic {
    pub fn new(now: f64) -> Self {
        Self {
            window: 10.0,
            threshold: f64::INFINITY,
            least_round_trip: f64::INFINITY,
            round_trip: 0.5,
            heard: now,
            ..Self::default()
        }
    }

    pub fn acknowledge(&mut self, at: f64, number: u64, sent: f64) {
        self.acks.push_back((at, number, sent));
    }

    /// The next segment, if the window has room.
    pub fn send(&mut self, now: f64) -> Option<u64> {
        while let Some((_, number, sent)) = self.acks.pop_front_if(|ack| ack.0 <= now) {
            self.on_ack(number, now - sent, now);
        }
        if now - self.heard > 0.2 + 2.0 * self.round_trip {
            self.reduce(now);
            self.window = 1.0;
            self.settled = self.next;
            self.heard = now;
        }
        if ((self.next - self.settled) as f64) + 1.0 > self.window {
            if self.settled >= self.recovery || self.credit < 1.0 {
                return None;
            }
            self.credit -= 1.0;
        }
        self.next += 1;
        Some(self.next - 1)
    }

    fn on_ack(&mut self, number: u64, round_trip: f64, now: f64) {
        self.heard = now;
        self.round_trip = round_trip;
        self.least_round_trip = self.least_round_trip.min(round_trip);
        if number > self.settled && self.settled >= self.recovery {
            self.reduce(now);
        }
        self.settled = self.settled.max(number + 1);
        if number < self.recovery {
            self.credit += BETA;
        } else if self.window < self.threshold {
            self.window += 1.0;
            // HyStart leaves slow start when a queue builds.
            let rise = (self.least_round_trip / 8.0).clamp(0.004, 0.016);
            if self.window > 16.0 && round_trip > self.least_round_trip + rise {
                self.threshold = self.window;
                self.w_max = self.w_max.max(self.window);
                self.start_epoch(now);
            }
        } else {
            let cubic = C * (now - self.epoch + round_trip - self.k).powi(3) + self.w_max;
            let target = cubic.clamp(self.window, 1.5 * self.window);
            self.w_est += if self.w_est < self.w_max { ALPHA } else { 1.0 } / self.window;
            self.window = (self.window + (target - self.window) / self.window).max(self.w_est);
        }
    }

    fn reduce(&mut self, now: f64) {
        let converging = self.window < self.w_max;
        self.w_max = self.window * if converging { (1.0 + BETA) / 2.0 } else { 1.0 };
        self.window = (self.window * BETA).max(2.0);
        self.threshold = self.window;
        self.recovery = self.next;
        self.credit = 0.0;
        self.start_epoch(now);
    }

    fn start_epoch(&mut self, now: f64) {
        self.epoch = now;
        self.w_est = self.window;
        self.k = ((self.w_max - self.window) / C).cbrt();
    }
}
