//! Collectives under virtual time: their results, their traces, their speed, and ranks that die.

mod buffers;
mod deadlocks;

use std::time::Duration;

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::collective::{Breakage, Call, Factor, Join, Kind, Meeting, MemberId, Position};
use evenbeat_core::device::{
    Device, DeviceAddr, Element, Extent, GpuId, Operation, Reduction, Region,
};
use evenbeat_core::failure::{Failure, Violation};
use evenbeat_core::length::Length;
use evenbeat_core::limits::{ABORT_WAIT, COMMUNICATORS, GROUP_CALLS, QUEUES};
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::program::{Notice, Op, Point, Question, Request, StreamId, TransferId};
use evenbeat_core::rate::Rates;
use evenbeat_core::schedule::{DEFAULT_CEILING, Schedule, Tempo};
use evenbeat_sim_session::process::{Process, noise};
use evenbeat_sim_session::sim::{MODES, RECORD, SimSession, ms, params};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

/// Servers, and GPUs on each.
const LAYOUTS: [(usize, u8); 11] =
    [(1, 1), (1, 2), (1, 3), (2, 1), (1, 4), (2, 2), (1, 5), (3, 2), (1, 7), (1, 8), (2, 4)];
const SUM: Reduction = Reduction { element: Element::U32, operation: Operation::Sum };
const MEMBER: MemberId = MemberId(0);

/// A session with a process for each GPU. Each is a rank of two communicators.
struct World {
    sim: SimSession,
    ranks: Vec<Rank>,
    /// The most milliseconds between two ranks' random calls.
    lag: u64,
}

struct Rank {
    process: Process,
    /// One for each communicator.
    streams: [StreamId; 2],
}

/// One rank's side of a call, with what its buffers hold before and should hold after.
struct Side {
    call: Call,
    input: Vec<u8>,
    factor: u64,
    wanted: Vec<u8>,
}

impl World {
    /// Each rank has scratch memory for so many bytes of each other's.
    fn new(params: SessionParams, servers: usize, seed: u64, chunk: u64) -> Self {
        let config = SimConfig { seed, ..SimConfig::default() };
        let mut sim = SimSession::with_servers(params, servers, &config);
        let count = sim.nodes.len() as u8;
        let mut ranks = Vec::new();
        for rank in 0..count {
            let gpu = GpuId(rank);
            let len = Join::scratch_bytes(1, 0) + u64::from(count - 1) * chunk;
            for number in [1, 0] {
                let scratch = Extent { addr: sim.allocate_on(gpu, len).addr, len };
                let meeting = Meeting::Named { name: [number; 16], ranks: count, rank };
                let member = MemberId(number.into());
                sim.request(Request::Join(Join { member, meeting, gpu, scratch }));
                sim.process.serve(&mut sim.client);
                sim.process.answer.take_if(|_| number > 0);
            }
            let streams = [(); 2].map(|()| sim.stream_on(gpu));
            ranks.push(Rank { process: sim.next_process(), streams });
        }
        let mut world = Self { sim, ranks, lag: 2 };
        for rank in 0..count {
            let joined = Notice::Member(MEMBER, Ok(Position { rank, ranks: count }));
            assert_eq!(world.at(rank, |sim, _| sim.process.answer.take()), Some(joined));
        }
        world
    }

    fn of(mode: Mode, (servers, gpus): (usize, u8), length: Length, seed: u64) -> Self {
        let chunk = [48, RECORD, 3 * RECORD + 100][seed as usize % 3];
        Self::new(SessionParams { gpus, ..params(mode, 1, length) }, servers, seed, chunk)
    }

    fn count(&self) -> u8 {
        self.ranks.len() as u8
    }

    /// Makes some calls in a rank's process.
    fn at<T>(&mut self, rank: u8, act: impl FnOnce(&mut SimSession, StreamId) -> T) -> T {
        let Rank { process, streams } = &mut self.ranks[usize::from(rank)];
        process.serve(&mut self.sim.client);
        std::mem::swap(process, &mut self.sim.process);
        let outcome = act(&mut self.sim, streams[0]);
        self.sim.process.serve(&mut self.sim.client);
        std::mem::swap(process, &mut self.sim.process);
        outcome
    }

