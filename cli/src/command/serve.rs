//! `evenbeat serve`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use evenbeat::{Mode, PublicKey, SecretKey};
use evenbeat_runtime::identity::load_allowed;
use evenbeat_runtime::server::{Config, DEFAULT_QUEUE, LONGEST_QUEUE, Monitor, Server};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::{info, warn};

use super::attestation::EvidenceArgs;
use super::backend::GpuArgs;
use super::metrics::Endpoint;
use super::sandbox::{self, ServerNeeds};
use super::store::StoreArgs;

#[derive(clap::Args)]
#[command(after_help = "\
Signals:
  TERM, INT  Take no new session, and exit once the running ones end. A second breaks them off,
             and a third exits at once
  HUP        Read --allow-file again")]
pub struct Args {
    /// The address and port to listen on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7441")]
    listen: String,
    /// The server's secret key, from `evenbeat keygen`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    #[command(flatten)]
    allowed: Allowed,
    /// Also accept sessions in a mode that hides less than `encrypted`; repeat it for more
    #[arg(long, value_name = "MODE", value_delimiter = ',')]
    allow_mode: Vec<Mode>,
    /// The number of GPUs to offer. Each serves one session at a time
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=64))]
    gpus: u32,
    /// How many clients may wait for a GPU, with `run --wait`
    #[arg(long, value_name = "N", default_value_t = DEFAULT_QUEUE, value_parser = clap::value_parser!(u16).range(..=i64::from(LONGEST_QUEUE)))]
    queue: u16,
    /// Answer /health and /metrics over HTTP, on this port of loopback or at this address [default: off]
    #[arg(long, value_name = "PORT|ADDR")]
    metrics: Option<String>,
    #[command(flatten)]
    gpu: GpuArgs,
    #[command(flatten)]
    store: StoreArgs,
    #[command(flatten)]
    evidence: EvidenceArgs,
}

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
struct Allowed {
    /// A client's public key; repeat it for more
    #[arg(long, value_name = "PUBLIC")]
    allow: Vec<PublicKey>,
    /// A file of clients' public keys, one on each line
    #[arg(long, value_name = "FILE")]
    allow_file: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<()> {
    super::forbid_core_files();
    return_buffers_to_the_system();
    evenbeat_ipc::ulimit::allow_all_descriptors();
    super::logging::start_for_service()?;
    let Args { listen, key, allowed, allow_mode: mut modes, gpus, gpu, store, evidence, .. } = args;
    let key_file = key;
    let key = SecretKey::load(&key_file)?;
    let clients = allowed.read()?;
    let gpu = evidence.adjust(gpu.choose());
    gpu.check(gpus)?;
    let certificates = evidence.certificates.clone();
    let attester = evidence.attester(gpu.clone())?;
    let store = store.root();
    let needs = ServerNeeds {
        key: Some(&key_file),
        allowed: allowed.allow_file.as_deref(),
        certificates: certificates.as_deref(),
        store: store.as_ref().map(|root| root.path.as_path()),
        has_tunnel: false,
    };
    sandbox::confine_server(&gpu, &needs)?;
    let check = |index| super::worker::check(&gpu, index).with_context(|| format!("GPU {index}"));
    let gpus = (0..gpus).map(check).collect::<Result<_>>()?;
    for mode in modes.iter().filter(|&&mode| mode != Mode::Encrypted) {
        say!("warning: accepting `{mode}` mode, in which {}", super::daemon::exposure(*mode));
    }
    if clients.is_empty() {
        say!("warning: no client is allowed yet; add a key to the file, and send SIGHUP");
    }
    modes.push(Mode::Encrypted);
    let config =
        Config { key, clients, modes, gpus, worker: Box::new(move |index| gpu.worker(index)) };
    let server =
        Server::bind(&listen, config).with_context(|| format!("cannot listen on {listen}"))?;
    let server = server.with_store(store).with_attester(attester);
    let server = server.with_queue(args.queue);
    let metrics = args.metrics.as_deref().map(Endpoint::bind).transpose()?;
    let reloads = allowed.allow_file.is_some().then_some(SIGHUP);
    let signals = Signals::new([SIGTERM, SIGINT].into_iter().chain(reloads))?;
    sandbox::forbid_tcp_sockets()?;
    let monitor = server.monitor();
    say!("listening on {}", server.address()?);
    if let Some(metrics) = metrics {
        say!("/health and /metrics are at http://{}", metrics.start(&monitor)?);
    }
    super::spawn(move || server.run())?;
    obey(signals, &monitor, &allowed);
    Ok(())
}

/// Left alone, glibc keeps a session's large buffers in whichever thread's heap they were, with what
/// they held, and the server's memory creeps up from session to session.
fn return_buffers_to_the_system() {
    // SAFETY: it takes only numbers, and no other thread has started.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 64 << 10);
    }
}

/// Returns once the server has been told to stop and has no session left, or has been told thrice.
fn obey(mut signals: Signals, monitor: &Monitor, allowed: &Allowed) {
    let handle = signals.handle();
    let mut stops = 0;
    for signal in &mut signals {
        if signal == SIGHUP {
            match allowed.read() {
                Ok(clients) => {
                    monitor.admit(&clients);
                    info!("the allowed keys are now {} in number", clients.len());
                }
                Err(error) => warn!("the allowed keys stay as they were: {error}"),
            }
            continue;
        }
        stops += 1;
        match stops {
            1 => {
                let busy = monitor.drain();
                info!(
                    "draining, with sessions on {busy} of the GPUs; a second signal breaks them off"
                );
                let monitor = monitor.clone();
                let handle = handle.clone();
                let drain = move || {
                    monitor.wait_until_idle();
                    handle.close();
                };
                // With no thread to spare, it hears no further signal.
                if super::spawn(drain.clone()).is_err() {
                    drain();
                }
            }
            2 => {
                warn!("breaking off all sessions");
                monitor.stop();
            }
            // A client that stalls in its handshake holds a GPU until that times out.
            _ => break,
        }
    }
    info!("stopped");
}

impl Allowed {
    fn read(&self) -> Result<Vec<PublicKey>> {
        let listed = self.allow_file.as_deref().map(load_allowed).transpose()?;
        Ok([self.allow.clone(), listed.unwrap_or_default()].concat())
    }
}
