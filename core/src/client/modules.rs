//! The modules of one GPU: their loads, and what the worker said of them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::catalogue::CodeId;
use super::code::Code;
use super::processes::{ProcessId, Processes};
use super::queues::Queues;
use super::transfers::Tally;
use crate::device::{DeviceAddr, Extent, KernelInfo, Launch, ModuleId, ModuleInfo};
use crate::failure::{Failure, LoadError, Violation, ensure};
use crate::limits::{LOAD_ATTEMPTS, MODULES};
use crate::message::Instruction;
use crate::program::{Notice, Point, Question};

#[derive(Default)]
pub(super) struct Modules {
    /// Those that a process has or has asked for.
    all: BTreeMap<ModuleId, Module>,
    unsent: VecDeque<Sending>,
    unanswered: VecDeque<Sending>,
    /// Those that their processes have given up, each with the points that must settle first.
    closed: Vec<(ProcessId, ModuleId, Vec<Point>)>,
    /// Those that are on their way to a new worker.
    reloading: BTreeSet<(ProcessId, ModuleId)>,
    /// The size and owner of each variable. Those of a module that has gone may overlap others.
    globals: BTreeMap<(DeviceAddr, ModuleId), (u64, ProcessId)>,
    next: u32,
    /// The loads that workers have answered, in any way.
    pub(super) answered: u64,
}

struct Module {
    owner: ProcessId,
    info: ModuleInfo,
    /// Its code, for as long as another load of that may be as good.
    code: Option<CodeId>,
    state: LoadState,
}

#[derive(Clone, Copy, PartialEq)]
enum LoadState {
    Pending,
    Loaded,
    /// It was with a worker that has gone.
    Gone,
}

struct Sending {
    module: ModuleId,
    owner: ProcessId,
    /// `None` if its process has had its answer, from an earlier worker.
    question: Option<Question>,
    code: CodeId,
    tries: u8,
}

impl Modules {
    /// Queues a load, or says why there can be none.
    pub(super) fn submit(
        &mut self,
        owner: ProcessId,
        question: Question,
        code: CodeId,
    ) -> Result<(), LoadError> {
        if self.all.len() + self.unanswered.len() >= MODULES as usize {
            return Err(LoadError::TooMany);
        }
        let module = ModuleId(self.next);
        self.next = self.next.checked_add(1).ok_or(LoadError::OutOfNumbers)?;
        let info = ModuleInfo::default();
        let state = LoadState::Pending;
        self.all.insert(module, Module { owner, info, code: None, state });
        let question = Some(question);
        self.unsent.push_back(Sending { module, owner, question, code, tries: 0 });
        Ok(())
    }

    /// Takes a module from its process. It stays on the GPU until some points have settled.
    pub(super) fn close(
        &mut self,
        process: ProcessId,
        id: ModuleId,
        after: Vec<Point>,
    ) -> Result<(), Failure> {
        let is_its_own = self.all.get(&id).is_some_and(|module| module.owner == process);
        ensure(is_its_own && self.closed.len() < MODULES as usize, Violation::InvalidUnload)?;
        self.closed.push((process, id, after));
        Ok(())
    }

    /// Gives up the closed modules whose last uses have settled.
    pub(super) fn unload_unused(
        &mut self,
        is_settled: impl Fn(ProcessId, Point) -> bool,
        queues: &mut Queues,
    ) {
        let is_unused = |(process, _, after): &mut (ProcessId, _, Vec<Point>)| {
            after.iter().all(|&point| is_settled(*process, point))
        };
        for (_, id, _) in self.closed.extract_if(.., is_unused).collect::<Vec<_>>() {
            self.remove(id, queues);
        }
    }

    /// Drops a process's loads that have yet to be sent.
    pub(super) fn abandon(&mut self, process: ProcessId) {
        self.unsent.retain(|sending| sending.owner != process);
    }

