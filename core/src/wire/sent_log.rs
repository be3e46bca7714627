//! The packets that are in flight on one connection. It says which were lost, measures the network for
//! the rate's sake, and notices when nothing gets through.
//!
//! Every packet is logged and acknowledged alike, whatever it holds.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::packet::Ack;
use crate::failure::{Failure, Violation, ensure};
use crate::link::CutReason;
use crate::rate::Sample;

/// A path is cut when no packet has been newly acknowledged for this long.
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// So is one whose acknowledgements are this old. Otherwise a relay could hold the GPU long after its
/// client had gone, by doling out old packets.
const DELAY_LIMIT: Duration = Duration::from_secs(30);
/// A packet is lost when one that was sent this much later has arrived. The time grows whenever a packet
/// proves to have been only overtaken.
const REORDERING: Range<Duration> = Duration::from_millis(1)..Duration::from_millis(250);
/// Each loss takes one part in this many off it again.
const REORDERING_DECAY: u32 = 256;
/// The latest losses that are remembered for that.
const REMEMBERED: usize = 256;

pub(super) struct SentLog {
    in_flight: VecDeque<Sent>,
    /// The number of the first of those.
    first: u64,
    /// How many of the last have been sealed, and have yet to leave.
    unsent: usize,
    sent_bytes: u64,
    /// The highest packet that has been acknowledged, and when that was learnt.
    newest: Option<Sample>,
    heard: Duration,
    reordering: Duration,
    lately_lost: VecDeque<(u64, Duration)>,
    pub(super) lost: u64,
}

struct Sent {
    time: Duration,
    /// The wire's bytes up to and with it.
    sent_bytes: u64,
    /// What must be sent again if it is lost.
    content: Range<u64>,
    is_acknowledged: bool,
}

impl SentLog {
    /// For a connection that starts now, with room for so many packets in flight.
    pub(super) fn new(now: Duration, usual: usize) -> Self {
        Self {
            in_flight: VecDeque::with_capacity(usual),
            first: 0,
            unsent: 0,
            sent_bytes: 0,
            newest: None,
            heard: now,
            reordering: REORDERING.start,
            lately_lost: VecDeque::with_capacity(REMEMBERED),
            lost: 0,
        }
    }

    /// What was last measured.
    pub(super) fn newest(&self) -> Option<&Sample> {
        self.newest.as_ref()
    }

    /// The wire's bytes so far.
    pub(super) fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    pub(super) fn on_sealed(&mut self, on_wire: u64, content: Range<u64>) {
        self.sent_bytes += on_wire;
        self.unsent += 1;
        let sent_bytes = self.sent_bytes;
        let time = Duration::ZERO;
        self.in_flight.push_back(Sent { time, sent_bytes, content, is_acknowledged: false });
    }

    /// Notes when the sealed packets really left. Were their tick taken for that, a sender that a busy
    /// program held up would look like a queue, and move the rate.
    pub(super) fn on_sent(&mut self, time: Duration) {
        let unsent = std::mem::take(&mut self.unsent);
        self.in_flight.iter_mut().rev().take(unsent).for_each(|sent| sent.time = time);
    }

    /// Takes an acknowledgement, and calls `on_lost` with the content of each packet that is now
    /// known to be lost. Returns a new measurement, if it gives one.
    pub(super) fn on_ack(
        &mut self,
        ack: &Ack,
        arrived: Duration,
        mut on_lost: impl FnMut(Range<u64>),
    ) -> Result<Option<Sample>, Failure> {
        let end = self.first + (self.in_flight.len() - self.unsent) as u64;
        ensure(ack.next <= end, Violation::AcknowledgedUnsent)?;
        let sample = self.measure(ack, arrived);
        if sample.is_some() {
            self.newest = sample;
            self.heard = self.heard.max(arrived);
        }
        let Some(newest) = self.newest else { return Ok(None) };
        for number in ack.first().max(self.first)..ack.next {
            self.in_flight[(number - self.first) as usize].is_acknowledged |= ack.has(number);
        }
        self.revive(ack, newest.sent);
        let is_settled = |sent: &mut Sent| sent.is_acknowledged;
        loop {
            let overdue = |sent: &mut Sent| sent.time + self.reordering < newest.sent;
            if self.in_flight.pop_front_if(is_settled).is_none() {
                let is_passed = self.first < newest.number;
                let Some(lost) = self.in_flight.pop_front_if(|it| is_passed && overdue(it)) else {
                    return Ok(sample);
                };
                self.note_loss(lost.time);
                on_lost(lost.content);
            }
            self.first += 1;
        }
    }

    /// Fails if the path carries nothing, one way or the other. A process that wakes from a long
    /// suspension finds that too, and resumes.
    pub(super) fn check(&self, now: Duration) -> Result<(), CutReason> {
        if now > self.heard + SILENCE_LIMIT {
            Err(CutReason::Silence(SILENCE_LIMIT))
        } else if self.newest.is_some_and(|newest| now > newest.sent + DELAY_LIMIT) {
            Err(CutReason::Delay(DELAY_LIMIT))
        } else {
            Ok(())
        }
    }

