//! When the client gives its workers up, and when it asks for [new ones](crate::restart).
//!
//! A fault kills a driver's whole context, and only the end of its process stops a kernel. All of a
//! session's workers go together, since each has keys and slots of the others'. New ones are asked for
//! only once a process needs them, so the bus shows no restart that nobody uses.

use std::time::Duration;

use super::Client;
use super::diagnostics::{WaitReason, Waiter};
use super::gpu::Gpu;
use super::processes::ProcessId;
use crate::device::GpuId;
use crate::failure::{Failure, FaultKind};
use crate::params::Connection;
use crate::restart::{Generation, GenerationBarrier};

/// An *orphan* is a kernel whose process has failed or gone. Only a restart can stop one.
///
/// This is how long a process waits for orphans to end, if no process would lose anything by a restart.
const ORPHAN_WAIT: Duration = Duration::from_secs(1);
/// If some process would lose memory: how long the waiting one waits while no orphan ends.
const ORPHAN_STALL: Duration = Duration::from_secs(10);
/// How long live processes' work in flight may stand still beside an orphan. It is the longest of
/// these, since that work may only be slow.
const SESSION_STALL: Duration = Duration::from_secs(60);
/// The most time that counts between two polls. A longer gap means that the link was cut.
const LONGEST_STEP: Duration = Duration::from_secs(2);

pub(super) struct Restarts {
    pub(super) generation: Generation,
    workers: Workers,
    roll: GenerationBarrier,
    /// The caller's latest time, and the part of it that counts.
    polled: Duration,
    now: Duration,
    orphans: Option<Orphans>,
}

#[derive(Clone, Copy, PartialEq)]
enum Workers {
    Working,
    GivenUp,
    Starting,
}

struct Orphans {
    since: Duration,
    left: Unchanged,
    settled: Unchanged,
}

/// A number, and the time from which it has been the same.
struct Unchanged(u64, Duration);

impl Unchanged {
    fn time_at(&mut self, value: u64, now: Duration) -> Duration {
        if value != self.0 {
            *self = Self(value, now);
        }
        now - self.1
    }
}

impl Restarts {
    pub(super) fn new(flows: usize) -> Self {
        Self {
            generation: Generation::default(),
            workers: Workers::Working,
            roll: GenerationBarrier::new(flows),
            polled: Duration::ZERO,
            now: Duration::ZERO,
            orphans: None,
        }
    }

    pub(super) fn has_workers(&self) -> bool {
        self.workers == Workers::Working
    }
}

impl Client {
    /// Lets time pass. Call it after records have come, cover too, with the time since the session's start.
    pub fn poll(&mut self, time: Duration) {
        let step = time.saturating_sub(std::mem::replace(&mut self.restarts.polled, time));
        self.restarts.now += step.min(LONGEST_STEP);
        if self.failure.is_some() {
            return;
        }
        let waiter = self.waiter();
        let inner = self.resources.isolator.waiter();
        let inner = inner.or_else(|| self.resources.collectives.waiter());
        // A trial for room may itself be waiting for a queue.
        let crowded = || self.shared_queues.waiter().or(self.room.waiter());
        let any = waiter.or_else(|| crowded().or(self.deferred.waiter()).or(inner));
        if let Some((first, wait, _)) = self.diagnostics.watch(self.restarts.now, any) {
            self.diagnostics.tell_of_wait(wait, &self.waiting_with(first, wait));
        }
        self.watch_room();
        self.watch_isolation();
        self.watch_collectives(self.restarts.now);
        if self.must_stop_orphans(waiter.is_some()) {
            self.give_up_workers(None);
            self.dispatch();
        }
    }

    /// Handles a failure that a record brought from a GPU's worker, or from the server in its place.
    pub fn worker_failed(&mut self, generation: Generation, failure: Failure) {
        let Restarts { workers, generation: present, .. } = self.restarts;
        if generation != present || workers == Workers::GivenUp || self.failure.is_some() {
            return;
        }
        if !failure.spares_session() {
            return self.fail(failure);
        }
        if workers == Workers::Starting {
            // Otherwise they would ask again at once, and for good.
            for process in self.needing_workers().collect::<Vec<_>>() {
                self.diagnostics.count(process, &failure);
                self.fail_process(process, &failure);
            }
        }
        self.give_up_workers(Some(self.explain_fault(failure)));
        self.dispatch();
    }

