//! The [`Device`] trait on AMD's runtimes, from ROCm 5, 6 or 7. It has never run on AMD
//! hardware: its tests put the simulator beneath AMD's own HIP runtime. See `docs/rocm.md`.
//!
//! [`open`] gives a [`DriverDevice`], which does all that is the same for every vendor. This crate
//! only implements that type's `Driver` trait, twice. Start with `hsa/mod.rs`.
//!
//! | file | job |
//! | --- | --- |
//! | `hsa/` | the driver of a padded bus, which writes its own packets |
//! | `streams/` | the driver of an unpadded one, which uses HIP's streams as a local program would |
//! | `gpu`, `image` | what those two share |
//! | `runtime`, `sys` | find HIP's library when it is first needed, and declare its functions |
//! | `linked`, `linked_types` | with the `hip-sys` feature, link to it instead, and check those declarations |
//! | `info`, `units`, `memory` | describe the GPU, split its compute units with CU masks, and allocate |
//! | `sensors` | reads its temperature, power and load |
//! | `rtc` | compiles evenbeat's own kernels for a GPU that has no shipped code |
//!
//! ROCm aborts the process on most GPU faults, so a device belongs in a process of its own.

mod gpu;
mod hsa;
mod image;
mod info;
#[cfg(feature = "hip-sys")]
mod linked;
#[cfg(feature = "hip-sys")]
mod linked_types;
mod memory;
mod rtc;
mod runtime;
mod sensors;
mod streams;
mod sys;
mod units;

use evenbeat_backend_driver::DriverDevice;
use evenbeat_core::device::{Device, DeviceError, Setup};

/// What the environment of a process should hold before it calls [`open`]. It is for HIP's streams.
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
pub fn open(gpu: u32, setup: &Setup) -> Result<Box<dyn Device>, DeviceError> {
    let gpu = gpu::Gpu::new(gpu)?;
    Ok(match setup.is_direct {
        true => Box::new(DriverDevice::open(streams::Hip::new(gpu), setup)?),
        false => Box::new(DriverDevice::open(hsa::Hsa::new(gpu)?, setup)?),
    })
}

/// The major and minor version of the HIP runtime, once a GPU is [open].
pub fn version() -> Result<(i32, i32), DeviceError> {
    runtime::Runtime::get()?.version()
}

/// Loads a HIP runtime if one is installed, and says whether one is. It does not start it.
pub fn load_library() -> bool {
    runtime::Runtime::get().is_ok()
}

/// Whether this user may use AMD's kernel driver and a HIP runtime is installed. It starts neither.
pub fn is_present() -> bool {
    let driver = std::fs::File::options().read(true).write(true).open("/dev/kfd");
    driver.is_ok() && load_library()
}
