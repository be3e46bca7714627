//! The clients whose datagrams are carried. Each has a socket of its own towards the server, which
//! is how the server's answers find their way back.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use evenbeat_core::device::Direction;
use parking_lot::Mutex;

use super::socket::{Path, Socket};
use crate::overload::{RateLimitedLog, to_close};

/// Client addresses whose datagrams a relay carries at once. Past that, those that the server has not
/// answered make room.
pub const FLOWS: usize = 256;
/// A flow that is silent for this long in one direction is closed.
const SILENCE: Duration = Duration::from_secs(60);
/// Making room takes the time of many datagrams, so a flood from ever new addresses may do it only
/// this often. That also leaves the server a quarter of a second to answer each.
const DISPLACEMENT_GAP: Duration = Duration::from_millis(1);

pub(super) struct Flow {
    pub(super) number: u64,
    pub(super) client: Path,
    pub(super) server: Path,
    pub(super) upstream: Socket,
    opened: Instant,
    /// When the latest datagram came, up and down.
    heard: [Mutex<Option<Instant>>; 2],
}

/// The open flows by their numbers, which is also from the oldest.
pub(super) type Numbered = Mutex<BTreeMap<u64, Arc<Flow>>>;

/// Opens and closes flows. Only the thread that hears the clients does that.
#[derive(Default)]
pub(super) struct Flows {
    by_client: HashMap<Path, Arc<Flow>>,
    pub(super) numbered: Arc<Numbered>,
    displaced: Option<Instant>,
    log: RateLimitedLog,
}

impl Flow {
    pub(super) fn open(
        number: u64,
        client: Path,
        server: SocketAddr,
        now: Instant,
    ) -> io::Result<Self> {
        let (upstream, server) = Socket::connect(server)?;
        Ok(Self { number, client, server, upstream, opened: now, heard: Default::default() })
    }

    pub(super) fn hear(&self, direction: Direction, time: Instant) {
        *self.heard[direction as usize].lock() = Some(time);
    }

    /// A relay can check no key, but a server sends no datagram to a stranger.
    pub(super) fn is_answered(&self) -> bool {
        self.heard[Direction::Down as usize].lock().is_some()
    }

    fn is_silent(&self, now: Instant) -> bool {
        self.heard.iter().any(|heard| now - heard.lock().unwrap_or(self.opened) >= SILENCE)
    }
}

impl Flows {
    /// A client's flow. `open` is called for a new one, if there is room.
    pub(super) fn of(
        &mut self,
        client: Path,
        now: Instant,
        open: impl FnOnce() -> io::Result<Flow>,
    ) -> Option<&Arc<Flow>> {
        if !self.by_client.contains_key(&client) {
            if self.by_client.len() >= FLOWS && !self.make_room(client, now) {
                return None;
            }
            let complain =
                |error| self.log.add(client.remote, format_args!("datagrams dropped: {error}"));
            let flow = Arc::new(open().map_err(complain).ok()?);
            self.numbered.lock().insert(flow.number, Arc::clone(&flow));
            self.by_client.insert(client, flow);
        }
        self.by_client.get(&client)
    }

    pub(super) fn close_silent(&mut self, now: Instant) {
        self.log.flush();
        for (_, flow) in self.by_client.extract_if(|_, flow| flow.is_silent(now)) {
            self.numbered.lock().remove(&flow.number);
        }
    }

    /// Closes a flow that may be a stranger's, if there is one.
    fn make_room(&mut self, newcomer: Path, now: Instant) -> bool {
        if self.displaced.is_some_and(|time| now - time < DISPLACEMENT_GAP) {
            return false;
        }
        self.displaced = Some(now);
        let mut suspects: Vec<_> = self.by_client.values().filter(|it| !it.is_answered()).collect();
        suspects.sort_unstable_by_key(|flow| flow.number);
        let kinds = suspects.iter().map(|flow| (flow.client.remote.ip(), false));
        let Some(suspect) = to_close(kinds).next() else {
            let why = format_args!("datagrams dropped: those of {FLOWS} addresses are carried");
            self.log.add(newcomer.remote, why);
            return false;
        };
        let Flow { number, client, .. } = **suspects[suspect];
        self.numbered.lock().remove(&number);
        self.by_client.remove(&client);
        self.log
            .add(client.remote, "closed to make room: the server has not answered its datagrams");
        true
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    /// Flows from made-up ports. No datagram is sent.
    struct Table {
        flows: Flows,
        server: UdpSocket,
        now: Instant,
    }

    impl Table {
        fn new() -> Self {
            let server = UdpSocket::bind("127.0.0.1:0").unwrap();
            Self { flows: Flows::default(), server, now: Instant::now() }
        }

        /// Hears a client, and gives its flow if it has one.
        fn hear(&mut self, port: usize) -> Option<Arc<Flow>> {
            let client = Path { remote: ([127, 0, 0, 1], port as u16).into(), local: None };
            let open = || Flow::open(port as u64, client, self.server.local_addr()?, self.now);
            let flow = self.flows.of(client, self.now, open)?;
            flow.hear(Direction::Up, self.now);
            Some(Arc::clone(flow))
        }

        fn ports(&self) -> Vec<u64> {
            let ports: Vec<_> = self.flows.numbered.lock().keys().copied().collect();
            assert_eq!(ports.len(), self.flows.by_client.len());
            ports
        }
    }

    #[test]
    fn only_unanswered_flows_make_room_and_only_so_often() {
        let mut table = Table::new();
        for port in 0..FLOWS {
            let flow = table.hear(port).unwrap();
            if ![7, 9].contains(&port) {
                flow.hear(Direction::Down, table.now);
            }
        }
        table.hear(FLOWS).unwrap().hear(Direction::Down, table.now);
        assert!(!table.ports().contains(&7) && table.ports().contains(&9));
        assert!(table.hear(FLOWS + 1).is_none());
        table.now += DISPLACEMENT_GAP;
        table.hear(FLOWS + 1).unwrap().hear(Direction::Down, table.now);

        let answered = table.ports();
        table.now += DISPLACEMENT_GAP;
        assert!(table.hear(FLOWS + 2).is_none() && table.hear(0).is_some());
        assert_eq!((table.ports(), answered.len()), (answered, FLOWS));
    }

    #[test]
    fn a_flow_is_closed_once_either_end_is_silent() {
        let mut table = Table::new();
        let [busy, deserted, unanswered] = [0, 1, 2].map(|port| table.hear(port).unwrap());
        let start = table.now;
        table.now += SILENCE / 2;
        [&busy, &unanswered].iter().for_each(|flow| flow.hear(Direction::Up, table.now));
        [&busy, &deserted].iter().for_each(|flow| flow.hear(Direction::Down, table.now));
        table.flows.close_silent(start + SILENCE - Duration::from_nanos(1));
        assert_eq!(table.ports(), [0, 1, 2]);
        table.flows.close_silent(start + SILENCE);
        assert_eq!(table.ports(), [0]);
        assert_eq!(Arc::strong_count(&deserted), 1, "its socket would stay open");
    }
}
