//! Plans the [rounds](crate::loading) in which one GPU loads all the code of the program's files.
//!
//! What a round holds follows from the files that processes have named and from what the store
//! remembers, and never from what was used. A process's requests for modules wait until all of its
//! files' code is there, so that they find it loaded.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::catalogue::{CodeId, Program};
use super::code::Code;
use super::module_table::{LoadState, ModuleTable};
use super::processes::ProcessId;
use super::queues::Queues;
use crate::device::ModuleId;
use crate::failure::{Failure, Violation, ensure};
use crate::limits::{LOAD_ATTEMPTS, PRELOADS};
use crate::loading::{Preloaded, RoundStart};
use crate::message::Instruction;
use crate::rate::Loads;

/// The files whose code stays loaded after their processes have gone. PyTorch has a few dozen.
const RETIRED_FILES: usize = 256;

/// The code that one file has for a GPU.
pub type Library = Arc<[CodeId]>;

#[derive(Default)]
pub(super) struct Preloads {
    tags: Option<Tags>,
    opening: Opening,
    /// Whether the store has yet to say what it remembers.
    awaits_store: bool,
    /// Whether the program's own file is still being read.
    awaits_file: bool,
    /// What is loaded for no process in particular: the program's own file, and all that is
    /// remembered. Each says whether an earlier input may have chosen it.
    common: Vec<(CodeId, bool)>,
    /// Whether those need a round.
    lacks_common: bool,
    /// What is remembered only as part of the first process's files, which may have changed since.
    unconfirmed: BTreeSet<CodeId>,
    /// The code of the program's own file and of its first process's, which no input has chosen.
    given: BTreeSet<CodeId>,
    given_libraries: u64,
    libraries: BTreeMap<ProcessId, Vec<Library>>,
    /// Those of processes that have gone, from the one that has gone unnamed for longest.
    retired: VecDeque<Library>,
    /// Whether they must all make room for the next round.
    needs_room: bool,
    /// Libraries that the store has yet to be told of.
    untagged: Vec<Library>,
    /// The processes that may lack some of theirs.
    waiting: BTreeSet<ProcessId>,
    /// The first process that named any code.
    first: Option<ProcessId>,
    round: Option<Round>,
    /// Code that is left to load when it is asked for.
    refused: BTreeSet<CodeId>,
    /// The workers that have died with a round since the last was answered.
    tries: u8,
    /// What the ledger is to know of the rounds.
    pub(super) seen: Loads,
    /// Whether the GPU has had no room for some, and the user has yet to be told.
    pub(super) lacks_room: bool,
}

/// The names under which the store remembers a program's code.
#[derive(Clone, Copy)]
struct Tags {
    /// For what its first process had in its files.
    files: Program,
    /// For all else.
    chosen: Program,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Opening {
    /// The opening phase keeps to the schedule.
    #[default]
    Free,
    /// It will, unless there turns out to be common code.
    Undecided,
    /// The worker waits for the round of the common code.
    Held,
}

struct Round {
    /// Each with whether it is padded.
    modules: Vec<(ModuleId, CodeId, bool)>,
    start: RoundStart,
    /// What it shows, apart from its time.
    shows: Loads,
    /// How many of the modules have been sent, and one more once the round's end has.
    sent: usize,
}

impl Preloads {
    /// Starts to gather the common code.
    pub(super) fn open(&mut self, program: &[u8]) {
        let tag = |kind: &[u8]| Program::named(&[kind, program].concat());
        self.tags = Some(Tags { files: tag(b"files "), chosen: tag(b"chosen ") });
        self.opening = Opening::Undecided;
        self.awaits_store = true;
        self.awaits_file = true;
    }

    /// Takes no process's files for given, so that the ledger counts them all.
    pub(super) fn count_all_files(&mut self) {
        self.first = Some(ProcessId::default());
    }

    /// Call before a file's code is sent. If it is the program's own, the opening phase waits for it.
    pub(super) fn hold_opening(&mut self, queues: &mut Queues) {
        if self.opening == Opening::Undecided {
            self.opening = Opening::Held;
            queues.instruct(&Instruction::HoldOpening);
        }
    }

