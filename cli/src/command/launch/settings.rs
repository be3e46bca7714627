//! The flags of a server that its client chooses. They travel as text in the client's orders, and no
//! shell sees them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::command::attestation::EvidenceArgs;
use crate::command::backend::{Backend, GpuArgs};
use crate::command::store::StoreArgs;

/// Those whose values are folders on the server, and may start from its home.
const FOLDERS: [&str; 2] = ["store", "certificates"];

/// Each flag's name, and its value if it takes one.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Settings(BTreeMap<String, Option<String>>);

#[derive(Parser)]
#[command(no_binary_name = true)]
pub struct Parsed {
    #[command(flatten)]
    pub gpu: GpuArgs,
    #[command(flatten)]
    pub store: StoreArgs,
    #[command(flatten)]
    pub evidence: EvidenceArgs,
}

impl Settings {
    pub fn with(mut self, name: &str, value: Option<impl Display>) -> Self {
        self.0.extend(value.map(|value| (name.into(), Some(value.to_string()))));
        self
    }

    pub fn with_gpu(mut self, gpu: &GpuArgs) -> Self {
        let GpuArgs {
            backend,
            devices,
            arena,
            reserved_units,
            sim_arch,
            sim_machine_code,
            sim_blocking_copies,
            environment: _,
        } = gpu;
        let devices = Vec::from_iter(devices.iter().map(u32::to_string)).join(",");
        self.0.extend(sim_machine_code.then(|| ("sim-machine-code".into(), None)));
        self.0.extend(sim_blocking_copies.then(|| ("sim-blocking-copies".into(), None)));
        self.with("backend", backend.map(Backend::name))
            .with("devices", Some(devices).filter(|devices| !devices.is_empty()))
            .with("arena", *arena)
            .with("reserved-units", *reserved_units)
            .with("sim-arch", *sim_arch)
    }

    pub fn with_store(self, StoreArgs { store, store_limit }: &StoreArgs) -> Self {
        self.with("store", store.as_deref().map(Path::display)).with("store-limit", *store_limit)
    }

    pub fn with_evidence(self, evidence: &EvidenceArgs) -> Self {
        let EvidenceArgs { certificates, sim_confidential } = evidence;
        let kind = sim_confidential.and_then(|kind| kind.to_possible_value());
        self.with("certificates", certificates.as_deref().map(Path::display))
            .with("sim-confidential", kind.as_ref().map(|kind| kind.get_name()))
    }

    /// Where both have a flag, these count.
    pub fn over(self, mut others: Self) -> Self {
        others.0.extend(self.0);
        others
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// On the server.
    pub fn parse(&self) -> Result<Parsed> {
        let flag = |(name, value): (&String, &Option<String>)| {
            let Some(value) = value else { return format!("--{name}") };
            let rest = value.strip_prefix("~/").filter(|_| FOLDERS.contains(&name.as_str()));
            match rest.zip(std::env::home_dir()) {
                Some((rest, home)) => format!("--{name}={}", home.join(rest).display()),
                None => format!("--{name}={value}"),
            }
        };
        Ok(Parsed::try_parse_from(self.0.iter().map(flag))?)
    }
}
