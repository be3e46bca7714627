//! Starts each call on the driver at a time that follows from the schedule.
//!
//! The timetable starts each task on time, but a task makes several calls, and several tasks can be
//! due together. Left alone, each call would start when the work before it had ended, and how long
//! it takes to plan a batch or launch a kernel depends on the program. So every call has a *time
//! slot*, which is long enough for the call and the work after it. The next call waits for that
//! slot's end.

use std::time::Duration;

use super::blocking::CallTimes;
use super::policy::{has_copy_thread, renews_filler};
use super::rings::data_channels;
use super::timetable::CpuStep;
use crate::device::*;
use crate::params::{Flow, SessionParams};
use crate::schedule::{Lane, Schedule};

/// After a pause of more than `COLD_AFTER` a call finds its caches cold, and its slot is longer.
const COLD_AFTER: Duration = Duration::from_micros(20);
const COLD_EXTRA: Duration = Duration::from_micros(2);
/// Calls may be delayed this long even where a schedule's stages are short, since its tasks can
/// still be due close together.
const USUAL_DELAY: Duration = Duration::from_micros(100);
/// Where copies block, the timetable has room for every slot, and none may be cut short.
const ANY_DELAY: Duration = Duration::from_secs(3600);
/// The share of the worker's time that roomy slots may fill. Beyond it, tight ones are used.
const ROOMY_LOAD: f64 = 0.8;
/// Enough to wake a copy thread.
const HANDOVER: Duration = Duration::from_micros(3);
/// How fast a core copies a record that another core has written.
const COPIED_BYTES_PER_NANO: u64 = 4;
/// How fast it enciphers bytes that are in its own cache.
const FILLER_BYTES_PER_NANO: u64 = 2;

/// The time slots of one session, as they are handed out.
pub(super) struct TimeSlots {
    /// The end of the latest slot.
    free: Duration,
    /// When the present task is due.
    due: Duration,
    /// No call waits longer than this after its task is due, so that a full timetable loses none of
    /// its speed.
    longest_delay: Duration,
    lengths: SlotLengths,
    /// The time for moving a record from its ring to a host buffer, and for the way back.
    copy_up: Duration,
    copy_down: Duration,
    renew_filler: Duration,
    /// If the driver's copies block.
    blocking: Option<CallTimes>,
}

/// A device whose calls wait for their time slots.
pub(super) struct PacedDevice<'a> {
    pub(super) device: &'a mut dyn Device,
    pub(super) slots: &'a mut TimeSlots,
    pub(super) spin_until: &'a dyn Fn(Duration),
}

/// The time allowed for each kind of call, for a report, and for planning a batch.
#[derive(Clone, Copy)]
struct SlotLengths {
    submit: Duration,
    dma: Duration,
    poll: Duration,
    signal: Duration,
    report: Duration,
    plan: Duration,
}

impl SlotLengths {
    /// Well above what a driver takes.
    const ROOMY: Self = Self {
        submit: Duration::from_nanos(6000),
        dma: Duration::from_nanos(4000),
        poll: Duration::from_nanos(4000),
        signal: Duration::from_nanos(2000),
        report: Duration::from_nanos(10_000),
        plan: Duration::from_nanos(20_000),
    };
    /// Just above what it takes when it is called all the time, as on a schedule that needs these.
    const TIGHT: Self = Self {
        submit: Duration::from_nanos(5000),
        dma: Duration::from_nanos(2800),
        poll: Duration::from_nanos(3000),
        signal: Duration::from_nanos(500),
        report: Duration::from_nanos(3500),
        plan: Duration::from_nanos(8000),
    };

    /// The share of the worker's time that these slots would fill, peer channels aside.
    fn load(&self, params: &SessionParams) -> f64 {
        let schedule = &params.schedule;
        let record = self.submit + self.dma + (self.poll + self.signal) * 2;
        let batch = record + self.report + self.plan + self.submit * schedule.launches;
        let data =
            |way| (record + copy_time(params, way)).div_duration_f64(schedule.data(way).interval);
        batch.div_duration_f64(schedule.commands.interval)
            + data(Direction::Up)
            + filler_time(params).div_duration_f64(schedule.up.interval)
            + data(Direction::Down)
    }
}

