//! What the user is to be told, and what counts for the exit status. None of it is ever sent.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::time::Duration;

use super::processes::ProcessId;
use super::runs::RunId;
use crate::failure::Failure;

/// The most diagnostics that wait for one run to read them. Any more are dropped.
const UNREAD: usize = 256;

/// Something that the user should be told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Diagnostic {
    /// A worker has failed under the [program's own process](super::Client::follow), or its run has
    /// been [stopped](super::Client::stop_run).
    Failed(Failure),
    /// A worker has failed under the work of the run's other processes.
    OtherFailed(Failure),
    /// One has failed under the work of another run.
    ElsewhereFailed(Failure),
    /// The failure before this came while another run had work too, which may have been its cause.
    FailureOfSeveral,
    /// One has failed while no process had work on a GPU.
    IdleFailed(Failure),
    /// A GPU could not preload all of the program's code.
    NoRoomForCode,
    /// Some of its uploads cannot be kept.
    NoRoomToKeep,
    /// Kernels' text has been dropped, since its process did not take it.
    TextDropped,
    /// A process has waited long. Each is named once for each cause.
    Waiting(WaitReason),
}

/// What a process waits for, that its user cannot see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitReason {
    /// Running kernels, which keep its code from loading.
    Kernels,
    /// Its code, on the command lane or in the driver.
    Code,
    /// All the code of its files, in the driver.
    Preloads,
    /// A kernel of a process that has ended.
    Orphan,
    /// New workers.
    Restart,
    /// Room on the GPU for a kernel of ours, which copies or shows that work has ended.
    Room,
    /// A kernel that is ahead of it only because they share a queue.
    Queue,
    /// Memory that kept uploads are still copied from.
    Kept,
    /// Running kernels, which must not see a part of a large change to host memory.
    Isolation,
    /// The other ranks of a communicator.
    Ranks,
}

impl WaitReason {
    /// How long it lasts before the user is told.
    fn report_after(self) -> Duration {
        Duration::from_secs(match self {
            Self::Code | Self::Room | Self::Kept | Self::Isolation => 10,
            Self::Preloads => 5,
            Self::Ranks | Self::Queue => 60,
            Self::Kernels | Self::Orphan | Self::Restart => 2,
        })
    }
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kernels => {
                "waiting to load a module, which cannot happen while a kernel is running"
            }
            Self::Code => "waiting for a module to cross the command lane and load",
            Self::Preloads => {
                "loading all of the program's code, so that the bus cannot tell which of it is used"
            }
            Self::Orphan => {
                "waiting for a kernel that was left running by a process that has ended"
            }
            Self::Ranks => "waiting for the other ranks of a communicator",
            Self::Restart => "waiting for the GPU's worker to restart",
            Self::Kept => "waiting for memory that --keep has, until the uploads so far have ended",
            Self::Isolation => {
                "waiting for a kernel to end, since more host memory has changed than it can be shown at once"
            }
            Self::Queue => {
                "waiting for a kernel that holds up another stream, a branch or a dependent launch"
            }
            Self::Room => {
                "waiting for a copy or an event, which has no room while kernels fill the GPU"
            }
        })
    }
}

/// Who waits, for what, and a number that changes whenever the wait has come further.
pub(super) type Waiter = (ProcessId, WaitReason, u64);

pub(super) struct Diagnostics {
    runs: BTreeMap<RunId, Run>,
    latest: RunId,
    /// The processes that are attached, or have left work. Some may be of runs that have ended.
    members: BTreeMap<ProcessId, Member>,
    /// The present wait, and when it began.
    waiter: Option<(Waiter, Duration)>,
    told: BTreeSet<(ProcessId, WaitReason)>,
}

#[derive(Default)]
struct Run {
    unread: VecDeque<Diagnostic>,
    told_once: Vec<Diagnostic>,
    /// The first error that counts for the exit status.
    error: Option<Failure>,
    /// Why its processes may not use the session any more.
    stopped: Option<Failure>,
    /// Whether one has said who it is, which a monitor does not.
    was_used: bool,
}

struct Member {
    run: RunId,
    /// Whether it is the program's own process, which attaches anew after each `exec`.
    is_followed: bool,
}

impl Diagnostics {
    pub(super) fn new() -> Self {
        Self {
            runs: [(RunId::FIRST, Run::default())].into(),
            latest: RunId::FIRST,
            members: BTreeMap::new(),
            waiter: None,
            told: BTreeSet::new(),
        }
    }

    pub(super) fn begin_run(&mut self) -> RunId {
        self.latest.0 += 1;
        self.runs.insert(self.latest, Run::default());
        self.latest
    }

    pub(super) fn stop_run(&mut self, run: RunId, why: &Failure) {
        self.runs.entry(run).and_modify(|run| _ = run.stopped.get_or_insert_with(|| why.clone()));
    }

    pub(super) fn end_run(&mut self, run: RunId) {
        self.runs.remove(&run);
    }

    pub(super) fn runs(&self) -> Vec<RunId> {
        self.runs.keys().copied().collect()
    }

    /// An error says why the run was stopped, unless it has ended.
    pub(super) fn enrol(&mut self, process: ProcessId, run: RunId) -> Result<(), Option<Failure>> {
        self.members.insert(process, Member { run, is_followed: false });
        self.runs.get(&run).ok_or(None)?.stopped.clone().map_or(Ok(()), |why| Err(Some(why)))
    }

