//! Starts each call on the driver at a time that follows from the schedule.
//!
//! The timetable starts each task on time, but a task makes several calls, and several tasks can be
//! due together. Left alone, each call would start when the work before it had ended, and how long
//! it takes to plan a batch or launch a kernel depends on the program. So every call has a slot,
//! long enough for it and the work after it, and the next waits for that slot's end.

use std::time::Duration;

use evenbeat_core::device::*;
use evenbeat_core::terms::{Connection, Terms};

use crate::clock::Clock;

/// The slots of calls, each above what a driver takes.
const SUBMIT: Duration = Duration::from_micros(6);
const DMA: Duration = Duration::from_micros(4);
const POLL: Duration = Duration::from_micros(4);
const SIGNAL: Duration = Duration::from_micros(2);
/// The first call after a pause finds its caches cold.
const COLD: Duration = Duration::from_micros(2);
/// A task that ends with a poll goes on to plan a batch, or to pass a record on.
const PLAN: Duration = Duration::from_micros(20);

/// The slots of one session.
pub(super) struct Pace {
    /// The end of the latest slot.
    free: Duration,
    /// When the present task is due.
    due: Duration,
    /// No call is held for longer than this after its task is due, so a full timetable loses none
    /// of its speed.
    most_held: Duration,
    /// For the work after a task's last poll.
    aftermath: Duration,
    polled_last: bool,
}

/// A device whose calls wait for their slots.
pub(super) struct Paced<'a> {
    pub(super) device: &'a mut dyn Device,
    pub(super) pace: &'a mut Pace,
    pub(super) clock: Clock,
}

impl Pace {
    pub(super) fn new(terms: &Terms) -> Self {
        let stride = |connection: Connection| terms.flow(connection, Direction::Down).stride();
        Self {
            free: Duration::ZERO,
            due: Duration::ZERO,
            most_held: terms.connections().map(stride).min().unwrap_or_default() / 2,
            aftermath: PLAN + copy_time(terms.schedule.down.record as usize),
            polled_last: false,
        }
    }

    /// Moves on to the task that is due at a time. It may start early, since its first call waits.
    pub(super) fn begin(&mut self, due: Duration) {
        if std::mem::take(&mut self.polled_last) {
            self.free += self.aftermath;
        }
        self.due = due;
    }

    /// Takes the next slot, and returns its start.
    fn take(&mut self, length: Duration) -> Duration {
        let start = self.free.clamp(self.due, self.due + self.most_held);
        let is_cold = self.free + PLAN < start;
        (self.free, self.polled_last) = (start + length + COLD * is_cold.into(), false);
        start
    }
}

impl Paced<'_> {
    fn slot(&mut self, length: Duration) -> &mut dyn Device {
        self.clock.spin_until(self.pace.take(length));
        self.device
    }
}

impl Device for Paced<'_> {
    fn launch(&mut self, queue: Queue, launch: &Launch) -> Result<(), DeviceError> {
        self.slot(SUBMIT).launch(queue, launch)
    }

    fn builtin(&mut self, queue: Queue, kernel: &Builtin) -> Result<(), DeviceError> {
        self.slot(SUBMIT).builtin(queue, kernel)
    }

    fn dma(&mut self, queue: Queue, dma: Dma) -> Result<(), DeviceError> {
        if dma.direction == Direction::Up {
            // The record has just been copied to its buffer.
            self.pace.free += copy_time(dma.len);
        }
        self.slot(DMA).dma(queue, dma)
    }

    fn signal(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.slot(SIGNAL).signal(queue, fence)
    }

    fn reached(&mut self, fence: Fence) -> Result<bool, DeviceError> {
        let answer = self.slot(POLL).reached(fence);
        self.pace.polled_last = true;
        answer
    }

    fn load(&mut self, module: ModuleId, image: &[u8]) -> Result<ModuleInfo, DeviceError> {
        self.device.load(module, image)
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

/// Enough for a core to copy bytes that another core has written.
fn copy_time(bytes: usize) -> Duration {
    Duration::from_nanos(2000 + bytes as u64 / 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_wait_for_the_slots_before_them_but_never_beyond_half_a_stride() {
        let mut pace = Pace::new(&Terms::default());
        let mut task = |micros, length| {
            pace.begin(Duration::from_micros(micros));
            let start = pace.take(length).as_micros();
            pace.polled_last = length == POLL;
            start
        };
        assert_eq!(task(1000, POLL), 1000);
        // A cold poll, planning, and a copy of 64 KiB take 44 us. A stride is 202 us.
        let starts = [(); 12].map(|()| task(1000, SUBMIT));
        assert_eq!((&starts[..2], &starts[9..]), (&[1044, 1050][..], &[1098, 1101, 1101][..]));
        assert_eq!(task(2000, SUBMIT), 2000);
    }
}
