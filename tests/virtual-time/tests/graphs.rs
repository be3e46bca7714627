//! Cached graphs that a worker replays, under virtual time.

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::cached_graph::{CachedGraphId, Draft, Shape, Step, parts};
use evenbeat_core::device::{GpuId, Region};
use evenbeat_core::failure::Failure;
use evenbeat_core::graph::{Body, GraphId, Graphs, NodeId, Plan};
use evenbeat_core::length::Length;
use evenbeat_core::limits::CACHED_GRAPH_BYTES;
use evenbeat_core::params::Mode;
use evenbeat_core::program::{GpuOp, Notice, Op, Point, Question, Request, StreamId};
use evenbeat_sim_session::process::{Process, noise};
use evenbeat_sim_session::sim::{MODES, SimSession, ms, params};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

const CELL: u64 = 512;
const CELLS: u64 = 12;

/// Makes random graphs of copies and fills whose edges decide their result.
struct Maker {
    rng: Xoshiro256PlusPlus,
    graphs: Graphs<GpuOp>,
    memory: Region,
    /// All work so far, in an order that the edges allow.
    sequence: Vec<GpuOp>,
}

impl Maker {
    fn new(seed: u64, sim: &mut SimSession) -> Self {
        let rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let memory = sim.allocate(CELLS * CELL);
        Self { rng, graphs: Graphs::default(), memory, sequence: Vec::new() }
    }

    /// Also gives the cells that it touches, a bit for each.
    fn graph(&mut self, nodes: u64, depth: u32) -> (GraphId, u64) {
        let graph = self.graphs.create().unwrap();
        let mut last = [None::<NodeId>; CELLS as usize];
        let mut all = 0;
        for _ in 0..nodes {
            let [kind, one, ahead, len] =
                [10, CELLS, CELLS - 1, CELL].map(|bound| self.rng.next_u64() % bound);
            let other = (one + 1 + ahead) % CELLS;
            let [to, from] = [one, other]
                .map(|cell| Region::linear(self.memory.addr.offset(cell * CELL), 1 + len));
            let (body, cells) = match kind {
                0 if depth > 0 => {
                    let (child, cells) = self.graph(len % 5, depth - 1);
                    (Body::Child(child), cells)
                }
                1 => (Body::Empty, 1 << one | 1 << other),
                2..5 => (
                    Body::Work(GpuOp::Fill { to, pattern: self.rng.next_u32().to_le_bytes() }),
                    1 << one,
                ),
                _ => (Body::Work(GpuOp::Copy { from, to }), 1 << one | 1 << other),
            };
            if let Body::Work(op) = &body {
                self.sequence.push(op.clone());
            }
            let touched = || (0..CELLS as usize).filter(move |cell| cells >> cell & 1 == 1);
            let mut before: Vec<_> = touched().filter_map(|cell| last[cell]).collect();
            before.sort();
            before.dedup();
            let node = self.graphs.add(graph, &before, body).unwrap();
            touched().for_each(|cell| last[cell] = Some(node));
            all |= cells;
        }
        (graph, all)
    }

    fn apply(&self, bytes: &mut [u8]) {
        let range = |region: &Region| {
            let start = (region.addr.0 - self.memory.addr.0) as usize;
            start..start + region.width as usize
        };
        for op in &self.sequence {
            match op {
                GpuOp::Copy { from, to } => bytes.copy_within(range(from), range(to).start),
                GpuOp::Fill { to, pattern } => bytes[range(to)]
                    .iter_mut()
                    .zip(pattern.iter().cycle())
                    .for_each(|(byte, new)| *byte = *new),
                other => panic!("{other:?}"),
            }
        }
    }
}

fn draft(graphs: &Graphs<GpuOp>, graph: GraphId) -> Draft {
    let flat = graphs.flatten(graph).unwrap();
    let [task] = &Plan::new(&flat, |_| Some(GpuId(0))).tasks[..] else {
        panic!("it is one cached graph")
    };
    Draft::new(&task.spread, flat.nodes.into_iter().map(|node| Some((node.work?, true))))
}

/// A graph of work in which each node waits for those that `before` gives.
fn draft_of(work: Vec<GpuOp>, before: impl Fn(usize) -> Vec<usize>) -> Draft {
    let mut graphs = Graphs::default();
    let mut nodes = Vec::new();
    let graph = graphs.create().unwrap();
    for (at, op) in work.into_iter().enumerate() {
        let before: Vec<_> = before(at).into_iter().map(|earlier| nodes[earlier]).collect();
        nodes.push(graphs.add(graph, &before, Body::Work(op)).unwrap());
    }
    draft(&graphs, graph)
}

