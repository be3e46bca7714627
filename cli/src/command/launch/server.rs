//! `evenbeat launched`: a server for the client at the other end of its standard streams. Not for users.

use std::io::{self, BufRead, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use evenbeat::{Mode, SecretKey};
use evenbeat_core::limits::GPUS;
use evenbeat_runtime::server::{Config, GpuSummary, Monitor, Server};
use evenbeat_runtime::store::Root;
use evenbeat_runtime::tunnel::Tunnel;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::allotment::{self, Allotment};
use super::direct::{self, Direct, Place};
use super::messages::{
    self, ALIVE_EVERY, CLOSING, FAILED, OFFER, Offer, Orders, Purpose, RUNNING, START, VERSION,
};
use super::settings::Parsed;
use crate::command::backend::{Backend, GpuArgs};
use crate::command::local::VISIBLE_DEVICES;
use crate::command::sandbox::{self, ServerNeeds};
use crate::command::{forbid_core_files, logging, spawn, worker};

const STOPS: [i32; 3] = [SIGHUP, SIGINT, SIGTERM];
const POLL: Duration = Duration::from_millis(50);
/// With no session, it ends once its client has been silent for this long.
const SILENCE: Duration = ALIVE_EVERY.saturating_mul(8);
/// If the link is cut within this time of the input's end, the client has died and is not waited for. An
/// earlier cut is the network's, which the command has not survived and the session may.
const TOGETHER: Duration = Duration::from_secs(5);
/// After a session it exits this long after the input's end, or twice as long, and so on. The time to leave
/// the GPUs depends on the program, and the command's end shows on the wire.
const FIRST_EXIT: Duration = Duration::from_secs(2);
const FIRST_SIMULATED_EXIT: Duration = Duration::from_millis(500);
const CLOSING_EVERY: Duration = Duration::from_secs(2);
/// Of the reason for a failure, so that its line stays whole.
const REASON_BYTES: usize = 900;
/// A longer line is taken as several.
const LINE_BYTES: u64 = 64 << 10;

#[derive(clap::Args)]
pub struct Args {
    /// Its number among its command's nodes.
    #[arg(long)]
    node: u8,
}

struct Serving {
    monitor: Monitor,
    signals: Signals,
    first_exit: Duration,
}

struct Client {
    node: u8,
    tunnel: Arc<Tunnel>,
    /// Its lines. This closes at the input's end.
    lines: Receiver<messages::Line>,
}

pub fn main(Args { node }: Args) -> Result<ExitCode> {
    forbid_core_files();
    evenbeat_ipc::ulimit::allow_all_descriptors();
    logging::start_for_launched()?;
    let tunnel = Tunnel::new(io::stdout().as_fd().try_clone_to_owned()?);
    let (sender, lines) = mpsc::sync_channel(2 * usize::from(GPUS));
    let client = Client { node, tunnel, lines };
    client.tell(RUNNING, &format!("{VERSION} {}", direct::machine()));
    match client.await_orders().and_then(|orders| start(&client, orders, sender)) {
        Ok(serving) => Ok(client.attend(serving)),
        Err(error) => {
            let why = evenbeat_ipc::ulimit::blame(format_args!("{error:#}")).replace('\n', " ");
            client.tell(FAILED, &why[..why.floor_char_boundary(REASON_BYTES)]);
            Ok(ExitCode::FAILURE)
        }
    }
}

fn start(client: &Client, orders: Orders, lines: SyncSender<messages::Line>) -> Result<Serving> {
    let Parsed { gpu, store, evidence } = orders.settings.parse()?;
    let gpu = match orders.purpose {
        Purpose::Stores if evidence.certificates.is_none() => gpu,
        _ => find_gpus(gpu, &orders)?,
    };
    let gpu = evidence.adjust(gpu);
    let place = Place::choose(orders.direct, orders.is_beside_client);
    let owner = orders.store_owner.as_deref().map(str::parse).transpose()?;
    let root = store.root().filter(|_| owner.is_some()).map(|root| Root { owner, ..root });
    let needs = ServerNeeds {
        key: None,
        allowed: None,
        certificates: evidence.certificates.as_deref(),
        store: root.as_ref().map(|root| root.path.as_path()),
        has_tunnel: true,
    };
    sandbox::confine_server(&gpu, &needs)?;
    let tunnel = Arc::clone(&client.tunnel);
    spawn(move || {
        tunnel.read(io::stdin(), |line| _ = messages::parse(line).map(|it| lines.try_send(it)));
    })?;
    let gpus = match orders.purpose {
        Purpose::Stores => Vec::new(),
        // Opening a GPU takes long, and a session's workers test theirs anyway.
        Purpose::Session(_) => {
            GpuSummary::unopened(count_gpus(&gpu, &orders)?, gpu.backend() == Backend::Sim)
        }
        Purpose::Doctor => {
            let check = |index| worker::check(&gpu, index).with_context(|| format!("GPU {index}"));
            (0..count_gpus(&gpu, &orders)? as u32).map(check).collect::<Result<_>>()?
        }
    };
    let first_exit = match orders.purpose {
        Purpose::Session(_) if gpu.backend() == Backend::Sim => FIRST_SIMULATED_EXIT,
        Purpose::Session(_) => FIRST_EXIT,
        Purpose::Doctor | Purpose::Stores => POLL,
    };
    let key = SecretKey::generate();
    let mode = if let Purpose::Session(mode) = orders.purpose { mode } else { Mode::Encrypted };
    let clients = vec![orders.client.parse()?];
    let bind = |place: &Place| {
        let gpu = gpu.clone();
        let worker = Box::new(move |index| worker_command(&gpu, index));
        let (key, clients, gpus) = (key.clone(), clients.clone(), gpus.clone());
        Server::bind(
            &place.candidates[..],
            Config { key, clients, modes: vec![mode], gpus, worker },
        )
    };
    let (server, is_direct) = match bind(&place) {
        Ok(server) => (server, orders.direct != Direct::Off),
        Err(error) => {
            say!("warning: cannot listen on {}: {error}", place.candidates[0]);
            (bind(&Place::hidden()).context("cannot listen on loopback")?, false)
        }
    };
    let server = server.with_store(root).with_attester(evidence.attester(gpu)?);
    let address = server.address()?;
    client.tunnel.serve(client.node, dialled_here(address));
    let signals = Signals::new(STOPS)?;
    let monitor = server.monitor();
    spawn(move || server.run())?;
    let offer = Offer {
        key: key.public().to_string(),
        name: std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| direct::hostname()),
        gpus: gpus.len() as u8,
        port: is_direct.then_some(address.port()),
        addresses: place.addresses,
        hostname: place.hostname,
    };
    client.tell(OFFER, &serde_json::to_string(&offer)?);
    Ok(Serving { monitor, signals, first_exit })
}

