//! What a program gets of the default rate, in virtual time. `--nocapture` shows the figures.

use std::time::Duration;

use bytes::Bytes;
use evenbeat_core::device::{GpuId, Region};
use evenbeat_core::limits::PIECE_BYTES;
use evenbeat_core::params::SessionParams;
use evenbeat_core::program::{Op, Point, Question, Request, StreamId};
use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::schedule::{DEFAULT_CEILING, LOCAL_CEILING, Schedule, Tempo};
use evenbeat_core::wire::Transport;
use evenbeat_sim_session::bare::{self, BareLink};
use evenbeat_sim_session::process::noise;
use evenbeat_sim_session::sim::{SimSession, ms};

use crate::{far_away, secs};

const ROUND_TRIP: Duration = ms(50);
const TEMPOS: [Tempo; 2] = [Tempo::Quick, Tempo::Slow];
const MB: u64 = 1_000_000;

/// A session with no flags, after its opening.
fn session(tempo: Tempo, round_trip: Duration, loss: f64) -> SimSession {
    let rates = Rates::both(DEFAULT_CEILING);
    let schedule = Schedule::derive(rates, tempo);
    let mut sim =
        SimSession::new(SessionParams { schedule, rates: Some(rates), ..Default::default() });
    far_away(&mut sim.links[0], round_trip, loss);
    sim.wires_mut().for_each(|wire| wire.keeps_log = false);
    sim.load_probe();
    sim.run_to(sim.now.max(sim.params.schedule.opening) + ms(10));
    sim
}

/// Runs until something holds, and drops what the bus's observer keeps. Returns the time that took.
fn wait(sim: &mut SimSession, holds: impl Fn(&SimSession) -> bool) -> Duration {
    let start = sim.now;
    while !holds(sim) {
        let pause = sim.now + ms(20);
        assert!(sim.run_until(|sim| holds(sim) || sim.now >= pause) && sim.now < start + secs(60));
        assert_eq!(sim.process.failure, None);
        sim.nodes[0].bus.calls.clear();
        sim.nodes[0].bus.uploaded.clear();
    }
    sim.now - start
}

fn settle(sim: &mut SimSession, point: Point) -> Duration {
    wait(sim, |sim| sim.process.order.is_settled(point))
}

/// Copies some bytes up and reads them back. Returns the time of each.
fn there_and_back(sim: &mut SimSession, bytes: u64) -> [Duration; 2] {
    // More than the arena holds goes through one buffer, with no wait between the parts.
    let parts = bytes.div_ceil(40 * MB);
    let stream = sim.stream();
    let region = sim.allocate(bytes / parts);
    let data = noise(bytes, region.width);
    (0..parts).for_each(|_| _ = sim.upload(stream, region, &data));
    let up = settle(sim, sim.process.order.end(stream));
    let transfers: Vec<_> = (0..parts).map(|_| sim.download(stream, region).0).collect();
    let down = settle(sim, sim.process.order.end(stream));
    assert!(transfers.iter().all(|it| sim.process.stored.remove(it).unwrap() == data));
    sim.request(Request::Free(region.addr));
    [up, down]
}

/// The time of a kernel and a sync, and that of a kernel and a read of 4 bytes.
fn waits(sim: &mut SimSession, stream: StreamId, word: Region) -> [Duration; 2] {
    sim.launch(stream, "probe_count", 1, &[]);
    let point = sim.enqueue(stream, Op::Stamp);
    let sync = settle(sim, point);
    sim.launch(stream, "probe_count", 1, &[]);
    let (_, point) = sim.download(stream, word);
    [sync, settle(sim, point)]
}

fn link_rates(sim: &SimSession) -> [Rate; 2] {
    [&sim.links[0].up[0], &sim.links[0].down[0]].map(|wire| wire.sending.sender.status().link_rate)
}