impl TimeSlots {
    pub(super) fn new(params: &SessionParams) -> Self {
        let flows = || params.connections().map(|it| params.flow(it, Direction::Down));
        let least = |of: fn(Flow) -> Duration| flows().map(of).min().unwrap_or_default();
        // The timetable leaves out periods that it is too late for, so a delay stays well within
        // one.
        let half_period = least(|flow| flow.period()) / 2;
        let half_stage = least(|flow| flow.stage_budget()) / 2;
        let has_room = SlotLengths::ROOMY.load(params) <= ROOMY_LOAD;
        Self {
            free: Duration::ZERO,
            due: Duration::ZERO,
            longest_delay: USUAL_DELAY.min(half_period).max(half_stage),
            lengths: if has_room { SlotLengths::ROOMY } else { SlotLengths::TIGHT },
            copy_up: copy_time(params, Direction::Up),
            copy_down: copy_time(params, Direction::Down),
            renew_filler: filler_time(params),
            blocking: None,
        }
    }

    /// The same for a driver whose copies block.
    pub(super) fn blocking(self, times: CallTimes) -> Self {
        let roomy = SlotLengths::ROOMY;
        let [submit, poll, signal] =
            [roomy.submit, roomy.poll, roomy.signal].map(|usual| usual.max(times.call));
        let lengths = SlotLengths { submit, poll, signal, ..roomy };
        Self { lengths, longest_delay: ANY_DELAY, blocking: Some(times), ..self }
    }

    /// The slots of one tick of every lane, added up.
    pub(super) fn round(&self, params: &SessionParams, status_bytes: usize) -> Duration {
        let SlotLengths { submit, poll, signal, report, plan, .. } = self.lengths;
        // A record's kernel may follow one that installs a key.
        let record = |len| (submit + poll + signal) * 2 + self.dma(len + MAC_BYTES) + COLD_EXTRA;
        let both_ways = |up: Lane, down: Lane| {
            record(up.record as usize)
                + self.copy_up
                + record(down.record as usize)
                + self.copy_down
        };
        let Schedule { up, down, peers, launches, .. } = params.schedule;
        // One more submission moves a page.
        let commands = record(status_bytes) + report + plan + submit * (launches + 1);
        let peers = both_ways(peers, peers) * (params.gpus > 1).into();
        commands + both_ways(up, down) + self.renew_filler + peers
    }

    /// When a task that is due then can start. Where slots are long, the worker does not spin through them.
    pub(super) fn start_of(&self, due: Duration) -> Duration {
        if self.blocking.is_some() { due.max(self.free) } else { due }
    }

    /// Moves on to the task that is due at this time. The task may start early, since its first
    /// call waits.
    pub(super) fn begin_task(&mut self, due: Duration) {
        self.due = due;
    }

    /// Takes a slot for the work on the CPU that ends the present task. Returns when the next may
    /// start.
    pub(super) fn end_task(&mut self, cpu_step: Option<CpuStep>) -> Duration {
        let length = match cpu_step {
            Some(CpuStep::Report) => self.lengths.report,
            Some(CpuStep::Plan) => self.lengths.plan,
            Some(CpuStep::Send) => self.copy_down,
            Some(CpuStep::RenewFiller) => self.renew_filler,
            None => Duration::ZERO,
        };
        if !length.is_zero() {
            self.take(length);
        }
        self.free
    }

    fn dma(&self, len: usize) -> Duration {
        self.lengths.dma + self.blocking.map_or(Duration::ZERO, |times| times.copy(len))
    }

    /// Takes the next slot, and returns its start.
    fn take(&mut self, length: Duration) -> Duration {
        let start = self.free.clamp(self.due, self.due + self.longest_delay);
        let is_cold = self.free + COLD_AFTER < start;
        self.free = start + length + COLD_EXTRA * is_cold.into();
        start
    }
}

impl PacedDevice<'_> {
    /// The device, once the next slot has begun.
    fn in_slot(&mut self, length: Duration) -> &mut dyn Device {
        (self.spin_until)(self.slots.take(length));
        self.device
    }
}

