//! The client: takes requests from the program's processes, and has content ready for each record.
//!
//! It sends a command only when everything that the command waits for has been sent, and every
//! host function before it has returned. So whatever the server holds can always finish, even
//! where streams share a queue.
//!
//! Its host makes four kinds of call. [`Client::request`] and [`Client::notice`] serve a process.
//! [`Client::take_content`] fills a record that is about to be sent, and [`Client::receive`] takes one
//! that has come. The client never decides when a record is sent.
//!
//! | file | job |
//! | --- | --- |
//! | `streams` | decides when an operation may be sent, and when it has settled. Start reading here. |
//! | `resources` | turns an operation into a command, and frees what it held |
//! | `gpu` | holds one GPU's share of the parts below, and checks operations against it |
//! | `queues` | counts the credit and the progress of the server's queues |
//! | `uploads`, `downloads`, `peer_copies` | move the bytes of copies |
//! | `collectives` | matches the calls of a communicator's ranks, and makes copies and reductions of them |
//! | `code`, `catalogue` | send code, unless the server has it |
//! | `files`, `preloads` | load all the code of the program's files before any is used |
//! | `modules`, `module_table` | answer requests for modules, and share those that can be shared |
//! | `cached_graphs`, `pages` | track the graphs and mapped pages that a worker has |
//! | `keep`, `kept` | send large uploads, unless the GPU keeps them |
//! | `stores`, `listing` | take up what a server has kept from earlier sessions |
//! | `processes`, `forks` | queue each process's notices, and keep a child out of its parent's memory |
//! | `shared_memory`, `shared_events` | let processes give each other allocations and events |
//! | `restarts`, `losses`, `quarantine` | replace the workers, and work out what each process has lost |
//! | `zeros` | keeps a dead process's unfinished uploads from those that share its memory |
//! | `printing` | hands kernels' text to their process |
//! | `room`, `shared_queues` | end a wait for room on a GPU that kernels fill, or behind another stream's kernel |
//! | `isolation` | keeps kernels from seeing a part of a large change to host memory |
//! | `runs` | tells apart the programs of a lasting session |
//! | `diagnostics`, `usage`, `transfers` | gather what the user is told |

mod cached_graphs;
mod catalogue;
mod code;
mod collectives;
mod diagnostics;
mod downloads;
mod files;
mod forks;
mod gpu;
mod isolation;
mod keep;
mod kept;
mod listing;
mod losses;
mod module_table;
mod modules;
mod pages;
mod peer_copies;
mod preloads;
mod printing;
mod processes;
mod quarantine;
mod queues;
mod resources;
mod restarts;
mod room;
mod runs;
mod shared_events;
mod shared_memory;
mod shared_queues;
mod stores;
mod streams;
mod transfers;
mod uploads;
mod usage;
mod zeros;

pub use self::catalogue::{CodeId, CodeNamer};
use self::diagnostics::Diagnostics;
pub use self::diagnostics::{Diagnostic, WaitReason};
use self::forks::Child;
use self::gpu::Gpu;
pub use self::preloads::Library;
pub use self::processes::ProcessId;
use self::resources::{Resources, StreamOp};
use self::restarts::Restarts;
use self::room::Room;
pub use self::runs::RunId;
use self::shared_events::SharedEvents;
use self::shared_queues::SharedQueues;
use self::stores::Deferred;
use self::streams::Streams;
pub use self::transfers::{Tally, Transfers};
pub use self::uploads::RecordContent;
pub use self::usage::Usage;
use crate::bulk::Bulk;
use crate::collective::Breakage;
use crate::device::{DeviceInfo, GpuId, Region};
use crate::failure::{Failure, Violation, ensure};
use crate::limits::ANCESTORS;
use crate::params::{Connection, SessionParams};
use crate::program::{Mapping, Notice, Op, Request, Session, StreamId, VERSION};
use crate::record::Header;
use crate::share::{ShareAnswer, ShareRequest};

/// The client's state for a whole session.
pub struct Client {
    streams: Streams,
    resources: Resources,
    shared_events: SharedEvents,
    restarts: Restarts,
    room: Room,
    shared_queues: SharedQueues,
    diagnostics: Diagnostics,
    deferred: Deferred,
    failure: Option<Failure>,
}