#[test]
fn with_loss_a_large_copy_gets_85_percent_of_the_rate_and_a_module_is_as_fast() {
    // The times include a round trip, and the repair of the last loss.
    const COPY: u64 = 80 * MB;
    const MODULE: u64 = 40 * MB;
    for tempo in TEMPOS {
        let mut sim = session(tempo, ROUND_TRIP, 0.01);
        let [up, down] = there_and_back(&mut sim, COPY);
        // It is no code, which the GPU says once all of it has come.
        for piece in noise(1, MODULE).chunks(PIECE_BYTES) {
            sim.request(Request::Code(GpuId(0), Bytes::copy_from_slice(piece)));
        }
        sim.request(Request::Load(Question(0), GpuId(0)));
        let module = wait(&mut sim, |sim| sim.process.answer.is_some());
        let share = |(bytes, time)| DEFAULT_CEILING.time_for(bytes).div_duration_f64(time);
        let [up, down, module] = [(COPY, up), (COPY, down), (MODULE, module)].map(share);
        println!(
            "{tempo:?}: of the rate, up gets {up:.3}, down {down:.3} and a module {module:.3}"
        );
        assert!(up.min(down) >= 0.85 && (module / up - 1.0).abs() < 0.05);
    }
}

#[test]
fn with_nothing_lost_a_wait_costs_at_most_the_round_trip_and_a_millisecond() {
    let round_trips = [0, 100, 200, 300].map(|micros| ROUND_TRIP + Duration::from_micros(micros));
    for (tempo, round_trip) in TEMPOS.into_iter().flat_map(|it| round_trips.map(|trip| (it, trip)))
    {
        let mut sim = session(tempo, round_trip, 0.0);
        let stream = sim.stream();
        let word = sim.allocate(4);
        let mut longest = [Duration::ZERO; 2];
        // Each starts at another part of a tick.
        for pause in (0..400).step_by(85).map(Duration::from_micros) {
            let mut timed = |enqueue: &dyn Fn(&mut SimSession) -> Point| {
                sim.run_to(sim.now + pause);
                let point = enqueue(&mut sim);
                settle(&mut sim, point) - round_trip
            };
            let sync = timed(&|sim| sim.launch(stream, "probe_count", 1, &[]));
            let read = timed(&|sim| {
                sim.launch(stream, "probe_count", 1, &[]);
                sim.download(stream, word).1
            });
            longest = [longest[0].max(sync), longest[1].max(read)];
        }
        println!("beyond {round_trip:?}, a sync and a read take at most {longest:?}");
        assert!(longest.iter().all(|&time| time <= ms(1)));
    }
}

#[test]
fn at_the_local_rate_a_read_takes_at_most_four_ticks() {
    let rates = Rates::both(LOCAL_CEILING);
    let schedule = Schedule::derive(rates, Tempo::Quick);
    let tick = schedule.commands.interval;
    let params = SessionParams { schedule, rates: Some(rates), ..Default::default() };
    let mut sim = SimSession::over(Transport::Tcp, params);
    far_away(&mut sim.links[0], ms(1), 0.0);
    sim.wires_mut().for_each(|wire| wire.keeps_log = false);
    sim.load_probe();
    sim.run_to(sim.now.max(sim.params.schedule.opening) + ms(2));
    let stream = sim.stream();
    let word = sim.allocate(4);
    let mut times: Vec<_> = (0..9).map(|_| waits(&mut sim, stream, word)).collect();
    times.sort_by_key(|[_, read]| *read);
    println!("a sync and a read take {times:?}");
    assert!(times[4][1] <= ms(1) + 4 * tick);
}

