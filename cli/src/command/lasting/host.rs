//! A lasting daemon's answers to `run --session`, `status` and `down`. Each has a thread.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread::{self, Builder};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use evenbeat_core::client::{RunId, Usage};
use evenbeat_core::failure::Failure;
use evenbeat_core::limits::PROCESSES;
use evenbeat_ipc::{Listener, ulimit};
use evenbeat_runtime::client::{Run, Session, Speed};
use evenbeat_runtime::cores;
use rustix::net::sockopt::socket_peercred;
use rustix::process::Pid;

use super::control::{Request, version};
use super::entry::{Entry, Name};
use super::log::Log;
use super::report::{Report, life_left};
use super::spoken;
use crate::command::daemon::new_address;
use crate::command::launch;
use crate::command::link_news::Carried;
use crate::command::run_messages::{Begun, Program, VERDICT};
use crate::command::utilisation;
use crate::command::verdict::{Judge, POLL_INTERVAL, SHORT_POLL_INTERVAL};

/// Commands that may run at once.
const COMMANDS: usize = PROCESSES;
/// Commands are warned once the session has no longer than this to live.
const LAST_MINUTES: Duration = Duration::from_secs(600);
/// The pause after a command could not be taken.
const PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Host {
    name: Name,
    log: Log,
    started: OnceLock<Started>,
    state: Mutex<State>,
    changed: Condvar,
}

/// A session that has begun.
pub(super) struct Started {
    pub(super) session: Session,
    /// With the address for monitors. A command's is that, a slash and more.
    pub(super) begun: Begun,
    pub(super) server: String,
    pub(super) speed: Speed,
}

struct State {
    entry: Option<Entry>,
    commands: BTreeMap<RunId, Command>,
    finished: u64,
    /// What each link has carried.
    carried: Vec<Carried>,
    /// The threads that are answering.
    answering: usize,
    fate: Fate,
    /// The session's last words, and whether it reached its end.
    conclusion: Option<(Vec<String>, bool)>,
}

/// How a session is ending, if it is.
#[derive(Clone, Default)]
pub(super) struct Fate {
    /// When it ends. Asking the session would take a lock of the senders.
    pub(super) end: Option<Duration>,
    pub(super) is_cut: bool,
    /// What it had failed of, before any cut.
    pub(super) failure: Option<Failure>,
}

struct Command {
    run: Run,
    pid: Pid,
    words: String,
    since: Instant,
    /// The session's when it began, for as long as no other command has run beside it.
    usage: Option<Vec<Usage>>,
}

/// Dropping it ends a command's run.
struct Enrolled<'a>(&'a Host, Run);

/// Counts a thread as answering.
struct Answering(Arc<Host>);

impl Host {
    pub(super) fn new(name: Name, entry: Entry, log: Log) -> Self {
        let state = State {
            entry: Some(entry),
            commands: BTreeMap::new(),
            finished: 0,
            carried: Vec::new(),
            answering: 0,
            fate: Fate::default(),
            conclusion: None,
        };
        let changed = Condvar::new();
        Self { name, log, started: OnceLock::new(), state: Mutex::new(state), changed }
    }

    /// Answers for good. Only this user's processes get through the listener.
    pub(super) fn serve(self: &Arc<Self>, listener: &Listener) {
        loop {
            let start = |socket: UnixStream| {
                self.lock().answering += 1;
                let answering = Answering(Arc::clone(self));
                Builder::new().name("command".into()).spawn(move || answering.answer(&socket))
            };
            if let Err(error) = listener.accept().and_then(start) {
                self.log.note(&format!("cannot take a command: {}", ulimit::blame(error)));
                thread::sleep(PAUSE);
            }
        }
    }

    pub(super) fn begin(&self, started: Started) -> &Started {
        let _state = self.lock();
        self.started.get_or_init(|| started)
    }

    /// Ends this process, unless the session has begun. Nothing else can interrupt a handshake.
    pub(super) fn abandon_start(&self, user: Option<&UnixStream>) {
        let mut state = self.lock();
        if self.started.get().is_none() {
            say!("error: the session `{}` was given up before it began", self.name);
            self.log.flush();
            launch::end_all();
            state.entry.take();
            user.into_iter().for_each(|user| send_verdict(user, true));
            std::process::exit(1);
        }
    }

