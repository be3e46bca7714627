//! Measures one direction of a link with ever longer trains of packets, before a path starts.
//!
//! Each train is sent at the ceiling, and the spacing of its arrival gives the link's rate. They start
//! short, so that a slow link is never given more than it clears in a moment.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::path::{LARGEST_PACKET, SMALL_DATAGRAM_BYTES, Transport};
use crate::rate::Rate;

const FIRST_PACKETS: u64 = 16;
const GROWTH: u64 = 8;
/// The last train takes this long at the ceiling, to outlast the bursts that a link allows.
const FULL_TIME: Duration = Duration::from_millis(60);
/// No train is longer than the link was last seen to carry in this time.
const LONGEST_DRAIN: Duration = Duration::from_millis(200);
/// The longest that a server spends on sending a train.
const LONGEST_TRAIN: Duration = Duration::from_secs(2);
/// The first train is sent this often before nothing is taken to get through.
const TRIES: u8 = 3;
/// A link that delivers this many parts in ten of the ceiling is taken to carry it.
const ENOUGH: u64 = 8;
/// An arrival is cut into this many parts, and the median part gives the rate. A stall of either
/// machine then spoils one or two.
const PARTS: usize = 7;
/// Over TCP a packet is about this long at the ceiling.
const TCP_PACKET_TIME: Duration = Duration::from_micros(200);

/// Equal packets, sent evenly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Train {
    /// How many. There may be none.
    pub packets: u32,
    /// The size of each.
    pub bytes: u32,
    /// The time from one to the next.
    pub gap: Duration,
}

/// What a survey has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    /// Nothing gets through.
    Blocked,
    /// The link carries only this.
    Limited(Rate),
    /// It carries the ceiling.
    Clear,
}

/// The trains of one direction.
pub struct Survey {
    ceiling: Rate,
    on_wire: u64,
    next: Train,
    /// What the longest train so far gave.
    best: Option<Rate>,
    has_doubted: bool,
    tries: u8,
}

impl Train {
    /// Whether a server should send it: it is brief, and its packets have a size that a path could.
    pub fn is_sound(&self, transport: Transport) -> bool {
        let bytes = self.bytes as usize;
        let has_size = match transport.datagram_bytes() {
            Some(size) => bytes == size,
            None => (SMALL_DATAGRAM_BYTES..=LARGEST_PACKET).contains(&bytes),
        };
        let fastest = transport.limit(Rate::MOST).time_for(self.bytes.into());
        let slowest = Rate::LEAST.time_for(transport.on_wire(bytes) * 2);
        let most = FULL_TIME.as_nanos() / self.gap.as_nanos().max(1);
        has_size
            && (fastest..=slowest).contains(&self.gap)
            && u128::from(self.packets) <= most.max(FIRST_PACKETS.into())
            && self.gap * self.packets <= LONGEST_TRAIN
    }
}

impl Survey {
    /// Before the first train.
    pub fn new(transport: Transport, ceiling: Rate) -> Self {
        let ceiling = transport.limit(ceiling);
        let size =
            transport.size(ceiling.bytes_in(TCP_PACKET_TIME).min(LARGEST_PACKET as u64 / 16));
        let gap = ceiling.time_for(size.on_wire);
        // A low ceiling has fewer, so that its handshake stays short.
        let packets =
            (ceiling.bytes_in(LONGEST_DRAIN) / size.on_wire).clamp(4, FIRST_PACKETS) as u32;
        let next = Train { packets, bytes: size.bytes as u32, gap };
        Self { ceiling, on_wire: size.on_wire, next, best: None, has_doubted: false, tries: 1 }
    }

    /// The train to send next. It has no packets once the survey is over.
    pub fn train(&self) -> Train {
        self.next
    }

    /// Takes the [`estimate`] from that train's arrival.
    pub fn on_estimate(&mut self, rate: Option<Rate>) {
        let sent = u64::from(std::mem::take(&mut self.next.packets));
        if rate.is_none() && self.best.is_none() && sent > 0 && self.tries < TRIES {
            self.tries += 1;
            self.next.packets = sent as u32;
        }
        let Some(rate) = rate.filter(|_| sent > 0) else { return };
        let rate =
            if self.has_doubted { self.best.map_or(rate, |best| best.max(rate)) } else { rate };
        self.best = Some(rate);
        let bytes = self.ceiling.bytes_in(FULL_TIME).min(rate.bytes_in(LONGEST_DRAIN));
        let most = (FULL_TIME.as_nanos() / self.next.gap.as_nanos()) as u64;
        let longer = (bytes / self.on_wire).min(sent * GROWTH).min(most);
        if longer > sent + sent / 2 {
            self.has_doubted = false;
            self.next.packets = longer as u32;
        } else if self.finding() != Finding::Clear && longer >= sent && !self.has_doubted {
            // A busy machine can spoil one train.
            self.has_doubted = true;
            self.next.packets = sent as u32;
        }
    }

