//! `evenbeat run`: starts or joins a session, starts a program, and stands between the program and its user
//! until both have ended.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evenbeat_guest::TRACE_VARIABLE;
use evenbeat_ipc::{SESSION_VARIABLE, ulimit};
use rustix::process::{Pid, Signal, getpid, kill_process};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::daemon::Args;
use super::lasting::Name;
use super::lasting::control::Request;
use super::launch::group_of;
use super::local::show_all_gpus;
use super::progress::Terminal;
use super::run_messages::{Begun, READY, RunMessage, VERDICT};
use super::trace::TraceFile;

/// The exit statuses that are not the program's, as `env` has them.
pub const FAILED: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Signals that would end this process, and with it the schedule. They go to the program instead.
const PASSED_ON: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// `si_code` of a signal from the terminal.
const SI_KERNEL: i32 = 0x80;
/// A Ctrl-C this long before the program's end is taken to have caused it, and counts as the first.
const RECENT: Duration = Duration::from_secs(2);

type Signals = SignalsInfo<WithRawSiginfo>;

pub fn main(args: &Args) -> Result<ExitCode> {
    args.session.route.require_keys();
    let trace = args.trace.as_deref().map(TraceFile::create).transpose()?;
    let started = match &args.lasting {
        Some(name) => Daemon::join(name, &args.program)?,
        None => Daemon::start("daemon").context("cannot start the session's process")?,
    };
    let Some((mut daemon, Begun { address, gpus, applied })) = started else {
        return Ok(FAILED.into());
    };
    let mut command = Command::new(&args.program[0]);
    command.args(&args.program[1..]).env(SESSION_VARIABLE, address);
    match &trace {
        Some(trace) => command.env(TRACE_VARIABLE, &trace.path),
        None => command.env_remove(TRACE_VARIABLE),
    };
    show_all_gpus(&mut command, gpus.len(), &applied);
    let library = crate::guest_library::inject(&mut command, &gpus)?;
    daemon.name_libraries(library.folder());
    // A signal may come as soon as the program runs. Those that are ignored cannot end this process,
    // and get their handlers only once the program has inherited that.
    let (ignored, caught): (Vec<_>, Vec<_>) =
        PASSED_ON.into_iter().chain([SIGCHLD]).partition(is_ignored());
    let mut signals = Signals::new(caught)?;
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            say!("error: cannot run {}: {}", args.program[0].display(), ulimit::blame(&error));
            return Ok(if error.kind() == io::ErrorKind::NotFound {
                NOT_FOUND
            } else {
                NOT_EXECUTABLE
            }
            .into());
        }
    };
    daemon.name_program(child.id());
    ignored.into_iter().try_for_each(|signal| signals.add_signal(signal))?;
    let (status, interrupted) = await_program(&mut child, &mut signals)?;
    daemon.send(if status.success() {
        RunMessage::ProgramSucceeded
    } else {
        RunMessage::ProgramFailed
    });
    let stands = await_session(&mut daemon, &mut signals, interrupted)?;
    drop((daemon, library, trace));
    if let Some(signal) = status.signal() {
        // The program has left any core file that is wanted.
        super::forbid_core_files();
        let _ = signal_hook::low_level::emulate_default_handler(signal);
        return Ok((128 + signal as u8).into());
    }
    Ok(if status.success() && !stands { FAILED } else { status.code().unwrap_or(0) as u8 }.into())
}

/// Tells which signals this process ignores. If that is unknown, any may be.
fn is_ignored() -> impl Fn(&i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(u64::MAX);
    move |signal| mask >> (signal - 1) & 1 == 1
}

/// Passes signals on. Also says whether a Ctrl-C ended the program.
fn await_program(child: &mut Child, signals: &mut Signals) -> Result<(ExitStatus, bool)> {
    let mut interrupted = None::<Instant>;
    loop {
        let status = child.try_wait()?;
        let received = if status.is_some() { signals.pending() } else { signals.wait() };
        for info in received.filter(|info| info.si_signo != SIGCHLD) {
            interrupted = (info.si_signo == SIGINT).then(Instant::now).or(interrupted);
            // The terminal's keys reach the program too, but a hangup may reach only us.
            let is_ours_alone =
                info.si_code != SI_KERNEL || matches!(info.si_signo, SIGHUP | SIGALRM);
            let is_ours_alone = is_ours_alone && !is_from_jupyter(&info, child);
            if let Some(signal) =
                Signal::from_named_raw(info.si_signo).filter(|_| is_ours_alone && status.is_none())
            {
                let _ = kill_process(Pid::from_child(child), signal);
            }
        }
        if let Some(status) = status {
            return Ok((status, interrupted.is_some_and(|at| at.elapsed() < RECENT)));
        }
    }
}

/// Jupyter signals a kernel's whole process group, and a second interrupt would break into the first.
fn is_from_jupyter(info: &libc::siginfo_t, program: &Child) -> bool {
    let jupyter = std::env::var("JPY_PARENT_PID").ok().and_then(|pid| pid.parse().ok());
    // SAFETY: a signal from `kill` has that field.
    let sender = (info.si_code == libc::SI_USER).then(|| unsafe { info.si_pid() });
    sender.is_some() && sender == jupyter && group_of(Pid::from_child(program)) == Some(getpid())
}

