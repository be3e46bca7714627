//! Answers the requests of processes for modules on one GPU: with one that is there already if that
//! is as good, and otherwise by a load.

use std::collections::VecDeque;

use super::catalogue::CodeId;
use super::code::Code;
use super::module_table::{LoadState, ModuleTable};
use super::processes::{ProcessId, Processes};
use super::queues::Queues;
use crate::codec::decode;
use crate::device::{Made, ModuleId, ModuleInfo};
use crate::failure::{Failure, LoadError, Violation, ensure};
use crate::limits::{LOAD_ATTEMPTS, MODULES, TABLE_BYTES};
use crate::message::Instruction;
use crate::program::{Notice, Point, Question};
use crate::rate::PaddedLoads;

#[derive(Default)]
pub(super) struct Modules {
    pub(super) table: ModuleTable,
    /// Requests for which no load has been sent.
    asks: VecDeque<Ask>,
    /// The others, each with its module.
    loading: VecDeque<(ModuleId, Ask)>,
    /// The modules that the worker has been asked to describe, and what has come of the first.
    describing: VecDeque<ModuleId>,
    description: Vec<u8>,
    /// Those that their processes have given up, each with the points that must settle first.
    closed: Vec<(ProcessId, ModuleId, Vec<Point>)>,
    /// The code of those that processes have been given, until the store is told. Code that never
    /// loaded is not remembered, since it might be what kills workers.
    pub(super) given: Vec<CodeId>,
    /// The loads that workers have answered, in any way.
    pub(super) answered: u64,
    pub(super) late: PaddedLoads,
    /// Whether the opening phase is over, and the loads that were answered before it was.
    pub(super) has_opened: bool,
    pub(super) between_moments: u64,
    /// The unloads before the latest load. Only those have reached the bus.
    pub(super) unloads_seen: u64,
}

struct Ask {
    owner: ProcessId,
    want: Want,
    /// The workers that have died with its load.
    tries: u8,
}

#[derive(Clone, Copy)]
enum Want {
    /// A module of this code, with its variables' first values.
    New(Question, CodeId),
    /// That a module which went with a worker is there again.
    Again(ModuleId),
}

/// What can be done for a request now.
enum Step {
    Adopt(Question, ModuleId),
    Describe(ModuleId),
    Load(CodeId),
    Drop,
}

impl Modules {
    /// Queues a request, or says why it cannot be met.
    pub(super) fn submit(
        &mut self,
        owner: ProcessId,
        question: Question,
        code: CodeId,
    ) -> Result<(), LoadError> {
        if self.table.len() + self.asks.len() >= MODULES as usize {
            return Err(LoadError::TooMany);
        }
        self.asks.push_back(Ask { owner, want: Want::New(question, code), tries: 0 });
        Ok(())
    }

    /// Takes a module from a process. It stays on the GPU until some points have settled.
    pub(super) fn close(
        &mut self,
        process: ProcessId,
        id: ModuleId,
        after: Vec<Point>,
    ) -> Result<(), Failure> {
        let is_its_own = self.table.get(id).is_some_and(|module| module.uses(process) > 0);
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
        for (process, id, _) in self.closed.extract_if(.., is_unused) {
            self.table.release(id, process, queues);
        }
    }

    /// Drops a process's requests, unless their loads have been sent.
    pub(super) fn abandon(&mut self, process: ProcessId) {
        self.asks.retain(|ask| ask.owner != process);
    }

    /// Gives up all the modules of a process that has no work left.
    pub(super) fn remove_all(&mut self, process: ProcessId, queues: &mut Queues) {
        self.closed.retain(|(owner, ..)| *owner != process);
        self.table.release_all(process, queues);
    }

    /// Takes one request a step further, if any can go. Says whether it did.
    pub(super) fn dispatch(
        &mut self,
        may: impl Fn(ProcessId, &Processes) -> bool,
        code: &Code,
        processes: &mut Processes,
        queues: &mut Queues,
    ) -> bool {
        let mut allowed = self.asks.iter().enumerate().filter(|(_, ask)| may(ask.owner, processes));
        let next = allowed.find_map(|(at, ask)| Some((at, self.next_step(ask, code)?)));
        let Some((at, step)) = next else { return false };
        if let Step::Describe(id) = step {
            self.describing.push_back(id);
            queues.instruct(&Instruction::Describe(id));
            return true;
        }
        let Some(ask) = self.asks.remove(at) else { return false };
        match step {
            Step::Adopt(question, id) => self.give(id, ask.owner, question, processes),
            Step::Load(id) => self.send(ask, id, code, processes, queues),
            Step::Describe(_) | Step::Drop => {}
        }
        true
    }

    /// Takes the answer to the oldest load.
    pub(super) fn loaded(
        &mut self,
        outcome: Result<ModuleInfo, LoadError>,
        processes: &mut Processes,
        queues: &mut Queues,
    ) -> Result<(), Failure> {
        let (id, Ask { owner, want, .. }) =
            self.loading.pop_front().ok_or(Violation::UnaskedLoad)?;
        let module = self.table.get_mut(id).ok_or(Violation::UnaskedLoad)?;
        self.answered += 1;
        self.late.add(module.bytes as usize);
        self.between_moments += u64::from(!self.has_opened);
        module.state = LoadState::Lost;
        match (want, outcome.map_err(LoadError::printable)) {
            (Want::New(question, _), Ok(info)) => {
                module.state = LoadState::Loaded;
                self.table.describe(id, info);
                if processes.is_live(owner) {
                    self.give(id, owner, question, processes);
                }
            }
            (Want::New(question, _), Err(error)) => {
                processes.tell(owner, Notice::Loaded(question, Err(error)));
            }
            (Want::Again(_), Ok(info)) if module.is_like(&info) => module.state = LoadState::Loaded,
            (Want::Again(_), Ok(_)) => self.table.unload(id, queues),
            (Want::Again(_), Err(_)) => {}
        }
        self.unloads_seen = self.table.unloads;
        self.table.shelve(id, queues);
        Ok(())
    }