impl Device for PacedDevice<'_> {
    fn launch(&mut self, queue: Queue, launch: &Launch) -> Result<(), DeviceError> {
        let free = self.slots.free;
        let outcome = self.in_slot(self.slots.lengths.submit).launch(queue, launch);
        if matches!(outcome, Err(DeviceError::Refused(_))) {
            // The no-op that replaces it gets the same slot. Another would delay the rest of the
            // batch.
            self.slots.free = free;
        }
        outcome
    }

    fn builtin(&mut self, queue: Queue, kernel: &Builtin) -> Result<(), DeviceError> {
        self.in_slot(self.slots.lengths.submit).builtin(queue, kernel)
    }

    fn dma(&mut self, queue: Queue, dma: Dma) -> Result<(), DeviceError> {
        if dma.direction == Direction::Up {
            // The record has just been put in its buffer.
            self.slots.free += self.slots.copy_up;
        }
        self.in_slot(self.slots.dma(dma.host_bytes().len())).dma(queue, dma)
    }

    fn signal(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.in_slot(self.slots.lengths.signal).signal(queue, fence)
    }

    fn reached(&mut self, fence: Fence) -> Result<bool, DeviceError> {
        self.in_slot(self.slots.lengths.poll).reached(fence)
    }

    fn load(&mut self, module: ModuleId, image: &[u8]) -> Result<ModuleInfo, DeviceError> {
        self.device.load(module, image)
    }

    fn spare_bytes(&mut self) -> Result<u64, DeviceError> {
        self.device.spare_bytes()
    }

    fn unload(&mut self, module: ModuleId) -> Result<(), DeviceError> {
        self.device.unload(module)
    }

    fn wait(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.in_slot(self.slots.lengths.signal).wait(queue, fence)
    }

    fn elapsed(&mut self, from: Fence, to: Fence) -> Result<i64, DeviceError> {
        self.in_slot(self.slots.lengths.poll).elapsed(from, to)
    }

    fn move_page(&mut self, step: Option<PageMove>) -> Result<(), DeviceError> {
        self.in_slot(self.slots.lengths.submit).move_page(step)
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

    fn lend(&mut self, buffer: HostBuffer) -> LentBuffer {
        self.device.lend(buffer)
    }

    fn take_back(&mut self, lent: LentBuffer) -> HostBuffer {
        self.device.take_back(lent)
    }

    fn private_memory(&self) -> DeviceAddr {
        self.device.private_memory()
    }

    fn info(&self) -> &DeviceInfo {
        self.device.info()
    }
}

/// The time that the worker needs to pass on any record that goes one way.
fn copy_time(params: &SessionParams, way: Direction) -> Duration {
    let flows = data_channels(params).map(|connection| params.flow(connection, way));
    let copied = flows.filter(|flow| !has_copy_thread(params, flow)).map(|flow| flow.capacity);
    HANDOVER + Duration::from_nanos(copied.max().unwrap_or(0) as u64 / COPIED_BYTES_PER_NANO)
}

/// The time that it needs to make one tick's filler.
fn filler_time(params: &SessionParams) -> Duration {
    let flows = data_channels(params).map(|connection| params.flow(connection, Direction::Up));
    let renewed = flows.filter(|flow| renews_filler(params, flow)).map(|flow| flow.capacity);
    Duration::from_nanos(renewed.max().unwrap_or(0) as u64 / FILLER_BYTES_PER_NANO)
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLL: Duration = SlotLengths::ROOMY.poll;
    const SUBMIT: Duration = SlotLengths::ROOMY.submit;

    #[test]
    fn every_preset_leaves_room_for_all_its_slots() {
        for (name, _) in crate::schedule::PRESETS {
            let schedule = crate::schedule::Schedule::preset(name).unwrap();
            let params = SessionParams { schedule, ..SessionParams::default() };
            assert!(TimeSlots::new(&params).lengths.load(&params) < 0.95, "{name}");
        }
    }

    #[test]
    fn so_does_every_derived_schedule() {
        use crate::rate::{Rate, Rates};
        use crate::schedule::{Schedule, Tempo};
        for megabits in (100..20_000).step_by(100) {
            let rates = Rates::both(Rate::megabits(megabits));
            let near = Tempo::for_near_link(crate::params::Mode::Encrypted, rates);
            for tempo in near.into_iter().chain([Tempo::Quick, Tempo::Slow]) {
                let schedule = Schedule::derive(rates, tempo);
                let params = SessionParams { schedule, ..SessionParams::default() };
                let load = TimeSlots::new(&params).lengths.load(&params);
                assert!(load < 0.95, "{load} at {megabits} Mb/s, {tempo:?}");
            }
        }
    }

    #[test]
    fn calls_wait_for_the_slots_before_them_but_never_beyond_half_a_stage_budget() {
        let schedule = crate::schedule::Schedule::preset("wan").unwrap();
        let mut slots = TimeSlots::new(&SessionParams { schedule, ..SessionParams::default() });
        let mut task = |micros, length| {
            slots.begin_task(Duration::from_micros(micros));
            let start = slots.take(length).as_micros();
            slots.end_task((length == POLL).then_some(CpuStep::Plan));
            start
        };
        assert_eq!(task(1000, POLL), 1000);
        // A cold poll and planning take 26 us. A stage budget is 202 us.
        let starts = [(); 15].map(|()| task(1000, SUBMIT));
        assert_eq!((&starts[..2], &starts[12..]), (&[1026, 1032][..], &[1098, 1101, 1101][..]));
        assert_eq!(task(2000, SUBMIT), 2000);
    }
}
