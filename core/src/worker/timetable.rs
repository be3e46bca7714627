//! The times at which the worker touches the GPU. They follow from the parameters alone.

use std::time::Duration;

use super::rings::data_channels;
use crate::device::Direction;
use crate::params::{Connection, Flow, SessionParams, TickSchedule};

/// One piece of the worker's work, with a few calls on the driver. An index names a data channel:
/// the client's connections come first, and then the peer channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Task {
    /// Seals a copy of the status block.
    SealStatus,
    /// Brings that copy to the host.
    DmaStatus,
    /// Reads the status block, and tells the client.
    Report,
    /// Reads new commands, and plans the batch.
    Plan,
    /// Makes one submission of the batch.
    Submit,
    /// Takes a record from its ring to the GPU.
    DmaUp(usize),
    /// Opens that record into a slot.
    OpenUp(usize),
    /// Seals a record from a slot.
    SealDown(usize),
    /// Brings that record to the host.
    DmaDown(usize),
    /// Puts it in its ring.
    SendDown(usize),
    /// Starts to move a page of the arena.
    MovePage,
}

/// Work on the CPU with which a task ends, after its last call on the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CpuStep {
    /// Reading the status block and writing a report.
    Report,
    /// Planning a batch.
    Plan,
    /// Handing a record down to its ring or its copy thread.
    Send,
    /// Making the filler for the next record up.
    RenewFiller,
}

pub(super) struct Timetable {
    /// Of tasks that are due together, that of the earlier series goes first.
    all_series: Vec<Series>,
    /// The series with the next task.
    chosen: usize,
}

/// Tasks that repeat in each period of one flow.
struct Series {
    ticks: TickSchedule,
    /// Each with its time within the period, in that order.
    tasks: Vec<(Duration, Task)>,
    /// The present period, and the index of its next task.
    tick: u64,
    next: usize,
}

impl Timetable {
    /// Starts with the first whole periods after the opening phase.
    pub(super) fn new(params: &SessionParams) -> Self {
        let schedule = &params.schedule;
        let mut all_series = Vec::new();
        let mut add = |ticks, tasks| all_series.push(Series::new(ticks, tasks, schedule.opening));
        let steps = |flow: Flow, tasks: &[Task], first: u32| -> Vec<_> {
            tasks
                .iter()
                .zip(first..)
                .map(|(&task, step)| (flow.stage_budget() * step, task))
                .collect()
        };
        let reports = params.flow(Connection::Commands, Direction::Down);
        add(
            reports.ticks(0),
            steps(reports, &[Task::SealStatus, Task::DmaStatus, Task::Report], 0),
        );
        for (i, connection) in data_channels(params).enumerate() {
            let up = params.flow(connection, Direction::Up);
            let down = params.flow(connection, Direction::Down);
            // A record has two stages in which to reach the worker. The client sends at the start
            // of the period, and another GPU two stages into it.
            let arrives = if matches!(connection, Connection::PeerData(_)) { 4 } else { 2 };
            let tasks = [Task::SealDown(i), Task::DmaDown(i), Task::SendDown(i)];
            add(down.ticks(0), steps(down, &tasks, 0));
            let mut ticks = up.ticks(0);
            if schedule.is_in_step() && up.ticks(0).period == down.ticks(0).period {
                // Opening a record would slow the seals down, so it is put off until they are over.
                let opens = ticks.first + up.stage_budget() * (arrives + 1);
                let first = reports.ticks(0).first + down.stage_budget();
                let sealed = TickSchedule { first, ..reports.ticks(0) };
                ticks.first += sealed.tick(sealed.index_from(opens)) - opens;
            }
            add(ticks, steps(up, &[Task::DmaUp(i), Task::OpenUp(i)], arrives));
        }
        let ticks = params.plans();
        let submit = |index| (reports.stage_budget() + params.spacing() * index, Task::Submit);
        let batch = (0..schedule.launches).map(submit);
        add(ticks, [(Duration::ZERO, Task::Plan)].into_iter().chain(batch).collect());
        // Moving a page can hold up other calls on the driver, for a time that differs from page to
        // page. So it starts where the other tasks leave the longest pause.
        let period = params.move_interval();
        let first = early_in_longest_pause(&all_series, ticks.first, period);
        let ticks = TickSchedule { first, period };
        all_series.push(Series::new(
            ticks,
            vec![(Duration::ZERO, Task::MovePage)],
            schedule.opening,
        ));
        let mut timetable = Self { all_series, chosen: 0 };
        timetable.choose(Duration::ZERO);
        timetable
    }

