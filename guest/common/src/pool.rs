//! Stream-ordered allocation. [`state::pools`](crate::state::pools) says how blocks are used again.

use evenbeat_core::device::DeviceAddr;
use evenbeat_guest::{Kind, StreamId, lock};

use crate::abi::Abi;
use crate::entry::refuse_call;
use crate::ffi::{Access, Class, Handle, In, Location, Out, Ptr, require, require_or};
use crate::memory::write_allocation;
use crate::runtime::Runtime;
use crate::state::pools::{FreedBlock, Pool, default_handle};
use crate::status::{Error, Result};

/// The freed blocks that a pool keeps at most. One more goes back to the arena in stream order.
const IDLE_BLOCKS: usize = 256;
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED: u32 = 7;
const USED_HIGH: u32 = 8;

/// The front of `hipMemPoolProps` and `CUmemPoolProps`.
#[repr(C)]
pub struct Properties {
    kind: u32,
    shareable_as: u32,
    location: Location,
    security: Ptr,
    most: u64,
}

impl Runtime {
    fn allocate_from(&self, handle: Handle, len: u64, stream: StreamId) -> Result<DeviceAddr> {
        let gpu = lock(&self.pools).pool(handle)?.gpu;
        let mut captured = DeviceAddr::default();
        let node = || {
            self.process
                .graph_memory()
                .allocate_work(gpu, len)
                .map(|(work, addr)| (captured = addr, work).1)
        };
        if self.process.captures().capture(stream, node)? {
            return Ok(captured);
        }
        let mut pools = lock(&self.pools);
        let pool = pools.pool(handle)?;
        let (addr, len) = match pool.reuse(&self.process, len, stream)? {
            Some(block) => (block.addr, block.len),
            None => {
                let fits = pool.most == 0 || pool.used.saturating_add(len) <= pool.most;
                require_or(fits, Error::OutOfMemory)?;
                drop(pools);
                let addr = self.allocate(gpu, len, 0)?;
                pools = lock(&self.pools);
                (addr, len)
            }
        };
        if let Ok(pool) = pools.pool(handle) {
            pool.used += len;
            pool.used_high = pool.used_high.max(pool.used);
            pool.reserved_high = pool.reserved_high.max(pool.reserved());
            pools.lent.insert(addr.into(), (handle, len));
        }
        Ok(addr)
    }
}

pub fn malloc_async(rt: &'static Runtime, ptr: Out<Ptr>, len: u64, stream: Handle) -> Result {
    let stream = ptr.check().and(rt.stream_or(stream, Error::InvalidHandle))?;
    let pool = lock(&rt.pools).current(stream.gpu());
    write_allocation(&ptr, len, || rt.allocate_from(pool, len, stream))
}

pub fn malloc_from_pool_async(
    rt: &'static Runtime,
    ptr: Out<Ptr>,
    len: u64,
    pool: Handle,
    stream: Handle,
) -> Result {
    require(!ptr.is_null() && !pool.is_null())?;
    let stream = rt.stream_or(stream, Error::InvalidHandle)?;
    write_allocation(&ptr, len, || rt.allocate_from(pool, len, stream))
}

pub fn free_async(rt: &'static Runtime, ptr: Ptr, stream: Handle) -> Result {
    let addr = ptr.addr()?;
    let stream = rt.stream_or(stream, Error::InvalidHandle)?;
    let buffer = rt.locate(ptr)?.buffer;
    if rt.process.captures().capture(stream, || rt.process.graph_memory().free_work(addr))? {
        return Ok(());
    }
    if let Some(freed) = rt.process.graph_memory().free_live(addr) {
        return Ok(freed?);
    }
    let is_imported = lock(&rt.imports).contains_key(&buffer.id);
    if buffer.kind != Kind::Device || is_imported || lock(&rt.virtual_memory).holds(ptr) {
        return rt.free(ptr);
    }
    let home = lock(&rt.pools).take_out(ptr)?;
    lock(&rt.buffer_settings).remove(&buffer.id);
    if let Some(home) = home {
        let freed = rt.process.events().create(false)?;
        rt.process.events().record(freed, stream)?;
        match lock(&rt.pools).pool(home) {
            Ok(pool) if pool.idle.len() < IDLE_BLOCKS => {
                pool.idle.push(FreedBlock { addr, len: buffer.extent.len, stream, freed });
                return Ok(());
            }
            _ => rt.process.events().destroy(freed)?,
        }
    }
    Ok(rt.process.memory().free_after(stream, addr)?)
}