/// Waits out the padding, or in a lasting session the program's last work. Says whether an exit of 0 stands.
fn await_session(
    daemon: &mut Daemon,
    signals: &mut Signals,
    mut interrupted: bool,
) -> Result<bool> {
    loop {
        if let Some(stands) = daemon.try_wait()? {
            return Ok(stands);
        }
        for signal in signals.wait().map(|info| info.si_signo).filter(|&signal| signal != SIGCHLD) {
            let is_second = signal == SIGINT && std::mem::replace(&mut interrupted, true);
            let how = if interrupted { "once more" } else { "twice" };
            if daemon.process.is_none() && is_second {
                say!("error: the work that the program left on the GPU was not waited for");
                return Ok(false);
            } else if daemon.process.is_none() {
                say!(
                    "waiting for the program's last work, in case it faults; to stop, press Ctrl-C {how}"
                );
            } else if is_second {
                say!(
                    "warning: cutting the padding short, which shows about when the program ended"
                );
                daemon.send(RunMessage::CutShort);
            } else {
                say!("padding hides when the program ended; to cut it short, press Ctrl-C {how}");
            }
        }
    }
}

/// A daemon that ends in any other way has said why.
fn tell_if_killed(daemon: ExitStatus) {
    if daemon.signal().is_some() {
        say!("error: {}", ulimit::blame(format_args!("the session's process died ({daemon})")));
    }
}

/// The process that holds the session. Dropping this ends the session, or leaves it if it is a lasting
/// one, and passes the rest of the daemon's output on.
pub struct Daemon {
    /// `None` for a lasting session.
    process: Option<Child>,
    socket: UnixStream,
    echo: Option<JoinHandle<()>>,
    /// Once its lines have ended: its verdict, if it gave one.
    verdict: Arc<OnceLock<Option<bool>>>,
}

impl Daemon {
    /// Starts a subcommand with this command's arguments. Returns once the session has begun, or with
    /// nothing once the daemon has said why it could not.
    pub fn start(subcommand: &str) -> Result<Option<(Self, Begun)>> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = super::myself(subcommand);
        command.args(std::env::args_os().skip(2)).process_group(0);
        let process = command
            .stdout(OwnedFd::from(theirs.try_clone()?))
            .stderr(OwnedFd::from(theirs))
            .spawn()?;
        drop(command);
        Self { process: Some(process), socket, echo: None, verdict: Arc::default() }.await_start()
    }

    /// Lets the daemon go on without this process.
    pub fn leave(mut self) {
        self.process = None;
    }

    /// As `start`, for a lasting session.
    fn join(name: &Name, program: &[OsString]) -> Result<Option<(Self, Begun)>> {
        let socket = Request::run(program).send(name)?;
        Self { process: None, socket, echo: None, verdict: Arc::default() }.await_start()
    }

    fn await_start(mut self) -> Result<Option<(Self, Begun)>> {
        let mut lines = BufReader::new(self.socket.try_clone()?).lines().map_while(Result::ok);
        let mut terminal = Terminal::new();
        let verdict = Arc::clone(&self.verdict);
        let mut echo = move |line: String| match line.strip_prefix(VERDICT) {
            Some(word) => _ = verdict.set(word.parse().ok()),
            None => terminal.echo(&line),
        };
        while let Some(line) = lines.next() {
            if let Some(begun) = line.strip_prefix(READY) {
                let verdict = Arc::clone(&self.verdict);
                self.echo = Some(super::spawn(move || {
                    lines.for_each(echo);
                    let _ = verdict.set(None);
                    // The main thread waits for signals.
                    let _ = signal_hook::low_level::raise(SIGCHLD);
                })?);
                return Ok(Some((self, serde_json::from_str(begun)?)));
            }
            echo(line);
        }
        let _ = self.verdict.set(None);
        self.process.as_mut().map(Child::wait).transpose()?;
        self.try_wait().map(|_| None)
    }

    /// Says whether an exit of 0 stands, once the daemon has no more to do with the program.
    fn try_wait(&mut self) -> Result<Option<bool>> {
        let Some(process) = &mut self.process else {
            if self.verdict.get() == Some(&None) {
                say!("error: the session's process died");
            }
            return Ok(self.verdict.get().map(|verdict| *verdict == Some(true)));
        };
        Ok(process.try_wait()?.inspect(|&status| tell_if_killed(status)).map(|it| it.success()))
    }

    fn name_libraries(&mut self, folder: &Path) {
        let path = folder.as_os_str().as_encoded_bytes();
        if let Ok(len) = u16::try_from(path.len()) {
            self.send(RunMessage::Libraries);
            let _ = self.socket.write_all(&[&len.to_le_bytes(), path].concat());
        }
    }

    fn name_program(&mut self, id: u32) {
        self.send(RunMessage::ProgramStarted);
        let _ = self.socket.write_all(&id.to_le_bytes());
    }

    fn send(&mut self, message: RunMessage) {
        let _ = self.socket.write_all(&[message as u8]);
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.send(RunMessage::CutShort);
        let _ = self.process.as_mut().map(Child::wait);
        let _ = self.echo.take().map(JoinHandle::join);
    }
}
