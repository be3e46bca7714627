//! The modules of one GPU: their code on its way to the server, and what that said of them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;

use super::processes::{ProcessId, Processes};
use super::queues::Queues;
use super::transfers::Tally;
use crate::device::{DeviceAddr, Extent, KernelInfo, Launch, ModuleId, ModuleInfo};
use crate::failure::{Failure, LoadError, Violation, ensure};
use crate::limits::{LOAD_ATTEMPTS, MODULE_BYTES, MODULES, WAITING_CODE_BYTES};
use crate::message::Instruction;
use crate::program::{Notice, Point, Question};

/// Code goes in parts of this size, between commands.
const PART_BYTES: usize = 16 << 10;
/// The most code that is kept after its load, for a later worker.
const KEPT_BYTES: usize = MODULE_BYTES;

#[derive(Default)]
pub(super) struct Modules {
    /// What each process has sent of its next module, or `None` if that has passed a limit.
    partial: BTreeMap<ProcessId, Option<Vec<u8>>>,
    /// Those that a process has or has asked for.
    all: BTreeMap<ModuleId, Module>,
    unsent: VecDeque<Sending>,
    /// The one that is partly sent, and what is left of it.
    begun: Option<(Sending, Bytes)>,
    unanswered: VecDeque<Sending>,
    /// Those that their processes have given up, each with the points that must settle first.
    closed: Vec<(ProcessId, ModuleId, Vec<Point>)>,
    /// Those that are on their way to a new worker.
    reloading: BTreeSet<(ProcessId, ModuleId)>,
    /// The size and owner of each variable. Those of a module that has gone may overlap others.
    globals: BTreeMap<(DeviceAddr, ModuleId), (u64, ProcessId)>,
    kept_bytes: usize,
    next: u32,
    /// Bytes of code that wait for a record, that are in records on their way, and that have arrived.
    queued: u64,
    under_way: u64,
    pub(super) arrived: u64,
    /// The loads that workers have answered, in any way.
    pub(super) answered: u64,
}

struct Module {
    owner: ProcessId,
    info: ModuleInfo,
    /// Its code, for as long as another load of that may be as good.
    code: Option<Bytes>,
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
    code: Bytes,
    tries: u8,
}

impl Modules {
    pub(super) fn append(&mut self, process: ProcessId, part: &[u8]) {
        let waiting = self.partial.values().flatten().map(Vec::len).sum::<usize>()
            + self.pending().map(|sending| sending.code.len()).sum::<usize>();
        let image = self.partial.entry(process).or_insert(Some(Vec::new()));
        image.take_if(|image| {
            image.len() + part.len() > MODULE_BYTES || waiting + part.len() > WAITING_CODE_BYTES
        });
        if let Some(image) = image {
            image.extend_from_slice(part);
        }
    }

