//! Runs the worker's tasks, by passing work between its parts. It never decides when.

use std::time::Duration;

use super::batch::Batch;
use super::console::Console;
use super::data_channel::DataChannel;
use super::error::TaskError;
use super::intake::{Intake, Work};
use super::layout::{Buffers, Layout};
use super::load_times::LoadTimes;
use super::peer_progress::PeerProgress;
use super::policy::{Policy, ReadLimit};
use super::queues::Queues;
use super::rings::Rings;
use super::staging::Staging;
use super::status::StatusReader;
use super::timetable::Task;
use crate::console::mention_loss;
use crate::device::{Device, DeviceError};
use crate::failure::{Failure, Violation, ensure};
use crate::keys::{Cipher, GpuSecrets};
use crate::message::{Progress, Report};
use crate::params::SessionParams;

pub(super) struct Executor<C> {
    pub(super) intake: Intake,
    /// How much of the commands one tick reads.
    read_limit: ReadLimit,
    status: StatusReader<C>,
    /// The client's data connections, and then the peer channels.
    channels: Vec<DataChannel<C>>,
    queues: Queues,
    batch: Batch,
    staging: Staging,
    peers: PeerProgress,
    load_times: LoadTimes,
    console: Console,
    layout: Layout,
    /// Whether the client has been told that the opening phase is over.
    has_opened: bool,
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
            intake: Intake::new(params, 1),
            read_limit: policy.read_limit,
            status,
            channels,
            queues: Queues::new(params, &layout),
            batch: Batch::new(policy),
            staging: Staging::new(&params.schedule, &layout),
            peers: PeerProgress::new(params),
            load_times: LoadTimes::new(&params.schedule),
            console: Console::default(),
            layout,
            has_opened: false,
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

    /// Does what the opening phase allows: it reads all commands, loads code and reports.
    pub(super) fn run_opening(
        &mut self,
        now: Duration,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<(), Failure> {
        self.intake.modules.time = Some(self.load_times.advance(now, true));
        let outcome = self.read_commands(ReadLimit::NONE, device, rings);
        let outcome = outcome.map(|()| self.report(rings));
        self.conclude(outcome, rings)
    }

    /// Whether the client has had the opening phase last until some code has loaded.
    pub(super) fn holds_opening(&self) -> bool {
        self.intake.modules.round.holds_opening() && !self.intake.commands.has_failed()
    }

    /// Whether a round of preloads has begun. Nothing else may run until it is over.
    pub(super) fn is_in_round(&self) -> bool {
        self.intake.modules.round.has_begun() && !self.intake.commands.has_failed()
    }

    /// Makes that round's next load.
    pub(super) fn run_round(
        &mut self,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<(), Failure> {
        let Intake { modules, code, commands, .. } = &mut self.intake;
        let outcome = modules.continue_round(code, device, &mut commands.outbox);
        self.conclude(outcome, rings)
    }

    fn try_run(
        &mut self,
        task: Task,
        now: Duration,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<(), TaskError> {
        // After a failure the pipelines make the same calls as ever, but carry only cover.
        let failed = self.intake.commands.has_failed();
        match task {
            Task::SealStatus => self.status.seal(device)?,
            Task::DmaStatus => self.status.dma(device)?,
            Task::Report => {
                if let Some(status) = self.status.collect(device, failed)? {
                    let Intake { modules, commands, .. } = &mut self.intake;
                    // A flood of text must not keep a description out for good.
                    let record_bytes = commands.record_bytes();
                    modules.send_description(&mut commands.outbox, record_bytes);
                    self.console.observe(&self.layout, status, &mut commands.outbox);
                    self.queues.observe(status, &mut self.staging, &mut commands.outbox);
                }
                self.intake.pages.finish(device, &mut self.intake.commands.outbox)?;
                self.report(rings);
            }
            Task::Plan => {
                if !std::mem::replace(&mut self.has_opened, true) {
                    self.intake.commands.outbox.push(&Report::Opened);
                }
                self.intake.modules.time = Some(self.load_times.advance(now, false));
                self.read_commands(self.read_limit, device, rings)?;
                self.peers.exchange(self.queues.completed(), rings);
                self.plan(now)?;
            }
            Task::Submit => {
                if let Some(refusal) = self.batch.submit_next(device)? {
                    self.batch.clear();
                    self.intake.commands.fail(&refusal, rings);
                    // The batch is now empty, so this is a no-op in the place of that launch.
                    self.batch.submit_next(device)?;
                }
            }
            Task::MovePage => self.intake.pages.start(device, true)?,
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
        while let Some(work) = self.intake.next(&mut limit, device, rings)? {
            self.obey(work)?;
        }
        if self.queues.has_drained() {
            self.intake.load(device)?;
        }
        Ok(())
    }

    fn obey(&mut self, work: Work) -> Result<(), Failure> {
        match work {
            Work::Enqueue(queue, command) => self.queues.enqueue(queue, command),
            Work::Keep(graph, shape) => self.queues.cached_graphs.keep(graph, shape),
            Work::Forget(graph) => self.queues.cached_graphs.forget(graph),
            Work::Released(connection, count) => {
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
        if self.batch.is_empty()
            && let Some(kernel) = self.console.plan(&self.layout)
        {
            self.batch.add_for_console(kernel);
        }
        self.queues.hold =
            self.intake.hold(now, self.queues.latest_kernels(), self.queues.finished());
        if self.intake.commands.has_failed() {
            return Ok(());
        }
        self.batch.plan(&mut self.queues, &mut self.staging, &self.peers)
    }

    fn report(&mut self, rings: &mut dyn Rings) {
        if self.intake.commands.can_report(rings) {
            let Intake { modules, commands, .. } = &mut self.intake;
            let record_bytes = commands.record_bytes();
            modules.send_description(&mut commands.outbox, record_bytes);
            let progress = self.progress();
            self.intake.commands.report(progress, rings);
        }
    }

    fn progress(&mut self) -> Progress {
        let data = self.channels.iter().filter_map(DataChannel::taken_from_client);
        Progress {
            completed: self.console.admit(self.queues.completed()),
            freed: self.staging.freed(),
            taken: std::iter::once(self.intake.commands.taken()).chain(data).collect(),
        }
    }

    /// Tells the client of any error, and returns it if the GPU is lost.
    fn conclude(
        &mut self,
        outcome: Result<(), TaskError>,
        rings: &mut dyn Rings,
    ) -> Result<(), Failure> {
        let Err(mut error) = outcome else { return Ok(()) };
        if let TaskError::Gpu(DeviceError::Fault(_, text)) = &mut error
            && self.console.has_unsent()
        {
            mention_loss(text);
        }
        if !self.intake.commands.has_failed() {
            // What follows a launch that did not happen must not run.
            self.batch.clear();
        }
        self.intake.commands.fail_with(error, rings)
    }
}