    /// Notes the generation that a record names. Says whether the record is from the present workers.
    pub(super) fn note_generation(
        &mut self,
        gpu: GpuId,
        connection: Connection,
        generation: Generation,
    ) -> bool {
        let flow =
            gpu.index() * self.resources.params.connections().count() + connection.wire_index();
        let restarts = &mut self.restarts;
        let agreed = restarts.roll.on_named(flow, generation);
        if restarts.workers == Workers::Starting && agreed == Some(restarts.generation) {
            restarts.workers = Workers::Working;
        }
        restarts.has_workers() && generation == restarts.generation
    }

    /// Asks for new workers, if there are none and a process needs them.
    pub(super) fn restart_if_wanted(&mut self) {
        if self.restarts.workers != Workers::GivenUp || self.needing_workers().next().is_none() {
            return;
        }
        let Some(next) = self.restarts.generation.0.checked_add(1) else {
            let why = format!("a session restarts its workers at most {} times", u16::MAX);
            return self.fail(Failure::WorkerDied(why));
        };
        self.restarts.generation = Generation(next);
        self.restarts.workers = Workers::Starting;
    }

    /// The live processes with work that is yet to be sent, code to be loaded or pages to be moved.
    pub(super) fn needing_workers(&self) -> impl Iterator<Item = ProcessId> {
        let loads = self.resources.gpus.iter().flat_map(|gpu| gpu.modules.awaited());
        let moves = self.resources.gpus.iter().flat_map(|gpu| gpu.pages.awaiting_answers());
        let all = self.streams.waiting().chain(loads.map(|(process, _)| process)).chain(moves);
        all.filter(|&process| self.resources.processes.is_live(process))
    }

    fn watch_room(&mut self) {
        if let Some(process) =
            self.room.poll(self.restarts.now, &mut self.streams, &mut self.resources)
        {
            let lacks_queue = self.shared_queues.waiter().is_some();
            self.reject(process, if lacks_queue { Failure::NoQueue } else { Failure::NoRoom });
        }
        if let Some(process) =
            self.shared_queues.poll(self.restarts.now, &self.streams, &self.resources)
        {
            self.reject(process, Failure::NoQueue);
        }
        for (process, refusal) in self.deferred.poll(self.restarts.now) {
            self.resources.processes.tell(process, refusal);
        }
    }

    fn watch_isolation(&mut self) {
        if let Some(process) = self.resources.isolator.poll(self.restarts.now) {
            let why = "more of it changed under a running kernel than this GPU can be shown at once, and \
                       no kernel was seen to end for 5 minutes. One that polls might see a flag before its \
                       data. Wait for the kernel first, or change at most 1 MiB before it answers and leave \
                       2 MiB of GPU memory free";
            self.reject(process, Failure::HostMemory(why.into()));
        }
        if self.resources.isolator.waiter().is_some() {
            self.dispatch();
        }
    }

    /// A process that waits on something that is not its own work.
    fn waiter(&self) -> Option<Waiter> {
        let processes = &self.resources.processes;
        if !self.restarts.has_workers() {
            return Some((self.needing_workers().min()?, WaitReason::Restart, 0));
        }
        let kept_out = (self.streams.orphans() > 0).then(|| {
            self.needing_workers()
                .filter(|&it| self.streams.must_wait_for_orphans(it, processes))
                .min()
        });
        if let Some(process) = kept_out.flatten() {
            return Some((process, WaitReason::Orphan, 0));
        }
        let gpus = &self.resources.gpus;
        let mut loads = gpus.iter().flat_map(|gpu| gpu.modules.awaited().map(move |it| (gpu, it)));
        let (gpu, (process, is_sent)) = loads.find(|&(_, (it, _))| processes.is_live(it))?;
        let is_preloading = gpu.preloads.is_loading();
        let wait = if (is_sent || is_preloading) && self.streams.kernels() > 0 {
            WaitReason::Kernels
        } else if is_preloading {
            WaitReason::Preloads
        } else {
            WaitReason::Code
        };
        let progress = |gpu: &Gpu| gpu.code.arrived + gpu.modules.answered;
        Some((process, wait, gpus.iter().map(progress).sum()))
    }

