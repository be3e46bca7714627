//! Sessions of several GPUs and several servers, and sets of streams.

use evenbeat::{Buffer, ErrorKind, Grid, Placed};

use crate::harness::{Running, Server, built, gpus, light_schedule, outcome, probe, run_locally};

fn searches_match(stdout: &str) {
    assert_eq!(stdout.matches("matches the CPU").count(), 3, "{stdout}");
}

#[test]
fn searches_across_two_and_four_gpus_match_the_cpu() {
    let schedule = light_schedule();
    for count in [2, 4] {
        let mut run = run_locally(&["--schedule"]);
        run.arg(schedule.path())
            .args(gpus(count))
            .arg("--")
            .arg(built("examples/graph"))
            .args(["--grid", "1100"]);
        searches_match(&outcome(&mut run).expect(0, "").stdout);
    }
}

#[test]
fn searches_across_two_servers_match_the_cpu_and_a_lost_one_is_named() {
    let first = Server::start(&["--arena", "1GiB"]);
    let mut second = first.sibling(&["--arena", "1GiB"]);
    let schedule = light_schedule();
    let run = |second: &Server, args: &[&str]| {
        let mut run = first
            .run(&first.address, &["--server", &second.address, "--server-key", &second.public]);
        run.arg("--schedule").arg(schedule.path()).args(args);
        run
    };
    searches_match(
        &outcome(run(&second, &["--"]).arg(built("examples/graph")).args(["--grid", "1100"]))
            .expect(0, "")
            .stdout,
    );
    outcome(&mut run(&second, &["--gpus", "2", "--", "true"]))
        .expect(125, "the session needs 2 GPUs");

    let mut running = Running::start(&mut run(
        &second,
        &["--duration", "1h", "--", "sh", "-c", "echo begun >&2; sleep 2"],
    ));
    running.await_message("begun");
    second.process.child.kill().unwrap();
    assert!(running.await_message("link lost: ").starts_with(&second.address));
    // The other link ends too, long before its hour is up.
    assert_eq!(running.child.wait().unwrap().code(), Some(125));
}

#[test]
fn sets_split_scatter_gather_and_broadcast() {
    for count in [1, 3] {
        let (_server, session) = Server::with_session(count);
        let all = session.streams().unwrap();
        let sizes = [(0, 8), (8, 8), (9, 8), (1000, 8), (2, 0)]
            .map(|(items, least)| all.active(items, least).len());
        assert_eq!(sizes, [1, 1, 2, 3, 2].map(|size| size.min(count.into())));
        let shares = if count == 1 { vec![0..8; 1] } else { vec![0..3, 3..6, 6..8] };
        assert_eq!(all.split(8), shares);

        // Past one record of the lane between GPUs, and with a share that is empty.
        for len in [20_000, 2] {
            let values: Vec<u32> = (0..len).collect();
            let whole = all[0].upload(&values).unwrap();
            let back = all[0].zeros(values.len()).unwrap();
            let parts = all.scatter(&whole).unwrap();
            all.gather(&parts, &back).unwrap();
            assert_eq!(all[0].download(&back).unwrap(), values);
            let last = all.len() - 1;
            assert_eq!(
                all[last].download(parts.on(last)).unwrap(),
                values[all.split(values.len())[last].clone()]
            );
        }
        let word = all[0].upload(&[7_u64]).unwrap();
        let copies = all.broadcast(&word).unwrap();
        assert!(
            all.iter()
                .enumerate()
                .all(|(gpu, stream)| stream.download(copies.on(gpu)).unwrap() == [7])
        );
        let too_long = all[0].zeros(2).unwrap();
        assert_eq!(
            all.gather(&Placed::Shared(word), &too_long).unwrap_err().kind(),
            ErrorKind::Invalid
        );
        all.wait().unwrap();
    }
}

#[test]
fn barriers_and_pools_order_streams_across_gpus() {
    let (_server, session) = Server::with_session(2);
    let all = session.streams().unwrap();
    let opener = session.gpu().stream().unwrap();
    let wait = probe(session.gpu()).kernel("probe_wait").unwrap();
    let words: Vec<Buffer<u64>> = (0..4).map(|at| all[at % 2].zeros(1).unwrap()).collect();
    let gate = all[0].zeros::<u64>(1).unwrap();
    let seed = all[0].zeros(1).unwrap();
    let barrier = all.barrier().unwrap();
    let pool = all.pool(3).unwrap();
    // Nothing runs until all is enqueued, so a copy that was not held back would copy a stale word.
    for round in 1..3_u64 {
        all[0].write(&gate, &[0]).unwrap();
        all[0].write(&seed, &[round]).unwrap();
        all.wait().unwrap();
        all[0].launch(&wait, Grid::new(1, 1), &[&gate]).unwrap();
        all[0].copy(&seed, &words[0]).unwrap();
        barrier.fan_out().unwrap();
        all[1].copy(&words[0], &words[1]).unwrap();
        barrier.fan_in().unwrap();
        pool.fork(1..).unwrap();
        pool[2][1].copy(&words[1], &words[3]).unwrap();
        pool.join(..).unwrap();
        all[0].copy(&words[3], &words[2]).unwrap();
        assert_eq!(
            pool[0][0].download(&words[2]).unwrap(),
            [round - 1],
            "the first set was not forked"
        );
        opener.write(&gate, &[1]).unwrap();
        assert_eq!(all[0].download(&words[2]).unwrap(), [round]);
    }
    assert_eq!(pool.fork(..4).unwrap_err().kind(), ErrorKind::Invalid);
    let empty = all.pool(0).unwrap();
    empty.fork(..).and(empty.join(..)).unwrap();
    let elsewhere = all[0].launch(&wait, Grid::new(1, 1), &[&words[1]]).unwrap_err();
    assert_eq!(elsewhere.to_string(), "argument 1 is on another GPU than the kernel");
}
