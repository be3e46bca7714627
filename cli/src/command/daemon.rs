//! `evenbeat daemon`: the client daemon, the process in which `run` keeps its session. Not for users.
//!
//! It has a process group of its own, so the schedule goes on while the program's job is stopped,
//! by Ctrl-Z or by a read from the background. Its standard output and error are a socket to `run`,
//! which passes its output on and sends it [messages](super::run_messages).

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenbeat::Mode;
use evenbeat_backend_sim::Arch;
use evenbeat_core::length::Length;
use evenbeat_core::schedule::parse_duration;
use evenbeat_core::store::KeepName;
use evenbeat_ipc::{Listener, ulimit};
use evenbeat_runtime::client::{Session, SessionRequest, Speed};
use evenbeat_runtime::{HandshakeError, cores, random};
use rustix::process::{Pid, getppid};

use super::attestation::protection;
use super::backend::{Backend, GpuArgs};
use super::lasting::Name;
use super::launch::{Caller, Purpose, Settings};
use super::link_news::LinkNews;
use super::local::LocalServer;
use super::program;
use super::route::{Route, RouteArgs, agreed};
use super::run_messages::{Begun, Program};
use super::servers::{Plan, Servers};
use super::store::StoreArgs;
use super::supervisor::{Event, supervise};
use super::verdict::{Judge, POLL_INTERVAL};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  evenbeat run -- ./program                          on this machine's GPU, or the simulator
  evenbeat run --ssh gpu-box -- ./program            on a machine that you can log in to
  evenbeat run --via 'srun -G 2' -- ./program        on the GPUs that a scheduler gives
  evenbeat run --server lab -- ./program             on a server from the config file
  evenbeat run --server lab --rate 1G -- ./program   faster, at ten times the traffic
  evenbeat run --session work -- ./program           in a session from `evenbeat up work`

Exit status: the program's own; 125 if there was no session, or in place of 0 if the session failed
or the program's own process had a GPU error; 126 or 127 if the program could not be started.")]
pub struct Args {
    /// Run in this session from `evenbeat up`, which has set all flags but --trace
    #[arg(long = "session", value_name = "NAME", conflicts_with_all = session_flags())]
    pub lasting: Option<Name>,
    /// Write a timeline of kernels, copies and waits, for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    #[command(flatten)]
    pub session: SessionArgs,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM", help_heading = "Arguments", value_hint = clap::ValueHint::CommandWithArguments)]
    pub program: Vec<OsString>,
}

// The flags that `run` and `up` share.
#[derive(clap::Args)]
pub struct SessionArgs {
    #[command(flatten)]
    pub route: RouteArgs,
    /// End the session at exactly this length [default: at the next step of the ladder]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// End it at this length at the latest [default: 8h for `up`, and none for `run`]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with = "duration")]
    max_duration: Option<Duration>,
    /// If a server is busy, wait in its queue, for up to this long [alone: 24h]
    #[arg(long, value_name = "TIME", value_parser = parse_wait, num_args = 0..=1, default_missing_value = "24h")]
    wait: Option<Duration>,
    /// How long a cut link has to resume, up to 10m [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    grace: Option<Duration>,
    /// Have the server keep large uploads under this name, so that later runs need not send them
    #[arg(long, value_name = "NAME")]
    keep: Option<KeepName>,
    #[command(flatten, next_help_heading = "For a server of its own, here or by --ssh or --via")]
    gpu: GpuArgs,
    #[command(flatten)]
    store: StoreArgs,
}

/// A session that has begun. Dropping it ends one that is still running, which a server of its own
/// would wait for.
pub struct Opened {
    pub session: Session,
    pub speed: Speed,
    pub servers: Option<Servers>,
    local: Option<LocalServer>,
    /// What to say of it at its start, before what it sends.
    first_line: Vec<String>,
}

impl Opened {
    pub fn news(&self) -> LinkNews<'_> {
        let servers = self.servers.as_ref();
        let is_own_gpu = self.local.as_ref().is_some_and(|local| !local.is_simulated);
        LinkNews::new(&self.session, self.speed, servers, is_own_gpu, self.first_line.clone())
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.session.cut_short();
    }
}

/// Fails if no session could be had, or if the program must not be taken to have succeeded.
pub fn main(args: &Args) -> Result<ExitCode> {
    prepare_process()?;
    let address = new_address();
    let listener = Listener::bind(&address).context("cannot make the session's socket")?;
    let socket = Arc::new(UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?));
    // `run` made the socket. The program inherits the cores that it is left with.
    let parent = rustix::net::sockopt::socket_peercred(&socket)?.pid;
    cores::include_parent(parent);

    let opened = open(&args.session, Some(&args.program[0]), Length::Ladder, parent)?;
    let (session, speed) = (opened.session.clone(), opened.speed);
    let news = opened.news();
    let executable = program::find(&args.program[0]);
    session.preload(&program::name(&args.program), executable.as_deref());
    let waiting = session.clone();
    let (reporter, events) = mpsc::sync_channel(1);
    let ended = reporter.clone();
    super::spawn(move || ended.send(Event::SessionEnded(waiting.wait())))?;
    let program = Arc::new(Program::default());
    let (followed, from_run) = (Arc::clone(&program), Arc::clone(&socket));
    super::spawn(move || {
        while let Some(succeeded) = followed.await_end(&from_run) {
            reporter.send(Event::ProgramEnded { succeeded })?;
        }
        reporter.send(Event::CutShort)
    })?;
    let run = session.first_run();
    let (admitting, to_run) = (run.clone(), Arc::clone(&socket));
    super::spawn(move || program.admit_all(&listener, &admitting, &to_run))?;
    let _ = Begun::new(address, &session, args.session.route.servers_choose()).send(&socket);
    Ok(supervise(&session, speed, news, Judge::new(&session, &run, &socket), &events))
}

