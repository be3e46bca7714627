//! The [`Device`] trait on NVIDIA's driver, which is loaded at run time, so that building needs no
//! CUDA.
//!
//! [`open`] gives a [`DriverDevice`], which does all that is the same for every vendor. This crate
//! only implements that type's `Driver` trait, in `driver.rs`. Start there. It splits the GPU into
//! two green contexts, one for the pipeline and one for the program, and calls on:
//!
//! | file | job |
//! | --- | --- |
//! | `api` | loads the driver's library, declares its functions, and sorts its errors |
//! | `arena` | builds the arena from pages that can be mapped at other addresses |
//! | `image`, `module` | check a client's code before the driver sees it, and then load and describe it |
//! | `console`, `relocations` | have that code print through functions of ours |
//! | `link`, `limits`, `textures`, `array_kernels` | make the other objects that a client asks for |
//! | `copies` | the driver's own copies and fills |
//! | `time_slices` | runs our kernels beside one that fills the GPU, where no units are reserved |
//! | `nvml` | reads the GPU's sensors, and the driver's version |
//! | `evidence` | has a GPU in confidential mode sign a report |
//! | `clusters` | asks in advance how many clusters of blocks the program's units hold |
//!
//! Its checks need a GPU, so they are the examples `conformance` and `measure`.

mod api;
mod arena;
mod array_kernels;
mod clusters;
mod console;
mod copies;
mod driver;
mod evidence;
mod image;
mod limits;
mod link;
mod module;
mod nvml;
mod relocations;
mod textures;
mod time_slices;

use std::path::Path;

use evenbeat_backend_driver::DriverDevice;
use evenbeat_core::device::{Device, DeviceError, Setup};

use self::api::{Api, LIBRARY};
use self::driver::Cuda;
pub use self::evidence::{evidence, evidence_while_open};

/// The variables that a process must be started with before it can reserve compute units. The
/// driver reads them only from the environment.
pub const ENVIRONMENT: &[(&str, &str)] = &[
    // With the default of 8 hardware channels, a pipeline queue would wait behind a program queue.
    ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
    // Otherwise the driver loads its own kernels beneath the first call that needs them.
    ("CUDA_MODULE_LOADING", "EAGER"),
    ("CUDA_LAUNCH_BLOCKING", "0"),
];

/// Opens the GPU with this ordinal. It needs a driver for CUDA 12.5 or later.
///
/// Unless [`Setup::reserved_units`] is zero, the process must have [`ENVIRONMENT`]. After a fault,
/// or a kernel that never ends, only a new process can use the GPU again.
pub fn open(gpu: u32, setup: &Setup) -> Result<impl Device + use<>, DeviceError> {
    let api = Api::load(LIBRARY)?;
    if setup.reserved_units != Some(0) {
        check_environment(|name| std::env::var(name).ok())?;
    }
    DriverDevice::open(Cuda::new(api, gpu)?, setup)
}

/// Whether this machine seems to have an NVIDIA GPU and its driver. It does not start the driver.
pub fn is_present() -> bool {
    // The second is how WSL reaches a GPU.
    ["/dev/nvidiactl", "/dev/dxg"].iter().any(|node| Path::new(node).exists())
        && api::open_library(LIBRARY).is_ok()
}

fn check_environment(read: impl Fn(&str) -> Option<String>) -> Result<(), DeviceError> {
    match ENVIRONMENT.iter().find(|(name, value)| read(name).as_deref() != Some(value)) {
        Some((name, value)) => Err(DeviceError::Refused(format!(
            "start the process with {name}={value}, or the program's kernels could delay the pipeline"
        ))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_or_different_variable_is_named() {
        let right = |name: &str| ENVIRONMENT.iter().find(|v| v.0 == name).map(|v| v.1.to_owned());
        assert_eq!(check_environment(right), Ok(()));
        for value in [None, Some("8".to_owned())] {
            let error = check_environment(|_| value.clone()).unwrap_err();
            assert!(error.to_string().contains("CUDA_DEVICE_MAX_CONNECTIONS=32"), "{error}");
        }
    }
}