    /// Takes the program's own file, and the libraries that it needs.
    pub(super) fn add_common(&mut self, libraries: &[Library]) {
        self.give(libraries);
        self.common.splice(..0, code_of(libraries).map(|id| (id, false)));
        self.lacks_common = true;
        self.awaits_file = false;
    }

    /// Takes the libraries that a process has opened since it last named any.
    pub(super) fn add(&mut self, process: ProcessId, libraries: &[Library]) {
        // What it opens after it has first turned to the GPU may follow from its input.
        let is_new = !self.libraries.contains_key(&process);
        self.libraries.entry(process).or_default().extend_from_slice(libraries);
        if code_of(libraries).next().is_none() {
            return;
        }
        if self.first.is_none() {
            self.first = Some(process);
            self.give(if is_new { libraries } else { &[] });
        }
        self.untagged.extend_from_slice(libraries);
        self.waiting.insert(process);
    }

    /// Has later sessions preload some code.
    pub(super) fn remember(&self, id: CodeId, code: &mut Code) {
        if let Some(tags) = self.tags.filter(|_| !self.given.contains(&id)) {
            code.remember(id, tags.chosen);
        }
    }

    pub(super) fn abandon(&mut self, process: ProcessId) {
        let libraries = self.libraries.remove(&process).unwrap_or_default();
        self.retired.retain(|library| !libraries.contains(library));
        self.retired.extend(libraries.into_iter().filter(|library| !library.is_empty()));
        self.waiting.remove(&process);
    }

    /// Whether the worker is held in the opening phase. Commands wait meanwhile, or they would
    /// delay the code on the wire, and so its loads.
    pub(super) fn holds_all(&self) -> bool {
        self.opening != Opening::Free
    }

    /// Whether a process's requests for modules must wait.
    pub(super) fn holds(&self, process: ProcessId) -> bool {
        self.holds_all() || self.waiting.contains(&process)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.round.is_some()
    }

    /// Whether the worker has all of a round, and has yet to answer.
    pub(super) fn is_loading(&self) -> bool {
        self.round.as_ref().is_some_and(|round| round.sent > round.modules.len())
    }

    /// Plans a round if one is needed, and sends its next instruction if that can go. Says whether
    /// anything moved.
    pub(super) fn dispatch(
        &mut self,
        has_kernels: bool,
        table: &mut ModuleTable,
        code: &mut Code,
        queues: &mut Queues,
    ) -> bool {
        if self.awaits_store && code.is_listed() {
            self.recall(code, queues);
        } else if self.awaits_store {
            // On a distant link, the opening phase would be over before the answer came.
            self.hold_opening(queues);
        }
        let Some(round) = &mut self.round else {
            let is_wanted = self.lacks_common || !self.waiting.is_empty();
            let may_plan = is_wanted && !self.awaits_store && !self.awaits_file;
            if may_plan {
                self.plan(has_kernels, table, code, queues);
            }
            return may_plan;
        };
        match round.modules.get(round.sent) {
            Some(&(id, wanted, is_padded)) => {
                let Some(place) = code.place(wanted) else { return false };
                if let Some(module) = table.get_mut(id) {
                    module.bytes = place.len;
                }
                queues.instruct(&Instruction::Preload(id, place, is_padded));
            }
            None if round.sent > round.modules.len() => return false,
            None => queues.instruct(&Instruction::Round(round.start)),
        }
        round.sent += 1;
        true
    }

