//! What has been submitted to each driver queue, and the fences that show how much of it is over.
//!
//! All that enters a queue is an *item*, and those are numbered from one. A *mark* is a fence behind
//! an item. Each costs a call and a short gap on the GPU, so not every item has one.

use std::collections::VecDeque;
use std::time::Duration;

use crate::device::{Builtin, Device, DeviceAddr, DeviceError, Dma, Fence, Queue, SCRATCH_BYTES};
use crate::failure::Failure;
use crate::limits::{QUEUE_DEPTH, QUEUES};
use crate::program::GpuOp;
use crate::record::QueueId;
use crate::worker::drain::Launches;
use crate::worker::error::TaskError;
use crate::worker::owners::Owners;
use crate::worker::queues::Submission;

/// The fences of each queue: for events, which keep time, and for other marks.
const STAMPS: u32 = 32;
const MARKS: u32 = 48;
pub(super) const TIMED_FENCES: u32 = STAMPS * QUEUES as u32;
pub(super) const FENCES: u32 = TIMED_FENCES + MARKS * QUEUES as u32;
/// While an earlier mark is pending, an item waits this long for one, or for this many more items.
const LONGEST_UNMARKED: Duration = Duration::from_micros(100);
const MOST_UNMARKED: u64 = 64;
/// The time of a worker's first event. One that is seen later may have happened earlier.
const FIRST_TIME: u64 = 1 << 48;

pub(super) struct DriverQueues {
    states: [State; QUEUES],
    /// The fence of the latest event that was seen, its queue, and its time. A driver gives only the
    /// time between two, and that loses precision as it grows.
    latest_stamp: Option<(Fence, QueueId, u64)>,
    /// One of our kernels that was given an empty GPU, which it must not lose to the program's.
    favoured: Option<(QueueId, u64)>,
    scratch: DeviceAddr,
    owners: Owners,
}

#[derive(Default)]
struct State {
    items: u64,
    finished: u64,
    /// The latest of the program's kernels.
    latest_kernel: u64,
    /// The latest item that may never end by itself: any but a DMA or an event.
    latest_blocking: u64,
    /// Oldest first, each with the item that it is behind.
    marks: VecDeque<(u64, Fence)>,
    /// When a poll first left items with no mark behind them.
    unmarked_since: Option<Duration>,
    free_marks: Vec<Fence>,
    free_stamps: Vec<Fence>,
}

impl DriverQueues {
    pub(super) fn new(device: &dyn Device) -> Self {
        let fences = |first: u32, count: u32| (first..first + count).map(Fence).collect();
        let state = |index| State {
            free_stamps: fences(index as u32 * STAMPS, STAMPS),
            free_marks: fences(TIMED_FENCES + index as u32 * MARKS, MARKS),
            ..State::default()
        };
        let scratch = device.private_memory().offset(super::layout::SCRATCH);
        let owners = Owners::new(device.console_addr());
        let states = std::array::from_fn(state);
        Self { states, latest_stamp: None, favoured: None, scratch, owners }
    }

    /// A queue's latest item.
    pub(super) fn end(&self, id: QueueId) -> u64 {
        self.states[id.index()].items
    }

    pub(super) fn has_finished(&self, id: QueueId, item: u64) -> bool {
        item <= self.states[id.index()].finished
    }

    pub(super) fn has_drained(&self) -> bool {
        self.states.iter().all(|state| state.finished == state.items)
    }

    pub(super) fn latest_kernels(&self) -> Launches {
        self.states.each_ref().map(|state| state.latest_kernel)
    }

    pub(super) fn finished(&self) -> Launches {
        self.states.each_ref().map(|state| state.finished)
    }

    /// Whether a queue would take an item and its announcement without blocking, and has a fence to put
    /// behind them. Check this before each.
    pub(super) fn has_room(&self, id: QueueId) -> bool {
        let state = &self.states[id.index()];
        state.items - state.finished + 2 <= QUEUE_DEPTH && !state.free_marks.is_empty()
    }

