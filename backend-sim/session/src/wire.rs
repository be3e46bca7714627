//! One direction of one path: a network, an observer's log and a way to tamper, between the thread that
//! sends and the one that receives.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use evenbeat_core::device::Key;
use evenbeat_core::failure::Failure;
use evenbeat_core::keys::Cipher;
use evenbeat_core::link::PathFault;
use evenbeat_core::rate::Governor;
use evenbeat_core::wire::{FRAME_BYTES, Path, PathSecret, Route, Transport};

use crate::network::Network;
use crate::nonces::Watched;
use crate::records::Records;
use crate::threads::{Output, ReceiveThread, SendThread, Surroundings, checksum};

/// What a hostile relay does to one packet.
#[derive(Clone, Copy, Debug)]
pub enum Attack {
    /// Flips a bit of the byte this far through the packet, in thousandths.
    Flip(usize),
    Replay,
    Drop,
    Swap,
    /// Leaves out the packet's last byte.
    Shorten,
    /// Closes the TCP connection, after this much of the packet in thousandths.
    Cut(usize),
}

pub struct Wire {
    pub path: Path,
    pub sending: SendThread,
    pub receiving: ReceiveThread,
    pub network: Network,
    /// When each packet was sent, and its bytes. One on TCP starts with its length.
    pub log: Vec<(Duration, Vec<u8>)>,
    /// A long session can do without that, and without the check that only those packets verify.
    pub keeps_log: bool,
    /// Strikes the first packet that is sent at or after a time.
    pub attack: Option<(Duration, Attack)>,
    transport: Transport,
    in_flight: InFlight,
    secret: Key,
}

/// What the present connection has on its way.
#[derive(Default)]
struct InFlight {
    /// A packet that the relay will send after the next.
    held: Option<Vec<u8>>,
    /// By their times of arrival, and then the order in which they were sent.
    datagrams: BTreeMap<(Duration, u64), Vec<u8>>,
    count: u64,
    stream: VecDeque<(Duration, Vec<u8>)>,
    /// Nothing will follow what is in flight on TCP.
    is_closed: bool,
    /// All that is sent is lost, and so is the news that it has closed.
    is_severed: bool,
}

impl Wire {
    pub fn new(path: Path, route: &Route, secret: Key) -> Self {
        let keys = PathSecret(Box::new(secret.clone()));
        Self {
            sending: SendThread::new(path.clone(), route, &keys),
            receiving: ReceiveThread::new(path.clone(), route, &keys),
            network: Network::default(),
            log: Vec::new(),
            keeps_log: true,
            attack: None,
            transport: route.transport,
            in_flight: InFlight::default(),
            secret,
            path,
        }
    }

    /// How its packets travel on the present connection.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// The time and size of each packet in its log.
    pub fn trace(&self) -> Vec<(Duration, usize)> {
        self.log.iter().map(|(time, packet)| (*time, packet.len())).collect()
    }

    /// The relay sends a packet of its own choosing.
    pub fn slip_in(&mut self, now: Duration, bytes: Vec<u8>) {
        self.transmit(now, bytes, self.transport == Transport::Tcp);
    }

    /// Runs the sending thread until it must wait, and then returns `None`. Call again otherwise.
    pub(crate) fn send(
        &mut self,
        now: Duration,
        around: &mut Surroundings<'_>,
        governor: &mut Governor,
    ) -> Option<Result<(), PathFault>> {
        Some(match self.sending.run(now, around, governor)? {
            Output::Burst => {
                for (packet, is_framed) in self.packets() {
                    self.relay(now, packet, is_framed);
                }
                if self.transport == Transport::Tcp {
                    self.sending.block_until(self.network.takes_more(now));
                }
                Ok(())
            }
            Output::Report(fault) => Err(fault),
            Output::Close(outcome) => {
                self.close(now);
                outcome
            }
        })
    }

    /// Has the receiving thread take the next packet that has arrived.
    pub(crate) fn receive(
        &mut self,
        now: Duration,
        around: &mut Surroundings<'_>,
    ) -> Option<Result<Option<Failure>, PathFault>> {
        let InFlight { datagrams, stream, is_closed, is_severed, .. } = &mut self.in_flight;
        while let Some(first) = datagrams.first_entry().filter(|first| first.key().0 <= now) {
            let ((arrived, _), bytes) = first.remove_entry();
            self.receiving.on_datagram(arrived, bytes);
        }
        while let Some((arrived, bytes)) = stream.pop_front_if(|(time, _)| *time <= now) {
            self.receiving.stream.0 = arrived;
            self.receiving.stream.1.extend(bytes);
        }
        self.receiving.run(now, around, *is_closed && stream.is_empty() && !*is_severed)
    }

