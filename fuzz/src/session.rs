//! The shipped ends of a small session, which take records with their headers in the clear.

use std::collections::VecDeque;
use std::io::Read;
use std::time::Duration;

use evenbeat_backend_sim::{SimConfig, SimGpu};
use evenbeat_core::client::{Client, RecordContent};
use evenbeat_core::device::{Device, DeviceInfo, Direction, GpuId, Key, Setup};
use evenbeat_core::keys::{FlowSecrets, GpuSecrets};
use evenbeat_core::params::{Connection, Flow, Mode, PerConnection, SessionParams};
use evenbeat_core::record::{BodyCipher, HEAD_BYTES, Header, OVERHEAD_BYTES};
use evenbeat_core::schedule::{Lane, Schedule};
use evenbeat_core::store::{Kind, Salt, State, StoreSecret, Summary};
use evenbeat_core::worker::{self, CopyJob, Rings, Worker, ring_records};
use evenbeat_runtime::HostCipher;

pub const RECORD: usize = 1024;
const TICK: Duration = Duration::from_micros(100);

/// A record's GPU and connection, and its header and content in the clear.
pub type Clear = (Place, Vec<u8>);
pub type Place = (GpuId, Connection);

/// Two bits choose the mode, one the number of connections, and one the number of GPUs.
pub fn params(choice: u8) -> SessionParams {
    let lane = Lane { interval: TICK, record: RECORD as u32, window: 4 };
    let launches = 8;
    let connections = 1 + (choice >> 2 & 1);
    let opening = 2 * TICK;
    let commands = lane;
    let up = lane;
    let down = lane;
    let peers = lane;
    let schedule = Schedule { commands, up, down, peers, launches, connections, opening };
    let modes = [Mode::Baseline, Mode::Batched, Mode::Managed, Mode::Encrypted];
    let mode = modes[usize::from(choice & 3)];
    let gpus = 1 + (choice >> 3 & 1);
    SessionParams { mode, schedule, gpus, epoch_bytes: 0, ..SessionParams::default() }
}

/// The kind of step for a record.
pub fn kind((gpu, connection): Place) -> u8 {
    gpu.0 << 2 | connection.wire_index() as u8
}

/// Its inverse. In any other kind of step, time passes.
pub fn place(params: &SessionParams, wanted: u8) -> Option<Place> {
    places(params).find(|&place| kind(place) == wanted)
}

fn places(params: &SessionParams) -> impl Iterator<Item = Place> {
    let gpus = GpuId::all(params.gpus.into());
    gpus.flat_map(|gpu| params.connections().map(move |connection| (gpu, connection)))
}

/// The records with content that a client sends in one tick.
pub fn send(client: &mut Client, params: &SessionParams) -> Vec<Clear> {
    let next = |(gpu, connection)| {
        let mut record = vec![0; HEAD_BYTES + RECORD];
        let mut load = RecordContent::default();
        client.take_content(gpu, connection, &mut load);
        let header = load.write(&mut record);
        clear((gpu, connection), header, record)
    };
    places(params).filter_map(next).collect()
}

/// Gives a client a record, unless its header is malformed. Says whether it did.
pub fn receive(client: &mut Client, (gpu, connection): Place, record: &[u8]) -> bool {
    let Some((header, record)) = whole(record) else { return false };
    let content = header.content(&record);
    match header.failure.then(|| evenbeat_core::codec::decode(content)) {
        Some(Ok(failure)) => client.worker_failed(header.generation, failure),
        Some(Err(failure)) => client.fail(failure),
        None => client.receive(gpu, connection, &header, content.to_vec().into()),
    }
    client.advance();
    true
}

/// Workers on the simulator, and the server's main process in front of them.
pub struct Server {
    params: SessionParams,
    nodes: Vec<Node>,
}

struct Node {
    gpu: SimGpu,
    worker: Option<Worker<HostCipher>>,
    links: Links,
    now: Duration,
}

struct Links(PerConnection<[Leg; 2]>);

/// A flow's ring, and the client's cipher for it. Between GPUs, only the queue is used.
struct Leg {
    flow: Flow,
    cipher: BodyCipher<HostCipher>,
    queue: VecDeque<Vec<u8>>,
}

impl Server {
    pub fn new(params: &SessionParams) -> Self {
        let nodes = GpuId::all(params.gpus.into()).map(|gpu| Node::new(params, gpu)).collect();
        Self { params: params.clone(), nodes }
    }

    pub fn gpus(&self) -> Vec<DeviceInfo> {
        self.nodes.iter().map(|node| node.gpu.info().clone()).collect()
    }

    /// Takes a record as if from a client with the keys. Says whether the link would stay open.
    pub fn take(&mut self, (gpu, connection): Place, record: &[u8]) -> bool {
        let up = &mut self.nodes[gpu.index()].links.0[connection][0];
        // What the wire lets through says nothing of a seal or a failure that it does not have.
        let Some((header, mut record)) = whole(record) else { return false };
        let header = Header { gpu_counter: None, failure: false, ..header };
        if !up.cipher.seal(header, &mut record).is_cover() {
            up.queue.push_back(record);
        }
        up.queue.len() <= ring_records(&up.flow)
    }

