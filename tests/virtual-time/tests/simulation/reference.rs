//! Gives a program's steps to a session, and takes them one by one on plain memory too.

use std::collections::VecDeque;

use bytes::Bytes;
use evenbeat_core::cached_graph::{self, CachedGraphId, Part, Shape};
use evenbeat_core::device::{DeviceAddr, GpuId, Region};
use evenbeat_core::program::{GpuOp, Notice, Op, Point, Question, Request, StreamId, TransferId};
use evenbeat_core::record::QueueSet;
use evenbeat_sim_session::process::noise;
use evenbeat_sim_session::sim::SimSession;

use crate::scenario::{Action, BUFFER, Program, Step};

/// Each strand of a cached graph waits, works and signals.
const STRAND_STEPS: u32 = 3;

/// The streams and buffers of a program, and what it should see.
pub struct Reference {
    /// Those of each GPU.
    streams: Vec<Vec<StreamId>>,
    buffers: Vec<Buffer>,
    has_kernels: bool,
    /// Room for the cached graphs of the steps to come.
    cached_graphs: VecDeque<CachedGraphId>,
    downloads: Vec<(TransferId, Point, Vec<u8>)>,
    stamps: Vec<Point>,
    calls: Vec<Point>,
}

struct Buffer {
    gpu: GpuId,
    addr: DeviceAddr,
    bytes: Vec<u8>,
    /// The next use waits for it, so the program has no races.
    last_use: Option<Point>,
}

impl Buffer {
    fn region(&self, [width, height, depth]: [u64; 3], salt: u32) -> Region {
        let [skip, row_gap, layer_gap, _] = salt.to_le_bytes().map(u64::from);
        let addr = self.addr.offset(skip % 64);
        let row_pitch = width + row_gap % 30;
        let layer_pitch = row_pitch * height + layer_gap % 99;
        Region { addr, width, height, depth, row_pitch, layer_pitch }
    }

    fn rows(&self, region: Region) -> impl Iterator<Item = std::ops::Range<usize>> + use<> {
        let first = region.addr.0 - self.addr.0;
        let layers = (0..region.depth).map(move |z| first + z * region.layer_pitch);
        let rows =
            layers.flat_map(move |at| (0..region.height).map(move |y| at + y * region.row_pitch));
        rows.map(move |at| at as usize..(at + region.width) as usize)
    }

    fn read(&self, region: Region) -> Vec<u8> {
        self.rows(region).map(|row| &self.bytes[row]).collect::<Vec<_>>().concat()
    }

    fn write(&mut self, region: Region, bytes: &[u8]) {
        for (row, bytes) in self.rows(region).zip(bytes.chunks(region.width as usize)) {
            self.bytes[row].copy_from_slice(bytes);
        }
    }

    fn fill(&mut self, to: Region, salt: u32) -> GpuOp {
        let pattern = salt.to_le_bytes();
        for row in self.rows(to) {
            self.bytes[row]
                .iter_mut()
                .zip(pattern.iter().cycle())
                .for_each(|(to, from)| *to = *from);
        }
        GpuOp::Fill { to, pattern }
    }

    /// The strands fill places that overlap, one after another, starting with any of them.
    fn cached_graph(&mut self, strands: usize, Step { shape, salt, .. }: Step) -> Part {
        let mut part = Vec::new();
        let mut before = None;
        for strand in (0..strands).map(|turn| (turn + salt as usize) % strands) {
            let salt = salt.rotate_left(strand as u32);
            let wait = before
                .replace(strand as u8)
                .map_or(cached_graph::Step::Skip, |strand| cached_graph::Step::Wait(strand, 0));
            let work = cached_graph::Step::Work(self.fill(self.region(shape, salt), salt), 0);
            part.extend((STRAND_STEPS * strand as u32..).zip([
                wait,
                work,
                cached_graph::Step::Signal,
            ]));
        }
        part.sort_by_key(|(place, _)| *place);
        part
    }
}

impl Reference {
    pub fn new(sim: &mut SimSession, program: &Program) -> Self {
        let gpus = GpuId::all(sim.nodes.len());
        let streams = |gpu| (0..program.streams).map(|_| sim.stream_on(gpu)).collect();
        let streams = gpus.clone().map(streams).collect();
        let buffer = |gpu| {
            let addr = sim.allocate_on(gpu, BUFFER).addr;
            Buffer { gpu, addr, bytes: vec![0; BUFFER as usize], last_use: None }
        };
        let buffers: Vec<_> = gpus.cycle().take(program.buffers).map(buffer).collect();
        let reserve = |step: &Step| {
            let Action::CachedGraph(count) = step.action else { return None };
            let strands =
                std::array::from_fn(|strand| if strand < count { STRAND_STEPS } else { 0 });
            let gpu = buffers[usize::from(step.buffer) % buffers.len()].gpu;
            match sim.ask(Request::Reserve(
                Question(0),
                gpu,
                Shape { strands, pool_bytes: 0, adds_order: false },
            )) {
                Notice::Reserved(_, cached_graph) => cached_graph,
                other => panic!("{other:?}"),
            }
        };
        let cached_graphs = program.steps.iter().filter_map(reserve).collect();
        let has_kernels = program.has_kernels;
        let downloads = vec![];
        let stamps = vec![];
        let calls = vec![];
        Self { streams, buffers, has_kernels, cached_graphs, downloads, stamps, calls }
    }