    /// A process that waits, and then those that the same thing holds up.
    fn waiting_with(&self, first: ProcessId, wait: WaitReason) -> Vec<ProcessId> {
        let processes = &self.resources.processes;
        let loads = self.resources.gpus.iter().flat_map(|gpu| gpu.modules.awaited());
        let mut all = vec![first];
        match wait {
            WaitReason::Restart => all.extend(self.needing_workers()),
            WaitReason::Orphan => all.extend(
                self.needing_workers()
                    .filter(|&it| self.streams.must_wait_for_orphans(it, processes)),
            ),
            WaitReason::Kernels | WaitReason::Preloads | WaitReason::Code => {
                all.extend(loads.map(|(process, _)| process));
            }
            // The rest are about one process's own work.
            _ => {}
        }
        all
    }

    /// Whether kernels of processes that have failed or gone are in the way, and have had their time.
    fn must_stop_orphans(&mut self, is_awaited: bool) -> bool {
        let now = self.restarts.now;
        let left = self.streams.orphans();
        if left == 0 {
            self.restarts.orphans = None;
            return false;
        }
        let new = || Orphans { since: now, left: Unchanged(0, now), settled: Unchanged(0, now) };
        let orphans = self.restarts.orphans.get_or_insert_with(new);
        let orphans_stalled = orphans.left.time_at(left, now);
        let processes = &self.resources.processes;
        let is_busy = self.streams.in_flight().any(|process| processes.is_live(process));
        let settled = if is_busy { self.streams.settled() } else { u64::MAX };
        let all_stalled = orphans.settled.time_at(settled, now);
        let would_lose = |process| processes.has_begun(process);
        let is_free = || now - orphans.since >= ORPHAN_WAIT && !processes.live().any(would_lose);
        is_awaited && (orphans_stalled >= ORPHAN_STALL || is_free())
            || is_busy && all_stalled >= SESSION_STALL
    }

    /// Drops all that is on the GPUs or on its way. With no cause, it is to stop orphans' kernels.
    fn give_up_workers(&mut self, cause: Option<Failure>) {
        self.restarts.workers = Workers::GivenUp;
        self.restarts.orphans = None;
        let lost = Failure::Lost(cause.as_ref().map_or_else(
            || "a process that had ended left a kernel running".into(),
            Failure::to_string,
        ));
        let affected = self.streams.reset();
        self.resources.reset();

        // A driver does not say whose kernel faulted, so it may be that of any process that had one.
        let any_kernels = affected.values().any(|&ran_kernels| ran_kernels);
        let mut suspects = Vec::new();
        for (&process, &ran_kernels) in &affected {
            let own = cause.as_ref().filter(|_| ran_kernels || !any_kernels);
            let is_bad_address = matches!(own, Some(Failure::Fault(FaultKind::Address, _)));
            let mut earlier =
                self.resources.gpus.iter().filter_map(|it| it.quarantine.explain(process));
            let failure = earlier.find(|_| is_bad_address).or(own).unwrap_or(&lost).clone();
            if own.is_some() || self.resources.processes.is_live(process) {
                let counts = self.diagnostics.count(process, &failure);
                suspects.extend(own.map(|_| (process, counts)));
            }
            self.fail_process(process, &failure);
        }
        if let Some(cause) = cause {
            let attached = |process| self.resources.processes.contains(process);
            self.diagnostics.tell_of_failure(&cause, &suspects, attached);
        }

        let waiting: Vec<_> = self.streams.waiting().collect();
        for process in self.resources.processes.live().collect::<Vec<_>>() {
            let resources = &mut self.resources;
            // It may have failed with one whose event it waited for.
            if !resources.processes.is_live(process) {
                continue;
            }
            let has_begun = resources.processes.has_begun(process);
            let shared: Vec<_> = resources.shared.held_by(process).collect();
            // Work that it has asked for already was not checked against these pages, and nor would
            // that of the processes which it shares them with be.
            let may_go_on = has_begun && !waiting.contains(&process) && shared.is_empty();
            for gpu in resources.gpus.iter_mut().filter(|_| may_go_on) {
                let Gpu { quarantine, info, arena, pages, queues, .. } = gpu;
                quarantine.add(process, &lost, info, arena, pages, queues);
            }
            resources.losses.add(process, &lost, has_begun, shared, &resources.gpus);
            resources.processes.set_begun(process, false);
            if waiting.contains(&process)
                && let Err(failure) = resources.losses.admit(process, &mut resources.gpus)
            {
                self.reject(process, failure);
            }
        }
    }
}
