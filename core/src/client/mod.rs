//! The client: takes requests from the program's processes, and has content ready for each record.
//!
//! It sends a command only when everything that the command waits for has been sent, and every
//! host function before it has returned. So whatever the server holds can always finish, even
//! where streams share a queue.

mod cached_graphs;
mod downloads;
mod forks;
mod gpu;
mod losses;
mod modules;
mod news;
mod pages;
mod parts;
mod peer_copies;
mod processes;
mod queues;
mod restarts;
mod streams;
mod uploads;
mod usage;
mod withdrawals;

use self::forks::Memory;
use self::gpu::Gpu;
use self::news::Bulletin;
pub use self::news::{News, Wait};
use self::parts::{Parts, Step};
pub use self::processes::ProcessId;
use self::restarts::Restarts;
use self::streams::Streams;
pub use self::uploads::Load;
pub use self::usage::Usage;
use crate::bulk::Bulk;
use crate::device::{DeviceInfo, GpuId, Region};
use crate::failure::{Failure, Violation, ensure};
use crate::limits::ANCESTORS;
use crate::params::{Connection, SessionParams};
use crate::program::{Notice, Op, Request, Session, StreamId, VERSION};
use crate::record::Header;

/// The client's state for a whole session.
pub struct Client {
    streams: Streams,
    parts: Parts,
    restarts: Restarts,
    bulletin: Bulletin,
    failure: Option<Failure>,
}

impl Client {
    /// For a session on checked parameters, with the GPUs of each server in turn. No arenas overlap.
    pub fn new(params: &SessionParams, gpus: Vec<DeviceInfo>) -> Self {
        Self {
            streams: Streams::new(gpus.len()),
            restarts: Restarts::new(gpus.len() * params.connections().count()),
            parts: Parts::new(params, gpus),
            bulletin: Bulletin::default(),
            failure: None,
        }
    }

    /// Admits a process, unless there are too many.
    pub fn attach(&mut self) -> Option<ProcessId> {
        let Parts { params, processes, gpus, .. } = &mut self.parts;
        let process = processes.admit()?;
        let gpus = gpus.iter().map(|gpu| gpu.info.clone()).collect();
        let peer_copy_bytes = params.schedule.peers.record.into();
        let spin_budget = params.schedule.spin_budget();
        let session = Session { process, gpus, peer_copy_bytes, spin_budget };
        processes.tell(process, Notice::Attached(VERSION, session));
        if let Some(failure) = &self.failure {
            processes.fail(process, failure);
            self.bulletin.verdict.get_or_insert_with(|| failure.clone());
        }
        Some(process)
    }

    /// Takes a process for the program's own, whose errors count for the [verdict](Self::verdict).
    pub fn follow(&mut self, process: ProcessId) {
        let is_over = |it| !self.parts.processes.contains(it) && self.streams.left(it) == 0;
        self.bulletin.followed.retain(|&it| !is_over(it));
        self.bulletin.followed.insert(process);
    }

    /// The operations of the program's own process that have yet to settle, or `None` once it has
    /// gone and they all have, or nothing more will.
    pub fn unjudged(&self) -> Option<u64> {
        let followed = self.bulletin.followed.iter();
        let left = followed.clone().map(|&process| self.streams.left(process)).sum();
        let is_open = left > 0 || followed.clone().any(|&process| self.is_attached(process));
        (is_open && self.failure.is_none()).then_some(left)
    }

    /// Why the program has not succeeded, whatever its exit status: an error of its own process, or a
    /// failure of the session. A session that reached its length with no process in it has not failed.
    pub fn verdict(&self) -> Option<&Failure> {
        self.bulletin.verdict.as_ref()
    }

    /// Whether any process has ever attached.
    pub fn was_used(&self) -> bool {
        self.parts.processes.admitted > 0
    }

    /// Takes the next thing to tell the user.
    pub fn news(&mut self) -> Option<News> {
        self.bulletin.take()
    }

    /// Forgets a process that has gone. What was sent for it runs to its end, and the rest is
    /// dropped.
    pub fn detach(&mut self, process: ProcessId) {
        self.abandon(process);
        self.parts.processes.remove(process);
        self.bulletin.forget(process);
        self.advance();
    }

    /// Whether a process has been admitted and not detached.
    pub fn is_attached(&self, process: ProcessId) -> bool {
        self.parts.processes.contains(process)
    }

    /// Handles a request. One that breaks the rules fails its process and no other.
    pub fn request(&mut self, process: ProcessId, request: Request) {
        if !self.parts.processes.is_live(process) {
            return;
        }
        if let Err(failure) = self.try_request(process, request) {
            self.reject(process, failure);
        }
        self.dispatch();
    }

