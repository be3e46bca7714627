//! A session on real clocks. This process is its client, and reaches the server directly or, where
//! packets cannot be captured, through a relay.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use evenbeat::{PublicKey, SecretKey};
use evenbeat_audit::machines::{Machine, Machines};
use evenbeat_audit::observers::recorder::{self, now};
use evenbeat_audit::observers::tap;
use evenbeat_audit::program::Program;
use evenbeat_audit::trace::Observation;
use evenbeat_audit::trials::Testbed;
use evenbeat_audit::victims::{Gpu, Installed, Victim};
use evenbeat_audit::{Error, SeededRng};
use evenbeat_core::device::Direction;
use evenbeat_core::params::SessionParams;
use evenbeat_ipc::{Listener, SESSION_VARIABLE};
use evenbeat_runtime::client::{Session, SessionRequest};
use evenbeat_runtime::relay::{self, Relay};
use tempfile::TempDir;

use super::Subject;
use super::attached::Attached;
use super::subprocess::Subprocess;
use crate::command::backend::{Backend, GpuArgs};
use crate::command::local::{LOOPBACK, show_all_gpus, visible_devices};
use crate::guest_library::{self, Guard};

const RECORDINGS: [&str; 2] = ["wire", "bus"];
/// The part of a trial in which the planted leak delays what goes up.
const PLANTED_TIME: Duration = Duration::from_millis(4);

/// Its fields are dropped in the order in which a session must be taken apart.
pub struct Live<'a> {
    runner: Runner<'a>,
    client: Client,
    subprocesses: Vec<Subprocess>,
    folder: TempDir,
    /// Until this time, in nanoseconds, what goes up is delayed on its way to the observer.
    planted: Arc<AtomicU64>,
    stop: &'a AtomicBool,
}

enum Runner<'a> {
    Victim(Installed, Box<Attached>),
    /// The command holds only the environment that leads to the session.
    Program {
        program: &'a Program<'a>,
        base: Box<Command>,
        _acceptor: Acceptor,
        _library: Guard,
    },
}

/// Dropping it ends the session.
struct Client(Session);

/// Admits a program's processes until it is dropped.
struct Acceptor {
    name: String,
    listener: Arc<Listener>,
}

impl<'a> Live<'a> {
    pub fn start(
        subject: &'a Subject<'a>,
        gpu: &GpuArgs,
        request: &SessionRequest,
        machines: &Machines,
        stop: &'a AtomicBool,
    ) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let key = SecretKey::generate();
        let [wire, bus] = RECORDINGS.map(|name| folder.path().join(name));
        let plants = matches!(subject, Subject::Victim(it) if it.name == Victim::PLANTED.name);
        machines.enter(Machine::Server)?;
        let captured = machines.no_capture.is_none().then_some(&*wire);
        let mut server = server_command(key.public(), &request.params, gpu, captured, &bus);
        let (server, line) = Subprocess::start(server.args(plants.then_some("--planted")))
            .context("cannot start the server")?;
        evenbeat_runtime::cores::exclude_child(server.pid());
        let (address, server_key) = line.split_once(' ').context("the server gave no key")?;
        let mut address = address.to_owned();
        let mut subprocesses = vec![server];
        if captured.is_none() {
            machines.enter(Machine::Relay)?;
            let relay;
            (relay, address) =
                Subprocess::start(Subprocess::command("relay").arg(address).arg(wire))
                    .context("cannot start the relay")?;
            subprocesses.insert(0, relay);
        }
        machines.enter(Machine::Client)?;
        let mut address = address.parse()?;
        let planted = Arc::default();
        if plants {
            address = delaying_relay(address, Arc::clone(&planted))?;
        }
        let server_key = server_key.parse().map_err(|_| anyhow!("the server gave a bad key"))?;
        let client = Client(Session::connect(address, &key, server_key, request.clone())?);
        let opened = now() + client.0.params().schedule.opening;
        let runner = Runner::new(subject, &client.0).map_err(anyhow::Error::from_boxed)?;
        std::thread::sleep(opened.saturating_sub(now()));
        Ok(Self { runner, client, subprocesses, folder, planted, stop })
    }

    /// Why the client's clock has no cores of its own, if it has none.
    pub fn shortfall(&self) -> Option<&str> {
        self.client.0.shortfall()
    }

    /// What the client and the server have settled on.
    pub fn params(&self) -> &SessionParams {
        self.client.0.params()
    }

    pub fn gpu_name(&self) -> Result<String, Error> {
        Ok(Attached::to(&self.client.0)?.info().name.clone())
    }
}

