//! Puts the stream's bytes back in order, and holds those that cannot be passed on yet.

use std::collections::{TryReserveError, VecDeque};
use std::ops::Range;

use super::ring::ByteRing;
use crate::failure::{Failure, Violation, ensure};

/// The most separate stretches that wait. A payload that would add another is sent again.
const MOST_STRETCHES: usize = 1 << 16;
/// Room for this many is taken at the start, so that a loss seldom allocates.
const USUAL_STRETCHES: usize = 1024;

pub(super) struct ReceiveBuffer {
    ring: ByteRing,
    window: usize,
    delivered: u64,
    /// What the ring holds, in order. No two touch.
    held: VecDeque<Range<u64>>,
}

impl ReceiveBuffer {
    pub(super) fn new(window: usize) -> Result<Self, TryReserveError> {
        let held = VecDeque::with_capacity(USUAL_STRETCHES);
        Ok(Self { ring: ByteRing::new(window)?, window, delivered: 0, held })
    }

    /// The bytes that have been passed on.
    pub(super) fn delivered(&self) -> u64 {
        self.delivered
    }

    /// Whether the next byte is here, and has not been taken.
    pub(super) fn is_stalled(&self) -> bool {
        self.held.front().is_some_and(|held| held.start == self.delivered)
    }

    /// Takes a payload, and says whether it could. Bytes that are next go straight to `deliver`, which
    /// returns how many it took.
    pub(super) fn insert(
        &mut self,
        offset: u64,
        payload: &[u8],
        deliver: impl FnOnce(&[u8]) -> Result<usize, Failure>,
    ) -> Result<bool, Failure> {
        let end = offset + payload.len() as u64;
        if payload.is_empty() || end <= self.delivered {
            return Ok(true);
        }
        ensure(end <= self.delivered + self.window as u64, Violation::BeyondWindow)?;
        let from = |start: u64| &payload[(start - offset) as usize..];
        if offset <= self.delivered {
            let taken = deliver(from(self.delivered))?;
            self.advance(taken);
        } else if self.held.len() >= MOST_STRETCHES {
            return Ok(false);
        }
        let start = offset.max(self.delivered);
        if start < end {
            self.ring.write(start, from(start), <[u8]>::copy_from_slice);
            self.hold(start..end);
        }
        Ok(true)
    }

    /// Passes on up to `most` bytes that were waiting.
    pub(super) fn drain(
        &mut self,
        mut most: usize,
        mut deliver: impl FnMut(&[u8]) -> Result<usize, Failure>,
    ) -> Result<(), Failure> {
        while most > 0 && self.is_stalled() {
            let ready = (self.held[0].end - self.delivered) as usize;
            let piece = self.ring.piece(self.delivered, ready.min(most));
            let offered = piece.len();
            let taken = deliver(piece)?;
            self.advance(taken);
            most = if taken < offered { 0 } else { most - taken };
        }
        Ok(())
    }

    fn advance(&mut self, len: usize) {
        self.delivered += len as u64;
        while self.held.pop_front_if(|held| held.end <= self.delivered).is_some() {}
        if let Some(first) = self.held.front_mut() {
            first.start = first.start.max(self.delivered);
        }
    }

    fn hold(&mut self, mut range: Range<u64>) {
        let first = self.held.partition_point(|held| held.end < range.start);
        let after = self.held.partition_point(|held| held.start <= range.end);
        for touching in self.held.drain(first..after) {
            range = range.start.min(touching.start)..range.end.max(touching.end);
        }
        self.held.insert(first, range);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_pieces_in_any_order_give_the_stream_once() {
        let stream: Vec<u8> = (0..40).collect();
        let mut buffer = ReceiveBuffer::new(16).unwrap();
        let mut out = Vec::new();
        for (piece, most) in [
            (8..12, 99),
            (14..16, 99),
            (10..15, 99),
            (0..9, 3),
            (0..2, 99),
            (20..30, 99),
            (15..21, 0),
            (30..31, 99),
            (29..40, 99),
        ] {
            let mut deliver = |bytes: &[u8]| {
                out.extend_from_slice(&bytes[..bytes.len().min(most)]);
                Ok(bytes.len().min(most))
            };
            assert_eq!(buffer.insert(piece.start as u64, &stream[piece], &mut deliver), Ok(true));
            buffer.drain(99, deliver).unwrap();
        }
        assert_eq!((out, buffer.held.len()), (stream, 0));
    }

    #[test]
    fn the_window_and_the_number_of_stretches_are_limits() {
        let mut buffer = ReceiveBuffer::new(1 << 20).unwrap();
        let mut insert = |offset| buffer.insert(offset, &[0], |_| Ok(1));
        assert_eq!(insert((1 << 20) - 1), Ok(true));
        assert_eq!(insert(1 << 20), Err(Violation::BeyondWindow.into()));
        assert!((1..MOST_STRETCHES as u64).all(|index| insert(2 * index) == Ok(true)));
        assert_eq!([insert(500_000), insert(0)], [Ok(false), Ok(true)]);
    }
}
