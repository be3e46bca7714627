//! The rate follows the network, and nothing that a program or its machine does.

use std::ops::Range;
use std::time::Duration;

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::device::GpuId;
use evenbeat_core::length::Length;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::wire::{Route, Transport};
use evenbeat_sim_session::bare::{self, BareLink};
use evenbeat_sim_session::process::noise;
use evenbeat_sim_session::sim::{SimSession, ms, params};
use evenbeat_sim_session::wire::Wire;

use crate::{Traces, far_away, secs, traces_of};

const STEP: Duration = ms(100);
const CEILING: Rate = Rate::megabits(8);

/// What a program does at the start of each step.
type Program = fn(&mut SimSession, u32);

const PROGRAMS: [Program; 4] = [
    |_, _| {},
    |sim, step| copies(sim, 0, if step == 0 { 3 << 20 } else { 0 }),
    |sim, step| copies(sim, step as usize, u64::from(step % 3) * 20_000),
    |sim, step| match step {
        0 => copies(sim, 0, 1 << 20),
        7 => sim.nodes[0].worker = None,
        _ => {}
    },
];

/// Sends some bytes up in one stream and as many down in another, and waits for neither.
fn copies(sim: &mut SimSession, gpu: usize, bytes: u64) {
    if bytes > 0 {
        let gpu = GpuId((gpu % sim.nodes.len()) as u8);
        let [up, down] = [(); 2].map(|()| (sim.stream_on(gpu), sim.allocate_on(gpu, bytes)));
        sim.upload(up.0, up.1, &noise(0, bytes));
        sim.download(down.0, down.1);
    }
}

/// Loss, jitter that reorders, duplicates and damage.
fn roughen(wire: &mut Wire) {
    wire.network.jitter = ms(3);
    wire.network.duplication = 0.02;
    wire.network.damage = 0.005;
}

/// Gives a wire a third of its ceiling in some steps.
fn narrow(wire: &mut Wire, step: u32, steps: &Range<u32>) {
    let third = Rate(wire.path.ceiling(wire.transport()).0 / 3);
    wire.network.capacity = steps.contains(&step).then_some(third);
}

/// The bytes that a wire has sent in each step.
fn per_step(trace: &[(Duration, usize)]) -> Vec<usize> {
    let steps =
        trace.chunk_by(|a, b| a.0.as_nanos() / STEP.as_nanos() == b.0.as_nanos() / STEP.as_nanos());
    steps.map(|step| step.iter().map(|(_, len)| len).sum()).collect()
}

/// Runs each program for some steps, demands one trace, and returns that.
fn one_trace(
    session: impl Fn() -> SimSession,
    programs: &[Program],
    narrow_steps: Range<u32>,
    steps: u32,
) -> Traces {
    let run = |program: &Program| {
        let mut sim = session();
        sim.links.iter_mut().for_each(|link| far_away(link, ms(10), 0.01));
        sim.wires_mut().for_each(roughen);
        let mut traces = vec![Vec::new(); sim.wires().count()];
        for step in 0..steps {
            sim.wires_mut().for_each(|wire| narrow(wire, step, &narrow_steps));
            program(&mut sim, step);
            sim.run_to(STEP * (step + 1));
            for (trace, wire) in traces.iter_mut().zip(sim.wires_mut()) {
                trace.extend(wire.trace());
                wire.log.clear();
            }
        }
        (traces, sim.process.stored.values().map(Vec::len).sum::<usize>())
    };
    let (first, _) = run(&programs[0]);
    for (index, program) in programs.iter().enumerate().skip(1) {
        let (traces, downloaded) = run(program);
        assert!(downloaded > 50_000, "program {index} did little");
        assert!(traces == first, "program {index} shows");
    }
    first
}

#[test]
fn any_two_programs_give_identical_traces_while_the_network_moves_the_rate() {
    for (transport, servers, gpus) in [
        (Transport::Datagrams, 1, 1),
        (Transport::SmallDatagrams, 1, 1),
        (Transport::Tcp, 1, 1),
        (Transport::Datagrams, 2, 2),
    ] {
        println!("{transport:?}, {servers} servers of {gpus}");
        let rates = Some(Rates::both(CEILING));
        let params = SessionParams { rates, gpus, ..params(Mode::Encrypted, 2, Length::Ladder) };
        let route = Route::unlimited(&params, transport);
        let session =
            || SimSession::with_route(params.clone(), servers, &SimConfig::default(), route);
        for trace in one_trace(session, &PROGRAMS, 3..20, 60) {
            let sent = per_step(&trace);
            let lowest = *sent[..30].iter().min().unwrap();
            let later = *sent[30..].iter().max().unwrap();
            assert!(lowest < sent[1] / 2 && later > lowest * 3 / 2, "no fall and rise: {sent:?}");
        }
    }
}

#[test]
fn so_they_do_on_several_paths() {
    let rates = Some(Rates { up: Rate::megabits(1010), down: Rate::megabits(24) });
    let params = SessionParams { rates, ..params(Mode::Encrypted, 3, Length::Ladder) };
    let traces =
        one_trace(|| SimSession::over(Transport::Tcp, params.clone()), &PROGRAMS[..2], 1..12, 12);
    assert_eq!(traces.len(), 6);
    for sent in traces.iter().map(|trace| per_step(trace)) {
        assert!(sent.iter().any(|&bytes| bytes < sent[0] / 2), "no fall: {sent:?}");
    }
}

/// Floods a lossy link for 8 s. In each second something happens to both wires for 300 ms.
fn disturbed(
    transport: Transport,
    narrows: bool,
    disturb: fn(&mut Wire, Range<Duration>),
) -> Traces {
    let mut bare = BareLink::over(transport, &bare::params(CEILING));
    far_away(&mut bare.link, ms(50), 0.01);
    bare.traffic.wanted = [u64::MAX; 2];
    for second in 0..8 {
        for wire in bare.link.wires_mut() {
            narrow(wire, second, if narrows { &(1..4) } else { &(0..0) });
            disturb(wire, secs(second.into()) + ms(400)..secs(second.into()) + ms(700));
        }
        bare.run_to(secs((second + 1).into()));
    }
    assert!(bare.traffic.received.iter().all(|&bytes| bytes > 500_000));
    traces_of(&bare.link)
}

#[test]
fn a_suspended_receiver_does_not_move_the_rate_though_its_socket_overflows() {
    for transport in [Transport::Datagrams, Transport::Tcp] {
        let calm = disturbed(transport, false, |_, _| {});
        assert!(calm == disturbed(transport, false, |wire, time| wire.receiving.suspended = time));
        let overflowing = disturbed(transport, false, |wire, time| {
            wire.receiving.suspended = time;
            wire.receiving.socket_room = 20;
        });
        assert!(calm == overflowing);
    }
    // A network that drops as much does move it.
    let dropping = disturbed(Transport::Datagrams, false, |wire, _| wire.network.loss = 0.28);
    assert!(dropping != disturbed(Transport::Datagrams, false, |_, _| {}));
}

#[test]
fn a_full_sink_and_a_locked_source_do_not_move_the_rate_even_as_it_changes() {
    for transport in [Transport::Datagrams, Transport::Tcp] {
        let calm = disturbed(transport, true, |_, _| {});
        assert!(calm != disturbed(transport, false, |_, _| {}));
        assert!(calm == disturbed(transport, true, |wire, time| wire.receiving.sink_full = time));
        assert!(calm == disturbed(transport, true, |wire, time| wire.sending.source_locked = time));
    }
}
