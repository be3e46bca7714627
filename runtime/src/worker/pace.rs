//! Starts each call on the driver at a time that follows from the schedule.
//!
//! The timetable starts each task on time, but a task makes several calls, and several tasks can be
//! due together. Left alone, each call would start when the work before it had ended, and how long
//! it takes to plan a batch or launch a kernel depends on the program. So every call has a slot,
//! long enough for it and the work after it, and the next waits for that slot's end.

use std::time::Duration;

use evenbeat_core::device::*;
use evenbeat_core::params::{Connection, Flow, SessionParams};
use evenbeat_core::worker::Chore;

use super::rings::is_ferried;
use crate::clock::Clock;

/// The first call after a pause finds its caches cold.
const COLD: Duration = Duration::from_micros(2);
const PAUSE: Duration = Duration::from_micros(20);
/// However short its stages are, a schedule's tasks may come this close together. A hold is still
/// kept within half a period, since the timetable leaves out periods that it is too late for.
const LEAST_HOLD: Duration = Duration::from_micros(100);
/// The share of the worker's time that roomy slots may fill.
const ROOM: f64 = 0.8;

/// The time allowed for each call, for a report, and for planning a batch.
#[derive(Clone, Copy)]
struct Slots {
    submit: Duration,
    dma: Duration,
    poll: Duration,
    signal: Duration,
    report: Duration,
    plan: Duration,
}

impl Slots {
    /// Well above what a driver takes.
    const ROOMY: Self = Self::of_nanos([6000, 4000, 4000, 2000, 10_000, 20_000]);
    /// Just above what it takes when it is called all the time, as on a schedule that needs these.
    const TIGHT: Self = Self::of_nanos([5000, 2800, 3000, 500, 3500, 8000]);

    const fn of_nanos([submit, dma, poll, signal, report, plan]: [u64; 6]) -> Self {
        Self {
            submit: Duration::from_nanos(submit),
            dma: Duration::from_nanos(dma),
            poll: Duration::from_nanos(poll),
            signal: Duration::from_nanos(signal),
            report: Duration::from_nanos(report),
            plan: Duration::from_nanos(plan),
        }
    }

    /// The share of the worker's time that they fill, for a GPU's lanes to the client.
    fn load(&self, params: &SessionParams) -> f64 {
        let schedule = &params.schedule;
        let crossing = self.submit + self.dma + (self.poll + self.signal) * 2;
        let batch = crossing + self.report + self.plan + self.submit * schedule.launches;
        let data =
            |way| (crossing + handling(params, way)).div_duration_f64(schedule.data(way).interval);
        batch.div_duration_f64(schedule.commands.interval)
            + data(Direction::Up)
            + data(Direction::Down)
    }
}

/// The slots of one session.
pub(super) struct Pace {
    /// The end of the latest slot.
    free: Duration,
    /// When the present task is due.
    due: Duration,
    /// No call is held for longer than this after its task is due, so a full timetable loses none
    /// of its speed.
    most_held: Duration,
    slots: Slots,
    /// For passing a record on, up and down.
    handling: [Duration; 2],
}

/// A device whose calls wait for their slots.
pub(super) struct Paced<'a> {
    pub(super) device: &'a mut dyn Device,
    pub(super) pace: &'a mut Pace,
    pub(super) clock: Clock,
}

impl Pace {
    pub(super) fn new(params: &SessionParams) -> Self {
        let flows =
            || params.connections().map(|connection| params.flow(connection, Direction::Down));
        let half_of_least =
            |of: fn(Flow) -> Duration| flows().map(of).min().unwrap_or_default() / 2;
        Self {
            free: Duration::ZERO,
            due: Duration::ZERO,
            most_held: LEAST_HOLD
                .min(half_of_least(|flow| flow.sends().period))
                .max(half_of_least(|flow| flow.stage_budget())),
            slots: if Slots::ROOMY.load(params) <= ROOM { Slots::ROOMY } else { Slots::TIGHT },
            handling: [Direction::Up, Direction::Down].map(|way| handling(params, way)),
        }
    }

    /// Moves on to the task that is due at a time. It may start early, since its first call waits.
    pub(super) fn begin(&mut self, due: Duration) {
        self.due = due;
    }

    /// Leaves time for the chore that ends the present task, and says when the next may start.
    pub(super) fn end(&mut self, chore: Option<Chore>) -> Duration {
        if let Some(chore) = chore {
            self.take(match chore {
                Chore::Report => self.slots.report,
                Chore::Plan => self.slots.plan,
                Chore::Pass => self.handling[Direction::Down as usize],
            });
        }
        self.free
    }

