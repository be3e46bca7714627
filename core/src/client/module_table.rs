//! The modules that one GPU has or is getting, and the processes that use each.
//!
//! A module with no state serves every process that asks for its code, and outlasts them. One with
//! state serves one request, since each load must have its variables' first values.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::catalogue::CodeId;
use super::processes::{ProcessId, Processes};
use super::queues::Queues;
use crate::device::{DeviceAddr, Extent, KernelInfo, Launch, ModuleId, ModuleInfo};
use crate::message::Instruction;

/// The most modules that stay although nobody uses them and they were not preloaded, and the most
/// bytes of their code.
const IDLE_MODULES: usize = 1024;
const IDLE_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct ModuleTable {
    all: BTreeMap<ModuleId, Module>,
    by_code: BTreeSet<(CodeId, ModuleId)>,
    /// The size of each variable. Those of a module that has gone may overlap others.
    globals: BTreeMap<(DeviceAddr, ModuleId), u64>,
    /// Those that stay in case their code is asked for again, oldest first.
    idle: VecDeque<ModuleId>,
    idle_bytes: u64,
    /// The modules that there have been.
    pub(super) count: u32,
    /// Those that the worker has been told to unload.
    pub(super) unloads: u64,
}

pub(super) struct Module {
    pub(super) code: CodeId,
    /// The size of that, once a load has been sent.
    pub(super) bytes: u32,
    pub(super) state: LoadState,
    /// It is taken to have state until a worker says that it has none.
    pub(super) has_state: bool,
    /// The worker describes a preloaded module only once a process wants it.
    pub(super) info: Option<ModuleInfo>,
    is_preloaded: bool,
    /// The process that it is set aside for, if it has state.
    pub(super) holder: Option<ProcessId>,
    /// How many times each process has been given it, and has yet to give it up.
    users: BTreeMap<ProcessId, usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum LoadState {
    Pending,
    Loaded,
    /// It was with a worker that has gone, and another load of its code would be as good.
    Gone,
    /// The same, but none would.
    Lost,
}

impl ModuleTable {
    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn get(&self, id: ModuleId) -> Option<&Module> {
        self.all.get(&id)
    }

    pub(super) fn get_mut(&mut self, id: ModuleId) -> Option<&mut Module> {
        self.all.get_mut(&id)
    }

    pub(super) fn with_code(&self, code: CodeId) -> impl Iterator<Item = (ModuleId, &Module)> {
        let ids = self.by_code.range((code, ModuleId(0))..=(code, ModuleId(u32::MAX)));
        ids.map(|&(_, id)| (id, &self.all[&id]))
    }

    pub(super) fn used_by(&self, process: ProcessId) -> impl Iterator<Item = (ModuleId, &Module)> {
        self.all.iter().filter(move |(_, it)| it.uses(process) > 0).map(|(&id, it)| (id, it))
    }

    pub(super) fn may_print(&self, process: ProcessId) -> bool {
        self.kernels_of(process).any(|kernel| kernel.calls_host)
    }

    /// Whether a kernel that one of its kernels launches may print.
    pub(super) fn children_may_print(&self, process: ProcessId) -> bool {
        self.kernels_of(process).any(|kernel| kernel.calls_host && kernel.nvidia.launches_children)
    }

    fn kernels_of(&self, process: ProcessId) -> impl Iterator<Item = &KernelInfo> {
        let infos = self.used_by(process).filter_map(|(_, module)| module.info.as_ref());
        infos.flat_map(|info| &info.kernels)
    }

    /// Enters a module that is yet to load, unless every number has been used.
    pub(super) fn add(&mut self, code: CodeId, holder: Option<ProcessId>) -> Option<ModuleId> {
        let id = ModuleId(self.count);
        self.count = self.count.checked_add(1)?;
        let module = Module {
            code,
            bytes: 0,
            state: LoadState::Pending,
            has_state: true,
            info: None,
            is_preloaded: false,
            holder,
            users: BTreeMap::new(),
        };
        self.all.insert(id, module);
        self.by_code.insert((code, id));
        Some(id)
    }

    /// Notes what a loaded module holds.
    pub(super) fn describe(&mut self, id: ModuleId, info: ModuleInfo) {
        let Some(module) = self.all.get_mut(&id).filter(|it| it.info.is_none()) else { return };
        for Extent { addr, len } in info.globals.iter().map(|global| global.extent) {
            // Variables can alias. The longest at an address covers the others.
            let longest = self.globals.entry((addr, id)).or_insert(len);
            *longest = len.max(*longest);
        }
        module.has_state = info.has_state;
        module.info = Some(info);
    }

    /// Gives a module to a process, if it has been described.
    pub(super) fn adopt(&mut self, id: ModuleId, process: ProcessId) -> Option<ModuleInfo> {
        let module = self.all.get_mut(&id)?;
        let info = module.info.clone()?;
        module.holder.get_or_insert(process);
        *module.users.entry(process).or_default() += 1;
        self.wake(id);
        Some(info)
    }

    /// Counts a module as preloaded. With no state it then stays until it is discarded, and
    /// otherwise it is set aside for the process, if there is one.
    pub(super) fn keep(&mut self, id: ModuleId, holder: Option<ProcessId>) {
        self.wake(id);
        let Some(module) = self.all.get_mut(&id) else { return };
        module.is_preloaded = true;
        module.holder = module.holder.or(holder);
    }