    /// Lets all the processes run until each has nothing left, or has failed or gone.
    fn settle(&mut self) {
        let deadline = self.sim.now + Duration::from_secs(60);
        let is_over = |it: &Process| {
            it.id.is_none() || it.failure.is_some() || it.order.whole_frontier().is_empty()
        };
        while !self.ranks.iter().all(|rank| is_over(&rank.process)) {
            assert!(self.sim.now < deadline, "the session hangs");
            self.sim.run_to(self.sim.now + ms(1));
            self.ranks.iter_mut().for_each(|rank| rank.process.serve(&mut self.sim.client));
        }
    }

    /// Lets all the processes run for a while.
    fn pass(&mut self, time: Duration) {
        self.sim.run_to(self.sim.now + time);
        self.ranks.iter_mut().for_each(|rank| rank.process.serve(&mut self.sim.client));
    }

    /// Has a rank make a call on a communicator, in one of its two streams. It moves nothing of note.
    fn call(&mut self, rank: u8, (number, stream): (u64, usize), kind: Kind) -> Point {
        let stream = self.ranks[usize::from(rank)].streams[stream];
        self.at(rank, |sim, _| {
            let at = sim.allocate_on(stream.gpu(), 64).addr;
            let call = Call { member: MemberId(number), ..call(kind, 8, at, at) };
            sim.enqueue(stream, Op::Collectives(vec![call]))
        })
    }

    fn failures(&self) -> Vec<Option<String>> {
        self.ranks.iter().map(|it| it.process.failure.as_ref().map(Failure::to_string)).collect()
    }

    /// Has each rank make an all-reduce of zeros.
    fn all_reduce(&mut self, ranks: impl IntoIterator<Item = u8>, bytes: u64) -> Vec<Point> {
        let enqueue = |sim: &mut SimSession, stream: StreamId| {
            let buffer = sim.allocate_on(stream.gpu(), bytes).addr;
            let call = call(Kind::AllReduce(SUM), bytes, buffer, buffer);
            sim.enqueue(stream, Op::Collectives(vec![call]))
        };
        ranks.into_iter().map(|rank| self.at(rank, enqueue)).collect()
    }

    /// Runs the groups that a seed gives, with no wait between them, and checks every result.
    fn run_random(&mut self, seed: u64, groups: u32, most_bytes: u64) {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut expected = Vec::new();
        for _ in 0..groups {
            let mut group: Vec<Vec<Side>> = self.ranks.iter().map(|_| Vec::new()).collect();
            for _ in 0..=rng.next_u64() % 3 {
                for (rank, side) in self.random_call(&mut rng, most_bytes) {
                    group[usize::from(rank)].push(side);
                }
            }
            let number = rng.next_u64() % 2;
            group.iter_mut().flatten().for_each(|side| side.call.member = MemberId(number));
            let first = rng.next_u64() as usize % group.len();
            let mut turns: Vec<_> = (0..).zip(group).filter(|(_, it)| !it.is_empty()).collect();
            turns.sort_by_key(|&(rank, _): &(u8, _)| usize::from(rank) < first);
            for (rank, sides) in turns {
                let stream = self.ranks[usize::from(rank)].streams[number as usize];
                let reads = self.at(rank, |sim, _| enqueue_group(sim, stream, sides));
                expected.extend(reads.into_iter().map(|read| (rank, read)));
                self.sim.run_to(self.sim.now + ms(rng.next_u64() % (self.lag + 1)));
            }
        }
        self.settle();
        for (rank, (transfer, Side { call, wanted, .. })) in expected {
            let process = &self.ranks[usize::from(rank)].process;
            let is_right = process.stored.get(&transfer) == Some(&wanted);
            assert!(is_right, "seed {seed}, rank {rank}: {call}, {:?}", process.failure);
        }
    }

