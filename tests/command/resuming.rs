//! Cuts, stalls and jitter at a relay: the session goes on, or ends in an error that says why.

use std::time::Duration;

use evenbeat::{ErrorKind, Options, SecretKey, Session};
use rustix::process::Signal;

use crate::harness::{Running, Server, Steady, evenbeat, light_schedule, outcome};
use crate::network::{Network, Weather};

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[test]
fn a_program_comes_through_cuts_stalls_and_jitter_with_nothing_lost_or_repeated() {
    let mut server = Server::start(&["--allow-mode", "baseline,managed"]);
    for mode in ["encrypted", "managed", "baseline"] {
        let network = Network::to(&server.address);
        let mut program = Steady::start(&server, &network.address, &["--mode", mode]);
        for weather in [Weather::Lossy, Weather::Stalled, Weather::Down, Weather::Jittery] {
            network.set(weather);
            std::thread::sleep(ms(150));
            network.cut();
            network.suffer(weather, ms(if weather == Weather::Lossy { 0 } else { 300 }));
            program.run.await_message("has resumed after");
            server.process.await_message("the link has resumed");
            program.await_round();
        }
        network.suffer(Weather::Stalled, ms(500));
        program.finish();
        assert_eq!(server.process.await_message("GPU 0: the session"), "has ended");
    }
}

#[test]
fn a_link_that_falls_silent_is_given_up_and_resumed() {
    let server = Server::start(&["--gpus", "2"]);
    let network = Network::to(&server.address);
    let mut program = Steady::start(&server, &network.address, &["--gpus", "2"]);
    network.suffer(Weather::Lossy, ms(200));
    program.run.await_message("is cut (");
    program.run.await_message("has resumed after");
    program.finish();
}

#[test]
fn a_server_that_was_frozen_resumes() {
    let server = Server::start(&[]);
    let mut program = Steady::start(&server, &server.address, &["--grace", "2m"]);
    server.process.signal(Signal::STOP);
    std::thread::sleep(ms(7_000));
    server.process.signal(Signal::CONT);
    program.run.await_message("has resumed after");
    program.finish();
}

#[test]
fn a_session_outlives_a_restart_of_its_relay() {
    let server = Server::start(&[]);
    let (relay, address) = server.relay(&["--delay", "20ms"]);
    let mut program = Steady::start(&server, &address, &["--grace", "5m"]);
    drop(relay);
    program.run.await_message("trying to resume it for 300s");
    let _relay =
        Running::start(&mut evenbeat(&["relay", "--listen", &address, "--to", &server.address]));
    program.run.await_message("has resumed after");
    program.finish();
}

#[test]
fn one_link_of_a_programs_own_session_resumes_while_its_other_goes_on() {
    let first = Server::start(&["--arena", "16MiB"]);
    let second = first.sibling(&["--arena", "16MiB"]);
    let network = Network::to(&second.address);
    let key = SecretKey::load(&first.folder.path().join("client")).unwrap();
    let servers = [(&first.address, &first), (&network.address, &second)]
        .map(|(address, server)| (address.as_str(), server.public.parse().unwrap()));
    let connect = |seconds| {
        let options = Options::default().schedule(light_schedule()).unwrap();
        Session::connect_all(&servers, &key, options.grace(Duration::from_secs(seconds)))
    };
    assert_eq!(connect(601).err().unwrap().kind(), ErrorKind::Invalid);
    let session = connect(60).unwrap();
    let streams = session.streams().unwrap();
    let values = (0..100_000_u32).collect::<Vec<_>>();
    let here = streams[0].upload(&values).unwrap();
    let there = streams[1].zeros(values.len()).unwrap();
    streams.wait().unwrap();
    streams[1].copy(&here, &there).unwrap();
    network.suffer(Weather::Lossy, ms(200));
    network.cut();
    assert!(streams[1].download(&there).unwrap() == values);
    session.close().unwrap();
}

#[test]
fn the_handshake_that_resumes_is_the_same_for_an_idle_program_and_a_busy_one() {
    let server = Server::start(&[]);
    let handshakes = |rounds| {
        let network = Network::to(&server.address);
        let mut program = Steady::start(&server, &network.address, &[]);
        (0..rounds).for_each(|_| program.await_round());
        network.cut();
        program.run.await_message("has resumed after");
        program.finish();
        network.handshakes()
    };
    let idle = handshakes(0);
    let busy = handshakes(12);
    assert!(idle.len() == 4 && idle.iter().all(|flow| flow.len() > 2), "{idle:?}");
    assert_eq!(idle, busy);
}

#[test]
fn a_link_that_stays_cut_is_named_and_the_gpu_is_held_no_longer() {
    let mut server = Server::start(&[]);
    let network = Network::to(&server.address);
    let mut program = Steady::start(&server, &network.address, &["--grace", "8s"]);
    network.set(Weather::Down);
    network.cut();
    server.process.await_message("the link is cut");
    outcome(&mut server.run(&server.address, &["--", "true"]))
        .expect(125, "for a link that was cut");
    assert!(
        program.fails_with("link lost: a connection closed").contains("did not resume within 8s")
    );
    server.process.await_message("did not resume within 8s");
    outcome(&mut server.run(&server.address, &["--", "true"])).expect(0, "");

    let network = Network::to(&server.address);
    let mut program = Steady::start(&server, &network.address, &["--grace", "0s"]);
    network.cut();
    assert_eq!(
        program.fails_with("link lost: a connection closed"),
        "before the session's last packet"
    );
}

#[test]
fn a_client_that_missed_the_end_of_its_session_is_told_how_it_ended() {
    let mut server = Server::start(&[]);
    let network = Network::to(&server.address);
    let schedule = light_schedule();
    let mut run = server.run(&network.address, &["--duration", "3s", "--schedule"]);
    let mut run = Running::start(run.arg(schedule.path()).args(["--", "true"]));
    run.await_message("padding goes on");
    network.set(Weather::Down);
    network.cut();
    assert_eq!(server.process.await_message("GPU 0: the session"), "has ended");
    network.set(Weather::Fair);
    assert!(run.child.wait().unwrap().success());
}

#[test]
fn a_slow_link_slows_the_program_and_is_named() {
    let server = Server::start(&[]);
    let network = Network::to(&server.address);
    let mut program = Steady::start(&server, &network.address, &["--grace", "0s"]);
    network.set(Weather::Narrow(1_000_000));
    program.run.await_message("the link carries only");
    program.await_round();
    program.finish();
}
