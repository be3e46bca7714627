//! What the client is told about a GPU and its modules, so that it can answer queries itself.

use std::ops::DerefMut;

use serde::{Deserialize, Serialize};

use super::amd::{AmdInfo, AmdKernel};
use super::nvidia::{NvidiaInfo, NvidiaKernel};
use super::object::Made;
use super::region::Extent;
use crate::limits::ARGUMENT_BYTES;

/// Whose machine code a GPU runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Vendor {
    /// AMD code objects. The simulator is one of these.
    #[default]
    Amd,
    /// PTX, cubins and fat binaries.
    Nvidia,
}

/// A GPU, as the program has it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceInfo {
    /// Whose machine code it runs.
    pub vendor: Vendor,
    /// Its product name.
    pub name: String,
    /// Its target, with any features: `gfx90a:sramecc+:xnack-`, `sm_90`.
    pub arch: String,
    /// The memory that the client allocates in, aligned to 4 KiB or more.
    pub arena: Extent,
    /// The size of the parts in which the arena can [move](super::Device::move_page), or zero if it
    /// cannot. It is a power of two, and the arena is aligned to it.
    pub page_bytes: u64,
    /// The memory traffic that a [preempting](super::Isolation::Preempting) kernel has time for, or zero
    /// if none can preempt.
    pub preemption_bytes: u64,
    /// Compute units that the program is told of. If any are reserved, its queues also have a few
    /// *spare* ones, so that a grid which is sized to fill the GPU leaves room for our kernels.
    pub compute_units: u32,
    /// Compute units that only the pipeline uses.
    pub reserved_units: u32,
    /// Threads in a wave.
    pub wave_size: u32,
    /// The most threads in a block.
    pub max_block_threads: u32,
    /// The most threads in each dimension of a block.
    pub max_block: [u32; 3],
    /// The most blocks in each dimension of a grid.
    pub max_grid: [u32; 3],
    /// The most shared memory of one block.
    pub block_shared_bytes: u32,
    /// Shared memory of one compute unit.
    pub unit_shared_bytes: u32,
    /// The most threads resident on one compute unit.
    pub unit_threads: u32,
    /// 32-bit registers of one compute unit.
    pub unit_registers: u32,
    /// The last-level cache.
    pub l2_bytes: u32,
    /// The core clock.
    pub clock_khz: u32,
    /// The memory clock.
    pub memory_clock_khz: u32,
    /// The width of the memory bus.
    pub memory_bus_bits: u32,
    /// The rate of the timer that stamps events.
    pub timer_khz: u32,
    /// Whether it takes cooperative launches.
    pub cooperative: bool,
    /// What only an AMD GPU has.
    pub amd: AmdInfo,
    /// What only an NVIDIA GPU has.
    pub nvidia: NvidiaInfo,
}

/// What a loaded module holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModuleInfo {
    /// Its kernels. A launch names one by its index here.
    pub kernels: Vec<KernelInfo>,
    /// Its variables in GPU memory, which lie outside the arena.
    pub globals: Vec<GlobalInfo>,
    /// Whether it keeps anything from one launch to the next: in variables, listed or not, or on a
    /// heap. If not, a second load of it is as good as the first.
    pub has_state: bool,
    /// What was made, if its image stood for an [`Object`](super::Object).
    pub made: Option<Made>,
}

/// A kernel of a loaded module.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelInfo {
    /// Its symbol, as mangled.
    pub name: String,
    /// Its explicit arguments. The back end fills in any hidden ones.
    pub params: Vec<Param>,
    /// The offsets of those that its code object says are pointers. NVIDIA's do not say.
    pub pointers: Vec<u32>,
    /// The most threads in a block of it.
    pub max_block_threads: u32,
    /// The shared memory that it declares.
    pub shared_bytes: u32,
    /// Private memory of each thread.
    pub private_bytes: u32,
    /// Vector registers of each thread.
    pub registers: u32,
    /// Whether it may call on its host, as `printf`, `assert` and `malloc` do.
    pub calls_host: bool,
    /// Whether it prints in a way that does not reach the console.
    pub loses_text: bool,
    /// Whether it was built for whole blocks only, so that its driver refuses a short one.
    pub whole_blocks: bool,
    /// What only a kernel for an AMD GPU has.
    pub amd: AmdKernel,
    /// What only a kernel for an NVIDIA GPU has.
    pub nvidia: NvidiaKernel,
}

impl KernelInfo {
    /// The bytes up to the end of its last explicit argument.
    pub fn argument_bytes(&self) -> usize {
        let ends = self.params.iter().map(|param| param.offset as usize + param.size as usize);
        ends.max().unwrap_or(0)
    }

    /// Lays out the bytes of each argument, or says how they differ from what it declares.
    pub fn pack<'a>(
        &self,
        args: impl ExactSizeIterator<Item = &'a [u8]>,
    ) -> Result<Vec<u8>, BadArguments> {
        self.pack_in(args, |len| vec![0; len])
    }

    /// As [`pack`](Self::pack), into a buffer of zeros that `zeroed` makes for a given length.
    pub fn pack_in<'a, Buffer: DerefMut<Target = [u8]>>(
        &self,
        args: impl ExactSizeIterator<Item = &'a [u8]>,
        zeroed: impl FnOnce(usize) -> Buffer,
    ) -> Result<Buffer, BadArguments> {
        let kernel = || self.name.clone();
        let len = self.argument_bytes();
        if args.len() != self.params.len() {
            let expected = self.params.len();
            return Err(BadArguments::Count { kernel: kernel(), expected, given: args.len() });
        }
        if len > ARGUMENT_BYTES {
            return Err(BadArguments::TooLarge { kernel: kernel() });
        }
        let mut packed = zeroed(len);
        for ((&Param { offset, size }, arg), position) in self.params.iter().zip(args).zip(1..) {
            let expected = size as usize;
            let given = arg.len();
            if given != expected {
                return Err(BadArguments::Size { kernel: kernel(), position, expected, given });
            }
            packed[offset as usize..][..given].copy_from_slice(arg);
        }
        Ok(packed)
    }
}

/// Why a caller's arguments cannot be given to a kernel.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadArguments {
    /// The caller gave too few or too many.
    #[error("`{}` takes {expected} arguments, not {given}", kernel.escape_debug())]
    Count {
        /// The kernel's name.
        kernel: String,
        /// How many it declares.
        expected: usize,
        /// How many the caller gave.
        given: usize,
    },
    /// The caller gave one of the wrong size.
    #[error("argument {position} of `{}` has {expected} bytes, not {given}", kernel.escape_debug())]
    Size {
        /// The kernel's name.
        kernel: String,
        /// Which argument, counted from one.
        position: usize,
        /// The size that it declares.
        expected: usize,
        /// The size that the caller gave.
        given: usize,
    },
    /// The kernel declares more than a launch can carry.
    #[error("`{}` takes more than {ARGUMENT_BYTES} bytes of arguments", kernel.escape_debug())]
    TooLarge {
        /// The kernel's name.
        kernel: String,
    },
}

/// Where one argument lies in [`Launch::args`](super::Launch::args).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Param {
    /// Its first byte.
    pub offset: u32,
    /// Its size.
    pub size: u32,
}

/// A variable of a loaded module.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GlobalInfo {
    /// Its symbol, as mangled.
    pub name: String,
    /// Where it lies.
    pub extent: Extent,
    /// Whether it is `__managed__`, where only the code says so.
    pub is_managed: bool,
}