    /// Takes the next slot, and returns its start.
    fn take(&mut self, length: Duration) -> Duration {
        let start = self.free.clamp(self.due, self.due + self.most_held);
        let is_cold = self.free + PAUSE < start;
        self.free = start + length + COLD * is_cold.into();
        start
    }
}

impl Paced<'_> {
    fn slot(&mut self, length: Duration) -> &mut dyn Device {
        self.clock.spin_before(self.pace.take(length), Duration::ZERO);
        self.device
    }
}

impl Device for Paced<'_> {
    fn launch(&mut self, queue: Queue, launch: &Launch) -> Result<(), DeviceError> {
        self.slot(self.pace.slots.submit).launch(queue, launch)
    }

    fn builtin(&mut self, queue: Queue, kernel: &Builtin) -> Result<(), DeviceError> {
        self.slot(self.pace.slots.submit).builtin(queue, kernel)
    }

    fn dma(&mut self, queue: Queue, dma: Dma) -> Result<(), DeviceError> {
        if dma.direction == Direction::Up {
            // The record has just been put in its buffer.
            self.pace.free += self.pace.handling[Direction::Up as usize];
        }
        self.slot(self.pace.slots.dma).dma(queue, dma)
    }

    fn signal(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.slot(self.pace.slots.signal).signal(queue, fence)
    }

    fn reached(&mut self, fence: Fence) -> Result<bool, DeviceError> {
        self.slot(self.pace.slots.poll).reached(fence)
    }

    fn load(&mut self, module: ModuleId, image: &[u8]) -> Result<ModuleInfo, DeviceError> {
        self.device.load(module, image)
    }

    fn unload(&mut self, module: ModuleId) -> Result<(), DeviceError> {
        self.device.unload(module)
    }

    fn move_page(&mut self, step: Option<PageMove>) -> Result<(), DeviceError> {
        self.slot(self.pace.slots.submit).move_page(step)
    }

    fn page_moved(&mut self) -> Result<Option<bool>, DeviceError> {
        self.device.page_moved()
    }

    fn drain(&mut self) -> Result<(), DeviceError> {
        self.device.drain()
    }

    fn host_buffer(&mut self, buffer: HostBuffer) -> &mut [u8] {
        self.device.host_buffer(buffer)
    }

    fn private_memory(&self) -> DeviceAddr {
        self.device.private_memory()
    }

    fn info(&self) -> &DeviceInfo {
        self.device.info()
    }
}

/// Enough to wake a ferry, or else for a core to copy a record that another core has written.
fn handling(params: &SessionParams, way: Direction) -> Duration {
    let copied = |flow: Flow| if is_ferried(&flow) { 0 } else { flow.capacity };
    let peer_channels = params.peer_channels().map(Connection::PeerData);
    let flows = params
        .data_connections()
        .chain(peer_channels)
        .map(|connection| params.flow(connection, way));
    Duration::from_nanos(3000 + flows.map(copied).max().unwrap_or(0) as u64 / 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLL: Duration = Slots::ROOMY.poll;
    const SUBMIT: Duration = Slots::ROOMY.submit;

    #[test]
    fn every_preset_leaves_room_for_all_its_slots() {
        for (name, _) in evenbeat_core::schedule::PRESETS {
            let schedule = evenbeat_core::schedule::Schedule::preset(name).unwrap();
            let params = SessionParams { schedule, ..SessionParams::default() };
            assert!(Pace::new(&params).slots.load(&params) < 0.95, "{name}");
        }
    }

    #[test]
    fn calls_wait_for_the_slots_before_them_but_never_beyond_half_a_stage_budget() {
        let mut pace = Pace::new(&SessionParams::default());
        let mut task = |micros, length| {
            pace.begin(Duration::from_micros(micros));
            let start = pace.take(length).as_micros();
            pace.end((length == POLL).then_some(Chore::Plan));
            start
        };
        assert_eq!(task(1000, POLL), 1000);
        // A cold poll and planning take 26 us. A stage budget is 202 us.
        let starts = [(); 15].map(|()| task(1000, SUBMIT));
        assert_eq!((&starts[..2], &starts[12..]), (&[1026, 1032][..], &[1098, 1101, 1101][..]));
        assert_eq!(task(2000, SUBMIT), 2000);
    }
}
