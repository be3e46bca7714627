//! Finds ranks that wait for each other, through any communicators.
//!
//! A rank's groups follow one another, so its next call cannot come before its oldest group has closed. That
//! group's stream may in turn be held by events, up to another open group. A cycle of those is certain.
//!
//! If the next call has not been enqueued, the process may be waiting for one of its own groups first, or
//! may only be slow. Nothing tells those apart, since any of its threads could make the call. So a cycle of
//! *processes* counts only once none of them has had any other work on a GPU for [`RANKS_WAIT`].

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Seat;
use crate::client::processes::ProcessId;
use crate::client::streams::{StreamKey, Streams};
use crate::collective::{Breakage, Call};
use crate::limits::RANKS_WAIT;

#[derive(Default)]
pub(super) struct Deadlocks {
    /// The [activity](Streams::activity) of each process that waits, and since when it has been the same.
    still: BTreeMap<ProcessId, (u64, Duration)>,
}

/// An open group that cannot go on without another rank's next call.
pub(super) struct Wait {
    pub(super) seat: Seat,
    pub(super) stream: StreamKey,
    pub(super) call: Call,
    /// The other rank, its process, and the stream of its oldest group. There is none if it has no group,
    /// or if room for a buffer would end the wait too.
    pub(super) rank: u8,
    pub(super) process: ProcessId,
    pub(super) pending: Option<StreamKey>,
}

impl Deadlocks {
    /// Takes all the waits that there are. Gives the communicators of those that will never end.
    pub(super) fn find(
        &mut self,
        now: Duration,
        waits: &[Wait],
        streams: &Streams,
    ) -> Vec<(u64, Breakage)> {
        let of_streams = waits.iter().filter_map(|wait| {
            Some((wait.stream, streams.open_step_ahead(wait.pending?)?, Some(wait)))
        });
        let certain = in_cycles(of_streams.collect()).map(|wait| {
            wait.breakage(
                "ranks wait for each other",
                "whose next call is behind another that waits. Make calls in the same order on all \
                 ranks, or in one group",
            )
        });

        let for_ranks = waits.iter().map(|wait| (wait.stream.0, wait.process, Some(wait)));
        let for_events = streams.waits_for_processes().map(|(from, to)| (from, to, None));
        let mut of_processes: Vec<_> = for_ranks.chain(for_events).collect();
        let before = std::mem::take(&mut self.still);
        let stalled = waits.iter().map(|wait| wait.stream).collect();
        for process in of_processes.iter().map(|it| it.0).collect::<BTreeSet<_>>() {
            let activity = streams.activity(process);
            let same = before
                .get(&process)
                .filter(|it| it.0 == activity && !streams.is_working(process, &stalled));
            self.still.insert(process, same.copied().unwrap_or((activity, now)));
        }
        of_processes.retain(|(process, ..)| now - self.still[process].1 >= RANKS_WAIT);
        let likely = in_cycles(of_processes).map(|wait| {
            let minutes = RANKS_WAIT.as_secs() / 60;
            wait.breakage(
                &format!("ranks have waited for each other for {minutes} minutes"),
                "whose process has an unfinished wait of its own, and has done nothing on a GPU in \
                 that time",
            )
        });
        certain.chain(likely).collect()
    }
}

impl Wait {
    fn breakage(&self, what: &str, why: &str) -> (u64, Breakage) {
        let Self { seat: (number, own), call, rank, .. } = self;
        (
            *number,
            Breakage::Misuse(format!("{what}: rank {own} in {call} needs rank {rank}, {why}")),
        )
    }
}

/// The labels of the edges that lie on a cycle, or lead from one to another.
fn in_cycles<N: Ord + Copy, L>(mut edges: Vec<(N, N, Option<L>)>) -> impl Iterator<Item = L> {
    loop {
        let count = edges.len();
        let (starts, ends): (BTreeSet<_>, BTreeSet<_>) =
            edges.iter().map(|it| (it.0, it.1)).unzip();
        edges.retain(|(from, to, _)| ends.contains(from) && starts.contains(to));
        if edges.len() == count {
            return edges.into_iter().filter_map(|(_, _, label)| label);
        }
    }
}
