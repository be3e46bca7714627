//! A client that has the keys and a loaded module sends the worker whatever it likes.

use evenbeat_core::record::Header;

use crate::program::Pair;
use crate::script;
use crate::session::{self, RECORD};

/// Ticks after the last step, in which its commands run.
const AFTERMATH: usize = 8;

/// The first byte chooses the parameters. Each step is a record, or a tick.
pub fn check(input: &[u8]) -> bool {
    let Some((&choice, script)) = input.split_first() else { return false };
    let mut pair = Pair::new(choice);
    pair.load();
    let mut records = 0;
    let mut answers = Vec::new();
    for (kind, record) in script::steps(script) {
        match session::place(&pair.params, kind) {
            None => answers.extend(pair.server.tick()),
            Some(place) if pair.server.take(place, record) => records += 1,
            Some(_) => return false,
        }
    }
    answers.extend((0..AFTERMATH).flat_map(|_| pair.server.tick()));
    records > 0 && answers.iter().all(|(_, record)| !Header::read(record, RECORD).unwrap().failure)
}

/// What our own client sends.
pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |choice| {
        let mut pair = Pair::new(choice);
        let mut program = pair.load();
        pair.up = vec![choice];
        pair.finish(&mut program);
        pair.up
    };
    (0..16).map(seed).collect()
}
