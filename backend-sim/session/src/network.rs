//! What a network does to the packets that go one way.
//!
//! Its choices come from a seed and the count of packets, so two sessions that send alike meet the same fate.

use std::ops::Range;
use std::time::Duration;

use evenbeat_core::rate::Rate;
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

const DELAY: Duration = Duration::from_micros(170);

/// A test may change any field at any time. TCP hides loss, duplicates and damage, and keeps the order. It
/// holds its sender back where datagrams would be dropped.
#[derive(Clone, Debug)]
pub struct Network {
    /// How long a packet takes to arrive, and the most that is added to that at random.
    pub delay: Duration,
    pub jitter: Duration,
    /// The chances that a datagram is lost, comes twice, or has a bit flipped.
    pub loss: f64,
    pub duplication: f64,
    pub damage: f64,
    /// The rate of its narrowest part, and the longest that a datagram waits there before one is dropped.
    pub capacity: Option<Rate>,
    pub queue: Duration,
    /// Packets sent in this time are held back until its end.
    pub stall: Range<Duration>,
    /// Datagrams sent in this time are lost.
    pub blackout: Range<Duration>,
    rng: Xoshiro256PlusPlus,
    /// When the narrowest part has passed all that it was given.
    free: Duration,
}

impl Default for Network {
    fn default() -> Self {
        Self::seeded(0)
    }
}

impl Network {
    /// One that is near, and does no harm.
    pub fn seeded(seed: u64) -> Self {
        Self {
            delay: DELAY,
            jitter: Duration::ZERO,
            loss: 0.0,
            duplication: 0.0,
            damage: 0.0,
            capacity: None,
            queue: Duration::from_millis(50),
            stall: Range::default(),
            blackout: Range::default(),
            rng: Xoshiro256PlusPlus::seed_from_u64(seed),
            free: Duration::ZERO,
        }
    }

    /// When bytes on TCP arrive, if nothing is ahead of them.
    pub(crate) fn carry_stream(&mut self, now: Duration, on_wire: u64) -> Duration {
        let leaves = if self.stall.contains(&now) { self.stall.end } else { now };
        self.free =
            self.free.max(leaves) + self.capacity.map_or(Duration::ZERO, |it| it.time_for(on_wire));
        let jitter = self.jitter.mul_f64(self.chance());
        self.free + self.delay + jitter
    }

    /// When a write to TCP returns. Its buffer holds about twice what the network does.
    pub(crate) fn takes_more(&self, now: Duration) -> Duration {
        let is_held = self.capacity.is_some() && !self.stall.contains(&now);
        if is_held { self.free.saturating_sub(2 * self.queue) } else { now }
    }

    /// What an old connection had yet to send does not hold up a new one.
    pub(crate) fn forget_backlog(&mut self) {
        self.free = Duration::ZERO;
    }

    /// The copies of a datagram that arrive, each with its time.
    pub(crate) fn carry_datagram(
        &mut self,
        now: Duration,
        mut bytes: Vec<u8>,
        on_wire: u64,
    ) -> Vec<(Duration, Vec<u8>)> {
        let is_full = self.capacity.is_some() && self.free > now.max(self.stall.end) + self.queue;
        if self.chance() < self.loss || is_full || self.blackout.contains(&now) {
            return Vec::new();
        }
        if self.chance() < self.damage {
            let place = self.rng.next_u32() as usize % bytes.len();
            bytes[place] ^= 4;
        }
        let copy = (self.chance() < self.duplication).then(|| bytes.clone());
        let copies = copy.into_iter().chain([bytes]);
        copies.map(|bytes| (self.carry_stream(now, on_wire), bytes)).collect()
    }

    fn chance(&mut self) -> f64 {
        f64::from(self.rng.next_u32()) / 2_f64.powi(32)
    }
}
