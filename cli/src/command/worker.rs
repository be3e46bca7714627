//! `evenbeat worker`: the process in which a server touches a driver. Not for users.

use std::path::PathBuf;
use std::process::{ExitCode, Output};

use anyhow::{Result, ensure};
use evenbeat_audit::observers::tap::Tap;
use evenbeat_core::device::{Device, DeviceError, DeviceInfo, Setup};
use evenbeat_core::params::SessionParams;
use evenbeat_core::self_test::{self, self_test};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::backend::GpuArgs;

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
    /// Only open the GPU, test our kernels on it, and print its name.
    #[arg(long)]
    check: bool,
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
    } else if args.check {
        let opened = open(args, evenbeat_core::worker::setup(&SessionParams::default()));
        if let Err(DeviceError::Unavailable(why)) = opened {
            say!("error: {why}");
            return Ok(UNAVAILABLE.into());
        }
        let device = opened?;
        let DeviceInfo { name, arch, compute_units, reserved_units, .. } = device.info();
        println!("{name} ({arch}), {compute_units} compute units and {reserved_units} reserved");
    } else {
        evenbeat_runtime::worker::run(|setup| open(args, setup))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Why a worker failed, from what it left behind.
pub fn complaint(output: &Output) -> String {
    let words = String::from_utf8_lossy(&output.stderr);
    match words.split_once("evenbeat: error: ") {
        Some((_, reason)) => reason.trim().into(),
        None => format!("its worker died ({}): {}", output.status, words.trim()),
    }
}

fn open(args: &Args, setup: Setup) -> Result<Box<dyn Device>, DeviceError> {
    let private_bytes = setup.private_bytes.max(self_test::PRIVATE_BYTES);
    let mut device = args.gpu.open(args.index, Setup { private_bytes, ..setup })?;
    self_test(&mut *device)?;
    let Some(path) = &args.tap else { return Ok(device) };
    let tap = Tap::new(device, path, args.planted);
    Ok(Box::new(tap.map_err(|error| DeviceError::Unavailable(error.to_string()))?))
}