impl Client {
    /// For a session on checked parameters, with the GPUs of each server in turn. No arenas overlap.
    pub fn new(params: &SessionParams, gpus: Vec<DeviceInfo>) -> Self {
        Self {
            streams: Streams::new(gpus.len()),
            restarts: Restarts::new(gpus.len() * params.connections().count()),
            resources: Resources::new(params, gpus),
            shared_events: SharedEvents::default(),
            room: Room::default(),
            shared_queues: SharedQueues::default(),
            diagnostics: Diagnostics::new(),
            deferred: Deferred::default(),
            failure: None,
        }
    }

    /// Admits a process to the first run, unless there are too many.
    pub fn attach(&mut self) -> Option<ProcessId> {
        self.attach_to(RunId::FIRST)
    }

    /// The same for any run.
    pub fn attach_to(&mut self, run: RunId) -> Option<ProcessId> {
        let Resources { params, processes, gpus, .. } = &mut self.resources;
        let process = processes.admit()?;
        let gpus = gpus.iter().map(|gpu| gpu.info.clone()).collect();
        let peer_copy_bytes = params.schedule.peers.record.into();
        let spin_budget = params.schedule.spin_budget();
        let preloads = params.mode.pads_bus();
        let session = Session { process, gpus, peer_copy_bytes, preloads, spin_budget };
        processes.tell(process, Notice::Attached(VERSION, session));
        self.enrol(process, run);
        Some(process)
    }

    /// Forgets a process that has gone. What was sent for it runs to its end, and the rest is
    /// dropped.
    pub fn detach(&mut self, process: ProcessId) {
        self.abandon(process);
        self.resources.processes.remove(process);
        self.diagnostics.forget(process);
        self.advance();
    }

    /// Whether a process has been admitted and not detached.
    pub fn is_attached(&self, process: ProcessId) -> bool {
        self.resources.processes.contains(process)
    }

    /// Handles a request. One that breaks the rules fails its process and no other.
    pub fn request(&mut self, process: ProcessId, request: Request) {
        if !self.resources.processes.is_live(process) {
            return;
        }
        if let Err(failure) = self.try_request(process, request) {
            self.reject(process, failure);
        }
        self.dispatch();
    }

    /// Takes the next notice for a process.
    pub fn notice(&mut self, process: ProcessId) -> Option<Notice> {
        let notice = self.resources.processes.next_notice(process);
        if matches!(notice, Some(Notice::Store(..))) {
            self.release();
        }
        notice
    }

    /// Whether any process has a notice waiting.
    pub fn has_notices(&self) -> bool {
        self.resources.processes.has_notices()
    }

    /// Whether a connection's next record would be more than cover.
    pub fn has_content(&self, gpu: GpuId, connection: Connection) -> bool {
        self.can_send() && self.resources.gpus[gpu.index()].has_content(connection)
    }

    /// Puts the content of a connection's next record, if any, in an empty `content`. It costs little,
    /// and leaves the copying of data to [`RecordContent::write`].
    pub fn take_content(
        &mut self,
        gpu: GpuId,
        connection: Connection,
        content: &mut RecordContent,
    ) {
        if self.can_send() {
            self.resources.gpus[gpu.index()].take_content(
                connection,
                &mut self.resources.processes,
                content,
            );
        }
        content.set_generation(self.restarts.generation);
    }

    /// Handles the content of a verified record from the server. Call [`advance`](Self::advance)
    /// after one or several, cover too.
    pub fn receive(&mut self, gpu: GpuId, connection: Connection, header: &Header, content: Bulk) {
        if self.failure.is_some() || !self.note_generation(gpu, connection, header.generation) {
            return;
        }
        let Resources { gpus, processes, peer_copies, .. } = &mut self.resources;
        let (id, gpu) = (gpu, &mut gpus[gpu.index()]);
        let outcome = match connection {
            Connection::Commands => gpu.receive_reports(&content, processes),
            _ => gpu.receive_data(connection, header, content, processes, peer_copies),
        };
        if std::mem::take(&mut gpu.preloads.lacks_room) {
            self.diagnostics.push(&Diagnostic::NoRoomForCode);
        }
        outcome.and_then(|()| self.pass_on_text(id)).unwrap_or_else(|failure| self.fail(failure));
    }

