//! A link with no client and no GPU, for tests of the wire that must run for long or at a high rate.

use std::collections::BTreeMap;
use std::time::Duration;

use evenbeat_core::link::program_ended;
use evenbeat_core::params::{Connection, Flow, Mode, SessionParams};
use evenbeat_core::rate::{Governor, Rate, Rates};
use evenbeat_core::record::{HEAD_BYTES, Header};
use evenbeat_core::schedule::{Schedule, Tempo};
use evenbeat_core::wire::{Route, Transport};

use crate::link::SimLink;
use crate::nonces;
use crate::process::noise;
use crate::records::Records;

/// How often a sender without padding looks for content.
const IDLE: Duration = Duration::from_millis(1);
/// A record's content starts at its offset in the pattern, modulo this prime.
const SHIFTS: u64 = 251;

pub struct BareLink {
    pub now: Duration,
    pub link: SimLink,
    pub governor: Governor,
    pub traffic: Traffic,
}

/// Bulk data, of which every byte is checked as it arrives. Each array is indexed by direction.
pub struct Traffic {
    /// The bytes that have yet to be sent.
    pub wanted: [u64; 2],
    pub sent: [u64; 2],
    pub received: [u64; 2],
    /// What each channel has sent and received.
    offsets: BTreeMap<(usize, u8, Connection), [u64; 2]>,
    pattern: Vec<u8>,
}

/// Parameters for a ceiling, in a mode whose records need no GPU.
pub fn params(ceiling: Rate) -> SessionParams {
    let rates = Rates::both(ceiling);
    let schedule = Schedule::derive(rates, Tempo::Slow);
    SessionParams { mode: Mode::Managed, schedule, rates: Some(rates), ..SessionParams::default() }
}

impl BareLink {
    pub fn over(transport: Transport, params: &SessionParams) -> Self {
        Self::with_route(params, Route::unlimited(params, transport))
    }

    pub fn with_route(params: &SessionParams, route: Route) -> Self {
        params.check().unwrap();
        nonces::forget();
        let largest = params.schedule.up.record.max(params.schedule.down.record);
        Self {
            now: Duration::ZERO,
            link: SimLink::new(params, route, 0),
            governor: Governor::new(params.leak_bits, params.length),
            traffic: Traffic {
                wanted: [0; 2],
                sent: [0; 2],
                received: [0; 2],
                offsets: BTreeMap::new(),
                pattern: noise(0, u64::from(largest) + SHIFTS),
            },
        }
    }

    /// Does all that is due before a time.
    pub fn run_to(&mut self, time: Duration) {
        while self.now < time {
            self.now = self.step().map_or(time, |next| next.clamp(self.now, time));
        }
    }

    /// Ends the program, and runs the session to its end.
    pub fn finish(&mut self) {
        program_ended(&mut [&mut self.link.client.state], self.now);
        while let Some(next) = self.step() {
            self.now = self.now.max(next);
        }
    }

    /// Does all that is due, and says when anything next happens.
    fn step(&mut self) -> Option<Duration> {
        self.link.receive(self.now, &mut self.traffic);
        self.link.advance(self.now);
        self.link.send(self.now, &mut self.traffic, &mut self.governor);
        self.link.advance(self.now);
        self.link.next_event(self.now, IDLE, true, &mut self.traffic)
    }
}

impl Traffic {
    /// Whether all that was wanted has arrived.
    pub fn is_done(&self) -> bool {
        self.wanted == [0; 2] && self.sent == self.received
    }

    fn offsets(&mut self, gpu: u8, flow: &Flow) -> &mut [u64; 2] {
        self.offsets.entry((flow.direction as usize, gpu, flow.connection)).or_default()
    }

    fn content(&self, header: &Header) -> &[u8] {
        &self.pattern[(header.offset % SHIFTS) as usize..][..header.used as usize]
    }
}

impl Records for Traffic {
    fn has_content(&mut self, _: u8, flow: &Flow) -> bool {
        flow.connection != Connection::Commands && self.wanted[flow.direction as usize] > 0
    }

    fn take(&mut self, gpu: u8, flow: &Flow, record: &mut [u8]) -> Header {
        if !self.has_content(gpu, flow) {
            return Header::default();
        }
        let way = flow.direction as usize;
        let used = self.wanted[way].min(flow.capacity as u64);
        self.wanted[way] -= used;
        self.sent[way] += used;
        let [sent, _] = self.offsets(gpu, flow);
        let header = Header { used: used as u32, offset: *sent, ..Header::default() };
        *sent += used;
        record[HEAD_BYTES..][..used as usize].copy_from_slice(self.content(&header));
        header
    }

    fn put(&mut self, gpu: u8, flow: &Flow, header: &Header, record: Vec<u8>) {
        assert!(header.content(&record) == self.content(header), "wrong data");
        let [_, received] = self.offsets(gpu, flow);
        assert_eq!(header.offset, *received, "a record is out of order");
        *received += u64::from(header.used);
        self.received[flow.direction as usize] += u64::from(header.used);
    }
}
