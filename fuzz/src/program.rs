//! A program that makes every kind of request, and a record of its session for the seeds.

use bytes::Bytes;
use evenbeat_core::cached_graph::{CachedGraphId, Shape, Step};
use evenbeat_core::client::{Client, ProcessId};
use evenbeat_core::codec;
use evenbeat_core::collective::{Call, Factor, Join, Kind, Meeting, MemberId};
use evenbeat_core::device::{
    DeviceAddr, Element, Extent, GpuId, Launch, ModuleId, ModuleInfo, Operation, Reduction, Region,
};
use evenbeat_core::params::SessionParams;
use evenbeat_core::program::{GpuOp, Notice, Op, Point, Question, Request, StreamId, TransferId};
use evenbeat_core::record::QueueSet;

use crate::script;
use crate::session::{self, Server};

pub const PROBE: &[u8] = include_bytes!("../../backend-common/conformance/code/probe.gfx90a.hsaco");
/// A kind of step in which only time passes.
pub const TICK: u8 = 3;

const FIRST: GpuId = GpuId(0);
/// A client gives this number to the first cached graph.
const CACHED_GRAPH: CachedGraphId = CachedGraphId(1);

/// An honest process.
pub struct Program {
    pub id: ProcessId,
    /// Its requests since its module was loaded, as steps.
    pub requests: Vec<u8>,
    /// Whether it has read a word that its kernel wrote.
    pub done: bool,
    memory: DeviceAddr,
    /// Memory on a second GPU, if there is one.
    afar: Option<DeviceAddr>,
}

/// An honest client and server.
pub struct Pair {
    pub params: SessionParams,
    pub client: Client,
    pub server: Server,
    /// The records each way, as steps.
    pub up: Vec<u8>,
    pub down: Vec<u8>,
}

impl Program {
    /// Asks for memory and a module. The rest follows from the answers.
    pub fn start(client: &mut Client) -> Self {
        let id = client.attach().unwrap();
        client.request(id, Request::Allocate(Question(0), FIRST, 8192));
        client.request(id, Request::Code(FIRST, Bytes::from_static(PROBE)));
        client.request(id, Request::Load(Question(1), FIRST));
        Self { id, requests: Vec::new(), done: false, memory: DeviceAddr(0), afar: None }
    }

    pub fn serve(&mut self, client: &mut Client) {
        while let Some(notice) = client.notice(self.id) {
            let requests = match notice {
                Notice::Allocated(Question(0), Some(addr)) => {
                    self.memory = addr;
                    continue;
                }
                Notice::Loaded(Question(1), Ok((module, info))) => self.work(module, &info),
                Notice::Attached(_, session) => {
                    self.afar = session.gpus.get(1).map(|gpu| gpu.arena.addr);
                    continue;
                }
                Notice::Fetch(gpu, _, len) => {
                    vec![Request::Piece(gpu, vec![7; len as usize].into())]
                }
                Notice::Call(point) => vec![Request::Returned(point.stream)],
                Notice::Store(TransferId(3), word) => {
                    self.done = word[..] == 9_u64.to_le_bytes();
                    continue;
                }
                _ => continue,
            };
            for request in requests {
                script::append(&mut self.requests, 0, &codec::encode(&request));
                client.request(self.id, request);
            }
        }
    }

