//! A path with one bottleneck, under virtual time. Times are seconds, and rates Mb/s.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use evenbeat_core::rate::{Controller, Rate, Sample};

use crate::Random;
use crate::cubic::{Cubic, SEGMENT_BYTES};

const PACKET_BYTES: f64 = 1250.0;
/// What the peer's clock reads at the start.
const PEER_CLOCK: f64 = 1.7e9;

/// The path at some time.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub capacity: f64,
    /// In bytes.
    pub buffer: f64,
    pub overflow: Overflow,
    /// The delays there and back, with no queue.
    pub there: f64,
    pub back: f64,
    pub loss: f64,
    /// The most that is added to a packet's delay or taken off.
    pub jitter: f64,
    pub reorders: bool,
    /// Whether the bottleneck, which is then a relay, is not being run.
    pub relay_stalls: bool,
    pub sender_stalls: bool,
    /// How much faster the peer's clock runs.
    pub drift: f64,
    /// The time between acknowledgements.
    pub ack_gap: f64,
    pub has_cubic: bool,
    /// The time between the bursts in which CUBIC gets its acknowledgements, and so sends.
    pub cubic_bursts: f64,
    pub cap: Option<Rate>,
}

/// What a full buffer does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Overflow {
    Drops,
    /// It is a policer's bucket, and delays nothing.
    Polices,
    /// It holds up the sender, as TCP does.
    Blocks,
}

#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub ceiling: f64,
    pub measured: Option<f64>,
    pub start: f64,
}

/// What happened in each tenth of a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    /// The least that the first stream's link allowed.
    pub rate: f64,
    /// Of each stream.
    pub delivered: [f64; 2],
    pub cubic: f64,
    pub queue: f64,
}

pub struct History(pub Vec<Moment>);

impl Link {
    /// `buffer` is the time that a full one takes to empty.
    pub fn new(capacity: f64, round_trip: f64, buffer: f64) -> Self {
        Self {
            capacity,
            buffer: buffer * capacity * 125e3,
            overflow: Overflow::Drops,
            there: round_trip / 2.0,
            back: round_trip / 2.0,
            loss: 0.0,
            jitter: 0.0,
            reorders: false,
            relay_stalls: false,
            sender_stalls: false,
            drift: 0.0,
            ack_gap: 0.0,
            has_cubic: false,
            cubic_bursts: 1e-9,
            cap: None,
        }
    }
}

impl Stream {
    pub const DEFAULT: Self = Self { ceiling: 100.0, measured: None, start: 0.0 };

    pub fn measuring(measured: f64) -> Self {
        Self { measured: (measured < 100.0).then_some(measured), ..Self::DEFAULT }
    }
}

impl History {
    pub fn during(&self, time: Range<f64>) -> &[Moment] {
        &self.0[(time.start * 10.0) as usize..(time.end * 10.0) as usize]
    }

    pub fn mean(&self, time: Range<f64>, part: impl Fn(&Moment) -> f64) -> f64 {
        let moments = self.during(time);
        moments.iter().map(part).sum::<f64>() / moments.len() as f64
    }

    /// How long after a time the rate first passes a test.
    pub fn time_until(&self, from: f64, test: impl Fn(f64) -> bool) -> f64 {
        let later = &self.0[(from * 10.0) as usize..];
        later.iter().position(|it| test(it.rate)).map_or(f64::INFINITY, |at| at as f64 / 10.0)
    }
}

/// Runs one or two streams. `link` is asked for the path at each tick.
pub fn run(seed: u64, time: f64, streams: &[Stream], mut link: impl FnMut(f64) -> Link) -> History {
    let ticks_per_moment = if streams[0].ceiling < 10.0 { 20 } else { 200 };
    let tick = 0.1 / ticks_per_moment as f64;
    let mut random = Random(seed);
    let mut ends: Vec<Ends> = streams.iter().map(Ends::new).collect();
    let mut cubic = None;
    let mut queue = Queue::default();
    let mut offered = Vec::new();
    let mut history =
        vec![Moment { rate: f64::INFINITY, ..Moment::default() }; (time * 10.0) as usize];
    for index in 0..history.len() * ticks_per_moment {
        let now = index as f64 * tick;
        let moment = &mut history[index / ticks_per_moment];
        let link = link(now);
        if link.has_cubic != cubic.is_some() {
            cubic = link.has_cubic.then(|| Cubic::new(now));
        }

        let is_blocked = link.overflow == Overflow::Blocks && queue.bytes >= link.buffer;
        for (flow, ends) in ends.iter_mut().enumerate().filter(|it| now >= streams[it.0].start) {
            ends.receive(&link, now);
            let count = ends.packets_due(&link, is_blocked, tick, now);
            offered.extend(count.map(|number| Packet { flow: Some(flow), number, sent: now }));
        }
        while let Some(number) = cubic.as_mut().and_then(|cubic| cubic.send(now)) {
            offered.push(Packet { flow: None, number, sent: now });
            // Otherwise one flow would always be the one to find the queue full.
            let last = offered.len() - 1;
            let ours = offered.iter().rev().skip(1).take_while(|it| it.flow.is_some()).count();
            offered[last - (random.unit() * (ours + 1) as f64) as usize..].rotate_right(1);
        }
        for packet in offered.drain(..) {
            if link.loss == 0.0 || random.unit() >= link.loss {
                queue.offer(packet, &link);
            }
        }

        queue.allow(&link, tick);
        while let Some((packet, left)) = queue.next(&link, now + tick) {
            let megabits = packet.bytes() * 8e-6 * 10.0;
            if let Some(flow) = packet.flow {
                moment.delivered[flow] += megabits;
                ends[flow].carry(packet, left + link.there + link.jitter * random.signed(), &link);
            } else if let Some(cubic) = &mut cubic {
                moment.cubic += megabits;
                let at = ((left + link.there + link.back) / link.cubic_bursts).ceil();
                cubic.acknowledge(at * link.cubic_bursts, packet.number, packet.sent);
            }
        }
        moment.rate = moment.rate.min(ends[0].controller.link_rate().0 as f64 / 1e6);
        moment.queue = queue.bytes / (link.capacity * 125e3);
    }
    History(history)
}

