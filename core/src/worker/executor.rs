//! Runs the worker's tasks, by passing work between its parts. It never decides when.

use std::time::Duration;

use super::batch::Batch;
use super::code::Code;
use super::commands::CommandChannel;
use super::data_channel::DataChannel;
use super::error::TaskError;
use super::layout::{Buffers, Layout};
use super::modules::Modules;
use super::pages::Pages;
use super::peer_progress::PeerProgress;
use super::policy::{Policy, ReadLimit};
use super::queues::Queues;
use super::rings::Rings;
use super::staging::Staging;
use super::status::StatusReader;
use super::timetable::Task;
use crate::device::{Device, DeviceError};
use crate::failure::{Failure, FaultKind, Violation, ensure};
use crate::keys::{Cipher, GpuSecrets};
use crate::message::{Instruction, Progress};
use crate::params::SessionParams;
use crate::program::GpuOp;

pub(super) struct Executor<C> {
    commands: CommandChannel,
    status: StatusReader<C>,
    /// The client's data connections, and then the peer channels.
    channels: Vec<DataChannel<C>>,
    queues: Queues,
    batch: Batch,
    staging: Staging,
    pub(super) code: Code,
    modules: Modules,
    pages: Pages,
    peers: PeerProgress,
}

impl<C: Cipher> Executor<C> {
    /// Installs the first keys, and waits for that.
    pub(super) fn new(
        params: &SessionParams,
        policy: Policy,
        secrets: &[GpuSecrets],
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<Self, DeviceError> {
        let (layout, Buffers { status, data }) = Layout::new(params, device.private_memory());
        let status = StatusReader::new(params, policy, &layout, &status, &secrets[0].down, device)?;
        let mut channels = Vec::new();
        for (buffers, secrets) in data.iter().zip(&secrets[1..]) {
            channels
                .push(DataChannel::new(params, policy, &layout, buffers, secrets, device, rings)?);
        }
        device.drain()?;
        Ok(Self {
            commands: CommandChannel::new(params, policy.read_limit),
            status,
            channels,
            queues: Queues::new(&layout),
            batch: Batch::new(policy),
            staging: Staging::new(&params.schedule, &layout),
            code: Code::default(),
            modules: Modules::new(params.schedule.commands.interval),
            pages: Pages::new(policy.padding),
            peers: PeerProgress::new(params),
        })
    }

    /// Runs one task. Here and below, an error is a GPU fault, which ends the worker.
    pub(super) fn run(
        &mut self,
        task: Task,
        now: Duration,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<(), Failure> {
        let outcome = self.try_run(task, now, device, rings);
        self.conclude(outcome, rings)
    }

    /// Runs each of some tasks, and then submits the whole batch.
    pub(super) fn run_all(
        &mut self,
        tasks: &[Task],
        now: Duration,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<(), Failure> {
        let mut outcome = tasks.iter().try_for_each(|&task| self.try_run(task, now, device, rings));
        while outcome.is_ok() && !self.batch.is_empty() {
            outcome = self.try_run(Task::Submit, now, device, rings);
        }
        self.conclude(outcome, rings)
    }

    /// Does what the opening phase allows: it reads all commands, loads code and reports.
    pub(super) fn run_opening(
        &mut self,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<(), Failure> {
        let outcome = self.read_commands(ReadLimit::NONE, device, rings);
        let outcome = outcome.map(|()| self.report(rings));
        self.conclude(outcome, rings)
    }

    /// Whether running the tasks again could do anything without a new command.
    pub(super) fn is_busy(&mut self, rings: &mut dyn Rings) -> bool {
        let has_work = !self.queues.is_idle()
            || self.staging.has_data_down()
            || self.modules.wants_load()
            || !self.pages.is_idle();
        let has_news =
            self.commands.has_news(&self.progress()) || self.peers.has_news(&self.queues);
        !self.commands.has_failed()
            && (has_work || has_news || self.channels.iter_mut().any(|it| it.is_busy(rings)))
    }

    fn try_run(
        &mut self,
        task: Task,
        now: Duration,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<(), TaskError> {
        // After a failure the pipelines make the same calls as ever, but carry only cover.
        let failed = self.commands.has_failed();
        match task {
            Task::SealStatus => self.status.seal(device, !self.queues.is_idle())?,
            Task::DmaStatus => self.status.dma(device)?,
            Task::Report => {
                if let Some(status) = self.status.collect(device, failed)? {
                    self.queues.observe(status, &mut self.staging, &mut self.commands.outbox);
                }
                self.pages.finish(device, &mut self.commands.outbox)?;
                self.report(rings);
            }
            Task::Plan => {
                self.read_commands(self.commands.read_limit, device, rings)?;
                self.peers.exchange(&mut self.queues, rings);
                self.plan(now)?;
            }
            Task::Submit => {
                if let Some(refusal) = self.batch.submit_next(device)? {
                    self.fail(&refusal, rings);
                    // The batch is now empty, so this is a no-op in the place of that launch.
                    self.batch.submit_next(device)?;
                }
            }
            Task::MovePage => self.pages.start(device)?,
            Task::DmaUp(i) => self.channels[i].dma_up(device, rings, &mut self.staging, failed)?,
            Task::OpenUp(i) => self.channels[i].up.open(device)?,
            Task::SealDown(i) => {
                let sealed = self.status.latest_sealed();
                self.channels[i].seal_down(device, rings, &mut self.staging, sealed, failed)?;
            }
            Task::DmaDown(i) => self.channels[i].down.dma(device)?,
            Task::SendDown(i) => {
                let read = self.status.latest_read();
                self.channels[i].send_down(device, rings, &mut self.staging, read, failed)?;
            }
        }
        Ok(())
    }

    /// Obeys the client's instructions up to a limit, and loads modules if nothing is running.
    fn read_commands(
        &mut self,
        mut limit: ReadLimit,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<(), TaskError> {
        while let Some(instruction) = self.commands.next_instruction(&mut limit, rings)? {
            self.obey(instruction, device)?;
        }
        if !self.commands.has_failed() && self.queues.has_drained() {
            self.modules.load(&self.code, device, &mut self.commands.outbox)?;
        }
        Ok(())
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
            Instruction::Keep(graph, shape) => self.queues.cached_graphs.keep(graph, shape),
            Instruction::Forget(graph) => self.queues.cached_graphs.forget(graph),
            Instruction::Move(page_move) => {
                ensure(device.info().page_bytes > 0, Violation::MoveWithoutPages)?;
                self.pages.enqueue(page_move)
            }
            Instruction::Code(at, part) => self.code.write(at, &part),
            Instruction::Record(slot, entry) => {
                self.code.record(slot, &entry, &mut self.commands.outbox)
            }
            Instruction::Load(module, place) => self.modules.complete(module, place),
            Instruction::Unload(module) => self.modules.retire(module),
            Instruction::Released(connection, count) => {
                let channel = self.channels.iter_mut().find(|it| it.connection() == connection);
                let is_sound = channel.is_some_and(|channel| channel.release(count));
                ensure(is_sound, Violation::CreditForUnsent)
            }
        }
    }

    fn plan(&mut self, now: Duration) -> Result<(), Failure> {
        for channel in &mut self.channels {
            if let Some(install) = channel.up.key_for_batch(self.batch.is_empty()) {
                self.batch.add_key(install);
            }
        }
        self.queues.hold = self.modules.hold(now, &self.queues, &mut self.commands.outbox);
        if self.commands.has_failed() {
            return Ok(());
        }
        self.batch.plan(now, &mut self.queues, &mut self.staging)
    }

    fn report(&mut self, rings: &mut dyn Rings) {
        if self.commands.can_report(rings) {
            self.commands.report(self.progress(), rings);
        }
    }

    fn progress(&self) -> Progress {
        let data = self.channels.iter().filter_map(DataChannel::taken_from_client);
        Progress {
            completed: self.queues.completed(),
            freed: self.staging.freed(),
            taken: std::iter::once(self.commands.taken()).chain(data).collect(),
        }
    }

    /// Tells the client of any error, and returns it if the GPU is lost.
    fn conclude(
        &mut self,
        outcome: Result<(), TaskError>,
        rings: &mut dyn Rings,
    ) -> Result<(), Failure> {
        let fault = match outcome {
            Ok(()) => return Ok(()),
            Err(TaskError::Session(failure)) => {
                self.fail(&failure, rings);
                return Ok(());
            }
            Err(TaskError::Gpu(DeviceError::Fault(kind, text))) => Failure::Fault(kind, text),
            Err(TaskError::Gpu(other)) => Failure::Fault(FaultKind::Other, other.to_string()),
        };
        self.fail(&fault, rings);
        Err(fault)
    }

    fn fail(&mut self, failure: &Failure, rings: &mut dyn Rings) {
        if !self.commands.has_failed() {
            // What follows a launch that did not happen must not run.
            self.batch.clear();
            self.commands.fail(failure, rings);
        }
    }
}
