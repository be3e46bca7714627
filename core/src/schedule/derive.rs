//! Makes a schedule from the one thing that a user chooses: a rate.

use std::time::Duration;

use super::lanes::{Lane, Schedule, WINDOWS};
use crate::limits::DATA_CONNECTIONS;
use crate::params::Mode;
use crate::rate::{Rate, Rates};

/// To another machine, a session sends at most this each way unless it is told to, since traffic costs money.
pub const DEFAULT_CEILING: Rate = Rate::megabits(100);
/// The same with a server of its own on a real GPU.
pub const LOCAL_CEILING: Rate = Rate::megabits(10_000);

pub(super) const OPENING: Duration = Duration::from_millis(200);
/// A lane's window covers this time, as far as `WINDOW_BYTES` allow. Credit has to cross the network,
/// and waits for every repair on its way.
const WINDOW_TIME: Duration = Duration::from_secs(1);
const WINDOW_BYTES: u64 = 64 << 20;
const COMMAND_WINDOW_BYTES: u64 = 32 << 20;
/// Larger records of commands would take a tick too long to read.
const COMMAND_RECORDS: (u64, u64) = (4 << 10, 16 << 10);
/// Each record of data takes a launch, and 50 bytes of the wire.
const DATA_RECORDS: (u64, u64) = (16 << 10, 4 << 20);
/// What one data channel is given of the rate, so that a thread can keep up with it.
const CHANNEL_RATE: Rate = Rate::megabits(4000);
const PEER_RECORD: u32 = 64 << 10;

/// How often the worker turns to the GPU. A wait takes about two of its ticks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tempo {
    /// Every 100 us, for a bus without padding. The tick is then only the wire's.
    Direct,
    /// Every 160 us, which leaves time only for records that the worker does not copy itself.
    Brisk,
    /// Every 200 us, which keeps a core of the server busy.
    Quick,
    /// Every 400 us, which takes about half a core, for machines that have none to spare.
    Slow,
}

impl Tempo {
    /// One that is shorter than [`Quick`](Self::Quick), if these rates suit it. Such rates are for near
    /// links, where ticks make up most of a wait. It takes more of the clock's cores.
    pub fn for_near_link(mode: Mode, rates: Rates) -> Option<Self> {
        let slowest = rates.up.min(rates.down);
        match mode {
            Mode::Wire => (slowest >= Rate::megabits(2000)).then_some(Self::Direct),
            _ => (mode.pads_bus() && slowest >= Rate::megabits(6000)).then_some(Self::Brisk),
        }
    }
}

impl Schedule {
    /// One in which any lane of any GPU can take all of these rates.
    pub fn derive(rates: Rates, tempo: Tempo) -> Self {
        let fastest = rates.up.max(rates.down);
        let (interval, launches) = match tempo {
            Tempo::Direct => (Duration::from_micros(100), 8),
            Tempo::Brisk => (Duration::from_micros(160), 16),
            // The smallest records leave time for more launches.
            Tempo::Quick if fastest <= Rate::megabits(500) => (Duration::from_micros(200), 21),
            Tempo::Quick => (Duration::from_micros(200), 16),
            Tempo::Slow => (Duration::from_micros(400), 12),
        };
        // A fifth to spare lets a lane make up for a tick that it has missed.
        let record = |rate: Rate, (least, most): (u64, u64)| {
            (rate.bytes_in(interval) * 6 / 5).next_multiple_of(4 << 10).clamp(least, most)
        };
        let lane = |record: u64, window: u64| Lane {
            interval,
            record: record as u32,
            window: window.clamp(64, (*WINDOWS.end()).into()) as u32,
        };
        let data = |rate: Rate| {
            let record = record(rate, DATA_RECORDS);
            lane(record, rate.bytes_in(WINDOW_TIME).min(WINDOW_BYTES) / record)
        };
        let command_record = record(rates.up, COMMAND_RECORDS);
        let ticks = (WINDOW_TIME.as_nanos() / interval.as_nanos()) as u64;
        let up = data(rates.up);
        Self {
            commands: lane(command_record, ticks.min(COMMAND_WINDOW_BYTES / command_record)),
            up,
            down: data(rates.down),
            peers: Lane { interval: 2 * interval, record: up.record.max(PEER_RECORD), window: 128 },
            launches,
            connections: fastest.0.div_ceil(CHANNEL_RATE.0).clamp(1, DATA_CONNECTIONS.into()) as u8,
            opening: OPENING,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rate_gives_a_valid_schedule_whose_data_lanes_outrun_the_wire() {
        let rates = || std::iter::successors(Some(Rate::LEAST), |it| Some(Rate(it.0 * 2)));
        let rates = || rates().take_while(|&rate| rate < Rate::MOST).chain([Rate::MOST]);
        for tempo in [Tempo::Direct, Tempo::Brisk, Tempo::Quick, Tempo::Slow] {
            for rates in rates().flat_map(|up| rates().map(move |down| Rates { up, down })) {
                let schedule = Schedule::derive(rates, tempo);
                assert_eq!(schedule.check(), Ok(()), "{rates:?}");
                for (lane, rate) in [(schedule.up, rates.up), (schedule.down, rates.down)] {
                    let carried = Rate::of(lane.record.into(), lane.interval);
                    assert!(carried >= rate.min(Rate::megabits(30_000)), "{rates:?}");
                }
            }
        }
    }

    #[test]
    fn by_default_a_short_read_leaves_with_its_report_and_code_can_take_the_whole_rate() {
        for tempo in [Tempo::Quick, Tempo::Slow] {
            let schedule = Schedule::derive(Rates::both(DEFAULT_CEILING), tempo);
            let Lane { record, interval, .. } = schedule.commands;
            assert!(schedule.is_in_step() && Rate::of(record.into(), interval) > DEFAULT_CEILING);
        }
    }
}
