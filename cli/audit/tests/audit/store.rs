//! Trials accumulate, and nothing that is done to a file loses those in it.

use std::fs;
use std::path::Path;

use evenbeat_audit::store::{Setup, Store, StoreError};
use evenbeat_audit::trace::Batch;
use evenbeat_core::params::Mode;

use crate::synthetic::{Habits, WINDOW, batch, setup};

fn sample(seed: u64) -> Batch {
    let mut sample = batch(Mode::Encrypted, seed, Habits::default());
    sample.rounds.truncate(1);
    sample
}

fn add(path: &Path, setup: &Setup, batch: Batch) -> Result<(), StoreError> {
    let mut store = Store::open(path, true)?;
    store.admit(setup).and_then(|()| store.add(batch))
}

fn read(path: &Path) -> Result<Vec<Batch>, StoreError> {
    Store::open(path, false).map(|store| store.batches().to_vec())
}

#[test]
fn trials_accumulate_only_for_one_setup_and_one_audit_at_a_time() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path();
    (0..2).for_each(|seed| add(path, &setup(), sample(seed)).unwrap());
    let others = [
        (Setup { inputs: vec!["b".into(), "a".into()], ..setup() }, r#"the inputs ["a", "b"]"#),
        (Setup { files: 8, ..setup() }, "other contents"),
        (Setup { window: WINDOW * 2, ..setup() }, "a window of 12ms"),
    ];
    for (other, words) in others {
        let refusal = add(path, &other, sample(2)).unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
    let held = Store::open(path, true).unwrap();
    assert!(matches!(add(path, &setup(), sample(2)), Err(StoreError::Busy)));
    drop(held);
    assert_eq!(read(path).unwrap(), [sample(0), sample(1)]);
}

#[test]
fn a_write_that_was_cut_short_costs_only_itself_and_damage_is_left_as_found() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path();
    add(path, &setup(), sample(0)).unwrap();
    let first = fs::read(path).unwrap().len();
    add(path, &setup(), sample(1)).unwrap();
    let whole = fs::read(path).unwrap();
    for len in (first..whole.len()).step_by(9) {
        fs::write(path, &whole[..len]).unwrap();
        add(path, &setup(), sample(2)).unwrap();
        assert_eq!(read(path).unwrap(), [sample(0), sample(2)], "cut at {len}");
    }
    for place in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[place] ^= 0x40;
        fs::write(path, &damaged).unwrap();
        match (place, add(path, &setup(), sample(2)).unwrap_err()) {
            (..16, StoreError::Foreign) | (16..18, StoreError::Version) => {}
            (18.., StoreError::Damaged(_)) => {}
            other => panic!("{other:?}"),
        }
        assert!(fs::read(path).unwrap() == damaged);
    }
}

#[test]
fn trials_that_do_not_fit_their_setup_are_damage() {
    let mut ragged = sample(0);
    let mut late = sample(0);
    ragged.rounds[0].pop();
    late.rounds[0][0].observations[0].time = WINDOW.as_nanos() as u64;
    for batch in [ragged, late] {
        let file = tempfile::NamedTempFile::new().unwrap();
        add(file.path(), &setup(), batch).unwrap();
        assert!(matches!(read(file.path()), Err(StoreError::Damaged(_))));
    }
}

#[test]
fn version_1_still_reads() {
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/trials-1");
    let store = Store::open(fixture.as_ref(), false).unwrap();
    let setup = store.setup().unwrap();
    let batch = &store.batches()[0];
    assert_eq!(
        (&*setup.program, batch.mode, batch.trials().count()),
        ("classifier", Mode::Encrypted, 2)
    );
    assert!(batch.trials().all(|trial| trial.observations.len() > 100));
}
