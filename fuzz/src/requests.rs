//! Two processes ask their client for whatever they like. That may fail them, or fault the GPU,
//! but it never makes the client or the worker break the protocol.

use evenbeat_core::codec;
use evenbeat_core::failure::{Failure, Violation};
use evenbeat_core::program::Notice;

use crate::program::{Pair, TICK};
use crate::script;

/// The kind of step in which the first process goes.
const DETACH: u8 = 2;

/// The first byte chooses the parameters. Each step is a request, a process's end, or a tick.
pub fn check(input: &[u8]) -> bool {
    let Some((&choice, script)) = input.split_first() else { return false };
    let mut pair = Pair::new(choice);
    let processes = [pair.load().id, pair.client.attach().unwrap()];
    let mut stored = false;
    let mut failed = false;
    for (kind, bytes) in script::steps(script) {
        match (kind, codec::decode(bytes)) {
            (TICK.., _) => pair.tick(),
            (DETACH, _) => pair.client.detach(processes[0]),
            (_, Ok(request)) => pair.client.request(processes[usize::from(kind)], request),
            (_, Err(_)) => return false,
        }
        while let Some(notice) = processes.iter().find_map(|&id| pair.client.notice(id)) {
            stored |= matches!(notice, Notice::Store(..));
            failed |= matches!(notice, Notice::Failed(_));
        }
    }
    if let Some(Failure::Protocol(breach)) = pair.client.failure() {
        // The process must order the uses of a cached graph. Only the worker finds out that it has not.
        let expected = [Violation::NoSuchCachedGraph, Violation::MisplacedStep];
        assert!(expected.contains(&breach.violation), "{breach}");
    }
    stored && !failed
}

/// What an honest process asks.
pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |choice| {
        let mut pair = Pair::new(choice);
        let mut program = pair.load();
        program.requests.push(choice);
        pair.finish(&mut program);
        program.requests
    };
    (0..16).map(seed).collect()
}
