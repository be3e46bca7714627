//! Moves records across the bus in two steps, a DMA and a kernel, without ever waiting.
//!
//! Each step starts on the clock, and only once a fence has shown the step before it to be over.
//! Where there is nothing to do, or the GPU is late, the same calls are made on a spare bay whose
//! contents nobody reads. So the calls never depend on what the fences say.

use std::collections::VecDeque;

use super::layout::{Bay, Dock};
use crate::device::{Device, DeviceError};

pub(super) struct Conveyor<T> {
    free: Vec<Bay>,
    spare: Bay,
    padded: bool,
    in_first_step: VecDeque<(Bay, T)>,
    in_second_step: VecDeque<(Bay, T)>,
}

impl<T: Copy> Conveyor<T> {
    pub(super) fn new(dock: &Dock, padded: bool) -> Self {
        let [spare, free @ ..] = dock.bays;
        Self {
            free: free.into(),
            spare,
            padded,
            in_first_step: VecDeque::new(),
            in_second_step: VecDeque::new(),
        }
    }

    pub(super) fn has_room(&self) -> bool {
        !self.free.is_empty()
    }

    /// Cover boards only an empty conveyor. Otherwise one late step would delay every record
    /// after it for good, since a tick moves only one.
    pub(super) fn is_empty(&self) -> bool {
        self.in_first_step.is_empty() && self.in_second_step.is_empty()
    }

    pub(super) fn in_first_step(&self) -> impl Iterator<Item = &T> {
        self.in_first_step.iter().map(|(_, item)| item)
    }

    /// The bay that was retired last, which is the next to be boarded.
    pub(super) fn next_free(&mut self) -> Option<&mut Bay> {
        self.free.last_mut()
    }

    /// The bay for the first step of an item, for which there must be room. With no item it is
    /// the spare, or `None` in a mode without padding.
    pub(super) fn board(&mut self, item: Option<T>) -> Option<Bay> {
        let Some(item) = item else { return self.padded.then_some(self.spare) };
        let bay = self.free.pop().expect("the caller checked for room");
        self.in_first_step.push_back((bay, item));
        Some(bay)
    }

    /// The bay for a second step, and its item unless that is the spare.
    pub(super) fn promote(
        &mut self,
        device: &mut dyn Device,
    ) -> Result<Option<(Bay, Option<T>)>, DeviceError> {
        if !self.is_over(self.in_first_step.front(), device)? {
            return Ok(self.padded.then_some((self.spare, None)));
        }
        let moved = self.in_first_step.pop_front();
        self.in_second_step.extend(moved);
        Ok(moved.map(|(bay, item)| (bay, Some(item))))
    }

    /// An item whose second step is over, if it is `wanted`. Its bay keeps its contents until the
    /// next boarding.
    pub(super) fn retire(
        &mut self,
        device: &mut dyn Device,
        wanted: bool,
    ) -> Result<Option<(Bay, T)>, DeviceError> {
        let over = self.is_over(self.in_second_step.front(), device)? && wanted;
        Ok(self.in_second_step.pop_front_if(|_| over).inspect(|&(bay, _)| self.free.push(bay)))
    }

    fn is_over(
        &self,
        oldest: Option<&(Bay, T)>,
        device: &mut dyn Device,
    ) -> Result<bool, DeviceError> {
        match oldest {
            Some((bay, _)) => device.reached(bay.fence),
            None if self.padded => device.reached(self.spare.fence).map(|_| false),
            None => Ok(false),
        }
    }
}
