//! Keeps the stream's bytes until the other end has passed them on, and knows which to send again.

use std::collections::{TryReserveError, VecDeque};
use std::ops::Range;

use super::ring::ByteRing;
use crate::failure::{Failure, Violation, ensure};

/// Room for this many lost stretches is taken at the start, so that a loss seldom allocates.
const USUAL_LOSSES: usize = 4096;

pub(super) struct SendBuffer {
    /// Copies a payload into the ring.
    pub(super) copy: fn(&mut [u8], &[u8]),
    ring: ByteRing,
    window: usize,
    /// The length of the stream so far.
    written: u64,
    /// How much of it the other end has passed on.
    delivered: u64,
    /// How much of it has had a spare copy sent.
    doubled: u64,
    lost: VecDeque<Range<u64>>,
}

impl SendBuffer {
    pub(super) fn new(window: usize, largest_payload: usize) -> Result<Self, TryReserveError> {
        Ok(Self {
            copy: <[u8]>::copy_from_slice,
            ring: ByteRing::new(window + largest_payload)?,
            window,
            written: 0,
            delivered: 0,
            doubled: 0,
            lost: VecDeque::with_capacity(USUAL_LOSSES),
        })
    }

    pub(super) fn written(&self) -> u64 {
        self.written
    }

    /// How many new bytes it can take.
    pub(super) fn room(&self) -> usize {
        self.window - (self.written - self.delivered) as usize
    }

    /// Appends the first `len` bytes of a payload. It copies all of it, so that padding takes as long
    /// as content.
    pub(super) fn append(&mut self, payload: &[u8], len: usize) -> Range<u64> {
        self.ring.write(self.written, payload, self.copy);
        self.written += len as u64;
        self.written - len as u64..self.written
    }

    /// Copies out the next bytes that were lost, if any are still needed.
    pub(super) fn repeat(&mut self, payload: &mut [u8]) -> Option<Range<u64>> {
        while self.lost.pop_front_if(|lost| lost.end <= self.delivered).is_some() {}
        let lost = self.lost.front_mut()?;
        let start = lost.start.max(self.delivered);
        let end = lost.end.min(start + payload.len() as u64);
        lost.start = end;
        self.lost.pop_front_if(|lost| lost.is_empty());
        Some(self.read(start..end, payload))
    }

    /// Copies out bytes that have been sent only once, for a packet that would otherwise be padding. A
    /// loss then costs a small message no round trip.
    pub(super) fn double(&mut self, payload: &mut [u8]) -> Range<u64> {
        let start = self.doubled.max(self.delivered);
        self.doubled = self.written.min(start + payload.len() as u64);
        self.read(start..self.doubled, payload)
    }

    pub(super) fn on_lost(&mut self, range: Range<u64>) {
        if !range.is_empty() && range.end > self.delivered {
            self.lost.push_back(range);
        }
    }

    pub(super) fn on_delivered(&mut self, delivered: u64) -> Result<(), Failure> {
        ensure(delivered <= self.written, Violation::AcknowledgedUnsent)?;
        self.delivered = self.delivered.max(delivered);
        Ok(())
    }

    /// Takes all that is unacknowledged to be lost.
    pub(super) fn rewind(&mut self) {
        self.lost.clear();
        self.on_lost(self.delivered..self.written);
    }

    fn read(&self, range: Range<u64>, payload: &mut [u8]) -> Range<u64> {
        self.ring.read(range.start, &mut payload[..(range.end - range.start) as usize]);
        range
    }
}