    fn random_call(&mut self, rng: &mut impl RngCore, most_bytes: u64) -> Vec<(u8, Side)> {
        let ranks = self.count();
        let mut below = |bound: u64| rng.next_u64() % bound;
        let element = Element::ALL[below(14) as usize];
        let how = Reduction { element, operation: Operation::ALL[below(6) as usize] };
        let [root, other] = [(); 2].map(|()| below(ranks.into()) as u8);
        let kinds = [
            Kind::AllReduce(how),
            Kind::AllReduce(how),
            Kind::Reduce(how, root),
            Kind::ReduceScatter(how),
            Kind::Broadcast(root),
            Kind::AllGather,
            Kind::AllToAll,
            Kind::Gather(root),
            Kind::Scatter(root),
            Kind::Send(other),
        ];
        let kind = kinds[below(10) as usize];
        let size = kind.reduction().map_or(1, |it| it.element.bytes());
        let limit = most_bytes >> below(4).pow(2);
        let bytes = (1 + below(limit)).next_multiple_of(size);
        let calls: Vec<_> = match kind {
            Kind::Send(_) => vec![(root, kind), (other, Kind::Receive(root))],
            _ => (0..ranks).map(|rank| (rank, kind)).collect(),
        };
        let mut sides = Vec::new();
        for (rank, kind) in calls {
            let nowhere = DeviceAddr(0);
            let [read, written] =
                call(kind, bytes, nowhere, nowhere).lengths(Position { rank, ranks }).unwrap();
            let mut room = |len: u64| {
                let buffer = self.at(rank, |sim, stream| sim.allocate_on(stream.gpu(), len + 64));
                buffer.addr.offset(size * below(8))
            };
            let [from, to, factor_at] = [read, written, 8].map(&mut room);
            let own_block = u64::from(rank) * bytes;
            let (from, to) = match kind {
                _ if below(2) == 0 || read == 0 || written == 0 => (from, to),
                Kind::AllToAll => (from, to),
                _ if read < written => (to.offset(own_block), to),
                _ if read > written => (from, from.offset(own_block)),
                _ => (from, from),
            };
            let bits = element.read(&noise(below(1 << 32), 8));
            let factor = [Factor::Value(bits), Factor::At(factor_at)][below(2) as usize];
            let call = Call { factor, ..call(kind, bytes, from, to) };
            let input = noise(below(1 << 32), read);
            sides.push((
                rank,
                Side { call, input, factor: bits, wanted: vec![0; written as usize] },
            ));
        }
        let results: Vec<_> =
            sides.iter().map(|(rank, side)| reference(*rank, side, &sides)).collect();
        sides.iter_mut().zip(results).for_each(|((_, side), wanted)| side.wanted = wanted);
        sides
    }
}

fn call(kind: Kind, bytes: u64, from: DeviceAddr, to: DeviceAddr) -> Call {
    Call { member: MEMBER, kind, bytes, from, to, factor: Factor::Value(0) }
}

/// What a rank should get, worked out on whole arrays.
fn reference(rank: u8, own: &Side, all: &[(u8, Side)]) -> Vec<u8> {
    let bytes = own.call.bytes as usize;
    let block = |data: &[u8]| data[usize::from(rank) * bytes..][..bytes].to_vec();
    let inputs = || all.iter().map(|(_, side)| &side.input[..]);
    let reduced = |how: Reduction| match all {
        // It is a copy, which leaves NaNs as they are.
        [_] if how.operation != Operation::ScaledSum => own.input.clone(),
        _ => how.apply(&Vec::from_iter(all.iter().map(|(_, it)| (&it.input, it.factor)))),
    };
    match own.call.kind {
        _ if own.wanted.is_empty() => Vec::new(),
        Kind::AllReduce(how) | Kind::Reduce(how, _) => reduced(how),
        Kind::ReduceScatter(how) => block(&reduced(how)),
        Kind::Broadcast(root) => all[usize::from(root)].1.input.clone(),
        Kind::AllGather | Kind::Gather(_) => inputs().flatten().copied().collect(),
        Kind::AllToAll => inputs().flat_map(block).collect(),
        Kind::Scatter(root) => block(&all[usize::from(root)].1.input),
        Kind::Send(_) | Kind::Receive(_) => all[0].1.input.clone(),
    }
}

