//! What a server offers, and to whom.

use std::process::Command;

use evenbeat_core::device::GpuId;
use evenbeat_core::limits::GPUS;
use evenbeat_core::params::{Mode, SessionParams};
use serde::{Deserialize, Serialize};

use super::error::Refusal;
use crate::identity::{PublicKey, SecretKey};

/// What a server offers, and to whom.
pub struct Config {
    /// The server's own key.
    pub key: SecretKey,
    /// The clients that it admits, until [`Monitor::admit`](super::Monitor::admit) names others.
    pub clients: Vec<PublicKey>,
    /// The modes that it accepts.
    pub modes: Vec<Mode>,
    /// Its GPUs. Each serves one session at a time.
    pub gpus: Vec<GpuSummary>,
    /// The command for a process that calls [`worker::run`](crate::worker::run) on a GPU.
    pub worker: Box<dyn Fn(u32) -> Command + Send + Sync>,
}

/// What a server says of one GPU to a client that asks. Only `is_simulated` need be filled in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuSummary {
    /// Its product name.
    pub name: String,
    /// What code for it is built for: `gfx90a`, `sm_90`.
    pub target: String,
    /// The memory that a session could allocate when the server started.
    pub memory_bytes: u64,
    /// Its driver and version, such as `CUDA 13.0`.
    pub driver: String,
    /// Whether it is the simulator, whose kernels run on the server's CPU.
    pub is_simulated: bool,
}

impl GpuSummary {
    /// For GPUs that have not been opened.
    pub fn unopened(count: usize, is_simulated: bool) -> Vec<Self> {
        vec![Self { is_simulated, ..Self::default() }; count]
    }
}

impl Config {
    /// Refuses a session that this server could not take even if it were idle. `first` is the number
    /// that the session gives this server's first GPU.
    pub(super) fn check(&self, params: &SessionParams, first: GpuId) -> Result<(), Refusal> {
        params.check().map_err(Refusal::Params)?;
        if !self.modes.contains(&params.mode) {
            Err(Refusal::Mode(params.mode))
        } else if first.index() + usize::from(params.gpus) > GPUS.into() {
            Err(Refusal::GpuNumbers)
        } else if usize::from(params.gpus) > self.gpus.len() {
            Err(Refusal::TooFewGpus { wanted: params.gpus, offered: self.gpus.len() as u32 })
        } else {
            Ok(())
        }
    }
}
