//! The receiving end of a path.

use std::collections::TryReserveError;
use std::time::Duration;

use super::demux::{Demux, Sink};
use super::feedback::Feedback;
use super::packet::PacketHeader;
use super::path::{FRAME_BYTES, Path, Route, Transport};
use super::protection::{PacketKeys, PathSecret};
use super::receive_buffer::ReceiveBuffer;
use super::sender::slowed;
use crate::codec;
use crate::device::Direction;
use crate::failure::{Failure, Violation, ensure};
use crate::keys::Cipher;
use crate::link::LinkState;
use crate::rate::Rate;

/// With each packet, at most this many times its size is passed on of what was waiting. So a repair does
/// not start a long burst of work on the core that the sender may share.
const CATCH_UP: usize = 3;

/// Verifies packets, and passes the records in them on in order.
///
/// Its driver gives each packet to [`on_datagram`](Self::on_datagram) or
/// [`on_framed`](Self::on_framed), and what that returns to [`publish`](Self::publish).
pub struct Receiver<C> {
    path: Path,
    transport: Transport,
    keys: PacketKeys<C>,
    buffer: ReceiveBuffer,
    demux: Demux,
    /// The highest packet on this connection, and how slow it said that its sender was.
    highest: Option<(u64, u8)>,
    damaged: u64,
}

/// A packet that has been verified.
#[derive(Clone, Debug)]
pub struct Arrival {
    /// Why the link has broken, if the packet says so.
    pub failure: Option<Failure>,
    number: u64,
    header: PacketHeader,
    /// If not, it goes unacknowledged.
    is_kept: bool,
}

impl Arrival {
    /// Whether no packet follows on this path.
    pub fn is_last(&self) -> bool {
        self.header.end.last
    }
}

impl<C: Cipher> Receiver<C> {
    /// For a session's first connection. It takes and touches the memory of a window.
    pub fn new(path: Path, route: &Route, secret: &PathSecret) -> Result<Self, TryReserveError> {
        Ok(Self {
            transport: route.transport,
            keys: keys(&path, route, secret),
            buffer: ReceiveBuffer::new(path.window)?,
            demux: Demux::new(&path),
            highest: None,
            damaged: 0,
            path,
        })
    }

    /// Moves to a new connection, with its secret.
    pub fn resume(&mut self, route: &Route, secret: &PathSecret) {
        self.transport = route.transport;
        self.keys = keys(&self.path, route, secret);
        self.highest = None;
    }

    /// The size of the largest packet that can come.
    pub fn largest_packet(&self) -> usize {
        self.path.largest_packet(self.transport)
    }

    /// The datagrams that have failed to verify.
    pub fn damaged(&self) -> u64 {
        self.damaged
    }

    /// The rate that the link allows the other end, as that last said.
    pub fn link_rate(&self) -> Option<Rate> {
        self.highest.map(|(_, slowdown)| slowed(self.path.ceiling(self.transport), slowdown))
    }

    /// The length of the packet that follows these bytes on TCP.
    pub fn framed_len(&self, frame: [u8; FRAME_BYTES]) -> Result<usize, Failure> {
        let len = u32::from_le_bytes(frame) as usize;
        if len <= self.largest_packet() { Ok(len) } else { Err(self.altered()) }
    }

    /// Opens a datagram in place. One that fails to verify is as good as lost.
    pub fn on_datagram(
        &mut self,
        datagram: &mut [u8],
        sink: &mut impl Sink,
    ) -> Result<Option<Arrival>, Failure> {
        let arrival = self.on_packet(datagram, sink)?;
        // What comes before the first packet is most likely a straggler from the handshake.
        self.damaged += u64::from(arrival.is_none() && self.highest.is_some());
        Ok(arrival)
    }

    /// Opens a packet from TCP. Nothing there is damaged by chance, so one that fails to verify
    /// breaks the link.
    pub fn on_framed(
        &mut self,
        packet: &mut [u8],
        sink: &mut impl Sink,
    ) -> Result<Arrival, Failure> {
        self.on_packet(packet, sink)?.ok_or_else(|| self.altered())
    }

    /// Tells this end's sender and link of a packet. `stamp` has the kernel's time of its arrival, and
    /// the socket's count of datagrams that it had no room for.
    pub fn publish(
        &self,
        arrival: &Arrival,
        stamp: (Duration, u32),
        feedback: &mut Feedback,
        link: &mut LinkState,
    ) {
        feedback.note(arrival.number, &arrival.header, stamp, arrival.is_kept);
        feedback.delivered = self.buffer.delivered();
        link.on_signal(arrival.header.end, arrival.failure.as_ref(), stamp.0);
    }

    /// Whether it must be [retried](Self::retry) until the sink has room. With padding the next
    /// packet does that.
    pub fn is_stalled(&self) -> bool {
        self.buffer.is_stalled() && !self.path.mode.pads_wire()
    }

    /// Passes on what was waiting for room in the sink.
    pub fn retry(&mut self, sink: &mut impl Sink) -> Result<(), Failure> {
        self.buffer.drain(usize::MAX, |bytes| self.demux.feed(bytes, sink))
    }

    fn on_packet(
        &mut self,
        packet: &mut [u8],
        sink: &mut impl Sink,
    ) -> Result<Option<Arrival>, Failure> {
        let most = CATCH_UP * packet.len();
        let Some((number, contents)) = self.keys.open(packet) else { return Ok(None) };
        let (header, payload) = PacketHeader::read(contents)?;
        self.highest = self.highest.max(Some((number, header.slowdown)));
        if header.has_failure {
            ensure(header.end.last, Violation::MalformedPacket)?;
            let failure = Some(codec::decode::<Failure>(payload)?.printable());
            return Ok(Some(Arrival { failure, number, header, is_kept: true }));
        }
        let mut deliver = |bytes: &[u8]| self.demux.feed(bytes, sink);
        let is_kept = self.buffer.insert(header.offset, payload, &mut deliver)?;
        self.buffer.drain(most, deliver)?;
        Ok(Some(Arrival { failure: None, number, header, is_kept }))
    }

    fn altered(&self) -> Failure {
        let to = if self.path.direction == Direction::Up { "server" } else { "client" };
        Failure::Integrity(format!("a packet to the {to} was altered on its way over TCP"))
    }
}

fn keys<C: Cipher>(path: &Path, route: &Route, secret: &PathSecret) -> PacketKeys<C> {
    let epoch = path.epoch_bytes / path.largest_packet(route.transport) as u64;
    PacketKeys::for_stream(secret, path.direction, epoch)
}
