//! The process of a command that carries standard streams to its nodes, from its start to its end.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Once, OnceLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use evenbeat_core::failure::printable;
use evenbeat_runtime::cores;
use evenbeat_runtime::tunnel::Tunnel;
use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpid, getppid, kill_process_group,
    set_parent_process_death_signal, waitid,
};

use super::Wish;
use super::messages::{self, ALIVE, ALIVE_EVERY, FAILED, Line};
use super::terminal::{Loan, group_of};
use crate::command::spawn;

/// How often a wait looks for reasons to stop.
const POLL: Duration = Duration::from_millis(50);
/// A command that has said nothing for this long is remarked on. It is waited for without limit.
const REMARK_TIME: Duration = Duration::from_secs(10);
/// The time for each later step, of which testing many GPUs is the longest.
const STEP_TIME: Duration = Duration::from_secs(300);
/// How long a command that is ending may be silent. A server that is writing its stores is not.
const SILENCE: Duration = Duration::from_secs(10);
/// How long it may take in all.
const CLOSE_TIME: Duration = Duration::from_secs(600);
/// How long the rest of its output is waited for, and how long it has to obey a signal.
const LAST_WORDS_TIME: Duration = Duration::from_secs(2);
/// The most lines that are held, of the nodes' and of other output. Then the oldest go.
const LINES: (usize, usize) = (256, 5);
/// A longer line of its standard error is shown as several.
const LINE_BYTES: u64 = 4096;

/// The process that the user has started and is waiting for.
#[derive(Clone, Copy)]
pub enum Caller {
    This,
    Parent(Pid),
}

pub struct Carrier {
    /// What the user calls the far end, and the command.
    name: String,
    program: String,
    caller: Caller,
    /// It is never waited for, so this stays its ID and that of its group.
    process: Pid,
    tunnel: Arc<Tunnel>,
    ended: Arc<OnceLock<String>>,
    state: Mutex<State>,
    changed: Condvar,
    is_given_up: AtomicBool,
    ending: Once,
}

#[derive(Default)]
struct State {
    lines: VecDeque<Line>,
    /// The latest other output, which may say why no shell started.
    noise: VecDeque<String>,
    /// When a node last spoke.
    heard: Option<Instant>,
    has_complained: bool,
    was_signalled: bool,
    is_stopped: bool,
    is_serving: bool,
    is_closed: bool,
    /// Its output streams that have ended.
    drained: u8,
}

