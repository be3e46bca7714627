//! A *run* is one program with its descendants. A lasting session has many, and any other has only
//! [`RunId::FIRST`]. Each has its own diagnostics and exit status. No server hears of them.

use super::Client;
use super::diagnostics::Diagnostic;
use super::processes::ProcessId;
use crate::failure::Failure;

/// Names a run. No two in a session have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunId(pub u64);

impl RunId {
    /// The run that a session starts with.
    pub const FIRST: Self = Self(0);
}

impl Client {
    /// Starts another run. It costs memory until it is [ended](Self::end_run).
    pub fn begin_run(&mut self) -> RunId {
        self.diagnostics.begin_run()
    }

    /// Fails a run's processes, and any that attach later, with this reason. That counts for its exit
    /// status if there are any.
    pub fn stop_run(&mut self, run: RunId, why: &str) {
        let failure = Failure::Withdrawn(why.into());
        if self.is_in_use(run) {
            self.diagnostics.fail_run(run, &failure);
        }
        self.diagnostics.stop_run(run, &failure);
        for process in self.diagnostics.members(run).collect::<Vec<_>>() {
            if self.resources.processes.is_live(process) {
                self.fail_process(process, &failure);
            }
        }
        self.advance();
    }

    /// Forgets a run. What it has left running loses the GPU, so that its memory goes to the others.
    pub fn end_run(&mut self, run: RunId) {
        self.stop_run(run, RUN_ENDED);
        self.diagnostics.end_run(run);
    }

    /// Takes a process for its program's own, whose errors count for the [exit status](Self::program_error).
    pub fn follow(&mut self, process: ProcessId) {
        self.diagnostics.follow(process);
    }

    /// The operations of a program's own process that have yet to settle, or `None` once it has
    /// gone and they all have, or nothing more will.
    pub fn unsettled_of_program(&self, run: RunId) -> Option<u64> {
        let followed = || self.diagnostics.followed(run);
        let left = followed().map(|process| self.streams.left(process)).sum();
        let is_open = left > 0 || followed().any(|process| self.is_attached(process));
        (is_open && self.failure.is_none()).then_some(left)
    }

    /// Why a program has not succeeded, whatever its exit status: an error of its own process, or a
    /// failure of the session. A session that reached its length with no process in it has not failed.
    pub fn program_error(&self, run: RunId) -> Option<&Failure> {
        self.diagnostics.error(run)
    }

    /// Whether any process of a run has attached, other than to ask what a monitor would.
    pub fn was_used(&self, run: RunId) -> bool {
        self.diagnostics.was_used(run)
    }

    /// Takes the next thing to tell a run's user.
    pub fn diagnostic(&mut self, run: RunId) -> Option<Diagnostic> {
        self.diagnostics.take(run)
    }

    /// Whether other runs have work or loads under way and this one has none, so that the session's
    /// [transfers](Self::transfers) are no news to its user.
    pub fn is_bystander(&self, run: RunId) -> bool {
        let busy = self.needing_workers().chain(self.streams.in_flight());
        let mut runs = busy.filter_map(|process| self.diagnostics.run_of(process)).peekable();
        runs.peek().is_some() && runs.all(|other| other != run)
    }

    /// Enters a process that has been admitted, and fails it if its run can do no more work.
    pub(super) fn enrol(&mut self, process: ProcessId, run: RunId) {
        let Self { resources, streams, diagnostics, .. } = self;
        diagnostics.retain(|it| resources.processes.contains(it) || streams.left(it) > 0);
        let stopped = diagnostics.enrol(process, run);
        let stopped = stopped.map_err(|why| why.unwrap_or(Failure::Withdrawn(RUN_ENDED.into())));
        if let Some(failure) = stopped.err().or_else(|| self.failure.clone()) {
            resources.processes.fail(process, &failure);
            diagnostics.fail_run(run, &failure);
        }
    }

    /// Whether a run has a live process, or its program has left work.
    pub(super) fn is_in_use(&self, run: RunId) -> bool {
        self.diagnostics.members(run).any(|process| self.resources.processes.is_live(process))
            || self.unsettled_of_program(run).is_some()
    }
}

const RUN_ENDED: &str = "the `evenbeat run` that started it has ended";
