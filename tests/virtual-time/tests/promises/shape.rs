//! What the observers see follows from the schedule alone.

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::device::{Direction, GpuId};
use evenbeat_core::failure::{Failure, FaultKind};
use evenbeat_core::length::Length;
use evenbeat_core::monitor::Sampler;
use evenbeat_core::params::Mode;
use evenbeat_core::program::{Notice, Question, Request};
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::nonces;
use evenbeat_sim_session::process::NOWHERE;
use evenbeat_sim_session::sim::{LAUNCHES, MODES, RECORD, SimSession, ms, params};

const LENGTH: Length = Length::Fixed(ms(300));

fn session(mode: Mode, connections: u8, program: impl FnOnce(&mut SimSession)) -> SimSession {
    let mut sim = SimSession::new(params(mode, connections, LENGTH));
    program(&mut sim);
    sim.finish();
    sim
}

fn flooding(sim: &mut SimSession) {
    sim.load_probe();
    let expected = sim.flood(200);
    sim.run_to(ms(290));
    assert!(sim.check(&expected) > 100 * RECORD as usize, "the flood did little");
}

#[test]
fn idle_and_flooding_look_alike_just_in_the_padded_modes() {
    for (mode, connections) in MODES.into_iter().flat_map(|mode| [(mode, 1), (mode, 3)]) {
        let idle = session(mode, connections, |_| {});
        let flood = session(mode, connections, flooding);
        assert_eq!(
            idle.wire_trace() == flood.wire_trace(),
            mode.pads_wire(),
            "{mode}, {connections}"
        );
        assert_eq!(idle.bus_trace() == flood.bus_trace(), mode.pads_bus(), "{mode}, {connections}");
    }
}

#[test]
fn readings_and_questions_about_them_show_nowhere() {
    for mode in MODES.into_iter().filter(|mode| mode.pads_wire()) {
        let quiet = session(mode, 1, |_| {});
        let watched = session(mode, 1, |sim| {
            for step in 1..=10 {
                let readings = Sampler::new(Box::new(move |_| Some(1 << (3 * step)))).readings();
                sim.nodes[0].post(sim.now, readings);
                sim.run_to(ms(25) * step);
                let answer = sim.ask(Request::Status(Question(0), GpuId(0)));
                let Notice::Status(_, status) = answer else { panic!("{answer:?}") };
                assert_eq!(status.readings, Some(readings), "{mode}, {step}");
            }
        });
        assert!(quiet.wire_trace() == watched.wire_trace(), "{mode}");
        assert!(quiet.bus_trace() == watched.bus_trace(), "{mode}");
    }
}

#[test]
fn an_idle_session_sends_its_whole_schedule() {
    let mut params = params(Mode::Encrypted, 1, LENGTH);
    params.epoch_bytes = evenbeat_core::params::EPOCH_BYTES;
    let mut sim = SimSession::new(params);
    sim.finish();
    // The lanes add up to 32.84 Mb/s up and 27.48 Mb/s down, and a datagram takes 10,000 bits. The last
    // packet goes as a datagram, and with its length over TCP.
    for (trace, datagrams) in sim.wire_trace().into_iter().zip([985, 824]) {
        let sizes: Vec<_> = trace.into_iter().map(|(_, len)| len).collect();
        assert_eq!(sizes, [vec![1202; datagrams + 1], vec![1206]].concat());
    }

    // 63 ms hold 63 ticks of commands, 90 of data up and 70 of data down.
    let calls = sim.bus_trace().into_iter().filter(|(time, _)| (ms(100)..ms(163)).contains(time));
    let count =
        |wanted: fn(Call) -> bool| calls.clone().filter(|&(_, call)| wanted(call)).count() as u32;
    assert_eq!(count(|call| call == Call::Submit), 63 * (LAUNCHES + 1) + 90 + 70);
    assert_eq!(count(|call| call == Call::Dma(Direction::Up, 2048 + 16)), 90);
    assert_eq!(count(|call| call == Call::Dma(Direction::Down, 2048 + 16)), 70);
    assert_eq!(count(|call| matches!(call, Call::Drain | Call::Load(_))), 0);
}