pub fn create(rt: &Runtime, pool: Out<Handle>, properties: In<Properties>) -> Result {
    const PINNED: u32 = 1;

    let properties = pool.check().and(properties.get())?;
    let gpu = rt.gpu(properties.location.device()?).or(Err(Error::InvalidValue))?;
    require(properties.kind == PINNED)?;
    if properties.shareable_as != 0 {
        return Err(refuse_call("with handles for other processes"));
    }
    let most = if rt.abi == Abi::V5 { 0 } else { properties.most };
    let handle = rt.new_handle(Class::Pool);
    lock(&rt.pools).all.insert(handle, Pool { gpu, most, ..Pool::default() });
    pool.set(handle)
}

/// Blocks that the program still has become ordinary allocations.
pub fn destroy(rt: &Runtime, pool: Handle) -> Result {
    require(rt.gpus().all(|gpu| pool != default_handle(gpu)))?;
    let mut pools = lock(&rt.pools);
    let mut destroyed = pools.all.remove(&pool).ok_or(Error::InvalidValue)?;
    pools.chosen.retain(|_, chosen| *chosen != pool);
    destroyed.trim(&rt.process, 0)?;
    let heir = pools.default_pool(destroyed.gpu);
    pools.pool(heir)?.idle.append(&mut destroyed.idle);
    Ok(())
}

pub fn trim_to(rt: &Runtime, pool: Handle, keep: u64) -> Result {
    lock(&rt.pools).pool(pool)?.trim(&rt.process, keep)
}

pub fn device_get_default_mem_pool(rt: &Runtime, pool: Out<Handle>, device: i32) -> Result {
    pool.check().and(rt.gpu(device)).and_then(|gpu| pool.set(lock(&rt.pools).default_pool(gpu)))
}

pub fn device_get_mem_pool(rt: &Runtime, pool: Out<Handle>, device: i32) -> Result {
    pool.set(lock(&rt.pools).current(rt.gpu(device).or(Err(Error::InvalidValue))?))
}

pub fn device_set_mem_pool(rt: &Runtime, device: i32, pool: Handle) -> Result {
    let mut pools = lock(&rt.pools);
    let gpu = rt.gpu(device).or(Err(Error::InvalidValue))?;
    require_or(pools.pool(pool)?.gpu == gpu, Error::InvalidDevice)?;
    pools.chosen.insert(gpu, pool);
    Ok(())
}

pub fn set_attribute(rt: &Runtime, pool: Handle, attribute: u32, value: In<u8>) -> Result {
    let mut pools = lock(&rt.pools);
    let pool = pools.pool(pool)?;
    let size = || value.cast::<u64>().get().copied();
    match attribute {
        1..=3 => pool.forbidden[attribute as usize - 1] = *value.cast::<i32>().get()? == 0,
        RELEASE_THRESHOLD => pool.threshold = size()?,
        RESERVED_HIGH if size()? == 0 => pool.reserved_high = 0,
        USED_HIGH if size()? == 0 => pool.used_high = 0,
        _ => return Err(Error::InvalidValue),
    }
    Ok(())
}

pub fn get_attribute(rt: &Runtime, pool: Handle, attribute: u32, value: Out<()>) -> Result {
    let mut pools = lock(&rt.pools);
    let pool = pools.pool(pool)?;
    value.cast().set(match attribute {
        1..=3 => return value.cast().set(i32::from(!pool.forbidden[attribute as usize - 1])),
        RELEASE_THRESHOLD => pool.threshold,
        RESERVED => pool.reserved(),
        RESERVED_HIGH => pool.reserved_high,
        USED => pool.used,
        USED_HIGH => pool.used_high,
        _ => return Err(Error::InvalidValue),
    })
}

/// A GPU can always read and write its own pools, and never those of another.
pub fn set_access(rt: &Runtime, pool: Handle, accesses: In<Access>, count: usize) -> Result {
    let home = lock(&rt.pools).pool(pool)?.gpu;
    accesses.array(0)?;
    require_or(count <= rt.gpus().count(), Error::InvalidDevice)?;
    accesses.array(count)?.iter().try_for_each(|access| {
        let is_home = rt.gpu(access.location.device()?)? == home;
        require_or(is_home == (access.flags != 0), Error::InvalidDevice)?;
        require(access.flags <= Access::READ_WRITE)?;
        match access.flags {
            0 | Access::READ_WRITE => Ok(()),
            _ => Err(refuse_call("to make a pool read-only")),
        }
    })
}

pub fn get_access(rt: &Runtime, flags: Out<u32>, pool: Handle, location: In<Location>) -> Result {
    let home = lock(&rt.pools).pool(pool)?.gpu;
    let gpu = rt.gpu(location.get()?.device()?).or(Err(Error::InvalidValue))?;
    flags.set(if gpu == home { Access::READ_WRITE } else { 0 })
}