impl Carrier {
    pub fn start(wish: &Wish, caller: Caller) -> Result<Arc<Self>> {
        let wish = (wish.name.clone(), wish.target.program(), wish.target.command());
        let (sender, started) = mpsc::channel();
        // The command is told to end when the thread that started it does.
        spawn(move || {
            let carrier = Self::spawn(wish, caller);
            let watched = carrier.as_ref().ok().cloned();
            let _ = sender.send(carrier);
            watched.inspect(|carrier| carrier.watch());
        })?;
        started.recv()?
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// How it has ended, once it has.
    pub fn ended(&self) -> Arc<OnceLock<String>> {
        Arc::clone(&self.ended)
    }

    /// An address that leads through it to a node's server.
    pub fn listen(&self, node: usize) -> Result<SocketAddr> {
        self.tunnel.listen(node as u8).context("cannot listen on loopback")
    }

    pub fn tell(self: &Arc<Self>, node: usize, verb: &str, rest: &str) -> Result<()> {
        let line = messages::line(node, verb, rest);
        self.write(move |tunnel| tunnel.write(line.as_bytes()))
    }

    /// Takes as long as the link needs, unless it is given up. A write itself fails only if the command
    /// has ended, which the next wait explains.
    pub fn write(
        self: &Arc<Self>,
        write: impl FnOnce(&Tunnel) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let tunnel = Arc::clone(&self.tunnel);
        let (sender, written) = mpsc::channel();
        spawn(move || sender.send(write(&tunnel)))?;
        while written.recv_timeout(POLL).is_err() && self.ended.get().is_none() {
            self.check_wanted()?;
        }
        Ok(())
    }

    /// From now on, tells the servers at fixed times that their client is there.
    pub fn keep_alive(&self) -> Result<()> {
        let tunnel = Arc::clone(&self.tunnel);
        let line = messages::line(0, ALIVE, "");
        let mut due = Instant::now();
        spawn(move || {
            cores::become_carrier();
            while tunnel.write(line.as_bytes()).is_ok() {
                due += ALIVE_EVERY;
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
            }
        })
        .map(drop)
    }

    /// Waits through any login and any queue, for the first line of any node.
    pub fn await_first(&self) -> Result<Line> {
        let job = match self.caller {
            Caller::This => group_of(getpid()),
            Caller::Parent(parent) => group_of(parent),
        };
        let mut loan = None;
        let mut remark = Some(Instant::now() + REMARK_TIME);
        loop {
            if let Some(line) = self.poll().map_err(|error| self.explain_start(error))? {
                return Ok(line);
            }
            let is_stopped = self.state().is_stopped;
            if is_stopped {
                loan = loan.filter(Loan::stands).or_else(|| Loan::new(job?, self.process));
            }
            if is_stopped && loan.is_some() {
                self.state().is_stopped = false;
                self.signal(Signal::CONT);
            }
            if remark.take_if(|&mut at| at < Instant::now()).is_some() && loan.is_none() {
                match is_stopped {
                    true => say!(
                        "`{}` needs the terminal, so this waits for the foreground",
                        self.program
                    ),
                    false if self.state().has_complained => {}
                    false => say!("still waiting for `{}`; Ctrl-C gives up", self.program),
                }
            }
        }
    }

    /// Gives the rest of each node's line with a verb. `doing` is what they do before they say it.
    pub fn hear_from_all(&self, nodes: usize, verb: &str, doing: &str) -> Result<Vec<String>> {
        self.hear_from_rest(None, nodes, verb, doing)
    }

    /// The same, if a line has been taken already.
    pub fn hear_from_rest(
        &self,
        mut line: Option<Line>,
        nodes: usize,
        verb: &str,
        doing: &str,
    ) -> Result<Vec<String>> {
        let mut heard = vec![None; nodes];
        let deadline = Instant::now() + STEP_TIME;
        loop {
            if let Some(line) = line {
                let place = heard.get_mut(line.node).filter(|it| line.verb == verb && it.is_none());
                *place.context("its nodes do not number themselves, as those of srun do")? =
                    Some(line.rest);
            }
            if heard.iter().all(Option::is_some) {
                self.state().is_serving = verb == messages::OFFER;
                return Ok(heard.into_iter().flatten().collect());
            }
            ensure!(Instant::now() < deadline, "in {STEP_TIME:?} it did not {doing}");
            line = self.poll().map_err(|error| match error.is::<Ended>() {
                true => anyhow!("{error}, and did not {doing}"),
                false => error,
            })?;
        }
    }

    /// Makes any wait fail.
    pub fn give_up(&self) {
        self.is_given_up.store(true, Relaxed);
    }

    /// Ends its input, at which its servers end. It waits for that, for as long as one shows signs of
    /// life, and then ends the command. A second call waits for the first.
    pub fn end(&self) {
        self.ending.call_once(|| {
            self.state().is_closed = true;
            self.tunnel.close();
            self.await_servers();
            self.kill();
        });
    }

    fn await_servers(&self) {
        let began = Instant::now();
        // The caller of a lasting session went long ago.
        let had_caller = !self.is_abandoned();
        for limit in [SILENCE + LAST_WORDS_TIME, CLOSE_TIME] {
            // With no shell yet, nothing reads its input. It may be in a queue.
            self.wait_while(|state| {
                state.heard.is_some_and(|at| at.max(began).elapsed() < SILENCE)
                    && began.elapsed() < limit
                    && !(had_caller && self.is_abandoned())
            });
            if began.elapsed() < limit {
                return;
            } else if limit < CLOSE_TIME {
                say!(
                    "{}: waiting for the server to clear its GPUs and write its stores",
                    self.name
                );
            }
        }
    }

    fn kill(&self) {
        for signal in [Signal::TERM, Signal::KILL] {
            if self.ended.get().is_none() {
                self.signal(signal);
                self.signal(Signal::CONT);
                let sent = Instant::now();
                self.wait_while(|_| sent.elapsed() < LAST_WORDS_TIME);
            }
        }
    }

    fn spawn(
        (name, program, mut command): (String, String, Command),
        caller: Caller,
    ) -> Result<Arc<Self>> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // SAFETY: it makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        let child = command.process_group(0).spawn();
        let child = child.with_context(|| format!("cannot run `{program}`"))?;
        let process = Pid::from_child(&child);
        cores::add_carrier(process);
        let Child { stdin: Some(input), stdout: Some(output), stderr: Some(errors), .. } = child
        else {
            unreachable!("all three are pipes")
        };
        let (ended, state, changed, is_given_up) = Default::default();
        let tunnel = Tunnel::new(input.into());
        let carrier = Self {
            name,
            program,
            caller,
            process,
            tunnel,
            ended,
            state,
            changed,
            is_given_up,
            ending: Once::new(),
        };
        let carrier = Arc::new(carrier);
        let this = Arc::clone(&carrier);
        spawn(move || {
            this.tunnel.read(output, |line| this.change(|state| state.note(line)));
            this.change(|state| state.drained += 1);
        })?;
        let this = Arc::clone(&carrier);
        spawn(move || {
            this.show(errors);
            this.change(|state| state.drained += 1);
        })?;
        Ok(carrier)
    }

