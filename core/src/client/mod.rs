//! The client: takes requests from the program's processes, and has content ready for each record.
//!
//! It sends a command only when everything that the command waits for has been sent, and every
//! host function before it has returned. So whatever the server holds can always finish, even
//! where streams share a queue.

mod downloads;
mod modules;
mod processes;
mod queues;
mod streams;
mod uploads;

use bytes::Bytes;

use self::downloads::Downloads;
use self::modules::Modules;
pub use self::processes::ProcessId;
use self::processes::Processes;
use self::queues::Queues;
use self::streams::{Parts, Streams};
pub use self::uploads::Load;
use self::uploads::Uploads;
use crate::arena::Arena;
use crate::codec::Inbox;
use crate::device::{DeviceInfo, Direction, Region};
use crate::failure::{Failure, ensure};
use crate::limits::ARGUMENT_BYTES;
use crate::message::{Progress, Report};
use crate::program::{GpuOp, Notice, Op, Request, VERSION};
use crate::record::Header;
use crate::terms::{Connection, Terms};

/// The client's state for one GPU.
pub struct Client {
    gpu: DeviceInfo,
    streams: Streams,
    parts: Parts,
    modules: Modules,
    inbox: Inbox,
    /// The latest report. The next may not go back on it.
    progress: Progress,
    /// For each connection, the records with content that have been sent, and its window.
    transit: Vec<(u64, u64)>,
    failure: Option<Failure>,
}

impl Client {
    /// For a session on checked terms.
    pub fn new(terms: &Terms, gpu: DeviceInfo) -> Self {
        let window = |connection| terms.flow(connection, Direction::Up).window;
        let transit: Vec<_> =
            terms.connections().map(|connection| (0, window(connection))).collect();
        Self {
            streams: Streams::default(),
            parts: Parts {
                processes: Processes::default(),
                arena: Arena::new(gpu.arena),
                queues: Queues::new(terms),
                uploads: Uploads::new(terms),
                downloads: Downloads::new(terms),
            },
            modules: Modules::default(),
            inbox: Inbox::default(),
            progress: Progress { taken: vec![0; transit.len()], ..Progress::default() },
            transit,
            failure: None,
            gpu,
        }
    }