    /// Takes no more commands, fails those that run, and lets the session end when its length allows.
    /// `now` cuts the padding short. Gives the time that is left, and how many commands there were.
    pub(super) fn take_down(&self, now: bool) -> (Duration, usize) {
        self.abandon_start(None);
        let session = &self.started.wait().session;
        let mut state = self.lock();
        let why = format!("the session `{}` was taken down", self.name);
        state.commands.values().for_each(|command| command.run.stop(&why));
        let left = state.fate.settle(session);
        if now && !left.is_zero() && state.conclusion.is_none() {
            state.fate.is_cut = true;
            session.cut_short();
        }
        (left, state.commands.len())
    }

    pub(super) fn note_links(&self, carried: Vec<Carried>) {
        self.lock().carried = carried;
    }

    pub(super) fn fate(&self) -> Fate {
        self.lock().fate.clone()
    }

    /// For a session that can do no more work. If its link stands, the padding goes on to the usual end.
    pub(super) fn wind_up(&self, session: &Session) -> Option<Failure> {
        let fate = &mut self.lock().fate;
        fate.settle(session);
        fate.failure.clone()
    }

    /// Frees the name, and answers every `down`. Returns once the last command has ended.
    pub(super) fn conclude(&self, how: &str, lines: Vec<String>, reached_end: bool) {
        self.log.flush();
        lines.iter().for_each(|line| self.log.note(line));
        let mut state = self.lock();
        state.entry.take().into_iter().for_each(|entry| entry.release(how));
        state.conclusion = Some((lines, reached_end));
        self.changed.notify_all();
        drop(self.changed.wait_while(state, |state| state.answering > 0));
    }

    fn answer(&self, user: &UnixStream) -> Result<()> {
        match Request::receive(user)? {
            Request::Run { version: theirs, command } => {
                let ours = version();
                ensure!(
                    theirs == ours,
                    "it was started by evenbeat {ours}, and this is {theirs}; take it down, and up again"
                );
                self.supervise(user, command)
            }
            Request::Status => Ok({ user }.write_all(&serde_json::to_vec(&self.report())?)?),
            Request::Down { now } => self.answer_down(user, now),
        }
    }

    fn answer_down(&self, user: &UnixStream, now: bool) -> Result<()> {
        self.abandon_start(Some(user));
        let _listening = self.log.listen(user)?;
        let name = &self.name;
        let (left, commands) = self.take_down(now);
        match commands {
            0 => {}
            1 => tell!(user, "warning: 1 command was still running, and has lost the GPU"),
            _ => tell!(
                user,
                "warning: {commands} commands were still running, and have lost the GPU"
            ),
        }
        if now && !left.is_zero() {
            tell!(user, "warning: cutting the padding short, which shows when that was done");
        } else if left >= Duration::from_secs(1) {
            tell!(
                user,
                "padding goes on for {}, even if this is interrupted; `evenbeat down --now {name}` cuts it short",
                spoken(left)
            );
        }
        let state = self.changed.wait_while(self.lock(), |state| state.conclusion.is_none());
        let conclusion = state.unwrap_or_else(PoisonError::into_inner).conclusion.clone();
        let (lines, reached_end) = conclusion.unwrap_or_default();
        lines.iter().for_each(|line| tell!(user, "{line}"));
        send_verdict(user, reached_end);
        Ok(())
    }

    /// Stands by one `evenbeat run` until its program has ended.
    fn supervise(&self, user: &UnixStream, words: String) -> Result<()> {
        let Started { session, begun, .. } = self.started.get().context("it is still starting")?;
        let pid = socket_peercred(user)?.pid;
        let enrolled = self.enrol(session, pid, words)?;
        let run = &enrolled.1;
        let address = format!("{}/{}", begun.address, new_address());
        let listener = Listener::bind(&address).context("it cannot make a socket")?;
        // The program inherits the cores that `run` is left with.
        let _included = cores::include(pid);
        let listening = self.log.listen(user)?;
        if is_nearly_over(session) {
            tell!(user, "warning: the session ends in {}", spoken(life_left(session)));
        }
        let program = &Program::default();
        let (reporter, exits) = mpsc::channel();
        let stands = thread::scope(|scope| {
            let follow = || {
                let read = move || {
                    while let Some(succeeded) = program.await_end(user) {
                        let _ = reporter.send(succeeded);
                    }
                };
                Builder::new().spawn_scoped(scope, read)?;
                Builder::new().spawn_scoped(scope, || program.admit_all(&listener, run, user))?;
                Begun { address, ..begun.clone() }.send(user)?;
                std::io::Result::Ok(judge(Judge::new(session, run, user), &exits))
            };
            let stands = follow();
            listener.close();
            let _ = user.shutdown(Shutdown::Read);
            stands
        })?;
        if let Some(advice) = self.advice(run).filter(|_| stands == Some(true)) {
            tell!(user, "{advice}");
        }
        drop((listening, enrolled));
        stands.into_iter().for_each(|stands| send_verdict(user, stands));
        // `run` may be killed at any moment before it has removed these.
        program.libraries.get().into_iter().for_each(|folder| _ = std::fs::remove_dir_all(folder));
        Ok(())
    }

