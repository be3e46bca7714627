//! The ticks, rates and packet sizes of the paths between a client and a server.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::pacer::lead;
use crate::device::Direction;
use crate::params::{Connection, Flow, Mode, SessionParams, TickSchedule};
use crate::rate::Rate;

/// The size of a datagram. It fits the least MTU of IPv6, and so nearly every tunnel. With its headers
/// it is 10,000 bits.
pub const DATAGRAM_BYTES: usize = 1202;
/// The size where that does not pass. It fits the least MTU of IPv4.
pub const SMALL_DATAGRAM_BYTES: usize = 548;
/// The most that is sent as datagrams. One thread cannot take in many more, and TCP is faster.
pub const DATAGRAM_CEILING: Rate = Rate::megabits(2000);
/// Over TCP, each packet follows its length in this many bytes.
pub const FRAME_BYTES: usize = 4;
/// The largest packet over TCP.
pub const LARGEST_PACKET: usize = 4 << 20;

/// IPv6 and UDP. IPv4 takes less, even with Ethernet's header.
const DATAGRAM_HEADERS: u64 = 40 + 8;
/// Ethernet, IPv6 and TCP with its timestamps, for each segment and for an acknowledgement.
const SEGMENT_HEADERS: u64 = 14 + 40 + 32;
const SEGMENT_BYTES: u64 = 1514;
/// The largest packet in a mode without padding.
const UNPADDED_BYTES: usize = 256 << 10;
/// A longer tick is divided, so that its packets do not come as one burst.
const LONGEST_TICK: Duration = Duration::from_millis(1);
/// With more paths than this, a tick of each for every report would take too many cores.
const PATHS_IN_STEP: u8 = 4;
/// Below this rate one path is enough.
const ONE_PATH: Rate = Rate::megabits(1000);
/// A path holds what it sends in this time until that is acknowledged. Three repairs of one packet
/// fit, at a round trip of 250 ms.
const WINDOW_TIME: Duration = Duration::from_secs(1);
const LEAST_WINDOW: u64 = 1 << 20;
/// The most that a link's paths hold together, unless the schedule's own windows are larger.
const MOST_WINDOW: u64 = 64 << 20;

/// How packets travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    /// As datagrams of [`DATAGRAM_BYTES`].
    Datagrams,
    /// As datagrams of [`SMALL_DATAGRAM_BYTES`].
    SmallDatagrams,
    /// Over TCP. A tick's bytes are one packet.
    Tcp,
}

/// What a handshake has found out about the network, and chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// How packets travel.
    pub transport: Transport,
    /// How many paths share the rate. Datagrams have one. It stays the same for a whole session.
    pub paths: u8,
    /// What the link carried up and down, where that was less than it was offered.
    pub measured: [Option<Rate>; 2],
}

/// One direction of one socket between a client and a server.
#[derive(Clone, Debug)]
pub struct Path {
    /// Its place among its link's paths. The first carries all commands.
    pub index: u8,
    /// The way.
    pub direction: Direction,
    /// The session's mode.
    pub mode: Mode,
    /// When it may send.
    pub ticks: TickSchedule,
    /// How long before a tick the work on its packets starts.
    pub lead: Duration,
    /// The flows whose records it carries, commands first, each with the place of its GPU on the server.
    pub channels: Vec<(u8, Flow)>,
    /// Bytes of the stream that may be unacknowledged.
    pub(super) window: usize,
    pub(super) epoch_bytes: u64,
    ceiling: Rate,
    paths: u8,
}

/// The size of a packet, as the socket takes it and as the rate counts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PacketSize {
    pub(super) bytes: usize,
    pub(super) on_wire: u64,
}

impl Transport {
    /// The size of its datagrams, if it has any.
    pub fn datagram_bytes(self) -> Option<usize> {
        match self {
            Self::Datagrams => Some(DATAGRAM_BYTES),
            Self::SmallDatagrams => Some(SMALL_DATAGRAM_BYTES),
            Self::Tcp => None,
        }
    }

    /// The most that it sends under a ceiling.
    pub fn limit(self, ceiling: Rate) -> Rate {
        if self == Self::Tcp { ceiling } else { ceiling.min(DATAGRAM_CEILING) }
    }

    /// What a packet of some size takes of the rate.
    pub fn on_wire(self, bytes: usize) -> u64 {
        let bytes = bytes as u64;
        if self != Self::Tcp {
            return bytes + DATAGRAM_HEADERS;
        }
        let framed = bytes + FRAME_BYTES as u64;
        framed + SEGMENT_HEADERS * (1 + framed.div_ceil(SEGMENT_BYTES - SEGMENT_HEADERS))
    }

