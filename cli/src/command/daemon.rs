//! `evenbeat daemon`: the client daemon, the process in which `run` keeps its session. Not for users.
//!
//! It has a process group of its own, so the schedule goes on while the program's job is stopped,
//! by Ctrl-Z or by a read from the background. Its standard output and error are a socket to `run`,
//! which passes its output on and sends it [`RunMessage`]s.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenbeat::Mode;
use evenbeat_backend_sim::Arch;
use evenbeat_core::length::Length;
use evenbeat_core::schedule::parse_duration;
use evenbeat_core::store::KeepName;
use evenbeat_ipc::{Listener, ulimit};
use evenbeat_runtime::client::{Session, SessionRequest};
use evenbeat_runtime::{HandshakeError, cores, random};
use rustix::process::Pid;

use super::attestation::protection;
use super::backend::{Backend, GpuArgs};
use super::launch::{Caller, Purpose, Settings};
use super::link_news::LinkNews;
use super::local::LocalServer;
use super::program;
use super::route::{Route, RouteArgs, agreed_keep};
use super::servers::{Plan, Servers};
use super::store::StoreArgs;
use super::supervisor::{Event, supervise};

/// Starts the line that says that the session has begun. The name to attach to and the GPUs
/// follow, in JSON.
pub const READY: &str = "ready ";

/// The pause after a process could not be admitted.
const PAUSE: Duration = Duration::from_millis(100);

/// One byte from `run`. Closing the socket cuts the session short too.
#[derive(Clone, Copy, PartialEq)]
pub enum RunMessage {
    /// The program's process ID follows, in four bytes.
    ProgramStarted = 1,
    ProgramSucceeded = 2,
    ProgramFailed = 3,
    CutShort = 4,
}

/// Dropping it ends a session that is still running, which a server of its own would wait for.
struct EndOnDrop(Session);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.cut_short();
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  evenbeat run -- ./program                          on this machine's GPU, or the simulator
  evenbeat run --ssh gpu-box -- ./program            on a machine that you can log in to
  evenbeat run --via 'srun -G 2' -- ./program        on the GPUs that a scheduler gives
  evenbeat run --server lab -- ./program             on a server from the config file
  evenbeat run --server lab --rate 1G -- ./program   faster, at ten times the traffic

Exit status: the program's own; 125 if there was no session, or in place of 0 if the session failed
or the program's own process had a GPU error; 126 or 127 if the program could not be started.")]
pub struct Args {
    #[command(flatten)]
    pub route: RouteArgs,
    /// End the session at exactly this length [default: at the next step of the ladder]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// How long a cut link has to resume, up to 10m [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    grace: Option<Duration>,
    /// Have the server keep large uploads under this name, so that later runs need not send them
    #[arg(long, value_name = "NAME")]
    keep: Option<KeepName>,
    /// Write a timeline of kernels, copies and waits, for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    #[command(flatten, next_help_heading = "For a server of its own, here or by --ssh or --via")]
    gpu: GpuArgs,
    #[command(flatten)]
    store: StoreArgs,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM", help_heading = "Arguments", value_hint = clap::ValueHint::CommandWithArguments)]
    pub program: Vec<OsString>,
}

