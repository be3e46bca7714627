//! The worker: the server's side of a session, which owns the GPU and never sees a socket.
//!
//! Its calls on [`Device`] are the bus observer's whole view. In a padded mode they come from its
//! timetable, and commands decide only what each one holds.

mod cached_graphs;
mod conveyor;
mod drain;
mod handoffs;
mod inflow;
mod layout;
mod modules;
mod neighbours;
mod outflow;
mod pages;
mod port;
mod queues;
mod staging;
mod timetable;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use self::drain::{Drain, Hold};
use self::inflow::Inflow;
use self::layout::{COVER, Layout, OPEN, Planner, SEAL, STATUS, Word};
use self::modules::Modules;
use self::neighbours::Neighbours;
use self::outflow::{Landed, Outflow, Source};
use self::pages::Pages;
pub use self::port::{Body, Port, copy_down, copy_up, joins_port, port_records};
use self::queues::{Queues, Submission};
use self::staging::{Parcel, Staging};
pub use self::timetable::Chore;
use self::timetable::{Task, Timetable};
use crate::bulk::Slab;
use crate::codec::{Inbox, Outbox};
use crate::device::{Builtin, Device, DeviceAddr, DeviceError, Direction, Setup};
use crate::failure::{Failure, FaultKind, ensure};
use crate::keys::{Chain, Cipher, GpuSecrets};
use crate::limits::LOAD_WAIT;
use crate::message::{Instruction, Progress, Report};
use crate::params::{Connection, Mode, PeerChannel, SessionParams};
use crate::program::GpuOp;
use crate::record::{HEAD_BYTES, Header};

/// Records of commands taken in one tick. One more than arrive lets a backlog clear.
const RECORDS_PER_TICK: usize = 2;
/// Instructions read in one tick: this many, and this many more for each place in the batch. More
/// would run into the batch.
const INSTRUCTIONS_PER_TICK: (usize, usize) = (64, 4);
/// How often a mode without padding looks at a GPU that has work.
const POLL: Duration = Duration::from_micros(50);

/// What a device must be opened with for a session on these parameters.
pub fn setup(params: &SessionParams) -> Setup {
    let (Planner { private_bytes, host_buffers, .. }, ..) = Planner::plan(params, DeviceAddr(0));
    Setup { private_bytes, fences: host_buffers.len() as u32, host_buffers, ..Setup::default() }
}

/// The server's state for one GPU.
pub struct Worker<C> {
    params: SessionParams,
    layout: Layout,
    timetable: Timetable,
    /// In a mode without padding, all that one poll does.
    round: Arc<[Task]>,
    /// Its copies are numbered from one.
    status: Outflow<C, u64>,
    statuses_sealed: u64,
    statuses_read: u64,
    status_chain: Chain<C>,
    status_copy: Vec<u8>,
    lanes: Vec<Lane<C>>,
    queues: Queues,
    staging: Staging,
    modules: Modules,
    /// While a load waits.
    drain: Option<Drain>,
    pages: Pages,
    neighbours: Neighbours,
    inbox: Inbox,
    arguments: Slab,
    outbox: Outbox,
    commands_taken: u64,
    reported: Progress,
    batch: VecDeque<Submission>,
    /// In `batched` mode, the earliest time for the next batch.
    next_batch: Duration,
    /// After a failure that spares the GPU, the pipeline goes on with cover alone.
    failed: bool,
}

/// One data connection, or one peer channel.
struct Lane<C> {
    peer_channel: Option<PeerChannel>,
    up: Inflow<C>,
    down: Outflow<C, Parcel>,
    /// Whether its seals share a queue with the status block's, so that it can guess.
    guesses: bool,
    /// Records down with content that have been sealed, and that the client has released.
    sent: u64,
    released: u64,
}

/// Why a task was cut short.
enum Stop {
    Gpu(DeviceError),
    Session(Failure),
}

