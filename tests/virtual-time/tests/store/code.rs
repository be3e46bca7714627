//! Code crosses the wire once.

use evenbeat_core::device::GpuId;
use evenbeat_core::length::Length;
use evenbeat_core::limits::PACKS;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::program::{Question, Request};
use evenbeat_sim_session::process::PROBE;
use evenbeat_sim_session::sim::{SimSession, ms, params};
use evenbeat_sim_session::store::SimStores;

use crate::{MIB, code, encrypted, sent};

/// Loads the probe on every GPU, and runs it on the last.
fn count(sim: &mut SimSession) {
    sim.load_probe();
    let stream = sim.stream_on(GpuId(sim.nodes.len() as u8 - 1));
    let end = sim.launch(stream, "probe_count", 1, &[]);
    sim.settle(end);
}

#[test]
fn not_once_for_each_gpu_process_restart_or_session() {
    for mode in Mode::ALL {
        let params = SessionParams { gpus: 2, ..params(mode, 1, Length::Fixed(ms(300))) };
        let mut stores = SimStores::new(None);
        let first = stores.run(params.clone(), |sim| {
            count(sim);
            sim.next_process();
            count(sim);
            sim.nodes[1].worker = None;
            sim.run_to(sim.now + ms(20));
            sim.next_process();
            count(sim);
            assert_eq!(sim.client.restarts(), 1, "{mode}");
        });
        assert_eq!(sent(&first).0, PROBE.len() as u64, "{mode}");
        let growth = first.client.store_growth();
        assert_eq!((growth.bytes, growth.bits, growth.was_cold), (MIB, 1.0, true), "{mode}");
        let second = stores.run(params, count);
        assert_eq!((sent(&second).0, second.client.store_growth().bytes), (0, 0), "{mode}");
    }
}

#[test]
fn a_worker_may_die_at_any_moment_of_the_listing_or_the_sending() {
    let mut warm = SimStores::new(None);
    warm.run(encrypted(), |sim| _ = sim.load(code(1)).unwrap());
    for moment in 0..10 {
        let mut stores = warm.clone();
        stores.run(encrypted(), |sim| {
            sim.request(Request::Code(GpuId(0), code(2).into()));
            sim.request(Request::Load(Question(0), GpuId(0)));
            sim.run_to(ms(moment));
            sim.nodes[0].worker = None;
            sim.run_until(|sim| sim.process.answer.is_some());
            sim.next_process();
            sim.load(code(1)).unwrap();
        });
        let next = stores.run(encrypted(), |sim| {
            [1, 2].into_iter().for_each(|it| _ = sim.load(code(it)).unwrap())
        });
        assert_eq!(sent(&next).0, 0, "{moment}");
    }
}

#[test]
fn code_that_was_cut_off_is_not_stored_and_what_came_before_is() {
    let large: &[u8] = [PROBE, &[7; 1 << 20]].concat().leak();
    let mut stores = SimStores::new(None);
    stores.run(encrypted(), |sim| {
        sim.load(code(1)).unwrap();
        large.chunks(1 << 18).for_each(|part| sim.request(Request::Code(GpuId(0), part.into())));
        sim.request(Request::Load(Question(0), GpuId(0)));
    });
    let params = SessionParams { length: Length::Fixed(ms(800)), ..encrypted() };
    let next = stores
        .run(params, |sim| [code(1), large].into_iter().for_each(|it| _ = sim.load(it).unwrap()));
    assert_eq!(sent(&next).0, large.len() as u64);
}

#[test]
fn many_small_additions_do_not_push_out_a_large_one() {
    let large: &[u8] = [PROBE, &[7; 3 << 20]].concat().leak();
    let mut params = params(Mode::Baseline, 1, Length::Ladder);
    params.schedule.commands.record = 16 << 10;
    let mut stores = SimStores::new(None);
    stores.run(params.clone(), |sim| _ = sim.load(large).unwrap());
    let last = PACKS as u64 + 1;
    for seed in 1..=last {
        stores.run(params.clone(), |sim| _ = sim.load(code(seed)).unwrap());
    }
    assert_eq!(stores.disks["code"].files.borrow().len(), PACKS + 1);
    let next = stores.run(params.clone(), |sim| {
        [large, code(last), code(1)].into_iter().for_each(|it| _ = sim.load(it).unwrap())
    });
    assert_eq!(sent(&next).0, code(1).len() as u64);
}
