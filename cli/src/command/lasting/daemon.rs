//! `evenbeat lasting-daemon`: the process that holds a lasting session. Not for users.
//!
//! It starts as `run`'s [daemon](crate::command::daemon) does, with a socket to `up`. Once the session
//! has begun it keeps nothing of `up`'s: no terminal, no socket and no other open file.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use evenbeat_core::failure::printable;
use evenbeat_core::length::Length;
use evenbeat_ipc::{Listener, ulimit, wait_for_close};
use evenbeat_runtime::client::Session;
use rustix::io::{FdFlags, fcntl_setfd};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::control::report_from;
use super::entry::{Entry, Name, Place};
use super::host::{Fate, Host, Started, is_nearly_over};
use super::log::Log;
use super::report::{life_left, traffic};
use super::spoken;
use super::up::Args;
use crate::command::daemon::{Opened, new_address, open, prepare_process};
use crate::command::link_news::LinkNews;
use crate::command::run_messages::Begun;
use crate::command::spawn;
use crate::command::supervisor::leaks;
use crate::command::verdict::{POLL_INTERVAL, SHORT_POLL_INTERVAL, words_for};

/// A forgotten session costs no more than a working day.
const DEFAULT_LIFE: Duration = Duration::from_secs(8 * 3600);

pub fn main(args: &Args) -> Result<ExitCode> {
    let inherited = inherited_files();
    prepare_process()?;
    let up = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    let address = new_address();
    let place = Place::here(format!("{address}/control"));
    let control = Listener::bind(&place.address).context("cannot make the session's socket")?;
    let (entry, log) = match Entry::claim(&args.name, &place)? {
        Ok(claimed) => claimed,
        Err(other) => bail!("{}", why_taken(&args.name, &other)),
    };
    let (log, listening) = Log::start(log, &up)?;
    let host = Arc::new(Host::new(args.name.clone(), entry, log.clone()));
    let opened = match start(args, &host, (control, &address), &up) {
        Ok(opened) => opened,
        Err(error) => {
            let why = ulimit::blame(format_args!("{error:#}"));
            say!("error: {why}");
            log.flush();
            drop(listening);
            host.conclude(&format!("did not start: {}", printable(&why)), Vec::new(), false);
            return Ok(ExitCode::FAILURE);
        }
    };
    let (session, servers) = (opened.session.clone(), opened.servers.as_ref());
    let is_local = servers.is_none();
    let server = servers.map_or("its own".into(), |servers| servers.names.join(", "));
    let begun = Begun::new(address, &session, args.session.route.servers_choose());
    let mut news = opened.news();
    await_links(&session);
    news.poll(true);
    let begun =
        &host.begin(Started { session: session.clone(), begun, server, speed: opened.speed }).begun;
    if let Some(failure) = session.failure() {
        say!("error: {}", ulimit::blame(failure));
    } else {
        say!("{}", terms(&args.name, &session, is_local));
    }
    log.flush();
    drop((listening, inherited));
    // Nobody would know of a session whose `up` has gone.
    if session.failure().is_none() && begun.send(&up).is_err() {
        host.take_down(true);
    }
    let _ = up.shutdown(Shutdown::Both);
    drop(up);
    leave_terminal();

    watch(&session, &mut news, &host, &log);
    let is_down = host.fate().end.is_some();
    if let Some(failure) = host.wind_up(&session) {
        log.note(&format!("error: {failure}"));
    }
    let ended = session.wait();
    let Fate { is_cut, failure, .. } = host.fate();
    let outcome = failure.or(ended.err().filter(|_| !is_cut)).map_or(Ok(()), Err);
    news.conclude();
    let how = match &outcome {
        Err(failure) => format!("failed: {}", ulimit::blame(failure)),
        Ok(()) if is_down => "was taken down".into(),
        Ok(()) => format!("reached its longest length, {}", spoken(life(&session))),
    };
    let mut lines = leaks(&session, is_cut);
    lines.push(match outcome {
        Ok(()) => format!("the session `{}` has ended", args.name),
        Err(_) => format!("error: the session `{}` {how}", args.name),
    });
    // A server of its own now writes its stores, which the name's next session may want.
    drop(opened);
    host.conclude(&how, lines, outcome.is_ok());
    Ok(ExitCode::SUCCESS)
}