fn reserve(sim: &mut SimSession, shape: Shape) -> Option<CachedGraphId> {
    let Notice::Reserved(_, cached_graph) = sim.ask(Request::Reserve(Question(0), GpuId(0), shape))
    else {
        panic!()
    };
    cached_graph
}

fn keep(sim: &mut SimSession, stream: StreamId, draft: &Draft) -> CachedGraphId {
    let cached_graph = reserve(sim, draft.shape).unwrap();
    parts(draft.steps.clone())
        .for_each(|part| _ = sim.enqueue(stream, Op::Write(cached_graph, part)));
    cached_graph
}

fn replay(sim: &mut SimSession, stream: StreamId, cached_graph: CachedGraphId) -> Point {
    sim.enqueue(stream, Op::Gpu(GpuOp::Replay { cached_graph, lent: Default::default() }))
}

/// Replays a random graph twice, and says whether that matches the reference.
fn matches_reference(seed: u64, spoil: impl Fn(&mut Step)) -> bool {
    println!("seed {seed}");
    let config = SimConfig { seed, slowdown: 1 + (seed % 3).pow(4) as u32, ..SimConfig::default() };
    let mut params = params(MODES[seed as usize % MODES.len()], 1, Length::Ladder);
    params.schedule.launches = 4 + (seed * 7 % 30) as u32;
    let mut sim = SimSession::with_gpu(params, &config);
    sim.load_probe();
    // With enough other streams busy, some strands or all must share a queue.
    for _ in 0..[0, 0, 0, 9, 10, 11][seed as usize / 4 % 6] {
        let stream = sim.stream();
        sim.block(stream);
    }
    let mut maker = Maker::new(seed, &mut sim);
    let stream = sim.stream();
    let graph = maker.graph(40, 3).0;
    let mut bytes = noise(seed, CELLS * CELL);
    let mut draft = draft(&maker.graphs, graph);
    draft.steps.iter_mut().for_each(|(_, step)| spoil(step));
    sim.upload(stream, maker.memory, &bytes);
    let cached_graph = keep(&mut sim, stream, &draft);
    for _ in 0..2 {
        replay(&mut sim, stream, cached_graph);
        maker.apply(&mut bytes);
    }
    sim.read(stream, maker.memory) == bytes
}

#[test]
fn random_nested_graphs_match_a_sequential_reference() {
    let seeds = std::env::var("EVENBEAT_TEST_SEEDS").map_or(48, |count| count.parse().unwrap());
    assert!((0..seeds).all(|seed| matches_reference(seed, |_| {})));
}

#[test]
fn without_their_waits_they_do_not() {
    let unwait = |step: &mut Step| {
        if matches!(step, Step::Wait(..)) {
            *step = Step::Skip;
        }
    };
    assert!(!(0..4).all(|seed| matches_reference(seed, unwait)));
}

#[test]
fn the_shape_of_a_graph_does_not_show() {
    let traces = |mode, program: &dyn Fn(&mut SimSession, StreamId)| {
        let mut sim = SimSession::new(params(mode, 1, Length::Fixed(ms(200))));
        let stream = sim.stream();
        program(&mut sim, stream);
        sim.settle_all();
        sim.finish();
        (sim.wire_trace(), sim.bus_trace())
    };
    for mode in MODES {
        let idle = traces(mode, &|_, _| {});
        for seed in 0..4 {
            let busy = traces(mode, &|sim, stream| {
                let mut maker = Maker::new(seed, sim);
                let graph = maker.graph(5 + 10 * seed, 2).0;
                let cached_graph = keep(sim, stream, &draft(&maker.graphs, graph));
                replay(sim, stream, cached_graph);
                sim.enqueue(stream, Op::Forget(cached_graph));
            });
            assert_eq!(busy.0 == idle.0, mode.pads_wire(), "{mode}, seed {seed}");
            assert!(busy.1 == idle.1 || !mode.pads_bus(), "{mode}, seed {seed}");
        }
    }
}

#[test]
fn branches_run_side_by_side() {
    let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Ladder));
    sim.load_probe();
    let stream = sim.stream();
    let gate = sim.allocate(8);
    // The first branch ends only once the second has run.
    let work = vec![
        sim.kernel(GpuId(0), "probe_wait", 1, &[gate.addr.0]),
        GpuOp::Fill { to: gate, pattern: [1; 4] },
    ];
    let cached_graph = keep(&mut sim, stream, &draft_of(work, |_| Vec::new()));
    replay(&mut sim, stream, cached_graph);
    assert_eq!(sim.read(stream, gate), [1; 8]);
}