    /// Queues the parts that a process has sent, or says why they cannot be loaded.
    pub(super) fn submit(&mut self, owner: ProcessId, question: Question) -> Result<(), LoadError> {
        let code =
            self.partial.remove(&owner).ok_or(LoadError::Empty)?.ok_or(LoadError::TooLarge)?;
        if self.all.len() + self.unanswered.len() >= MODULES as usize {
            return Err(LoadError::TooMany);
        }
        let module = ModuleId(self.next);
        self.next = self.next.checked_add(1).ok_or(LoadError::OutOfNumbers)?;
        let info = ModuleInfo::default();
        let state = LoadState::Pending;
        self.all.insert(module, Module { owner, info, code: None, state });
        let question = Some(question);
        self.unsent.push_back(Sending { module, owner, question, code: code.into(), tries: 0 });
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

    /// Drops the code that a process has yet to send.
    pub(super) fn abandon(&mut self, process: ProcessId) {
        self.partial.remove(&process);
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

    /// Sends the next part, if the server has room for all of its module. Says whether it did.
    pub(super) fn dispatch(
        &mut self,
        may: impl Fn(ProcessId) -> bool,
        queues: &mut Queues,
    ) -> bool {
        if self.begun.is_none() {
            let Some(next) = self.unsent.iter().position(|it| may(it.owner)) else { return false };
            let held: usize = self.unanswered.iter().map(|earlier| earlier.code.len()).sum();
            if held + self.unsent[next].code.len() > MODULE_BYTES {
                return false;
            }
            let sending = self.unsent.remove(next);
            self.begun = sending.map(|it| (it.code.clone(), it)).map(|(rest, it)| (it, rest));
        }
        let Some((_, rest)) = &mut self.begun else { return false };
        let part = rest.split_to(rest.len().min(PART_BYTES));
        self.queued += part.len() as u64;
        queues.instruct(&Instruction::Code(part));
        if let Some((sending, _)) = self.begun.take_if(|(_, rest)| rest.is_empty()) {
            queues.instruct(&Instruction::Load(sending.module));
            self.unanswered.push_back(sending);
        }
        true
    }

    /// Notes that a record of so many bytes is being sent, and says how many of them are code. Where
    /// code and commands both wait, the code is taken to go first, which is a few records early at most.
    pub(super) fn fill(&mut self, record_bytes: u64) -> u64 {
        let bytes = self.queued.min(record_bytes);
        self.queued -= bytes;
        self.under_way += bytes;
        bytes
    }

    /// The worker has taken a record with so much code.
    pub(super) fn arrive(&mut self, bytes: u64) {
        self.under_way -= bytes;
        self.arrived += bytes;
    }

    pub(super) fn tally(&self) -> Tally {
        let begun = self.begun.iter().map(|(_, rest)| rest);
        let unsent = begun.chain(self.unsent.iter().map(|sending| &sending.code));
        Tally {
            done: self.arrived,
            left: self.queued + self.under_way + unsent.map(|code| code.len() as u64).sum::<u64>(),
            count: self.next.into(),
            is_awaited: self.pending().next().is_some(),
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
                    self.kept_bytes -= module.code.take().map_or(0, |code| code.len());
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
            self.kept_bytes -= module.code.take_if(|_| has_lost_state).map_or(0, |code| code.len());
        }
        self.queued = 0;
        self.under_way = 0;
        self.unanswered.iter_mut().for_each(|sending| sending.tries += 1);
        self.unanswered.extend(self.begun.take().map(|(sending, _)| sending));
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

    /// Sends a process's modules again, as far as they went with a worker.
    pub(super) fn reload(&mut self, owner: ProcessId) {
        let is_gone = |it: &Module| it.owner == owner && it.state == LoadState::Gone;
        for (&module, gone) in self.all.iter_mut().filter(|(_, module)| is_gone(module)) {
            let Some(code) = gone.code.clone() else { continue };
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
        let begun = self.begun.iter().map(|(sending, _)| sending);
        self.unanswered.iter().chain(begun).chain(&self.unsent)
    }

    /// Notes a module that has loaded for the first time.
    fn keep(&mut self, id: ModuleId, info: &ModuleInfo, code: Option<Bytes>) {
        let Some(module) = self.all.get_mut(&id) else { return };
        for Extent { addr, len } in info.globals.iter().map(|global| global.extent) {
            // Variables can alias. The longest at an address covers the others.
            let (longest, _) = self.globals.entry((addr, id)).or_insert((len, module.owner));
            *longest = len.max(*longest);
        }
        module.state = LoadState::Loaded;
        module.info = info.clone();
        module.code = code.filter(|code| self.kept_bytes + code.len() <= KEPT_BYTES);
        self.kept_bytes += module.code.as_ref().map_or(0, Bytes::len);
    }

    fn remove(&mut self, id: ModuleId, queues: &mut Queues) {
        let Some(module) = self.all.remove(&id) else { return };
        self.kept_bytes -= module.code.map_or(0, |code| code.len());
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
