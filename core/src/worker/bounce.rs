//! The bounce buffers of one flow, and which of its two steps each has reached.
//!
//! A record crosses the bus in two steps: a DMA and then a kernel on its way up, or a kernel and
//! then a DMA on its way down. Each step starts on the clock, and only if a fence has shown the
//! step before it to be over. Where there is no record, or the GPU is late, the worker makes the
//! same calls on a spare buffer whose contents nobody reads. So the calls never depend on what the
//! fences say.

use std::collections::VecDeque;

use super::layout::{BounceBuffer, FlowBuffers};
use crate::device::{Device, DeviceError};

/// `T` describes the record in a buffer.
pub(super) struct BounceQueue<T> {
    free: Vec<BounceBuffer>,
    spare: BounceBuffer,
    in_first_step: VecDeque<(BounceBuffer, T)>,
    in_second_step: VecDeque<(BounceBuffer, T)>,
}

impl<T: Copy> BounceQueue<T> {
    pub(super) fn new(buffers: &FlowBuffers) -> Self {
        let [spare, free @ ..] = buffers.bounce;
        Self {
            free: free.into(),
            spare,
            in_first_step: VecDeque::new(),
            in_second_step: VecDeque::new(),
        }
    }

    pub(super) fn has_room(&self) -> bool {
        !self.free.is_empty()
    }

    /// Cover enters only an empty queue. A tick moves only one record, so after one late step cover
    /// would otherwise delay every later record for good.
    pub(super) fn is_empty(&self) -> bool {
        self.in_first_step.is_empty() && self.in_second_step.is_empty()
    }

    pub(super) fn in_first_step(&self) -> impl Iterator<Item = &T> {
        self.in_first_step.iter().map(|(_, record)| record)
    }

    /// The buffer that was freed last, which is the next to be used.
    pub(super) fn next_free(&mut self) -> Option<&mut BounceBuffer> {
        self.free.last_mut()
    }

    /// The buffer for a record's first step, for which there must be room. With no record, the
    /// spare.
    pub(super) fn start_first_step(&mut self, record: Option<T>) -> BounceBuffer {
        let Some(record) = record else { return self.spare };
        let bounce = self.free.pop().expect("the caller checked for room");
        self.in_first_step.push_back((bounce, record));
        bounce
    }

    /// The oldest record and its buffer, if its first step is over. Otherwise the spare, with no
    /// record.
    pub(super) fn start_second_step(
        &mut self,
        device: &mut dyn Device,
    ) -> Result<(BounceBuffer, Option<T>), DeviceError> {
        let is_over = self.is_over(self.in_first_step.front(), device)?;
        let moved = self.in_first_step.pop_front_if(|_| is_over);
        self.in_second_step.extend(moved);
        Ok(moved.map_or((self.spare, None), |(bounce, record)| (bounce, Some(record))))
    }

    /// Takes out the oldest record, if its second step is over and it is `wanted`. Its buffer is
    /// then free, but keeps its contents until the next first step.
    pub(super) fn finish(
        &mut self,
        device: &mut dyn Device,
        wanted: bool,
    ) -> Result<Option<(BounceBuffer, T)>, DeviceError> {
        let over = self.is_over(self.in_second_step.front(), device)? && wanted;
        let finished = self.in_second_step.pop_front_if(|_| over);
        Ok(finished.inspect(|&(bounce, _)| self.free.push(bounce)))
    }

    /// Polls a record's fence, or else the spare's.
    fn is_over(
        &self,
        oldest: Option<&(BounceBuffer, T)>,
        device: &mut dyn Device,
    ) -> Result<bool, DeviceError> {
        match oldest {
            Some((bounce, _)) => device.reached(bounce.fence),
            None => device.reached(self.spare.fence).map(|_| false),
        }
    }
}
