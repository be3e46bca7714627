//! `evenbeat hold`: the process in which `run` keeps its session. Not for users.
//!
//! It has a process group of its own, so the schedule goes on while the program's job is stopped,
//! by Ctrl-Z or by a read from the background. Its standard output and error are a socket to `run`,
//! which passes its words on and sends it [`Order`]s.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenbeat::{Mode, PublicKey, SecretKey};
use evenbeat_backend_sim::Arch;
use evenbeat_core::device::Direction;
use evenbeat_core::failure::Failure;
use evenbeat_core::length::Length;
use evenbeat_core::limits::GPUS;
use evenbeat_core::schedule::parse_duration;
use evenbeat_core::terms::Terms;
use evenbeat_ipc::Listener;
use evenbeat_runtime::client::{Remote, Session};
use evenbeat_runtime::{HandshakeError, load_schedule, random};

use super::backend::{Backend, GpuArgs};
use super::local::LocalServer;

/// Starts the line that says that the session has begun. The name to attach to follows.
pub const READY: &str = "ready ";

/// A larger program is not searched for the targets that it carries.
const SEARCHED_BYTES: u64 = 1 << 30;
/// How often to look for a failure that leaves the schedule running.
const GLANCE: Duration = Duration::from_millis(100);

/// One byte from `run`. Closing the socket cuts the session short too.
pub enum Order {
    ProgramEnded = 1,
    CutShort = 2,
}

enum Event {
    Order(Order),
    SessionEnded(Result<(), Failure>),
}

#[derive(clap::Args)]
pub struct Args {
    /// The server or relay to use; repeat it for more [default: a server of its own, on loopback]
    #[arg(long, value_name = "ADDR", requires_all = ["key", "server_key"])]
    server: Vec<String>,
    /// This client's secret key, from `evenbeat keygen`
    #[arg(long, value_name = "FILE", requires = "server")]
    key: Option<PathBuf>,
    /// The server's public key; one for each --server, in order, or one for all
    #[arg(long, value_name = "PUBLIC", requires = "server")]
    server_key: Vec<PublicKey>,
    /// How much to hide: baseline, batched, managed or encrypted
    #[arg(long, default_value_t)]
    mode: Mode,
    /// A preset (wan, lan, max, paper) or a TOML file
    #[arg(long, value_name = "NAME|FILE", default_value = "wan")]
    schedule: PathBuf,
    /// End the session at exactly this length [default: at the next step of the ladder]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// The number of GPUs, on each server
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=i64::from(GPUS)))]
    gpus: u8,
    #[command(flatten)]
    gpu: GpuArgs,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub program: Vec<OsString>,
}

/// Fails if no session could be had, or if its link broke.
pub fn main(args: &Args) -> Result<ExitCode> {
    super::forbid_core_files();

    let schedule = load_schedule(&args.schedule).map_err(anyhow::Error::msg)?;
    let length = args.duration.map_or(Length::Ladder, Length::Fixed);
    let terms = Terms { mode: args.mode, schedule, length, gpus: args.gpus, ..Terms::default() };
    terms.check().map_err(anyhow::Error::msg)?;
    let name = format!("evenbeat-{:032x}", u128::from_le_bytes(random()));
    let listener = Listener::bind(&name).context("cannot make the session's socket")?;
    let mut socket = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);

    let (session, _local) = connect(args, &args.program[0], terms)?;
    let _ = socket.write_all(format!("{READY}{name}\n").as_bytes());
    let (admitting, waiting, (ordered, events)) =
        (session.clone(), session.clone(), mpsc::sync_channel(1));
    let ended = ordered.clone();
    std::thread::spawn(move || ended.send(Event::SessionEnded(waiting.wait())));
    std::thread::spawn(move || {
        let mut order = [0];
        while socket.read_exact(&mut order).is_ok() && order == [Order::ProgramEnded as u8] {
            ordered.send(Event::Order(Order::ProgramEnded))?;
        }
        ordered.send(Event::Order(Order::CutShort))
    });
    std::thread::spawn(move || {
        loop {
            if let Err(error) = listener.accept().and_then(|socket| admitting.admit(socket)) {
                say!("warning: a process could not join the session: {error}");
                std::thread::sleep(GLANCE);
            }
        }
    });
    Ok(follow(&session, &events))
}

