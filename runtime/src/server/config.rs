//! What a server offers, and to whom.

use std::process::Command;

use evenbeat_core::device::GpuId;
use evenbeat_core::limits::GPUS;
use evenbeat_core::params::{Mode, SessionParams};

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
    pub gpus: u32,
    /// The command for a process that calls [`worker::run`](crate::worker::run) on a GPU.
    pub worker: Box<dyn Fn(u32) -> Command + Send + Sync>,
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
        } else if u32::from(params.gpus) > self.gpus {
            Err(Refusal::TooFewGpus { wanted: params.gpus, offered: self.gpus })
        } else {
            Ok(())
        }
    }
}
