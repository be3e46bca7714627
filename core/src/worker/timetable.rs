//! The times at which the worker touches the GPU. They follow from the terms alone.

use std::time::Duration;

use crate::device::Direction;
use crate::terms::{Beat, Connection, Terms};

/// From one submission of a batch to the next, where the interval allows. It is above what a
/// driver takes for any launch, so that a real one does not push back those after it.
const SPACING: Duration = Duration::from_micros(6);

/// One step of the pump. An index counts the data connections from zero, and then the hops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Task {
    SealStatus,
    DmaStatus,
    /// Reads the status block and new commands, reports, and plans the batch.
    Plan,
    /// Makes one submission of the batch.
    Submit,
    DmaUp(usize),
    StageUp(usize),
    SealDown(usize),
    DmaDown(usize),
    CollectDown(usize),
}

pub(super) struct Timetable {
    entries: Vec<Entry>,
}

/// The tasks of one flow's period, in the order of their times.
struct Entry {
    beat: Beat,
    tasks: Vec<(Duration, Task)>,
    tick: u64,
    next: usize,
}

impl Timetable {
    /// Starts with the first whole periods after the opening phase.
    pub(super) fn new(terms: &Terms) -> Self {
        let schedule = &terms.schedule;
        let mut entries = Vec::new();
        let mut add = |connection, direction, tasks: &[(u32, Task)], batch: u32| {
            let flow = terms.flow(connection, direction);
            let (beat, stride) = (flow.beat(0), flow.stride());
            let mut tasks: Vec<_> =
                tasks.iter().map(|&(strides, task)| (stride * strides, task)).collect();
            // Planning takes longer with more to plan, so the batch starts a while after it.
            let (start, room) = (stride * 3, beat.period - stride);
            tasks.extend(
                (0..batch).map(|place| (start + SPACING.min(room / batch) * place, Task::Submit)),
            );
            entries.push(Entry { beat, tasks, tick: beat.index_from(schedule.opening), next: 0 });
        };
        add(
            Connection::COMMANDS,
            Direction::Down,
            &[(0, Task::SealStatus), (1, Task::DmaStatus)],
            0,
        );
        add(Connection::COMMANDS, Direction::Down, &[(2, Task::Plan)], schedule.launches);
        // Another GPU hands its record over two strides into the period.
        let hops = terms.hops().map(|hop| (terms.hop_connections(hop)[0], 4));
        let lanes = terms.connections().skip(1).map(|connection| (connection, 2)).chain(hops);
        for (i, (connection, arrives)) in lanes.enumerate() {
            add(
                connection,
                Direction::Up,
                &[(arrives, Task::DmaUp(i)), (arrives + 1, Task::StageUp(i))],
                0,
            );
            add(
                connection,
                Direction::Down,
                &[(0, Task::SealDown(i)), (1, Task::DmaDown(i)), (2, Task::CollectDown(i))],
                0,
            );
        }
        Self { entries }
    }

    /// Every task of a period once, in an order that lets work flow, for a mode without padding.
    pub(super) fn tasks(&self) -> Vec<Task> {
        let tasks = self.entries.iter().flat_map(|entry| &entry.tasks);
        tasks.map(|&(_, task)| task).filter(|&task| task != Task::Submit).collect()
    }

    /// When the next task is due.
    pub(super) fn due(&self) -> Duration {
        self.entries.iter().map(Entry::due).min().unwrap_or(Duration::MAX)
    }

    pub(super) fn next(&self) -> Option<Task> {
        self.entries.iter().min_by_key(|entry| entry.due()).map(|entry| entry.tasks[entry.next].1)
    }

    /// Takes the next task, if it is due. After a stall, whole periods are left out: catching up
    /// would give the GPU no time between the steps of a record.
    pub(super) fn pop(&mut self, now: Duration) -> Option<Task> {
        let entry = self
            .entries
            .iter_mut()
            .min_by_key(|entry| entry.due())
            .filter(|entry| entry.due() <= now)?;
        let (_, task) = entry.tasks[entry.next];
        entry.next = (entry.next + 1) % entry.tasks.len();
        if entry.next == 0 {
            let latest_start = now.saturating_sub(entry.beat.period + entry.tasks[0].0);
            entry.tick = (entry.tick + 1).max(entry.beat.index_from(latest_start));
        }
        Some(task)
    }
}

impl Entry {
    fn due(&self) -> Duration {
        self.beat.tick(self.tick) + self.tasks[self.next].0
    }
}
