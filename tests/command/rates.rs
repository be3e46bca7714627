//! `--rate` and `--leak-bits`, and what `run` says of them.

use std::io::Write;
use std::net::UdpSocket;
use std::process::{Command, Stdio};
use std::time::Duration;

use evenbeat_core::rate::Rate;
use evenbeat_core::wire::{DATAGRAM_BYTES, Transport};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use tempfile::{NamedTempFile, TempDir};

use crate::harness::{Running, Server, built, evenbeat, outcome, run_locally};
use crate::network::{Network, Weather};

/// A run whose program reads its input. The folder takes the files that a killed `run` leaves.
fn start(command: &mut Command) -> (Running, TempDir) {
    let files = TempDir::new().unwrap();
    command.stdin(Stdio::piped()).stdout(Stdio::null()).env("XDG_RUNTIME_DIR", files.path());
    (Running::start(command), files)
}

/// Carries one client's datagrams until it falls silent, and spoils every tenth that goes down.
fn damage_datagrams(socket: &UdpSocket, server: &str) -> std::io::Result<()> {
    let server = server.parse().unwrap();
    let mut client = None;
    let mut room = [0; DATAGRAM_BYTES];
    let mut down = 0;
    socket.set_read_timeout(Some(Duration::from_secs(30)))?;
    loop {
        let (len, from) = socket.recv_from(&mut room)?;
        let to = if from == server { client.unwrap() } else { server };
        if from != server {
            client = Some(from);
        } else if len == DATAGRAM_BYTES {
            down += 1;
            room[len / 2] ^= u8::from(down % 10 == 0);
        }
        socket.send_to(&room[..len], to)?;
    }
}

#[test]
fn damaged_datagrams_are_counted_and_the_result_is_right() {
    let server = Server::start(&[]);
    let with_port = |network: Network| Some((UdpSocket::bind(&network.address).ok()?, network));
    let (socket, network) =
        (0..100).find_map(|_| with_port(Network::to(&server.address))).expect("no port is free");
    let address = server.address.clone();
    std::thread::spawn(move || damage_datagrams(&socket, &address));
    let mut run = server.run(&network.address, &["--rate", "4M"]);
    outcome(run.arg(built("examples/behave")).arg("once"))
        .expect(0, "over UDP")
        .expect(0, "datagrams failed to verify, and were taken as lost");
}

#[test]
fn with_no_flags_it_says_one_line_and_then_only_what_it_pads_and_spends() {
    let server = Server::start(&[]);
    let run = outcome(server.run(&server.address, &[]).arg(built("examples/behave")).arg("once"))
        .expect(0, "padding goes on");
    let mut lines = run.stderr.lines().filter(|line| !line.contains("warning: the clock"));
    let first = "evenbeat: this session protects against the network, not the host: the server is \
                 not attested; it sends 100 Mb/s up and 100 Mb/s down over UDP, 90.0 GB an hour";
    assert_eq!(lines.next(), Some(first), "{run:#?}");
    let others =
        ["padding goes on", "the wire leaked", "bus also saw", "store was cold", "carries"];
    assert!(lines.all(|line| others.iter().any(|words| line.contains(words))), "{run:#?}");
    assert!(!run.stderr.contains("at most 0.0 bits") || run.stderr.contains("bus"), "{run:#?}");
}

#[test]
fn a_run_that_outlasts_the_first_step_ends_with_what_its_length_leaked() {
    let server = Server::start(&[]);
    let run = outcome(&mut server.run(&server.address, &["--rate", "1M", "sleep", "1.1"]))
        .expect(0, "the wire leaked at most");
    assert!(run.stderr.trim_end().ends_with("by the length"), "{run:#?}");
}

#[test]
fn each_direction_keeps_under_its_own_rate_and_the_log_has_both() {
    let server = Server::start(&[]);
    let trace = NamedTempFile::new().unwrap();
    let (_relay, address) = server.relay(&["--trace", trace.path().to_str().unwrap()]);
    let mut run = server.run(&address, &["--rate", "4 Mb/s/64k", "--duration", "3s", "true"]);
    outcome(run.env("EVENBEAT_LOG", "debug"))
        .expect(0, "sends 4 Mb/s up and 64 kb/s down over UDP, 1.8 GB an hour")
        .expect(0, " b/s up and 64000 b/s down")
        .expect(0, "the length was fixed");
    let trace = std::fs::read_to_string(trace).unwrap();
    let sent = |way| {
        let count = trace.matches(&format!(",{way},{DATAGRAM_BYTES}\n")).count() as u64;
        count * Transport::Datagrams.on_wire(DATAGRAM_BYTES)
    };
    let [up, down] = ["up", "down"].map(sent);
    // The handshake's trains take less than another two seconds' worth.
    let most = |rate: Rate| rate.bytes_in(Duration::from_secs(5));
    assert!(0 < down && down <= most(Rate::LEAST), "{down}");
    assert!(down < up && up <= most(Rate::megabits(4)), "{up}");
}

