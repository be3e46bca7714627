//! Tells one program's user what befalls it, and judges whether it has succeeded.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use evenbeat_core::client::Diagnostic;
use evenbeat_core::failure::Failure;
use evenbeat_ipc::ulimit;
use evenbeat_runtime::client::{Run, Session};

use super::progress::Reporter;

/// How often to look for diagnostics, while the program runs and while its last work does.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
pub const SHORT_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How long that work is waited for while none of it ends, beyond the opening phase.
const LAST_WORK_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Judge<'a> {
    session: &'a Session,
    run: &'a Run,
    /// The socket to the program's `evenbeat run`.
    user: &'a UnixStream,
    progress: Reporter,
    program: Program,
    succeeded: bool,
    /// Why an exit of 0 does not stand.
    error: Option<Failure>,
    /// The latest error that the user was given.
    told: Option<Failure>,
}

enum Program {
    Running,
    /// It has exited with 0, but this many of its operations could still fail, as at that time.
    Finishing(u64, Instant),
    Over,
}

impl<'a> Judge<'a> {
    pub fn new(session: &'a Session, run: &'a Run, user: &'a UnixStream) -> Self {
        Self {
            session,
            run,
            user,
            progress: Reporter::new(),
            program: Program::Running,
            succeeded: false,
            error: None,
            told: None,
        }
    }

    /// Whether the program has exited, and its last work is being waited for.
    pub fn is_finishing(&self) -> bool {
        matches!(self.program, Program::Finishing(..))
    }

    pub fn is_over(&self) -> bool {
        matches!(self.program, Program::Over)
    }

    /// Whether the user is still waiting for the program's work.
    pub fn is_awaited(&self) -> bool {
        !self.is_over() && self.session.failure().is_none()
    }

    /// Whether the user has been given an error.
    pub fn has_told(&self) -> bool {
        self.told.is_some()
    }

    pub fn on_exit(&mut self, succeeded: bool) {
        self.succeeded = succeeded;
        match succeeded {
            true => self.program = Program::Finishing(u64::MAX, Instant::now()),
            false => self.end_program(),
        }
    }

    /// Nobody waits for the program any more.
    pub fn give_up(&mut self) {
        self.program = Program::Over;
    }

    /// The session has ended early.
    pub fn on_failure(&mut self, failure: Failure) {
        self.tell(&failure);
        self.error.get_or_insert(failure);
    }

    /// Passes on the news.
    pub fn poll(&mut self) {
        // This is read first, so that the diagnostics which explain an error are always shown with it.
        let is_over = self.is_over();
        let error = self.run.error().filter(|it| !is_over || *it != Failure::Ended);
        while let Some(diagnostic) = self.run.diagnostic() {
            if let Diagnostic::Failed(failure) = &diagnostic {
                self.tell(failure);
            } else {
                tell!(self.user, "{}", words_for(&diagnostic));
            }
        }
        // A session's length is no error until a process needs the session.
        if let Some(failure) = self.session.failure().filter(|_| !is_over && error.is_some()) {
            self.tell(&failure);
        }
        self.error = self.error.take().or(error);
    }

    /// Shows progress, and waits for the work that a program left behind, since it may fault.
    pub fn advance(&mut self) {
        self.await_last_work();
        let is_awaited = self.is_awaited();
        self.progress.poll(self.user, || is_awaited.then(|| self.run.transfers()).flatten());
    }

    /// Says whether an exit of 0 stands.
    pub fn conclude(mut self) -> bool {
        let Some(error) = self.error.take() else { return true };
        if self.told.is_none() {
            self.tell(&error);
        }
        if self.succeeded {
            let words = "the program exited with 0 in spite of that error";
            tell!(self.user, "{words}, so the exit status is 125");
        }
        false
    }

    fn await_last_work(&mut self) {
        let Program::Finishing(known, since) = self.program else { return };
        let opening = self.session.params().schedule.opening;
        let opening =
            opening.saturating_sub(self.session.elapsed().saturating_sub(since.elapsed()));
        match self.run.unsettled() {
            Some(left) if left != known => self.program = Program::Finishing(left, Instant::now()),
            Some(_) if since.elapsed() < LAST_WORK_TIMEOUT + opening => {}
            left => {
                if left.is_some_and(|left| left > 0) {
                    let words = "the program left work running on the GPU, which may yet fail";
                    tell!(self.user, "warning: {words}");
                }
                self.poll();
                self.end_program();
            }
        }
    }

    fn end_program(&mut self) {
        self.program = Program::Over;
        if !self.run.was_used() {
            let words = "no process attached to the session; the program may have used a local GPU";
            tell!(self.user, "warning: {words}");
        }
    }

    fn tell(&mut self, failure: &Failure) {
        if self.told.replace(failure.clone()).as_ref() != Some(failure) {
            tell!(self.user, "error: {}", ulimit::blame(failure));
        }
    }
}

pub fn words_for(diagnostic: &Diagnostic) -> String {
    let warning = match diagnostic {
        Diagnostic::Failed(failure) => return format!("error: {failure}"),
        Diagnostic::Waiting(wait) => return wait.to_string(),
        Diagnostic::OtherFailed(failure) => &format!("in a child process: {failure}"),
        Diagnostic::ElsewhereFailed(failure) => {
            &format!("the GPU is being reset, after this in another command: {failure}")
        }
        Diagnostic::FailureOfSeveral => {
            "another command of the session had work on the GPU too, and may have caused that"
        }
        Diagnostic::IdleFailed(failure) => &failure.to_string(),
        Diagnostic::NoRoomForCode => {
            "the GPU has no room for all of the program's code, so the bus may see which is used; \
             give the server a smaller --arena"
        }
        Diagnostic::NoRoomToKeep => {
            "there is no room to keep more uploads; if the name holds old ones, remove them with \
             `evenbeat store clear --keep NAME`"
        }
        Diagnostic::TextDropped => {
            "kernels have printed 64 MiB more than a process has written out, so further text is \
             dropped until it catches up"
        }
    };
    format!("warning: {warning}")
}
