//! Tells the user what becomes of a session that has one program, and ends it after that.

use std::process::ExitCode;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use evenbeat_core::failure::Failure;
use evenbeat_core::loading::moment_interval;
use evenbeat_core::rate::Ledger;
use evenbeat_runtime::client::{Session, Speed};
use tracing::info;

use super::link_news::LinkNews;
use super::utilisation::{Report, Run};
use super::verdict::{Judge, POLL_INTERVAL, SHORT_POLL_INTERVAL};

pub enum Event {
    ProgramEnded { succeeded: bool },
    CutShort,
    SessionEnded(Result<(), Failure>),
}

struct Supervisor<'a> {
    session: &'a Session,
    speed: Speed,
    news: LinkNews<'a>,
    judge: Judge<'a>,
    is_cut: bool,
    /// Whether the user has cut the padding short.
    is_padding_cut: bool,
    has_ended: bool,
}

/// Returns once both the session and the program have ended. It fails if an exit of 0 must not stand.
pub fn supervise<'a>(
    session: &'a Session,
    speed: Speed,
    news: LinkNews<'a>,
    judge: Judge<'a>,
    events: &Receiver<Event>,
) -> ExitCode {
    let (is_cut, is_padding_cut, has_ended) = Default::default();
    let mut supervisor =
        Supervisor { session, speed, news, judge, is_cut, is_padding_cut, has_ended };
    while !(supervisor.has_ended && supervisor.judge.is_over()) {
        let was_over = supervisor.judge.is_over();
        let is_eager =
            supervisor.judge.is_finishing() || !supervisor.has_ended && supervisor.news.is_eager();
        let event = events.recv_timeout(if is_eager { SHORT_POLL_INTERVAL } else { POLL_INTERVAL });
        supervisor.poll();
        event.into_iter().for_each(|event| supervisor.handle(event));
        supervisor.judge.advance();
        if !was_over && supervisor.judge.is_over() && !supervisor.is_cut {
            supervisor.end_program();
        }
    }
    supervisor.conclude()
}

impl Supervisor<'_> {
    fn handle(&mut self, event: Event) {
        match event {
            Event::ProgramEnded { succeeded } => self.judge.on_exit(succeeded),
            Event::CutShort => {
                self.is_padding_cut = self.judge.is_over() && !self.has_ended;
                self.judge.give_up();
                self.is_cut = true;
                self.session.cut_short();
            }
            Event::SessionEnded(outcome) => {
                self.has_ended = true;
                if let Some(failure) = outcome.err().filter(|_| !self.is_cut) {
                    self.judge.on_failure(failure);
                }
            }
        }
    }

    fn poll(&mut self) {
        if !self.is_cut {
            self.news.poll(!self.has_ended && self.judge.is_awaited());
            self.judge.poll();
        }
    }

    fn end_program(&mut self) {
        let left = self.session.program_ended();
        if !self.judge.has_told() && self.session.failure().is_none() {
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

    fn conclude(mut self) -> ExitCode {
        // Any other cut is that of a `run` that has died, or could not start its program.
        if self.session.params().mode.pads_wire() && (!self.is_cut || self.is_padding_cut) {
            self.news.conclude();
            leaks(self.session, self.is_padding_cut).iter().for_each(|line| say!("{line}"));
        }
        if self.judge.conclude() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}

/// The lines that say what a session has leaked, once it has ended. Without padding there is no bound.
pub fn leaks(session: &Session, is_padding_cut: bool) -> Vec<String> {
    if !session.params().mode.pads_wire() {
        return Vec::new();
    }
    // A link that was broken off has no end of its own.
    let end = session.end().filter(|end| !end.is_zero());
    let ledger = ledger(session, end.unwrap_or_else(|| session.elapsed()));
    let beside = if is_padding_cut { "beside the time of that cut, " } else { "" };
    let text = format!("{beside}{ledger}");
    let mut lines = text.lines();
    // The line about the wire is news only if something was spent, or could have been.
    let has_spent = ledger.wire_bits() + ledger.bus_bits() > 0.0;
    if !has_spent && session.params().leak_bits == 0 && !is_padding_cut {
        lines.next().into_iter().for_each(|line| info!("{line}"));
    }
    lines.map(String::from).collect()
}

/// What a session has leaked, if it has `lasted` so long.
pub fn ledger(session: &Session, lasted: Duration) -> Ledger {
    let params = session.params();
    // What a bus without padding sees has no bound.
    let pads_bus = params.mode.pads_bus();
    Ledger {
        length: params.length,
        lasted,
        rate: if params.leak_bits > 0 { session.spent() } else { Default::default() },
        loads: if pads_bus { session.loads() } else { Default::default() },
        restarts: if pads_bus { session.restarts() } else { 0 },
        preemptions: if pads_bus { session.preemptions() } else { 0 },
        store: session.store_growth(),
        tick: params.schedule.commands.interval,
        moment: moment_interval(&params.schedule),
        gpus: session.usage().1.len(),
    }
}