    /// When the next task is due.
    pub(super) fn due(&self) -> Duration {
        self.all_series[self.chosen].due()
    }

    /// Chooses the next task for a worker that is busy until `free`, and returns the work on the
    /// CPU with which that task ends. `free` must follow from the schedule alone.
    ///
    /// The task that is due first goes first, with one exception. A late step of a pipeline can
    /// cost a record its tick, so the batch gives way to such steps, by up to half its period.
    pub(super) fn choose(&mut self, free: Duration) -> Option<CpuStep> {
        let turn = |(_, series): &(usize, &Series)| match series.task() {
            Task::Plan | Task::Submit => {
                free.clamp(series.due(), series.due() + series.ticks.period / 2)
            }
            _ => series.due(),
        };
        let (chosen, series) = self.all_series.iter().enumerate().min_by_key(turn)?;
        self.chosen = chosen;
        match series.task() {
            Task::Report => Some(CpuStep::Report),
            Task::Plan => Some(CpuStep::Plan),
            Task::SendDown(_) => Some(CpuStep::Send),
            Task::DmaUp(_) => Some(CpuStep::RenewFiller),
            _ => None,
        }
    }

    /// Takes the next task, if it is due. After a stall, whole periods are left out: catching up
    /// would give the GPU no time between the steps of a record.
    pub(super) fn pop(&mut self, now: Duration) -> Option<Task> {
        let series =
            Some(&mut self.all_series[self.chosen]).filter(|series| series.due() <= now)?;
        let task = series.task();
        series.next = (series.next + 1) % series.tasks.len();
        if series.next == 0 {
            let latest_start = now.saturating_sub(series.ticks.period + series.tasks[0].0);
            series.tick = (series.tick + 1).max(series.ticks.index_from(latest_start));
        }
        self.choose(Duration::ZERO);
        Some(task)
    }
}

/// A time early in the longest pause between tasks, within a period that begins at `start`.
fn early_in_longest_pause(all_series: &[Series], start: Duration, period: Duration) -> Duration {
    let mut times = vec![period];
    for Series { ticks, tasks, .. } in all_series {
        for &(offset, _) in tasks {
            let ticks = TickSchedule { first: ticks.first + offset, ..*ticks };
            let indices = ticks.index_from(start + period)..ticks.index_from(start + 2 * period);
            times.extend(indices.map(|tick| ticks.tick(tick) - start - period));
        }
    }
    times.sort_unstable();
    let pauses = times.array_windows().map(|&[last, next]| (next - last, last));
    let (pause, last) = pauses.max().unwrap_or_default();
    start + last + pause / 8
}

impl Series {
    fn new(ticks: TickSchedule, tasks: Vec<(Duration, Task)>, opening: Duration) -> Self {
        Self { ticks, tasks, tick: ticks.index_from(opening), next: 0 }
    }

    fn task(&self) -> Task {
        self.tasks[self.next].1
    }

    fn due(&self) -> Duration {
        self.ticks.tick(self.tick) + self.tasks[self.next].0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_the_wan_schedule_no_call_follows_a_move_closely() {
        let schedule = crate::schedule::Schedule::preset("wan").unwrap();
        let mut timetable = Timetable::new(&SessionParams { schedule, ..SessionParams::default() });
        let mut pauses = Vec::new();
        while pauses.len() < 20 {
            let now = timetable.due();
            if timetable.pop(now) == Some(Task::MovePage) {
                pauses.push(timetable.due() - now);
            }
        }
        assert!(pauses.iter().all(|&pause| pause > Duration::from_micros(500)), "{pauses:?}");
    }
}
