//! Stream-ordered allocation.
//!
//! A block that is freed in a stream stays in its pool. That stream may have it again at once, and
//! any other once it waits for the free or that has happened. What a pool holds beyond its
//! threshold goes back to the arena at the next synchronisation.

use std::collections::{BTreeMap, HashMap};

use evenbeat_core::device::DeviceAddr;
use evenbeat_guest::{EventId, GpuId, Kind, StreamId, lock};

use crate::entry::refuse_call;
use crate::face::Abi;
use crate::ffi::{Access, Class, Handle, In, Location, Out, Ptr, require, require_or};
use crate::memory::give;
use crate::runtime::Runtime;
use crate::status::{Error, Result};

/// Freed blocks that a pool keeps. One more goes back to the arena in stream order.
const IDLE_BLOCKS: usize = 256;
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED: u32 = 7;
const USED_HIGH: u32 = 8;

#[derive(Default)]
pub struct Pools {
    all: BTreeMap<Handle, Pool>,
    /// For each GPU, the pool that the program has put in place of its default one.
    chosen: HashMap<GpuId, Handle>,
    /// The pool and size of each block that the program has.
    lent: HashMap<Ptr, (Handle, u64)>,
}

#[derive(Default)]
struct Pool {
    gpu: GpuId,
    idle: Vec<Idle>,
    /// Zero for no limit.
    most: u64,
    threshold: u64,
    /// The three kinds of reuse, by attribute, that the program has switched off.
    forbidden: [bool; 3],
    used: u64,
    used_high: u64,
    reserved_high: u64,
}

#[derive(Clone, Copy)]
struct Idle {
    addr: DeviceAddr,
    len: u64,
    stream: StreamId,
    freed: EventId,
}

/// The front of `hipMemPoolProps` and `CUmemPoolProps`.
#[repr(C)]
pub struct Properties {
    kind: u32,
    shareable_as: u32,
    location: Location,
    security: Ptr,
    most: u64,
}

impl Pools {
    /// Ends any pool's claim on a block that is about to be freed, and says which had one. Fails
    /// if the block was freed before.
    pub(crate) fn take_out(&mut self, ptr: Ptr) -> Result<Option<Handle>> {
        let mut idle = self.all.values().flat_map(|pool| &pool.idle);
        require(!idle.any(|block| Ptr::from(block.addr) == ptr))?;
        let Some((handle, len)) = self.lent.remove(&ptr) else { return Ok(None) };
        Ok(self.all.get_mut(&handle).map(|pool| pool.used -= len).map(|()| handle))
    }

    /// Forgets the pools of a GPU, and the blocks that they have lent.
    pub fn forget(&mut self, rt: &Runtime, gpu: GpuId) -> Result {
        self.chosen.remove(&gpu);
        self.lent.retain(|&ptr, _| rt.place(ptr).is_ok_and(|place| place.buffer.gpu != gpu));
        self.all
            .extract_if(.., |_, pool| pool.gpu == gpu)
            .try_for_each(|(_, mut pool)| pool.trim(rt, 0))?;
        // The program may still have its handle.
        self.default_pool(gpu);
        Ok(())
    }

    /// A GPU's default pool, which is made when first asked for.
    fn default_pool(&mut self, gpu: GpuId) -> Handle {
        let handle = default_handle(gpu);
        self.all.entry(handle).or_insert_with(|| Pool { gpu, ..Pool::default() });
        handle
    }

    fn current(&mut self, gpu: GpuId) -> Handle {
        self.chosen.get(&gpu).copied().unwrap_or_else(|| self.default_pool(gpu))
    }

    fn pool(&mut self, handle: Handle) -> Result<&mut Pool> {
        self.all.get_mut(&handle).ok_or(Error::InvalidValue)
    }
}

/// It is far above the numbers of the pools that a program makes.
fn default_handle(gpu: GpuId) -> Handle {
    Handle::new(Class::Pool, (1 << 48) + u64::from(gpu.0))
}

impl Pool {
    fn reserved(&self) -> u64 {
        self.used + self.idle.iter().map(|block| block.len).sum::<u64>()
    }