#[derive(Clone, Copy)]
struct Packet {
    /// Which stream's it is, or else CUBIC's.
    flow: Option<usize>,
    number: u64,
    sent: f64,
}

impl Packet {
    fn bytes(self) -> f64 {
        if self.flow.is_some() { PACKET_BYTES } else { SEGMENT_BYTES }
    }
}

#[derive(Default)]
struct Queue {
    packets: VecDeque<Packet>,
    bytes: f64,
    /// The bytes that the link could have carried by the end of this tick.
    credit: f64,
}

impl Queue {
    fn offer(&mut self, packet: Packet, link: &Link) {
        // A packet needs room for the largest, so that the smaller are not favoured.
        let fits = match link.overflow {
            Overflow::Drops => self.bytes + SEGMENT_BYTES <= link.buffer,
            Overflow::Polices => self.bytes + SEGMENT_BYTES <= self.credit,
            Overflow::Blocks => true,
        };
        if fits {
            self.bytes += packet.bytes();
            self.packets.push_back(packet);
        }
    }

    fn allow(&mut self, link: &Link, tick: f64) {
        if !link.relay_stalls {
            self.credit += link.capacity * 125e3 * tick;
        }
    }

    /// The next packet to leave by the end of a tick, and when it does.
    fn next(&mut self, link: &Link, end: f64) -> Option<(Packet, f64)> {
        let polices = link.overflow == Overflow::Polices;
        if self.packets.is_empty() {
            self.credit = self.credit.min(if polices { link.buffer } else { 0.0 });
        }
        let packet = self.packets.pop_front_if(|packet| packet.bytes() <= self.credit)?;
        self.bytes -= packet.bytes();
        self.credit -= packet.bytes();
        Some((packet, if polices { end } else { end - self.credit / (link.capacity * 125e3) }))
    }
}

/// The sender of a stream, and its peer.
struct Ends {
    controller: Controller,
    owed: f64,
    sent: u64,
    /// The nanosecond at which each packet arrives, its number, and that at which it was sent.
    travelling: BinaryHeap<Reverse<(u64, u64, u64)>>,
    last_arrival: f64,
    received: u64,
    /// Of the highest packet so far: its number, and when it was sent and arrived.
    highest: Option<(u64, f64, f64)>,
    acknowledged: Option<u64>,
    next_ack: f64,
    acks: VecDeque<(f64, Sample)>,
}

impl Ends {
    fn new(stream: &Stream) -> Self {
        let rate = |megabits: f64| Rate((megabits * 1e6) as u64);
        let start = duration(stream.start);
        Self {
            controller: Controller::new(rate(stream.ceiling), stream.measured.map(rate), start),
            owed: 0.0,
            sent: 0,
            travelling: BinaryHeap::new(),
            last_arrival: 0.0,
            received: 0,
            highest: None,
            acknowledged: None,
            next_ack: 0.0,
            acks: VecDeque::new(),
        }
    }

    fn packets_due(&mut self, link: &Link, is_blocked: bool, tick: f64, now: f64) -> Range<u64> {
        let first = self.sent;
        if !link.sender_stalls {
            while let Some((_, sample)) = self.acks.pop_front_if(|ack| ack.0 <= now) {
                self.controller.on_sample(sample, duration(now));
            }
            let rate = self.controller.poll(duration(now), link.cap);
            if !is_blocked {
                self.owed += rate.0 as f64 / 8.0 * tick / PACKET_BYTES;
                self.sent += self.owed as u64;
                self.owed -= (self.owed as u64) as f64;
            }
        }
        first..self.sent
    }

    fn carry(&mut self, packet: Packet, arrival: f64, link: &Link) {
        self.last_arrival = if link.reorders { arrival } else { arrival.max(self.last_arrival) };
        let [arrival, sent] = [self.last_arrival, packet.sent].map(|time| (time * 1e9) as u64);
        self.travelling.push(Reverse((arrival, packet.number, sent)));
    }

    fn receive(&mut self, link: &Link, now: f64) {
        while let Some(&Reverse((arrival, number, sent))) = self.travelling.peek()
            && arrival as f64 <= now * 1e9
        {
            self.travelling.pop();
            self.received += 1;
            if self.highest.is_none_or(|highest| number > highest.0) {
                self.highest = Some((number, sent as f64 / 1e9, arrival as f64 / 1e9));
            }
        }
        let Some((number, sent, arrived)) = self.highest.filter(|_| now >= self.next_ack) else {
            return;
        };
        self.next_ack = now + link.ack_gap;
        if self.acknowledged.replace(number) != Some(number) {
            let sample = Sample {
                number,
                sent: duration(sent),
                sent_bytes: (number + 1) * PACKET_BYTES as u64,
                arrived: duration(PEER_CLOCK) + duration(arrived * (1.0 + link.drift)),
                received: self.received,
                round_trip: duration(arrived - sent + link.back),
            };
            self.acks.push_back((now + link.back, sample));
        }
    }
}

fn duration(seconds: f64) -> Duration {
    Duration::from_nanos((seconds * 1e9) as u64)
}