    fn enrol(&self, session: &Session, pid: Pid, words: String) -> Result<Enrolled<'_>> {
        let mut state = self.lock();
        if let Some(failure) = session.failure() {
            bail!(failure);
        }
        ensure!(state.fate.end.is_none(), "it has been taken down, and only its padding goes on");
        ensure!(state.commands.len() < COMMANDS, "it runs at most {COMMANDS} commands at once");
        let run = session.begin_run();
        state.commands.values_mut().for_each(|other| other.usage = None);
        let usage = state.commands.is_empty().then(|| session.usage().1);
        let command = Command { run: run.clone(), pid, words, since: Instant::now(), usage };
        state.commands.insert(run.id(), command);
        Ok(Enrolled(self, run))
    }

    /// What held a command back, if it had the session to itself.
    fn advice(&self, run: &Run) -> Option<String> {
        let Started { session, speed, .. } = self.started.get()?;
        let state = self.lock();
        let Command { since, usage, .. } = state.commands.get(&run.id())?;
        let gpus = session.usage().1.into_iter().zip(usage.as_ref()?);
        let run = utilisation::Run {
            params: session.params(),
            speed: *speed,
            asked: session.asked_ceiling(),
            length: since.elapsed(),
            links: &state.carried,
            gpus: &Vec::from_iter(gpus.map(|(now, &before)| now.since(before))),
        };
        run.report()?.advice
    }

    fn report(&self) -> Report {
        let mut report = Report { state: "starting".into(), ..Report::default() };
        let state = self.lock();
        if let Some(Started { session, begun, server, .. }) = self.started.get() {
            report.describe(session, &state.fate);
            report.server = server.clone();
            report.address = Some(begun.address.clone());
        }
        let row = |Command { pid, words, since, .. }: &Command| {
            [pid.as_raw_nonzero().to_string(), spoken(since.elapsed()), words.clone()]
        };
        report.commands = state.commands.values().map(row).collect();
        let (running, finished) = (state.commands.len(), state.finished);
        report.add("commands", format!("{running} running, {finished} finished"));
        report.add("process", std::process::id().to_string());
        if let Some(entry) = &state.entry {
            report.add("log", entry.log_path().display().to_string());
        }
        report
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Fate {
    /// Lets the session end when its length allows. Gives the time that is left.
    fn settle(&mut self, session: &Session) -> Duration {
        if !self.is_cut {
            self.failure = session.failure().filter(|failure| *failure != Failure::Ended);
        }
        let end = *self.end.get_or_insert_with(|| session.program_ended() + session.elapsed());
        end.saturating_sub(session.elapsed())
    }
}

impl Answering {
    fn answer(&self, user: &UnixStream) {
        if let Err(error) = self.0.answer(user) {
            let why = ulimit::blame(format_args!("{error:#}"));
            tell!(user, "error: the session `{}` cannot take the command: {why}", self.0.name);
            send_verdict(user, false);
        }
    }
}

impl Drop for Answering {
    fn drop(&mut self) {
        self.0.lock().answering -= 1;
        self.0.changed.notify_all();
    }
}

impl Drop for Enrolled<'_> {
    fn drop(&mut self) {
        self.1.end();
        let mut state = self.0.lock();
        state.commands.remove(&self.1.id());
        state.finished += 1;
    }
}

/// Whether its user may have forgotten that it is about to end. One of a few minutes is no such.
pub(super) fn is_nearly_over(session: &Session) -> bool {
    session.elapsed() > LAST_MINUTES && life_left(session) <= LAST_MINUTES
}

/// Says whether an exit of 0 stands, unless `run` has gone.
fn judge(mut judge: Judge<'_>, exits: &mpsc::Receiver<bool>) -> Option<bool> {
    while !judge.is_over() {
        let pause = if judge.is_finishing() { SHORT_POLL_INTERVAL } else { POLL_INTERVAL };
        let exit = exits.recv_timeout(pause);
        judge.poll();
        match exit {
            Ok(succeeded) => judge.on_exit(succeeded),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => return None,
        }
        judge.advance();
    }
    Some(judge.conclude())
}

fn send_verdict(mut user: &UnixStream, verdict: bool) {
    let _ = user.write_all(format!("{VERDICT}{verdict}\n").as_bytes());
}
