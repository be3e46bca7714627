//! When the worker runs, and how its host waits in between.

use std::time::Duration;

use super::code::Code;
use super::executor::Executor;
use super::policy::{Padding, Policy};
use super::rings::Rings;
use super::time_slots::{PacedDevice, TimeSlots};
use super::timetable::{CpuStep, Task, Timetable};
use crate::device::{Device, DeviceError};
use crate::failure::Failure;
use crate::keys::{Cipher, GpuSecrets};
use crate::params::SessionParams;
use crate::store::Workspace;

/// A sleep overshoots by about this much, so the end of each wait is a spin.
const SPIN: Duration = Duration::from_micros(20);
/// A task starts this long before its first call, so that what it prepares does not delay that
/// call.
const LEAD: Duration = Duration::from_micros(8);
/// The longest sleep in a padded mode. After a long sleep a driver's calls take ten times as long,
/// and overrun their time slots.
const PADDED_SLEEP: Duration = Duration::from_micros(120);
/// The longest sleep in other modes, after which the worker looks at all its rings.
const UNPADDED_SLEEP: Duration = Duration::from_millis(50);
/// How often a mode without padding looks at a GPU that has work.
const UNPADDED_POLL: Duration = Duration::from_micros(50);

/// The server's state for one GPU.
pub struct Worker<C> {
    executor: Executor<C>,
    timing: Timing,
    due: Option<Duration>,
    longest_sleep: Duration,
}

/// How a worker's host waits. Afterwards it polls the worker if that is [due](Worker::due), and
/// otherwise asks for another pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// Stay awake.
    Spin,
    /// Sleep until this time.
    Sleep(Duration),
    /// Sleep until a command comes, and then poll.
    AwaitCommand {
        /// When to wake if none has come.
        until: Duration,
        /// Whether to poll then too. Another worker may be waiting for room in a ring.
        then_poll: bool,
    },
}

enum Timing {
    /// A padded mode runs one task in each poll, at its time.
    Scheduled(Box<Scheduled>),
    /// Other modes run all these tasks in each poll, for as long as there is work.
    OnDemand(Vec<Task>),
}

struct Scheduled {
    timetable: Timetable,
    slots: TimeSlots,
    /// When the next task is due. It is `None` before the first poll.
    next: Option<Duration>,
    /// The work on the CPU with which that task ends.
    cpu_step: Option<CpuStep>,
    /// Until this time the worker only reads commands and loads code, once in each `tick`.
    opening: Duration,
    tick: Duration,
}

impl<C: Cipher> Worker<C> {
    /// Takes a device that was opened with the [`setup`](super::setup) of checked parameters.
    /// `secrets` has one entry for each connection and then one for each peer channel.
    pub fn new(
        params: &SessionParams,
        secrets: &[GpuSecrets],
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<Self, DeviceError> {
        let policy = Policy::new(params);
        let executor = Executor::new(params, policy, secrets, device, rings)?;
        let (timing, longest_sleep) = match policy.padding {
            Padding::On => (Timing::Scheduled(Box::new(Scheduled::new(params))), PADDED_SLEEP),
            Padding::Off => (Timing::OnDemand(Timetable::new(params).tasks()), UNPADDED_SLEEP),
        };
        Ok(Self { executor, timing, due: Some(Duration::ZERO), longest_sleep })
    }

    /// Has it hold code where the server's other workers, and later ones, will find it.
    pub fn sharing(mut self, workspace: Workspace) -> Self {
        self.executor.code = Code(workspace);
        self
    }

    /// Does the next piece of work.
    ///
    /// Before each call on the driver, a padded mode gives `spin_until` the time at which that call
    /// is to start, which is never far ahead. An error is a GPU fault. It has been reported to the
    /// client, and the worker must not be polled again.
    pub fn poll(
        &mut self,
        now: Duration,
        spin_until: &dyn Fn(Duration),
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<(), Failure> {
        let executor = &mut self.executor;
        self.due = match &mut self.timing {
            Timing::Scheduled(scheduled) => {
                Some(scheduled.poll(now, spin_until, executor, device, rings)?.saturating_sub(LEAD))
            }
            Timing::OnDemand(tasks) => {
                executor.run_all(tasks, now, device, rings)?;
                executor.is_busy(rings).then_some(now + UNPADDED_POLL)
            }
        };
        Ok(())
    }

    /// When to poll next. `None` means when a command comes.
    pub fn due(&self) -> Option<Duration> {
        self.due
    }

    /// How to wait. `gpu_due` is what [`Device::advance`] has just returned: a simulated GPU runs
    /// on the worker's thread, which must wake for it.
    pub fn pause(&self, now: Duration, gpu_due: Option<Duration>) -> Pause {
        let latest = now + self.longest_sleep;
        let wake = [self.due, gpu_due].into_iter().flatten().fold(latest, Duration::min);
        match self.due {
            None => Pause::AwaitCommand { until: wake, then_poll: wake == latest },
            Some(_) if wake > now + SPIN => Pause::Sleep(wake - SPIN),
            Some(_) => Pause::Spin,
        }
    }
}

impl Scheduled {
    fn new(params: &SessionParams) -> Self {
        Self {
            timetable: Timetable::new(params),
            slots: TimeSlots::new(params),
            next: None,
            cpu_step: None,
            opening: params.schedule.opening,
            tick: params.schedule.commands.interval,
        }
    }

    /// Runs one task with each call in its time slot, chooses the next, and returns when that is
    /// due.
    fn poll<C: Cipher>(
        &mut self,
        now: Duration,
        spin_until: &dyn Fn(Duration),
        executor: &mut Executor<C>,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<Duration, Failure> {
        let now = now.max(self.next.unwrap_or_default());
        let is_opening = now < self.opening;
        let mut run = |device: &mut dyn Device| {
            if is_opening {
                return executor.run_opening(device, rings);
            }
            self.timetable.pop(now).map_or(Ok(()), |task| executor.run(task, now, device, rings))
        };
        if let Some(due) = self.next {
            self.slots.begin_task(due);
            run(&mut PacedDevice { device, slots: &mut self.slots, spin_until })?;
            if !is_opening {
                let free = self.slots.end_task(self.cpu_step);
                self.cpu_step = self.timetable.choose(free);
            }
        } else {
            run(device)?;
        }
        let next =
            if is_opening { self.opening.min(now + self.tick) } else { self.timetable.due() };
        Ok(*self.next.insert(next))
    }
}