#[test]
fn the_rate_is_for_all_servers_and_gpus_together() {
    let first = Server::start(&["--gpus", "2", "--devices", "0,0", "--arena", "1GiB"]);
    let second = first.sibling(&["--gpus", "2", "--devices", "0,0", "--arena", "1GiB"]);
    let mut run = first.run(&first.address, &["--server", &second.address]);
    run.args(["--server-key", &second.public, "--gpus", "2", "--rate", "128k", "true"]);
    outcome(run.env("EVENBEAT_LOG", "debug"))
        .expect(0, "sends 128 kb/s up and 128 kb/s down")
        .expect(0, "link 1 runs at 64000 b/s up and 64000 b/s down");
}

#[test]
fn a_link_without_udp_is_named_and_so_are_its_fall_and_its_recovery() {
    let server = Server::start(&[]);
    let network = Network::to(&server.address);
    let (mut run, _files) = start(&mut server.run(&network.address, &["--rate", "2M", "cat"]));
    assert_eq!(run.await_message("2 Mb/s down over"), "TCP, 1.8 GB an hour");
    let port = network.address.rsplit_once(':').unwrap().1;
    assert!(run.await_message("UDP does not reach").contains(&format!("open UDP port {port}")));
    network.set(Weather::Narrow(100_000));
    run.await_message("of 2 Mb/s; the job goes on at that");
    network.set(Weather::Fair);
    run.await_message("the link has recovered, and carries 2 Mb/s up and 2 Mb/s down");
}

#[test]
fn leak_bits_lower_the_rate_for_an_idle_program_and_raise_it_for_a_busy_one() {
    // Ten bits allow one change, and this length has a moment for it in every second.
    let mut command = run_locally(&["--rate", "20M", "--leak-bits", "10", "--duration", "60s"]);
    command.args(["sh", "-c", "read go; exec $0 flood"]).arg(built("examples/behave"));
    let (mut run, _files) = start(&mut command);
    run.await_message("--leak-bits lowers the rate to");
    run.child.stdin.as_ref().unwrap().write_all(b"go\n").unwrap();
    run.await_message("--leak-bits raises the rate to");
    assert_eq!(run.await_message("no bits left,"), "so the rate stays full to the end");
}

#[test]
fn the_ledger_counts_the_moments_that_have_passed() {
    // There are moments at 1 s, 2 s and 3 s, and so four ways to make at most one change.
    outcome(&mut run_locally(&[
        "--leak-bits",
        "10",
        "--duration",
        "3500ms",
        "--rate",
        "5M",
        "true",
    ]))
    .expect(0, "at most 2.0 bits: the length was fixed, 2.0 by the rate (0 of 1 changes made)");
}

#[test]
fn a_machine_that_cannot_keep_a_rate_starts_lower() {
    let mut one = CpuSet::new();
    one.set(sched_getcpu());
    let on_one_cpu = |mut command: Command| {
        let run = move || sched_setaffinity(None, &one).map(|()| outcome(&mut command));
        std::thread::spawn(run).join().unwrap().unwrap()
    };
    let words = "up of 40 Gb/s, so the session starts lower";
    let run = run_locally(&["--rate", "40G/1M", "--duration", "100ms", "true"]);
    assert!(!on_one_cpu(run).expect(0, words).stderr.contains("sends 40 Gb/s"));
    let report = on_one_cpu(evenbeat(&["doctor", "--rate", "40G/1M"])).stdout;
    assert!(report.contains(words), "{report}");
}

#[test]
fn mistakes_are_told_their_fix() {
    let mistakes: [(&[_], _, _); 6] = [
        (&["--rate", "100"], 2, "write \"100M\""),
        (&["--rate", "10 MB/s"], 2, "write \"80 Mb/s\""),
        (&["--rate", "1k"], 2, "not from 64 kb/s to 400 Gb/s"),
        (&["--rate", "1G", "--schedule", "wan"], 2, "cannot be used with"),
        (&["--leak-bits", "65"], 2, "is not in 0..=64"),
        (&["--leak-bits", "1", "--mode", "batched"], 125, "`batched` mode has no padding"),
    ];
    for (flags, status, words) in mistakes {
        outcome(run_locally(flags).arg("true")).expect(status, words);
    }
}
