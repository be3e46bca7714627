//! One program of a session, with its descendants.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use evenbeat_core::client::{Diagnostic, RunId, Transfers};
use evenbeat_core::failure::Failure;

use super::process;
use super::shared::Shared;

/// A program's share of a [`Session`](super::Session). Clones refer to the same one.
#[derive(Clone)]
pub struct Run {
    pub(super) shared: Arc<Shared>,
    pub(super) id: RunId,
}

impl Run {
    /// Its number in the session.
    pub fn id(&self) -> RunId {
        self.id
    }

    /// Serves a process at the other end of a socket, until it goes. The errors of the program's own
    /// process count for the [exit status](Self::error).
    pub fn admit(&self, socket: UnixStream, is_program: bool) -> io::Result<()> {
        process::serve(&self.shared, socket, self.id, is_program)
    }

    /// Why the program has not succeeded, whatever its exit status.
    pub fn error(&self) -> Option<Failure> {
        self.shared.client.lock().program_error(self.id).cloned()
    }

    /// How many operations of the program's own process could still fail, unless it is over.
    pub fn unsettled(&self) -> Option<u64> {
        self.shared.client.lock().unsettled_of_program(self.id)
    }

    /// Whether any process has ever attached.
    pub fn was_used(&self) -> bool {
        self.shared.client.lock().was_used(self.id)
    }

    /// Takes the next thing to tell its user.
    pub fn diagnostic(&self) -> Option<Diagnostic> {
        self.shared.client.lock().diagnostic(self.id)
    }

    /// How far the session's copies and code have come, unless only other runs wait for them.
    pub fn transfers(&self) -> Option<Transfers> {
        let client = self.shared.client.lock();
        (!client.is_bystander(self.id)).then(|| client.transfers())
    }

    /// Fails its processes with this reason, and any that attach later.
    pub fn stop(&self, why: &str) {
        self.shared.update(|client| client.stop_run(self.id, why));
    }

    /// Fails those that are left, and forgets it.
    pub fn end(&self) {
        self.shared.update(|client| client.end_run(self.id));
    }
}
