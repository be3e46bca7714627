//! What a kernel needs, and how much of it the GPU holds at once.

use evenbeat_guest::{Kernel, lock};
use evenbeat_guest_common::entry::quietly;
use evenbeat_guest_common::ffi::{Handle, Out, Ptr, require};
use evenbeat_guest_common::status::{Error, Result, Status};

use crate::entry::api;
use crate::runtime::Runtime;
use crate::state::registry::REGISTRY;

/// What AMD's runtime reports for every kernel.
const PTX_VERSION: u32 = 30;
const BINARY_VERSION: u32 = 2;

/// `hipFuncAttributes`.
#[repr(C)]
struct Attributes {
    binary_version: u32,
    cache_mode: u32,
    constant_bytes: u64,
    private_bytes: u64,
    max_dynamic_shared_bytes: u32,
    max_block_threads: u32,
    registers: u32,
    shared_carveout: u32,
    ptx_version: u32,
    shared_bytes: u64,
}

impl Attributes {
    fn of(rt: &Runtime, kernel: &Kernel) -> Self {
        let info = kernel.info();
        let most_shared = rt.process.gpu(kernel.gpu()).block_shared_bytes;
        Self {
            binary_version: BINARY_VERSION,
            cache_mode: 0,
            constant_bytes: 0,
            private_bytes: info.private_bytes.into(),
            max_dynamic_shared_bytes: most_shared.saturating_sub(info.shared_bytes),
            max_block_threads: info.max_block_threads,
            registers: info.registers,
            shared_carveout: 0,
            ptx_version: PTX_VERSION,
            shared_bytes: info.shared_bytes.into(),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipFuncGetAttributes(attributes: Out<Attributes>, stub: Ptr) -> Status {
    api(|rt| {
        attributes.check()?;
        attributes.set(Attributes::of(rt, &rt.function_of(stub)?.kernel))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipFuncGetAttribute(value: Out<u32>, attribute: u32, function: Handle) -> Status {
    api(|rt| {
        value.check()?;
        let all = Attributes::of(rt, &rt.function(function)?.kernel);
        let by_number = [
            all.max_block_threads,
            all.shared_bytes as u32,
            all.constant_bytes as u32,
            all.private_bytes as u32,
            all.registers,
            all.ptx_version,
            all.binary_version,
            all.cache_mode,
            all.max_dynamic_shared_bytes,
            all.shared_carveout,
        ];
        value.set(*by_number.get(attribute as usize).ok_or(Error::InvalidValue)?)
    })
}

/// Every kernel may use all shared memory without asking, so this only checks that there is enough.
#[unsafe(no_mangle)]
extern "C" fn hipFuncSetAttribute(stub: Ptr, attribute: u32, value: i32) -> Status {
    const MAX_DYNAMIC_SHARED: u32 = 8;
    const SHARED_CARVEOUT: u32 = 9;
    api(|rt| {
        let most =
            Attributes::of(rt, &rt.function_or_handle(stub)?.kernel).max_dynamic_shared_bytes;
        require(match attribute {
            MAX_DYNAMIC_SHARED => u32::try_from(value).is_ok_and(|value| value <= most),
            SHARED_CARVEOUT => (-1..=100).contains(&value),
            _ => false,
        })
    })
}

/// AMD's GPUs have one layout of cache and of shared memory, so a preference changes nothing.
#[unsafe(no_mangle)]
extern "C" fn hipFuncSetCacheConfig(stub: Ptr, preference: u32) -> Status {
    api(|rt| rt.function_or_handle(stub).and(require(preference <= 3)))
}

#[unsafe(no_mangle)]
extern "C" fn hipFuncSetSharedMemConfig(stub: Ptr, bank_size: u32) -> Status {
    api(|rt| rt.function_of(stub).and(require(bank_size <= 2)))
}

#[unsafe(no_mangle)]
extern "C" fn hipGetFuncBySymbol(function: Out<Handle>, stub: Ptr) -> Status {
    api(|rt| function.set(rt.function_of(stub)?.handle))
}

#[unsafe(no_mangle)]
extern "C" fn hipKernelNameRef(function: Handle) -> Ptr {
    quietly(|| Ok(Ptr::of(Runtime::get()?.function(function)?.name.as_ptr()))).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn hipKernelNameRefByPtr(stub: Ptr) -> Ptr {
    lock(&REGISTRY).kernel_name(stub).unwrap_or_default()
}

/// Each query of occupancy, for a `__global__` function or a handle, and with flags or without.
macro_rules! occupancy {
    ($($name:ident(
        $($out:ident),+; $find:ident: $type:ty; $($arg:ident: $arg_type:ty),+ $(; $flags:ident)?
    ) = $query:ident;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            $($out: Out<u32>,)+ function: $type, $($arg: $arg_type,)+ $($flags: u32)?
        ) -> Status {
            api(|rt| {
                $($out.check()?;)+
                $(require($flags <= 1)?;)?
                $query(rt, &rt.$find(function)?.kernel, $($out,)+ $($arg),+)
            })
        }
    )*};
}

occupancy! {
    hipOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks; function_of: Ptr; threads: i32, shared: u64) = active_blocks;
    hipOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        blocks; function_of: Ptr; threads: i32, shared: u64; flags) = active_blocks;
    hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks; function: Handle; threads: i32, shared: u64) = active_blocks;
    hipModuleOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        blocks; function: Handle; threads: i32, shared: u64; flags) = active_blocks;
    hipOccupancyMaxPotentialBlockSize(
        blocks, threads; function_of: Ptr; shared: u64, limit: i32) = best_block;
    hipModuleOccupancyMaxPotentialBlockSize(
        blocks, threads; function: Handle; shared: u64, limit: i32) = best_block;
    hipModuleOccupancyMaxPotentialBlockSizeWithFlags(
        blocks, threads; function: Handle; shared: u64, limit: i32; flags) = best_block;
}

fn active_blocks(
    rt: &Runtime,
    kernel: &Kernel,
    blocks: Out<u32>,
    threads: i32,
    shared: u64,
) -> Result {
    require(threads > 0)?;
    blocks.set(rt.process.launches().resident_blocks(kernel, threads as u32, shared))
}

/// The largest block that the kernel can have, and the grid of them that fills the GPU.
fn best_block(
    rt: &Runtime,
    kernel: &Kernel,
    blocks: Out<u32>,
    threads: Out<u32>,
    shared: u64,
    limit: i32,
) -> Result {
    let gpu = rt.process.gpu(kernel.gpu());
    let limit = if limit > 0 { limit as u32 } else { u32::MAX };
    let most = kernel.info().max_block_threads.min(gpu.max_block_threads);
    let best = limit.min(most).min(rt.process.launches().resident_threads(kernel));
    blocks.set(gpu.compute_units * rt.process.launches().resident_blocks(kernel, best, shared))?;
    threads.set(best)
}
