//! Moves pages of the arena to the addresses of host memory and back, one at a time.

use std::collections::VecDeque;

use crate::codec::Outbox;
use crate::device::{Device, DeviceError, PageMove};
use crate::failure::{Failure, Violation, ensure};
use crate::message::Report;

/// Twice the pages of the largest arena, since a client sends each out and back at most once.
const MOST_WAITING: usize = 1 << 15;

#[derive(Default)]
pub(super) struct Pages {
    waiting: VecDeque<PageMove>,
    /// The move that is under way. One that is cover holds `None`.
    moving: Option<Option<PageMove>>,
}

impl Pages {
    pub(super) fn enqueue(&mut self, page_move: PageMove) -> Result<(), Failure> {
        ensure(self.waiting.len() < MOST_WAITING, Violation::TooManyMoves)?;
        self.waiting.push_back(page_move);
        Ok(())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.moving.is_none()
    }

    /// Starts the next move unless one is under way. If none waits, a spare page serves as any
    /// cover that is needed.
    pub(super) fn start(
        &mut self,
        device: &mut dyn Device,
        needs_cover: bool,
    ) -> Result<(), DeviceError> {
        let is_wanted = needs_cover || !self.waiting.is_empty();
        if is_wanted && self.moving.is_none() && device.info().page_bytes > 0 {
            let page_move = self.waiting.pop_front();
            device.move_page(page_move)?;
            self.moving = Some(page_move);
        }
        Ok(())
    }

    /// Reports a move that has ended.
    pub(super) fn finish(
        &mut self,
        device: &mut dyn Device,
        outbox: &mut Outbox,
    ) -> Result<(), DeviceError> {
        if self.moving.is_some()
            && let Some(moved) = device.page_moved()?
            && self.moving.take().flatten().is_some()
        {
            outbox.push(&Report::Moved(moved));
        }
        Ok(())
    }
}