    /// Enqueues a step, and returns its end.
    pub fn enqueue(&mut self, sim: &mut SimSession, step: Step) -> Point {
        let Step { action, shape, salt, .. } = step;
        let index = usize::from(step.buffer) % self.buffers.len();
        let stream = self.stream_for(sim, index, step.stream);
        let buffer = &mut self.buffers[index];
        let region = buffer.region(shape, salt);
        match action {
            Action::Upload => {
                let bytes = noise(salt.into(), region.bytes());
                buffer.write(region, &bytes);
                sim.upload(stream, region, &bytes);
            }
            Action::Download => {
                let (transfer, point) = sim.download(stream, region);
                self.downloads.push((transfer, point, buffer.read(region)));
            }
            Action::Copy => self.copy(sim, step, (index, stream, region)),
            Action::Kernel if self.has_kernels => {
                let threads = 1 + shape[0] % 128;
                let word = |place: u64| ((u64::from(salt) << 32) + place).to_le_bytes();
                let words: Vec<_> = (0..threads).flat_map(word).collect();
                buffer.write(Region::linear(buffer.addr, 8 * threads), &words);
                let values = [0, buffer.addr.0, 0, salt.into()];
                sim.launch(stream, "probe_places", threads as u32, &values);
            }
            Action::Fill | Action::Kernel => {
                _ = sim.enqueue(stream, Op::Gpu(buffer.fill(region, salt)))
            }
            Action::Burst(count) => (0..count).for_each(|index| {
                let byte = Region::linear(buffer.addr.offset(index.into()), 1);
                sim.enqueue(stream, Op::Gpu(buffer.fill(byte, salt ^ index)));
            }),
            Action::CachedGraph(strands) => {
                let cached_graph = self.cached_graphs.pop_front().unwrap();
                for salt in [salt, !salt] {
                    let part = buffer.cached_graph(strands, Step { salt, ..step });
                    sim.enqueue(stream, Op::Write(cached_graph, part));
                    sim.enqueue(
                        stream,
                        Op::Gpu(GpuOp::Replay { cached_graph, lent: QueueSet::default() }),
                    );
                }
                sim.enqueue(stream, Op::Forget(cached_graph));
            }
            Action::Stamp => self.stamps.push(sim.enqueue(stream, Op::Stamp)),
            Action::Call => self.calls.push(sim.enqueue(stream, Op::Call)),
            Action::Load => {
                sim.request(Request::Code(stream.gpu(), Bytes::from_static(b"no code")));
                sim.request(Request::Load(Question(0), stream.gpu()));
            }
            Action::Synchronize | Action::Pause(_) => {}
        }
        *self.buffers[index].last_use.insert(sim.process.order.end(stream))
    }

    /// Downloads every buffer, and frees it.
    pub fn conclude(&mut self, sim: &mut SimSession) {
        for index in 0..self.buffers.len() {
            let stream = self.stream_for(sim, index, index as u8);
            let Buffer { addr, ref bytes, .. } = self.buffers[index];
            let (transfer, point) = sim.download(stream, Region::linear(addr, BUFFER));
            self.downloads.push((transfer, point, bytes.clone()));
            sim.enqueue(stream, Op::Free(addr));
        }
    }

    /// Nothing that has arrived is wrong, and nothing has settled before all of it had arrived.
    pub fn check(&self, sim: &SimSession) {
        let process = &sim.process;
        let order = &sim.process.order;
        for (transfer, point, expected) in &self.downloads {
            let got = process.stored.get(transfer).map_or(&[][..], Vec::as_slice);
            let is_whole = got.len() == expected.len() || !order.is_settled(*point);
            assert!(expected.starts_with(got) && is_whole, "a wrong result at {point:?}");
        }
        for point in self.stamps.iter().filter(|&&point| order.is_settled(point)) {
            assert!(process.stamps.contains_key(point), "no time at {point:?}");
        }
        for point in self.calls.iter().filter(|&&point| order.is_settled(point)) {
            assert_eq!(process.called.iter().filter(|&called| called == point).count(), 1);
        }
    }

    /// A stream of a buffer's GPU, which has been made to wait for the buffer's last use.
    fn stream_for(&self, sim: &mut SimSession, buffer: usize, choice: u8) -> StreamId {
        let Buffer { gpu, last_use, .. } = self.buffers[buffer];
        let streams = &self.streams[gpu.index()];
        let stream = streams[usize::from(choice) % streams.len()];
        if let Some(point) = last_use.filter(|point| point.stream != stream) {
            sim.enqueue(stream, Op::Wait(point));
        }
        stream
    }

    fn copy(
        &mut self,
        sim: &mut SimSession,
        step: Step,
        (source, sender, from): (usize, StreamId, Region),
    ) {
        let count = self.buffers.len();
        let target = (source + 1 + (step.salt >> 24) as usize % (count - 1)) % count;
        let receiver = self.stream_for(sim, target, step.stream);
        let bytes = self.buffers[source].read(from);
        let buffer = &mut self.buffers[target];
        let to = buffer.region(step.shape, !step.salt);
        buffer.write(to, &bytes);
        buffer.last_use = Some(if receiver == sender {
            sim.enqueue(sender, Op::Gpu(GpuOp::Copy { from, to }))
        } else {
            sim.copy_to_peer((sender, from), (receiver, to))
        });
    }
}
