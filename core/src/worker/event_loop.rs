//! When the worker runs, and how its host waits in between.

use std::time::Duration;

use super::blocking::CallTimes;
use super::code::Code;
use super::direct::{Direct, Outlook};
use super::executor::Executor;
use super::intake::Intake;
use super::policy::Policy;
use super::rings::Rings;
use super::time_slots::{PacedDevice, TimeSlots};
use super::timetable::{CpuStep, Timetable};
use crate::device::{Device, DeviceError};
use crate::failure::Failure;
use crate::keys::{Cipher, GpuSecrets};
use crate::monitor::Readings;
use crate::params::SessionParams;
use crate::store::Workspace;

/// A sleep overshoots by about this much, so the end of each wait is a spin.
const SPIN: Duration = Duration::from_micros(20);
/// A task starts this long before its first call, so that what it prepares does not delay that
/// call.
const LEAD: Duration = Duration::from_micros(8);
/// The longest sleep on a padded bus. After a long sleep a driver's calls take ten times as long,
/// and overrun their time slots.
const PADDED_SLEEP: Duration = Duration::from_micros(120);
/// The longest sleep with no padding at all, after which the worker looks at all its rings.
const UNPADDED_SLEEP: Duration = Duration::from_millis(50);
/// How often a worker on an unpadded bus looks at a GPU that has work.
const DIRECT_POLL: Duration = Duration::from_micros(50);
/// On a padded wire with ticks this short, it never sleeps. A wait would lose a tick by it.
const SLEEPLESS_TICK: Duration = Duration::from_micros(200);

/// The server's state for one GPU.
pub struct Worker<C> {
    kind: Kind<C>,
    due: Option<Duration>,
}

/// How a worker's host waits. Afterwards it polls the worker if that is [due](Worker::due), and
/// otherwise asks for another pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// Stay awake.
    Spin,
    /// Sleep until this time.
    Sleep(Duration),
    /// Sleep until this time, which may be now, and then poll even if that is not due.
    Poll(Duration),
    /// Sleep until a command comes, and then poll.
    AwaitCommand {
        /// When to wake if none has come.
        until: Duration,
        /// Whether to poll then too. Another worker may be waiting for room in a ring.
        then_poll: bool,
    },
}

enum Kind<C> {
    /// On a padded bus, each poll runs one task at its time.
    Scheduled(Box<(Scheduled, Executor<C>)>),
    /// Otherwise each does all that it can. On a padded wire it has a fixed time between polls: to wake
    /// it for a command would take longer than to pass over cover, and on a core of the clock's.
    Direct(Box<Direct>, Option<Duration>),
}

struct Scheduled {
    timetable: Timetable,
    slots: TimeSlots,
    /// When the next task is due. It is `None` before the first poll.
    next: Option<Duration>,
    /// The work on the CPU with which that task ends.
    cpu_step: Option<CpuStep>,
    /// Until this time, or longer if the client asks, the worker only reads commands and loads code,
    /// once in each `tick`.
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
        let kind = if params.mode.pads_bus() {
            let executor = Executor::new(params, Policy::new(params), secrets, device, rings)?;
            Kind::Scheduled(Box::new((Scheduled::new(params, None), executor)))
        } else {
            let is_sleepless = params.schedule.commands.interval <= SLEEPLESS_TICK;
            let between_polls = if is_sleepless { Duration::ZERO } else { DIRECT_POLL };
            let between_polls = params.mode.pads_wire().then_some(between_polls);
            Kind::Direct(Box::new(Direct::new(params, device)), between_polls)
        };
        Ok(Self { kind, due: Some(Duration::ZERO) })
    }

    /// Has it hold code where the server's other workers, and later ones, will find it.
    pub fn sharing(mut self, workspace: Workspace) -> Self {
        self.intake().code = Code::new(workspace);
        self
    }

    /// Has it keep the slower time of a driver whose copies block, or the usual time. Call it before
    /// the first poll.
    pub fn keep_to(&mut self, params: &SessionParams, times: Option<CallTimes>) {
        if let Kind::Scheduled(both) = &mut self.kind {
            both.0 = Scheduled::new(params, times);
        }
    }

    /// Has a later poll report the GPU's readings, in place of any that still wait.
    pub fn post(&mut self, readings: Readings) {
        self.intake().commands.readings = Some(readings);
    }

    /// Does the next piece of work.
    ///
    /// Before each call on the driver, a padded bus gives `spin_until` the time at which that call
    /// is to start, which is never far ahead. An error is a GPU fault. It has been reported to the
    /// client, and the worker must not be polled again.
    pub fn poll(
        &mut self,
        now: Duration,
        spin_until: &dyn Fn(Duration),
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<(), Failure> {
        self.due = match &mut self.kind {
            Kind::Scheduled(both) => {
                let (scheduled, executor) = &mut **both;
                Some(scheduled.poll(now, spin_until, executor, device, rings)?.saturating_sub(LEAD))
            }
            Kind::Direct(direct, _) => match direct.poll(now, device, rings)? {
                Outlook::Now => Some(now),
                Outlook::Soon => Some(now + DIRECT_POLL),
                Outlook::Idle => None,
            },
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
        let (longest_sleep, then_poll) = match self.kind {
            Kind::Scheduled(_) => (PADDED_SLEEP, false),
            Kind::Direct(_, Some(between_polls)) => (between_polls, true),
            Kind::Direct(_, None) => (UNPADDED_SLEEP, false),
        };
        let latest = now + longest_sleep;
        let wake = [self.due, gpu_due].into_iter().flatten().fold(latest, Duration::min);
        match self.due {
            _ if then_poll => Pause::Poll(wake),
            None => Pause::AwaitCommand { until: wake, then_poll: wake == latest },
            Some(_) if wake > now + SPIN => Pause::Sleep(wake - SPIN),
            Some(_) => Pause::Spin,
        }
    }

    fn intake(&mut self) -> &mut Intake {
        match &mut self.kind {
            Kind::Scheduled(both) => &mut both.1.intake,
            Kind::Direct(direct, _) => &mut direct.intake,
        }
    }
}

impl Scheduled {
    fn new(params: &SessionParams, times: Option<CallTimes>) -> Self {
        let slots = TimeSlots::new(params);
        let (timetable, slots) = match times {
            Some(times) => (Timetable::new(&times.stretch(params)), slots.blocking(times)),
            None => (Timetable::new(params), slots),
        };
        Self {
            timetable,
            slots,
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
        if executor.is_in_round() {
            return executor.run_round(device, rings).map(|()| now);
        }
        let is_opening = now < self.opening || executor.holds_opening();
        let mut run = |device: &mut dyn Device| {
            if is_opening {
                return executor.run_opening(now, device, rings);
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
        let next = match is_opening {
            _ if executor.is_in_round() => now,
            true if now < self.opening => self.opening.min(now + self.tick),
            true => now + self.tick,
            false => self.slots.start_of(self.timetable.due()),
        };
        Ok(*self.next.insert(next))
    }
}
