//! The [`Device`] trait on AMD's HIP runtime, from ROCm 5, 6 or 7.
//!
//! ROCm aborts the process on most GPU faults and writes a kernel's `printf` to the process's own
//! output. So a device belongs in a process of its own, whose output goes nowhere.

mod driver;
mod info;
mod launch;
#[cfg(feature = "hip-sys")]
mod linked;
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
    // Otherwise a thread of the runtime's makes each submission, and waits for the program's queues.
    ("AMD_DIRECT_DISPATCH", "1"),
];

/// Opens the GPU that HIP numbers `gpu`.
pub fn open(gpu: u32, setup: &Setup) -> Result<impl Device + use<>, DeviceError> {
    DriverDevice::open(driver::Hip::new(gpu)?, setup)
}

/// Whether this user may use AMD's kernel driver and a HIP runtime is installed. It starts neither.
pub fn is_present() -> bool {
    let driver = std::fs::File::options().read(true).write(true).open("/dev/kfd");
    driver.is_ok() && runtime::Runtime::get().is_ok()
}
