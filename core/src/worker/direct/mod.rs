//! The worker of a mode that leaves the bus unpadded. It calls the driver as a local program would.
//!
//! Work is submitted as it arrives. Copies are DMAs in the program's own queues, and the end of work
//! shows in fences, so neither needs a compute unit and the program can have them all.
//!
//! | file | job |
//! | --- | --- |
//! | `queues`, `replay` | turn each queue's commands, and cached graphs, into calls on the driver |
//! | `driver_queues` | makes those calls, and learns from fences how far each queue has come |
//! | `uploads`, `downloads`, `peers` | keep records in host buffers, between their rings and the GPU |
//! | `layout` | what the device is opened with |

mod downloads;
mod driver_queues;
mod layout;
mod peers;
mod queues;
mod replay;
mod uploads;

use std::time::Duration;

use self::downloads::Downloads;
use self::driver_queues::DriverQueues;
use self::layout::Layout;
use self::peers::Peers;
use self::queues::{Queues, Records};
use self::uploads::Uploads;
use super::console::Console;
use super::error::TaskError;
use super::intake::{Intake, Work};
use super::peer_progress::PeerProgress;
use super::policy::ReadLimit;
use super::rings::Rings;
use crate::device::{Device, Setup};
use crate::failure::Failure;
use crate::limits::QUEUES;
use crate::message::Progress;
use crate::params::{Mode, SessionParams};

/// One poll reads this many instructions and takes as many steps, so that a flood of launches does not
/// hold up the news of those that are over.
const STEPS_PER_POLL: usize = 64;
/// Reports that may wait for the wire. With one, the news of a kernel's end would often wait a tick
/// behind the news that its command had come.
const REPORTS_AHEAD: usize = 4;

pub(super) struct Direct {
    pub(super) intake: Intake,
    queues: Queues,
    records: Records,
    peers: PeerProgress,
    console: Console,
    /// What of the queues' progress the console has let through.
    completed: [u64; QUEUES],
    /// In `batched` mode, the steps of a batch and the least time between two.
    batching: Option<(usize, Duration)>,
    next_batch: Duration,
    /// One that the client is told of once the text before it has gone.
    fault: Option<TaskError>,
}

/// When a poll can next do anything.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outlook {
    Now,
    /// When the GPU, the wire or another worker has moved on.
    Soon,
    /// When a command comes.
    Idle,
}

/// What a device must be opened with.
pub(super) fn setup(params: &SessionParams) -> Setup {
    Layout::new(params).setup
}

impl Direct {
    pub(super) fn new(params: &SessionParams, device: &dyn Device) -> Self {
        let Layout { up, down, peers, .. } = Layout::new(params);
        let schedule = &params.schedule;
        let batch = (schedule.launches as usize, schedule.commands.interval);
        Self {
            intake: Intake::new(params, REPORTS_AHEAD),
            queues: Queues::new(params, DriverQueues::new(device)),
            records: Records {
                uploads: Uploads::new(params, up),
                downloads: Downloads::new(params, down),
                peers: Peers::new(params, peers),
            },
            peers: PeerProgress::new(params),
            console: Console::default(),
            completed: [0; QUEUES],
            batching: (params.mode == Mode::Batched).then_some(batch),
            next_batch: Duration::ZERO,
            fault: None,
        }
    }

