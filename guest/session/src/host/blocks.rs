//! The table of host memory that kernels may be given, and where each GPU has it.

use std::collections::{BTreeMap, BTreeSet};

use evenbeat_core::arena::Arena;
use evenbeat_core::device::{DeviceAddr, Extent, GpuId};

use crate::os::address_space::page_bytes;

/// The least of a pool that counts as used.
const LEAST_USED: u64 = 256;

/// A range of host memory that a GPU is given as a whole: one buffer, or a pool of small ones.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) extent: Extent,
    /// Every buffer that it has had lies within this many bytes of its start.
    pub(crate) used: u64,
    pub(crate) origin: Origin,
}

/// Where a block's addresses came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The session's addresses for host memory. Any GPU can map pages there.
    Session,
    /// This allocation of a GPU's arena.
    Arena(GpuId, DeviceAddr),
    /// The process's own choice, since no GPU could have followed it anywhere.
    Anywhere,
    /// The program, which may unmap it at any time.
    Registered,
    /// It stands for a module's variable, at this address of a GPU.
    Variable(GpuId, DeviceAddr),
}

/// The pools for one use: memory that this GPU has from the start, or that none has.
pub(crate) type PoolKind = Option<GpuId>;

pub(crate) struct Blocks {
    all: BTreeMap<DeviceAddr, Block>,
    pools: BTreeMap<DeviceAddr, (PoolKind, Arena<()>)>,
    /// For each GPU, the blocks that its kernels do not have at the host's addresses.
    elsewhere: Vec<BTreeSet<DeviceAddr>>,
    /// For each GPU, where those lie.
    vicinities: Vec<Option<Vicinity>>,
    /// The address at which a GPU has a block.
    gpu_addrs: BTreeMap<(DeviceAddr, GpuId), DeviceAddr>,
    /// From each such address that is not the host's address to its block.
    aliases: BTreeMap<DeviceAddr, DeviceAddr>,
    /// The blocks at whose addresses a GPU may have another's memory, so that a kernel would not
    /// fault.
    contested: BTreeSet<(DeviceAddr, GpuId)>,
    /// The blocks that no kernel may write.
    pub(crate) read_only: BTreeSet<DeviceAddr>,
    /// The bytes of the blocks that lie in arenas.
    pub(crate) arena_bytes: u64,
}

/// A range of whole multiples of 4 GiB, in a form that holds no address.
///
/// Each launch reads it, and so leaves it on the program's stack. Kernels' arguments often take in
/// such leftovers, in members that nothing sets, and an address there would get its block shared.
#[derive(Clone, Copy)]
pub(crate) struct Vicinity {
    minus_first: u32,
    more: u32,
}

impl Vicinity {
    /// Comparing halves lets the compiler use vectors on any processor.
    pub(crate) fn has(self, word: u64) -> bool {
        ((word >> 32) as u32).wrapping_add(self.minus_first) <= self.more
    }
}

impl Block {
    pub(crate) fn whole(extent: Extent, origin: Origin) -> Self {
        Self { extent, used: extent.len, origin }
    }

    pub(crate) fn used_extent(&self) -> Extent {
        Extent { len: self.used, ..self.extent }
    }

    /// Whether its pages are ours alone, and stay mapped.
    pub(crate) fn is_own(&self) -> bool {
        !matches!(self.origin, Origin::Registered | Origin::Variable(..))
    }
}

impl Blocks {
    pub(crate) fn new(gpus: usize) -> Self {
        Self {
            all: BTreeMap::new(),
            pools: BTreeMap::new(),
            elsewhere: vec![BTreeSet::new(); gpus],
            vicinities: vec![None; gpus],
            gpu_addrs: BTreeMap::new(),
            aliases: BTreeMap::new(),
            contested: BTreeSet::new(),
            read_only: BTreeSet::new(),
            arena_bytes: 0,
        }
    }

    pub(crate) fn insert(&mut self, block: Block) {
        self.all.insert(block.extent.addr, block);
        self.elsewhere.iter_mut().for_each(|blocks| _ = blocks.insert(block.extent.addr));
        self.find_vicinities();
        self.arena_bytes += bytes_in_arena(&block);
    }

    /// Adds an empty pool.
    pub(crate) fn insert_pool(&mut self, block: Block, kind: PoolKind) {
        self.insert(Block { used: 0, ..block });
        self.pools.insert(block.extent.addr, (kind, Arena::new(block.extent)));
    }

    /// Takes whole pages from a pool that has room.
    pub(crate) fn take_from_pool(&mut self, kind: PoolKind, len: u64) -> Option<DeviceAddr> {
        let pages = len.next_multiple_of(page_bytes());
        let mut pools = self.pools.iter_mut().rev().filter(|(_, pool)| pool.0 == kind);
        let (start, addr) =
            pools.find_map(|(&start, pool)| Some((start, pool.1.allocate(pages, ())?)))?;
        let block = self.all.get_mut(&start)?;
        // It grows by doubling, since each step costs the GPUs an entry in a table.
        let end = (addr.0 - start.0 + len).next_power_of_two();
        block.used = end.max(block.used).clamp(LEAST_USED, block.extent.len);
        Some(addr)
    }

