//! Tells the user what becomes of a session, and judges whether its program has succeeded.

use std::process::ExitCode;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use evenbeat_core::client::Diagnostic;
use evenbeat_core::failure::Failure;
use evenbeat_core::loading::moment_interval;
use evenbeat_core::rate::Ledger;
use evenbeat_ipc::ulimit;
use evenbeat_runtime::client::{Session, Speed};
use tracing::info;

use super::link_news::LinkNews;
use super::progress::Reporter;
use super::utilisation::{Report, Run};

/// How often to look for diagnostics, while the program runs and while its last work does.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const SHORT_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How long that work is waited for while none of it ends, beyond the opening phase.
const LAST_WORK_TIMEOUT: Duration = Duration::from_secs(3);

pub enum Event {
    ProgramEnded { succeeded: bool },
    CutShort,
    SessionEnded(Result<(), Failure>),
}

enum Program {
    Running,
    /// It has exited with 0, but this many of its operations could still fail, as at that time.
    Finishing(u64, Instant),
    Over,
}

struct Supervisor<'a> {
    session: &'a Session,
    speed: Speed,
    news: LinkNews<'a>,
    program: Program,
    succeeded: bool,
    is_cut: bool,
    /// Whether the user has cut the padding short.
    is_padding_cut: bool,
    has_ended: bool,
    /// Why an exit of 0 does not stand.
    program_error: Option<Failure>,
    /// The latest error that the user was given.
    told: Option<Failure>,
}

/// Returns once both the session and the program have ended. It fails if an exit of 0 must not stand.
pub fn supervise<'a>(
    session: &'a Session,
    speed: Speed,
    news: LinkNews<'a>,
    events: &Receiver<Event>,
) -> ExitCode {
    let mut supervisor = Supervisor {
        session,
        speed,
        news,
        program: Program::Running,
        succeeded: false,
        is_cut: false,
        is_padding_cut: false,
        has_ended: false,
        program_error: None,
        told: None,
    };
    let mut progress = Reporter::new();
    while !(supervisor.has_ended && matches!(supervisor.program, Program::Over)) {
        let is_finishing = matches!(supervisor.program, Program::Finishing(..));
        let is_eager = is_finishing || !supervisor.has_ended && supervisor.news.is_eager();
        let event = events.recv_timeout(if is_eager { SHORT_POLL_INTERVAL } else { POLL_INTERVAL });
        supervisor.poll();
        event.into_iter().for_each(|event| supervisor.handle(event));
        supervisor.await_last_work();
        progress.poll(|| supervisor.is_awaited().then(|| session.transfers()));
    }
    supervisor.conclude()
}