/// Settles the back end. Whoever has rented a GPU expects one, and would take the simulator for a hang.
fn find_gpus(gpu: GpuArgs, orders: &Orders) -> Result<GpuArgs> {
    let environment = orders.choice.missing(|name| gpu.variable(name))?;
    let is_named = gpu.backend.is_some();
    let (gpu, _) = GpuArgs { environment, ..gpu }.choose_quietly();
    if is_named || gpu.backend() != Backend::Sim {
        return Ok(gpu);
    }
    let set = VISIBLE_DEVICES.into_iter().find_map(|name| Some((name, gpu.variable(name)?)));
    let advice = match (gpu.variable("SLURM_STEP_NUM_TASKS"), set) {
        (_, Some((name, list))) => format!("check its driver and {name}, which is `{list}`"),
        (Some(_), None) => "ask Slurm for one, as with --gres=gpu:1".into(),
        (None, None) => "install its driver".into(),
    };
    bail!("found no GPU there; {advice}, or pass --backend sim for the simulator")
}

/// A scheduler signals all of a job's processes. Only the server is to act on that, so that its client
/// learns the cause and its workers clear their GPUs.
fn worker_command(gpu: &GpuArgs, index: u32) -> Command {
    let mut command = gpu.worker(index);
    for name in allotment::repeated(gpu.backend()) {
        command.env_remove(name);
    }
    // SAFETY: it makes only system calls, and allocates nothing.
    unsafe {
        command.pre_exec(|| {
            STOPS.into_iter().for_each(|signal| _ = libc::signal(signal, libc::SIG_IGN));
            Ok(())
        })
    };
    command
}