#[test]
fn a_command_or_a_small_read_is_not_held_behind_a_large_copy_in_another_stream() {
    for tempo in TEMPOS {
        let mut sim = session(tempo, ROUND_TRIP, 0.0);
        let [up, down, small] = [(); 3].map(|()| sim.stream());
        let [to, from, word] = [12 * MB, 12 * MB, 4].map(|len| sim.allocate(len));
        let copies = [sim.upload(up, to, &noise(0, to.width)), sim.download(down, from).1];
        sim.run_to(sim.now + ms(200));
        for _ in 0..4 {
            let [sync, read] = waits(&mut sim, small, word).map(|time| time - ROUND_TRIP);
            println!("{tempo:?}: beside copies, a sync takes {sync:?} and a read {read:?}");
            // A read follows the few records that were sealed before it, which take 1.5 ms each.
            assert!(sync < ms(5) && read < ms(15));
        }
        assert!(copies.iter().all(|&point| !sim.process.order.is_settled(point)));
    }
}

#[test]
fn a_long_and_lossy_link_keeps_its_rate() {
    let mut sim = session(Tempo::Slow, ms(150), 0.03);
    let times = there_and_back(&mut sim, 24 * MB);
    println!("24 MB take {times:?}");
    assert_eq!((link_rates(&sim), &sim.links[0].attempts), ([DEFAULT_CEILING; 2], &vec![]));
    assert!(times.iter().all(|&time| time < secs(4)));
}

#[test]
fn a_narrow_uplink_slows_only_that_way() {
    const UPLINK: Rate = Rate::megabits(15);
    let mut sim = session(Tempo::Slow, ROUND_TRIP, 0.0);
    sim.links[0].up[0].network.capacity = Some(UPLINK);
    let times = there_and_back(&mut sim, 8 * MB);
    let [up, down] = link_rates(&sim);
    println!("8 MB take {times:?}, and the rates are then {up} and {down}");
    assert!((UPLINK.0 / 2..UPLINK.0 * 5 / 4).contains(&up.0) && down == DEFAULT_CEILING);
    assert!(times[0] < secs(8) && times[1] < secs(1) && sim.links[0].attempts.is_empty());
}

#[test]
fn a_fall_to_a_tenth_for_20_s_slows_the_job_and_the_rate_recovers() {
    const TENTH: Rate = Rate(DEFAULT_CEILING.0 / 10);
    let mut sim = session(Tempo::Slow, ROUND_TRIP, 0.0);
    sim.wires_mut().for_each(|wire| wire.network.capacity = Some(TENTH));
    let ends = sim.now + secs(20);
    let mut copied = 0;
    while sim.now < ends {
        there_and_back(&mut sim, MB);
        copied += 2;
    }
    assert!(link_rates(&sim).iter().all(|rate| rate.0 < TENTH.0 * 5 / 4) && copied >= 12);
    sim.wires_mut().for_each(|wire| wire.network.capacity = None);
    let recovery = wait(&mut sim, |sim| link_rates(sim) == [DEFAULT_CEILING; 2]);
    let times = there_and_back(&mut sim, 4 * MB);
    println!("{copied} MB in the fall, and after {recovery:?} 4 MB take {times:?}");
    assert!(recovery < secs(15) && times.iter().all(|&time| time < ms(500)));
    assert_eq!(sim.links[0].attempts, []);
}

#[test]
fn on_a_link_that_narrows_neither_transport_takes_its_own_queue_for_a_rivals() {
    const CEILING: Rate = Rate::megabits(20);
    const CAPACITY: Rate = Rate::megabits(6);
    for transport in [Transport::Datagrams, Transport::Tcp] {
        let mut bare = BareLink::over(transport, &bare::params(CEILING));
        far_away(&mut bare.link, ROUND_TRIP, 0.0);
        bare.link.wires_mut().for_each(|wire| wire.keeps_log = false);
        bare.run_to(secs(1));
        bare.link.up[0].network.capacity = Some(CAPACITY);
        bare.run_to(secs(5));
        let sent = |bare: &BareLink| bare.link.up[0].sending.sender.status().sent_bytes;
        let before = sent(&bare);
        bare.run_to(secs(15));
        let share = (sent(&bare) - before) as f64 / CAPACITY.bytes_in(secs(10)) as f64;
        println!("{transport:?} then takes {share:.2} of the link");
        assert!((0.7..1.0).contains(&share));
    }
}
