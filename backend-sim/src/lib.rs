//! A deterministic simulated AMD GPU.
//!
//! [`SimGpu`] is a [`Device`](evenbeat_core::device::Device) with queues, DMA, compute units and a
//! clock. Beneath it, a [`Machine`] runs gfx90a and gfx942 machine code in a sparse address space.

mod arch;
mod fault;
mod gpu;
mod isa;
mod machine;
mod memory;

pub use self::arch::{Arch, UnknownArch};
pub use self::fault::Fault;
pub use self::gpu::{SimConfig, SimGpu};
pub use self::isa::{AddressSpace, Description, Step, describe};
pub use self::machine::{Dispatch, Machine, Run};
pub use self::memory::Memory;