impl<C: Cipher> Worker<C> {
    /// Takes a device opened with the [`setup`] of checked parameters, and one secret for each connection
    /// and then each peer channel.
    pub fn new(
        params: &SessionParams,
        secrets: &[GpuSecrets],
        device: &mut dyn Device,
    ) -> Result<Self, DeviceError> {
        let (_, layout, docks) = Planner::plan(params, device.private_memory());
        let status_flow = params.flow(Connection::Commands, Direction::Down);
        let status =
            Outflow::new(status_flow, layout.status_bytes, STATUS, &docks.status, &secrets[0].down);
        status.install_key(device)?;
        let mut lanes = Vec::new();
        for ((connection, up_dock, down_dock), secrets) in docks.data.iter().zip(&secrets[1..]) {
            let down = params.flow(*connection, Direction::Down);
            let up = Inflow::new(params.flow(*connection, Direction::Up), up_dock, &secrets.up);
            let peer_channel = match *connection {
                Connection::PeerData(channel) => Some(channel),
                _ => None,
            };
            let guesses =
                peer_channel.is_none() && params.mode.is_padded() && params.schedule.is_in_step();
            let queue = if guesses { STATUS } else { SEAL };
            let down = Outflow::new(down, down.capacity, queue, down_dock, &secrets.down);
            device.builtin(OPEN, &up.install_key())?;
            down.install_key(device)?;
            lanes.push(Lane { peer_channel, up, down, guesses, sent: 0, released: 0 });
        }
        device.drain()?;
        let timetable = Timetable::new(params);
        Ok(Self {
            params: params.clone(),
            round: timetable.tasks(),
            timetable,
            status,
            statuses_sealed: 0,
            statuses_read: 0,
            status_chain: Chain::new(&secrets[0].down, &status_flow),
            status_copy: Vec::new(),
            queues: Queues::new(&layout),
            staging: Staging::new(&params.schedule, &layout),
            modules: Modules::default(),
            drain: None,
            pages: Pages::default(),
            neighbours: Neighbours::new(params),
            inbox: Inbox::default(),
            arguments: Slab::default(),
            outbox: Outbox::default(),
            commands_taken: 0,
            reported: Progress::none(params),
            batch: VecDeque::new(),
            next_batch: Duration::ZERO,
            failed: false,
            layout,
            lanes,
        })
    }

    /// Does the next thing that is due, and returns when to call again: `None` means when a
    /// command comes. An error is a GPU fault, which has been reported and ends the worker.
    pub fn step(
        &mut self,
        now: Duration,
        device: &mut dyn Device,
        port: &mut dyn Port,
    ) -> Result<Option<Duration>, Failure> {
        let padded = self.params.mode.is_padded();
        let opening = self.params.schedule.opening;
        let outcome = match padded {
            false => self.poll(now, device, port),
            true if now < opening => self.attend(None, device, port).map(|()| self.report(port)),
            true => {
                self.timetable.pop(now).map_or(Ok(()), |task| self.run(task, now, device, port))
            }
        };
        match outcome {
            Ok(()) => {}
            Err(Stop::Session(failure)) => self.fail(&failure, port),
            Err(Stop::Gpu(error)) => {
                let failure = match error {
                    DeviceError::Fault(kind, text) => Failure::Fault(kind, text),
                    other => Failure::Fault(FaultKind::Other, other.to_string()),
                };
                self.fail(&failure, port);
                return Err(failure);
            }
        }
        Ok(match padded {
            false => self.is_busy(port).then_some(now + POLL),
            true if now < opening => {
                Some(opening.min(now + self.params.schedule.commands.interval))
            }
            true => Some(self.timetable.due()),
        })
    }

    /// For a caller whose calls take time, and who is busy until `free`: chooses the next step of a
    /// padded mode, and says when it is due. `free` must follow from the schedule alone.
    pub fn choose(&mut self, free: Duration) -> (Duration, Option<Chore>) {
        let chore = self.timetable.choose(free);
        (self.timetable.due(), chore)
    }

    /// In a mode without padding, does all that can be done.
    fn poll(
        &mut self,
        now: Duration,
        device: &mut dyn Device,
        port: &mut dyn Port,
    ) -> Result<(), Stop> {
        for &task in Arc::clone(&self.round).iter() {
            self.run(task, now, device, port)?;
        }
        while !self.batch.is_empty() {
            self.run(Task::Submit, now, device, port)?;
        }
        Ok(())
    }