/// Tells the user what becomes of the session, until both it and the program have ended.
fn follow(session: &Session, events: &mpsc::Receiver<Event>) -> ExitCode {
    let (mut running, mut cut, mut link_broke, mut told) = (true, false, None, Vec::new());
    while running || link_broke.is_none() {
        let event = events.recv_timeout(GLANCE);
        let mut failures = vec![session.failure().filter(|_| running)];
        match event {
            Ok(Event::Order(Order::ProgramEnded)) => {
                running = false;
                let left = session.program_ended();
                if link_broke.is_none() && !left.is_zero() {
                    say!("the program has ended; padding goes on for {:.1} s", left.as_secs_f64());
                }
            }
            Ok(Event::Order(Order::CutShort)) => {
                (running, cut) = (false, true);
                session.cut_short();
            }
            Ok(Event::SessionEnded(outcome)) => {
                link_broke = Some(outcome.is_err() && !cut);
                failures.push(outcome.err().filter(|_| !cut));
            }
            Err(_) => {}
        }
        for failure in failures.into_iter().flatten() {
            if !told.contains(&failure) {
                say!("error: {failure}");
                told.push(failure);
            }
        }
    }
    u8::from(link_broke == Some(true)).into()
}

/// What an observer or the server can see in a mode that is not `encrypted`.
pub fn exposure(mode: Mode) -> &'static str {
    if mode.is_padded() {
        "the server's CPU sees the data"
    } else {
        "sizes and times show, and the server's CPU sees the data"
    }
}

fn connect(args: &Args, program: &OsStr, terms: Terms) -> Result<(Session, Option<LocalServer>)> {
    if let Some(key) = &args.key {
        return Ok((connect_to_servers(args, &SecretKey::load(key)?, terms)?, None));
    }
    let mut gpu = args.gpu.clone().choose();
    if gpu.backend() == Backend::Sim {
        gpu.sim_arch = gpu.sim_arch.or_else(|| carried_arch(program));
    }
    let local = LocalServer::with_gpus(gpu, terms.gpus.into(), &[terms.mode])?;
    describe(&terms, 1);
    let session = Session::connect(local.address, &local.client_key, local.server_key, terms);
    let session = session.map_err(|error| match error {
        HandshakeError::Refused(reason) => anyhow::Error::msg(reason),
        error => error.into(),
    })?;
    Ok((session, Some(local)))
}

fn connect_to_servers(args: &Args, key: &SecretKey, terms: Terms) -> Result<Session> {
    let (names, keys) = (&args.server, &args.server_key);
    ensure!(
        [1, names.len()].contains(&keys.len()),
        "give one --server-key for each --server, or one for all"
    );
    if args.gpu != GpuArgs::default() {
        say!(
            "warning: --backend, --devices, --arena and --sim-* have no effect here: the server sets them"
        );
    }
    describe(&terms, names.len());
    let find =
        |(name, key): (&String, &PublicKey)| Remote::find(name, *key).with_context(|| name.clone());
    let servers = names.iter().zip(keys.iter().cycle()).map(find).collect::<Result<Vec<_>>>()?;
    Session::connect_all(&servers, key, terms).map_err(|(server, error)| {
        let why = match error {
            HandshakeError::WrongKey => {
                "wrong key: the server's key is not the one in --server-key".into()
            }
            HandshakeError::KeyNotAccepted => {
                format!("wrong key: the server does not allow {}", key.public())
            }
            error => error.to_string(),
        };
        anyhow::Error::msg(server.map_or(why.clone(), |server| format!("{}: {why}", names[server])))
    })
}

fn describe(terms: &Terms, servers: usize) {
    if terms.mode != Mode::Encrypted {
        say!("warning: in `{}` mode {}", terms.mode, exposure(terms.mode));
    }
    if terms.mode.is_padded() {
        let gpus = servers * usize::from(terms.gpus);
        let [up, down] = [Direction::Up, Direction::Down]
            .map(|direction| terms.schedule.bytes_per_second(direction) * gpus as f64);
        let (megabits, hourly) = (|rate: f64| rate * 8e-6, (up + down) * 3600e-9);
        say!(
            "the schedule sends {:.1} Mb/s up and {:.1} Mb/s down, {hourly:.1} GB an hour",
            megabits(up),
            megabits(down)
        );
    }
}

/// A target of the simulator's that the program has code for.
fn carried_arch(program: &OsStr) -> Option<Arch> {
    let path = match program.as_encoded_bytes().contains(&b'/') {
        true => program.into(),
        false => std::env::split_paths(&std::env::var_os("PATH")?)
            .map(|folder| folder.join(program))
            .find(|path| path.is_file())?,
    };
    let is_small = |path: &Path| {
        path.metadata().is_ok_and(|file| file.is_file() && file.len() <= SEARCHED_BYTES)
    };
    let bytes = is_small(&path).then(|| std::fs::read(&path))?.ok()?;
    Arch::running(&evenbeat_codeobj::host_targets(&bytes).ok()?)
}
