//! What the wire, the bus and the disk show of a store follows from its padded size.

use std::collections::BTreeSet;

use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::nonces;
use evenbeat_sim_session::process::noise;
use evenbeat_sim_session::sim::SimSession;
use evenbeat_sim_session::store::{Io, SimStores};

use crate::{TENSOR, code, encrypted, model, place, sent};

type Traces = (Vec<Vec<(std::time::Duration, usize)>>, Vec<Call>, Vec<Vec<Io>>);

/// The wire, all calls on the bus with the store's own, and the disks.
fn traces(stores: &SimStores, program: impl FnOnce(&mut SimSession)) -> (Traces, SimSession) {
    let mut stores = stores.clone();
    stores.take_trace();
    let sim = stores.run(encrypted(), |sim| {
        program(sim);
        sim.finish();
    });
    // Which code is loaded is the business of the tests of loads.
    let calls = sim.nodes[0].bus.calls.iter().map(|&(_, call)| call);
    let calls = calls.filter(|call| !matches!(call, Call::Load(_))).collect();
    ((sim.wire_trace(), calls, stores.take_trace()), sim)
}

fn with_two_models() -> SimStores {
    let mut stores = SimStores::new(Some("models"));
    [1, 2].into_iter().for_each(|seed| _ = stores.run(encrypted(), |sim| model(sim, seed)));
    stores
}

#[test]
fn which_objects_a_run_uses_shows_nowhere() {
    let stores = with_two_models();
    let (idle, idle_sim) = traces(&stores, |_| {});
    assert!(idle.2.iter().all(|disk| disk.contains(&Io::Open((1 << 20) + 16))));
    for seeds in [&[1][..], &[2], &[2, 1, 1]] {
        let (busy, sim) = traces(&stores, |sim| {
            seeds.iter().for_each(|&seed| _ = sim.load(code(seed)).unwrap());
            seeds.iter().for_each(|&seed| place(sim, seed, TENSOR));
        });
        assert_eq!(sent(&sim), (0, 0));
        assert!(busy == idle && sim.bus_trace() == idle_sim.bus_trace(), "{seeds:?}");
    }
}

#[test]
fn what_a_run_adds_shows_only_by_its_padded_size_which_is_in_the_ledger() {
    let stores = with_two_models();
    let adding = |lens: &[u64]| {
        let (traces, sim) = traces(&stores, |sim| {
            lens.iter().zip(3..).for_each(|(&len, seed)| place(sim, seed, len));
        });
        let growth = sim.client.store_growth();
        assert!(!growth.was_cold);
        (traces, growth.bytes >> 20)
    };
    let [none, one, several, larger] =
        [&[][..], &[40_000], &[TENSOR, 70_001, 33_000], &[TENSOR, TENSOR]].map(adding);
    assert_eq!([none.1, one.1, several.1, larger.1], [0, 1, 1, 2]);
    assert!(one == several && one.0.2 != none.0.2 && one.0.2 != larger.0.2);
    assert!(one.0.0 == none.0.0 && one.0.0 == larger.0.0, "the wire shows growth");
}

#[test]
fn neither_the_disk_nor_the_bus_has_plaintext() {
    let mut stores = with_two_models();
    let sim = stores.run(encrypted(), |sim| model(sim, 1));
    let secrets = [noise(1, 16), code(1)[..16].to_vec(), vec![0; 16]];
    let has_secret =
        |bytes: &[u8]| bytes.windows(16).any(|it| secrets.iter().any(|secret| secret == it));
    assert!(
        stores.disks.values().all(|disk| !disk.files.borrow().values().any(|it| has_secret(it)))
    );
    let uploaded = &sim.nodes[0].bus.uploaded;
    assert!(uploaded.len() > 2 << 20 && !has_secret(&uploaded[..2 << 20]));
}

#[test]
fn no_nonce_repeats_across_sessions_or_rollbacks() {
    let start = with_two_models();
    let mut stores = start.clone();
    let mut all = BTreeSet::new();
    for (seed, rolls_back) in [(3, true), (3, true), (4, true), (5, false), (5, false)] {
        stores = if rolls_back { start.clone() } else { stores };
        let (mut sim, opened) = stores.open(encrypted());
        model(&mut sim, seed);
        let before = nonces::seals();
        assert!(stores.save(&mut sim, opened).is_empty());
        let seals = &nonces::seals() - &before;
        assert!(!seals.is_empty() && seals.into_iter().all(|seal| all.insert(seal)));
    }
    // Four sessions have each sealed two manifests, two blocks and 64 checks.
    assert_eq!(all.len(), 4 * 68 + 1);
}