#[test]
fn a_replay_sends_under_a_hundredth_of_the_bytes_of_its_launches() {
    for reaches in [&[1][..], &[7, 8, 9]] {
        // Without padding, a packet is its content and at least 64 bytes more.
        let mut sim = SimSession::new(params(Mode::Baseline, 1, Length::Ladder));
        sim.load_probe();
        let stream = sim.stream();
        let out = sim.allocate(8000);
        let launch =
            |at: u64| sim.kernel(GpuId(0), "probe_places", 1, &[0, out.addr.0 + 8 * at, 0, at]);
        let work: Vec<_> = (0..1000).map(launch).collect();
        let before =
            |at: usize| reaches.iter().filter_map(|&reach| at.checked_sub(reach)).collect();
        let cached_graph = keep(&mut sim, stream, &draft_of(work.clone(), before));
        let mut sent = |enqueue: &dyn Fn(&mut SimSession)| {
            sim.enqueue(stream, Op::Gpu(GpuOp::Fill { to: out, pattern: [9; 4] }));
            sim.settle_all();
            let records = sim.links[0].up[0].log.len();
            enqueue(&mut sim);
            sim.settle_all();
            let bytes = sim.links[0].up[0].log[records..]
                .iter()
                .map(|(_, record)| record.len() - 64)
                .sum::<usize>();
            let expected: Vec<_> = (0..1000_u64).flat_map(|at| (at << 32).to_le_bytes()).collect();
            assert!(sim.read(stream, out) == expected);
            bytes
        };
        let singly =
            sent(&|sim| work.iter().for_each(|op| _ = sim.enqueue(stream, Op::Gpu(op.clone()))));
        let replayed = sent(&|sim| _ = replay(sim, stream, cached_graph));
        println!("{replayed} bytes against {singly}");
        assert!((1..singly / 100).contains(&replayed));
    }
}

#[test]
fn a_change_spares_the_replays_before_it() {
    let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Ladder));
    sim.load_probe();
    let stream = sim.stream();
    let opener = sim.stream();
    let word = sim.allocate(8);
    let write = |sim: &SimSession, value| {
        sim.kernel(GpuId(0), "probe_places", 1, &[value, word.addr.0, 0, 0])
    };
    let draft = draft_of(vec![write(&sim, 1)], |_| Vec::new());
    let cached_graph = keep(&mut sim, stream, &draft);
    let gate = sim.block(stream);
    let mut downloads = Vec::new();
    for change in [Some(write(&sim, 2)), None, Some(write(&sim, 4))] {
        replay(&mut sim, stream, cached_graph);
        downloads.push(sim.download(stream, word).0);
        sim.enqueue(stream, Op::Gpu(GpuOp::Fill { to: word, pattern: [3; 4] }));
        sim.enqueue(
            stream,
            Op::Write(cached_graph, vec![draft.locations[0].unwrap().change(change).unwrap()]),
        );
    }
    sim.enqueue(stream, Op::Forget(cached_graph));
    sim.run_to(ms(60));
    sim.upload(opener, gate, &[1; 8]);
    sim.settle_all();
    assert_eq!(downloads.iter().map(|id| sim.process.stored[id][0]).collect::<Vec<_>>(), [1, 2, 3]);
}

#[test]
fn room_for_cached_graphs_is_bounded_and_comes_back() {
    let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Ladder));
    let small = Shape { strands: [1, 0, 0, 0], pool_bytes: 0, adds_order: false };
    let all = Shape { pool_bytes: CACHED_GRAPH_BYTES - small.cost(), ..small };
    assert_eq!(reserve(&mut sim, Shape { pool_bytes: all.pool_bytes + 1, ..all }), None);
    for killed in [false, true, false] {
        let stream = sim.stream();
        let cached_graph = reserve(&mut sim, all).unwrap();
        assert_eq!(reserve(&mut sim, small), None);
        sim.enqueue(stream, Op::Write(cached_graph, vec![(0, Step::Skip)]));
        replay(&mut sim, stream, cached_graph);
        if !killed {
            sim.enqueue(stream, Op::Forget(cached_graph));
        }
        sim.settle_all();
        if killed {
            sim.kill_process();
            sim.process = Process::attach(&mut sim.client);
        }
    }
    let stream = sim.stream();
    let unwritten = reserve(&mut sim, small).unwrap();
    replay(&mut sim, stream, unwritten);
    sim.run_to(sim.now + ms(20));
    assert!(matches!(sim.process.failure, Some(Failure::Protocol(_))));
    assert_eq!(sim.client.failure(), None);
}
