//! What a path's receiver has learnt that the sender at its own end needs: which packets to
//! acknowledge, and what the other end has acknowledged.

use std::collections::VecDeque;
use std::time::Duration;

use super::packet::{Ack, BITMAP_BYTES, LONGEST_HELD, PacketHeader};

/// A packet that has been overtaken by this many is too old to tell from a duplicate.
const SEEN: u64 = 1 << 16;
/// A packet is acknowledged in this many ticks, since acknowledgements get lost too.
const REPEATS: usize = 8;
/// The most acknowledgements that wait for the sender. Past it the oldest is dropped.
pub(super) const WAITING_ACKS: usize = 64;

/// It lasts for one connection. A receiver and a sender share it.
pub struct Feedback {
    /// A bit for each of the latest packet numbers.
    seen: Vec<u64>,
    /// One more than the highest number, and when that packet arrived.
    next: u64,
    arrived: Duration,
    received: u64,
    /// The datagrams that this end's own socket had no room for. It wraps.
    dropped: u32,
    /// The lowest number that came before each of the latest ticks, the present one first.
    news: [u64; REPEATS],
    pub(super) delivered: u64,
    /// Whether the highest packet asked for the low rate.
    pub(super) is_low: bool,
    /// The other end's acknowledgements, each with the time at which it arrived.
    pub(super) acks: VecDeque<(Ack, Duration)>,
    /// What the latest of those said, in short.
    latest_ack: (u64, u32, u64),
}

impl Default for Feedback {
    fn default() -> Self {
        Self {
            seen: vec![0; (SEEN / 64) as usize],
            next: 0,
            arrived: Duration::ZERO,
            received: 0,
            dropped: 0,
            news: [u64::MAX; REPEATS],
            delivered: 0,
            is_low: false,
            acks: VecDeque::with_capacity(WAITING_ACKS),
            latest_ack: (0, 0, 0),
        }
    }
}

impl Feedback {
    /// Notes a verified packet, unless it is a duplicate. `dropped` is the socket's count of drops.
    /// Those are reported as received, since a busy program can cause them and must not move the rate.
    pub(super) fn note(
        &mut self,
        number: u64,
        header: &PacketHeader,
        arrived: Duration,
        dropped: u32,
    ) {
        if number + SEEN < self.next || self.has(number) {
            return;
        }
        if number >= self.next {
            (self.next.max(number.saturating_sub(SEEN))..number).for_each(|it| self.set(it, false));
            self.next = number + 1;
            self.arrived = arrived;
            self.is_low = header.is_low;
        }
        self.set(number, true);
        self.received += 1;
        self.dropped = dropped;
        self.news[0] = self.news[0].min(number);
        let ack = &header.ack;
        let gist = (ack.next, ack.received, ack.delivered);
        if std::mem::replace(&mut self.latest_ack, gist) != gist {
            if self.acks.len() == WAITING_ACKS {
                self.acks.pop_front();
            }
            self.acks.push_back((ack.clone(), arrived));
        }
    }

    /// The acknowledgement for a tick that is sent at about `now`.
    pub(super) fn ack(&mut self, now: Duration) -> Ack {
        let lowest = self.news.into_iter().fold(self.next, u64::min);
        self.news.rotate_right(1);
        self.news[0] = u64::MAX;
        let len = (self.next - lowest).div_ceil(8).clamp(1, BITMAP_BYTES as u64);
        let has = |back: u64| self.next.checked_sub(back + 1).is_some_and(|it| self.has(it));
        let byte = |index: u64| (0..8).map(|bit| u8::from(has(8 * index + bit)) << bit).sum();
        Ack {
            next: self.next,
            received: (self.received as u32).wrapping_add(self.dropped),
            arrived: self.arrived.as_micros() as u32,
            held: now.saturating_sub(self.arrived).as_micros().min(LONGEST_HELD.into()) as u32,
            delivered: self.delivered,
            bitmap: (0..len).map(byte).collect(),
        }
    }

    fn has(&self, number: u64) -> bool {
        number < self.next && self.seen[(number % SEEN / 64) as usize] >> (number % 64) & 1 == 1
    }

    fn set(&mut self, number: u64, is_seen: bool) {
        let word = &mut self.seen[(number % SEEN / 64) as usize];
        *word = *word & !(1 << (number % 64)) | u64::from(is_seen) << (number % 64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn note(feedback: &mut Feedback, numbers: &[u64], dropped: u32) -> Ack {
        for &number in numbers {
            feedback.note(number, &PacketHeader::default(), Duration::from_micros(number), dropped);
        }
        feedback.ack(Duration::from_millis(1))
    }

    #[test]
    fn a_late_packet_is_acknowledged_and_a_duplicate_is_not_counted() {
        let mut feedback = Feedback::default();
        let ack = note(&mut feedback, &[0, 2, 2, 100], 0);
        assert_eq!((ack.next, ack.received, ack.arrived, ack.held), (101, 3, 100, 900));
        assert_eq!([0, 1, 2, 99, 100].map(|it| ack.has(it)), [true, false, true, false, true]);
        let lens = [(); REPEATS].map(|()| note(&mut feedback, &[], 0).bitmap.len());
        assert_eq!(lens, [13, 13, 13, 13, 13, 13, 13, 1]);
        let ack = note(&mut feedback, &[1, 0], 0);
        assert!(ack.has(1) && ack.received == 4 && ack.arrived == 100);
    }

    #[test]
    fn drops_in_our_own_socket_are_repaired_but_do_not_count_as_loss() {
        let ack = note(&mut Feedback::default(), &[0, 10], 9);
        assert!(ack.received == 11 && !ack.has(5));
    }

    #[test]
    fn a_number_is_not_mistaken_for_one_that_shares_its_bit() {
        let mut feedback = Feedback::default();
        let ack = note(&mut feedback, &[5, SEEN + 6, 5, SEEN + 5], 0);
        assert!(ack.received == 3 && ack.has(SEEN + 5) && !ack.has(SEEN + 4));
    }
}
