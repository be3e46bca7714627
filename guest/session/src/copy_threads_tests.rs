//! This is apart from `channel`, since `tests/loom` compiles that on other primitives.

use crate::channel::{CopyThreads, Job};

#[test]
fn every_job_is_done_when_the_call_returns() {
    let mut threads = CopyThreads::with_helpers(3);
    let mut to = vec![0; 1 << 20];
    for round in 1..=200_u8 {
        let from = vec![round; to.len()];
        let len = to.len() / usize::from(1 + round % 9);
        let job = |(to, from): (&mut [u8], &[u8])| Job { to: to.into(), from: from.into() };
        // SAFETY: the chunks are apart, and outlive the call.
        unsafe { threads.copy(to.chunks_mut(len).zip(from.chunks(len)).map(job)) };
        assert!(to == from, "round {round}");
    }
}