    fn is_busy(&self, port: &mut dyn Port) -> bool {
        let in_transit = |lane: &Lane<C>| {
            !lane.down.is_empty() || port.peek(lane.up.flow().connection).is_some()
        };
        let has_work = !self.queues.is_idle()
            || self.staging.has_data_down()
            || self.modules.wants_load()
            || !self.pages.is_idle();
        let has_news = self.outbox.waiting() > 0
            || self.progress() != self.reported
            || self.neighbours.lack(&self.queues);
        !self.failed && (has_work || has_news || self.lanes.iter().any(in_transit))
    }

    fn run(
        &mut self,
        task: Task,
        now: Duration,
        device: &mut dyn Device,
        port: &mut dyn Port,
    ) -> Result<(), Stop> {
        let padded = self.params.mode.is_padded();
        match task {
            Task::SealStatus => {
                let wanted = self.status.is_empty() && (padded || !self.queues.is_idle());
                let from = self.layout.status();
                let used = self.layout.status_bytes as u32;
                self.statuses_sealed += u64::from(wanted);
                let after = self.layout.no_tag();
                let note = self.statuses_sealed;
                let source = Source { from, used, after, note };
                self.status.seal(device, &self.layout, wanted.then_some(source))?;
            }
            Task::DmaStatus => self.status.dma(device)?,
            Task::Report => {
                self.read_status(device)?;
                self.pages.finish(device, &mut self.outbox)?;
                self.report(port);
            }
            Task::Plan => {
                let (least, each) = INSTRUCTIONS_PER_TICK;
                let most = least + each * self.params.schedule.launches as usize;
                self.attend(padded.then_some(most), device, port)?;
                self.neighbours.exchange(&mut self.queues, port);
                self.plan(now)?;
            }
            Task::Submit => self.submit(device, port)?,
            Task::MovePage => self.pages.start(device, padded)?,
            Task::DmaUp(i) => {
                let Lane { peer_channel, up, .. } = &mut self.lanes[i];
                let admit = |header: &Header| self.staging.admit(*peer_channel, header);
                up.dma(device, port, (!self.failed).then_some(admit))?;
            }
            Task::StageUp(i) => self.lanes[i].up.stage(device, &self.layout)?,
            Task::SealDown(i) => {
                let lane = &mut self.lanes[i];
                let may_send = lane.down.has_room() && lane.has_credit() && !self.failed;
                let parcel =
                    may_send.then(|| self.staging.next_parcel(lane.peer_channel)).flatten();
                lane.sent += u64::from(parcel.is_some());
                let source = parcel.or_else(|| {
                    let cover = lane.down.cover(&self.layout, Parcel::default());
                    (padded && lane.down.is_empty()).then(|| {
                        let guess = || self.staging.guess(self.statuses_sealed);
                        (may_send && lane.guesses).then(guess).flatten().unwrap_or(cover)
                    })
                });
                lane.down.seal(device, &self.layout, source)?;
            }
            Task::DmaDown(i) => self.lanes[i].down.dma(device)?,
            Task::CollectDown(i) => self.collect(i, device, port)?,
        }
        Ok(())
    }

    fn read_status(&mut self, device: &mut dyn Device) -> Result<(), Stop> {
        let landed = self.status.collect(device, true)?.filter(|_| !self.failed);
        let Some(Landed { note, counter, buffer, len }) = landed else { return Ok(()) };
        self.statuses_read = note;
        device.host_buffer(buffer)[..len].clone_into(&mut self.status_copy);
        let intact = counter
            .is_none_or(|counter| self.status_chain.open(counter, &[], &mut self.status_copy));
        if !intact || self.layout.read(&self.status_copy, Word::Failures) > 0 {
            return Err(Failure::Integrity(
                "data was altered between the server and its GPU".into(),
            )
            .into());
        }
        self.queues.observe(&self.status_copy, &mut self.staging, &mut self.outbox);
        Ok(())
    }

