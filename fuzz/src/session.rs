//! The shipped ends of a small session, which take records with their headers in the clear.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use evenbeat_backend_sim::{SimConfig, SimGpu};
use evenbeat_core::client::Client;
use evenbeat_core::device::{Device, Direction, Key, Setup};
use evenbeat_core::ending::Verdict;
use evenbeat_core::flow::{Receiver, Sender};
use evenbeat_core::keys::{FlowSecrets, GpuSecrets};
use evenbeat_core::record::{HEAD_BYTES, Header, OVERHEAD_BYTES};
use evenbeat_core::schedule::{Lane, Schedule};
use evenbeat_core::terms::{Connection, Flow, Mode, Terms};
use evenbeat_core::worker::{self, Port, Worker, joins_port, port_records};
use evenbeat_runtime::HostCipher;

pub const RECORD: usize = 1024;
const TICK: Duration = Duration::from_micros(100);

/// A record's connection, and its header and content in the clear.
pub type Clear = (Connection, Vec<u8>);

/// Two bits choose the mode, and one the number of connections.
pub fn terms(choice: u8) -> Terms {
    let lane = Lane { interval: TICK, record: RECORD as u32, window: 4 };
    let (launches, connections, opening) = (8, 1 + (choice >> 2 & 1), 2 * TICK);
    let schedule =
        Schedule { commands: lane, up: lane, down: lane, launches, connections, opening };
    let modes = [Mode::Baseline, Mode::Batched, Mode::Managed, Mode::Encrypted];
    Terms { mode: modes[usize::from(choice & 3)], schedule, epoch_bytes: 0, ..Terms::default() }
}

/// The records with content that a client sends in one tick.
pub fn send(client: &mut Client, terms: &Terms) -> Vec<Clear> {
    let next = |connection| {
        let mut record = vec![0; HEAD_BYTES + RECORD];
        let header = client.load(connection).write(&mut record);
        clear(connection, header, record)
    };
    terms.connections().filter_map(next).collect()
}

/// Gives a client a record, unless its header is malformed. Says whether it did.
pub fn receive(client: &mut Client, connection: Connection, record: &[u8]) -> bool {
    let Some((header, record)) = whole(record) else { return false };
    let content = header.content(&record);
    match header.failure.then(|| evenbeat_core::codec::decode(content)) {
        Some(Ok(failure) | Err(failure)) => client.fail(failure),
        None => client.receive(connection, &header, Bytes::copy_from_slice(content)),
    }
    client.advance();
    true
}

/// A worker on the simulator, and the wire's process in front of it.
pub struct Server {
    pub gpu: SimGpu,
    worker: Option<Worker<HostCipher>>,
    links: Links,
    now: Duration,
}

struct Links(Vec<[Hop; 2]>);

/// Both ends of a flow, and its queue in the port.
struct Hop {
    sender: Sender<HostCipher>,
    receiver: Receiver<HostCipher>,
    queue: VecDeque<Vec<u8>>,
}

impl Server {
    pub fn new(terms: &Terms) -> Self {
        let (mut links, mut secrets) = (Vec::new(), Vec::new());
        for connection in terms.connections() {
            let [(up_hop, up), (down_hop, down)] = [Direction::Up, Direction::Down]
                .map(|direction| Hop::new(terms.flow(connection, direction)));
            links.push([up_hop, down_hop]);
            secrets.push(GpuSecrets { up, down });
        }
        let setup = Setup { arena_bytes: Some(64 << 10), ..worker::setup(terms) };
        let mut gpu = SimGpu::open(&SimConfig::default(), &setup).unwrap();
        let worker = Some(Worker::new(terms, &secrets, &mut gpu).unwrap());
        Self { gpu, worker, links: Links(links), now: Duration::ZERO }
    }

    /// Takes a record as if from a client with the keys. Says whether the link would stay open.
    pub fn take(&mut self, connection: Connection, record: &[u8]) -> bool {
        let up = &mut self.links.0[connection.index()][0];
        let flow = *up.sender.flow();
        let Some((header, record)) = up.carry(record) else { return false };
        if joins_port(&flow, &header, !up.queue.is_empty()) {
            up.queue.push_back(record);
        }
        up.queue.len() <= port_records(&flow)
    }

    /// Runs for a tick, and returns the records with content that reach the client.
    pub fn tick(&mut self) -> Vec<Clear> {
        let end = self.now + TICK;
        while let Some(worker) = self.worker.as_mut().filter(|_| self.now < end) {
            match worker.step(self.now, &mut self.gpu, &mut self.links) {
                Ok(due) => {
                    self.gpu.advance(self.now);
                    self.now = due.unwrap_or(end).max(self.now);
                    while self.gpu.advance(self.now).is_some_and(|due| due <= self.now) {}
                }
                Err(_) => self.worker = None,
            }
        }
        let next = |[_, down]: &mut [Hop; 2]| {
            let record = down.queue.pop_front()?;
            let (header, record) = down.carry(&record)?;
            clear(down.sender.flow().connection, header, record)
        };
        self.links.0.iter_mut().filter_map(next).collect()
    }
}

impl Hop {
    fn new(flow: Flow) -> (Self, Box<Key>) {
        let secrets =
            FlowSecrets::derive::<HostCipher>(&Key([1; 32]), 0, flow.connection, flow.direction);
        let (sender, receiver) = (Sender::new(flow, &secrets), Receiver::new(flow, &secrets));
        (Self { sender, receiver, queue: VecDeque::new() }, secrets.gpu)
    }

    fn carry(&mut self, record: &[u8]) -> Option<(Header, Vec<u8>)> {
        let (header, mut room) = whole(record)?;
        self.sender.prepare();
        let mut record = self.sender.finish(TICK, header, Verdict::default(), &mut room).to_vec();
        Some((self.receiver.open(&mut record).ok()?.header, record))
    }
}

impl Port for Links {
    fn peek(&mut self, connection: Connection) -> Option<&[u8]> {
        Some(self.0[connection.index()][0].queue.front()?)
    }

    fn pop(&mut self, connection: Connection) {
        self.0[connection.index()][0].queue.pop_front();
    }

    fn has_backlog(&self, connection: Connection) -> bool {
        !self.0[connection.index()][1].queue.is_empty()
    }

    fn push(&mut self, connection: Connection, write: &mut dyn FnMut(&mut [u8])) -> bool {
        let down = &mut self.0[connection.index()][1];
        let fits = down.queue.len() < port_records(down.sender.flow());
        if fits {
            write(down.queue.push_back_mut(vec![0; OVERHEAD_BYTES + RECORD]));
        }
        fits
    }
}

/// Fills a record out to its full size with zeros, and reads its header.
fn whole(record: &[u8]) -> Option<(Header, Vec<u8>)> {
    let mut record = record.to_vec();
    record.resize(OVERHEAD_BYTES + RECORD, 0);
    Some((Header::read(&record, RECORD).ok()?, record))
}

fn clear(connection: Connection, header: Header, mut record: Vec<u8>) -> Option<Clear> {
    header.write(&mut record);
    record.truncate(HEAD_BYTES + header.used as usize);
    (!header.is_cover()).then_some((connection, record))
}
