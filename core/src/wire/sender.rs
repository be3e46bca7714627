//! The sending end of a path.

use std::collections::{TryReserveError, VecDeque};
use std::ops::Range;
use std::time::Duration;

use super::dither::Dither;
use super::feedback::{Feedback, WAITING_ACKS};
use super::flight::Flight;
use super::mux::{Mux, Source};
use super::pacer::{Pacer, SendStep, TickTimes, Wait};
use super::packet::{Ack, PacketHeader};
use super::path::{FRAME_BYTES, PacketSize, Path, Route, Transport};
use super::protection::{PacketKeys, PathSecret, SEAL_BYTES};
use super::send_buffer::SendBuffer;
use super::sent_log::{SILENCE_LIMIT, SentLog};
use crate::device::Direction;
use crate::failure::Failure;
use crate::keys::Cipher;
use crate::link::{CutReason, LinkState, PathFault};
use crate::rate::{Controller, Governor, LOW_RATE, Rate};

/// How often a server that has reached the time which its client has vouched for looks for more.
const HELD_POLL: Duration = Duration::from_millis(1);
/// The log has room from the start for the packets of this time.
const USUAL_FLIGHT: Duration = Duration::from_millis(500);
/// Without padding: how often an idle sender looks for content.
const IDLE_POLL: Duration = Duration::from_micros(100);
/// Without padding: an empty packet is sent after this much silence, so that a dead link is noticed.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// Without padding: so is one that acknowledges this many bytes.
const ACK_BYTES: u64 = 8 << 10;

/// Says when packets are to be sent, and makes them.
///
/// Its driver calls [`on_feedback`](Self::on_feedback) and [`poll`](Self::poll). For each
/// [`SendStep::Send`] it waits for the start of the work, calls [`consult`](Self::consult) and
/// [`seal`](Self::seal), waits for the tick, sends the [`burst`](Self::burst), and calls
/// [`on_sent`](Self::on_sent).
pub struct Sender<C> {
    path: Path,
    pacer: Pacer,
    dither: Option<Dither>,
    mux: Mux,
    buffer: SendBuffer,
    connection: Connected<C>,
    tick: Tick,
    /// The tick's packets: first any datagrams, and then any for TCP.
    packets: Vec<u8>,
    datagram_bytes: usize,
    framed_bytes: usize,
    /// The bytes of both streams that the governor has been told of.
    governed: u64,
    /// The wire's bytes, and the packets that were lost on earlier connections.
    sent_bytes: u64,
    lost_before: u64,
}

/// What lasts for one connection.
struct Connected<C> {
    transport: Transport,
    keys: PacketKeys<C>,
    log: SentLog,
    controller: Controller,
    /// The other end's acknowledgements that have yet to be read.
    acks: VecDeque<(Ack, Duration)>,
    /// The most that they say was delivered.
    delivered: u64,
    /// Without padding: when a packet was last sent, what that acknowledged, and whether there has been
    /// nothing to say since the last sleep.
    latest: Duration,
    acknowledged: u64,
    is_idle: bool,
    flight: Flight,
    is_finished: bool,
}

/// The tick in hand.
struct Tick {
    due: Duration,
    rate: Rate,
    header: PacketHeader,
    failure: Option<Failure>,
}

/// What to send at a tick.
#[derive(Clone, Copy, Debug)]
pub struct Burst<'a> {
    /// Datagrams of the transport's size, one after another.
    pub datagrams: &'a [u8],
    /// Bytes for the TCP connection. Beside datagrams that carries only the last packet, so that the end
    /// is not lost.
    pub framed: &'a [u8],
}

/// How a sender is doing. All of it can be seen on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendStatus {
    /// The rate that the link allows.
    pub link_rate: Rate,
    /// Whether it is at the low rate, by the client's choice.
    pub is_low: bool,
    /// The latest that was measured.
    pub round_trip: Option<Duration>,
    /// The bytes that it has put on the wire, with the network's headers.
    pub sent_bytes: u64,
    /// The datagrams that did not arrive.
    pub lost: u64,
}

