//! Sessions with no flags, between two network namespaces, across links that are slow or faulty.
//!
//! | variable | |
//! | --- | --- |
//! | `EVENBEAT_TEST_NETWORK` | How long each job runs: `6s` unless set, and `60s` for the full form. `skip` skips them all. |
//! | `EVENBEAT_TEST_SEED` | The seed of the link's faults. |
//!
//! It has a `main` of its own, since only a process with one thread can enter a user namespace.

mod conditions;
mod emulator;
mod job;
mod link;
mod namespace;
mod packet;
mod process;
mod server;
mod ssh;

use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use evenbeat_core::rate::Rate;
use libtest_mimic::{Arguments, Trial};

use crate::emulator::{Counters, UP};
use crate::link::{Link, SERVER};
use crate::server::Server;
use crate::ssh::Tunnel;

const CEILING: Rate = Rate::megabits(100);
/// The most datagrams, each way, that may have a size other than the stream's. They are the
/// handshake's, and those that prove the client's address.
const OTHER_DATAGRAMS: u64 = 200;

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    link: &'static str,
    /// Changes to the link, each after some part of the job's time.
    changes: &'static [(f64, &'static str)],
    route: Route,
    /// Whether the link did what the case is about, from the counters up and down.
    happened: fn(&[Counters; 2]) -> bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Udp,
    Tcp,
    /// The datagrams become too large, and the session goes on with smaller ones.
    SmallerUdp,
    /// It starts on UDP, which then stops passing.
    UdpThenTcp,
    Ssh,
}

const CASES: &[Case] = &[
    Case {
        name: "a_round_trip_of_50_ms_with_1_percent_loss",
        link: "delay=25ms,loss=1%",
        changes: &[],
        route: Route::Udp,
        happened: |both| both.iter().all(|it| it.lost > 0),
    },
    Case {
        name: "a_round_trip_of_150_ms_with_3_percent_loss",
        link: "delay=75ms,loss=3%",
        changes: &[],
        route: Route::Udp,
        happened: |both| both.iter().all(|it| it.lost > 0),
    },
    Case {
        name: "an_uplink_of_15_megabits",
        link: "delay=10ms,up.rate=15M,up.buffer=100ms",
        changes: &[],
        route: Route::Udp,
        happened: |[up, down]| up.udp_bytes < down.udp_bytes,
    },
    Case {
        name: "a_fall_to_a_tenth",
        link: "delay=10ms,rate=110M",
        changes: &[(0.25, "rate=10M"), (0.25 + 1.0 / 3.0, "rate=110M")],
        route: Route::Udp,
        happened: |both| both.iter().all(|it| it.overflowed > 0),
    },
    Case {
        name: "udp_is_blocked",
        link: "delay=10ms,udp=off",
        changes: &[],
        route: Route::Tcp,
        happened: |[up, _]| up.blocked > 0,
    },
    Case {
        name: "a_tunnel_of_ssh",
        link: "delay=10ms",
        changes: &[],
        route: Route::Ssh,
        happened: |both| both.iter().all(|it| it.udp_bytes == 0),
    },
    Case {
        name: "damage_duplicates_reordering_new_ports_and_a_tunnels_mtu",
        link: "delay=10ms,jitter=5ms,reorder=on,damage=1%,duplicate=2%",
        changes: &[(0.2, "nat=1"), (0.4, "mtu=1280"), (0.6, "nat=2")],
        route: Route::Udp,
        happened: |both| {
            both[1].unmapped > 0
                && both.iter().all(|it| it.damaged.min(it.duplicated).min(it.reordered) > 0)
        },
    },
    Case {
        name: "the_mtu_shrinks_below_a_datagram",
        link: "delay=10ms",
        changes: &[(0.3, "mtu=1100")],
        route: Route::SmallerUdp,
        happened: |both| both.iter().all(|it| it.too_large > 0),
    },
    Case {
        name: "udp_stops_passing",
        link: "delay=10ms",
        changes: &[(0.3, "udp=off")],
        route: Route::UdpThenTcp,
        happened: |both| both.iter().all(|it| it.blocked > 0),
    },
];