    /// Takes the next notice for a process.
    pub fn notice(&mut self, process: ProcessId) -> Option<Notice> {
        let notice = self.parts.processes.next_notice(process);
        if matches!(notice, Some(Notice::Store(..))) {
            self.release();
        }
        notice
    }

    /// Whether any process has a notice waiting.
    pub fn has_notices(&self) -> bool {
        self.parts.processes.has_notices()
    }

    /// Whether a connection's next record would be more than cover.
    pub fn has_content(&self, gpu: GpuId, connection: Connection) -> bool {
        self.can_send() && self.parts.gpus[gpu.index()].has_content(connection)
    }

    /// Puts the content of a connection's next record, if any, in an empty load. It costs little,
    /// and leaves the copying of data to [`Load::write`].
    pub fn load(&mut self, gpu: GpuId, connection: Connection, load: &mut Load) {
        if self.can_send() {
            self.parts.gpus[gpu.index()].load(connection, &mut self.parts.processes, load);
        }
        load.set_generation(self.restarts.generation);
    }

    /// Handles the content of a verified record from the server. Call [`advance`](Self::advance)
    /// after one or several, cover too.
    pub fn receive(&mut self, gpu: GpuId, connection: Connection, header: &Header, content: Bulk) {
        if self.failure.is_some() || !self.hear(gpu, connection, header.generation) {
            return;
        }
        let Parts { gpus, processes, peer_copies, .. } = &mut self.parts;
        let gpu = &mut gpus[gpu.index()];
        let outcome = match connection {
            Connection::Commands => gpu.receive_reports(&content, processes),
            _ => gpu.receive_data(connection, header, content, processes, peer_copies),
        };
        outcome.unwrap_or_else(|failure| self.fail(failure));
    }

    /// Settles what has finished, and readies what may be sent next.
    pub fn advance(&mut self) {
        if self.failure.is_none() {
            self.streams.settle(&mut self.parts);
            self.release();
            self.dispatch();
        }
    }

    /// Ends all work for good. Every record is cover from here on.
    pub fn fail(&mut self, failure: Failure) {
        let is_in_use = self.parts.processes.live().next().is_some() || self.unjudged().is_some();
        if self.failure.is_none() && (is_in_use || failure != Failure::Ended) {
            self.bulletin.verdict.get_or_insert_with(|| failure.clone());
        }
        self.parts.processes.fail_all(self.failure.get_or_insert(failure));
    }

    /// Why work has ended, if it has.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// What has been asked of each GPU's lanes.
    pub fn usage(&self) -> Vec<Usage> {
        self.parts.gpus.iter().map(|gpu| gpu.usage).collect()
    }