    /// Submits an operation that is not a replay, unless it must wait. Says whether it did.
    pub(super) fn run(
        &mut self,
        id: QueueId,
        op: &GpuOp,
        device: &mut dyn Device,
    ) -> Result<bool, TaskError> {
        let is_for_host_memory =
            matches!(op, GpuOp::Patch(_) | GpuOp::Scan(_) | GpuOp::Snapshot(_));
        let is_urgent = is_for_host_memory || id == QueueId::COPIES;
        let is_held = self.is_other_favoured(id);
        let scratch = self.scratch.offset(id.index() as u64 * SCRATCH_BYTES);
        let Some(submission) = Submission::of(driver_queue(id), op.clone(), scratch) else {
            return Ok(true);
        };
        if is_held && matches!(submission, Submission::Launch(..)) {
            return Ok(false);
        }
        if let Some(kernel) = self.owners.announce(&submission) {
            device.builtin(driver_queue(id), &kernel)?;
            self.states[id.index()].items += 1;
        }
        match submission {
            Submission::Launch(queue, launch) => {
                match device.launch(queue, &launch) {
                    Err(DeviceError::Refused(why)) => return Err(Failure::Launch(why).into()),
                    outcome => outcome?,
                }
                self.states[id.index()].latest_kernel = self.end(id) + 1;
            }
            Submission::Builtin(_, kernel) if is_urgent => {
                return Ok(self.run_urgently(id, &kernel, device)?);
            }
            Submission::Builtin(queue, kernel) => device.builtin(queue, &kernel)?,
        }
        self.submitted(id, device)?;
        Ok(true)
    }

    /// Whether a DMA would start at once. Submit none that would not: all queues share the GPU's copy
    /// engines, so one that waited there for a kernel could hold up the copy that the kernel polls for.
    pub(super) fn is_clear_for_dma(&self, id: QueueId) -> bool {
        self.has_finished(id, self.states[id.index()].latest_blocking)
    }

    pub(super) fn dma(
        &mut self,
        id: QueueId,
        dma: Dma,
        device: &mut dyn Device,
    ) -> Result<(), DeviceError> {
        device.dma(driver_queue(id), dma)?;
        self.count(id, device)
    }

    /// Submits an event, if the queue has a fence for it. Says whether it had.
    pub(super) fn stamp(
        &mut self,
        id: QueueId,
        device: &mut dyn Device,
    ) -> Result<bool, DeviceError> {
        let state = &mut self.states[id.index()];
        let Some(fence) = state.free_stamps.pop() else { return Ok(false) };
        state.items += 1;
        state.mark_with(id, fence, device).map(|()| true)
    }

    /// Has a queue wait for an item of another, and says whether it could. It cannot if that has no
    /// mark of its own and later items are behind it, since one of those may need this queue.
    pub(super) fn follow(
        &mut self,
        id: QueueId,
        (other, item): (QueueId, u64),
        device: &mut dyn Device,
    ) -> Result<bool, DeviceError> {
        if id == other || self.has_finished(other, item) {
            return Ok(true);
        }
        if item == self.end(other) {
            self.mark(other, device)?;
        }
        let mark = self.states[other.index()].marks.iter().find(|&&(behind, _)| behind == item);
        let Some(&(_, fence)) = mark.filter(|_| self.has_room(id)) else { return Ok(false) };
        device.wait(driver_queue(id), fence)?;
        self.submitted(id, device).map(|()| true)
    }

    /// Has the end of a queue's latest item show.
    pub(super) fn mark(&mut self, id: QueueId, device: &mut dyn Device) -> Result<(), DeviceError> {
        let state = &mut self.states[id.index()];
        if state.unmarked() == 0 {
            return Ok(());
        }
        let fence = state.free_marks.pop().expect("each item had room for its mark");
        state.mark_with(id, fence, device)
    }