/// For a process that is to hold a session.
pub fn prepare_process() -> Result<()> {
    super::forbid_core_files();
    ulimit::allow_all_descriptors();
    super::logging::start_for_client()
}

/// A name for a session's socket, which nobody can guess and take first.
pub fn new_address() -> String {
    format!("evenbeat-{:032x}", u128::from_le_bytes(random()))
}

/// Starts a session, for a `program` if that is known. `length` holds unless a flag gives another.
pub fn open(
    args: &SessionArgs,
    program: Option<&OsStr>,
    length: Length,
    parent: Pid,
) -> Result<Opened> {
    let Route { mut request, plan } = args.route.resolve(args.grace)?;
    let mode = request.params.mode;
    let entries = plan.as_ref().map_or(&[][..], |plan| &plan.entries);
    request.keep = agreed("keep", &args.keep, entries, |entry| entry.keep.clone())?;
    request.wait = agreed("wait", &args.wait, entries, |entry| entry.wait)?.unwrap_or_default();
    let longest = agreed("max-duration", &args.max_duration, entries, |entry| entry.max_duration)?;
    let length = longest.map_or(length, Length::LadderUpTo);
    request.params.length = args.duration.map_or(length, Length::Fixed);
    request.params.check().map_err(anyhow::Error::msg)?;
    ensure!(
        request.params.leak_bits == 0 || mode.pads_wire(),
        "`{mode}` mode has no padding for --leak-bits to lower; use another mode, or --leak-bits 0"
    );
    let speed = request.speed;
    let start = |plan| start_servers(args, program, plan, mode, parent);
    let servers = plan.map(start).transpose()?;
    let mut first_line = Vec::new();
    let _waiting = (!request.wait.is_zero()).then(|| exit_without(parent)).transpose()?;
    let (session, local) = match &servers {
        Some(servers) => (servers.connect(request)?, None),
        None => connect_locally(args, program, request, &mut first_line)?,
    };
    let policies: Vec<_> = servers.iter().flat_map(|servers| &servers.policies).collect();
    let has_reserved_units = session.gpus().iter().all(|gpu| gpu.reserved_units > 0);
    first_line.push(protection(mode, &policies, has_reserved_units));
    Ok(Opened { session, speed, servers, local, first_line })
}

/// Ends this process if its parent goes, until the result is dropped. A queue is not to hold a place
/// for a user who has given up.
fn exit_without(parent: Pid) -> Result<mpsc::Sender<()>> {
    let (sender, receiver) = mpsc::channel();
    super::spawn(move || {
        while receiver.recv_timeout(POLL_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
            if getppid() != Some(parent) {
                super::launch::end_all();
                std::process::exit(1);
            }
        }
    })?;
    Ok(sender)
}

fn parse_wait(text: &str) -> Result<Duration, String> {
    let advice = "to give no time, put `--` between --wait and the next word";
    parse_duration(text).map_err(|error| format!("{error}; {advice}"))
}

fn session_flags() -> Vec<clap::Id> {
    let flags = <SessionArgs as clap::Args>::augment_args(clap::Command::new(""));
    flags.get_arguments().map(|flag| flag.get_id().clone()).collect()
}

/// What an observer or the server can see in a mode that is not `encrypted`.
pub fn exposure(mode: Mode) -> &'static str {
    if mode.pads_bus() {
        "the server's CPU sees the data"
    } else if mode.pads_wire() {
        "only the network is kept from seeing the work: the server sees its data, sizes and times"
    } else {
        "sizes and times show, and the server's CPU sees the data"
    }
}

fn connect_locally(
    args: &SessionArgs,
    program: Option<&OsStr>,
    request: SessionRequest,
    first_line: &mut Vec<String>,
) -> Result<(Session, Option<LocalServer>)> {
    let (mut gpu, choice) = args.gpu.clone().choose_quietly();
    first_line.extend(choice);
    if gpu.backend() == Backend::Sim {
        gpu.sim_arch = gpu.sim_arch.or_else(|| carried_arch(program?));
    }
    let gpus = request.params.gpus.into();
    let local = LocalServer::with_gpus(gpu, gpus, &[request.params.mode], args.store.root())?;
    warn_of(request.params.mode);
    let session = Session::connect(local.address, &local.client_key, local.server_key, request);
    let session = session.map_err(|error| match error {
        HandshakeError::Refused(reason) => anyhow::Error::msg(reason),
        error => error.into(),
    })?;
    Ok((session, Some(local)))
}

fn start_servers(
    args: &SessionArgs,
    program: Option<&OsStr>,
    plan: Plan,
    mode: Mode,
    parent: Pid,
) -> Result<Servers> {
    let settings = Settings::default().with_gpu(&args.gpu).with_store(&args.store);
    if !settings.is_empty() && !plan.launches() {
        say!(
            "warning: --backend, --devices, --arena, --store and --sim-* have no effect here: the server sets them"
        );
    }
    warn_of(mode);
    let arch = program.filter(|_| plan.launches()).and_then(carried_arch);
    let settings = settings.over(Settings::default().with("sim-arch", arch));
    plan.start(Purpose::Session(mode), Caller::Parent(parent), settings)
}

fn warn_of(mode: Mode) {
    if mode != Mode::Encrypted {
        say!("warning: in `{mode}` mode {}", exposure(mode));
    }
}

/// A target of the simulator's that the program has code for.
fn carried_arch(program: &OsStr) -> Option<Arch> {
    Arch::running(&evenbeat_codeobj::host_targets(&program::find(program)?).ok()?)
}
