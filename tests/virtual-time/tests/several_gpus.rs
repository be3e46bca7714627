//! Sessions of several GPUs, on one server or more, under virtual time.

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::device::{GpuId, Region};
use evenbeat_core::failure::Failure;
use evenbeat_core::length::Length;
use evenbeat_core::params::{Connection, Mode, PeerChannel, SessionParams};
use evenbeat_core::program::{GpuOp, Op, Point, StreamId};
use evenbeat_sim_session::process::{NOWHERE, Process, noise};
use evenbeat_sim_session::sim::{MODES, RECORD, SimSession, ms, params};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

const BUFFER: u64 = 3 * RECORD;
const BUFFERS: usize = 8;
/// Servers, and GPUs on each.
const LAYOUTS: [(usize, u8); 5] = [(1, 2), (1, 3), (1, 4), (2, 1), (2, 2)];

fn ready(
    mode: Mode,
    (servers, gpus): (usize, u8),
    length: Length,
    config: &SimConfig,
) -> SimSession {
    let mut params = SessionParams { gpus, ..params(mode, 1, length) };
    params.schedule.opening = ms(60);
    let mut sim = SimSession::with_servers(params, servers, config);
    sim.load_probe();
    sim
}

/// Runs the program that a seed gives, with its buffers on the GPUs that `place` says, and returns
/// what they hold in the end.
fn random_program(
    sim: &mut SimSession,
    seed: u64,
    steps: u32,
    place: impl Fn(usize) -> usize,
) -> Vec<Vec<u8>> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut below = move |bound: u64| rng.next_u64() % bound;
    let gpus = sim.nodes.len();
    let homes: Vec<_> = (0..BUFFERS).map(|buffer| GpuId((place(buffer) % gpus) as u8)).collect();
    let buffers: Vec<_> = homes.iter().map(|&gpu| sim.allocate_on(gpu, BUFFER)).collect();
    let streams: Vec<[StreamId; 3]> =
        GpuId::all(gpus).map(|gpu| [(); 3].map(|()| sim.stream_on(gpu))).collect();
    let mut last_use = [None::<Point>; BUFFERS];
    for _ in 0..steps {
        let one = below(BUFFERS as u64) as usize;
        let kind = below(8);
        let other = (one + 1 + below(BUFFERS as u64 - 1) as usize) % BUFFERS;
        let (width, height, depth) = match below(3) {
            0 => (1 + below(BUFFER - 64), 1, 1),
            1 => (1 + below(2300), 1 + below(2), 1),
            _ => (1 + below(100), 1 + below(11), 1 + below(4)),
        };
        let [(stream, to), (sender, from)] = [one, other].map(|buffer| {
            let addr = buffers[buffer].addr.offset(below(64));
            let row_pitch = width + below(20);
            let layer_pitch = row_pitch * height + below(50);
            (
                streams[homes[buffer].index()][below(3) as usize],
                Region { addr, width, height, depth, row_pitch, layer_pitch },
            )
        });
        // Each step also follows the other buffer's last, which may be on any GPU.
        for (stream, point) in [stream, sender]
            .into_iter()
            .flat_map(|stream| [one, other].map(|buffer| (stream, last_use[buffer])))
        {
            point.map(|point| sim.enqueue(stream, Op::Wait(point)));
        }
        let salt = below(1 << 32);
        let point = match kind {
            0 => sim
                .enqueue(stream, Op::Gpu(GpuOp::Fill { to, pattern: (salt as u32).to_le_bytes() })),
            1 => sim.launch(stream, "probe_places", 64, &[0, buffers[one].addr.0, 0, salt]),
            2 => sim.upload(stream, to, &noise(salt, to.bytes())),
            3 => sim.enqueue(stream, Op::Call),
            _ if stream.gpu() == sender.gpu() => {
                sim.enqueue(stream, Op::Gpu(GpuOp::Copy { from, to }))
            }
            _ => sim.copy_to_peer((sender, from), (stream, to)),
        };
        (last_use[one], last_use[other]) = (Some(point), Some(point));
    }
    sim.settle_all();
    buffers
        .iter()
        .zip(homes)
        .map(|(&buffer, gpu)| sim.read(streams[gpu.index()][0], buffer))
        .collect()
}

#[test]
fn random_programs_match_their_result_on_one_gpu() {
    let seeds = std::env::var("EVENBEAT_TEST_SEEDS").map_or(20, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let mode = MODES[seed as usize % MODES.len()];
        let layout = LAYOUTS[seed as usize % 5];
        println!("seed {seed}, {mode}, {layout:?}");
        let config =
            SimConfig { seed, slowdown: 1 + (seed % 3).pow(4) as u32, ..SimConfig::default() };
        let [alone, spread] = [(1, 1), layout].map(|layout| {
            random_program(&mut ready(mode, layout, Length::Ladder, &config), seed, 40, |buffer| {
                buffer
            })
        });
        assert!(alone == spread);
    }
}

#[test]
fn which_gpu_does_the_work_does_not_show() {
    for (mode, layout) in [
        (Mode::Encrypted, (1, 3)),
        (Mode::Encrypted, (2, 2)),
        (Mode::Managed, (1, 2)),
        (Mode::Wire, (1, 2)),
        (Mode::Batched, (1, 2)),
    ] {
        let traces = |steps, place: fn(usize) -> usize| {
            let mut sim = ready(mode, layout, Length::Fixed(ms(350)), &SimConfig::default());
            random_program(&mut sim, 1, steps, place);
            sim.finish();
            (sim.wire_trace(), sim.bus_trace())
        };
        let idle = traces(0, |_| 0);
        for place in [|_| 0, |_| 1, |buffer| buffer] {
            let busy = traces(15, place);
            assert_eq!(busy.0 == idle.0, mode.pads_wire(), "{mode}, {layout:?}");
            assert!(busy.1 == idle.1 || !mode.pads_bus(), "{mode}, {layout:?}");
        }
    }
}