    /// Takes the next part of the oldest description that was asked for.
    pub(super) fn described(&mut self, part: &[u8], is_last: bool) -> Result<(), Failure> {
        let &id = self.describing.front().ok_or(Violation::UnaskedLoad)?;
        ensure(self.description.len() + part.len() <= TABLE_BYTES, Violation::MalformedMessage)?;
        self.description.extend_from_slice(part);
        if is_last {
            self.describing.pop_front();
            self.table.describe(id, decode(&std::mem::take(&mut self.description))?);
        }
        Ok(())
    }

    /// The worker has gone. What it had yet to load will be sent to the next.
    pub(super) fn reset(&mut self, processes: &mut Processes, queues: &mut Queues) {
        self.table.reset(processes, queues);
        self.describing.clear();
        self.description.clear();
        while let Some((_, mut ask)) = self.loading.pop_back() {
            ask.tries += 1;
            match ask.want {
                _ if !processes.is_live(ask.owner) => {}
                Want::New(question, _) if ask.tries >= LOAD_ATTEMPTS => {
                    processes
                        .tell(ask.owner, Notice::Loaded(question, Err(LoadError::WorkersDied)));
                }
                _ => self.asks.push_front(ask),
            }
        }
    }

    /// Whether a process has a module that went with a worker, and cannot be loaded again.
    pub(super) fn has_lost(&self, process: ProcessId) -> bool {
        let closes = |id| self.closed.iter().filter(|it| (it.0, it.1) == (process, id)).count();
        let mut used = self.table.used_by(process);
        used.any(|(id, it)| it.state == LoadState::Lost && it.uses(process) > closes(id))
    }

    /// Loads a process's modules again, as far as they went with a worker.
    pub(super) fn reload(&mut self, owner: ProcessId) {
        let absent = self.table.used_by(owner).filter(|(_, it)| it.state != LoadState::Loaded);
        self.asks.extend(absent.map(|(id, _)| Ask { owner, want: Want::Again(id), tries: 0 }));
    }

    pub(super) fn is_reloading(&self, process: ProcessId) -> bool {
        self.pending().any(|ask| ask.owner == process && matches!(ask.want, Want::Again(_)))
    }

    /// The process of each unanswered request, from the oldest, and whether the worker has its load.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (ProcessId, bool)> {
        self.pending().enumerate().map(|(index, ask)| (ask.owner, index < self.loading.len()))
    }

    fn pending(&self) -> impl Iterator<Item = &Ask> {
        self.loading.iter().map(|(_, ask)| ask).chain(&self.asks)
    }

    /// There is none while the request waits for its code, or for the worker.
    fn next_step(&self, ask: &Ask, code: &Code) -> Option<Step> {
        let wanted = match ask.want {
            Want::New(question, wanted) => {
                let same = || self.table.with_code(wanted);
                if let Some((id, module)) = same().find(|(_, it)| it.is_free_for(ask.owner)) {
                    return match module.info {
                        Some(_) => Some(Step::Adopt(question, id)),
                        None => (!self.describing.contains(&id)).then_some(Step::Describe(id)),
                    };
                }
                // One that is on its way may turn out to have no state.
                same().all(|(_, module)| module.state != LoadState::Pending).then_some(wanted)?
            }
            Want::Again(id) => match self.table.get(id) {
                Some(module) if module.state == LoadState::Pending => return None,
                Some(module) if module.state == LoadState::Gone => module.code,
                _ => return Some(Step::Drop),
            },
        };
        code.place(wanted).map(|_| Step::Load(wanted))
    }

    fn send(
        &mut self,
        ask: Ask,
        wanted: CodeId,
        code: &Code,
        processes: &mut Processes,
        queues: &mut Queues,
    ) {
        let id = match ask.want {
            Want::Again(id) => id,
            Want::New(question, _) => {
                let Some(id) = self.table.add(wanted, Some(ask.owner)) else {
                    let refusal = Notice::Loaded(question, Err(LoadError::OutOfNumbers));
                    return processes.tell(ask.owner, refusal);
                };
                id
            }
        };
        let Some((module, place)) = self.table.get_mut(id).zip(code.place(wanted)) else { return };
        module.state = LoadState::Pending;
        module.bytes = place.len;
        queues.instruct(&Instruction::Load(id, place));
        self.loading.push_back((id, ask));
    }

    fn give(&mut self, id: ModuleId, to: ProcessId, question: Question, processes: &mut Processes) {
        if let Some(info) = self.table.adopt(id, to) {
            // An array or a texture means nothing to another run.
            let lasts = matches!(info.made, None | Some(Made::Compiled(..))) || !info.has_state;
            self.given.extend(self.table.get(id).filter(|_| lasts).map(|module| module.code));
            processes.tell(to, Notice::Loaded(question, Ok((id, info))));
        }
    }
}