    /// Does what can be done without waiting. An error is a GPU fault, which ends the worker.
    pub(super) fn poll(
        &mut self,
        now: Duration,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<Outlook, Failure> {
        let has_more =
            match self.fault.take().map_or_else(|| self.try_poll(now, device, rings), Err) {
                Ok(has_more) => has_more,
                Err(fault @ TaskError::Gpu(_)) if !self.send_last_text(device, rings) => {
                    self.fault = Some(fault);
                    return Ok(Outlook::Soon);
                }
                Err(error) => self.intake.commands.fail_with(error, rings).map(|()| false)?,
            };
        Ok(match has_more {
            true => Outlook::Now,
            false if self.is_busy() => Outlook::Soon,
            false => Outlook::Idle,
        })
    }

    /// Says whether it may have stopped at a limit.
    fn try_poll(
        &mut self,
        now: Duration,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<bool, TaskError> {
        let has_unread = self.read_commands(device, rings)?;
        if self.intake.commands.has_failed() {
            return Ok(false);
        }
        let had_data = self.records.uploads.receive(device, rings)?;
        self.records.peers.receive(device, rings)?;
        let has_unsubmitted = self.submit(now, device)?;
        self.queues.observe(device, &mut self.records, &mut self.intake.commands.outbox)?;
        if let Some(words) = device.console() {
            self.console.poll(words, &mut self.intake.commands.outbox);
        }
        self.completed = self.console.admit(self.queues.completed());
        self.records.downloads.send(device, rings)?;
        self.records.peers.send(device, rings);
        self.peers.exchange(self.queues.completed(), rings);
        self.intake.pages.start(device, false)?;
        self.intake.pages.finish(device, &mut self.intake.commands.outbox)?;
        if self.queues.driver.has_drained() {
            self.intake.load(device)?;
        }
        if self.intake.commands.can_report(rings) {
            self.intake.commands.report(self.progress(), rings);
        }
        Ok(has_unread || had_data || has_unsubmitted)
    }

    /// The console outlasts a fault here, and its text may say what led to that. Says whether all has gone.
    fn send_last_text(&mut self, device: &mut dyn Device, rings: &mut dyn Rings) -> bool {
        while !self.intake.commands.has_failed()
            && let Some(words) = device.console()
        {
            self.console.poll(words, &mut self.intake.commands.outbox);
            if self.intake.commands.outbox.waiting() == 0 {
                break;
            }
            if !self.intake.commands.can_report(rings) {
                return false;
            }
            self.intake.commands.report(self.progress(), rings);
        }
        true
    }

    /// Says whether it stopped at its limit.
    fn read_commands(
        &mut self,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<bool, TaskError> {
        let mut limit = ReadLimit { instructions: STEPS_PER_POLL, ..ReadLimit::NONE };
        while let Some(work) = self.intake.next(&mut limit, device, rings)? {
            match work {
                Work::Enqueue(queue, command) => self.queues.enqueue(queue, command)?,
                Work::Keep(graph, shape) => self.queues.cached_graphs.keep(graph, shape)?,
                Work::Forget(graph) => self.queues.cached_graphs.forget(graph)?,
                Work::Released(connection, count) => {
                    self.records.downloads.release(connection, count)?
                }
            }
        }
        Ok(limit.instructions == 0)
    }

    /// Says whether more could be submitted at once.
    fn submit(&mut self, now: Duration, device: &mut dyn Device) -> Result<bool, TaskError> {
        let driver = &self.queues.driver;
        self.queues.hold = self.intake.hold(now, driver.latest_kernels(), driver.finished());
        let most = match self.batching {
            None => STEPS_PER_POLL,
            Some(_) if now < self.next_batch => 0,
            Some((steps, _)) => steps,
        };
        let taken = self.queues.submit(most, device, &mut self.records, &self.peers)?;
        self.queues.driver.mark_ends(now, device)?;
        if let Some((_, interval)) = self.batching.filter(|_| taken > 0) {
            self.next_batch = now + interval;
        }
        Ok(self.batching.is_none() && taken >= most)
    }

    fn is_busy(&self) -> bool {
        let Intake { commands, .. } = &self.intake;
        let has_work = !self.queues.is_idle()
            || self.records.downloads.has_unsent()
            || self.records.peers.has_unsent()
            || self.console.is_busy()
            || self.intake.is_busy();
        let has_news =
            commands.has_news(&self.progress()) || self.peers.has_news(self.queues.completed());
        !commands.has_failed() && (has_work || has_news)
    }

    fn progress(&self) -> Progress {
        let uploads = &self.records.uploads;
        Progress {
            completed: self.completed,
            freed: uploads.freed(),
            taken: std::iter::once(self.intake.commands.taken()).chain(uploads.taken()).collect(),
        }
    }
}