    /// Obeys a tick's worth of instructions, or all, and loads modules if nothing is running.
    fn attend(
        &mut self,
        most: Option<usize>,
        device: &mut dyn Device,
        port: &mut dyn Port,
    ) -> Result<(), Stop> {
        let capacity = self.params.schedule.commands.record as usize;
        // The client gets no more credit until this has reported, so the loop ends.
        let (mut instructions, mut records) =
            most.map_or((usize::MAX, usize::MAX), |most| (most, RECORDS_PER_TICK));
        while instructions > 0 {
            let decode = |message: &[u8]| Instruction::decode(message, &mut self.arguments);
            if let Some(instruction) =
                if self.failed { None } else { self.inbox.pop_with(decode)? }
            {
                instructions -= 1;
                self.obey(instruction, device)?;
                continue;
            }
            let Some(record) = port.peek(Connection::Commands).filter(|_| records > 0) else {
                break;
            };
            if !self.failed {
                let end = HEAD_BYTES + Header::read(record, capacity)?.used as usize;
                crate::failure::ensure(end <= record.len(), "a record shorter than its content")?;
                self.inbox.extend(&record[HEAD_BYTES..end]);
            }
            port.pop(Connection::Commands);
            (self.commands_taken, records) = (self.commands_taken + 1, records - 1);
        }
        if !self.failed && self.queues.has_drained() {
            self.modules.load(device, &mut self.outbox)?;
            self.drain = None;
        }
        Ok(())
    }

    /// While a report waits to be sent, later ones merge here and so add no delay of their own.
    fn report(&mut self, port: &mut dyn Port) {
        if self.failed || port.has_backlog(Connection::Commands) {
            return;
        }
        let capacity = self.params.schedule.commands.record as usize;
        let progress = self.progress();
        if progress != self.reported && self.outbox.waiting() < capacity {
            self.outbox.push(&Report::Progress(progress.clone()));
            self.reported = progress;
        }
        if self.outbox.waiting() > 0 {
            port.push(Connection::Commands, &mut |record| {
                self.outbox.take(capacity, |reports| {
                    record[HEAD_BYTES..][..reports.len()].copy_from_slice(reports);
                    Header { used: reports.len() as u32, ..Header::default() }.write(record);
                });
            });
        }
    }

    fn obey(&mut self, instruction: Instruction, device: &dyn Device) -> Result<(), Failure> {
        match instruction {
            Instruction::Enqueue(queue, command) => {
                for op in command.work() {
                    if let GpuOp::Launch(launch) = op {
                        self.modules.check(launch, device.info())?;
                    }
                }
                self.queues.enqueue(queue, command, &self.staging)
            }
            Instruction::Keep(cached_graph, shape) => {
                self.queues.cached_graphs.keep(cached_graph, shape)
            }
            Instruction::Forget(cached_graph) => self.queues.cached_graphs.forget(cached_graph),
            Instruction::Move(step) => {
                ensure(device.info().page_bytes > 0, "a move on a GPU that has no pages")?;
                self.pages.enqueue(step)
            }
            Instruction::Code(part) => self.modules.append(&part),
            Instruction::Load(module) => self.modules.complete(module),
            Instruction::Unload(module) => self.modules.retire(module),
            Instruction::Released(connection, count) => {
                let lane = match connection {
                    Connection::Data(turn) => self.lanes.get_mut(usize::from(turn)),
                    _ => None,
                };
                let lane = lane.filter(|lane| (lane.released..=lane.sent).contains(&count));
                lane.ok_or_else(|| {
                    Failure::Protocol("credit for records that were not sent".into())
                })?
                .released = count;
                Ok(())
            }
        }
    }

    fn progress(&self) -> Progress {
        let taken = std::iter::once(self.commands_taken).chain(
            self.lanes
                .iter()
                .filter(|lane| lane.peer_channel.is_none())
                .map(|lane| lane.up.taken()),
        );
        Progress {
            completed: self.queues.completed(),
            freed: self.staging.freed(),
            taken: taken.collect(),
        }
    }