    /// Takes the answer to the round, which began at one of the steps if it was to.
    pub(super) fn answered(
        &mut self,
        step: u32,
        outcomes: &[Preloaded],
        table: &mut ModuleTable,
        queues: &mut Queues,
    ) -> Result<(), Failure> {
        ensure(self.is_loading(), Violation::UnaskedLoad)?;
        let round = self.round.take().filter(|round| round.modules.len() == outcomes.len());
        let Round { modules, start, shows, .. } = round.ok_or(Violation::UnaskedLoad)?;
        self.tries = 0;
        self.opening = Opening::Free;
        self.seen = self.seen.plus(shows);
        let is_full = outcomes.contains(&Preloaded::NoRoom);
        self.needs_room = is_full && !self.retired.is_empty();
        self.lacks_common |= self.needs_room;
        self.lacks_room |= is_full && !self.needs_room;
        // A new worker is given the same remembered code as the last.
        let is_news = self.seen.remembered.count == 0;
        match start {
            RoundStart::Opening => {}
            RoundStart::Step => self.seen.steps += u64::from(step),
            RoundStart::Moment => self.seen.rounds += 1,
        }
        for ((id, wanted, is_padded), &outcome) in modules.into_iter().zip(outcomes) {
            let module = table.get_mut(id).ok_or(Violation::UnaskedLoad)?;
            if is_padded && is_news {
                self.seen.remembered.add(module.bytes as usize);
            }
            let has_loaded = matches!(outcome, Preloaded::Stateless | Preloaded::Stateful);
            module.state = if has_loaded { LoadState::Loaded } else { LoadState::Gone };
            module.has_state &= outcome != Preloaded::Stateless;
            let is_orphan = module.holder.is_some_and(|it| !self.libraries.contains_key(&it));
            if !(has_loaded || self.needs_room && outcome == Preloaded::NoRoom) {
                self.refused.insert(wanted);
            }
            if !has_loaded || is_orphan {
                table.shelve(id, queues);
            }
        }
        Ok(())
    }

    /// The worker has gone. The next gets everything again, unless that seems to be what kills them.
    pub(super) fn reset(&mut self) {
        self.tries += u8::from(self.is_loading());
        let round = self.round.take();
        if self.tries >= LOAD_ATTEMPTS {
            self.tries = 0;
            self.refused.extend(round.iter().flat_map(|round| &round.modules).map(|it| it.1));
        }
        self.opening = Opening::Free;
        self.lacks_common = true;
        self.waiting = self.libraries.keys().copied().collect();
    }

    fn give(&mut self, libraries: &[Library]) {
        self.given.extend(code_of(libraries));
        self.given_libraries += libraries.len() as u64;
    }

    /// Adds what the store remembers of the program to the common code.
    fn recall(&mut self, code: &Code, queues: &mut Queues) {
        self.awaits_store = false;
        let Some(tags) = self.tags else { return };
        let files = code.remembered(tags.files);
        self.unconfirmed = files.iter().copied().collect();
        self.common.extend(files.into_iter().map(|id| (id, false)));
        // If there is no room for all, the newest are the likeliest to be wanted.
        for id in code.remembered(tags.chosen).into_iter().rev() {
            self.unconfirmed.remove(&id);
            self.common.push((id, true));
        }
        if !self.common.is_empty() {
            self.hold_opening(queues);
        }
    }

    /// Has the store remember the libraries that processes have named. It forgets what the first
    /// had in an earlier session and has no longer, such as an old version of a library.
    fn tag(&mut self, table: &mut ModuleTable, code: &mut Code, queues: &mut Queues) {
        let libraries = std::mem::take(&mut self.untagged);
        let Some(tags) = self.tags.filter(|_| !libraries.is_empty()) else { return };
        for id in code_of(&libraries) {
            code.remember(id, if self.given.contains(&id) { tags.files } else { tags.chosen });
        }
        let stale = &std::mem::take(&mut self.unconfirmed) - &self.given;
        self.common.retain(|(id, _)| !stale.contains(id));
        for id in stale {
            code.forget(id, tags.files);
            let loaded = table.with_code(id).find(|(_, it)| it.state == LoadState::Loaded);
            if let Some((module, _)) = loaded.filter(|(_, it)| !it.is_used()) {
                table.remove(module, queues);
            }
        }
    }

    /// Unloads the code of the oldest retired files, or of all if the next round needs their room.
    /// Which they are follows from the files that processes have named, and not from what they used.
    fn evict(&mut self, table: &mut ModuleTable, queues: &mut Queues) {
        if self.retired.is_empty() {
            return;
        }
        let wanted = self.waiting.iter().flat_map(|process| code_of(&self.libraries[process]));
        let missing = wanted.filter(|&id| table.with_code(id).next().is_none()).count();
        let is_full =
            std::mem::take(&mut self.needs_room) || table.len() + missing > PRELOADS as usize;
        let kept = if is_full { 0 } else { RETIRED_FILES };
        let old: Vec<_> = self.retired.drain(..self.retired.len().saturating_sub(kept)).collect();
        let mut unwanted: BTreeSet<_> = code_of(&old).collect();
        if unwanted.is_empty() {
            return;
        }
        let files = self.libraries.values().flatten().chain(&self.retired);
        let common = self.common.iter().map(|(id, _)| id);
        files.flat_map(|it| it.iter()).chain(common).for_each(|id| _ = unwanted.remove(id));
        for id in unwanted {
            self.refused.remove(&id);
            table.discard(id, queues);
        }
    }