    /// Settles what has finished, and readies what may be sent next.
    pub fn advance(&mut self) {
        if self.failure.is_none() {
            self.streams.settle(&mut self.resources);
            self.release();
            self.dispatch();
        }
    }

    /// Ends all work for good. Every record is cover from here on.
    pub fn fail(&mut self, failure: Failure) {
        for run in self.diagnostics.runs() {
            if self.failure.is_none() && (failure != Failure::Ended || self.is_in_use(run)) {
                self.diagnostics.fail_run(run, &failure);
            }
        }
        self.resources.processes.fail_all(self.failure.get_or_insert(failure));
    }

    /// Why work has ended, if it has.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// What has been asked of each GPU's lanes.
    pub fn usage(&self) -> Vec<Usage> {
        self.resources.gpus.iter().map(|gpu| gpu.usage).collect()
    }

    /// How far copies and code have come. Its cost does not grow with the copies that wait.
    pub fn transfers(&self) -> Transfers {
        self.resources.gpus.iter().map(Gpu::transfers).fold(Transfers::default(), Transfers::plus)
    }

    /// How often new workers have been asked for.
    pub fn restarts(&self) -> u64 {
        self.restarts.generation.0.into()
    }

    fn try_request(&mut self, process: ProcessId, request: Request) -> Result<(), Failure> {
        let resources = &mut self.resources;
        resources.processes.check_reading(process)?;
        match request {
            Request::Enqueue(stream, Op::WaitForShared(event)) => {
                resources.gpu(stream.gpu())?;
                self.streams.enqueue(process, stream, self.shared_events.wait(process, event)?)?;
            }
            Request::Enqueue(stream, mut op) => {
                if !matches!(op, Op::Free(_) | Op::Forget(_) | Op::Wait(_) | Op::Call | Op::Stamp) {
                    resources.losses.admit(process, &mut resources.gpus)?;
                }
                let gpu = resources.gpu(stream.gpu())?;
                gpu.check(process, &mut op)?;
                gpu.count(process, &op);
                let gpu = &resources.gpus[stream.gpu().index()];
                resources.forks.check_op(process, &op, resources.memory(), gpu)?;
                if let Op::Collectives(calls) = &mut op {
                    resources.collectives.admit((process, stream), calls, gpu)?;
                }
                self.streams.enqueue(process, stream, StreamOp::Op(op))?;
            }
            Request::CopyToPeer { from, to } => self.copy_to_peer(process, from, to)?,
            Request::Join(join) => {
                resources.gpu(join.gpu)?;
                resources.collectives.join(process, join, &mut resources.processes)?;
            }
            Request::Leave(member) => {
                let Resources { collectives, processes, .. } = resources;
                collectives.leave((process, member), Breakage::Left, processes);
                self.advance();
            }
            Request::DestroyStream(stream) => self.streams.destroy(process, stream),
            Request::HoldsDependants(point) => self.streams.note_dependants(process, point)?,
            Request::HoldsBranches(start, end) => self.streams.note_holding(process, start, end)?,
            Request::SharesHostMemory => self.streams.note_host_memory(process),
            Request::Piece(gpu, bytes) => {
                resources.forks.check_piece(process, &bytes, resources.memory())?;
                resources.gpu(gpu)?.supply(process, bytes)?;
            }
            Request::Fetched => ensure(false, Violation::UnaskedUpload)?,
            Request::Waiting(gpu) => resources.gpu(gpu)?.usage.waits += 1,
            Request::Fail(failure) => return Err(failure.printable()),
            Request::Erred(failure) => _ = self.diagnostics.count(process, &failure.printable()),
            Request::Forked(ancestors) => {
                ensure(ancestors.len() <= ANCESTORS, Violation::TooManyAncestors)?;
                let child = Child::of(process, ancestors, resources.memory());
                resources.forks.add(child);
            }
            Request::Unload(gpu, module) => {
                resources.gpu(gpu)?.modules.close(
                    process,
                    module,
                    self.streams.frontier(process),
                )?;
            }
            Request::Returned(stream) => {
                self.streams.returned(process, stream)?;
                self.advance();
            }
            Request::Allocate(question, gpu, len) => {
                // The end of a forked child's buffer must not be the start of its parent's.
                let len = len.saturating_add(resources.forks.is_child(process).into());
                let addr = resources.gpu(gpu)?.allocate(len, process);
                if addr.is_some() || !self.defer(process, (gpu, len), request) {
                    self.resources.processes.tell(process, Notice::Allocated(question, addr));
                }
            }
            Request::Free(addr) => ensure(resources.free(addr, process), Violation::InvalidFree)?,
            Request::AllocateAddresses(question, len) => {
                let addr = resources.allocate_addresses(len, process);
                resources.processes.tell(process, Notice::Allocated(question, addr));
            }
            Request::ReserveAddresses(question, len, alignment) => {
                let addr = resources.reserve_addresses(len, alignment, process);
                resources.processes.tell(process, Notice::Allocated(question, addr));
            }
            Request::SetAside(question, id, count) => {
                let gpu = resources.gpu(id)?;
                let outcome = gpu.pages.set_aside(process, count, &mut gpu.arena).err();
                let len = count.saturating_add(1).saturating_mul(gpu.info.page_bytes);
                if outcome.is_none() || !self.defer(process, (id, len), request) {
                    let answer = Notice::Mapped(question, outcome.unwrap_or(Mapping::Done));
                    self.resources.processes.tell(process, answer);
                }
            }
            Request::Map(question, id, extent) => {
                let gpu = resources.gpu(id)?;
                match gpu.pages.map(process, extent, &mut gpu.arena, &mut gpu.queues) {
                    Ok(()) => resources.gpus[id.index()].pages.answer(
                        process,
                        question,
                        &mut resources.processes,
                    ),
                    Err(why) => {
                        // Neither end of the range, nor the arena's gap, need be aligned to a page.
                        let len = extent.len.saturating_add(3 * gpu.info.page_bytes);
                        if why != Mapping::NoRoom || !self.defer(process, (id, len), request) {
                            self.resources.processes.tell(process, Notice::Mapped(question, why));
                        }
                    }
                }
            }
            Request::Unmap(question, id, extent) => {
                let gpu = resources.gpu(id)?;
                gpu.pages.unmap(process, extent, &mut gpu.queues)?;
                resources.gpus[id.index()].pages.answer(
                    process,
                    question,
                    &mut resources.processes,
                );
            }
            Request::FreeBytes(question, gpu) => {
                let bytes = resources.gpu(gpu)?.free_bytes();
                resources.processes.tell(process, Notice::FreeBytes(question, bytes));
            }
            Request::Identify(pid) => {
                resources.processes.identify(process, pid);
                self.diagnostics.note_use(process);
            }
            Request::Status(question, gpu) => {
                let Resources { gpus, processes, .. } = resources;
                let gpu = gpus.get(gpu.index()).ok_or(Violation::NoSuchGpu)?;
                let status = gpu.status(processes, gpus.len() == 1);
                processes.tell(process, Notice::Status(question, status));
            }
            Request::Reserve(question, gpu, shape) => {
                let cached_graph = resources.gpu(gpu)?.cached_graphs.reserve(process, shape);
                resources.processes.tell(process, Notice::Reserved(question, cached_graph));
            }
            Request::Share(question, request) => {
                let answer = self.share(process, request)?;
                self.resources.processes.tell(process, Notice::Shared(question, answer));
            }
            // The host reads them, and says what they hold.
            Request::Files(_) => {}
            Request::Code(gpu, part) => resources.gpu(gpu)?.code.append(process, &part),
            Request::Load(question, gpu) => {
                let Gpu { code, modules, queues, .. } = resources.gpu(gpu)?;
                modules.unload_unused(
                    |process, point| self.streams.is_settled(process, point),
                    queues,
                );
                let code = code.finish(process);
                if let Err(refusal) = code.and_then(|it| modules.submit(process, question, it)) {
                    resources.processes.tell(process, Notice::Loaded(question, Err(refusal)));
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
        self.resources.losses.admit(process, &mut self.resources.gpus)?;
        self.resources.gpu(source)?.check_region(&from)?;
        self.resources.gpu(target)?.check_region(&to)?;
        let fits = from.same_shape(&to)
            && from.bytes() <= self.resources.params.schedule.peers.record.into();
        ensure(fits && source != target, Violation::MalformedPeerCopy)?;
        let ticket = self.resources.peer_copies.ticket();
        self.streams.enqueue(process, sender, StreamOp::Send(ticket, from, target))?;
        self.streams.enqueue(process, receiver, StreamOp::Receive(ticket, to, source))
    }

    fn share(&mut self, process: ProcessId, request: ShareRequest) -> Result<ShareAnswer, Failure> {
        let Self { resources, shared_events: events, streams, .. } = self;
        match request {
            ShareRequest::ExportMemory(gpu, extent) => {
                resources.gpu(gpu)?;
                resources.losses.admit(process, &mut resources.gpus)?;
                Ok(resources.shared.export(process, (gpu, &resources.gpus[gpu.index()]), extent))
            }
            ShareRequest::ImportMemory(name) => Ok(resources.shared.import(process, name)),
            ShareRequest::ExportEvent => Ok(events.export(process)),
            ShareRequest::ImportEvent(name) => Ok(events.import(process, name)),
            ShareRequest::CloseEvent(name) => {
                events.close(process, name).map(|()| ShareAnswer::Done)
            }
            ShareRequest::Record(name, point) => {
                events.record(process, name, point, streams).map(|()| ShareAnswer::Done)
            }
            ShareRequest::Query(name) => events.query(process, name, streams),
        }
    }

    fn can_send(&self) -> bool {
        self.failure.is_none() && self.restarts.has_workers()
    }

    /// Fails a process for something that it asked for.
    fn reject(&mut self, process: ProcessId, failure: Failure) {
        self.diagnostics.count(process, &failure);
        self.fail_process(process, &failure);
    }

    fn fail_process(&mut self, process: ProcessId, failure: &Failure) {
        self.resources.processes.fail(process, failure);
        self.abandon(process);
    }

    fn abandon(&mut self, process: ProcessId) {
        let mut zeroed = Vec::new();
        for gpu in &mut self.resources.gpus {
            gpu.code.abandon(process);
            gpu.modules.abandon(process);
            gpu.preloads.abandon(process);
            zeroed.extend(gpu.uploads.abandon(process));
            gpu.keep.iter_mut().for_each(|keep| keep.abandon(process));
            gpu.downloads.meter.abandon(process);
        }
        self.shared_events.abandon(process, &self.streams);
        let stranded = self.streams.waiting_for(process);
        self.resources.collectives.abandon(process, &mut self.resources.processes);
        let exposed = self.contain_zeros(process, &zeroed);
        self.streams.abandon(process, &mut self.resources);
        for other in stranded {
            if self.resources.processes.is_live(other) {
                self.reject(other, Failure::EventAbandoned);
            }
        }
        for other in exposed {
            match self.resources.processes.is_live(other) {
                true => self.reject(other, Failure::Zeros),
                // What it has left in flight can still pass them on.
                false => self.abandon(other),
            }
        }
    }

    fn release(&mut self) {
        for gpu in &mut self.resources.gpus {
            gpu.downloads.release(&self.resources.processes, &mut gpu.queues);
        }
    }

    /// Code and commands take turns, so that neither holds up the other, and so do the GPUs.
    fn dispatch(&mut self) {
        while self.retry_deferred() {}
        self.restart_if_wanted();
        if !self.restarts.has_workers() {
            return;
        }
        for (process, failure) in self.resources.losses.release(&self.resources.gpus) {
            self.reject(process, failure);
        }
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for id in GpuId::all(self.resources.gpus.len()) {
                moved |= self.streams.dispatch(id, &mut self.resources);
                moved |= self.dispatch_kept(id) | self.retry_deferred();
                let Resources { gpus, processes, .. } = &mut self.resources;
                let may = |it, all: &_| !self.streams.must_wait_for_orphans(it, all);
                moved |= gpus[id.index()].dispatch_code(may, processes);
            }
            moved |= self.dispatch_collectives();
        }
        for gpu in &mut self.resources.gpus {
            gpu.uploads.fetch(&mut self.resources.processes);
        }
    }
}