    /// When anything next happens on it.
    pub(crate) fn next_event(
        &self,
        now: Duration,
        idle: Duration,
        records: &mut dyn Records,
    ) -> Option<Duration> {
        let datagram = self.in_flight.datagrams.first_key_value().map(|((time, _), _)| *time);
        let stream = self.in_flight.stream.front().map(|(time, _)| *time);
        let sending = self.sending.next_wake(now, idle, records);
        [datagram, stream, sending, self.receiving.next_wake(now)].into_iter().flatten().min()
    }

    /// The sending end closes the connection. The other learns of it after all that is in flight on TCP.
    pub(crate) fn close(&mut self, now: Duration) {
        self.sending.stop();
        self.transmit(now, Vec::new(), true);
        self.in_flight.is_closed = true;
    }

    /// Loses what is in flight, but for half of the first packet on TCP, and all that follows.
    pub(crate) fn sever(&mut self) {
        let unread = &mut self.receiving.stream.1;
        let first = self.in_flight.stream.pop_front().filter(|_| unread.is_empty());
        unread.extend(first.iter().flat_map(|(_, bytes)| &bytes[..bytes.len() / 2]));
        self.in_flight = InFlight { is_severed: true, ..InFlight::default() };
    }

    /// Loses what is in flight, and tells the receiver at once that the connection has closed.
    pub(crate) fn reset(&mut self) {
        self.in_flight = InFlight { is_closed: true, ..InFlight::default() };
    }

    /// Moves both ends to a new connection.
    pub(crate) fn resume(&mut self, route: &Route, now: Duration) {
        self.secret = Watched::derive(&self.secret, b"resumed");
        let secret = PathSecret(Box::new(self.secret.clone()));
        self.sending.resume(route, &secret, now);
        self.receiving.resume(route, &secret);
        self.transport = route.transport;
        self.network.forget_backlog();
        self.in_flight = InFlight::default();
    }

    /// Those of the sender's burst, each with whether it is for TCP.
    fn packets(&self) -> Vec<(Vec<u8>, bool)> {
        let burst = self.sending.sender.burst();
        let datagrams = burst.datagrams.chunks(self.transport.datagram_bytes().unwrap_or(1));
        let mut packets: Vec<_> = datagrams.map(|datagram| (datagram.to_vec(), false)).collect();
        let mut framed = burst.framed;
        while let Some(&frame) = framed.first_chunk() {
            let packet = framed.split_off(..FRAME_BYTES + u32::from_le_bytes(frame) as usize);
            packets.push((packet.expect("a frame is whole").to_vec(), true));
        }
        packets
    }

    /// Logs a packet, and passes it on as the relay sees fit.
    fn relay(&mut self, now: Duration, mut packet: Vec<u8>, is_framed: bool) {
        self.receiving.checks_packets = self.keeps_log;
        if self.keeps_log {
            self.receiving.genuine.insert(checksum(&packet));
            self.log.push((now, packet.clone()));
        }
        if is_framed != (self.transport == Transport::Tcp) {
            return self.transmit(now, packet, is_framed);
        }
        let attack = self.attack.take_if(|(from, _)| now >= *from).map(|(_, attack)| attack);
        let last_byte = packet.len() - 1;
        let mut next = None;
        match attack {
            Some(Attack::Flip(at)) => packet[last_byte * at / 1000] ^= 4,
            Some(Attack::Cut(at)) => packet.truncate(last_byte * at / 1000),
            Some(Attack::Shorten) => packet.truncate(last_byte),
            Some(Attack::Replay) => next = Some(packet.clone()),
            Some(Attack::Drop) => return,
            Some(Attack::Swap) => return self.in_flight.held = Some(packet),
            None => next = self.in_flight.held.take(),
        }
        for packet in [packet].into_iter().chain(next) {
            self.transmit(now, packet, is_framed);
        }
        self.in_flight.is_closed |= matches!(attack, Some(Attack::Cut(_)));
    }

    fn transmit(&mut self, now: Duration, bytes: Vec<u8>, is_framed: bool) {
        let in_flight = &mut self.in_flight;
        if in_flight.is_closed || in_flight.is_severed {
            return;
        }
        if is_framed {
            let arrives = self.network.carry_stream(now, Transport::Tcp.on_wire(bytes.len()));
            let after = in_flight.stream.back().map_or(arrives, |(time, _)| arrives.max(*time));
            return in_flight.stream.push_back((after, bytes));
        }
        let on_wire = self.transport.on_wire(bytes.len());
        for (arrives, bytes) in self.network.carry_datagram(now, bytes, on_wire) {
            in_flight.count += 1;
            in_flight.datagrams.insert((arrives, in_flight.count), bytes);
        }
    }
}
