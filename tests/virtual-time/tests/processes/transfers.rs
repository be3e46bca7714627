//! What the client counts for the user: transfers, late loads and restarts.

use std::time::Duration;

use bytes::Bytes;
use evenbeat_core::client::{Diagnostic, Tally, WaitReason};
use evenbeat_core::device::GpuId;
use evenbeat_core::length::Length;
use evenbeat_core::params::Mode;
use evenbeat_core::program::{Op, Question, Request};
use evenbeat_core::rate::{Rate, Rates};
use evenbeat_sim_session::process::{NOWHERE, PROBE, noise};
use evenbeat_sim_session::sim::{MODES, RECORD, SimSession, ms, params};

use crate::{diagnostics, work};

fn finished(done: u64, count: u64) -> Tally {
    Tally { done, left: 0, count, is_awaited: false }
}

#[test]
fn every_byte_is_counted_once_and_an_upload_only_when_the_worker_has_it() {
    const BYTES: u64 = 40 * RECORD + 3;
    for mode in MODES {
        let mut sim = SimSession::new(params(mode, 1, Length::Ladder));
        sim.load_probe();
        assert_eq!(sim.client.transfers().code, finished(PROBE.len() as u64, 1));
        let stream = sim.stream();
        let region = sim.allocate(BYTES);
        sim.upload(stream, region, &noise(0, BYTES));
        sim.launch(stream, "probe_count", 64, &[]);
        sim.download(stream, region);
        sim.run_until(|sim| sim.client.usage()[0].up_bytes > 0);
        assert_eq!(sim.client.transfers().up.done, 0, "the record has only been sent");
        sim.run_until(|sim| {
            let all = sim.client.transfers();
            assert_eq!([all.up, all.down].map(|it| it.done + it.left), [BYTES; 2]);
            !all.up.is_awaited && !all.down.is_awaited
        });
        let all = sim.client.transfers();
        assert_eq!((all.up, all.down, all.kernels), (finished(BYTES, 1), finished(BYTES, 1), 1));
    }
}

#[test]
fn nothing_stays_left_of_a_process_that_was_killed_or_of_a_worker_that_faulted() {
    for faults in [false, true] {
        let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Ladder));
        sim.load_probe();
        let stream = sim.stream();
        let region = sim.allocate(100 * RECORD);
        if faults {
            sim.launch(stream, "probe_places", 1, &[0, NOWHERE.0, 0, 0]);
        }
        // The first two are sent, and the host function holds the others back.
        sim.process.slow_calls.insert(stream);
        for _ in 0..2 {
            sim.upload(stream, region, &noise(0, 100 * RECORD));
            sim.download(stream, region);
            sim.enqueue(stream, Op::Call);
        }
        assert_eq!(sim.client.transfers().down.left, 200 * RECORD);
        assert!(sim.run_until(|sim| !faults || sim.process.failure.is_some()));
        sim.kill_process();
        sim.next_process();
        sim.run_to(sim.now + ms(500));
        work(&mut sim);
        let all = sim.client.transfers();
        assert_eq!(
            [all.up, all.down, all.code].map(|it| (it.left, it.is_awaited)),
            [(0, false); 3]
        );
        assert_eq!(sim.client.restarts(), u64::from(faults));
    }
}

#[test]
fn only_loads_in_the_opening_phase_come_between_moments() {
    let mut params = params(Mode::Encrypted, 1, Length::Ladder);
    params.schedule.opening = ms(200);
    let mut sim = SimSession::new(params);
    sim.load_probe();
    sim.run_to(ms(300));
    sim.load_probe();
    sim.load_probe();
    let loads = sim.client.loads();
    assert_eq!((loads.late.count, loads.between_moments), (3, 1));
}

#[test]
fn code_that_keeps_moving_is_not_said_to_be_waiting() {
    let mut params = params(Mode::Encrypted, 1, Length::Ladder);
    params.schedule.commands.interval = ms(10);
    params.rates = Some(Rates::both(Rate(800_000)));
    let mut sim = SimSession::new(params);
    sim.request(Request::Code(GpuId(0), Bytes::from(vec![0; 1200 << 10])));
    sim.request(Request::Load(Question(0), GpuId(0)));
    sim.run_to(Duration::from_secs(11));
    let code = sim.client.transfers().code;
    assert!(code.done > 0 && code.left > 0 && code.done + code.left == 1200 << 10, "{code:?}");
    assert_eq!(diagnostics(&mut sim), []);

    // Time passes for the client alone.
    (12..24).for_each(|seconds| sim.client.poll(Duration::from_secs(seconds)));
    assert_eq!(diagnostics(&mut sim), [Diagnostic::Waiting(WaitReason::Code)]);
}