/// Enqueues the inputs' uploads, the group, and the results' downloads.
fn enqueue_group(
    sim: &mut SimSession,
    stream: StreamId,
    sides: Vec<Side>,
) -> Vec<(TransferId, Side)> {
    for Side { call, input, factor, .. } in &sides {
        if !input.is_empty() {
            sim.upload(stream, Region::linear(call.from, input.len() as u64), input);
        }
        if let Some(Extent { addr, len }) = call.factor_extent() {
            sim.upload(stream, Region::linear(addr, len), &factor.to_le_bytes()[..len as usize]);
        }
    }
    sim.enqueue(stream, Op::Collectives(sides.iter().map(|side| side.call).collect()));
    let read = |side: Side| {
        (sim.download(stream, Region::linear(side.call.to, side.wanted.len() as u64)).0, side)
    };
    sides.into_iter().filter(|side| !side.wanted.is_empty()).map(read).collect()
}

#[test]
fn random_collectives_match_a_reference_on_one_to_eight_gpus() {
    let seeds = std::env::var("EVENBEAT_TEST_SEEDS").map_or(33, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let mode = MODES[seed as usize % MODES.len()];
        let layout = LAYOUTS[seed as usize % LAYOUTS.len()];
        println!("seed {seed}, {mode}, {layout:?}");
        let most_bytes = if seed % 3 == 0 { RECORD } else { 10 * RECORD };
        World::of(mode, layout, Length::Ladder, seed).run_random(seed, 5, most_bytes);
    }
}

#[test]
fn sizes_and_operations_do_not_show() {
    for (mode, layout) in [
        (Mode::Encrypted, (1, 2)),
        (Mode::Encrypted, (1, 8)),
        (Mode::Encrypted, (2, 2)),
        (Mode::Managed, (1, 3)),
        (Mode::Wire, (2, 2)),
    ] {
        let traces = |seed, groups, most_bytes| {
            let mut world = World::of(mode, layout, Length::Fixed(ms(700)), 1);
            if seed == 1 {
                // This one is buffered.
                world.call(0, (0, 0), Kind::Send(1));
                world.settle();
                world.call(1, (0, 0), Kind::Receive(0));
            }
            world.run_random(seed, groups, most_bytes);
            world.sim.finish();
            (world.sim.wire_trace(), world.sim.bus_trace())
        };
        let idle = traces(0, 0, 0);
        for (seed, groups, most_bytes) in [(1, 4, 512), (2, 2, 2 * RECORD), (3, 1, 5 * RECORD)] {
            let busy = traces(seed, groups, most_bytes);
            assert!(busy.0 == idle.0, "the wire, seed {seed}, {mode}, {layout:?}");
            assert!(
                busy.1 == idle.1 || !mode.pads_bus(),
                "the bus, seed {seed}, {mode}, {layout:?}"
            );
        }
    }
}

#[test]
fn an_all_reduce_keeps_every_lane_between_gpus_busy() {
    for gpus in [2, 4, 8] {
        let mut params = SessionParams { gpus, ..params(Mode::Encrypted, 1, Length::Ladder) };
        // The ticks and windows of a real session, with records that are quick to simulate.
        let mut schedule = Schedule::derive(Rates::both(DEFAULT_CEILING), Tempo::Quick);
        for lane in [&mut schedule.up, &mut schedule.down, &mut schedule.peers] {
            lane.record = RECORD as u32;
        }
        params.schedule = Schedule { opening: ms(20), ..schedule };
        let interval = params.schedule.peers.interval;
        let mut world = World::new(params, 1, 0, 32 * RECORD);
        world.sim.run_to(ms(100));
        let records = 640;
        world.all_reduce(0..gpus, records * RECORD);
        world.settle();
        let sent = 2.0 * f64::from(gpus - 1) / f64::from(gpus) * records as f64;
        let share = interval.mul_f64(sent).div_duration_f64(world.sim.now - ms(100));
        println!("{gpus} GPUs: {share:.3} of the lane's rate");
        assert!((0.9..=1.0).contains(&share), "{gpus} GPUs: {share}");
    }
}

