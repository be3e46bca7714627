//! What the client as a whole does for its stores: it takes them up, drives the kept uploads, and has
//! them give memory back to the program.

use std::collections::VecDeque;
use std::time::Duration;

use super::Client;
use super::diagnostics::{Diagnostic, WaitReason, Waiter};
use super::gpu::Gpu;
use super::keep::{Closed, Keep, Means};
use super::kept::Kept;
use super::processes::ProcessId;
use crate::device::GpuId;
use crate::limits::ROOM_WAIT;
use crate::program::{Mapping, Notice, Request};
use crate::store::{Access, Growth, Kind, State};

/// Requests for memory that wait for kept uploads to give it up. A process has one for each thread.
#[derive(Default)]
pub(super) struct Deferred {
    requests: VecDeque<(ProcessId, GpuId, Request)>,
    /// When some were first seen to wait.
    since: Option<Duration>,
}

/// Any more are answered at once, as if there were no memory to give up.
const MOST_DEFERRED: usize = 4096;

impl Deferred {
    pub(super) fn waiter(&self) -> Option<Waiter> {
        self.requests.front().map(|&(process, ..)| (process, WaitReason::Kept, 0))
    }

    /// Lets time pass. Gives the refusals of those that have waited too long: a copy out of that memory
    /// may lie behind a kernel that polls for what the process will do next.
    pub(super) fn poll(&mut self, now: Duration) -> Vec<(ProcessId, Notice)> {
        self.since = (!self.requests.is_empty()).then(|| self.since.unwrap_or(now));
        if self.since.take_if(|since| now - *since >= ROOM_WAIT).is_none() {
            return Vec::new();
        }
        let refuse = |(process, _, request)| match request {
            Request::Allocate(question, ..) => Some((process, Notice::Allocated(question, None))),
            Request::Map(question, ..) | Request::SetAside(question, ..) => {
                Some((process, Notice::Mapped(question, Mapping::NoRoom)))
            }
            _ => None,
        };
        self.requests.drain(..).filter_map(refuse).collect()
    }
}

impl Client {
    /// Takes up the store of code that a GPU's server has opened, or the store of uploads that its worker
    /// has. Call before any process attaches.
    pub fn use_store(&mut self, gpu: GpuId, kind: Kind, mut access: Access) {
        let Gpu { code, keep, info, arena, .. } = &mut self.resources.gpus[gpu.index()];
        // What a server claims is kept within what any store can hold.
        let (slots, bytes) = kind.most();
        let summary = &mut access.summary;
        summary.slots = summary.slots.min(slots);
        summary.bytes = summary.bytes.min(bytes);
        match kind {
            Kind::Code => code.use_store(access),
            Kind::Uploads if matches!(summary.state, State::Off | State::Unreadable) => {}
            Kind::Uploads => *keep = Some(Keep::new(Kept::new(access, info.arena, arena))),
        }
        self.dispatch();
    }

    /// What the session has added to its stores so far.
    pub fn store_growth(&self) -> Growth {
        let gpus = &self.resources.gpus;
        let servers = gpus.iter().step_by(self.resources.params.gpus.into());
        let of = |gpu: &Gpu| gpu.keep.as_ref().map_or(gpu.earlier_growth, |it| it.kept.growth());
        let kept = gpus.iter().map(of);
        servers.map(|gpu| gpu.code.growth()).chain(kept).fold(Growth::default(), Growth::plus)
    }

    /// Takes a request for `len` bytes that has found no room, if kept uploads are giving some up. It
    /// is then made again. Says whether it did.
    pub(super) fn defer(
        &mut self,
        process: ProcessId,
        (id, len): (GpuId, u64),
        request: Request,
    ) -> bool {
        let Gpu { keep, arena, queues, .. } = &mut self.resources.gpus[id.index()];
        let Some(Keep { kept, .. }) = keep else { return false };
        kept.shrink_for(len, arena, queues);
        let waits = kept.is_shrinking() && self.deferred.requests.len() < MOST_DEFERRED;
        self.deferred.requests.extend(waits.then_some((process, id, request)));
        waits
    }

    /// Gives a GPU's kept uploads a turn. Says whether anything moved.
    pub(super) fn dispatch_kept(&mut self, id: GpuId) -> bool {
        let Gpu { keep, arena, queues, uploads, .. } = &mut self.resources.gpus[id.index()];
        let Some(keep) = keep else { return false };
        let mut moved = keep.kept.listing.ask(Kind::Uploads, queues);
        let processes = &mut self.resources.processes;
        let was_full = keep.kept.was_full;
        moved |= keep.dispatch(&mut Means { arena, queues, uploads, processes });
        if keep.kept.was_full && !was_full {
            self.diagnostics.push(&Diagnostic::NoRoomToKeep);
        }
        let Some(Closed { stream, command }) = keep.close() else { return moved };
        self.streams.close(stream, command, &mut self.resources);
        true
    }

    /// Makes the requests again whose memory has been given up. Says whether there were any.
    pub(super) fn retry_deferred(&mut self) -> bool {
        let gpus = &self.resources.gpus;
        let is_due = |(_, id, _): &mut (_, GpuId, _)| {
            gpus[id.index()].keep.as_ref().is_none_or(|keep| !keep.kept.is_shrinking())
        };
        let Some((process, _, request)) = self.deferred.requests.pop_front_if(is_due) else {
            return false;
        };
        if self.resources.processes.is_live(process)
            && let Err(failure) = self.try_request(process, request)
        {
            self.reject(process, failure);
        }
        true
    }
}
