//! The session's GPUs, as ROCm's libraries number and describe them.

use evenbeat_core::device::{AmdArchitecture, Vendor};
pub use evenbeat_guest_common::entry::code_of;
pub use evenbeat_guest_common::ffi::padded;
use evenbeat_guest_common::ffi::{Out, require, require_or};
use evenbeat_guest_common::monitor;
pub use evenbeat_guest_common::monitor::Gpu;
use evenbeat_guest_common::status::{Error, Result};

pub const VENDOR_ID: u16 = 0x1002;
pub const VENDOR_NAME: &str = "Advanced Micro Devices, Inc. [AMD/ATI]";

/// It fails if there is no session on AMD's GPUs.
pub fn all() -> Result<Vec<Gpu>> {
    monitor::gpus_of(Vendor::Amd)
}

pub fn nth(index: u64) -> Result<Gpu> {
    all()?.get(index as usize).copied().ok_or(Error::InvalidValue)
}

/// A GPU's bus, device and function in one number.
pub fn place_of(gpu: Gpu) -> u64 {
    u64::from(gpu.id.0) << 8
}

/// Its target's digits, read as hexadecimal.
pub fn target_number(gpu: Gpu) -> u64 {
    let AmdArchitecture { major, minor, stepping } = AmdArchitecture::of(&gpu.info.arch);
    ((major / 10) << 12 | (major % 10) << 8 | minor << 4 | stepping).into()
}

/// The same GPU, if a kind of memory is its own: all of it, or the part that a host sees.
pub fn with_memory(gpu: Gpu, kind: u32) -> Result<Gpu> {
    require_or(kind <= 1, Error::NotSupported).map(|()| gpu)
}

/// Writes a text, or as much as fits. Then the error is [`Error::OutOfMemory`].
pub fn set_text(out: &Out<u8>, room: usize, text: &str) -> Result {
    out.set_text(text, room).and(require_or(room > text.len(), Error::OutOfMemory))
}

/// No kernel can reach another GPU's memory, and copies go by way of the host.
pub fn set_link(from: Gpu, to: Gpu, hops: &Out<u64>, kind: &Out<u32>, pcie: u32) -> Result {
    require(from.id != to.id).and_then(|()| hops.set(2)).and_then(|()| kind.set(pcie))
}