    /// The packets for a tick that may send this many bytes.
    pub(super) fn size(self, budget: u64) -> PacketSize {
        if let Some(bytes) = self.datagram_bytes() {
            return PacketSize { bytes, on_wire: self.on_wire(bytes) };
        }
        let even = budget / budget.div_ceil(LARGEST_PACKET as u64).max(1);
        let on_wire = even.max(Self::Datagrams.on_wire(DATAGRAM_BYTES));
        let headers = SEGMENT_HEADERS * (1 + on_wire.div_ceil(SEGMENT_BYTES));
        PacketSize { bytes: (on_wire - headers) as usize - FRAME_BYTES, on_wire }
    }
}

impl Route {
    /// For a link that carries whatever it is given.
    pub fn unlimited(params: &SessionParams, transport: Transport) -> Self {
        let paths = if transport == Transport::Tcp { Self::tcp_paths(params) } else { 1 };
        Self { transport, paths, measured: [None; 2] }
    }

    /// How many paths a session has if it starts over TCP.
    pub fn tcp_paths(params: &SessionParams) -> u8 {
        let ceiling = params.ceiling();
        if ceiling.up.max(ceiling.down) > ONE_PATH { params.schedule.connections } else { 1 }
    }

    /// Whether a session can take it.
    pub fn fits(&self, params: &SessionParams) -> bool {
        match self.transport {
            Transport::Tcp => [1, Self::tcp_paths(params)].contains(&self.paths),
            _ => self.paths == 1 && params.mode.pads_wire(),
        }
    }
}

impl Path {
    /// One of some paths, on checked parameters.
    pub fn new(params: &SessionParams, paths: u8, index: u8, direction: Direction) -> Self {
        let is_carried = |connection: &Connection| match *connection {
            Connection::Data(turn) => turn % paths == index,
            _ => index == 0,
        };
        let carried = || params.connections().filter(is_carried);
        let flows = carried().map(|connection| params.flow(connection, direction));
        let channels: Vec<_> =
            flows.flat_map(|flow| (0..params.gpus).map(move |gpu| (gpu, flow))).collect();
        let whole = params.ceiling().of(direction);
        let ceiling = Rate(whole.0 / u64::from(paths)).max(Rate::LEAST);
        // Ticks keep in step with the first channel, so that a record seldom waits for one.
        let TickSchedule { first, period } = channels[0].1.handovers();
        // A short read may leave on any channel, so then every path has a tick for each report.
        let schedule = &params.schedule;
        let is_in_step = params.mode.pads_bus() && schedule.is_in_step() && paths <= PATHS_IN_STEP;
        let period = if is_in_step { period.min(schedule.commands.interval) } else { period };
        let period = period / period.as_nanos().div_ceil(LONGEST_TICK.as_nanos()) as u32;
        // Uploads may have to come from main memory, so only a path down stays quick on a longer tick.
        let cadence =
            if direction == Direction::Down { params.schedule.commands.interval } else { period };
        let may_be_datagrams = paths == 1 && ceiling <= DATAGRAM_CEILING;
        let lead = lead(period, cadence.min(period), ceiling.bytes_in(period), may_be_datagrams);
        let first = if direction == Direction::Down { first + lead } else { first };
        let lane = params.schedule.data(direction);
        let most = MOST_WINDOW.max(u64::from(lane.window) * u64::from(lane.record));
        let window = whole.bytes_in(WINDOW_TIME).min(most) / u64::from(paths);
        Self {
            index,
            direction,
            mode: params.mode,
            ticks: TickSchedule { first, period },
            lead,
            channels,
            window: window.max(LEAST_WINDOW) as usize,
            epoch_bytes: params.epoch_bytes,
            ceiling,
            paths,
        }
    }

    /// The most that it sends.
    pub fn ceiling(&self, transport: Transport) -> Rate {
        transport.limit(self.ceiling)
    }

    /// The size of its largest packet.
    pub fn largest_packet(&self, transport: Transport) -> usize {
        let budget = self.ceiling(transport).bytes_in(self.ticks.period);
        match self.mode.pads_wire() {
            true => transport.size(budget.min(LARGEST_PACKET as u64)).bytes.max(DATAGRAM_BYTES),
            false => UNPADDED_BYTES,
        }
        // A slightly smaller budget can need one segment less, and so leave more for the packet.
        .saturating_add(SEGMENT_HEADERS as usize)
    }

    /// Its part of a rate that is for the whole link.
    pub(super) fn share(&self, rate: Rate) -> Rate {
        Rate(rate.0 / u64::from(self.paths)).max(Rate::LEAST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_never_takes_more_of_the_wire_than_is_counted() {
        for budget in (0..20_000).chain([4 << 20, (4 << 20) + 1, 50 << 20]) {
            let size = Transport::Tcp.size(budget);
            assert!(Transport::Tcp.on_wire(size.bytes) <= size.on_wire, "{budget}");
            assert!((1000..=LARGEST_PACKET).contains(&size.bytes), "{budget}");
        }
        assert_eq!(Transport::Datagrams.size(0).on_wire * 8, 10_000);
    }
}
