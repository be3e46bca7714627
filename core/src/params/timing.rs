//! Works out each flow's sizes and times from a session's parameters.

use std::time::Duration;

use super::connection::Connection;
use super::flow::{Flow, LOW_LATENCY_SLACK, SLACK};
use super::session::SessionParams;
use super::ticks::TickSchedule;
use crate::device::Direction;
use crate::limits::QUEUES;
use crate::schedule::{Lane, SHORT_INTERVAL, Schedule};

/// A report of progress between two GPUs: the commands that each queue has completed.
pub(crate) const PROGRESS_BYTES: usize = QUEUES * size_of::<u64>();

/// From one submission of a batch to the next, where the interval allows. It is above what a
/// driver takes for any launch, so that a real one does not push back those after it.
const SPACING: Duration = Duration::from_micros(6);

/// A driver takes about 0.3 ms to move a page.
const LEAST_MOVE_INTERVAL: Duration = Duration::from_millis(10);

impl SessionParams {
    /// The records that go one way on one connection.
    pub fn flow(&self, connection: Connection, direction: Direction) -> Flow {
        let (lane, turn, turns) = self.share_of_lane(connection, direction);
        let period = lane.interval * turns;
        Flow {
            connection,
            direction,
            mode: self.mode,
            ticks: TickSchedule {
                first: lane.interval * turn + self.phase(connection, direction),
                period,
            },
            stage_budget: self.stage_budget(lane, period),
            capacity: lane.record as usize,
            window: lane.window.into(),
            epoch_records: (self.epoch_bytes / u64::from(lane.record)).max(16),
        }
    }

    /// When batches are planned. Their submissions start a stage budget later, since planning takes
    /// longer with more to plan.
    pub(crate) fn plans(&self) -> TickSchedule {
        let commands = self.flow(Connection::Commands, Direction::Up);
        commands.ticks(if commands.period() <= SHORT_INTERVAL { 1 } else { 2 })
    }

    /// The time from one submission of a batch to the next.
    pub(crate) fn spacing(&self) -> Duration {
        let Schedule { commands, launches, .. } = self.schedule;
        SPACING.min((commands.interval - self.stage_budget(commands, commands.interval)) / launches)
    }

    /// The time in which the ticks of all flows repeat, if that is at most a second.
    pub fn cycle(&self) -> Option<Duration> {
        let ways =
            |connection| [Direction::Up, Direction::Down].map(|way| self.flow(connection, way));
        let mut periods = self.connections().flat_map(ways).map(|flow| flow.period());
        periods.try_fold(Duration::from_nanos(1), |cycle, period| {
            let multiples = (1..).map(|count| cycle.max(period) * count);
            multiples
                .take_while(|&time| time <= Duration::from_secs(1))
                .find(|&time| is_multiple(time, cycle.min(period)))
        })
    }

    /// The time from one move of a page to the next. It is a whole number of command intervals, and
    /// keeps in step with the [cycle](Self::cycle) if that makes it less than three times as long.
    pub fn move_interval(&self) -> Duration {
        let tick = self.schedule.commands.interval;
        let least = LEAST_MOVE_INTERVAL.as_nanos().div_ceil(tick.as_nanos()) as u32;
        let cycle = self.cycle().unwrap_or(tick);
        let is_in_step = |&time: &Duration| is_multiple(cycle.max(time), cycle.min(time));
        (least..3 * least).map(|ticks| tick * ticks).find(is_in_step).unwrap_or(tick * least)
    }

    /// The connections of a kind take turns with the ticks of their lane. This gives the lane with
    /// one connection's part of its window, which turn is that connection's, and the number of turns.
    fn share_of_lane(&self, connection: Connection, direction: Direction) -> (Lane, u32, u32) {
        let schedule = &self.schedule;
        match connection {
            Connection::Commands => (schedule.commands, 0, 1),
            Connection::Data(turn) => {
                let lane = schedule.data(direction);
                let turns = u32::from(schedule.connections);
                (Lane { window: lane.window.div_ceil(turns), ..lane }, turn.into(), turns)
            }
            Connection::PeerData(channel) => {
                let window = self.peer_channel_credit().total() as u32;
                (Lane { window, ..schedule.peers }, channel.index() as u32, (self.gpus - 1).into())
            }
            Connection::PeerProgress(_) => {
                (Lane { record: PROGRESS_BYTES as u32, window: 1, ..schedule.commands }, 0, 1)
            }
        }
    }

    fn stage_budget(&self, Lane { interval, record, .. }: Lane, period: Duration) -> Duration {
        let is_low_latency = interval.max(self.schedule.commands.interval) <= SHORT_INTERVAL;
        let slack = if is_low_latency { LOW_LATENCY_SLACK.max(interval / 10) } else { SLACK };
        let budget = (slack + Duration::from_nanos(u64::from(record) / 4)).min(period / 4);
        // A speculative download must reach the host before the next is sealed, on whichever connection.
        let is_in_step = self.schedule.is_in_step() && interval == self.schedule.commands.interval;
        if is_in_step { budget.min(interval * 3 / 10) } else { budget }
    }

    /// How far a flow's periods are shifted. On a low-latency schedule, reports and the data that goes
    /// with them start one stage budget before the command tick, so that a batch is planned by what they
    /// show. If the batch ends long before that, they start a stage budget after it.
    fn phase(&self, connection: Connection, direction: Direction) -> Duration {
        let commands = self.schedule.commands;
        let goes_with_reports = match connection {
            Connection::Commands => true,
            Connection::Data(_) => self.schedule.is_in_step(),
            Connection::PeerData(_) | Connection::PeerProgress(_) => false,
        };
        if goes_with_reports && direction == Direction::Down && commands.interval <= SHORT_INTERVAL
        {
            let stage = self.stage_budget(commands, commands.interval);
            let early = stage * 3 + self.spacing() * self.schedule.launches;
            // The steps of an early report must be over before the next batch is planned.
            if early + stage * 3 <= commands.interval { early } else { commands.interval - stage }
        } else {
            Duration::ZERO
        }
    }
}

fn is_multiple(time: Duration, of: Duration) -> bool {
    time.as_nanos().is_multiple_of(of.as_nanos())
}