    fn plan(&mut self, now: Duration) -> Result<(), Failure> {
        for lane in &mut self.lanes {
            let install = lane.up.key_for_batch(self.batch.is_empty());
            self.batch.extend(install.map(|kernel| Submission::Builtin(OPEN, kernel)));
        }
        self.queues.hold = self.hold_for_load(now);
        if self.failed || now < self.next_batch {
            return Ok(());
        }
        let schedule = &self.params.schedule;
        let size = if self.params.mode == Mode::Baseline {
            usize::MAX
        } else {
            schedule.launches as usize
        };
        self.queues.plan(&mut self.batch, size, &mut self.staging)?;
        if self.params.mode == Mode::Batched && !self.batch.is_empty() {
            self.next_batch = now + schedule.commands.interval;
        }
        Ok(())
    }

    /// A load would stall the pipeline until the program's work had drained, so that drains first.
    fn hold_for_load(&mut self, now: Duration) -> Hold {
        if !self.modules.wants_load() {
            return Hold::Nothing;
        }
        let kernels = self.queues.latest_kernels();
        let tick = self.params.schedule.commands.interval;
        let drain = self.drain.get_or_insert_with(|| Drain::new(now, tick, kernels));
        drain.poll(now, kernels, self.queues.finished()).unwrap_or_else(|| {
            let why = format!(
                "code cannot load while a kernel runs, and one has run for {} minutes",
                LOAD_WAIT.as_secs() / 60
            );
            self.modules.refuse(&why, &mut self.outbox);
            self.drain = None;
            Hold::Nothing
        })
    }

    fn submit(&mut self, device: &mut dyn Device, port: &mut dyn Port) -> Result<(), DeviceError> {
        match self.batch.pop_front() {
            None => device.builtin(COVER, &Builtin::NoOp),
            Some(Submission::Builtin(queue, kernel)) => device.builtin(queue, &kernel),
            Some(Submission::Launch(queue, launch)) => match device.launch(queue, &launch) {
                Err(DeviceError::Refused(why)) => {
                    self.fail(&Failure::Launch(why), port);
                    device.builtin(COVER, &Builtin::NoOp)
                }
                outcome => outcome,
            },
        }
    }

    /// Hands a record down to the wire's process, or to another worker.
    fn collect(
        &mut self,
        lane: usize,
        device: &mut dyn Device,
        port: &mut dyn Port,
    ) -> Result<(), Stop> {
        let lane = &mut self.lanes[lane];
        let connection = lane.down.flow().connection;
        let landed = lane.down.collect(device, port.can_send_down(connection))?;
        let Some(Landed { mut note, counter, buffer, len }) = landed else { return Ok(()) };
        if let Some(statuses) = note.guessed_after {
            let sound = self.statuses_read <= statuses && lane.has_credit() && !self.failed;
            note = self.staging.confirm(&note.header, sound);
            lane.sent += u64::from(!note.header.is_cover());
        }
        self.staging.landed(&note);
        if note.header.is_cover() && port.has_backlog(connection) {
            return Ok(());
        }
        let header = Header { gpu_counter: counter, ..note.header };
        let empty = port.send_down(connection, device, &header, buffer, len);
        empty.inspect(|&empty| lane.down.trade(empty));
        Ok(ensure(empty.is_some(), "credit for records that have not left the server")?)
    }

    fn fail(&mut self, failure: &Failure, port: &mut dyn Port) {
        if !std::mem::replace(&mut self.failed, true) {
            // What follows a launch that did not happen must not run.
            self.batch.clear();
            port.push(Connection::Commands, &mut |record| {
                Header::for_failure(failure, record).write(record)
            });
        }
    }
}

impl<C: Cipher> Lane<C> {
    /// A peer channel's records have their slots at the other end before they leave.
    fn has_credit(&self) -> bool {
        self.peer_channel.is_some() || self.sent - self.released < self.down.flow().window
    }
}

impl From<DeviceError> for Stop {
    fn from(error: DeviceError) -> Self {
        Self::Gpu(error)
    }
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Session(failure)
    }
}
