//! The client: takes requests from the program's processes, and has content ready for each record.
//!
//! It sends a command only when everything that the command waits for has been sent, and every
//! host function before it has returned. So whatever the server holds can always finish, even
//! where streams share a queue.

mod carries;
mod downloads;
mod gpu;
mod modules;
mod parts;
mod processes;
mod queues;
mod scripts;
mod streams;
mod uploads;
mod usage;

use self::parts::{Parts, Step};
pub use self::processes::ProcessId;
use self::streams::Streams;
pub use self::uploads::Load;
pub use self::usage::Usage;
use crate::bulk::Bulk;
use crate::device::{DeviceInfo, GpuId, Region};
use crate::failure::{Failure, ensure};
use crate::program::{Notice, Request, Session, StreamId, VERSION};
use crate::record::Header;
use crate::terms::{Connection, Terms};

/// The client's state for a whole session.
pub struct Client {
    streams: Streams,
    parts: Parts,
    failure: Option<Failure>,
}

impl Client {
    /// For a session on checked terms, with the GPUs of each server in turn. No arenas overlap.
    pub fn new(terms: &Terms, gpus: Vec<DeviceInfo>) -> Self {
        Self { streams: Streams::new(gpus.len()), parts: Parts::new(terms, gpus), failure: None }
    }

    /// Admits a process, unless there are too many.
    pub fn attach(&mut self) -> Option<ProcessId> {
        let Parts { terms, processes, gpus, .. } = &mut self.parts;
        let process = processes.admit()?;
        let gpus = gpus.iter().map(|gpu| gpu.info.clone()).collect();
        let (carry_bytes, patience) =
            (terms.schedule.peers.record.into(), terms.schedule.patience());
        let session = Session { gpus, carry_bytes, patience };
        processes.tell(process, Notice::Attached(VERSION, session));
        if let Some(failure) = &self.failure {
            processes.fail(process, failure);
        }
        Some(process)
    }

    /// Forgets a process that has gone. What was sent for it runs to its end, and the rest is
    /// dropped.
    pub fn detach(&mut self, process: ProcessId) {
        self.abandon(process);
        self.parts.processes.remove(process);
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
            self.parts.processes.fail(process, &failure);
            self.abandon(process);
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
        self.failure.is_none() && self.parts.gpus[gpu.index()].has_content(connection)
    }

    /// Puts the content of a connection's next record, if any, in an empty load. It costs little,
    /// and leaves the copying of data to [`Load::write`].
    pub fn load(&mut self, gpu: GpuId, connection: Connection, load: &mut Load) {
        if self.failure.is_none() {
            self.parts.gpus[gpu.index()].load(connection, &mut self.parts.processes, load);
        }
    }

    /// Handles the content of a verified record from the server. Call [`advance`](Self::advance)
    /// after one or several, cover too.
    pub fn receive(&mut self, gpu: GpuId, connection: Connection, header: &Header, content: Bulk) {
        if self.failure.is_some() {
            return;
        }
        let Parts { gpus, processes, carries, .. } = &mut self.parts;
        let gpu = &mut gpus[gpu.index()];
        let outcome = match connection {
            Connection::COMMANDS => gpu.receive_reports(&content, processes),
            _ => gpu.receive_data(connection, header, content, processes, carries),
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

    /// Ends all work. Every record is cover from here on.
    pub fn fail(&mut self, failure: Failure) {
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
                let gpu = parts.gpu(stream.gpu())?;
                gpu.check(process, &op)?;
                gpu.count(&op);
                self.streams.enqueue(process, stream, Step::Op(op))?;
            }
            Request::Carry { from, to } => self.carry(process, from, to)?,
            Request::DestroyStream(stream) => self.streams.destroy(process, stream),
            Request::Piece(gpu, bytes) => parts.gpu(gpu)?.uploads.supply(process, bytes)?,
            Request::Fetched => ensure(false, "data that was not asked for")?,
            Request::Waiting(gpu) => parts.gpu(gpu)?.usage.waits += 1,
            Request::Fail(failure) => return Err(failure.printable()),
            Request::Returned(stream) => {
                self.streams.returned(process, stream)?;
                self.advance();
            }
            Request::Allocate(question, gpu, len) => {
                let addr = parts.gpu(gpu)?.arena.allocate(len, process);
                parts.processes.tell(process, Notice::Allocated(question, addr));
            }
            Request::Free(addr) => ensure(parts.free(addr, process), "a free of no allocation")?,
            Request::FreeBytes(question, gpu) => {
                let bytes = parts.gpu(gpu)?.arena.free_bytes();
                parts.processes.tell(process, Notice::FreeBytes(question, bytes));
            }
            Request::Reserve(question, gpu, shape) => {
                let script = parts.gpu(gpu)?.scripts.reserve(process, shape);
                parts.processes.tell(process, Notice::Reserved(question, script));
            }
            Request::Code(gpu, part) => parts.gpu(gpu)?.modules.append(process, &part),
            Request::Load(question, gpu) => {
                if let Err(refusal) = parts.gpu(gpu)?.modules.submit(process, question) {
                    parts.processes.tell(process, Notice::Loaded(question, Err(refusal)));
                }
            }
        }
        Ok(())
    }

    fn carry(
        &mut self,
        process: ProcessId,
        (sender, from): (StreamId, Region),
        (receiver, to): (StreamId, Region),
    ) -> Result<(), Failure> {
        let (source, target) = (sender.gpu(), receiver.gpu());
        self.parts.gpu(source)?.check_region(&from)?;
        self.parts.gpu(target)?.check_region(&to)?;
        let fits =
            from.same_shape(&to) && from.bytes() <= self.parts.terms.schedule.peers.record.into();
        ensure(fits && source != target, "a malformed copy between GPUs")?;
        let ticket = self.parts.carries.ticket();
        self.streams.enqueue(process, sender, Step::Send(ticket, from, target))?;
        self.streams.enqueue(process, receiver, Step::Receive(ticket, to, source))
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
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for id in GpuId::all(self.parts.gpus.len()) {
                moved |= self.streams.dispatch(id, &mut self.parts);
                let gpu = &mut self.parts.gpus[id.index()];
                moved |= gpu.queues.has_room() && gpu.modules.dispatch(&mut gpu.queues);
            }
        }
        for gpu in &mut self.parts.gpus {
            gpu.uploads.fetch(&mut self.parts.processes);
        }
    }
}