    fn plan(
        &mut self,
        has_kernels: bool,
        table: &mut ModuleTable,
        code: &mut Code,
        queues: &mut Queues,
    ) {
        if self.opening != Opening::Held {
            self.opening = Opening::Free;
            self.tag(table, code, queues);
        }
        self.evict(table, queues);
        let mut plan =
            Plan { table, refused: &self.refused, modules: Vec::new(), planned: BTreeSet::new() };
        if std::mem::take(&mut self.lacks_common) {
            self.common.iter().for_each(|&(id, is_chosen)| _ = plan.provide(id, None, is_chosen));
        }
        let mut start = RoundStart::Opening;
        let mut shows = Loads::default();
        // The opening's round must not depend on whether a process has come by now.
        if self.opening != Opening::Held {
            self.waiting.retain(|&process| {
                let mut is_ready = true;
                let mut has_copies = false;
                for library in &self.libraries[&process] {
                    let before = plan.modules.len();
                    for &id in library.iter() {
                        is_ready &= plan.provide(id, Some(process), false);
                    }
                    let added = &plan.modules[before..];
                    has_copies |= !added.is_empty() && self.first != Some(process);
                    shows.libraries +=
                        u64::from(added.iter().any(|it| !self.given.contains(&it.1)));
                }
                shows.copy_bits += if has_copies { self.given_libraries } else { 0 };
                !is_ready
            });
            // Nothing can be running yet, so the wait for a step holds nothing up.
            let is_first = self.seen.rounds == 0 && self.seen.steps == 0 && !has_kernels;
            start = if is_first { RoundStart::Step } else { RoundStart::Moment };
        }
        let modules = plan.modules;
        if !modules.is_empty() || start == RoundStart::Opening {
            self.round = Some(Round { modules, start, shows, sent: 0 });
        }
    }
}

fn code_of(libraries: &[Library]) -> impl Iterator<Item = CodeId> {
    libraries.iter().flat_map(|library| library.iter().copied())
}

/// A round as it is put together.
struct Plan<'a> {
    table: &'a mut ModuleTable,
    refused: &'a BTreeSet<CodeId>,
    modules: Vec<(ModuleId, CodeId, bool)>,
    planned: BTreeSet<ModuleId>,
}

impl Plan<'_> {
    /// Sees to it that there will be a module of some code, for one process or for any. Says
    /// whether there is nothing more to wait for.
    fn provide(&mut self, code: CodeId, holder: Option<ProcessId>, is_padded: bool) -> bool {
        let same = || self.table.with_code(code);
        let shared = same().find(|(_, it)| !it.has_state && it.state != LoadState::Lost);
        let present =
            || same().filter(|(_, it)| matches!(it.state, LoadState::Loaded | LoadState::Pending));
        let held_by = |holder| present().find(|(_, it)| it.has_state && it.holder == holder);
        let found = shared.or_else(|| held_by(holder)).or_else(|| held_by(None));
        let id = match found.map(|(id, module)| (id, module.state, module.has_state)) {
            _ if self.refused.contains(&code) => return true,
            Some((id, LoadState::Gone, false)) => id,
            Some((id, ..)) => {
                self.table.keep(id, holder);
                return !self.planned.contains(&id);
            }
            // This round will show whether it has state, and so whether another must follow.
            None if same().next().is_some_and(|(id, _)| self.planned.contains(&id)) => {
                return false;
            }
            None if self.table.len() >= PRELOADS as usize => return true,
            None => match self.table.add(code, holder) {
                Some(id) => id,
                None => return true,
            },
        };
        self.table.keep(id, holder);
        self.table.get_mut(id).into_iter().for_each(|module| module.state = LoadState::Pending);
        self.modules.push((id, code, is_padded));
        self.planned.insert(id);
        false
    }
}
