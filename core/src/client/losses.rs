//! What idle processes lost when their workers went, or to the [zeros](super::zeros) of one that died.
//!
//! Such a process fails only if it asks for GPU work while it still has anything that is lost. So one
//! goes on that frees its memory first, or had none, or whose memory has been
//! [quarantined](super::quarantine). Its modules are loaded again first.

use std::collections::{BTreeMap, BTreeSet};

use super::gpu::Gpu;
use super::processes::ProcessId;
use crate::device::DeviceAddr;
use crate::failure::Failure;

#[derive(Default)]
pub(super) struct Losses(BTreeMap<ProcessId, Loss>);

struct Loss {
    failure: Failure,
    /// Its allocations whose contents have gone.
    memory: BTreeSet<DeviceAddr>,
    /// Whether it has asked for work since, which waits for its modules.
    is_returning: bool,
}

impl Losses {
    /// Notes what a process has on GPUs that were reset. Memory that was never used is no loss,
    /// but another process may have used what is `shared`.
    pub(super) fn add(
        &mut self,
        process: ProcessId,
        failure: &Failure,
        has_begun: bool,
        shared: Vec<DeviceAddr>,
        gpus: &[Gpu],
    ) {
        let loss = self.renew(process, failure);
        loss.memory.extend(shared);
        for gpu in gpus.iter().filter(|_| has_begun) {
            loss.memory.extend(gpu.arena.owned_by(process).map(|extent| extent.addr));
        }
    }

    /// Notes a shared allocation that zeros may have reached.
    pub(super) fn add_zeros(&mut self, process: ProcessId, addr: DeviceAddr) {
        let loss = self.renew(process, &Failure::Zeros);
        loss.failure = Failure::Zeros;
        loss.memory.insert(addr);
    }

    pub(super) fn is_to_zeros(&self, process: ProcessId) -> bool {
        self.0.get(&process).is_some_and(|loss| loss.failure == Failure::Zeros)
    }

    pub(super) fn free(&mut self, process: ProcessId, addr: DeviceAddr) {
        self.0.entry(process).and_modify(|loss| _ = loss.memory.remove(&addr));
    }

    pub(super) fn remove(&mut self, process: ProcessId) {
        self.0.remove(&process);
    }

    /// Call when a process asks for GPU work.
    pub(super) fn admit(&mut self, process: ProcessId, gpus: &mut [Gpu]) -> Result<(), Failure> {
        let Some(loss) = self.0.get_mut(&process).filter(|loss| !loss.is_returning) else {
            return Ok(());
        };
        loss.check(process, gpus)?;
        loss.is_returning = true;
        gpus.iter_mut().for_each(|gpu| gpu.modules.reload(process));
        Ok(())
    }

    /// Whether a process's work must wait for its modules.
    pub(super) fn holds(&self, process: ProcessId) -> bool {
        self.0.get(&process).is_some_and(|loss| loss.is_returning)
    }

    /// Lets go of the processes whose loads are over, and returns those of them that cannot go on.
    pub(super) fn release(&mut self, gpus: &[Gpu]) -> Vec<(ProcessId, Failure)> {
        let is_back = |&process: &ProcessId, loss: &mut Loss| {
            let is_busy =
                |gpu: &Gpu| gpu.modules.is_reloading(process) || gpu.pages.is_quarantining(process);
            loss.is_returning && !gpus.iter().any(is_busy)
        };
        let back = self.0.extract_if(.., is_back);
        back.filter_map(|(process, loss)| Some((process, loss.check(process, gpus).err()?)))
            .collect()
    }

    fn renew(&mut self, process: ProcessId, failure: &Failure) -> &mut Loss {
        let new =
            || Loss { failure: failure.clone(), memory: BTreeSet::new(), is_returning: false };
        let loss = self.0.entry(process).or_insert_with(new);
        loss.is_returning = false;
        loss
    }
}

impl Loss {
    fn check(&self, process: ProcessId, gpus: &[Gpu]) -> Result<(), Failure> {
        let has_lost = |gpu: &Gpu| {
            gpu.modules.has_lost(process)
                || gpu.cached_graphs.has_lost(process)
                || gpu.pages.has_lost(process)
                || gpu.quarantine.exposes_loss(process, &gpu.pages)
        };
        let is_whole = self.memory.is_empty() && !gpus.iter().any(has_lost);
        if is_whole { Ok(()) } else { Err(self.failure.clone()) }
    }
}