/// Fails if no session could be had, or if the program must not be taken to have succeeded.
pub fn main(args: &Args) -> Result<ExitCode> {
    super::forbid_core_files();
    ulimit::allow_all_descriptors();
    super::logging::start_for_client()?;
    let Route { mut request, plan } = args.route.resolve(args.grace)?;
    let mode = request.params.mode;
    request.keep = agreed_keep(&args.keep, plan.as_ref())?;
    request.params.length = args.duration.map_or(Length::Ladder, Length::Fixed);
    request.params.check().map_err(anyhow::Error::msg)?;
    ensure!(
        request.params.leak_bits == 0 || mode.pads_wire(),
        "`{mode}` mode has no padding for --leak-bits to lower; use another mode, or --leak-bits 0"
    );
    let speed = request.speed;
    let name = format!("evenbeat-{:032x}", u128::from_le_bytes(random()));
    let listener = Listener::bind(&name).context("cannot make the session's socket")?;
    let mut socket = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut to_run = socket.try_clone()?;
    // `run` made the socket. The program inherits the cores that it is left with.
    let parent = rustix::net::sockopt::socket_peercred(&socket)?.pid;
    cores::include_parent(parent);
    let servers = plan.map(|plan| start_servers(args, plan, mode, parent)).transpose()?;

    let mut first_line = Vec::new();
    let (session, _local) = match &servers {
        Some(servers) => (servers.connect(request)?, None),
        None => connect_locally(args, request, &mut first_line)?,
    };
    let policies: Vec<_> = servers.iter().flat_map(|servers| &servers.policies).collect();
    let has_reserved_units = session.gpus().iter().all(|gpu| gpu.reserved_units > 0);
    first_line.push(protection(mode, &policies, has_reserved_units));
    let news = LinkNews::new(&session, speed, servers.as_ref(), first_line);
    let _ending = EndOnDrop(session.clone());
    let executable = program::find(&args.program[0]);
    session.preload(&program::name(&args.program), executable.as_deref());
    let admitting = session.clone();
    let waiting = session.clone();
    let (reporter, events) = mpsc::sync_channel(1);
    let ended = reporter.clone();
    super::spawn(move || ended.send(Event::SessionEnded(waiting.wait())))?;
    let program = Arc::new(OnceLock::new());
    let started = Arc::clone(&program);
    super::spawn(move || {
        while let Some(message) = read_message(&mut socket, &started) {
            reporter
                .send(Event::ProgramEnded { succeeded: message == RunMessage::ProgramSucceeded })?;
        }
        reporter.send(Event::CutShort)
    })?;
    super::spawn(move || {
        loop {
            let admit = |socket| admit(&admitting, socket, *program.wait());
            if let Err(error) = listener.accept().and_then(admit) {
                say!("warning: a process could not join the session: {}", ulimit::blame(error));
                std::thread::sleep(PAUSE);
            }
        }
    })?;
    let begun = serde_json::to_string(&(name, session.gpus()))?;
    let _ = to_run.write_all(format!("{READY}{begun}\n").as_bytes());
    Ok(supervise(&session, speed, news, &events))
}

/// Gives the message that says how the program ended, or `None` if the session is to be cut short.
fn read_message(socket: &mut UnixStream, program: &OnceLock<u32>) -> Option<RunMessage> {
    let mut message = [0];
    socket.read_exact(&mut message).ok()?;
    if message == [RunMessage::ProgramStarted as u8] {
        let mut id = [0; 4];
        socket.read_exact(&mut id).ok()?;
        program.set(u32::from_le_bytes(id)).ok()?;
        socket.read_exact(&mut message).ok()?;
    }
    [RunMessage::ProgramSucceeded, RunMessage::ProgramFailed]
        .into_iter()
        .find(|&it| message == [it as u8])
}

/// The program's own process keeps its ID through `exec`, and no child has it.
fn admit(session: &Session, socket: UnixStream, program: u32) -> io::Result<()> {
    let peer = rustix::net::sockopt::socket_peercred(&socket)?.pid;
    match peer.as_raw_nonzero().get().cast_unsigned() == program {
        true => session.admit_program(socket),
        false => session.admit(socket),
    }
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
    args: &Args,
    request: SessionRequest,
    first_line: &mut Vec<String>,
) -> Result<(Session, Option<LocalServer>)> {
    let (mut gpu, choice) = args.gpu.clone().choose_quietly();
    first_line.extend(choice);
    if gpu.backend() == Backend::Sim {
        gpu.sim_arch = gpu.sim_arch.or_else(|| carried_arch(&args.program[0]));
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

fn start_servers(args: &Args, plan: Plan, mode: Mode, parent: Pid) -> Result<Servers> {
    let settings = Settings::default().with_gpu(&args.gpu).with_store(&args.store);
    if !settings.is_empty() && !plan.launches() {
        say!(
            "warning: --backend, --devices, --arena, --store and --sim-* have no effect here: the server sets them"
        );
    }
    warn_of(mode);
    let arch = plan.launches().then(|| carried_arch(&args.program[0])).flatten();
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
