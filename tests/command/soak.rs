//! Session after session on one server, with clients, programs and workers killed at random.

use std::collections::BTreeMap;
use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use evenbeat_core::schedule::parse_duration;
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Server, Steady, children};
use crate::network::{Network, Weather};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Harm {
    None,
    KillRun,
    /// The process that holds the session, so the server waits out the grace period.
    KillDaemon,
    KillProgram,
    KillWorker,
    Cuts,
}

const HARMS: [Harm; 6] =
    [Harm::None, Harm::KillRun, Harm::KillDaemon, Harm::KillProgram, Harm::KillWorker, Harm::Cuts];
/// What the allocator may keep beyond what the first quarter of the sessions needed.
const SLACK_KIB: u64 = 2048;

/// What a server holds between sessions.
#[derive(Clone, Copy, Debug)]
struct Usage {
    descriptors: u64,
    threads: u64,
    resident_kib: u64,
}

/// Does each harm once. `EVENBEAT_TEST_SOAK=30m` goes on for that long, and `EVENBEAT_TEST_SEEDS`
/// gives another seed.
#[test]
fn no_result_is_wrong_and_the_server_stays_flat() {
    let variable = |name| std::env::var(name).ok();
    let length = variable("EVENBEAT_TEST_SOAK").map(|text| parse_duration(&text).unwrap());
    let seed = variable("EVENBEAT_TEST_SEEDS").and_then(|text| text.parse().ok()).unwrap_or(1);
    println!("seed {seed}");
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let start = Instant::now();
    let server = Server::start(&["--gpus", "2", "--arena", "64MiB"]);
    // Its threads that listen, on TCP and UDP, may not have started yet.
    while usage(server.process.pid()).threads < 3 {
        sleep(Duration::from_millis(10));
    }
    let fresh = usage(server.process.pid());
    let mut tally = BTreeMap::<_, u32>::new();
    let mut resident = Vec::new();
    let mut rounds = 0;
    while resident.len() < HARMS.len() || start.elapsed() < length.unwrap_or_default() {
        let harm =
            *HARMS.get(resident.len()).unwrap_or(&HARMS[rng.next_u32() as usize % HARMS.len()]);
        rounds += session(&server, harm, &mut rng);
        *tally.entry(harm).or_default() += 1;
        resident.push(await_idle(&server, fresh, harm).resident_kib);
        server
            .process
            .messages
            .try_iter()
            .for_each(|line| assert!(!line.contains("panic"), "{line}"));
    }
    let quarter =
        |index| resident[resident.len() * index / 4..resident.len() * (index + 1) / 4].iter().max();
    let peaks = [0, 1, 2, 3].map(|index| *quarter(index).unwrap());
    println!("{} sessions in {:.0?}: {tally:?}", resident.len(), start.elapsed());
    println!("{rounds} rounds were checked; {fresh:?} at the start");
    println!(
        "after every session, the same descriptors and threads; peak KiB by quarter: {peaks:?}"
    );
    assert!(length.is_none() || peaks[3] <= peaks[0] + SLACK_KIB, "the server's memory grows");
}

/// Returns the rounds of work that the program checked.
fn session(server: &Server, harm: Harm, rng: &mut impl RngCore) -> usize {
    let mut moment = |most| Duration::from_millis(rng.next_u64() % most);
    let gpus = if moment(4).is_zero() { "--gpus=2" } else { "--gpus=1" };
    let grace = if harm == Harm::KillDaemon { "--grace=1s" } else { "--grace=30s" };
    let network = Network::to(&server.address);
    let mut program = Steady::start(server, &network.address, &[gpus, grace]);
    sleep(moment(1000));
    let child_of_run = |is_program| {
        let is_named = |pid: &Pid| status(*pid, "Name").eq("behave") == is_program;
        children(program.run.pid()).into_iter().find(is_named).unwrap()
    };
    let (victim, words) = match harm {
        Harm::None => return program.finish(),
        Harm::Cuts => {
            for weather in [Weather::Lossy, Weather::Stalled, Weather::Jittery, Weather::Down] {
                network.suffer(weather, moment(300));
                network.cut();
                sleep(moment(100));
            }
            return program.finish();
        }
        Harm::KillRun => (program.run.pid(), "link lost"),
        Harm::KillDaemon => (child_of_run(false), "the session's process died"),
        Harm::KillProgram => (child_of_run(true), "the program has ended"),
        Harm::KillWorker => {
            let workers = children(server.process.pid());
            (workers[moment(2).as_millis() as usize % workers.len()], "worker died")
        }
    };
    kill_process(victim, Signal::KILL).unwrap();
    let (rounds, said) = program.await_end();
    assert!(said.contains(words), "{harm:?}: {said}");
    rounds
}

fn await_idle(server: &Server, fresh: Usage, harm: Harm) -> Usage {
    let pid = server.process.pid();
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let now = usage(pid);
        if (now.descriptors, now.threads) == (fresh.descriptors, fresh.threads)
            && children(pid).is_empty()
        {
            return now;
        }
        assert!(Instant::now() < deadline, "after {harm:?} the server has {now:?}, not {fresh:?}");
        sleep(Duration::from_millis(20));
    }
}

fn usage(pid: Pid) -> Usage {
    let number = |field| status(pid, field).trim_end_matches(" kB").parse().unwrap();
    // Only root can list the descriptors of a process that forbids core files. Since Linux 6.2 the
    // folder's size is their number.
    let folder = format!("/proc/{}/fd", pid.as_raw_nonzero());
    let listed = fs::read_dir(&folder).map(|entries| entries.count() as u64);
    let descriptors = listed.unwrap_or_else(|_| fs::metadata(&folder).unwrap().len());
    Usage { descriptors, threads: number("Threads"), resident_kib: number("VmRSS") }
}

fn status(pid: Pid, field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.unwrap().trim().into()
}