    /// Forgets the buffer at an address, and gives its block if no other lies in that.
    pub(crate) fn remove(&mut self, buffer: DeviceAddr) -> Option<Block> {
        let block = self.at(buffer)?;
        let start = block.extent.addr;
        if let Some((_, pool)) = self.pools.get_mut(&start) {
            pool.free(buffer, ());
            if pool.free_bytes() < block.extent.len {
                return None;
            }
        }
        self.pools.remove(&start);
        self.elsewhere.iter_mut().for_each(|blocks| _ = blocks.remove(&start));
        self.find_vicinities();
        let own = (start, GpuId(0))..=(start, GpuId(u8::MAX));
        self.contested.extract_if(own.clone(), |_| true).for_each(drop);
        for (_, on_gpu) in self.gpu_addrs.extract_if(own, |_, _| true) {
            self.aliases.remove(&on_gpu);
        }
        self.arena_bytes -= bytes_in_arena(&block);
        self.all.remove(&start)
    }

    pub(crate) fn is_pooled(&self, addr: DeviceAddr) -> bool {
        self.at(addr).is_some_and(|block| self.pools.contains_key(&block.extent.addr))
    }

    /// The block that a byte lies in.
    pub(crate) fn at(&self, addr: DeviceAddr) -> Option<Block> {
        let (_, block) = self.all.range(..=addr).next_back()?;
        block.extent.contains(Extent { addr, len: 1 }).then_some(*block)
    }

    /// Notes where a GPU has a block from now on.
    pub(crate) fn set_gpu_addr(&mut self, block: DeviceAddr, gpu: GpuId, on_gpu: DeviceAddr) {
        if !self.all.contains_key(&block) {
            return;
        }
        self.gpu_addrs.insert((block, gpu), on_gpu);
        if on_gpu == block {
            self.elsewhere[gpu.index()].remove(&block);
            self.find_vicinities();
            self.contested.remove(&(block, gpu));
        } else {
            self.aliases.insert(on_gpu, block);
        }
    }

    /// Notes that a GPU may have something else at a block's addresses.
    pub(crate) fn contest(&mut self, block: DeviceAddr, gpu: GpuId) {
        self.contested.extend(self.all.contains_key(&block).then_some((block, gpu)));
    }

    pub(crate) fn is_contested(&self, block: DeviceAddr, gpu: GpuId) -> bool {
        self.contested.contains(&(block, gpu))
    }

    /// Where a GPU's kernels have a byte, if they can reach it.
    pub(crate) fn on_gpu(&self, addr: DeviceAddr, gpu: GpuId) -> Option<DeviceAddr> {
        let start = self.at(addr)?.extent.addr;
        Some(self.gpu_addrs.get(&(start, gpu))?.offset(addr.0 - start.0))
    }

    /// Where the host has a byte that a GPU has at another address.
    pub(crate) fn on_host(&self, addr: DeviceAddr) -> Option<DeviceAddr> {
        let (on_gpu, block) = self.aliases.range(..=addr).next_back()?;
        let offset = addr.0 - on_gpu.0;
        (offset < self.all.get(block)?.extent.len).then(|| block.offset(offset))
    }

    /// The registered blocks that share a page of some size with a range.
    pub(crate) fn registered_near(
        &self,
        extent: Extent,
        page: u64,
    ) -> impl Iterator<Item = &Block> {
        let start = extent.addr.0 - extent.addr.0 % page;
        let end = extent.addr.offset(extent.len).0.next_multiple_of(page);
        let below = self.all.range(..DeviceAddr(end)).rev().map(|(_, block)| block);
        below
            .take_while(move |block| block.extent.addr.0 + block.extent.len > start)
            .filter(|block| block.origin == Origin::Registered)
    }

    /// A range with every address that a GPU's kernels cannot use as it is, if there are any.
    pub(crate) fn vicinity(&self, gpu: GpuId) -> Option<Vicinity> {
        self.vicinities[gpu.index()]
    }

    /// The blocks that a pointer may be meant for: the one that it ends, and the one that it lies
    /// in.
    pub(crate) fn pointed_to_by(&self, pointer: DeviceAddr) -> impl Iterator<Item = DeviceAddr> {
        let near = self.all.range(..=pointer).rev().take(2);
        near.filter(move |(start, block)| pointer.0 - start.0 <= block.used)
            .map(|(&start, _)| start)
    }

    /// Whether a GPU's kernels lack a block at the host's address.
    pub(crate) fn is_elsewhere(&self, block: DeviceAddr, gpu: GpuId) -> bool {
        self.elsewhere[gpu.index()].contains(&block)
    }

    fn find_vicinities(&mut self) {
        let around = |blocks: &BTreeSet<DeviceAddr>| {
            let first = (blocks.first()?.0 >> 32) as u32;
            let last = self.all.get(blocks.last()?)?.extent;
            let more = (last.addr.offset(last.len).0 >> 32) as u32 - first;
            Some(Vicinity { minus_first: first.wrapping_neg(), more })
        };
        self.vicinities = self.elsewhere.iter().map(around).collect();
    }
}

fn bytes_in_arena(block: &Block) -> u64 {
    if matches!(block.origin, Origin::Arena(..)) { block.extent.len } else { 0 }
}