    /// Call when nothing more is to be submitted for now.
    pub(super) fn mark_ends(
        &mut self,
        now: Duration,
        device: &mut dyn Device,
    ) -> Result<(), DeviceError> {
        for id in QueueId::all() {
            let state = &mut self.states[id.index()];
            if state.unmarked() > 0 {
                let since = *state.unmarked_since.get_or_insert(now);
                if state.marks.is_empty() || now >= since + LONGEST_UNMARKED {
                    self.mark(id, device)?;
                }
            }
        }
        Ok(())
    }

    /// Polls a queue's marks, and gives `on_stamp` the time of each event that has happened.
    pub(super) fn observe(
        &mut self,
        id: QueueId,
        device: &mut dyn Device,
        mut on_stamp: impl FnMut(u64),
    ) -> Result<(), DeviceError> {
        while let Some(&(item, fence)) = self.states[id.index()].marks.front()
            && device.reached(fence)?
        {
            let state = &mut self.states[id.index()];
            state.marks.pop_front();
            state.finished = item;
            if fence.0 >= TIMED_FENCES {
                state.free_marks.push(fence);
                continue;
            }
            let mut time = FIRST_TIME;
            if let Some((earlier, owner, then)) = self.latest_stamp {
                time = then.wrapping_add_signed(device.elapsed(earlier, fence)?);
                self.states[owner.index()].free_stamps.push(earlier);
            }
            self.latest_stamp = Some((fence, id, time));
            on_stamp(time);
        }
        Ok(())
    }

    /// Submits a kernel that stands for something which a local GPU does with no compute unit. Any
    /// kernel of the program's may fill the GPU and poll for it. So it waits here until it can start,
    /// and then takes a time slice unless the GPU is empty.
    fn run_urgently(
        &mut self,
        id: QueueId,
        kernel: &Builtin,
        device: &mut dyn Device,
    ) -> Result<bool, DeviceError> {
        let follows_own = self.favoured == Some((id, self.end(id)));
        if !follows_own && !self.has_finished(id, self.end(id)) {
            return self.mark(id, device).map(|()| false);
        }
        if self.states.iter().all(|state| state.latest_kernel <= state.finished)
            && !self.is_other_favoured(id)
        {
            device.builtin(driver_queue(id), kernel)?;
            self.favoured = Some((id, self.end(id) + 1));
        } else {
            // A wait takes the fence as it is now, so that is free again at once.
            let fence = self.states[id.index()].free_marks[0];
            device.builtin(Queue::TIME_SLICED, kernel)?;
            device.signal(Queue::TIME_SLICED, fence)?;
            device.wait(driver_queue(id), fence)?;
        }
        self.submitted(id, device).map(|()| true)
    }

    fn is_other_favoured(&self, id: QueueId) -> bool {
        self.favoured.is_some_and(|(queue, item)| queue != id && !self.has_finished(queue, item))
    }

    /// Counts an item that may block its queue.
    fn submitted(&mut self, id: QueueId, device: &mut dyn Device) -> Result<(), DeviceError> {
        self.states[id.index()].latest_blocking = self.end(id) + 1;
        self.count(id, device)
    }

    fn count(&mut self, id: QueueId, device: &mut dyn Device) -> Result<(), DeviceError> {
        let state = &mut self.states[id.index()];
        state.items += 1;
        if state.unmarked() >= MOST_UNMARKED { self.mark(id, device) } else { Ok(()) }
    }
}

impl State {
    fn unmarked(&self) -> u64 {
        self.items - self.marks.back().map_or(self.finished, |&(item, _)| item)
    }

    fn mark_with(
        &mut self,
        id: QueueId,
        fence: Fence,
        device: &mut dyn Device,
    ) -> Result<(), DeviceError> {
        self.marks.push_back((self.items, fence));
        self.unmarked_since = None;
        device.signal(driver_queue(id), fence)
    }
}

fn driver_queue(id: QueueId) -> Queue {
    Queue::Program(id.index() as u8)
}