    fn measure(&self, ack: &Ack, arrived: Duration) -> Option<Sample> {
        let number = ack.next.checked_sub(1)?;
        let sent = self.in_flight.get(number.checked_sub(self.first)? as usize)?;
        let (before_arrived, before_received) = match self.newest {
            Some(newest) if newest.number >= number => return None,
            Some(newest) => (newest.arrived.as_micros() as u64, newest.received),
            // Any origin will do, and this one leaves room below it.
            None => (1 << 32 | u64::from(ack.arrived), 0),
        };
        let held = Duration::from_micros(ack.held.into());
        Some(Sample {
            number,
            sent: sent.time,
            sent_bytes: sent.sent_bytes,
            arrived: Duration::from_micros(unwrap(ack.arrived, before_arrived)),
            received: unwrap(ack.received, before_received),
            round_trip: arrived.saturating_sub(sent.time + held),
        })
    }

    /// Looks for packets that were taken for lost, and have come after all.
    fn revive(&mut self, ack: &Ack, newest_sent: Duration) {
        let mut index = self.lately_lost.partition_point(|&(number, _)| number < ack.first());
        while let Some(&(number, sent)) = self.lately_lost.get(index) {
            if !ack.has(number) {
                index += 1;
                continue;
            }
            self.lately_lost.remove(index);
            self.lost -= 1;
            let overtaken_by = newest_sent.saturating_sub(sent);
            self.reordering =
                self.reordering.max(overtaken_by + overtaken_by / 4).min(REORDERING.end);
        }
    }

    fn note_loss(&mut self, sent: Duration) {
        if self.lately_lost.len() == REMEMBERED {
            self.lately_lost.pop_front();
        }
        self.lately_lost.push_back((self.first, sent));
        self.lost += 1;
        self.reordering =
            REORDERING.start.max(self.reordering - self.reordering / REORDERING_DECAY);
    }
}

/// The number nearest to `near` that ends in these bits.
fn unwrap(low: u32, near: u64) -> u64 {
    near.saturating_add_signed((low.wrapping_sub(near as u32) as i32).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// A packet each millisecond, whose content is the byte at its number.
    fn log(count: u64) -> SentLog {
        let mut log = SentLog::new(Duration::ZERO, 0);
        for number in 0..count {
            log.on_sealed(1000, number..number + 1);
            log.on_sent(ms(number));
        }
        log
    }

    fn ack(next: u64, missing: &[u64]) -> Ack {
        let has = |back: u64| back < next && !missing.contains(&(next - 1 - back));
        let byte = |index: u64| (0..8).map(|bit| u8::from(has(8 * index + bit)) << bit).sum();
        Ack { next, bitmap: (0..8).map(byte).collect(), ..Ack::default() }
    }

    fn losses(log: &mut SentLog, next: u64, missing: &[u64]) -> Vec<u64> {
        let mut lost = Vec::new();
        log.on_ack(&ack(next, missing), ms(next), |content| lost.push(content.start)).unwrap();
        lost
    }

    #[test]
    fn a_packet_that_was_only_overtaken_makes_it_wait_longer() {
        let mut log = log(60);
        assert_eq!(losses(&mut log, 4, &[2]).len(), 0);
        assert_eq!(losses(&mut log, 5, &[2]), [2]);
        assert_eq!((losses(&mut log, 11, &[]), log.lost), (vec![], 0));
        assert_eq!(losses(&mut log, 31, &[20]).len(), 0);
        assert_eq!((losses(&mut log, 32, &[20]), log.lost), (vec![20], 1));
    }

    #[test]
    fn the_delay_of_an_acknowledgement_is_taken_off_and_counters_may_wrap() {
        let mut log = log(9);
        let mut measure = |next, arrived, at| {
            let ack = Ack { arrived, held: 3000, received: next as u32, ..ack(next, &[]) };
            log.on_ack(&ack, ms(at), |_| {}).unwrap()
        };
        let first = measure(3, u32::MAX - 999, 20).unwrap();
        let second = measure(6, 2000, 24).unwrap();
        assert_eq!((first.round_trip, second.round_trip), (ms(15), ms(16)));
        assert_eq!((second.arrived - first.arrived, second.sent_bytes), (ms(3), 6000));
        assert!(measure(5, 0, 30).is_none());
        let unsent = log.on_ack(&ack(10, &[]), ms(40), |_| {});
        assert_eq!(unsent.err(), Some(Violation::AcknowledgedUnsent.into()));
    }

    #[test]
    fn old_acknowledgements_keep_a_path_alive_only_for_a_while() {
        let mut log = log(20);
        for next in 1..=7 {
            log.on_ack(&ack(next, &[]), ms(4000 * next), |_| {}).unwrap();
            assert_eq!(log.check(ms(4000 * next + 2000)), Ok(()));
        }
        assert_eq!(log.check(ms(30_007)), Err(CutReason::Delay(DELAY_LIMIT)));
        assert_eq!(log.check(ms(33_001)), Err(CutReason::Silence(SILENCE_LIMIT)));
    }
}
