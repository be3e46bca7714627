//! The times at which the worker touches the GPU. They follow from the parameters alone.

use std::sync::Arc;
use std::time::Duration;

use crate::device::Direction;
use crate::params::{Connection, Flow, SessionParams, TickSchedule};

/// From one submission of a batch to the next, where the interval allows. It is above what a
/// driver takes for any launch, so that a real one does not push back those after it.
const SPACING: Duration = Duration::from_micros(6);

/// One step of the pipeline. An index counts the data connections from zero, and then the peer channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Task {
    SealStatus,
    DmaStatus,
    /// Reads the status block, and tells the client.
    Report,
    /// Reads new commands, and plans the batch.
    Plan,
    /// Makes one submission of the batch.
    Submit,
    DmaUp(usize),
    StageUp(usize),
    SealDown(usize),
    DmaDown(usize),
    CollectDown(usize),
    /// Starts to move a page of the arena.
    MovePage,
}

/// Work with no call on the device, which ends a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    /// Reading the status block and writing a report.
    Report,
    /// Planning a batch.
    Plan,
    /// Passing a record down on.
    Pass,
}

pub(super) struct Timetable {
    /// Of tasks that are due together, that of the earlier entry goes first.
    entries: Vec<Entry>,
    /// The entry with the next task.
    chosen: usize,
}

/// The tasks of one flow's period, in the order of their times.
struct Entry {
    ticks: TickSchedule,
    tasks: Vec<(Duration, Task)>,
    tick: u64,
    next: usize,
}

impl Timetable {
    /// Starts with the first whole periods after the opening phase.
    pub(super) fn new(params: &SessionParams) -> Self {
        let schedule = &params.schedule;
        let mut entries = Vec::new();
        let mut add = |ticks, tasks| entries.push(Entry::new(ticks, tasks, schedule.opening));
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
        // Another GPU hands its record over two stages into the period.
        let peer_channels =
            params.peer_channels().map(|peer_channel| (Connection::PeerData(peer_channel), 4));
        let lanes =
            params.data_connections().map(|connection| (connection, 2)).chain(peer_channels);
        for (i, (connection, arrives)) in lanes.enumerate() {
            let [up, down] =
                [Direction::Up, Direction::Down].map(|way| params.flow(connection, way));
            let tasks = [Task::SealDown(i), Task::DmaDown(i), Task::CollectDown(i)];
            add(down.ticks(0), steps(down, &tasks, 0));
            let mut ticks = up.ticks(0);
            if schedule.is_in_step() && up.ticks(0).period == down.ticks(0).period {
                // The open starts once a tick's seals are over, since it would make them late.
                let opens = ticks.first + up.stage_budget() * (arrives + 1);
                let sealed = reports.ticks(1);
                ticks.first += sealed.tick(sealed.index_from(opens)) - opens;
            }
            add(ticks, steps(up, &[Task::DmaUp(i), Task::StageUp(i)], arrives));
        }
        // Planning takes longer with more to plan, so the batch starts a while after it.
        let ticks = reports.ticks(0);
        let stage_budget = reports.stage_budget();
        let places = schedule.launches;
        let spacing = SPACING.min((ticks.period - stage_budget) / places);
        let batch = (0..places).map(|place| (stage_budget * 3 + spacing * place, Task::Submit));
        add(ticks, [(stage_budget * 2, Task::Plan)].into_iter().chain(batch).collect());
        // A move holds the driver for a time that the GPU's work may change, and other calls would
        // show that.
        let period = params.move_interval();
        let first = quietest(&entries, ticks.first, period);
        let ticks = TickSchedule { first, period };
        entries.push(Entry::new(ticks, vec![(Duration::ZERO, Task::MovePage)], schedule.opening));
        let mut timetable = Self { entries, chosen: 0 };
        timetable.choose(Duration::ZERO);
        timetable
    }

    /// Every task of a period once, in an order that lets work flow, for a mode without padding.
    pub(super) fn tasks(&self) -> Arc<[Task]> {
        let tasks = self.entries.iter().flat_map(|entry| &entry.tasks);
        tasks.map(|&(_, task)| task).filter(|&task| task != Task::Submit).collect()
    }

    /// When the next task is due.
    pub(super) fn due(&self) -> Duration {
        self.entries[self.chosen].due()
    }

    /// Chooses the next task for a caller who is busy until `free`, and returns its chore.
    ///
    /// A late step of the pipeline can cost a record its tick, so a batch gives way to those, by up to
    /// half its period.
    pub(super) fn choose(&mut self, free: Duration) -> Option<Chore> {
        let turn = |(_, entry): &(usize, &Entry)| match entry.task() {
            Task::Plan | Task::Submit => {
                free.clamp(entry.due(), entry.due() + entry.ticks.period / 2)
            }
            _ => entry.due(),
        };
        let (chosen, entry) = self.entries.iter().enumerate().min_by_key(turn)?;
        self.chosen = chosen;
        match entry.task() {
            Task::Report => Some(Chore::Report),
            Task::Plan => Some(Chore::Plan),
            Task::CollectDown(_) => Some(Chore::Pass),
            _ => None,
        }
    }

    /// Takes the next task, if it is due. After a stall, whole periods are left out: catching up
    /// would give the GPU no time between the steps of a record.
    pub(super) fn pop(&mut self, now: Duration) -> Option<Task> {
        let entry = Some(&mut self.entries[self.chosen]).filter(|entry| entry.due() <= now)?;
        let task = entry.task();
        entry.next = (entry.next + 1) % entry.tasks.len();
        if entry.next == 0 {
            let latest_start = now.saturating_sub(entry.ticks.period + entry.tasks[0].0);
            entry.tick = (entry.tick + 1).max(entry.ticks.index_from(latest_start));
        }
        self.choose(Duration::ZERO);
        Some(task)
    }
}

/// A time early in the longest pause between tasks, within a period that begins at `start`.
fn quietest(entries: &[Entry], start: Duration, period: Duration) -> Duration {
    let mut times = vec![period];
    for Entry { ticks, tasks, .. } in entries {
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

impl Entry {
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
    fn on_the_default_schedule_no_call_follows_a_move_closely() {
        let mut timetable = Timetable::new(&SessionParams::default());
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