    pub(super) fn follow(&mut self, process: ProcessId) {
        self.members.entry(process).and_modify(|member| member.is_followed = true);
    }

    pub(super) fn retain(&mut self, matters: impl Fn(ProcessId) -> bool) {
        self.members.retain(|&process, _| matters(process));
    }

    pub(super) fn run_of(&self, process: ProcessId) -> Option<RunId> {
        self.members.get(&process).map(|member| member.run)
    }

    pub(super) fn members(&self, run: RunId) -> impl Iterator<Item = ProcessId> {
        self.members.iter().filter(move |(_, member)| member.run == run).map(|(&id, _)| id)
    }

    pub(super) fn followed(&self, run: RunId) -> impl Iterator<Item = ProcessId> {
        self.members(run).filter(|process| self.members[process].is_followed)
    }

    pub(super) fn note_use(&mut self, process: ProcessId) {
        self.run_mut(process).into_iter().for_each(|run| run.was_used = true);
    }

    pub(super) fn was_used(&self, run: RunId) -> bool {
        self.runs.get(&run).is_some_and(|run| run.was_used)
    }

    pub(super) fn error(&self, run: RunId) -> Option<&Failure> {
        self.runs.get(&run)?.error.as_ref()
    }

    pub(super) fn take(&mut self, run: RunId) -> Option<Diagnostic> {
        self.runs.get_mut(&run)?.unread.pop_front()
    }

    /// Counts an error, if it befell a program's own process. Says whether it did.
    pub(super) fn count(&mut self, process: ProcessId, failure: &Failure) -> bool {
        let followed = self.members.get(&process).filter(|member| member.is_followed);
        followed.map(|member| member.run).map(|run| self.fail_run(run, failure)).is_some()
    }

    /// Counts an error, whichever process it befell.
    pub(super) fn fail_run(&mut self, run: RunId, failure: &Failure) {
        let Some(run) = self.runs.get_mut(&run) else { return };
        run.error.get_or_insert_with(|| failure.clone());
        // Its user could not guess this cause, and the program may go on for long.
        if matches!(failure, Failure::Withdrawn(_)) {
            run.push_once(Diagnostic::Failed(failure.clone()));
        }
    }

    /// Tells of a worker's failure. The `suspects` had work that may have caused it, and each says
    /// whether it counted. The `attached` processes are all that may have lost something.
    pub(super) fn tell_of_failure(
        &mut self,
        cause: &Failure,
        suspects: &[(ProcessId, bool)],
        attached: impl Fn(ProcessId) -> bool,
    ) {
        for run in self.runs() {
            let own = suspects.iter().filter(|(process, _)| self.run_of(*process) == Some(run));
            let own: Vec<_> = own.map(|&(_, counted)| counted).collect();
            let diagnostic = match own.contains(&true) {
                true => Diagnostic::Failed,
                false if !own.is_empty() => Diagnostic::OtherFailed,
                false if suspects.is_empty() => Diagnostic::IdleFailed,
                false if self.members(run).any(&attached) => Diagnostic::ElsewhereFailed,
                false => continue,
            };
            let Some(run) = self.runs.get_mut(&run) else { continue };
            run.push(diagnostic(cause.clone()));
            if (1..suspects.len()).contains(&own.len()) {
                run.push(Diagnostic::FailureOfSeveral);
            }
        }
    }

    /// Returns the wait, once it has lasted long enough to be named.
    pub(super) fn watch(&mut self, now: Duration, waiter: Option<Waiter>) -> Option<Waiter> {
        self.waiter.take_if(|(known, _)| Some(*known) != waiter);
        let (waiter @ (_, wait, _), since) = *self.waiter.get_or_insert((waiter?, now));
        (now - since >= wait.report_after()).then_some(waiter)
    }

    /// Names a wait once in each run, for the first of these processes that it has.
    pub(super) fn tell_of_wait(&mut self, wait: WaitReason, waiting: &[ProcessId]) {
        let mut runs = BTreeSet::new();
        for &process in waiting {
            if runs.insert(self.run_of(process)) && self.told.insert((process, wait)) {
                self.run_mut(process).into_iter().for_each(|it| it.push(Diagnostic::Waiting(wait)));
            }
        }
    }

    pub(super) fn forget(&mut self, process: ProcessId) {
        self.told.retain(|(told, _)| *told != process);
    }

    /// Tells a process's run, unless it has been told.
    pub(super) fn push_once(&mut self, process: ProcessId, diagnostic: Diagnostic) {
        self.run_mut(process).into_iter().for_each(|run| run.push_once(diagnostic.clone()));
    }

    /// Tells every run.
    pub(super) fn push(&mut self, diagnostic: &Diagnostic) {
        self.runs.values_mut().for_each(|run| run.push(diagnostic.clone()));
    }

    fn run_mut(&mut self, process: ProcessId) -> Option<&mut Run> {
        self.runs.get_mut(&self.members.get(&process)?.run)
    }
}

impl Run {
    fn push_once(&mut self, diagnostic: Diagnostic) {
        if !self.told_once.contains(&diagnostic) {
            self.told_once.push(diagnostic.clone());
            self.push(diagnostic);
        }
    }

    fn push(&mut self, diagnostic: Diagnostic) {
        if self.unread.len() < UNREAD {
            self.unread.push_back(diagnostic);
        }
    }
}
