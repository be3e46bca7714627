//! Decides when packets are sent, how many, and when the work on them starts.
//!
//! In a padded mode the answer follows from the ticks and the rate alone. The pacer is never told
//! what a packet holds.

use std::time::Duration;

use crate::params::TickSchedule;
use crate::schedule::SHORT_INTERVAL;

/// The last part of the wait for a tick is a spin of up to this long. A core wakes from sleep sooner
/// when its neighbours are busy, and that would show the program's load.
const FINAL_SPIN: Duration = Duration::from_micros(100);
/// A sender wakes at least this long before its tick, so that waking late does not delay its work.
const LEAST_AWAKE: Duration = Duration::from_micros(60);
/// What a lead allows beyond the time to copy and seal a tick's bytes.
const SLACK: Duration = Duration::from_micros(200);
/// The same on short ticks, where threads and caches stay warm.
const LOW_LATENCY_SLACK: Duration = Duration::from_micros(20);
/// Datagrams are half as fast, since each has a header and a seal of its own.
const SEALED_BYTES_PER_NANO: u64 = 2;
/// A path that resumes leaves this long before its first tick, for its thread to start.
const RESUME_DELAY: Duration = Duration::from_millis(25);
/// A sender that has been held up catches up with this much, and leaves out the ticks before.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(1);

/// What the driver of a [`Sender`](super::Sender) must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendStep {
    /// Sleep for this long, and poll again.
    Sleep(Duration),
    /// Fill, seal and send a tick's packets at these times, and poll again.
    Send(TickTimes),
    /// The last packet has been sent.
    Finished,
}

/// The times of the work on one tick.
///
/// All but `due` count back from `due`, since the first tick is started before the session is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TickTimes {
    /// When its packets are to be sent, from the session's start.
    pub due: Duration,
    /// The wait before they are filled and sealed.
    pub before_seal: Wait,
    /// Content that cannot be had this long before `due` waits for another tick.
    pub content_cutoff: Duration,
    /// The wait before they are sent.
    pub before_send: Wait,
}

/// A sleep and then a spin. Each ends this long before a tick, or at once if that is past.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// The end of the sleep.
    pub sleep_until: Duration,
    /// The end of the spin.
    pub spin_until: Duration,
}

/// Spaces packets evenly at a rate, and sends each at the first tick that is not before its time.
pub(super) struct Pacer {
    ticks: TickSchedule,
    lead: Duration,
    /// The time of the latest packet, or of the tick before the first. Both are one period late, so
    /// that neither is ever negative.
    latest: Duration,
    /// The index of the first tick that is unused.
    tick: u64,
}

/// How long before a tick the work on so many bytes starts. A short `cadence` asks for low latency.
pub(super) fn lead(
    period: Duration,
    cadence: Duration,
    bytes: u64,
    as_datagrams: bool,
) -> Duration {
    let nanos = if as_datagrams { bytes } else { bytes / SEALED_BYTES_PER_NANO };
    let work = Duration::from_nanos(nanos);
    match cadence <= SHORT_INTERVAL {
        true => (LOW_LATENCY_SLACK + work).min(period * 3 / 4),
        false => (SLACK + work).min(period / 2),
    }
}

impl Pacer {
    pub(super) fn new(ticks: TickSchedule, lead: Duration) -> Self {
        Self { ticks, lead, latest: ticks.first, tick: 0 }
    }

    /// Goes on after a cut. The ticks that were missed are never sent.
    pub(super) fn resume(&mut self, now: Duration) {
        self.skip_to(now + RESUME_DELAY);
    }

    /// The next tick that has packets, if those are `gap` apart.
    pub(super) fn due(&mut self, now: Duration, gap: Duration) -> Duration {
        if now > self.next_tick(gap) + LONGEST_CATCH_UP {
            self.skip_to(now);
        }
        self.next_tick(gap)
    }

    /// Call when the rate has fallen. A sender that TCP has held back would otherwise go on as fast as
    /// before until it had caught up, and the queue would seem to be someone else's.
    pub(super) fn leave_out_missed(&mut self, now: Duration, gap: Duration) {
        if now > self.next_tick(gap) {
            self.skip_to(now);
        }
    }

    /// Spends that tick, and returns the number of its packets.
    pub(super) fn take(&mut self, gap: Duration) -> usize {
        let due = self.next_tick(gap);
        let end = due + self.ticks.period;
        // Time that a lower rate left unused is not made up for at a higher one.
        self.latest = self.latest.max(due.saturating_sub(gap));
        let count = ((end - self.latest).as_nanos() / gap.as_nanos()) as u32;
        self.latest += gap * count;
        self.tick = self.ticks.index_from(end);
        count as usize
    }

    pub(super) fn times(&self, due: Duration) -> TickTimes {
        let lead = self.lead;
        // With a lead this short there is no time to sleep again once the packets are sealed.
        let spin = if lead <= LEAST_AWAKE { lead } else { FINAL_SPIN.min(lead / 2) };
        TickTimes {
            due,
            before_seal: Wait { sleep_until: lead.max(LEAST_AWAKE), spin_until: lead },
            content_cutoff: lead - lead.min(SLACK) / 2,
            before_send: Wait { sleep_until: spin, spin_until: Duration::ZERO },
        }
    }

    fn next_tick(&self, gap: Duration) -> Duration {
        let time = (self.latest + gap).saturating_sub(self.ticks.period);
        self.ticks.tick(self.tick.max(self.ticks.index_from(time)))
    }

    fn skip_to(&mut self, time: Duration) {
        self.tick = self.tick.max(self.ticks.index_from(time));
        self.latest = self.latest.max(self.ticks.tick(self.tick));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pacer() -> Pacer {
        let ticks = TickSchedule { first: Duration::ZERO, period: Duration::from_micros(200) };
        Pacer::new(ticks, LOW_LATENCY_SLACK)
    }

    /// The microsecond and the packets of the next tick.
    fn next(pacer: &mut Pacer, now: u64, gap: u64) -> (u128, usize) {
        let gap = Duration::from_micros(gap);
        (pacer.due(Duration::from_micros(now), gap).as_micros(), pacer.take(gap))
    }

    #[test]
    fn each_tick_has_the_packets_whose_time_has_come() {
        let sent = |gap| {
            let mut pacer = pacer();
            [(); 4].map(|()| next(&mut pacer, 0, gap))
        };
        assert_eq!(sent(100), [(0, 2), (200, 2), (400, 2), (600, 2)]);
        assert_eq!(sent(150), [(0, 1), (200, 1), (400, 2), (600, 1)]);
        assert_eq!(sent(500), [(400, 1), (800, 1), (1400, 1), (1800, 1)]);
    }

    #[test]
    fn a_change_of_rate_makes_no_burst() {
        let mut pacer = pacer();
        let sent = [10_000, 10_000, 20, 20, 1000].map(|gap| next(&mut pacer, 0, gap));
        assert_eq!(sent, [(9800, 1), (19_800, 1), (20_000, 10), (20_200, 10), (21_200, 1)]);
    }

    #[test]
    fn it_catches_up_with_a_second_and_no_more() {
        assert_eq!(next(&mut pacer(), 1_000_000, 100), (0, 2));
        assert_eq!(next(&mut pacer(), 1_000_001, 100), (1_000_200, 2));
    }
}
