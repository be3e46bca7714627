//! A context's limits, such as the size of a kernel's stack.

use evenbeat_core::device::Limit;
use evenbeat_guest_common::ffi::Out;
use evenbeat_guest_common::status::{Error, Result};

use crate::current_context::current;
use crate::runtime::Runtime;

const STACK_SIZE: usize = 0;
const MALLOC_HEAP_SIZE: usize = 2;
const DEV_RUNTIME_PENDING_LAUNCH_COUNT: usize = 4;
const SHMEM_SIZE: usize = 7;
/// What the server's driver has for each `CUlimit`. The depth of syncs has none, and shared memory
/// depends on the GPU.
const LIMITS: [Option<u64>; 9] =
    [Some(1024), Some(1 << 20), Some(8 << 20), None, Some(2048), Some(64), Some(0), None, Some(0)];

pub fn get(rt: &Runtime, value: Out<u64>, limit: u32) -> Result {
    let limit = limit as usize;
    if limit == SHMEM_SIZE {
        return value.set(rt.process.gpu(rt.context()?).block_shared_bytes.into());
    }
    let given = rt.with_context(current(), |it| it.limits.get(&limit).copied())?;
    value.set(given.map_or_else(|| default_limit(limit), Ok)?)
}

/// The server's driver raises three of them. The others are hints.
pub fn set(rt: &Runtime, limit: u32, value: u64) -> Result {
    let limit = limit as usize;
    let on_server = match limit {
        STACK_SIZE => Some(Limit::Stack),
        MALLOC_HEAP_SIZE => Some(Limit::Heap),
        DEV_RUNTIME_PENDING_LAUNCH_COUNT => Some(Limit::PendingLaunches),
        _ => None,
    };
    if value > default_limit(limit)?
        && let Some(on_server) = on_server
    {
        rt.raise_limit(rt.context()?, on_server, value)?;
    }
    rt.with_context(current(), |it| _ = it.limits.insert(limit, value))
}

fn default_limit(limit: usize) -> Result<u64> {
    LIMITS.get(limit).ok_or(Error::InvalidValue)?.ok_or(Error::UnsupportedLimit)
}
