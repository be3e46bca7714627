//! Keeps a forked child's kernels out of its parent's memory.
//!
//! The child has all its parent's pointers, and the arena is one for both. A kernel can get one of
//! them only in its arguments or in an upload, so a child's are searched. What it has imported is its own.

use std::collections::BTreeMap;
use std::ops::Range;

use super::gpu::Gpu;
use super::processes::ProcessId;
use super::shared_memory::SharedMemory;
use crate::arena::Arena;
use crate::cached_graph::work_in;
use crate::device::{DeviceAddr, Launch};
use crate::failure::Failure;
use crate::program::{GpuOp, Op};

/// The children whose ancestors had GPU memory.
#[derive(Default)]
pub(super) struct Forks(BTreeMap<ProcessId, Child>);

/// All that a process can own of what kernels reach.
#[derive(Clone, Copy)]
pub(super) struct Memory<'a> {
    pub(super) gpus: &'a [Gpu],
    /// Those of host memory, and the reserved ones.
    pub(super) addresses: [&'a Arena<ProcessId>; 2],
    pub(super) shared: &'a SharedMemory,
}

pub(super) struct Child {
    id: ProcessId,
    ancestors: Vec<ProcessId>,
    /// All that they had lies in here.
    bounds: Range<u64>,
}

impl Forks {
    pub(super) fn add(&mut self, child: Option<Child>) {
        self.0.extend(child.map(|child| (child.id, child)));
    }

    pub(super) fn remove(&mut self, process: ProcessId) {
        self.0.remove(&process);
    }

    pub(super) fn is_child(&self, process: ProcessId) -> bool {
        self.0.contains_key(&process)
    }

    /// Searches the arguments of an operation's launches. A packed structure can have a pointer at
    /// any byte.
    pub(super) fn check_op(
        &self,
        process: ProcessId,
        op: &Op,
        memory: Memory<'_>,
        on: &Gpu,
    ) -> Result<(), Failure> {
        let Some(child) = self.0.get(&process) else { return Ok(()) };
        let check_launch = |launch: &Launch| {
            let params =
                on.modules.table.kernel(process, launch).into_iter().flat_map(|it| &it.params);
            let args = params.filter_map(|param| {
                launch.args.get(param.offset as usize..)?.get(..param.size as usize)
            });
            let words = args.flat_map(|arg| arg.array_windows().copied());
            child.check(words, memory, "a kernel's arguments hold")
        };
        let check_work = |work: &GpuOp| match work {
            GpuOp::Launch(launch) => check_launch(launch),
            _ => Ok(()),
        };
        match op {
            Op::Gpu(work) => check_work(work),
            Op::Write(_, part) => work_in(part).try_for_each(check_work),
            _ => Ok(()),
        }
    }

    /// Searches a piece of an upload.
    pub(super) fn check_piece(
        &self,
        process: ProcessId,
        bytes: &[u8],
        memory: Memory<'_>,
    ) -> Result<(), Failure> {
        let Some(child) = self.0.get(&process) else { return Ok(()) };
        child.check(bytes.array_windows().step_by(4).copied(), memory, "a copy to the GPU holds")
    }
}

impl Child {
    /// Gives `None` if its ancestors have nothing.
    pub(super) fn of(id: ProcessId, ancestors: Vec<ProcessId>, memory: Memory<'_>) -> Option<Self> {
        let owned = ancestors.iter().flat_map(|&it| {
            let on_gpus = memory.gpus.iter().flat_map(move |gpu| gpu.owned_by(it));
            on_gpus.chain(memory.addresses.into_iter().flat_map(move |all| all.owned_by(it)))
        });
        let bounds = owned
            .map(|extent| extent.addr.0..extent.addr.0.saturating_add(extent.len))
            .reduce(|all, one| all.start.min(one.start)..all.end.max(one.end));
        bounds.map(|bounds| Self { id, ancestors, bounds })
    }

    fn check(
        &self,
        words: impl Iterator<Item = [u8; 8]>,
        memory: Memory<'_>,
        what: &str,
    ) -> Result<(), Failure> {
        let is_inherited = |word: &u64| {
            let addr = DeviceAddr(*word);
            let elsewhere = memory.addresses.iter().map(|all| all.owner_at(addr));
            let mut owners =
                memory.gpus.iter().map(|gpu| gpu.owner_at(addr)).chain(elsewhere).flatten();
            self.bounds.contains(word)
                && owners.any(|owner| self.ancestors.contains(&owner))
                && !memory.shared.holds(self.id, addr)
        };
        match words.map(u64::from_le_bytes).find(is_inherited) {
            Some(word) => Err(Failure::Forked(format!("{what} the parent's address {word:#x}"))),
            None => Ok(()),
        }
    }
}