impl<C: Cipher> Sender<C> {
    /// For a session's first connection. It takes and touches the memory of a window.
    pub fn new(path: Path, route: &Route, secret: &PathSecret) -> Result<Self, TryReserveError> {
        let largest = path.largest_packet(Transport::Tcp);
        // A tick has at most its own bytes and one packet more, and the last has one for TCP too.
        let most = path.ceiling(Transport::Tcp).bytes_in(path.ticks.period) as usize + 3 * largest;
        let mut packets = Vec::new();
        packets.try_reserve_exact(most)?;
        packets.resize(most, 1);
        let header = PacketHeader::default();
        Ok(Self {
            pacer: Pacer::new(path.ticks, path.lead),
            dither: None,
            mux: Mux::new(&path),
            buffer: SendBuffer::new(path.window, largest)?,
            connection: Connected::new(&path, route, secret, Duration::ZERO),
            tick: Tick { due: Duration::ZERO, rate: Rate::LEAST, header, failure: None },
            packets,
            datagram_bytes: 0,
            framed_bytes: 0,
            governed: 0,
            sent_bytes: 0,
            lost_before: 0,
            path,
        })
    }

    /// Gives it a faster way to keep what it has sent, which is seldom read again.
    #[must_use]
    pub fn copying_with(mut self, copy: fn(&mut [u8], &[u8])) -> Self {
        self.buffer.copy = copy;
        self
    }

    /// From now on, a padded tick is delayed by a secret, random time. Every sender on a real clock needs
    /// this. Virtual time has no noise to hide, and without it any two ticks can be compared exactly.
    pub fn dither(&mut self, secret: &PathSecret) {
        let key = secret.derive::<C>(b"dither", self.path.direction);
        self.dither = Some(Dither::new(&key, self.path.ticks.period));
    }

    /// Moves to a new connection, whose secret must be new too. It goes on shortly after `now`, with
    /// all that the other end is not known to have.
    pub fn resume(&mut self, route: &Route, secret: &PathSecret, now: Duration) {
        self.lost_before += self.connection.lost();
        self.connection = Connected::new(&self.path, route, secret, now);
        self.buffer.rewind();
        self.pacer.resume(now);
    }

    /// Its path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How long a write to TCP may block, and what it means if it has.
    pub fn write_timeout(&self) -> (Duration, PathFault) {
        (SILENCE_LIMIT, PathFault::Cut(CutReason::Silence(SILENCE_LIMIT)))
    }

    /// Whether any packet has been acknowledged on this connection.
    pub fn has_got_through(&self) -> bool {
        self.connection.log.newest().is_some()
    }

    /// How it is doing.
    pub fn status(&self) -> SendStatus {
        let Connected { controller, log, .. } = &self.connection;
        SendStatus {
            link_rate: controller.link_rate(),
            is_low: self.tick.header.is_low,
            round_trip: log.newest().map(|newest| newest.round_trip),
            sent_bytes: self.sent_bytes,
            lost: self.lost_before + self.connection.lost(),
        }
    }

    /// Takes the acknowledgements that the receiver at this end has had.
    pub fn on_feedback(&mut self, feedback: &mut Feedback) {
        if self.connection.acks.is_empty() {
            std::mem::swap(&mut self.connection.acks, &mut feedback.acks);
        }
        let delivered = std::mem::take(&mut feedback.acknowledged);
        self.connection.delivered = self.connection.delivered.max(delivered);
    }

    /// Says what to do next. `horizon` is the link's [own](LinkState::horizon).
    pub fn poll(&mut self, now: Duration, horizon: Duration) -> Result<SendStep, PathFault> {
        let Connected { log, controller, acks, delivered, flight, .. } = &mut self.connection;
        self.buffer.on_delivered(std::mem::take(delivered))?;
        for (ack, arrived) in acks.drain(..) {
            let sample = log.on_ack(&ack, arrived, |lost| self.buffer.on_lost(lost))?;
            // Without padding, what is delivered is what the program needed and not what the link carries.
            match sample {
                Some(sample) if self.path.mode.pads_wire() => controller.on_sample(sample, now),
                Some(sample) => flight.on_sample(&sample),
                None => {}
            }
        }
        if self.connection.is_finished {
            return Ok(SendStep::Finished);
        }
        self.connection.log.check(now).map_err(PathFault::Cut)?;
        if !self.path.mode.pads_wire() {
            return Ok(self.poll_unpadded(now));
        }
        let cap = self.tick.header.is_low.then(|| self.path.share(LOW_RATE));
        let rate = self.connection.controller.poll(now, cap);
        if rate < std::mem::replace(&mut self.tick.rate, rate) {
            self.pacer.leave_out_missed(now, self.gap());
        }
        self.tick.due = self.pacer.due(now, self.gap());
        if self.tick.due >= horizon {
            return Ok(SendStep::Sleep(HELD_POLL));
        }
        let delay = self.dither.as_mut().map_or(Duration::ZERO, Dither::delay);
        Ok(SendStep::Send(self.pacer.times(self.tick.due + delay)))
    }