/// Answers commands and signals from now on, and opens the session.
fn start(
    args: &Args,
    host: &Arc<Host>,
    (control, address): (Listener, &str),
    up: &UnixStream,
) -> Result<Opened> {
    let parent = rustix::net::sockopt::socket_peercred(up)?.pid;
    let serving = Arc::clone(host);
    spawn(move || serving.serve(&control))?;
    let (watching, up) = (Arc::clone(host), up.try_clone()?);
    spawn(move || {
        wait_for_close(&up);
        watching.abandon_start(None);
    })?;
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let obeying = Arc::clone(host);
    spawn(move || {
        for (earlier, _) in signals.forever().filter(|&signal| signal != SIGHUP).enumerate() {
            obeying.take_down(earlier > 0);
        }
    })?;
    let opened = open(&args.session, None, Length::LadderUpTo(DEFAULT_LIFE), parent)?;
    opened.session.count_all_files();
    admit_monitors(&opened.session, address)?;
    Ok(opened)
}

/// Admits `evenbeat status` to the first run, which has no program.
fn admit_monitors(session: &Session, address: &str) -> Result<()> {
    let listener = Listener::bind(address).context("cannot make the session's socket")?;
    let session = session.clone();
    spawn(move || {
        loop {
            if listener.accept().and_then(|socket| session.admit(socket)).is_err() {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
    })?;
    Ok(())
}

/// Returns once there is something to say of every link, so that `up` can say it.
fn await_links(session: &Session) {
    while session.params().mode.pads_wire()
        && session.links().any(|link| link.is_none())
        && session.failure().is_none()
    {
        std::thread::sleep(SHORT_POLL_INTERVAL);
    }
}

/// Tells the commands what becomes of the link, until the session can do no more work.
fn watch(session: &Session, news: &mut LinkNews<'_>, host: &Host, log: &Log) {
    let run = session.first_run();
    let mut has_warned = false;
    while session.failure().is_none() {
        std::thread::sleep(POLL_INTERVAL);
        let is_down = host.fate().end.is_some();
        news.poll(!is_down);
        host.note_links(news.carried());
        while let Some(diagnostic) = run.diagnostic() {
            log.note(&words_for(&diagnostic));
        }
        if !is_down && is_nearly_over(session) && !std::mem::replace(&mut has_warned, true) {
            say!("warning: the session ends in {}", spoken(life_left(session)));
        }
    }
}

/// How long it can last, and the most that it can then have cost.
fn terms(name: &Name, session: &Session, is_local: bool) -> String {
    let params = session.params();
    let life = life(session);
    let end = match params.length {
        Length::Fixed(_) => format!("for exactly {}", spoken(life)),
        _ => format!("until `evenbeat down {name}`, for at most {}", spoken(life)),
    };
    let rates = params.ceiling();
    let bits = (rates.up.0 + rates.down.0) as f64 * session.links().len() as f64;
    let bytes = traffic(bits / 8.0 * life.as_secs_f64());
    let cost = match params.mode.pads_wire() && !is_local {
        true => format!(", in which it sends up to {bytes} both ways together"),
        false => String::new(),
    };
    format!("the session `{name}` is up {end}{cost}")
}

fn life(session: &Session) -> Duration {
    session.params().length.longest().unwrap_or_default()
}

fn why_taken(name: &Name, other: &Place) -> String {
    match report_from(name, other) {
        Ok(report) if report.state == "padding" => format!(
            "the last session named `{name}` goes on padding for {}; wait for it with `evenbeat down \
             {name}`, or choose another name",
            report.left
        ),
        Ok(report) => format!("a session named `{name}` is already {}", report.state),
        Err(error) => format!("the name is taken: {error:#}"),
    }
}

/// The files beyond the standard three that `up`'s caller left open. It may be waiting for one to close,
/// so no child gets them. They stay open until the session has begun, since a flag may name one.
fn inherited_files() -> Vec<OwnedFd> {
    let listed = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let numbers: Vec<i32> = listed.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    // The listing's own descriptor has been closed by now.
    let is_open = |number: &i32| std::fs::read_link(format!("/proc/self/fd/{number}")).is_ok();
    let own = |number| {
        // SAFETY: it is open, and this process has opened nothing yet, so nothing else owns it.
        let file = unsafe { OwnedFd::from_raw_fd(number) };
        let _ = fcntl_setfd(&file, FdFlags::CLOEXEC);
        file
    };
    numbers.into_iter().filter(|&number| number > 2).filter(is_open).map(own).collect()
}

/// It cannot start a session of its own instead, since `ssh` may first need that terminal for a prompt.
fn leave_terminal() {
    if let Ok(terminal) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/tty")
    {
        // SAFETY: this request takes no argument.
        unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
    }
    if let Ok(null) = File::open("/dev/null") {
        let _ = rustix::stdio::dup2_stdin(null);
    }
}
