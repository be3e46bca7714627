//! Keeps a schedule on a driver whose copies block their caller, as in NVIDIA's confidential mode.
//!
//! The pipeline's DMAs have queues of their own, so none waits for the program's work. But each takes
//! many times a usual time slot, and a little longer beside a busy program, which would show in the start of
//! the next call. So the worker times its driver before the session, on an idle GPU. It gives every call a
//! slot with room to spare, and lengthens each lane's interval until all the slots fit.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::layout::{Buffers, COVER, DMA_DOWN, DMA_UP, FlowBuffers, Layout};
use super::time_slots::TimeSlots;
use crate::device::{Builtin, Device, DeviceAddr, DeviceError, Direction, Dma, MAC_BYTES};
use crate::params::SessionParams;

/// The calls that each time is the median of.
const SAMPLES: usize = 15;
/// A slot is this many times as long as that.
const MARGIN: u32 = 2;
/// A driver that needs longer for one tick of every lane is refused.
const LONGEST_TICK: Duration = Duration::from_millis(500);
const MIB: u32 = 1 << 20;

/// The time slots that such a driver needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallTimes {
    /// For any call but a copy.
    pub(super) call: Duration,
    copy: Duration,
    copy_per_mib: Duration,
}

impl CallTimes {
    /// Times a device that has no [`Worker`](super::Worker) yet, by the caller's clock. With copies
    /// that do not block, or a bus that is not padded, it makes no call and gives nothing.
    pub fn measure(
        params: &SessionParams,
        device: &mut dyn Device,
        now: &dyn Fn() -> Duration,
    ) -> Result<Option<Self>, DeviceError> {
        if !(params.mode.pads_bus() && device.copies_block()) {
            return Ok(None);
        }
        let (_, Buffers { status, data }) = Layout::new(params, device.private_memory());
        let mut time = |call: &dyn Fn(&mut dyn Device) -> Result<(), DeviceError>| {
            let mut times = [Duration::ZERO; SAMPLES];
            for time in &mut times {
                let start = now();
                call(device)?;
                *time = now().saturating_sub(start);
            }
            times.sort_unstable();
            device.drain().map(|()| times[SAMPLES / 2] * MARGIN)
        };
        let fence = status.bounce[0].fence;
        let call = time(&|device| device.builtin(COVER, &Builtin::NoOp))?
            .max(time(&|device| device.signal(COVER, fence))?)
            .max(time(&|device| device.reached(fence).map(drop))?);
        // Both sides of a spare buffer are zeros, and stay so.
        let mut copy_time = |FlowBuffers { bounce: [spare, ..], capacity, .. }: &FlowBuffers| {
            let dma = |way| Dma::new(way, spare.buffer, spare.addr, capacity + MAC_BYTES);
            let up = time(&|device| device.dma(DMA_UP, dma(Direction::Up)))?;
            time(&|device| device.dma(DMA_DOWN, dma(Direction::Down))).map(|down| down.max(up))
        };
        let flows = data.iter().flat_map(|channel| [&channel.up, &channel.down]);
        let largest = flows.max_by_key(|flow| flow.capacity).unwrap_or(&status);
        let copy = copy_time(&status)?;
        let more = copy_time(largest)?.saturating_sub(copy);
        let times = Self { call, copy, copy_per_mib: more * MIB / largest.capacity as u32 };
        match times.least_interval(params) {
            needed if needed <= LONGEST_TICK => Ok(Some(times)),
            needed => Err(DeviceError::Unavailable(format!(
                "its driver's copies block, and would need a tick of {needed:.0?}; use a lower rate"
            ))),
        }
    }

    /// What suits both of two GPUs. The workers of a server keep one tick, since each takes in what
    /// another sends.
    #[must_use]
    pub fn slowest(self, other: Self) -> Self {
        let longer = |of: fn(Self) -> Duration| of(self).max(of(other));
        Self {
            call: longer(|it| it.call),
            copy: longer(|it| it.copy),
            copy_per_mib: longer(|it| it.copy_per_mib),
        }
    }

    /// The parameters by which the worker then keeps time. Each interval becomes the least multiple
    /// of itself that is long enough. Records keep their sizes, so the client and the wire go on as before.
    pub fn stretch(self, params: &SessionParams) -> SessionParams {
        let least = self.least_interval(params).min(LONGEST_TICK);
        let mut stretched = params.clone();
        let schedule = &mut stretched.schedule;
        for lane in
            [&mut schedule.commands, &mut schedule.up, &mut schedule.down, &mut schedule.peers]
        {
            lane.interval *= least.as_nanos().div_ceil(lane.interval.as_nanos()) as u32;
        }
        stretched
    }

    /// The slot for a copy of so many bytes.
    pub(super) fn copy(self, len: usize) -> Duration {
        self.copy + self.copy_per_mib * len as u32 / MIB
    }

    /// One tick of every lane fits in this with a fifth to spare, so the worker never falls a period behind.
    fn least_interval(self, params: &SessionParams) -> Duration {
        // Another process may have measured these.
        if self.call.max(self.copy).max(self.copy_per_mib / MIB) > LONGEST_TICK {
            return Duration::MAX;
        }
        let status_bytes = Layout::new(params, DeviceAddr::default()).0.status_bytes;
        TimeSlots::new(params).blocking(self).round(params, status_bytes) * 5 / 4
    }
}
