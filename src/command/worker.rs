//! `evenbeat worker`: the process in which a server touches a driver. Not for users.

use std::process::Output;

use anyhow::{Result, ensure};
use evenbeat_core::device::{Device, DeviceError, Setup};
use evenbeat_core::self_test::{self, self_test};
use evenbeat_core::terms::Terms;

use super::audit::tap::TapArgs;
use super::backend::GpuArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    gpu: GpuArgs,
    #[arg(long)]
    index: u32,
    /// Only say, by the exit status, whether the back end seems to have a GPU.
    #[arg(long)]
    probe: bool,
    /// Only open the GPU and test our kernels on it.
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    tap: TapArgs,
}

pub fn main(args: &Args) -> Result<()> {
    // ROCm aborts on a GPU fault.
    super::forbid_core_files();
    if args.probe {
        ensure!(args.gpu.backend().is_present(), "there is no such GPU");
    } else if args.check {
        open(args, evenbeat_core::worker::setup(&Terms::default()))?;
    } else {
        evenbeat_runtime::worker::run(|setup| open(args, setup))?;
    }
    Ok(())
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
    args.tap.around(device).map_err(|error| DeviceError::Unavailable(error.to_string()))
}