    /// Admits a process, unless there are too many.
    pub fn attach(&mut self) -> Option<ProcessId> {
        let processes = &mut self.parts.processes;
        let process = processes.admit()?;
        processes.tell(process, Notice::Attached(VERSION, Box::new(self.gpu.clone())));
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
    pub fn has_content(&self, connection: Connection) -> bool {
        let (sent, window) = self.transit[connection.index()];
        let ready = match connection {
            Connection::COMMANDS => self.parts.queues.has_record(),
            _ => self.parts.uploads.next_queue().is_some(),
        };
        ready && self.failure.is_none() && sent - self.progress.taken[connection.index()] < window
    }

    /// Takes the content of a connection's next record, which may be none. It costs little, and
    /// leaves the copying to [`Load::write`].
    pub fn load(&mut self, connection: Connection) -> Load {
        if !self.has_content(connection) {
            return Load::default();
        }
        let Parts { queues, uploads, processes, .. } = &mut self.parts;
        let load = match connection {
            Connection::COMMANDS => Load::messages(queues.take_record()),
            _ => uploads.take_record(processes),
        };
        self.transit[connection.index()].0 += 1;
        load
    }

    /// Handles the content of a verified record from the server. Call [`advance`](Self::advance)
    /// after one or several, cover too.
    pub fn receive(&mut self, connection: Connection, header: &Header, content: Bytes) {
        if self.failure.is_some() {
            return;
        }
        let Parts { downloads, processes, .. } = &mut self.parts;
        let outcome = match connection {
            Connection::COMMANDS => self.receive_reports(&content),
            _ => downloads.receive(connection, header, content, processes),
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

    fn try_request(&mut self, process: ProcessId, request: Request) -> Result<(), Failure> {
        let Parts { processes, arena, uploads, .. } = &mut self.parts;
        processes.check_reading(process)?;
        match request {
            Request::Enqueue(stream, op) => {
                self.check(&op)?;
                self.streams.enqueue(process, stream, op)?;
            }
            Request::DestroyStream(stream) => self.streams.destroy(process, stream),
            Request::Piece(bytes) => uploads.supply(process, bytes)?,
            Request::Returned(stream) => {
                self.streams.returned(process, stream)?;
                self.advance();
            }
            Request::Allocate(question, len) => {
                processes.tell(process, Notice::Allocated(question, arena.allocate(len, process)));
            }
            Request::Free(addr) => ensure(arena.free(addr, process), "a free of no allocation")?,
            Request::FreeBytes(question) => {
                processes.tell(process, Notice::FreeBytes(question, arena.free_bytes()))
            }
            Request::Code(part) => self.modules.append(process, &part),
            Request::Load(question) => self.modules.submit(process, question, processes),
        }
        Ok(())
    }

    fn check(&self, op: &Op) -> Result<(), Failure> {
        let known = |region: &Region| {
            let inside = |span| self.gpu.arena.contains(span) || self.modules.has_global(span);
            ensure(region.span().is_some_and(inside), "a copy outside the program's memory")
        };
        match op {
            Op::Gpu(GpuOp::Launch(launch)) => {
                let kernel = self.modules.kernel(launch);
                let runs = kernel.is_some_and(|kernel| launch.check(&self.gpu, kernel).is_ok());
                ensure(runs && launch.args.len() <= ARGUMENT_BYTES, "a launch that cannot run")
            }
            Op::Gpu(GpuOp::Copy { from, to }) => {
                ensure(from.same_shape(to), "a copy between different shapes")?;
                known(from).and(known(to))
            }
            Op::Gpu(GpuOp::Fill { to: region, .. })
            | Op::Upload { to: region, .. }
            | Op::Download { from: region, .. } => known(region),
            Op::Stamp | Op::Wait(_) | Op::Call | Op::Free(_) => Ok(()),
        }
    }

    fn receive_reports(&mut self, content: &[u8]) -> Result<(), Failure> {
        self.inbox.extend(content);
        while let Some(report) = self.inbox.pop()? {
            let Parts { processes, queues, .. } = &mut self.parts;
            match report {
                Report::Progress(progress) => self.receive_progress(*progress)?,
                Report::Stamped(queue, time) => queues.stamped(queue, time, processes)?,
                Report::Loaded(outcome) => self.modules.loaded(outcome, processes)?,
            }
        }
        Ok(())
    }

    fn receive_progress(&mut self, progress: Progress) -> Result<(), Failure> {
        let ranges =
            self.progress.taken.iter().zip(&self.transit).map(|(&taken, &(sent, _))| taken..=sent);
        let plausible = progress.taken.len() == self.transit.len()
            && ranges.zip(&progress.taken).all(|(range, taken)| range.contains(taken));
        ensure(plausible, "the server took records that were not sent")?;
        self.parts.queues.complete(&progress.completed)?;
        self.parts.uploads.free(&self.progress.freed, &progress.freed)?;
        self.progress = progress;
        Ok(())
    }

    fn abandon(&mut self, process: ProcessId) {
        self.modules.abandon(process);
        self.parts.uploads.abandon(process);
        self.streams.abandon(process, &mut self.parts);
    }

    fn release(&mut self) {
        let Parts { downloads, processes, queues, .. } = &mut self.parts;
        downloads.release(processes, queues);
    }

    /// Code and commands take turns, so that neither holds up the other.
    fn dispatch(&mut self) {
        while self.parts.queues.has_room() {
            let sent_commands = self.streams.dispatch(&mut self.parts);
            if !self.modules.dispatch(&mut self.parts.queues) && !sent_commands {
                break;
            }
        }
        self.parts.uploads.fetch(&mut self.parts.processes);
    }
}