#[test]
fn a_fault_a_dead_worker_and_a_killed_program_leave_the_wire_alone() {
    for mode in MODES.into_iter().filter(|mode| mode.pads_wire()) {
        let idle = session(mode, 2, |_| {});
        let busy_until = |time, then: fn(&mut SimSession)| {
            session(mode, 2, |sim| {
                sim.load_probe();
                sim.flood(100);
                sim.run_to(time);
                then(sim);
            })
        };
        let faulting = busy_until(ms(60), |sim| {
            let stream = sim.stream();
            sim.launch(stream, "probe_places", 1, &[0, NOWHERE.0, 0, 0]);
        });
        let failure = faulting.process.failure.clone().unwrap();
        assert!(
            matches!(&failure, Failure::Fault(FaultKind::Address, text) if text.contains("probe_places")),
            "{failure}"
        );
        assert!(faulting.nodes[0].worker.is_none() && faulting.wire_trace() == idle.wire_trace());

        let aborted = busy_until(ms(70), |sim| sim.nodes[0].worker = None);
        assert!(matches!(aborted.process.failure, Some(Failure::WorkerDied(_))));
        assert!(aborted.wire_trace() == idle.wire_trace());

        let killed = busy_until(ms(80), SimSession::kill_process);
        let stopped = busy_until(ms(80), |sim| sim.process.stopped = true);
        let refused = busy_until(ms(80), |sim| sim.nodes[0].bus.refuses_launches = true);
        assert!(matches!(refused.process.failure, Some(Failure::Launch(_))));
        for sim in [killed, stopped, refused] {
            assert!(sim.wire_trace() == idle.wire_trace(), "{mode}");
            assert_eq!(sim.bus_trace() == idle.bus_trace(), mode.pads_bus(), "{mode}");
        }
    }
}

#[test]
fn a_late_gpu_and_a_stalled_network_change_no_call_and_reuse_no_nonce() {
    let stall = |sim: &mut SimSession| {
        sim.links[0].up[0].network.stall = ms(100)..ms(130);
        sim.links[0].down[0].network.stall = ms(150)..ms(190);
    };
    let idle = session(Mode::Encrypted, 2, |_| {});
    for slowdown in [1, 20, 60] {
        let mut sim = SimSession::with_gpu(
            idle.params.clone(),
            &SimConfig { slowdown, ..SimConfig::default() },
        );
        sim.load_probe();
        stall(&mut sim);
        let expected = sim.flood(100);
        sim.finish();
        assert!(sim.check(&expected) > 0 && sim.process.failure.is_none(), "{slowdown}");
        assert!(
            sim.wire_trace() == idle.wire_trace() && sim.bus_trace() == idle.bus_trace(),
            "{slowdown}"
        );
        // An epoch is 40 records of data, or 80 of commands.
        let (most, keys) = nonces::census();
        assert!(most == 80 && keys > 25, "{most} seals under one of {keys} keys");
    }
}

#[test]
fn nothing_waits_for_a_kernel_that_never_ends() {
    let idle = session(Mode::Encrypted, 1, |_| {});
    let stuck = session(Mode::Encrypted, 1, |sim| {
        sim.load_probe();
        let stream = sim.stream();
        sim.block(stream);
        (0..3000).for_each(|_| _ = sim.launch(stream, "probe_count", 1, &[]));
    });
    assert!(stuck.wire_trace() == idle.wire_trace() && stuck.bus_trace() == idle.bus_trace());
    // The simulator counts the time that a driver with a full queue would have blocked.
    assert!(stuck.nodes[0].bus.gpu.blocked() < ms(5), "{:?}", stuck.nodes[0].bus.gpu.blocked());
}

#[test]
fn programs_that_end_on_one_step_of_the_ladder_look_alike() {
    let ending_at = |time| {
        let mut sim = SimSession::new(params(Mode::Encrypted, 2, Length::Ladder));
        sim.run_to(time);
        sim.finish();
        sim.wire_trace()
    };
    let early = ending_at(ms(5));
    let late = ending_at(ms(790));
    let next = ending_at(ms(810));
    assert!(early == late);
    for (trace, step) in [(early, ms(1000)), (next, ms(1250))] {
        assert!(trace.iter().all(|flow| (step..step + ms(2)).contains(&flow.last().unwrap().0)));
    }
}

#[test]
fn bulk_data_is_sealed_on_the_wire_and_in_encrypted_mode_on_the_bus() {
    const SECRET: &[u8; 16] = b"a secret phrase.";
    let holds_secret = |bytes: &[u8]| bytes.windows(SECRET.len()).any(|window| window == SECRET);
    for mode in MODES {
        let sim = session(mode, 1, |sim| {
            let stream = sim.stream();
            let region = sim.allocate(16 * 500);
            sim.upload(stream, region, &SECRET.repeat(500));
            assert_eq!(sim.read(stream, region), SECRET.repeat(500));
        });
        let mut packets = sim.wires().flat_map(|wire| &wire.log);
        assert!(!packets.any(|(_, packet)| holds_secret(packet)), "{mode}");
        assert_eq!(holds_secret(&sim.nodes[0].bus.uploaded), mode != Mode::Encrypted, "{mode}");
    }
}
