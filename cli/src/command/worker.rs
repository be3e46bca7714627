//! `evenbeat worker`: the process in which a server touches a driver. Not for users.

use std::path::{Path, PathBuf};
use std::process::{ExitCode, Output};

use anyhow::{Context, Result, ensure};
use evenbeat_attest::GpuEvidence;
use evenbeat_audit::observers::tap::Tap;
use evenbeat_core::device::{Device, DeviceError, DeviceInfo, Setup};
use evenbeat_core::params::SessionParams;
use evenbeat_core::self_test::{self, self_test};
use evenbeat_runtime::server::GpuSummary;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::de::DeserializeOwned;

use super::backend::{Backend, GpuArgs};
use super::sandbox;

/// The exit status of `--check` if there is no such driver or GPU.
pub const UNAVAILABLE: u8 = 3;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    gpu: GpuArgs,
    #[arg(long)]
    index: u32,
    /// Only say, by the exit status, whether the back end seems to have a GPU.
    #[arg(long)]
    probe: bool,
    /// Only print the folders of the driver's libraries, in JSON.
    #[arg(long)]
    libraries: bool,
    /// Only open the GPU, test our kernels on it, and print its name.
    #[arg(long)]
    check: bool,
    /// Print a summary of it in JSON instead.
    #[arg(long, requires = "check")]
    summary: bool,
    /// Only have the GPU sign this nonce, and print its evidence in JSON.
    #[arg(long, value_parser = |text: &str| <[u8; 32] as hex::FromHex>::from_hex(text))]
    evidence: Option<[u8; 32]>,
    /// Record every call in this file. Only an audit's own server asks for that.
    #[arg(long)]
    tap: Option<PathBuf>,
    /// Add the leak of the audit's `planted` victim.
    #[arg(long, requires = "tap")]
    planted: bool,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    // ROCm aborts on a GPU fault.
    super::forbid_core_files();
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    if args.probe {
        ensure!(args.gpu.backend().is_present(), "there is no such GPU");
    } else if args.libraries {
        let mut folders = sandbox::driver_libraries(&args.gpu);
        folders.retain(|folder| folder.to_str().is_some());
        println!("{}", serde_json::to_string(&folders)?);
    } else if let Some(nonce) = args.evidence {
        println!("{}", serde_json::to_string(&super::attestation::ask_driver(args.index, nonce)?)?);
    } else if args.check {
        sandbox::confine_worker(&args.gpu, None)?;
        let opened = open(args, evenbeat_core::worker::setup(&SessionParams::default()));
        if let Err(DeviceError::Unavailable(why)) = opened {
            say!("error: {why}");
            return Ok(UNAVAILABLE.into());
        }
        let device = opened?;
        let DeviceInfo { name, arch, compute_units, reserved_units, .. } = device.info();
        if args.summary {
            println!("{}", serde_json::to_string(&summarise(args.gpu.backend(), device.info())?)?);
        } else {
            println!(
                "{name} ({arch}), {compute_units} compute units and {reserved_units} reserved"
            );
        }
    } else {
        let open_confined = |setup, stores: Option<&Path>| {
            let tap = args.tap.as_deref().and_then(Path::parent);
            sandbox::confine_worker(&args.gpu, stores.into_iter().chain(tap))
                .map_err(|error| DeviceError::Unavailable(format!("{error:#}")))?;
            open(args, setup)
        };
        let evidence = |nonce| super::attestation::ask_again(args.gpu.backend(), args.index, nonce);
        evenbeat_runtime::worker::run_with(open_confined, evidence)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Has a worker open a GPU and test our kernels on it.
pub fn check(gpu: &GpuArgs, index: u32) -> Result<GpuSummary> {
    ask(gpu, index, &["--check", "--summary"])
}

/// Has a worker load its driver's library, which a server never does itself.
pub fn libraries(gpu: &GpuArgs) -> Result<Vec<PathBuf>> {
    ask(gpu, 0, &["--libraries"])
}

/// Has a worker ask a GPU for its evidence.
pub fn evidence(gpu: &GpuArgs, index: u32, nonce: [u8; 32]) -> Result<GpuEvidence> {
    ask(gpu, index, &["--evidence", &hex::encode(nonce)])
}

fn ask<T: DeserializeOwned>(gpu: &GpuArgs, index: u32, flags: &[&str]) -> Result<T> {
    let checked = gpu.worker(index).args(flags).output();
    let checked = checked.context("cannot start a worker")?;
    ensure!(checked.status.success(), "{}", complaint(&checked));
    // A driver may print lines of its own.
    let mut lines = checked.stdout.split(|&byte| byte == b'\n');
    lines.find_map(|line| serde_json::from_slice(line).ok()).context("its worker gave no answer")
}

/// Why a worker failed, from what it left behind.
pub fn complaint(output: &Output) -> String {
    let words = String::from_utf8_lossy(&output.stderr);
    match words.split_once("evenbeat: error: ") {
        Some((_, reason)) => reason.trim().into(),
        None => format!("its worker died ({}): {}", output.status, words.trim()),
    }
}

fn summarise(backend: Backend, info: &DeviceInfo) -> Result<GpuSummary, DeviceError> {
    let driver = match backend {
        Backend::Sim => format!("the simulator of evenbeat {}", env!("CARGO_PKG_VERSION")),
        Backend::Hip => {
            let (major, minor) = evenbeat_backend_hip::version()?;
            format!("HIP {major}.{minor}")
        }
        Backend::Cuda => {
            format!("CUDA {}.{}", info.nvidia.version / 1000, info.nvidia.version % 1000 / 10)
        }
    };
    Ok(GpuSummary {
        name: info.name.clone(),
        target: info.arch.clone(),
        memory_bytes: info.arena.len,
        driver,
        is_simulated: backend == Backend::Sim,
    })
}

fn open(args: &Args, setup: Setup) -> Result<Box<dyn Device>, DeviceError> {
    let private_bytes = setup.private_bytes.max(self_test::PRIVATE_BYTES);
    let opened = args.gpu.open(args.index, Setup { private_bytes, ..setup });
    let tested = opened.and_then(|mut device| self_test(&mut *device).map(|()| device));
    let device = tested.map_err(|error| sandbox::with_hint(args.gpu.backend(), error))?;
    let Some(path) = &args.tap else { return Ok(device) };
    let tap = Tap::new(device, path, args.planted);
    Ok(Box::new(tap.map_err(|error| DeviceError::Unavailable(error.to_string()))?))
}