    /// Undoes [`keep`](Self::keep) for the modules of some code, and unloads those that nobody has.
    pub(super) fn discard(&mut self, code: CodeId, queues: &mut Queues) {
        for id in self.with_code(code).map(|(id, _)| id).collect::<Vec<_>>() {
            let Some(module) = self.all.get_mut(&id) else { continue };
            module.is_preloaded = false;
            if !module.is_used() && module.state != LoadState::Pending {
                self.remove(id, queues);
            }
        }
    }

    /// Undoes one [`adopt`](Self::adopt).
    pub(super) fn release(&mut self, id: ModuleId, process: ProcessId, queues: &mut Queues) {
        let Some(module) = self.all.get_mut(&id) else { return };
        let Some(uses) = module.users.remove(&process) else { return };
        module.users.extend((uses > 1).then_some((process, uses - 1)));
        self.shelve(id, queues);
    }

    /// Takes all that a process has, and all that was set aside for it. Whether it used the latter
    /// must not show in what is loaded for the next.
    pub(super) fn release_all(&mut self, process: ProcessId, queues: &mut Queues) {
        let mut freed = Vec::new();
        for (&id, module) in &mut self.all {
            let was_held = module.has_state && module.holder == Some(process);
            freed.extend((module.users.remove(&process).is_some() || was_held).then_some(id));
        }
        freed.into_iter().for_each(|id| self.shelve(id, queues));
    }

    /// Decides what becomes of a module that may have lost its last user. One that is on its way is
    /// left for the caller to shelve when it has loaded.
    pub(super) fn shelve(&mut self, id: ModuleId, queues: &mut Queues) {
        let Some(module) = self.all.get(&id) else { return };
        if !module.users.is_empty() || module.state == LoadState::Pending {
            return;
        }
        if module.has_state || module.state != LoadState::Loaded {
            self.remove(id, queues);
        } else if !module.is_preloaded {
            self.idle_bytes += u64::from(module.bytes);
            self.idle.push_back(id);
            while self.idle.len() > IDLE_MODULES || self.idle_bytes > IDLE_BYTES {
                self.remove(self.idle[0], queues);
            }
        }
    }

    pub(super) fn remove(&mut self, id: ModuleId, queues: &mut Queues) {
        self.wake(id);
        let Some(module) = self.all.remove(&id) else { return };
        self.by_code.remove(&(module.code, id));
        for global in module.info.iter().flat_map(|info| &info.globals) {
            self.globals.remove(&(global.extent.addr, id));
        }
        if module.state == LoadState::Loaded {
            self.unload(id, queues);
        }
    }

    /// Tells the worker to give up a module that it has.
    pub(super) fn unload(&mut self, id: ModuleId, queues: &mut Queues) {
        self.unloads += 1;
        queues.instruct(&Instruction::Unload(id));
    }

    /// The worker has gone. Only modules that a process has are still of interest.
    pub(super) fn reset(&mut self, processes: &Processes, queues: &mut Queues) {
        let mut unused = Vec::new();
        for (&id, module) in &mut self.all {
            let has_run = module.users.keys().any(|&user| processes.has_begun(user));
            module.state = match module.state {
                LoadState::Lost => LoadState::Lost,
                LoadState::Loaded if module.has_state && has_run => LoadState::Lost,
                _ => LoadState::Gone,
            };
            unused.extend(module.users.is_empty().then_some(id));
        }
        unused.into_iter().for_each(|id| self.remove(id, queues));
    }

    pub(super) fn kernel(&self, process: ProcessId, launch: &Launch) -> Option<&KernelInfo> {
        let module = self.all.get(&launch.module).filter(|module| module.uses(process) > 0)?;
        module.info.as_ref()?.kernels.get(launch.kernel as usize)
    }

    /// A process with a variable that holds some bytes.
    pub(super) fn owner_of(&self, span: Extent) -> Option<ProcessId> {
        let before = self.globals.range(..=(span.addr, ModuleId(u32::MAX))).rev();
        let mut holding = before.filter(|&(&(addr, _), &len)| Extent { addr, len }.contains(span));
        holding.find_map(|((_, id), _)| self.all[id].users.keys().next().copied())
    }

    pub(super) fn globals_of(&self, process: ProcessId) -> impl Iterator<Item = Extent> {
        let infos = self.used_by(process).filter_map(|(_, module)| module.info.as_ref());
        infos.flat_map(|info| &info.globals).map(|global| global.extent)
    }

    /// Takes a module off the list of idle ones, if it is there.
    fn wake(&mut self, id: ModuleId) {
        if let Some(at) = self.idle.iter().position(|&idle| idle == id) {
            self.idle.remove(at);
            self.idle_bytes -= u64::from(self.all[&id].bytes);
        }
    }
}

impl Module {
    pub(super) fn uses(&self, process: ProcessId) -> usize {
        self.users.get(&process).copied().unwrap_or(0)
    }

    pub(super) fn is_used(&self) -> bool {
        !self.users.is_empty()
    }

    /// Whether a process that asks for its code may have it.
    pub(super) fn is_free_for(&self, process: ProcessId) -> bool {
        let is_fresh = !self.is_used() && self.holder.is_none_or(|holder| holder == process);
        self.state == LoadState::Loaded && (!self.has_state || is_fresh)
    }

    /// Whether another load gave what its processes were told. They may have the addresses of its
    /// variables.
    pub(super) fn is_like(&self, other: &ModuleInfo) -> bool {
        self.info.as_ref().is_some_and(|info| {
            info.kernels == other.kernels
                && info.made == other.made
                && (!other.has_state || info.globals == other.globals)
        })
    }
}