#[test]
fn within_a_server_a_copy_is_sealed_and_needs_nothing_of_the_client() {
    const SECRET: &[u8; 16] = b"a secret phrase.";
    for (mode, layout) in
        [(Mode::Encrypted, (1, 2)), (Mode::Managed, (1, 2)), (Mode::Encrypted, (2, 1))]
    {
        let mut sim = ready(mode, layout, Length::Ladder, &SimConfig::default());
        let [(sender, from), (receiver, to)] =
            [0, 1].map(|gpu| (sim.stream_on(GpuId(gpu)), sim.allocate_on(GpuId(gpu), BUFFER)));
        let follower = sim.stream();
        let flag = sim.allocate(4);
        let bytes = SECRET.repeat(BUFFER as usize / 16);
        sim.upload(sender, from, &bytes);
        sim.settle_all();
        // From here the client hears nothing for a while.
        let deaf = sim.now..sim.now + ms(80);
        sim.links.iter_mut().for_each(|link| link.down[0].network.stall = deaf.clone());
        let arrived = sim.copy_to_peer((sender, from), (receiver, to));
        sim.enqueue(follower, Op::Wait(arrived));
        let start = sim.enqueue(sender, Op::Stamp);
        let end = sim.enqueue(follower, Op::Stamp);
        sim.read(follower, flag);
        assert!(sim.read(receiver, to) == bytes);
        let elapsed_ms = (sim.process.stamps[&end] - sim.process.stamps[&start]) / 100_000;
        assert_eq!(elapsed_ms < 40, layout.0 == 1, "{elapsed_ms} ms");
        let crossed = sim.nodes[1].bus.uploaded.windows(16).any(|window| window == SECRET);
        assert_eq!(crossed, mode == Mode::Managed);
    }
}

#[test]
fn a_copy_that_is_altered_between_gpus_is_an_error() {
    let mut sim = ready(Mode::Encrypted, (1, 2), Length::Fixed(ms(200)), &SimConfig::default());
    let [source, target] =
        [0, 1].map(|gpu| (sim.stream_on(GpuId(gpu)), sim.allocate_on(GpuId(gpu), BUFFER)));
    let arrived = sim.copy_to_peer(source, target);
    let has_content = |record: &Vec<u8>| record[4..8] != [0; 4];
    let to_peer = Connection::PeerData(PeerChannel(1));
    assert!(
        sim.run_until(|sim| sim.nodes[0].rings.from_worker[to_peer]
            .front()
            .is_some_and(has_content))
    );
    sim.nodes[0].rings.from_worker[to_peer][0][100] ^= 1;
    sim.finish();
    assert!(
        matches!(sim.process.failure, Some(Failure::Integrity(_)))
            && !sim.process.order.is_settled(arrived)
    );
}

#[test]
fn a_fault_on_one_gpu_leaves_every_wire_and_the_other_buses_alone() {
    let session = |faults: bool| {
        let mut sim = ready(Mode::Encrypted, (2, 2), Length::Ladder, &SimConfig::default());
        if faults {
            let stream = sim.stream_on(GpuId(1));
            sim.launch(stream, "probe_places", 1, &[0, NOWHERE.0, 0, 0]);
        }
        sim.finish();
        assert_eq!(matches!(sim.process.failure, Some(Failure::Fault(..))), faults);
        let buses = [0, 2, 3].map(|gpu| sim.nodes[gpu].bus.calls.clone());
        (sim.wire_trace(), buses)
    };
    let quiet = session(false);
    assert!(quiet.0.iter().all(|flow| (ms(1000)..ms(1002)).contains(&flow.last().unwrap().0)));
    assert!(session(true) == quiet);
}

#[test]
fn a_process_that_is_killed_in_a_copy_leaves_no_slot_taken() {
    for layout in [(1, 2), (2, 1)] {
        let mut sim = ready(Mode::Encrypted, layout, Length::Ladder, &SimConfig::default());
        for round in 0..5 {
            let [(sender, from), (receiver, to)] = [0, 1]
                .map(|gpu| (sim.stream_on(GpuId(gpu)), sim.allocate_on(GpuId(gpu), 40 * RECORD)));
            if round == 4 {
                sim.upload(sender, from, &noise(1, from.width));
                sim.copy_to_peer((sender, from), (receiver, to));
                assert!(sim.read(receiver, to) == noise(1, from.width));
                break;
            }
            // The second half is held, so the first takes every slot that it can.
            sim.process.slow_calls.insert(receiver);
            sim.enqueue(receiver, Op::Call);
            sim.copy_to_peer((sender, from), (receiver, to));
            sim.run_to(sim.now + ms(50));
            sim.kill_process();
            sim.process = Process::attach(&mut sim.client);
        }
    }
}

#[test]
fn pieces_cover_a_region_once_and_in_order() {
    for (width, height, depth, most) in
        [(10, 1, 1, 4), (10, 3, 2, 4), (10, 5, 2, 25), (4, 2, 7, 20), (3, 2, 2, 100)]
    {
        let region = Region { addr: NOWHERE, width, height, depth, row_pitch: 12, layer_pitch: 70 };
        let bytes = |region: Region| {
            region.runs(0, region.bytes()).flat_map(|run| run.addr.0..run.addr.0 + run.len)
        };
        assert!(region.pieces(most).all(|piece| piece.bytes() <= most));
        assert!(region.pieces(most).flat_map(bytes).eq(bytes(region)));
    }
}
