//! A server of this process's own, on loopback, with keys that last as long as it does, or as its
//! store does.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;

use anyhow::{Context, Result};
use evenbeat::{Mode, PublicKey, SecretKey};
use evenbeat_runtime::server::{Config, GpuSummary, Monitor, Server};
use evenbeat_runtime::store::Root;

use super::backend::{Backend, GpuArgs};

pub const LOOPBACK: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);
pub const VISIBLE_DEVICES: [&str; 3] =
    ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

/// Dropping it waits until its workers have cleared the GPU.
pub struct LocalServer {
    pub address: SocketAddr,
    pub client_key: SecretKey,
    pub server_key: PublicKey,
    pub is_simulated: bool,
    monitor: Monitor,
}

impl LocalServer {
    pub fn start(gpu: GpuArgs, modes: &[Mode]) -> Result<Self> {
        Self::with_gpus(gpu, 1, modes, None)
    }

    pub fn with_gpus(gpu: GpuArgs, gpus: u32, modes: &[Mode], store: Option<Root>) -> Result<Self> {
        gpu.check(gpus)?;
        super::sandbox::say_what_is_missing();
        // A store opens only between the keys that wrote it. Both ends are this process, so one will do.
        let (store, lasting) = store.and_then(with_key).unzip();
        let key = lasting.unwrap_or_else(SecretKey::generate);
        let client_key = key.clone();
        let server_key = key.public();
        let clients = vec![client_key.public()];
        let is_simulated = gpu.backend() == Backend::Sim;
        let config = Config {
            key,
            clients,
            modes: modes.into(),
            // Nobody asks this server for more, and opening a GPU takes long.
            gpus: GpuSummary::unopened(gpus as usize, is_simulated),
            worker: Box::new(move |index| gpu.worker(index)),
        };
        let server =
            Server::bind(LOOPBACK, config).context("cannot listen on loopback")?.with_store(store);
        let address = server.address()?;
        let monitor = server.monitor();
        super::spawn(move || server.run())?;
        Ok(Self { address, client_key, server_key, is_simulated, monitor })
    }
}

impl Drop for LocalServer {
    fn drop(&mut self) {
        self.monitor.wait_until_idle();
    }
}

fn with_key(root: Root) -> Option<(Root, SecretKey)> {
    let warn =
        |error: &_| say!("warning: nothing will be stored in {}: {error}", root.path.display());
    let key = root.local_key().inspect_err(warn).ok()?;
    Some((root, key))
}

/// The variables by which a server that is started in this environment chooses its cards.
pub fn visible_devices() -> Vec<(String, OsString)> {
    let set = VISIBLE_DEVICES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    set.map(|(name, value)| (name.into(), value)).collect()
}

/// Lets a program see all the GPUs of a server whose driver has `applied` some of its variables.
///
/// The guest library would apply them again to what was left. They are changed and not removed, since
/// programs read them too.
pub fn show_all_gpus(program: &mut Command, gpus: usize, applied: &[(String, OsString)]) {
    let all = (0..gpus).map(|gpu| gpu.to_string()).collect::<Vec<_>>().join(",");
    for (name, _) in visible_devices().into_iter().filter(|variable| applied.contains(variable)) {
        program.env(name, &all);
    }
}