    /// Settles what the tick's packets say beside their content. A server's governor has no bits.
    pub fn consult(
        &mut self,
        now: Duration,
        feedback: &mut Feedback,
        link: &mut LinkState,
        governor: &mut Governor,
    ) {
        let due = self.tick.due;
        let carried = self.buffer.written() + feedback.delivered;
        let content = carried.saturating_sub(self.governed);
        self.governed += content;
        let ceiling = self.path.ceiling(self.connection.transport);
        self.tick.failure = link.broken().cloned();
        self.tick.header = PacketHeader {
            end: link.end_signal(due),
            is_low: match self.path.direction {
                Direction::Up => governor.poll(due, content),
                Direction::Down => feedback.is_low,
            },
            slowdown: slowdown(self.connection.controller.link_rate(), ceiling),
            ack: feedback.ack(due.max(now)),
            ..PacketHeader::default()
        };
    }

    /// Fills and seals the tick's packets. A mode without padding may have none.
    pub fn seal(&mut self, source: &mut impl Source) {
        let transport = self.connection.transport;
        let is_last = self.tick.header.end.last;
        let mut size = self.size();
        if is_last && !self.path.mode.pads_wire() {
            // It may have to say why.
            size.bytes = self.path.largest_packet(transport);
        }
        let count = if self.path.mode.pads_wire() { self.pacer.take(self.gap()) } else { 1 };
        self.datagram_bytes = 0;
        self.framed_bytes = 0;
        self.mux.start_tick(self.tick.due);
        for _ in 0..if is_last { 1 } else { count } {
            self.add_packet(size, transport == Transport::Tcp, source);
        }
        if is_last && transport != Transport::Tcp {
            self.add_packet(size, true, source);
        }
        self.connection.is_finished = is_last;
    }

