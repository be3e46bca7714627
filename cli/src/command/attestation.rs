//! Attestation in the commands: how `serve` gathers evidence, and what `run` says that it protects against.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use evenbeat::Mode;
use evenbeat_attest::{Challenge, Evidence, GpuEvidence, Policy, Roots, gather, simulated};
use evenbeat_core::device::DeviceError;
use evenbeat_runtime::attestation::Attester;

use super::backend::{Backend, GpuArgs};
use super::worker;

/// The time that a driver has to give one GPU's evidence.
const DRIVER_TIME: Duration = Duration::from_secs(60);
const NO_MODE_ON_AMD: &str = "an AMD GPU has no confidential mode";

#[derive(clap::Args)]
pub struct EvidenceArgs {
    /// In a confidential VM, a folder of the vendors' certificates and revocation lists, for clients that attest
    #[arg(long, value_name = "DIR")]
    pub certificates: Option<PathBuf>,
    /// Have the simulator play a confidential server of this kind, under a test root that proves nothing
    #[arg(long, value_name = "KIND", conflicts_with = "certificates")]
    pub sim_confidential: Option<SimulatedCpu>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum SimulatedCpu {
    Snp,
    Tdx,
}

impl EvidenceArgs {
    /// A simulator that plays a confidential server plays its driver too.
    pub fn adjust(&self, gpu: GpuArgs) -> GpuArgs {
        let sim_blocking_copies = gpu.sim_blocking_copies || self.sim_confidential.is_some();
        GpuArgs { sim_blocking_copies, ..gpu }
    }

    pub fn attester(self, gpu: GpuArgs) -> Result<Box<Attester>> {
        let is_simulator = gpu.backend() == Backend::Sim;
        ensure!(
            self.sim_confidential.is_none() || is_simulator,
            "--sim-confidential needs `--backend sim`"
        );
        if let Some(folder) = &self.certificates {
            std::fs::read_dir(folder).with_context(|| folder.display().to_string())?;
        }
        Ok(Box::new(move |challenge, gpus| {
            self.gather(&gpu, challenge, gpus).map_err(|error| format!("{error:#}"))
        }))
    }

    fn gather(&self, gpu: &GpuArgs, challenge: &Challenge, gpus: &[usize]) -> Result<Evidence> {
        let cpu = match (gpu.backend(), self.sim_confidential) {
            (Backend::Hip, _) => bail!(NO_MODE_ON_AMD),
            (Backend::Sim, None) => bail!("its GPU is the simulator, without --sim-confidential"),
            (Backend::Sim, Some(SimulatedCpu::Snp)) => simulated::Cpu::Snp,
            (Backend::Sim, Some(SimulatedCpu::Tdx)) => simulated::Cpu::Tdx,
            (Backend::Cuda, _) => {
                let ask = |(place, &index): (usize, &usize)| {
                    let evidence = worker::evidence(gpu, index as u32, challenge.gpu_nonce(place));
                    evidence.with_context(|| format!("GPU {index}"))
                };
                let gpus = gpus.iter().enumerate().map(ask).collect::<Result<_>>()?;
                return Ok(gather::evidence(challenge, gpus, self.certificates.as_deref())?);
            }
        };
        Ok(simulated::evidence(cpu, challenge, gpus.len()))
    }
}

/// In a worker's process, which it ends if the driver hangs.
pub fn ask_driver(ordinal: u32, nonce: [u8; 32]) -> Result<GpuEvidence> {
    super::spawn(|| {
        std::thread::sleep(DRIVER_TIME);
        say!("error: its driver gave no evidence in {DRIVER_TIME:?}");
        std::process::exit(1)
    })?;
    Ok(evenbeat_backend_cuda::evidence(ordinal, nonce)?)
}

/// In a session's worker, which has that GPU open.
pub fn ask_again(
    backend: Backend,
    ordinal: u32,
    nonce: [u8; 32],
) -> Result<GpuEvidence, DeviceError> {
    match backend {
        Backend::Sim => Ok(simulated::gpu(&nonce, &|_| {})),
        Backend::Hip => Err(DeviceError::Unavailable(NO_MODE_ON_AMD.into())),
        Backend::Cuda => evenbeat_backend_cuda::evidence_while_open(ordinal, nonce),
    }
}

pub fn load_policy(path: &Path) -> Result<Policy> {
    evenbeat_runtime::attestation::load_policy(path).map_err(anyhow::Error::msg)
}

/// Whom a session protects against. `policies` are those that its servers have met, one for each or none.
pub fn protection(mode: Mode, policies: &[&Policy], has_reserved_units: bool) -> String {
    let why = if !mode.pads_wire() {
        return format!("this session keeps only its content from the network, in `{mode}` mode");
    } else if policies.is_empty() {
        "the server is not attested"
    } else if policies.iter().any(|policy| policy.roots() == Roots::Test) {
        "the server is attested only under the test root"
    } else if mode != Mode::Encrypted {
        "the server is attested, but the mode is not `encrypted`"
    } else if !has_reserved_units {
        "the server is attested, but has no reserved units"
    } else if !policies.iter().all(|policy| policy.image_holds_evenbeat()) {
        "the server is attested, but the policy does not say `image-holds-evenbeat`"
    } else {
        return "this session protects against the network and the attested server's host".into();
    };
    format!("this session protects against the network, not the host: {why}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_is_claimed_only_when_every_condition_holds() {
        let policy = |keys| -> Policy {
            let hashes = format!("['{}']", "0".repeat(96));
            let snp = format!("[snp]\nmeasurements = {hashes}\nleast-firmware = {{ snp = 24 }}");
            format!("version = 1\n{keys}\n{snp}\n[gpu.measurements]\n2 = {hashes}").parse().unwrap()
        };
        let whole = policy("image-holds-evenbeat = true");
        let bare = policy("");
        let test = policy("image-holds-evenbeat = true\ntest-root = true");
        assert!(protection(Mode::Encrypted, &[&whole, &whole], true).ends_with("server's host"));
        for (mode, policies, has_units, why) in [
            (Mode::Encrypted, &[][..], true, "not the host: the server is not attested"),
            (Mode::Encrypted, &[&whole, &bare], true, "does not say `image-holds-evenbeat`"),
            (Mode::Encrypted, &[&whole, &test], true, "only under the test root"),
            (Mode::Encrypted, &[&whole], false, "no reserved units"),
            (Mode::Managed, &[&whole], true, "not `encrypted`"),
            (Mode::Wire, &[&whole], true, "not `encrypted`"),
            (Mode::Baseline, &[&whole], true, "in `baseline` mode"),
        ] {
            let line = protection(mode, policies, has_units);
            assert!(line.ends_with(why), "{line}");
        }
    }
}