    /// Notes each time that it is stopped, and then how it has ended.
    fn watch(&self) {
        let id = || WaitId::Pid(self.process);
        let how = loop {
            let options = WaitIdOptions::EXITED | WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT;
            match waitid(id(), options) {
                Err(Errno::INTR) => {}
                Ok(Some(status)) if status.stopped() => {
                    let _ = waitid(id(), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG);
                    self.change(|state| state.is_stopped = true);
                }
                Ok(Some(status)) => match (status.exit_status(), status.terminating_signal()) {
                    (Some(code), _) => break format!("exited with status {code}"),
                    (_, signal) => {
                        self.state().was_signalled = true;
                        break format!("was ended by signal {}", signal.unwrap_or(0));
                    }
                },
                _ => break "has ended".into(),
            }
        };
        let began = Instant::now();
        self.wait_while(|state| state.drained < 2 && began.elapsed() < LAST_WORDS_TIME / 2);
        let how = format!("`{}` {how}", self.program);
        self.change(|state| {
            if state.is_serving && !state.is_closed {
                say!("warning: {}: {how} before the session's end", self.name);
            }
            self.ended.get_or_init(|| how);
        });
    }

    /// Passes on the command's own messages, and its servers'.
    fn show(&self, errors: impl Read) {
        let mut errors = BufReader::new(errors);
        let mut line = Vec::new();
        while let Ok(1..) = (&mut errors).take(LINE_BYTES).read_until(b'\n', &mut line) {
            let words = printable(&String::from_utf8_lossy(&line));
            let words = words.trim().trim_start_matches("evenbeat: ");
            if !words.is_empty() {
                let name = format!("{}: ", self.name);
                say!("{name}{}", words.strip_prefix(&name).unwrap_or(words));
                self.state().has_complained = true;
            }
            line.clear();
        }
    }

    fn is_abandoned(&self) -> bool {
        matches!(self.caller, Caller::Parent(parent) if getppid() != Some(parent))
    }

    fn check_wanted(&self) -> Result<()> {
        ensure!(!self.is_abandoned() && !self.is_given_up.load(Relaxed), "it was given up");
        Ok(())
    }

    /// Waits a little for a node's line.
    fn poll(&self) -> Result<Option<Line>> {
        self.check_wanted()?;
        let mut state = self.state();
        match (state.lines.pop_front(), self.ended.get()) {
            (Some(line), _) if line.verb == FAILED => bail!("{}", printable(&line.rest)),
            (Some(line), _) => return Ok(Some(line)),
            (None, Some(how)) => bail!(Ended(how.clone())),
            (None, None) => drop(self.changed.wait_timeout(state, POLL)),
        }
        Ok(None)
    }

    fn explain_start(&self, error: anyhow::Error) -> anyhow::Error {
        if !error.is::<Ended>() {
            return error;
        }
        let state = self.state();
        state.noise.iter().for_each(|line| say!("{}: {line}", self.name));
        match state.has_complained || !state.noise.is_empty() || state.was_signalled {
            true => anyhow!("{error}, and started no shell there"),
            false => anyhow!(
                "{error}, and started no shell there; it must run its last argument, and pass on \
                 standard input and output"
            ),
        }
    }

    /// Or until it has ended.
    fn wait_while(&self, condition: impl Fn(&State) -> bool) {
        let mut state = self.state();
        while condition(&state) && self.ended.get().is_none() {
            state = self.changed.wait_timeout(state, POLL).expect("no holder panics").0;
        }
    }

    fn signal(&self, signal: Signal) {
        let _ = kill_process_group(self.process, signal);
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) {
        change(&mut self.state());
        self.changed.notify_all();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Ended(String);

impl State {
    fn note(&mut self, line: &[u8]) {
        fn hold<T>(held: &mut VecDeque<T>, most: usize, new: T) {
            held.drain(..(held.len() + 1).saturating_sub(most));
            held.push_back(new);
        }
        match messages::parse(line) {
            Some(line) => {
                self.heard = Some(Instant::now());
                hold(&mut self.lines, LINES.0, line);
            }
            None if line.trim_ascii().is_empty() => {}
            None => hold(&mut self.noise, LINES.1, printable(&String::from_utf8_lossy(line))),
        }
    }
}
