//! A store that is damaged, rolled back, full or another's costs time, and never gives a wrong result.

use evenbeat_core::device::Key;
use evenbeat_core::store::{MANIFEST, SaveError, State};
use evenbeat_sim_session::store::SimStores;

use crate::{MIB, TENSOR, all, encrypted, model, place, sent};

const CODE: &str = "code";
const KEPT: &str = "keep-models@0";

fn with_models(seeds: &[u64]) -> SimStores {
    let mut stores = SimStores::new(Some("models"));
    seeds.iter().for_each(|&seed| _ = stores.run(encrypted(), |sim| model(sim, seed)));
    stores
}

/// Runs a model, and gives the states of its stores and what was sent.
fn outcome(stores: &mut SimStores, seed: u64) -> (Vec<State>, (u64, u64)) {
    let (mut sim, opened) = stores.open(encrypted());
    let states = opened.summaries.iter().map(|summary| summary.state).collect();
    model(&mut sim, seed);
    assert!(stores.save(&mut sim, opened).is_empty());
    (states, sent(&sim))
}

#[test]
fn any_damage_makes_the_whole_store_a_miss_and_it_then_recovers() {
    let first = with_models(&[1]);
    let mut whole = first.clone();
    whole.run(encrypted(), |sim| model(sim, 2));
    // Only the second model's pack or the manifest is harmed, and the first model runs.
    type Harm = fn(&mut Vec<u8>, &[u8]);
    let harms: [(bool, Harm); 12] = [
        (false, |file, _| file[0] ^= 1),
        (false, |file, _| file[1 << 19] ^= 1),
        (false, |file, _| *file.last_mut().unwrap() ^= 1),
        (false, |file, _| _ = file.pop()),
        (false, |file, _| file.push(0)),
        (false, |file, other| *file = other.into()),
        (false, |file, _| file.clear()),
        (true, |file, _| file[14] ^= 2),
        (true, |file, _| file[20] ^= 1),
        (true, |file, _| file[48] = 1),
        (true, |file, _| file[52..108].rotate_left(28)),
        (true, |file, _| file[8000] ^= 1),
    ];
    for (index, (is_manifest, harm)) in harms.into_iter().enumerate() {
        let mut stores = whole.clone();
        for (name, disk) in &stores.disks {
            let old = first.disks[name].files.borrow();
            let mut files = disk.files.borrow_mut();
            let is_it = |name: &String| {
                if is_manifest { name == MANIFEST } else { !old.contains_key(name) }
            };
            let (_, file) = files.iter_mut().find(|(name, _)| is_it(name)).unwrap();
            harm(file, old.values().last().unwrap());
            files.retain(|_, file| !file.is_empty());
        }
        assert_eq!(outcome(&mut stores, 1), (vec![State::Damaged; 2], all()), "harm {index}");
        assert_eq!(outcome(&mut stores, 1), (vec![State::Whole; 2], (0, 0)), "harm {index}");
        assert!(stores.disks.values().all(|disk| disk.files.borrow().len() == 2), "harm {index}");
    }
}

#[test]
fn a_store_opens_only_for_its_own_client_server_and_name() {
    let changes: [fn(&mut SimStores); 3] = [
        |stores| stores.client = Key([9; 32]),
        |stores| stores.server = [9; 32],
        |stores| {
            let [code, kept] = [CODE, KEPT].map(|name| stores.disks[name].clone());
            stores.disks.extend([(CODE.into(), kept), (KEPT.into(), code)]);
        },
    ];
    for change in changes {
        let mut stores = with_models(&[1]);
        change(&mut stores);
        assert_eq!(outcome(&mut stores, 1), (vec![State::Damaged; 2], all()));
    }
}

#[test]
fn a_store_that_is_rolled_back_has_what_it_had_then() {
    let old = with_models(&[1]);
    let mut stores = old.clone();
    stores.run(encrypted(), |sim| model(sim, 2));
    for (name, disk) in &stores.disks {
        let manifest = old.disks[name].files.borrow()[MANIFEST].clone();
        disk.files.borrow_mut().insert(MANIFEST.into(), manifest);
    }
    // The third model takes the slots and the places that the second had.
    for (seed, expected) in [(3, all()), (2, all()), (1, (0, 0)), (3, (0, 0))] {
        assert_eq!(outcome(&mut stores, seed), (vec![State::Whole; 2], expected), "{seed}");
    }
}

#[test]
fn a_full_store_drops_its_oldest_pack_and_keeps_the_front_of_what_is_too_large() {
    let mut stores = SimStores { limit: 2 * MIB + MIB / 8, ..SimStores::new(Some("models")) };
    for (seed, expected) in [(1, all()), (2, all()), (3, all()), (2, (0, 0)), (1, all())] {
        assert_eq!(outcome(&mut stores, seed).1, expected, "{seed}");
        assert!(stores.disks.values().all(|disk| disk.bytes() as u64 <= stores.limit));
    }
    stores.run(encrypted(), |sim| place(sim, 4, 2 * MIB + TENSOR));
    assert_eq!(sent(&stores.run(encrypted(), |sim| place(sim, 4, 2 * MIB))).1, 0);
    stores.limit = 1000;
    assert_eq!([(); 2].map(|()| outcome(&mut stores, 5).1), [all(); 2]);
}

#[test]
fn a_full_disk_or_a_server_that_is_killed_loses_only_the_newest_version() {
    for (room, dies) in
        [0, 1 << 20, (1 << 20) + 20].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let mut stores = with_models(&[1]);
        let (mut sim, opened) = stores.open(encrypted());
        model(&mut sim, 2);
        for disk in stores.disks.values_mut() {
            disk.room.set(Some(room));
            disk.dies_when_full = dies;
        }
        assert!(matches!(stores.save(&mut sim, opened)[..], [SaveError::Io(_), SaveError::Io(_)]));
        for disk in stores.disks.values() {
            assert_eq!(disk.files.borrow().len(), 2 + usize::from(dies));
            disk.room.set(None);
        }
        assert_eq!(outcome(&mut stores, 1), (vec![State::Whole; 2], (0, 0)));
        assert_eq!(outcome(&mut stores, 2), (vec![State::Whole; 2], all()));
        assert!(stores.disks.values().all(|disk| disk.files.borrow().len() == 3));
    }
}

#[test]
fn a_store_that_cannot_be_written_is_still_used() {
    let mut stores = with_models(&[1]);
    stores.disks.values_mut().for_each(|disk| disk.is_read_only = true);
    for (seed, expected) in [(1, (0, 0)), (2, all()), (2, all())] {
        assert_eq!(outcome(&mut stores, seed), (vec![State::ReadOnly; 2], expected));
    }
}

#[test]
fn of_two_sessions_at_once_the_later_writer_gives_way_unless_the_other_added_nothing() {
    for other in [1, 3] {
        let mut stores = with_models(&[1]);
        let (mut sim, opened) = stores.open(encrypted());
        model(&mut sim, 2);
        outcome(&mut stores, other);
        let errors = stores.save(&mut sim, opened);
        assert!(errors.iter().all(|error| matches!(error, SaveError::Overtaken)));
        let (lost, second) = if other == 1 { (0, (0, 0)) } else { (2, all()) };
        assert_eq!(errors.len(), lost);
        for (seed, expected) in [(1, (0, 0)), (other, (0, 0)), (2, second)] {
            assert_eq!(outcome(&mut stores, seed), (vec![State::Whole; 2], expected));
        }
    }
}
