//! The commands of a lasting session: each has its own errors, and the wire shows none of them.

use evenbeat_core::client::{Diagnostic, RunId};
use evenbeat_core::device::GpuId;
use evenbeat_core::failure::Failure;
use evenbeat_core::length::Length;
use evenbeat_core::params::Mode;
use evenbeat_core::program::{Notice, Question, Request};
use evenbeat_sim_session::process::{NOWHERE, Process};
use evenbeat_sim_session::sim::{SimSession, ms, params};

use crate::work;

fn lasting(mode: Mode) -> SimSession {
    let mut sim = SimSession::new(params(mode, 2, Length::LadderUpTo(ms(60_000))));
    sim.client.count_all_files();
    sim.poll_every(ms(1));
    sim.kill_process();
    sim
}

/// Starts a command, and makes its program the present process. Also gives the one before.
fn start(sim: &mut SimSession) -> (RunId, Process) {
    let run = sim.client.begin_run();
    let program = Process::attach_to(&mut sim.client, run);
    sim.client.follow(program.id.unwrap());
    (run, std::mem::replace(&mut sim.process, program))
}

fn fault(sim: &mut SimSession) -> Failure {
    sim.load_probe();
    let stream = sim.stream();
    sim.launch(stream, "probe_places", 1, &[0, NOWHERE.0, 0, 0]);
    assert!(sim.run_until(|sim| sim.process.failure.is_some()));
    sim.process.failure.clone().unwrap()
}

fn told(sim: &mut SimSession, run: RunId) -> Vec<Diagnostic> {
    std::iter::from_fn(|| sim.client.diagnostic(run)).collect()
}

#[test]
fn three_commands_of_which_one_is_killed_and_one_faults_give_the_wire_of_an_idle_session() {
    let killed: fn(&mut SimSession) = |sim| {
        sim.load_probe();
        sim.flood(40);
        let stream = sim.stream();
        sim.block(stream);
        sim.run_to(sim.now + ms(25));
    };
    let commands = [(killed, false), (|sim| _ = fault(sim), true), (work, false)];
    for mode in [Mode::Wire, Mode::Managed, Mode::Encrypted] {
        let [idle, used] = [&[][..], &commands].map(|commands| {
            let mut sim = lasting(mode);
            for (command, fails) in commands {
                let (run, _) = start(&mut sim);
                command(&mut sim);
                sim.kill_process();
                assert_eq!(sim.client.program_error(run).is_some(), *fails, "{mode}");
                sim.client.end_run(run);
            }
            assert!(sim.now < ms(2100), "the commands outlast the time of `down`");
            sim.run_to(ms(2100));
            sim.finish();
            (sim.wire_trace(), sim.client.restarts())
        });
        assert!(idle.0 == used.0 && (idle.1, used.1) == (0, 2), "{mode}");
    }
}

#[test]
fn a_fault_is_told_to_each_command_as_it_concerns_that() {
    let mut sim = lasting(Mode::Encrypted);
    let absent = sim.client.begin_run();
    let (idle, _) = start(&mut sim);
    let (culprit, bystander) = start(&mut sim);
    let cause = fault(&mut sim);
    assert_eq!(told(&mut sim, culprit), [Diagnostic::Failed(cause.clone())]);
    assert_eq!(told(&mut sim, idle), [Diagnostic::ElsewhereFailed(cause.clone())]);
    assert_eq!(told(&mut sim, absent), []);
    sim.process = bystander;
    work(&mut sim);
    let errors = [absent, idle, culprit].map(|run| sim.client.program_error(run));
    assert_eq!(errors, [None, None, Some(&cause)]);
}

#[test]
fn commands_that_both_had_kernels_are_both_told_that_either_may_have_faulted() {
    let mut sim = lasting(Mode::Encrypted);
    let (first, _) = start(&mut sim);
    sim.load_probe();
    let (second, mut polling) = start(&mut sim);
    sim.load_probe();
    std::mem::swap(&mut sim.process, &mut polling);
    let stream = sim.stream();
    sim.block(stream);
    sim.run_to(sim.now + ms(10));
    sim.process = polling;
    let stream = sim.stream();
    sim.launch(stream, "probe_places", 1, &[0, NOWHERE.0, 0, 0]);
    assert!(sim.run_until(|sim| sim.process.failure.is_some()));
    for run in [first, second] {
        let told = told(&mut sim, run);
        assert!(
            matches!(told[..], [Diagnostic::Failed(_), Diagnostic::FailureOfSeveral]),
            "{told:?}"
        );
    }
}

#[test]
fn what_a_command_leaves_running_loses_the_gpu_and_its_memory_is_free_again() {
    let mut sim = lasting(Mode::Encrypted);
    let free = |sim: &mut SimSession| match sim.ask(Request::FreeBytes(Question(0), GpuId(0))) {
        Notice::FreeBytes(_, bytes) => bytes,
        other => panic!("{other:?}"),
    };
    let (run, _) = start(&mut sim);
    let all = free(&mut sim);
    sim.allocate(1 << 20);
    assert!(free(&mut sim) < all);
    sim.client.end_run(run);
    sim.run_to(sim.now + ms(5));
    let late = Process::attach_to(&mut sim.client, run);
    for process in [&sim.process, &late] {
        assert!(matches!(process.failure, Some(Failure::Withdrawn(_))), "{:?}", process.failure);
    }
    start(&mut sim);
    assert_eq!(free(&mut sim), all);
}
