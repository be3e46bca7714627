//! Stands between a program and its user until both it and the session have ended.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode, ExitStatus};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::Result;
use evenbeat_core::failure::Failure;
use evenbeat_runtime::client::Session;
use rustix::process::{DumpableBehavior, Pid, Signal, kill_process, set_dumpable_behavior};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::run::FAILED;

/// Signals that would end this process, and with it the schedule. They go to the program instead.
const PASSED_ON: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// `si_code` of a signal from the terminal, which the program has had too.
const SI_KERNEL: i32 = 0x80;
/// A Ctrl-C this long before the program's end is taken to have caused it, and counts as the first.
const RECENT: Duration = Duration::from_secs(2);
/// How often to look for a failure that leaves the schedule running.
const GLANCE: Duration = Duration::from_millis(100);

/// How a run ended.
pub struct Ending {
    program: ExitStatus,
    link_broke: bool,
}

impl Ending {
    /// Ends as the program did. Its success does not hide a link that broke.
    pub fn into_exit_code(self) -> ExitCode {
        if let Some(signal) = self.program.signal() {
            // The program has left any core file that is wanted, and ours would hold keys.
            let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
            let _ = signal_hook::low_level::emulate_default_handler(signal);
            return (128 + signal as u8).into();
        }
        if self.program.success() && self.link_broke {
            FAILED
        } else {
            self.program.code().unwrap_or(0) as u8
        }
        .into()
    }
}

enum Event {
    Signal { number: i32, from_terminal: bool },
    SessionEnded(Result<(), Failure>),
}

/// The child is already running, so it has the signal dispositions that this process was given.
pub fn supervise(session: &Session, mut child: Child, padded: bool) -> Result<Ending> {
    let events = listen(session)?;
    let (mut program, mut link, mut told) = (None, None, Vec::new());
    let (mut interrupted, mut cut) = (None::<Instant>, false);
    loop {
        if program.is_none() {
            program = child.try_wait()?;
            tell_failure(session.failure(), &mut told);
            if program.is_some() && link.is_none() {
                interrupted = interrupted.filter(|at| at.elapsed() < RECENT);
                let left = session.program_ended();
                if padded && !left.is_zero() {
                    say!("the program has ended; padding goes on for {:.1} s", left.as_secs_f64());
                }
            }
        }
        if let (Some(program), Some(link_broke)) = (program, link) {
            return Ok(Ending { program, link_broke });
        }
        match events.recv_timeout(GLANCE) {
            Ok(Event::SessionEnded(outcome)) => {
                link = Some(outcome.is_err() && !cut);
                tell_failure(outcome.err().filter(|_| !cut), &mut told);
            }
            Ok(Event::Signal { number: SIGCHLD, .. }) | Err(_) => {}
            Ok(Event::Signal { number, from_terminal }) if program.is_none() => {
                interrupted = (number == SIGINT).then(Instant::now).or(interrupted);
                // A hangup reaches only the leader of the terminal's session.
                if let Some(signal) =
                    Signal::from_named_raw(number).filter(|_| !from_terminal || number == SIGHUP)
                {
                    let _ = kill_process(Pid::from_child(&child), signal);
                }
            }
            Ok(Event::Signal { number: SIGINT, .. }) if interrupted.is_some() => {
                say!(
                    "warning: cutting the padding short, which shows about when the program ended"
                );
                session.cut_short();
                cut = true;
            }
            Ok(Event::Signal { number, .. }) => {
                interrupted = (number == SIGINT).then(Instant::now).or(interrupted);
                let how = if interrupted.is_some() { "once more" } else { "twice" };
                say!("padding hides when the program ended; to cut it short, press Ctrl-C {how}");
            }
        }
    }
}

fn listen(session: &Session) -> Result<mpsc::Receiver<Event>> {
    let (sender, events) = mpsc::sync_channel(16);
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(PASSED_ON.into_iter().chain([SIGCHLD]))?;
    let (session, ended) = (session.clone(), sender.clone());
    std::thread::spawn(move || ended.send(Event::SessionEnded(session.wait())));
    std::thread::spawn(move || {
        signals.forever().try_for_each(|info| {
            sender.send(Event::Signal {
                number: info.si_signo,
                from_terminal: info.si_code == SI_KERNEL,
            })
        })
    });
    Ok(events)
}

fn tell_failure(failure: Option<Failure>, told: &mut Vec<Failure>) {
    if let Some(failure) = failure.filter(|failure| !told.contains(failure)) {
        say!("error: {failure}");
        told.push(failure);
    }
}
