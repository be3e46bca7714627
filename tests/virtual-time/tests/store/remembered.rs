//! A store and preloading together: what earlier runs have used loads in the opening phase.

use evenbeat_core::device::GpuId;
use evenbeat_core::rate::Loads;
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::sim::{SimSession, ms};
use evenbeat_sim_session::store::SimStores;

use crate::{code, encrypted, sent};

/// Runs a program whose own file has no code, and which asks for some once the GPU has begun its work.
fn run(stores: &mut SimStores, name: &[u8], images: &[&'static [u8]]) -> SimSession {
    stores.run(encrypted(), |sim| {
        sim.client.begin_opening(name);
        sim.client.preload(None, GpuId(0), &[]);
        sim.run_to(ms(60));
        images.iter().for_each(|image| _ = sim.load(image));
        sim.finish();
    })
}

fn loads(sim: &SimSession) -> usize {
    sim.nodes[0].bus.calls.iter().filter(|(_, call)| matches!(call, Call::Load(_))).count()
}

#[test]
fn which_remembered_code_a_run_uses_shows_on_neither_the_wire_nor_the_bus_nor_the_disk() {
    let mut stores = SimStores::new(None);
    let first = run(&mut stores, b"program", &[code(1), code(2)]);
    assert_eq!(first.client.loads().late.count, 2);
    let traces = |images: &[_]| {
        let mut stores = stores.clone();
        stores.take_trace();
        let sim = run(&mut stores, b"program", images);
        let Loads { late, remembered, .. } = sim.client.loads();
        assert_eq!((late.count, remembered.count, loads(&sim), sent(&sim).0), (0, 2, 2, 0));
        (sim.wire_trace(), sim.nodes[0].bus.calls.clone(), stores.take_trace())
    };
    let idle = traces(&[]);
    assert!(idle == traces(&[code(1)]) && idle == traces(&[code(2), code(1)]));
}

#[test]
fn only_the_programs_own_code_is_remembered_and_only_if_it_loaded() {
    let mut stores = SimStores::new(None);
    run(&mut stores, b"program", &[code(1), b"this is no code object"]);
    assert_eq!(loads(&run(&mut stores, b"another", &[])), 0);
    assert_eq!(loads(&run(&mut stores, b"program", &[])), 1);
}

#[test]
fn a_use_does_not_decide_which_program_is_forgotten() {
    let preloaded = |first_uses_it_again: bool| {
        let mut stores = SimStores::new(None);
        (0..5).for_each(|name| _ = run(&mut stores, &[name], &[code(1)]));
        run(&mut stores, &[0], &[code(1)][..first_uses_it_again.into()]);
        run(&mut stores, &[5], &[code(1)]);
        [0, 1].map(|name| loads(&run(&mut stores, &[name], &[])))
    };
    assert_eq!([preloaded(false), preloaded(true)], [[0, 1]; 2]);
}

#[test]
fn the_opening_phase_does_not_show_how_many_slots_are_full() {
    let bus = |count| {
        let mut stores = SimStores::new(None);
        run(&mut stores, b"another", &Vec::from_iter((0..count).map(code)));
        let mut params = encrypted();
        params.schedule.opening = ms(1);
        params.schedule.commands.record = 1 << 10;
        let sim = stores.run(params, |sim| {
            sim.client.begin_opening(b"program");
            sim.client.preload(None, GpuId(0), &[]);
            sim.finish();
        });
        sim.nodes[0].bus.calls.clone()
    };
    assert!(bus(1) == bus(3));
}