impl Testbed for Live<'_> {
    fn now(&self) -> Duration {
        now()
    }

    fn idle_until(&mut self, time: Duration) -> Result<(), Error> {
        std::thread::sleep(time.saturating_sub(now()));
        Ok(self.client.0.failure().map_or(Ok(()), Err)?)
    }

    fn run(
        &mut self,
        input: usize,
        window: Option<Duration>,
        rng: &mut SeededRng,
    ) -> Result<(), Error> {
        let until = if input == 1 { now() + PLANTED_TIME } else { Duration::ZERO };
        self.planted.store(until.as_nanos() as u64, Ordering::SeqCst);
        let outcome = match &mut self.runner {
            Runner::Victim(victim, gpu) => victim.run(&mut **gpu, input, rng),
            Runner::Program { program, base, .. } => {
                program.run(input, base, window, self.stop).map_err(Error::from)
            }
        };
        // A program's own words seldom say why its GPU failed.
        outcome.map_err(|error| self.client.0.failure().map_or(error, Error::from))
    }

    fn finish(self: Box<Self>) -> Result<Vec<Observation>, Error> {
        let Self { runner, client, subprocesses, folder, .. } = *self;
        drop((runner, client, subprocesses));
        let mut seen = Vec::new();
        for name in RECORDINGS {
            let recorded = recorder::read(&folder.path().join(name));
            seen.extend(recorded.with_context(|| format!("the recording of the {name} is void"))?);
        }
        Ok(seen)
    }
}

impl<'a> Runner<'a> {
    fn new(subject: &'a Subject<'a>, session: &Session) -> Result<Self, Error> {
        match subject {
            Subject::Victim(victim) => {
                let mut gpu = Box::new(Attached::to(session)?);
                Ok(Self::Victim(victim.install(&mut *gpu)?, gpu))
            }
            Subject::Program(program) => {
                let acceptor = Acceptor::open(session.clone())?;
                let mut base = Box::new(Command::new(""));
                show_all_gpus(&mut base, 1, &visible_devices());
                let library = guest_library::inject(
                    base.env(SESSION_VARIABLE, &acceptor.name),
                    &session.gpus(),
                )?;
                Ok(Self::Program { program, base, _acceptor: acceptor, _library: library })
            }
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.0.cut_short();
        let _ = self.0.wait();
    }
}

impl Acceptor {
    fn open(session: Session) -> Result<Self, Error> {
        let name = format!("evenbeat-{:032x}", u128::from_le_bytes(evenbeat_runtime::random()));
        let listener = Arc::new(Listener::bind(&name)?);
        let acceptor = Self { name, listener: Arc::clone(&listener) };
        std::thread::spawn(move || {
            while let Ok(socket) = listener.accept() {
                // A process that is turned away says so itself, and fails its trial.
                let _ = session.admit(socket);
            }
        });
        Ok(acceptor)
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.listener.close();
    }
}

fn server_command(
    client: PublicKey,
    params: &SessionParams,
    gpu: &GpuArgs,
    wire: Option<&Path>,
    bus: &Path,
) -> Command {
    let mut server = Subprocess::command("server");
    let worker = gpu.worker(0);
    if let Some(wire) = wire {
        server.arg("--capture").arg(wire);
    }
    server.args((gpu.backend() == Backend::Sim).then_some("--simulated"));
    server.args([client.to_string(), params.mode.to_string(), "--".into()]);
    server.args(worker.get_args().skip(1)).arg("--tap").arg(bus);
    server.envs(worker.get_envs().filter_map(|(name, value)| Some((name, value?))));
    server
}

fn delaying_relay(to: SocketAddr, planted: Arc<AtomicU64>) -> Result<SocketAddr> {
    let relay = Relay::bind(LOOPBACK, vec![to], Duration::ZERO)?;
    let address = relay.address()?;
    let delay = move |relay::Observation { direction, .. }| {
        let until = Duration::from_nanos(planted.load(Ordering::SeqCst));
        if direction == Direction::Up && now() < until {
            tap::plant_delay();
        }
    };
    std::thread::spawn(move || relay.run(delay));
    Ok(address)
}