fn count_gpus(gpu: &GpuArgs, orders: &Orders) -> Result<usize> {
    let allotment = Allotment::read(gpu.backend(), |name| gpu.variable(name))?;
    let all = allotment.count().filter(|_| orders.takes_all_gpus && gpu.devices.is_empty());
    let count = orders.gpus.map(usize::from).or(all).unwrap_or(1).clamp(1, GPUS.into());
    gpu.check(count as u32)?;
    allotment.check(gpu.devices.iter().max().map_or(count, |&last| last as usize + 1))?;
    Ok(count)
}

fn dialled_here(listening: SocketAddr) -> SocketAddr {
    match listening {
        _ if !listening.ip().is_unspecified() => listening,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, listening.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, listening.port()).into(),
    }
}

impl Client {
    /// Says whether anything still reads its output.
    fn tell(&self, verb: &str, rest: &str) -> bool {
        self.tunnel.write(messages::line(self.node.into(), verb, rest).as_bytes()).is_ok()
    }

    /// The thread that reads them ends there, since it would be outside the sandbox that they decide.
    fn await_orders(&self) -> Result<Orders> {
        let node = usize::from(self.node);
        let is_orders = move |line: &messages::Line| line.verb == START && line.node == node;
        let (sender, lines) = mpsc::sync_channel(0);
        let reader = spawn(move || {
            let mut bytes = Vec::new();
            while let Ok(1..) = io::stdin().lock().take(LINE_BYTES).read_until(b'\n', &mut bytes) {
                if let Some(line) = messages::parse(bytes.strip_suffix(b"\n").unwrap_or(&bytes)) {
                    let is_last = is_orders(&line);
                    if sender.send(line).is_err() || is_last {
                        return;
                    }
                }
                bytes.clear();
            }
        })?;
        while let Ok(line) = lines.recv_timeout(3 * SILENCE) {
            if is_orders(&line) {
                let _ = reader.join();
                return Ok(serde_json::from_str(&line.rest)?);
            }
        }
        bail!("its client has gone")
    }

    /// Returns once the client has gone or a signal has come, and no session is left. A session that does
    /// not go through the streams may outlast them.
    fn attend(&self, Serving { monitor, mut signals, first_exit }: Serving) -> ExitCode {
        let mut heard = Instant::now();
        let mut is_signalled = || {
            let signal = signals.pending().next().and_then(signal_hook::low_level::signal_name);
            let Some(signal) = signal else { return false };
            say!("the server got {signal}, as when its job is cancelled or runs out of time");
            monitor.stop();
            monitor.wait_until_idle();
            self.tunnel.close();
            true
        };
        let mut cut = None;
        while monitor.is_busy() || heard.elapsed() < SILENCE {
            cut = monitor.has_cut_link().then(|| cut.unwrap_or_else(Instant::now));
            match self.lines.recv_timeout(POLL) {
                Ok(_) => heard = Instant::now(),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if is_signalled() {
                return ExitCode::FAILURE;
            }
        }
        monitor.drain();
        let closed = Instant::now();
        let mut exit = first_exit;
        let mut step = 1.0_f64;
        let mut next_word = CLOSING_EVERY;
        loop {
            std::thread::sleep(POLL.min(exit.saturating_sub(closed.elapsed())));
            if cut.unwrap_or(closed).elapsed() < TOGETHER && monitor.has_cut_link() {
                monitor.stop();
            }
            if closed.elapsed() >= exit {
                if !monitor.is_busy() {
                    break;
                }
                exit *= 2;
                step += 1.0;
            }
            if closed.elapsed() >= next_word {
                next_word += CLOSING_EVERY;
                if !self.tell(CLOSING, "") && !monitor.is_busy() {
                    return ExitCode::SUCCESS;
                }
            }
            if is_signalled() {
                return ExitCode::FAILURE;
            }
        }
        if step > 1.0 {
            let bits = step.log2();
            say!("the wire also saw the server take {exit:?} to close: at most {bits:.1} bits");
        }
        ExitCode::SUCCESS
    }
}