    /// What the trains so far say.
    pub fn finding(&self) -> Finding {
        match self.best {
            None => Finding::Blocked,
            Some(rate) if rate.0 / ENOUGH >= self.ceiling.0 / 10 => Finding::Clear,
            Some(rate) => Finding::Limited(rate.max(Rate::LEAST)),
        }
    }
}

/// The rate at which a train's packets arrived, given their times in order and their size on the wire.
/// There is none if fewer than two came.
pub fn estimate(arrivals: &[Duration], on_wire: u64) -> Option<Rate> {
    // The first may have passed in a burst that the link allows.
    let times = &arrivals[arrivals.len() / 4..];
    let gaps = times.len().checked_sub(1).filter(|&gaps| gaps > 0)?;
    // Packets that come in bunches need parts that are much longer than a bunch.
    let parts = if gaps < 16 * PARTS { 1 } else { PARTS };
    let part = |index: usize| {
        let first = gaps * index / parts;
        let last = gaps * (index + 1) / parts;
        Rate::of((last - first) as u64 * on_wire, times[last].saturating_sub(times[first]))
    };
    let mut rates: Vec<_> = (0..parts).map(part).collect();
    rates.sort_unstable();
    Some(rates[parts / 2].min(Rate::MOST))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CEILING: Rate = Rate::megabits(100);

    /// Surveys a link that lets `burst` packets through at any rate, and whose receiver stalls once in
    /// each train. Returns the finding, and the longest that a train took to arrive.
    fn survey(link: Rate, burst: u32, stall: Duration) -> (Finding, Duration) {
        let mut survey = Survey::new(Transport::Datagrams, CEILING);
        let mut longest = Duration::ZERO;
        while let train @ Train { packets: 1.., gap, .. } = survey.train() {
            assert!(train.is_sound(Transport::Datagrams));
            let arrives = |index: u32| {
                let time = (gap * index).max(link.time_for(1250) * index.saturating_sub(burst));
                if index > train.packets / 2 { time + stall } else { time }
            };
            let arrivals: Vec<_> = (0..train.packets).map(arrives).collect();
            longest = longest.max(arrivals[arrivals.len() - 1]);
            survey.on_estimate(estimate(&arrivals, 1250));
        }
        (survey.finding(), longest)
    }

    #[test]
    fn it_finds_the_rate_of_a_link_without_filling_its_queue_for_long() {
        for megabits in [1, 15, 60] {
            for burst in [0, 25] {
                let link = Rate::megabits(megabits);
                let (finding, longest) = survey(link, burst, Duration::ZERO);
                let is_near = |rate: Rate| rate.0.abs_diff(link.0) < link.0 / 20;
                assert!(
                    matches!(finding, Finding::Limited(it) if is_near(it)),
                    "{link}: {finding:?}"
                );
                assert!(longest < Duration::from_millis(1100), "{link}: {longest:?}");
            }
        }
    }

    #[test]
    fn a_stall_does_not_make_a_fast_link_look_slow_and_a_dead_one_is_blocked() {
        assert_eq!(survey(Rate::MOST, 0, Duration::from_millis(10)).0, Finding::Clear);
        let mut dead = Survey::new(Transport::Datagrams, CEILING);
        for _ in 0..TRIES {
            assert_eq!(dead.train().packets, 16);
            dead.on_estimate(estimate(&[], 1250));
        }
        assert_eq!((dead.finding(), dead.train().packets), (Finding::Blocked, 0));
    }

    #[test]
    fn every_survey_asks_only_for_sound_trains() {
        for transport in [Transport::Datagrams, Transport::SmallDatagrams, Transport::Tcp] {
            for ceiling in [Rate::LEAST, Rate(777_777), CEILING, Rate(3_333_333_333), Rate::MOST] {
                let mut survey = Survey::new(transport, ceiling);
                while let train @ Train { packets: 1.., .. } = survey.train() {
                    assert!(train.is_sound(transport), "{transport:?} {ceiling} {train:?}");
                    assert!(!Train { packets: u32::MAX, ..train }.is_sound(transport));
                    survey.on_estimate(Some(ceiling));
                }
            }
        }
    }
}