    /// What [`seal`](Self::seal) has made.
    pub fn burst(&self) -> Burst<'_> {
        let (datagrams, rest) = self.packets.split_at(self.datagram_bytes);
        Burst { datagrams, framed: &rest[..self.framed_bytes] }
    }

    /// Call after the burst has been sent, with the time at which that began.
    pub fn on_sent(&mut self, began: Duration) {
        self.connection.log.on_sent(began);
    }

    fn poll_unpadded(&mut self, now: Duration) -> SendStep {
        if std::mem::take(&mut self.connection.is_idle) {
            return SendStep::Sleep(IDLE_POLL);
        }
        self.tick.due = now;
        // These end long before the tick, and so at once.
        let none = Wait { sleep_until: HEARTBEAT, spin_until: HEARTBEAT };
        let content_cutoff = Duration::ZERO;
        SendStep::Send(TickTimes { due: now, before_seal: none, content_cutoff, before_send: none })
    }

    fn size(&self) -> PacketSize {
        let transport = self.connection.transport;
        match self.path.mode.pads_wire() {
            true => transport.size(self.tick.rate.bytes_in(self.path.ticks.period)),
            false => {
                let room = self.connection.flight.room(self.connection.log.sent_bytes());
                let bytes = SEAL_BYTES + self.tick.header.bytes() + room;
                PacketSize { bytes: bytes.min(self.path.largest_packet(transport)), on_wire: 0 }
            }
        }
    }

    /// The time from one packet to the next.
    fn gap(&self) -> Duration {
        let period = self.path.ticks.period;
        let on_wire = self.size().on_wire;
        let count = self.tick.rate.bytes_in(period) / on_wire;
        // Over TCP the packets are cut to fit a tick, and rounding must not make one tick differ.
        match self.connection.transport == Transport::Tcp && count > 0 {
            true => period / count as u32,
            false => self.tick.rate.time_for(on_wire),
        }
    }

    fn add_packet(&mut self, size: PacketSize, is_framed: bool, source: &mut impl Source) {
        let is_padded = self.path.mode.pads_wire();
        let connection = &mut self.connection;
        let Tick { due, header, failure, .. } = &mut self.tick;
        let frame = if is_framed { FRAME_BYTES } else { 0 };
        let room = &mut self.packets[self.datagram_bytes + self.framed_bytes..];
        let (length, packet) = room[..frame + size.bytes].split_at_mut(frame);
        let (head, payload) = PacketKeys::<C>::contents(packet).split_at_mut(header.bytes());

        let mut needed = 0..0;
        let sent = if let Some(failure) = failure {
            0..failure.encode_within(payload) as u64
        } else if let Some(repeat) = self.buffer.repeat(payload) {
            needed = repeat.clone();
            repeat
        } else {
            needed = fill(&mut self.mux, &mut self.buffer, payload, is_padded, source);
            let is_spare = needed.is_empty() && connection.transport != Transport::Tcp;
            if is_spare { self.buffer.double(payload) } else { needed.clone() }
        };
        header.has_failure = failure.is_some();
        header.offset = sent.start;
        header.len = (sent.end - sent.start) as usize;
        header.write(head);

        let mut size = size;
        if is_padded {
            payload[header.len..].fill(0);
        } else {
            let is_owed = header.ack.delivered >= connection.acknowledged + ACK_BYTES
                || *due >= connection.latest + HEARTBEAT;
            connection.is_idle = header.len == 0;
            if connection.is_idle && !is_owed && !header.end.last {
                return;
            }
            connection.latest = *due;
            connection.acknowledged = header.ack.delivered;
            size.bytes = SEAL_BYTES + header.bytes() + header.len;
            size.on_wire = connection.transport.on_wire(size.bytes);
        }
        connection.keys.seal(&mut packet[..size.bytes]);
        connection.log.on_sealed(size.on_wire, needed);
        self.sent_bytes += size.on_wire;
        if is_framed {
            length.copy_from_slice(&(size.bytes as u32).to_le_bytes());
            self.framed_bytes += frame + size.bytes;
        } else {
            self.datagram_bytes += size.bytes;
        }
    }
}

impl<C: Cipher> Connected<C> {
    fn new(path: &Path, route: &Route, secret: &PathSecret, now: Duration) -> Self {
        let transport = route.transport;
        let ceiling = path.ceiling(transport);
        let measured = route.measured[path.direction as usize].map(|rate| path.share(rate));
        let largest = path.largest_packet(transport) as u64;
        let in_flight = ceiling.bytes_in(USUAL_FLIGHT) / largest;
        Self {
            transport,
            keys: PacketKeys::for_stream(secret, path.direction, path.epoch_bytes / largest),
            log: SentLog::new(now, in_flight as usize),
            controller: Controller::new(ceiling, measured, now),
            acks: VecDeque::with_capacity(WAITING_ACKS),
            delivered: 0,
            latest: now,
            acknowledged: 0,
            is_idle: false,
            flight: Flight::default(),
            is_finished: false,
        }
    }

    /// TCP loses nothing, though a rare acknowledgement may not reach back to every packet.
    fn lost(&self) -> u64 {
        if self.transport == Transport::Tcp { 0 } else { self.log.lost }
    }
}

/// Puts new content in a payload, and keeps a copy.
fn fill(
    mux: &mut Mux,
    buffer: &mut SendBuffer,
    payload: &mut [u8],
    is_padded: bool,
    source: &mut impl Source,
) -> Range<u64> {
    let room = payload.len().min(buffer.room());
    let len = mux.fill(&mut payload[..room], source);
    buffer.append(if is_padded { payload } else { &payload[..len] }, len)
}

/// How far a rate is below a ceiling, in quarters of a halving.
fn slowdown(rate: Rate, ceiling: Rate) -> u8 {
    (4.0 * (ceiling.0 as f64 / rate.0 as f64).log2()).round() as u8
}

/// The inverse of that.
pub(super) fn slowed(ceiling: Rate, slowdown: u8) -> Rate {
    Rate((ceiling.0 as f64 / (f64::from(slowdown) / 4.0).exp2()) as u64)
}