#[test]
fn a_rank_that_dies_at_any_moment_fails_the_others_and_leaves_nothing_behind() {
    for (layout, delay) in
        [(1, 3), (3, 1)].into_iter().flat_map(|it| [0, 3, 12, 40].map(|ms| (it, ms)))
    {
        println!("{layout:?}, after {delay} ms");
        let mut world = World::of(Mode::Encrypted, layout, Length::Ladder, 1);
        world.sim.run_to(ms(30));
        world.all_reduce([0, 2], 90 * RECORD);
        world.all_reduce((delay > 0).then_some(1), 90 * RECORD);
        world.sim.run_to(ms(30 + delay));
        world.at(1, |sim, _| sim.kill_process());
        world.settle();
        for rank in [0, 2] {
            let Process { failure, answer, .. } = &world.ranks[rank].process;
            assert_eq!(*answer, Some(Notice::Member(MEMBER, Err(Breakage::Ended(1)))));
            assert_eq!(*failure, Some(Failure::Collective(Breakage::Ended(1).to_string())));
        }
        let sim = &mut world.sim;
        sim.run_to(sim.now + ms(200));
        for gpu in GpuId::all(3) {
            let free = sim.ask(Request::FreeBytes(Question(0), gpu));
            let whole = sim.nodes[gpu.index()].bus.info().arena.len;
            assert!(matches!(free, Notice::FreeBytes(_, bytes) if bytes == whole), "{free:?}");
        }
        // This would stand still if any slot were still taken.
        let ends =
            [0, 1].map(|it| (sim.stream_on(GpuId(it)), sim.allocate_on(GpuId(it), 30 * RECORD)));
        let arrived = sim.copy_to_peer(ends[0], ends[1]);
        sim.settle(arrived);
    }
}

#[test]
fn a_rank_that_aborts_in_time_goes_on_and_one_that_leaves_unneeded_harms_nobody() {
    let mut world = World::of(Mode::Encrypted, (1, 3), Length::Ladder, 1);
    world.at(2, |sim, _| sim.kill_process());
    for (rank, kind) in [(0, Kind::Send(1)), (1, Kind::Receive(0))] {
        world.at(rank, |sim, stream| {
            let buffer = sim.allocate_on(stream.gpu(), 8).addr;
            sim.enqueue(stream, Op::Collectives(vec![call(kind, 8, buffer, buffer)]))
        });
    }
    world.settle();
    let ends = world.all_reduce([0, 1], RECORD);
    world.sim.run_to(world.sim.now + ABORT_WAIT / 2);
    assert!(!world.at(0, |sim, _| sim.process.order.is_settled(ends[0])));
    world.at(0, |sim, _| sim.request(Request::Leave(MEMBER)));
    world.settle();
    let failures = [0, 1].map(|rank| world.ranks[rank].process.failure.clone());
    assert_eq!(failures, [None, Some(Failure::Collective(Breakage::Ended(2).to_string()))]);
}

#[test]
fn the_zeros_of_a_dead_ranks_upload_reach_no_other_communicator() {
    let mut world = World::of(Mode::Encrypted, (1, 3), Length::Ladder, 1);
    let buffers = [0, 1, 2].map(|rank| world.at(rank, |sim, it| sim.allocate_on(it.gpu(), 8)));
    world.at(0, |sim, stream| {
        sim.process.stopped = true;
        sim.upload(stream, buffers[0], &[1; 8]);
    });
    for (number, from, to) in [(0, 0, 1), (1, 1, 2)] {
        for (rank, kind) in [(from, Kind::Send(to)), (to, Kind::Receive(from))] {
            let at = buffers[usize::from(rank)].addr;
            let call = Call { member: MemberId(number), ..call(kind, 8, at, at) };
            world.at(rank, |sim, stream| sim.enqueue(stream, Op::Collectives(vec![call])));
        }
    }
    world.sim.run_to(ms(100));
    world.at(0, |sim, _| sim.kill_process());
    world.settle();
    let spoiled = Failure::Collective(Breakage::Spoiled(1).to_string());
    assert_eq!(world.ranks[2].process.failure, Some(spoiled));
}