    /// Runs for a tick, and returns the records with content that reach the client.
    pub fn tick(&mut self) -> Vec<Clear> {
        self.nodes.iter_mut().for_each(Node::tick);
        if let [first, second] = &mut self.nodes[..] {
            let both = first.links.0.iter_mut().zip(second.links.0.iter_mut());
            for (first, second) in both.skip(self.params.connections().count()) {
                first[0].queue.append(&mut second[1].queue);
                second[0].queue.append(&mut first[1].queue);
            }
        }
        let next = |(gpu, connection): Place| {
            let down = &mut self.nodes[gpu.index()].links.0[connection][1];
            let (header, mut record) = whole(&down.queue.pop_front()?)?;
            if !header.is_cover() {
                down.cipher.open(&header, &mut record).ok()?;
            }
            clear((gpu, connection), header, record)
        };
        places(&self.params).filter_map(next).collect()
    }
}

/// A client that has been told of stores, and so asks for their tables.
pub fn client(params: &SessionParams, gpus: Vec<DeviceInfo>) -> Client {
    let mut client = Client::new(params, gpus);
    let key = Key([0; 32]);
    let secret = StoreSecret::new::<HostCipher>(&key, &key.0);
    let keys = secret.keys::<HostCipher>("", Salt(key.0), &key);
    let summary = Summary { state: State::Whole, slots: 64, bytes: 1 << 20, room: 1 << 20 };
    for kind in [Kind::Code, Kind::Uploads] {
        client.use_store(GpuId(0), kind, secret.access::<HostCipher>(&keys, summary));
    }
    client
}

impl Node {
    fn new(params: &SessionParams, gpu: GpuId) -> Self {
        let mut links = PerConnection::default();
        let mut secrets = Vec::new();
        for connection in params.ring_connections() {
            let [(up_leg, up), (down_leg, down)] = [Direction::Up, Direction::Down]
                .map(|direction| Leg::new(params.flow(connection, direction)));
            links.push(connection, [up_leg, down_leg]);
            secrets.push(GpuSecrets { up, down });
        }
        let setup = Setup { gpu, arena_bytes: Some(64 << 10), ..worker::setup(params) };
        let mut gpu = SimGpu::open(&SimConfig::default(), &setup).unwrap();
        let mut links = Links(links);
        let worker = Some(Worker::new(params, &secrets, &mut gpu, &mut links).unwrap());
        Self { gpu, worker, links, now: Duration::ZERO }
    }

    fn tick(&mut self) {
        let end = self.now + TICK;
        while let Some(worker) = self.worker.as_mut().filter(|_| self.now < end) {
            match worker.poll(self.now, &|_| {}, &mut self.gpu, &mut self.links) {
                Ok(()) => {
                    self.gpu.advance(self.now);
                    self.now = worker.due().unwrap_or(end).max(self.now);
                    while self.gpu.advance(self.now).is_some_and(|due| due <= self.now) {}
                }
                Err(_) => self.worker = None,
            }
        }
    }
}

impl Leg {
    /// All flows have one secret, so what one GPU seals for another opens there.
    fn new(flow: Flow) -> (Self, Box<Key>) {
        let secrets = FlowSecrets::derive::<HostCipher>(
            &Key([1; 32]),
            0,
            Connection::Commands,
            Direction::Up,
        );
        let cipher = BodyCipher::new(flow, &secrets);
        (Self { flow, cipher, queue: VecDeque::new() }, secrets.gpu)
    }
}

impl Rings for Links {
    fn read(&mut self, connection: Connection, offset: usize, into: &mut [u8]) -> Option<usize> {
        let mut bytes = self.0[connection][0].queue.front()?.get(offset..).unwrap_or_default();
        bytes.read(into).ok()
    }

    fn pop(&mut self, connection: Connection) {
        self.0[connection][0].queue.pop_front();
    }

    fn backlog(&mut self, connection: Connection) -> usize {
        self.0[connection][1].queue.len()
    }

    fn push(&mut self, connection: Connection, head: &[u8], body: &[u8]) -> bool {
        let down = &mut self.0[connection][1];
        let fits = down.queue.len() < ring_records(&down.flow);
        if fits {
            let record = down.queue.push_back_mut([head, body].concat());
            record.resize(down.flow.record_bytes(), 0);
        }
        fits
    }

    fn start_copy(&mut self, _: &Flow, _: CopyJob) {
        unreachable!("these records are too small to have copy threads")
    }

    fn finished_copy(&mut self, _: &Flow) -> Option<CopyJob> {
        unreachable!("these records are too small to have copy threads")
    }
}

/// Fills a record out to its full size with zeros, and reads its header.
fn whole(record: &[u8]) -> Option<(Header, Vec<u8>)> {
    let mut record = record.to_vec();
    record.resize(OVERHEAD_BYTES + RECORD, 0);
    Some((Header::read(&record, RECORD).ok()?, record))
}

fn clear(place: Place, header: Header, mut record: Vec<u8>) -> Option<Clear> {
    header.write(&mut record);
    record.truncate(HEAD_BYTES + header.used as usize);
    (!header.is_cover()).then_some((place, record))
}
