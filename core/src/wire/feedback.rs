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
    /// The latest packets that have come, and those of them whose payloads were kept.
    seen: Numbers,
    kept: Numbers,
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
    /// What the latest of those said of packets, in short.
    latest_ack: (u64, u32),
    /// The most that any has said was delivered. That depends on content, so it must not decide which
    /// acknowledgements wait, and thus which measurements are dropped.
    pub(super) acknowledged: u64,
}

/// A bit for each of the latest packet numbers.
struct Numbers(Vec<u64>);

impl Default for Feedback {
    fn default() -> Self {
        Self {
            seen: Numbers::new(),
            kept: Numbers::new(),
            next: 0,
            arrived: Duration::ZERO,
            received: 0,
            dropped: 0,
            news: [u64::MAX; REPEATS],
            delivered: 0,
            is_low: false,
            acks: VecDeque::with_capacity(WAITING_ACKS),
            latest_ack: (0, 0),
            acknowledged: 0,
        }
    }
}

impl Feedback {
    /// Notes a verified packet, unless it is a duplicate. `dropped` is the socket's count of drops.
    /// Those are reported as received, since a busy program can cause them and must not move the rate.
    /// So is a packet whose payload found no room, though it is not acknowledged.
    pub(super) fn note(
        &mut self,
        number: u64,
        header: &PacketHeader,
        (arrived, dropped): (Duration, u32),
        is_kept: bool,
    ) {
        if number + SEEN < self.next || number < self.next && self.seen.has(number) {
            return;
        }
        if number >= self.next {
            for missing in self.next.max(number.saturating_sub(SEEN))..number {
                self.seen.set(missing, false);
                self.kept.set(missing, false);
            }
            self.next = number + 1;
            self.arrived = arrived;
            self.is_low = header.is_low;
        }
        self.seen.set(number, true);
        self.kept.set(number, is_kept);
        self.received += 1;
        self.dropped = dropped;
        self.news[0] = self.news[0].min(number);
        let ack = &header.ack;
        self.acknowledged = self.acknowledged.max(ack.delivered);
        let gist = (ack.next, ack.received);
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
        let has = |back: u64| self.next.checked_sub(back + 1).is_some_and(|it| self.kept.has(it));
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
}

impl Numbers {
    fn new() -> Self {
        Self(vec![0; (SEEN / 64) as usize])
    }

    fn has(&self, number: u64) -> bool {
        self.0[(number % SEEN / 64) as usize] >> (number % 64) & 1 == 1
    }

    fn set(&mut self, number: u64, is_set: bool) {
        let word = &mut self.0[(number % SEEN / 64) as usize];
        *word = *word & !(1 << (number % 64)) | u64::from(is_set) << (number % 64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn note(feedback: &mut Feedback, numbers: &[u64], dropped: u32) -> Ack {
        for &number in numbers {
            let stamp = (Duration::from_micros(number), dropped);
            feedback.note(number, &PacketHeader::default(), stamp, true);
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
    fn a_payload_that_finds_no_room_is_repaired_but_does_not_count_as_loss() {
        let ack = |is_kept| {
            let mut feedback = Feedback::default();
            for number in [0, 1, 1] {
                let stamp = (Duration::from_micros(number), 0);
                feedback.note(number, &PacketHeader::default(), stamp, is_kept || number == 0);
            }
            feedback.ack(Duration::from_millis(1))
        };
        assert!(ack(true).has(1) && !ack(false).has(1));
        assert_eq!(Ack { bitmap: ack(true).bitmap, ..ack(false) }, ack(true));
    }

    #[test]
    fn content_does_not_decide_which_acknowledgements_wait() {
        let waiting = |delivered_each: u64| {
            let mut feedback = Feedback::default();
            for number in 0..200 {
                let delivered = number * delivered_each;
                let ack = Ack { next: 1 + number / 2, delivered, ..Ack::default() };
                let header = PacketHeader { ack, ..PacketHeader::default() };
                feedback.note(number, &header, (Duration::ZERO, 0), true);
            }
            assert_eq!(feedback.acknowledged, 199 * delivered_each);
            feedback.acks.iter().map(|(ack, _)| ack.next).collect::<Vec<_>>()
        };
        assert_eq!(waiting(0), waiting(1000));
    }

    #[test]
    fn a_number_is_not_mistaken_for_one_that_shares_its_bit() {
        let mut feedback = Feedback::default();
        let ack = note(&mut feedback, &[5, SEEN + 6, 5, SEEN + 5], 0);
        assert!(ack.received == 3 && ack.has(SEEN + 5) && !ack.has(SEEN + 4));
    }
}
