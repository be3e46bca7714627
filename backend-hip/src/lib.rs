//! The [`Device`] trait on AMD's HIP runtime, from ROCm 5, 6 or 7. It has never run on AMD
//! hardware: its tests put the simulator beneath AMD's own runtime. See `docs/rocm.md`.
//!
//! [`open`] gives a [`DriverDevice`], which does all that is the same for every vendor. This crate
//! only implements that type's `Driver` trait, in `driver.rs`. Start there. It calls on:
//!
//! | file | job |
//! | --- | --- |
//! | `runtime`, `sys` | find the runtime's library when it is first needed, and declare its functions |
//! | `linked`, `linked_types` | with the `hip-sys` feature, link to it instead, and check those declarations |
//! | `info`, `units` | describe the GPU, and split its compute units with CU masks |
//! | `memory`, `module`, `launch` | allocate, load code, and submit kernels |
//! | `rtc` | compiles evenbeat's own kernels for a GPU that has no shipped code |
//!
//! ROCm aborts the process on most GPU faults and writes a kernel's `printf` to the process's own
//! output. So a device belongs in a process of its own, whose output goes nowhere.

mod driver;
mod info;
mod launch;
#[cfg(feature = "hip-sys")]
mod linked;
#[cfg(feature = "hip-sys")]
mod linked_types;
mod memory;
mod module;
mod rtc;
mod runtime;
mod sys;
mod units;

use evenbeat_backend_driver::DriverDevice;
use evenbeat_core::device::{Device, DeviceError, Setup};

/// What the environment of a process should hold before it calls [`open`].
pub const ENVIRONMENT: &[(&str, &str)] = &[
    // Each stream copies arguments into a ring, and a launch waits if the ring is full. The default
    // of 1 MiB is too small for a full queue.
    ("HSA_KERNARG_POOL_SIZE", "8388608"),
    // Otherwise a small DMA may run as a kernel, and not start on the clock.
    ("GPU_FORCE_BLIT_COPY_SIZE", "0"),
    // Otherwise a thread of the runtime's makes each submission, and waits for the program's
    // queues.
    ("AMD_DIRECT_DISPATCH", "1"),
];

/// Opens the GPU that HIP numbers `gpu`.
pub fn open(gpu: u32, setup: &Setup) -> Result<impl Device + use<>, DeviceError> {
    DriverDevice::open(driver::Hip::new(gpu)?, setup)
}

/// The major and minor version of the HIP runtime, once a GPU is [open].
pub fn version() -> Result<(i32, i32), DeviceError> {
    runtime::Runtime::get()?.version()
}

/// Whether this user may use AMD's kernel driver and a HIP runtime is installed. It starts neither.
pub fn is_present() -> bool {
    let driver = std::fs::File::options().read(true).write(true).open("/dev/kfd");
    driver.is_ok() && runtime::Runtime::get().is_ok()
}
