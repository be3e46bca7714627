//! Allocations that several processes have. The arena knows one of those as the owner, and hands the
//! allocation to another when that one frees it or goes.

use std::collections::BTreeMap;

use super::gpu::Gpu;
use super::processes::ProcessId;
use crate::device::{DeviceAddr, Extent, GpuId};
use crate::share::{ShareAnswer, ShareId};

#[derive(Default)]
pub(super) struct SharedMemory {
    all: BTreeMap<DeviceAddr, Allocation>,
    /// Those that can still be imported.
    names: BTreeMap<ShareId, DeviceAddr>,
    exported: u64,
}

struct Allocation {
    name: ShareId,
    gpu: GpuId,
    len: u64,
    /// How many times each process must free it.
    holders: BTreeMap<ProcessId, u64>,
}

impl SharedMemory {
    pub(super) fn export(
        &mut self,
        process: ProcessId,
        (id, gpu): (GpuId, &Gpu),
        Extent { addr, len }: Extent,
    ) -> ShareAnswer {
        if let Some(known) = self.all.get(&addr).filter(|it| it.holders.contains_key(&process)) {
            return ShareAnswer::Exported(known.name);
        }
        if !gpu.arena.allocation(addr).is_some_and(|it| it.0 == process && len <= it.1) {
            return ShareAnswer::Gone;
        }
        self.exported += 1;
        let name = ShareId(self.exported);
        self.all.insert(addr, Allocation { name, gpu: id, len, holders: [(process, 1)].into() });
        self.names.insert(name, addr);
        ShareAnswer::Exported(name)
    }

    pub(super) fn import(&mut self, process: ProcessId, name: ShareId) -> ShareAnswer {
        let found = self.names.get(&name).and_then(|&addr| Some((addr, self.all.get_mut(&addr)?)));
        let Some((addr, allocation)) = found else { return ShareAnswer::Gone };
        *allocation.holders.entry(process).or_default() += 1;
        ShareAnswer::Memory(allocation.gpu, Extent { addr, len: allocation.len })
    }

    /// Says whether the process had such an allocation there.
    pub(super) fn free(&mut self, addr: DeviceAddr, process: ProcessId, gpus: &mut [Gpu]) -> bool {
        let count = self.all.get_mut(&addr).and_then(|it| it.holders.get_mut(&process));
        let Some(count) = count else { return false };
        *count -= 1;
        if *count == 0 {
            self.leave(addr, process, gpus);
        }
        true
    }

    pub(super) fn free_all(&mut self, process: ProcessId, gpus: &mut [Gpu]) {
        for addr in self.held_by(process).collect::<Vec<_>>() {
            self.leave(addr, process, gpus);
        }
    }

    pub(super) fn held_by(&self, process: ProcessId) -> impl Iterator<Item = DeviceAddr> {
        self.all.iter().filter(move |(_, it)| it.holders.contains_key(&process)).map(|it| *it.0)
    }

    /// Whether an address lies in, or just after, one that a process has.
    pub(super) fn holds(&self, process: ProcessId, addr: DeviceAddr) -> bool {
        let before = self.all.range(..=addr).next_back();
        before.is_some_and(|(start, it)| {
            addr.0 - start.0 <= it.len && it.holders.contains_key(&process)
        })
    }

    /// The start of the one that a byte lies in.
    pub(super) fn start_of(&self, addr: DeviceAddr) -> Option<DeviceAddr> {
        let (&start, allocation) = self.all.range(..=addr).next_back()?;
        (addr.0 - start.0 < allocation.len).then_some(start)
    }

    /// Lets nobody else import one whose contents are wrong. Gives those that have it, the first time.
    pub(super) fn spoil(&mut self, addr: DeviceAddr) -> Vec<ProcessId> {
        let sound = self.all.get(&addr).filter(|it| self.names.remove(&it.name).is_some());
        sound.into_iter().flat_map(|it| it.holders.keys().copied()).collect()
    }

    /// The workers have gone, and with them the contents of each.
    pub(super) fn reset(&mut self) {
        self.names.clear();
    }

    fn leave(&mut self, addr: DeviceAddr, process: ProcessId, gpus: &mut [Gpu]) {
        let Some(allocation) = self.all.get_mut(&addr) else { return };
        allocation.holders.remove(&process);
        let arena = &mut gpus[allocation.gpu.index()].arena;
        if let Some(&heir) = allocation.holders.keys().next() {
            return arena.hand_over(addr, heir);
        }
        arena.free(addr, process);
        self.names.remove(&allocation.name);
        self.all.remove(&addr);
    }
}
