//! What happens to each packet on the link. It is handed packets and the time, and has no devices.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use evenbeat_core::rate::Rate;
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use crate::conditions::{self, Conditions};
use crate::packet::{Packet, Port};

/// The index of the direction to the server. The other is 1.
pub const UP: usize = 0;
/// The most that may be on its way in one direction.
const MOST_PACKETS: usize = 200_000;
/// A queue has room for this much, however low its rate.
const LEAST_BUFFER_BYTES: u64 = 3000;
const COUNTING_TIME: Duration = Duration::from_millis(100);

/// Both directions of the link.
pub struct Emulator {
    conditions: [Conditions; 2],
    ways: [Way; 2],
    /// The ports that the NAT has mapped since it last forgot them.
    mapped: HashSet<u16>,
}

/// What was sent in one direction, and what became of it.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    pub packets: u64,
    pub udp_bytes: u64,
    pub other_bytes: u64,
    /// How many datagrams had each length of payload.
    pub datagrams: BTreeMap<usize, u64>,
    pub lost: u64,
    pub duplicated: u64,
    pub damaged: u64,
    pub reordered: u64,
    pub overflowed: u64,
    pub too_large: u64,
    pub blocked: u64,
    pub unmapped: u64,
}

struct Way {
    random: Xoshiro256PlusPlus,
    /// When the rate limit's queue will be empty.
    idle_from: Duration,
    last_arrival: Duration,
    /// By time of arrival, and then in order.
    travelling: BTreeMap<(Duration, u64), Packet>,
    serial: u64,
    counters: Counters,
    /// The bytes that were sent in each `COUNTING_TIME`.
    history: Vec<u64>,
}

impl Emulator {
    pub fn new(seed: u64) -> Self {
        let way = |index| Way {
            random: Xoshiro256PlusPlus::seed_from_u64(seed.wrapping_mul(2) + index),
            idle_from: Duration::ZERO,
            last_arrival: Duration::ZERO,
            travelling: BTreeMap::new(),
            serial: 0,
            counters: Counters::default(),
            history: Vec::new(),
        };
        Self { conditions: Default::default(), ways: [way(0), way(1)], mapped: HashSet::new() }
    }

    pub fn change(&mut self, settings: &str) -> anyhow::Result<()> {
        let nat = self.conditions[UP].nat;
        conditions::change(&mut self.conditions, settings)?;
        if self.conditions[UP].nat != nat {
            self.mapped.clear();
        }
        Ok(())
    }

    pub fn send(&mut self, direction: usize, mut packet: Packet, now: Duration) {
        let conditions = &self.conditions[direction];
        let way = &mut self.ways[direction];
        way.count(&packet, now);
        packet.clamp_segments(conditions.mtu);
        if packet.is_udp() && !conditions.udp {
            way.counters.blocked += 1;
        } else if packet.bytes().len() > conditions.mtu {
            way.counters.too_large += 1;
        } else if !translate(&mut packet, direction, conditions.nat, &mut self.mapped) {
            way.counters.unmapped += 1;
        } else if way.happens(conditions.loss) {
            way.counters.lost += 1;
        } else {
            way.carry(packet, conditions, now);
        }
    }

    pub fn receive(&mut self, direction: usize, now: Duration) -> Option<Packet> {
        let first = self.ways[direction].travelling.first_entry()?;
        (first.key().0 <= now).then(|| first.remove())
    }

    pub fn next_arrival(&self) -> Option<Duration> {
        self.ways.iter().filter_map(|way| Some(way.travelling.first_key_value()?.0.0)).min()
    }

    pub fn counters(&self) -> [Counters; 2] {
        self.ways.each_ref().map(|way| way.counters.clone())
    }

    /// The most by which the bytes that were sent in a direction ever got ahead of a rate, counted
    /// from the link's start. A late emulator cannot add to this, as it would to a rate over a window.
    pub fn bytes_ahead_of(&self, direction: usize, rate: Rate) -> u64 {
        let mut sent = 0;
        let ahead = (1..).zip(&self.ways[direction].history).map(|(count, bytes)| {
            sent += bytes;
            sent.saturating_sub(rate.bytes_in(COUNTING_TIME * count))
        });
        ahead.max().unwrap_or(0)
    }

    /// The rate that was sent in a direction in each whole second.
    pub fn rates(&self, direction: usize) -> Vec<Rate> {
        let seconds = self.ways[direction].history.chunks_exact(10);
        seconds.map(|bytes| Rate::of(bytes.iter().sum(), COUNTING_TIME * 10)).collect()
    }
}

impl Way {
    fn count(&mut self, packet: &Packet, now: Duration) {
        let counters = &mut self.counters;
        counters.packets += 1;
        let bytes =
            if packet.is_udp() { &mut counters.udp_bytes } else { &mut counters.other_bytes };
        *bytes += packet.wire_bytes();
        if let Some(len) = packet.datagram_len() {
            *counters.datagrams.entry(len).or_default() += 1;
        }
        let index = (now.as_nanos() / COUNTING_TIME.as_nanos()) as usize;
        self.history.resize(index + 1, 0);
        self.history[index] += packet.wire_bytes();
    }

    fn carry(&mut self, mut packet: Packet, conditions: &Conditions, now: Duration) {
        let mut leaves = now.max(self.idle_from);
        let is_full = conditions.rate.is_some_and(|rate| {
            leaves - now > conditions.buffer.max(rate.time_for(LEAST_BUFFER_BYTES))
        });
        if is_full || self.travelling.len() >= MOST_PACKETS {
            self.counters.overflowed += 1;
            return;
        }
        leaves += conditions.rate.map_or(Duration::ZERO, |rate| rate.time_for(packet.wire_bytes()));
        self.idle_from = leaves;
        if self.happens(conditions.duplicate) {
            self.counters.duplicated += 1;
            self.delay(packet.clone(), conditions, leaves);
        }
        if self.happens(conditions.damage) {
            self.counters.damaged += 1;
            packet.damage(self.random.next_u64());
        }
        self.delay(packet, conditions, leaves);
    }

    fn delay(&mut self, packet: Packet, conditions: &Conditions, leaves: Duration) {
        let delay = conditions.delay + conditions.jitter.mul_f64(2.0 * self.unit());
        let mut arrival = leaves + delay.saturating_sub(conditions.jitter);
        if !conditions.reorder {
            arrival = arrival.max(self.last_arrival);
        }
        self.counters.reordered += u64::from(arrival < self.last_arrival);
        self.last_arrival = self.last_arrival.max(arrival);
        self.serial += 1;
        self.travelling.insert((arrival, self.serial), packet);
    }

    fn happens(&mut self, chance: f64) -> bool {
        self.unit() < chance
    }

    fn unit(&mut self) -> f64 {
        (self.random.next_u64() >> 11) as f64 / (1_u64 << 53) as f64
    }
}

/// Maps the client's UDP port. Returns false for an answer to a port that is not mapped.
fn translate(packet: &mut Packet, direction: usize, nat: u8, mapped: &mut HashSet<u16>) -> bool {
    if packet.datagram_len().is_none() || nat == 0 {
        return true;
    }
    let port = if direction == UP { Port::Source } else { Port::Destination };
    let before = packet.port(port);
    packet.set_port(port, before ^ u16::from(nat));
    if direction == UP {
        mapped.insert(packet.port(port));
    }
    direction == UP || mapped.contains(&before)
}