impl Supervisor<'_> {
    fn handle(&mut self, event: Event) {
        match event {
            Event::ProgramEnded { succeeded: true } => {
                self.succeeded = true;
                self.program = Program::Finishing(u64::MAX, Instant::now());
            }
            Event::ProgramEnded { succeeded: false } => self.end_program(),
            Event::CutShort => {
                self.is_padding_cut = matches!(self.program, Program::Over) && !self.has_ended;
                self.program = Program::Over;
                self.is_cut = true;
                self.session.cut_short();
            }
            Event::SessionEnded(outcome) => {
                self.has_ended = true;
                if let Some(failure) = outcome.err().filter(|_| !self.is_cut) {
                    self.tell(&failure);
                    self.program_error.get_or_insert(failure);
                }
            }
        }
    }

    fn poll(&mut self) {
        if self.is_cut {
            return;
        }
        self.news.poll(!self.has_ended && self.is_awaited());
        // This is read first, so that the diagnostics which explain an error are always shown with it.
        let is_over = matches!(self.program, Program::Over);
        let program_error =
            self.session.program_error().filter(|it| !is_over || *it != Failure::Ended);
        while let Some(diagnostic) = self.session.diagnostic() {
            match diagnostic {
                Diagnostic::Failed(failure) => self.tell(&failure),
                Diagnostic::OtherFailed(failure) => say!("warning: in a child process: {failure}"),
                Diagnostic::IdleFailed(failure) => say!("warning: {failure}"),
                Diagnostic::NoRoomForCode => say!(
                    "warning: the GPU has no room for all of the program's code, so the bus may see \
                     which is used; give the server a smaller --arena"
                ),
                Diagnostic::NoRoomToKeep => say!(
                    "warning: there is no room to keep more uploads; if the name holds old ones, \
                     remove them with `evenbeat store clear --keep NAME`"
                ),
                Diagnostic::TextDropped => say!(
                    "warning: kernels have printed 64 MiB more than a process has written out, so \
                     further text is dropped until it catches up"
                ),
                Diagnostic::TextOfSeveral => say!(
                    "warning: a kernel printed while several processes had kernels on its GPU, so \
                     the text may be in another's output"
                ),
                Diagnostic::Waiting(wait) => say!("{wait}"),
            }
        }
        // A session's length is no error until a process needs the session.
        if let Some(failure) =
            self.session.failure().filter(|_| !is_over && program_error.is_some())
        {
            self.tell(&failure);
        }
        self.program_error = self.program_error.take().or(program_error);
    }

    /// Whether the user is still waiting for the program's work.
    fn is_awaited(&self) -> bool {
        !matches!(self.program, Program::Over) && self.session.failure().is_none()
    }

    /// Waits for the work that a program left behind, since it may fault.
    fn await_last_work(&mut self) {
        let Program::Finishing(known, since) = self.program else { return };
        match self.session.unsettled_of_program() {
            Some(left) if left != known => self.program = Program::Finishing(left, Instant::now()),
            Some(_)
                if since.elapsed() < LAST_WORK_TIMEOUT + self.session.params().schedule.opening => {
            }
            left => {
                if left.is_some_and(|left| left > 0) {
                    say!("warning: the program left work running on the GPU, which may yet fail");
                }
                self.poll();
                self.end_program();
            }
        }
    }

    fn end_program(&mut self) {
        self.program = Program::Over;
        let left = self.session.program_ended();
        if !self.session.was_used() {
            say!(
                "warning: no process attached to the session; the program may have used a local GPU"
            );
        }
        if self.told.is_none() && self.session.failure().is_none() {
            self.tell_of_use();
        }
        if !self.has_ended && !left.is_zero() {
            say!("the program has ended; padding goes on for {:.1} s", left.as_secs_f64());
        }
    }

    fn tell_of_use(&self) {
        let (length, gpus) = self.session.usage();
        let run = Run {
            params: self.session.params(),
            speed: self.speed,
            asked: self.session.asked_ceiling(),
            length,
            links: &self.news.carried(),
            gpus: &gpus,
        };
        let Some(Report { figures, advice }) = run.report() else { return };
        // Whoever shapes a schedule needs them.
        match self.speed {
            Speed::Scheduled => say!("{figures}"),
            _ => info!("{figures}"),
        }
        advice.iter().for_each(|advice| say!("{advice}"));
    }

    fn tell_of_leaks(&self) {
        let params = self.session.params();
        // A link that was broken off has no end of its own.
        let end = self.session.end().filter(|end| !end.is_zero());
        // What a bus without padding sees has no bound.
        let pads_bus = params.mode.pads_bus();
        let ledger = Ledger {
            length: params.length,
            lasted: end.unwrap_or_else(|| self.session.elapsed()),
            rate: self.session.spent(),
            loads: if pads_bus { self.session.loads() } else { Default::default() },
            restarts: if pads_bus { self.session.restarts() } else { 0 },
            preemptions: if pads_bus { self.session.preemptions() } else { 0 },
            store: self.session.store_growth(),
            tick: params.schedule.commands.interval,
            moment: moment_interval(&params.schedule),
            gpus: self.session.usage().1.len(),
        };
        let beside = if self.is_padding_cut { "beside the time of that cut, " } else { "" };
        let text = format!("{beside}{ledger}");
        let mut lines = text.lines();
        // The line about the wire is news only if something was spent, or could have been.
        if ledger.wire_bits() + ledger.bus_bits() == 0.0
            && params.leak_bits == 0
            && !self.is_padding_cut
        {
            lines.next().into_iter().for_each(|line| info!("{line}"));
        }
        lines.for_each(|line| say!("{line}"));
    }

    fn conclude(&mut self) -> ExitCode {
        // Any other cut is that of a `run` that has died, or could not start its program.
        if self.session.params().mode.pads_wire() && (!self.is_cut || self.is_padding_cut) {
            self.news.conclude();
            self.tell_of_leaks();
        }
        let Some(program_error) = self.program_error.take() else { return ExitCode::SUCCESS };
        if self.told.is_none() {
            self.tell(&program_error);
        }
        if self.succeeded {
            say!("the program exited with 0 in spite of that error, so the exit status is 125");
        }
        ExitCode::FAILURE
    }

    fn tell(&mut self, failure: &Failure) {
        if self.told.replace(failure.clone()).as_ref() != Some(failure) {
            say!("error: {}", ulimit::blame(failure));
        }
    }
}
