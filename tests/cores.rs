//! Where the threads of real sessions run. These tests have a process to themselves and take turns,
//! since a session moves its process's other threads and its children.

#[allow(dead_code)]
#[path = "command/harness.rs"]
mod harness;

use std::collections::BTreeSet;
use std::fs;
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use rustix::process::{Pid, getpid};
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};

use crate::harness::{Running, Server, Steady, children, outcome, run_locally};

type Cpus = BTreeSet<usize>;

fn cpus(thread: Pid) -> Cpus {
    let set = sched_getaffinity(Some(thread)).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

/// `None` on a machine that has no core to spare.
fn turn() -> Option<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // This thread may have started during another test's session.
    sched_setaffinity(None, &sched_getaffinity(Some(getpid())).unwrap()).unwrap();
    (std::thread::available_parallelism().unwrap().get() > 1).then_some(turn)
}

/// The name and CPUs of each thread of a process.
fn threads(process: Pid) -> Vec<(String, Cpus)> {
    let tasks = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let thread = |task: fs::DirEntry| {
        let name = fs::read_to_string(task.path().join("comm")).ok()?;
        Some((name.trim().into(), cpus(Pid::from_raw(task.file_name().to_str()?.parse().ok()?)?)))
    };
    tasks.filter_map(thread).collect()
}

/// A process and its descendants.
fn family(process: Pid) -> Vec<Pid> {
    [process].into_iter().chain(children(process).into_iter().flat_map(family)).collect()
}

/// Waits until so many threads of clocks are on CPUs that no other thread of these processes may use.
/// Returns those CPUs.
#[track_caller]
fn await_division(processes: &[Pid], count: usize) -> Cpus {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        let all: Vec<_> = processes.iter().copied().flat_map(threads).collect();
        let is_clock = |thread: &&(String, Cpus)| {
            ["evenbeat-send", "evenbeat-recv", "evenbeat-link"].contains(&&*thread.0)
        };
        let (clocks, others): (Vec<_>, Vec<_>) = all.iter().partition(is_clock);
        let kept: Cpus = clocks.iter().flat_map(|thread| &thread.1).copied().collect();
        if clocks.len() == count && others.iter().all(|thread| thread.1.is_disjoint(&kept)) {
            return kept;
        }
        assert!(Instant::now() < deadline, "{all:?}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A sender and a receiver for the one path, and the link's own.
const EACH_END: usize = 3;

#[test]
fn a_program_starts_off_the_clocks_cores_and_is_moved_if_it_goes_there() {
    let Some(_turn) = turn() else { return };
    let script = "echo has $(nproc) >&2; sh -c 'echo child $$ >&2; exec cat'";
    let mut run = Running::start(run_locally(&["sh", "-c", script]).stdin(Stdio::piped()));
    let at_first: usize = run.await_message("has").parse().unwrap();
    let child = Pid::from_raw(run.await_message("child").parse().unwrap()).unwrap();
    let kept = await_division(&family(run.pid()), 2 * EACH_END);
    let all = cpus(getpid());
    assert!(at_first + kept.len() <= all.len(), "{at_first}, and {kept:?} of {all:?}");
    for wanted in [&all, &kept] {
        let mut set = CpuSet::new();
        wanted.iter().for_each(|&cpu| set.set(cpu));
        sched_setaffinity(Some(child), &set).unwrap();
        await_division(&family(run.pid()), 2 * EACH_END);
    }
    run.child.stdin.take();
    assert!(run.child.wait().unwrap().success());
}

#[test]
fn each_end_keeps_off_the_others_cores_and_a_server_gives_them_back() {
    let Some(_turn) = turn() else { return };
    let server = Server::start(&[]);
    let program = Steady::start(&server, &server.address, &[]);
    await_division(&[program.run.pid(), server.process.pid()].map(family).concat(), 2 * EACH_END);
    program.finish();
    let deadline = Instant::now() + Duration::from_secs(30);
    while cpus(server.process.pid()) != cpus(getpid()) {
        assert!(Instant::now() < deadline, "{:?}", threads(server.process.pid()));
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_programs_own_session_moves_its_threads_and_children_and_puts_them_back() {
    let Some(_turn) = turn() else { return };
    let all = cpus(getpid());
    let (tell, told) = mpsc::channel();
    let (stop, stopped) = mpsc::channel();
    std::thread::spawn(move || (tell.send(gettid()), stopped.recv()));
    let child = Running::start(Command::new("cat").stdin(Stdio::piped()));
    let excluded = Running::start(Command::new("cat").stdin(Stdio::piped()));
    evenbeat_runtime::cores::exclude_child(excluded.pid());
    let others = [getpid(), told.recv().unwrap(), child.pid()];
    let (_server, session) = Server::with_session(1);
    await_division(&[getpid(), child.pid()], EACH_END);
    assert_eq!(cpus(excluded.pid()), all);
    session.close().unwrap();
    assert_eq!(others.map(cpus), [(); 3].map(|()| all.clone()));
    stop.send(()).unwrap();
}

#[test]
fn no_core_is_kept_without_padding_or_against_the_users_word() {
    let Some(_turn) = turn() else { return };
    let all = format!("{}\n", cpus(getpid()).len());
    assert_eq!(outcome(&mut run_locally(&["--mode", "baseline", "nproc"])).stdout, all);
    let refused = outcome(run_locally(&["nproc"]).env("EVENBEAT_CLOCK_CPUS", "0"));
    assert_eq!(refused.expect(0, "the clock has no cores of its own").stdout, all);
}

#[test]
fn one_cpu_is_enough_for_a_session() {
    let _turn = turn();
    let mut one = CpuSet::new();
    one.set(*cpus(getpid()).first().unwrap());
    sched_setaffinity(None, &one).unwrap();
    let done = outcome(&mut run_locally(&["nproc"])).expect(0, "the clock has no cores of its own");
    assert_eq!(done.stdout, "1\n");
}