    fn work(&self, module: ModuleId, info: &ModuleInfo) -> Vec<Request> {
        let line = |at, len| Region::linear(self.memory.offset(at), len);
        let boxed =
            |at| Region { height: 3, depth: 2, row_pitch: 16, layer_pitch: 64, ..line(at, 5) };
        let values = [9, self.memory.0, 0, 0].map(u64::to_le_bytes);
        let args = values.iter().zip([1, 8, 2, 4]).map(|(value, len)| &value[..len]);
        let places = (0..).zip(&info.kernels).find(|(_, kernel)| kernel.name == "probe_places");
        let launch = places.and_then(|(kernel, info)| {
            Some(Launch::plain(module, kernel, [1; 3], [1; 3], info.pack(args).ok()?.into()))
        });
        let first = [
            Op::Upload { transfer: TransferId(1), to: line(0, 1100), after_downloads: false },
            Op::Gpu(GpuOp::Fill { to: boxed(2048), pattern: [1, 2, 3, 4] }),
            Op::Gpu(GpuOp::Copy { from: boxed(2048), to: boxed(8) }),
            Op::Stamp,
            Op::Download { transfer: TransferId(2), from: line(0, 1100) },
        ];
        let launch = launch.map(GpuOp::Launch);
        let steps = [Step::Skip, Step::Signal, Step::Wait(0, 0)].into_iter();
        let steps = steps.chain(launch.clone().map(|launch| Step::Work(launch, 0)));
        let cached_graph = [
            Op::Write(CACHED_GRAPH, (0..).zip(steps).collect()),
            Op::Gpu(GpuOp::Replay { cached_graph: CACHED_GRAPH, lent: QueueSet::default() }),
            Op::Forget(CACHED_GRAPH),
        ];
        let second = [Op::Wait(Point { stream: StreamId(1), count: 5 }), Op::Call]
            .into_iter()
            .chain(cached_graph)
            .chain(launch.map(Op::Gpu))
            .chain([Op::Download { transfer: TransferId(3), from: line(0, 8) }])
            .chain([Op::Free(self.memory)]);
        let others = [
            Request::DestroyStream(StreamId(1)),
            Request::Allocate(Question(2), FIRST, 100),
            Request::Free(self.memory.offset(8192)),
            Request::FreeBytes(Question(3), FIRST),
            Request::Identify(7),
            Request::Status(Question(99), FIRST),
            Request::Waiting(FIRST),
            Request::HoldsBranches(Point { stream: StreamId(1), count: 0 }, 1),
            Request::HoldsDependants(Point { stream: StreamId(1), count: 1 }),
            Request::Code(FIRST, Bytes::from_static(b"no code")),
            Request::Load(Question(4), FIRST),
        ];
        let on = |stream| move |op| Request::Enqueue(StreamId(stream), op);
        let here = StreamId(2);
        let there = StreamId::new(GpuId(1), 1);
        let crossing = self.afar.map(|afar| {
            let near = (here, line(0, 100));
            let far = (there, Region::linear(afar, 100));
            let wait = Op::Wait(Point { stream: StreamId(1), count: 3 });
            let [out, back] =
                [(near, far), (far, near)].map(|(from, to)| Request::CopyToPeer { from, to });
            [Request::Enqueue(there, wait), out, back]
        });
        let first = first.into_iter().map(on(1)).chain(crossing.into_iter().flatten());
        let shape = Shape { strands: [2, 2, 0, 0], pool_bytes: 64, adds_order: false };
        first
            .chain([Request::Reserve(Question(5), FIRST, shape)])
            .chain(self.collectives())
            .chain(second.map(on(2)))
            .chain(others)
            .collect()
    }

    /// A rank on each GPU reduces, in the stream that the last download is in, and splits.
    fn collectives(&self) -> Vec<Request> {
        let memories: Vec<_> = [self.memory].into_iter().chain(self.afar).collect();
        let ranks = memories.len() as u8;
        let mut stages = [const { Vec::new() }; 4];
        for (rank, memory) in (0..).zip(memories) {
            let [member, child] = [0, 2].map(|first| MemberId(first + u64::from(rank)));
            let gpu = GpuId(rank);
            let scratch = Extent { addr: memory.offset(4096), len: 1024 };
            let join = |member, meeting| Request::Join(Join { member, meeting, gpu, scratch });
            let how = Reduction { element: Element::Bf16, operation: Operation::ScaledSum };
            let [from, to] = [memory.offset(6000); 2];
            let kind = Kind::AllReduce(how);
            let call = Call { member, kind, bytes: 100, from, to, factor: Factor::At(from) };
            let requests = [
                join(member, Meeting::Named { name: [1; 16], ranks, rank }),
                Request::Enqueue(StreamId::new(gpu, 2), Op::Collectives(vec![call])),
                join(child, Meeting::Split { parent: member, colour: Some(0), key: 0 }),
                Request::Leave(child),
            ];
            stages.iter_mut().zip(requests).for_each(|(stage, request)| stage.push(request));
        }
        stages.concat()
    }
}

impl Pair {
    pub fn new(choice: u8) -> Self {
        let params = session::params(choice);
        let server = Server::new(&params);
        let client = session::client(&params, server.gpus());
        Self { params, client, server, up: Vec::new(), down: Vec::new() }
    }

    /// Starts the program, and runs until it is about to hear that its module has been loaded.
    pub fn load(&mut self) -> Program {
        let mut program = Program::start(&mut self.client);
        program.serve(&mut self.client);
        while !self.client.has_notices() {
            self.tick();
        }
        program
    }

    /// Runs a program that has been loaded to its end.
    pub fn finish(&mut self, program: &mut Program) {
        while !program.done {
            assert_eq!(self.client.failure(), None);
            program.serve(&mut self.client);
            script::append(&mut program.requests, TICK, &[]);
            self.tick();
        }
    }

    pub fn tick(&mut self) {
        for (place, record) in session::send(&mut self.client, &self.params) {
            script::append(&mut self.up, session::kind(place), &record);
            assert!(self.server.take(place, &record), "our client broke the link");
        }
        for (place, record) in self.server.tick() {
            script::append(&mut self.down, session::kind(place), &record);
            assert!(session::receive(&mut self.client, place, &record));
        }
        script::append(&mut self.up, TICK, &[]);
        script::append(&mut self.down, TICK, &[]);
    }
}