    /// Gives up all the modules of a process that has no work left.
    pub(super) fn remove_all(&mut self, process: ProcessId, queues: &mut Queues) {
        self.closed.retain(|(owner, ..)| *owner != process);
        let owned = self.all.iter().filter(|(_, module)| module.owner == process);
        for id in owned.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.remove(id, queues);
        }
    }

    /// Sends the next load, if its code has gone ahead. Says whether it did.
    pub(super) fn dispatch(
        &mut self,
        may: impl Fn(ProcessId) -> bool,
        code: &Code,
        queues: &mut Queues,
    ) -> bool {
        let Some(next) = self.unsent.iter().position(|it| may(it.owner)) else { return false };
        let Some(place) = code.place(self.unsent[next].code) else { return false };
        queues.instruct(&Instruction::Load(self.unsent[next].module, place));
        self.unanswered.extend(self.unsent.remove(next));
        true
    }

    pub(super) fn tally(&self, code: &Code) -> Tally {
        Tally {
            count: self.next.into(),
            is_awaited: self.pending().next().is_some(),
            ..code.tally()
        }
    }

    /// Takes the answer to the oldest load.
    pub(super) fn loaded(
        &mut self,
        outcome: Result<ModuleInfo, LoadError>,
        processes: &mut Processes,
        queues: &mut Queues,
    ) -> Result<(), Failure> {
        let Sending { module: id, owner, question, code, .. } =
            self.unanswered.pop_front().ok_or(Violation::UnaskedLoad)?;
        self.answered += 1;
        self.reloading.remove(&(owner, id));
        let outcome = outcome.map_err(LoadError::printable);
        match (self.all.get_mut(&id), &outcome) {
            (Some(_), Ok(info)) if question.is_some() => {
                let has_lost_state = info.has_state && processes.has_begun(owner);
                self.keep(id, info, Some(code).filter(|_| !has_lost_state));
            }
            (Some(_), Err(_)) if question.is_some() => self.remove(id, queues),
            // The process may have the addresses of its variables.
            (Some(module), Ok(info)) if module.is_like(info) => module.state = LoadState::Loaded,
            (module, outcome) => {
                if let Some(module) = module {
                    module.code = None;
                    module.state = LoadState::Gone;
                }
                if outcome.is_ok() {
                    queues.instruct(&Instruction::Unload(id));
                }
            }
        }
        if let Some(question) = question {
            processes.tell(owner, Notice::Loaded(question, outcome.map(|info| (id, info))));
        }
        Ok(())
    }

    /// The worker has gone. What it had yet to load will be sent to the next.
    pub(super) fn reset(&mut self, processes: &mut Processes, queues: &mut Queues) {
        for module in self.all.values_mut().filter(|module| module.state == LoadState::Loaded) {
            module.state = LoadState::Gone;
            let has_lost_state = module.info.has_state && processes.has_begun(module.owner);
            module.code.take_if(|_| has_lost_state);
        }
        self.unanswered.iter_mut().for_each(|sending| sending.tries += 1);
        while let Some(sending) = self.unanswered.pop_back() {
            match sending.question {
                _ if !processes.is_live(sending.owner) => {}
                Some(question) if sending.tries >= LOAD_ATTEMPTS => {
                    processes
                        .tell(sending.owner, Notice::Loaded(question, Err(LoadError::WorkersDied)));
                    self.remove(sending.module, queues);
                }
                _ => self.unsent.push_front(sending),
            }
        }
    }

    /// Whether a process has a module that went with a worker, and cannot be loaded again.
    pub(super) fn has_lost(&self, process: ProcessId) -> bool {
        let is_open = |id: &ModuleId| self.closed.iter().all(|(_, closed, _)| closed != id);
        self.all.iter().any(|(id, module)| {
            let is_lost = module.state == LoadState::Gone && module.code.is_none();
            module.owner == process && is_lost && is_open(id)
        })
    }

    /// Loads a process's modules again, as far as they went with a worker.
    pub(super) fn reload(&mut self, owner: ProcessId) {
        let is_gone = |it: &Module| it.owner == owner && it.state == LoadState::Gone;
        for (&module, gone) in self.all.iter_mut().filter(|(_, module)| is_gone(module)) {
            let Some(code) = gone.code else { continue };
            gone.state = LoadState::Pending;
            self.reloading.insert((owner, module));
            self.unsent.push_back(Sending { module, owner, question: None, code, tries: 0 });
        }
    }

    pub(super) fn is_reloading(&self, process: ProcessId) -> bool {
        self.reloading
            .range((process, ModuleId(0))..=(process, ModuleId(u32::MAX)))
            .next()
            .is_some()
    }

    /// The loads that are unanswered, from the oldest, and whether the server has all of each.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (ProcessId, ModuleId, bool)> {
        let all = self.pending().enumerate();
        all.map(|(index, it)| (it.owner, it.module, index < self.unanswered.len()))
    }

    pub(super) fn kernel(&self, process: ProcessId, launch: &Launch) -> Option<&KernelInfo> {
        let module = self.all.get(&launch.module).filter(|module| module.owner == process)?;
        module.info.kernels.get(launch.kernel as usize)
    }

    /// The process with a variable that holds some bytes.
    pub(super) fn owner_of(&self, span: Extent) -> Option<ProcessId> {
        let mut before = self.globals.range(..=(span.addr, ModuleId(u32::MAX))).rev();
        let variable = before.find(|&(&(addr, _), &(len, _))| Extent { addr, len }.contains(span));
        variable.map(|(_, &(_, owner))| owner)
    }

    pub(super) fn globals_of(&self, process: ProcessId) -> impl Iterator<Item = Extent> {
        let owned = self.all.values().filter(move |module| module.owner == process);
        owned.flat_map(|module| &module.info.globals).map(|global| global.extent)
    }

    fn pending(&self) -> impl Iterator<Item = &Sending> {
        self.unanswered.iter().chain(&self.unsent)
    }

    /// Notes a module that has loaded for the first time.
    fn keep(&mut self, id: ModuleId, info: &ModuleInfo, code: Option<CodeId>) {
        let Some(module) = self.all.get_mut(&id) else { return };
        for Extent { addr, len } in info.globals.iter().map(|global| global.extent) {
            // Variables can alias. The longest at an address covers the others.
            let (longest, _) = self.globals.entry((addr, id)).or_insert((len, module.owner));
            *longest = len.max(*longest);
        }
        module.state = LoadState::Loaded;
        module.info = info.clone();
        module.code = code;
    }

    fn remove(&mut self, id: ModuleId, queues: &mut Queues) {
        let Some(module) = self.all.remove(&id) else { return };
        self.reloading.remove(&(module.owner, id));
        for global in &module.info.globals {
            self.globals.remove(&(global.extent.addr, id));
        }
        match module.state {
            LoadState::Loaded => queues.instruct(&Instruction::Unload(id)),
            LoadState::Pending => self.unsent.retain(|sending| sending.module != id),
            LoadState::Gone => {}
        }
    }
}

impl Module {
    fn is_like(&self, info: &ModuleInfo) -> bool {
        self.info.kernels == info.kernels && (!info.has_state || self.info.globals == info.globals)
    }
}