    fn try_request(&mut self, process: ProcessId, request: Request) -> Result<(), Failure> {
        let parts = &mut self.parts;
        parts.processes.check_reading(process)?;
        match request {
            Request::Enqueue(stream, op) => {
                if !matches!(op, Op::Free(_) | Op::Forget(_) | Op::Wait(_) | Op::Call | Op::Stamp) {
                    parts.losses.admit(process, &mut parts.gpus)?;
                }
                let gpu = parts.gpu(stream.gpu())?;
                gpu.check(process, &op)?;
                gpu.count(&op);
                let gpu = &parts.gpus[stream.gpu().index()];
                parts.forks.check_op(process, &op, parts.memory(), gpu)?;
                self.streams.enqueue(process, stream, Step::Op(op))?;
            }
            Request::CopyToPeer { from, to } => self.copy_to_peer(process, from, to)?,
            Request::DestroyStream(stream) => self.streams.destroy(process, stream),
            Request::Piece(gpu, bytes) => {
                parts.forks.check_piece(process, &bytes, parts.memory())?;
                parts.gpu(gpu)?.uploads.supply(process, bytes)?;
            }
            Request::Fetched => ensure(false, Violation::UnaskedUpload)?,
            Request::Waiting(gpu) => parts.gpu(gpu)?.usage.waits += 1,
            Request::Fail(failure) => return Err(failure.printable()),
            Request::Erred(failure) => _ = self.bulletin.count(process, &failure.printable()),
            Request::Forked(ancestors) => {
                ensure(ancestors.len() <= ANCESTORS, Violation::TooManyAncestors)?;
                let memory = Memory { gpus: &parts.gpus, host_addresses: &parts.host_addresses };
                parts.forks.add(process, ancestors, memory);
            }
            Request::Unload(gpu, module) => {
                parts.gpu(gpu)?.modules.close(process, module, self.streams.frontier(process))?;
            }
            Request::Returned(stream) => {
                self.streams.returned(process, stream)?;
                self.advance();
            }
            Request::Allocate(question, gpu, len) => {
                // The end of a forked child's buffer must not be the start of its parent's.
                let len = len.saturating_add(parts.forks.is_child(process).into());
                let addr = parts.gpu(gpu)?.arena.allocate(len, process);
                parts.processes.tell(process, Notice::Allocated(question, addr));
            }
            Request::Free(addr) => ensure(parts.free(addr, process), Violation::InvalidFree)?,
            Request::AllocateAddresses(question, len) => {
                let addr = parts.allocate_addresses(len, process);
                parts.processes.tell(process, Notice::Allocated(question, addr));
            }
            Request::Map(question, id, extent) => {
                let gpu = parts.gpu(id)?;
                match gpu.pages.map(process, extent, &mut gpu.arena, &mut gpu.queues) {
                    Ok(()) => {
                        parts.gpus[id.index()].pages.answer(process, question, &mut parts.processes)
                    }
                    Err(why) => parts.processes.tell(process, Notice::Mapped(question, why)),
                }
            }
            Request::Unmap(question, id, extent) => {
                let gpu = parts.gpu(id)?;
                gpu.pages.unmap(process, extent, &mut gpu.queues)?;
                parts.gpus[id.index()].pages.answer(process, question, &mut parts.processes);
            }
            Request::FreeBytes(question, gpu) => {
                let bytes = parts.gpu(gpu)?.arena.free_bytes();
                parts.processes.tell(process, Notice::FreeBytes(question, bytes));
            }
            Request::Reserve(question, gpu, shape) => {
                let cached_graph = parts.gpu(gpu)?.cached_graphs.reserve(process, shape);
                parts.processes.tell(process, Notice::Reserved(question, cached_graph));
            }
            Request::Code(gpu, part) => parts.gpu(gpu)?.modules.append(process, &part),
            Request::Load(question, gpu) => {
                let Gpu { modules, queues, .. } = parts.gpu(gpu)?;
                modules.sweep(|process, point| self.streams.is_settled(process, point), queues);
                if let Err(refusal) = modules.submit(process, question) {
                    parts.processes.tell(process, Notice::Loaded(question, Err(refusal)));
                }
            }
        }
        Ok(())
    }

    fn copy_to_peer(
        &mut self,
        process: ProcessId,
        (sender, from): (StreamId, Region),
        (receiver, to): (StreamId, Region),
    ) -> Result<(), Failure> {
        let source = sender.gpu();
        let target = receiver.gpu();
        self.parts.losses.admit(process, &mut self.parts.gpus)?;
        self.parts.gpu(source)?.check_region(&from)?;
        self.parts.gpu(target)?.check_region(&to)?;
        let fits =
            from.same_shape(&to) && from.bytes() <= self.parts.params.schedule.peers.record.into();
        ensure(fits && source != target, Violation::MalformedPeerCopy)?;
        let ticket = self.parts.peer_copies.ticket();
        self.streams.enqueue(process, sender, Step::Send(ticket, from, target))?;
        self.streams.enqueue(process, receiver, Step::Receive(ticket, to, source))
    }

    fn can_send(&self) -> bool {
        self.failure.is_none() && self.restarts.has_workers()
    }

    /// Fails a process for something that it asked for.
    fn reject(&mut self, process: ProcessId, failure: Failure) {
        self.bulletin.count(process, &failure);
        self.fail_process(process, &failure);
    }

    fn fail_process(&mut self, process: ProcessId, failure: &Failure) {
        self.parts.processes.fail(process, failure);
        self.abandon(process);
    }

    fn abandon(&mut self, process: ProcessId) {
        for gpu in &mut self.parts.gpus {
            gpu.modules.abandon(process);
            gpu.uploads.abandon(process);
        }
        self.streams.abandon(process, &mut self.parts);
    }

    fn release(&mut self) {
        for gpu in &mut self.parts.gpus {
            gpu.downloads.release(&self.parts.processes, &mut gpu.queues);
        }
    }

    /// Code and commands take turns, so that neither holds up the other, and so do the GPUs.
    fn dispatch(&mut self) {
        self.restart_if_wanted();
        if !self.restarts.has_workers() {
            return;
        }
        for (process, failure) in self.parts.losses.release(&self.parts.gpus) {
            self.reject(process, failure);
        }
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for id in GpuId::all(self.parts.gpus.len()) {
                moved |= self.streams.dispatch(id, &mut self.parts);
                let may = |process| !self.streams.keeps_out(process, &self.parts.processes);
                let gpu = &mut self.parts.gpus[id.index()];
                moved |= gpu.queues.has_room() && gpu.modules.dispatch(may, &mut gpu.queues);
            }
        }
        for gpu in &mut self.parts.gpus {
            gpu.uploads.fetch(&mut self.parts.processes);
        }
    }
}