#[test]
fn later_kernels_that_poll_for_a_result_do_not_get_ahead_of_it() {
    let mut world = World::of(Mode::Encrypted, (1, 2), Length::Ladder, 1);
    world.at(0, |sim, stream| {
        sim.load_probe();
        let flag = sim.allocate(8).addr;
        sim.enqueue(stream, Op::Collectives(vec![call(Kind::Receive(1), 8, flag, flag)]));
        for _ in 0..=QUEUES {
            let other = sim.stream();
            sim.launch(other, "probe_wait", 1, &[flag.0]);
        }
    });
    world.at(1, |sim, stream| {
        let ones = sim.allocate_on(stream.gpu(), 8);
        sim.upload(stream, ones, &[1; 8]);
        sim.enqueue(stream, Op::Collectives(vec![call(Kind::Send(0), 8, ones.addr, ones.addr)]));
    });
    world.settle();
    assert_eq!(world.ranks[0].process.failure, None);
}

#[test]
fn a_process_that_breaks_the_rules_or_the_limits_fails() {
    let refusal = |make: fn(&mut SimSession, StreamId, DeviceAddr)| {
        let mut world = World::of(Mode::Encrypted, (1, 2), Length::Ladder, 1);
        world.at(0, |sim, stream| {
            let buffer = sim.allocate(64).addr;
            make(sim, stream, buffer);
        });
        world.ranks[0].process.failure.clone()
    };
    fn group(sim: &mut SimSession, stream: StreamId, calls: Vec<Call>) {
        sim.enqueue(stream, Op::Collectives(calls));
    }
    fn join(sim: &mut SimSession, count: usize, addr: DeviceAddr) {
        for member in 2..2 + count as u64 {
            let meeting = Meeting::Named { name: [0; 16], ranks: 1, rank: 0 };
            let scratch = Extent { addr, len: Join::scratch_bytes(1, 0) };
            sim.request(Request::Join(Join {
                member: MemberId(member),
                meeting,
                gpu: GpuId(0),
                scratch,
            }));
        }
    }
    fn sends(count: usize, at: DeviceAddr) -> Vec<Call> {
        vec![call(Kind::Send(1), 8, at, at); count]
    }
    assert_eq!(refusal(|sim, it, at| group(sim, it, sends(GROUP_CALLS, at))), None);
    assert_eq!(refusal(|sim, _, at| join(sim, COMMUNICATORS - 2, at)), None);
    for make in [
        |sim: &mut _, it, at| group(sim, it, sends(GROUP_CALLS + 1, at)),
        |sim: &mut _, _, at| join(sim, COMMUNICATORS - 1, at),
        |sim: &mut _, it, at| group(sim, it, vec![call(Kind::Broadcast(2), 8, at, at)]),
        |sim: &mut _, it, at| group(sim, it, vec![call(Kind::AllReduce(SUM), 6, at, at)]),
        |sim: &mut _, it, at| group(sim, it, vec![call(Kind::AllGather, 1 << 63, at, at)]),
        |sim: &mut _, it, at| group(sim, it, vec![call(Kind::AllGather, 0, at, at)]),
    ] {
        assert_eq!(refusal(make), Some(Violation::MalformedCollective.into()));
    }
    let outside =
        refusal(|sim, it, at| group(sim, it, vec![call(Kind::AllGather, 1 << 50, at, at)]));
    assert_eq!(outside, Some(Violation::CopyOutOfBounds.into()));
}