fn main() -> Result<ExitCode> {
    if std::env::args().nth(1).as_deref() == Some("--job") {
        return job::run().map(|()| ExitCode::SUCCESS);
    }
    let time = std::env::var("EVENBEAT_TEST_NETWORK").unwrap_or("6s".into());
    let time = (time != "skip").then(|| humantime::parse_duration(&time)).transpose()?;
    let seed = std::env::var("EVENBEAT_TEST_SEED").map_or(Ok(1), |seed| seed.parse())?;
    let prepared = namespace::prepare()
        .map_err(|why| format!("{why:#}\nEVENBEAT_TEST_NETWORK=skip skips these tests"));
    let trials = CASES.iter().map(|&case| {
        let prepared = prepared.clone();
        let test = move || {
            prepared?;
            let time = time.ok_or("EVENBEAT_TEST_NETWORK is `skip`")?;
            Ok(case.run(time, seed).map_err(|why| format!("{why:#}\nEVENBEAT_TEST_SEED={seed}"))?)
        };
        Trial::test(case.name, test).with_ignored_flag(time.is_none())
    });
    // A session and its link take most of two cores.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    Ok(libtest_mimic::run(&arguments, trials.collect()).exit_code())
}

impl Case {
    fn run(self, time: Duration, seed: u64) -> Result<()> {
        let link = Link::new(self.link, seed)?;
        let is_tunnel = self.route == Route::Ssh;
        let mut server =
            Server::start(&link, if is_tunnel { Ipv4Addr::LOCALHOST } else { SERVER })?;
        let tunnel = is_tunnel.then(|| Tunnel::open(&link, &server.address)).transpose()?;
        let address = tunnel.as_ref().map_or(&server.address, |tunnel| &tunnel.address);
        let mut run = server.run(&link, address, &["--job"])?;
        let outcome = (|| {
            run.await_words("the job has started")?;
            let start = Instant::now();
            for &(part, settings) in self.changes.iter().chain(&[(1.0, "")]) {
                std::thread::sleep(time.mul_f64(part).saturating_sub(start.elapsed()));
                link.emulator().change(settings)?;
            }
            let status = run.finish()?;
            ensure!(status.success() && run.said().contains("the job is right"), "{status}");
            self.check_traffic(&link)
        })();
        let report =
            format!("`run` said:\n{}`serve` said:\n{}{link}", run.said(), server.process.said());
        if std::env::args().any(|arg| arg == "--nocapture") {
            println!("\n{report}");
        }
        outcome.map_err(|why| anyhow!("{why:#}\n{report}"))
    }

    fn check_traffic(self, link: &Link) -> Result<()> {
        let emulator = link.emulator();
        let both = emulator.counters();
        ensure!((self.happened)(&both), "the link did not do what the case is about");
        for (direction, counters) in both.iter().enumerate() {
            let way = if direction == UP { "up" } else { "down" };
            let is_all_udp = matches!(self.route, Route::Udp | Route::SmallerUdp);
            // TCP's acknowledgements vary with the kernel, and ssh's framing is not the session's.
            let ceiling = if is_all_udp { CEILING } else { Rate(CEILING.0 / 100 * 106) };
            let ahead = emulator.bytes_ahead_of(direction, ceiling);
            ensure!(ahead == 0, "the traffic {way} got {ahead} bytes ahead of {ceiling}");

            let sizes = match self.route {
                Route::Tcp | Route::Ssh => 0,
                Route::Udp | Route::UdpThenTcp => 1,
                Route::SmallerUdp => 2,
            };
            let mut counts: Vec<u64> = counters.datagrams.values().copied().collect();
            counts.sort_unstable();
            let others: u64 = counts.iter().rev().skip(sizes).sum();
            ensure!(others <= OTHER_DATAGRAMS, "{others} datagrams {way} have another size");
            ensure!(
                !is_all_udp || counters.other_bytes < counters.udp_bytes / 10,
                "it used TCP {way}"
            );
        }
        Ok(())
    }
}