    /// Takes an idle block that is at most an eighth too large.
    fn reuse(&mut self, rt: &Runtime, len: u64, stream: StreamId) -> Result<Option<Idle>> {
        let [after_waits, once_done, _] = self.forbidden.map(|forbidden| !forbidden);
        for (index, &block) in self.idle.iter().enumerate() {
            if block.len.checked_sub(len).is_some_and(|spare| spare <= len / 8)
                && (block.stream == stream
                    || after_waits && rt.process.events().is_awaited_by(stream, block.freed)?
                    || once_done && rt.process.events().has_happened(block.freed)?)
            {
                rt.process.events().destroy(block.freed)?;
                return Ok(Some(self.idle.remove(index)));
            }
        }
        Ok(None)
    }

    /// Gives back blocks whose free has happened, while the pool holds more than `keep` bytes.
    fn trim(&mut self, rt: &Runtime, keep: u64) -> Result {
        let mut reserved = self.reserved();
        for index in (0..self.idle.len()).rev() {
            if reserved > keep && rt.process.events().has_happened(self.idle[index].freed)? {
                let block = self.idle.remove(index);
                reserved -= block.len;
                block.release(rt)?;
            }
        }
        Ok(())
    }
}

impl Idle {
    /// Waits for the free to happen.
    fn release(self, rt: &Runtime) -> Result {
        rt.process.memory().free_at(self.freed, self.addr)?;
        Ok(rt.process.events().destroy(self.freed)?)
    }
}

impl Runtime {
    pub(crate) fn trim_pools(&self) -> Result {
        lock(&self.pools).all.values_mut().try_for_each(|pool| pool.trim(self, pool.threshold))
    }

    /// Gives back every idle block, however long that takes, and says whether there were any.
    pub(crate) fn empty_pools(&self) -> Result<bool> {
        let idle: Vec<_> =
            lock(&self.pools).all.values_mut().flat_map(|pool| pool.idle.drain(..)).collect();
        idle.iter().try_for_each(|block| block.release(self))?;
        Ok(!idle.is_empty())
    }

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
        let (addr, len) = match pool.reuse(self, len, stream)? {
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
    give(&ptr, len, || rt.allocate_from(pool, len, stream))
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
    give(&ptr, len, || rt.allocate_from(pool, len, stream))
}

pub fn free_async(rt: &'static Runtime, ptr: Ptr, stream: Handle) -> Result {
    let addr = ptr.addr()?;
    let stream = rt.stream_or(stream, Error::InvalidHandle)?;
    let buffer = rt.place(ptr)?.buffer;
    if rt.process.captures().capture(stream, || rt.process.graph_memory().free_work(addr))? {
        return Ok(());
    }
    if let Some(freed) = rt.process.graph_memory().free_live(addr) {
        return Ok(freed?);
    }
    if buffer.kind != Kind::Device || lock(&rt.virtual_memory).holds(ptr) {
        return rt.free(ptr);
    }
    let home = lock(&rt.pools).take_out(ptr)?;
    lock(&rt.notes).remove(&buffer.id);
    if let Some(home) = home {
        let freed = rt.process.events().create(false)?;
        rt.process.events().record(freed, stream)?;
        match lock(&rt.pools).pool(home) {
            Ok(pool) if pool.idle.len() < IDLE_BLOCKS => {
                pool.idle.push(Idle { addr, len: buffer.extent.len, stream, freed });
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
    destroyed.trim(rt, 0)?;
    let heir = pools.default_pool(destroyed.gpu);
    pools.pool(heir)?.idle.append(&mut destroyed.idle);
    Ok(())
}

pub fn trim_to(rt: &Runtime, pool: Handle, keep: u64) -> Result {
    lock(&rt.pools).pool(pool)?.trim(rt, keep)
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
        require(access.flags <= Access::READ_WRITE)
    })
}

pub fn get_access(rt: &Runtime, flags: Out<u32>, pool: Handle, location: In<Location>) -> Result {
    let home = lock(&rt.pools).pool(pool)?.gpu;
    let gpu = rt.gpu(location.get()?.device()?).or(Err(Error::InvalidValue))?;
    flags.set(if gpu == home { Access::READ_WRITE } else { 0 })
}
