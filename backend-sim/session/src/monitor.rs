//! Checks the worker's promises from its calls on the GPU alone, and panics at the first breach.
//!
//! It shares no bookkeeping with the worker. It learns what the GPU has finished from a fence of
//! its own behind each item of each queue.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use evenbeat_core::device::{Builtin, Device, DeviceAddr, Direction, Fence, Queue, Tag, TagAt};
use evenbeat_core::limits::QUEUE_DEPTH;
use evenbeat_core::params::{Connection, SessionParams};

/// The fences that it takes, which come after the worker's.
pub(crate) const FENCES: u32 = (Queue::COUNT as u64 * RING) as u32;

/// Each queue's fences are used in turn. No queue of the simulator holds this many items.
const RING: u64 = QUEUE_DEPTH + 2;
/// With any interval shorter than this, the worker may have more calls to make than time for them.
const CROWDED: Duration = Duration::from_micros(500);

/// Watches one GPU.
#[derive(Default)]
pub struct Monitor {
    /// How often a slot was written over, once it had been read.
    pub reuses: u64,
    /// How often a program's queue was within two items of its limit.
    pub full_queues: u64,
    fences: Fences,
    /// The latest tag of each word, and every tag that a slot has had.
    latest: BTreeMap<DeviceAddr, Tag>,
    tags: BTreeSet<Tag>,
    /// What the slots hold, by where it starts.
    contents: BTreeMap<DeviceAddr, Content>,
    /// Key cells that have sealed. Their keys change outside the batches.
    sealing: BTreeSet<DeviceAddr>,
    /// The time of each submission that was part of a batch.
    submissions: Vec<Duration>,
    /// When its worker started, if it is not the first. It then catches up as after a stall.
    pub(crate) restarted: Option<Duration>,
    /// Whether the worker may seal a slot down before it knows what that holds.
    allows_speculation: bool,
}

/// What one launch wrote to a slot.
struct Content {
    end: DeviceAddr,
    tag: TagAt,
    readers: Vec<Item>,
}

/// An item of a queue. They are numbered from one.
#[derive(Clone, Copy)]
struct Item {
    queue: usize,
    number: u64,
}

#[derive(Default)]
struct Fences {
    first: u32,
    submitted: [u64; Queue::COUNT],
}

impl Monitor {
    pub(crate) fn new(params: &SessionParams) -> Self {
        let fences =
            Fences { first: evenbeat_core::worker::setup(params).fences, ..Fences::default() };
        Self { fences, allows_speculation: params.schedule.is_in_step(), ..Self::default() }
    }

    /// Whether a slot holds something that nothing has been sent to read.
    pub fn has_unread(&self) -> bool {
        self.contents.values().any(|content| content.readers.is_empty())
    }

    /// Checks that each tick of a padded mode, but the latest, had a batch of the schedule's size.
    /// Returns how many ticks that is.
    pub fn check_batches(&self, params: &SessionParams) -> u64 {
        let schedule = &params.schedule;
        let flow = params.flow(Connection::Commands, Direction::Down);
        let starts = flow.ticks(3);
        let settled = self.restarted.map(|time| time + 2 * starts.period).unwrap_or_default();
        let first = flow.ticks(0).index_from(schedule.opening.max(settled));
        let before = |tick| self.submissions.partition_point(|&time| time < starts.tick(tick));
        let skipped = if self.restarted.is_some() { before(first) } else { 0 };
        // On a crowded schedule the end of a batch can wait for its time slots until the next is
        // due.
        let lanes = [schedule.commands, schedule.up, schedule.down, schedule.peers];
        let is_crowded = lanes.iter().any(|lane| lane.interval < CROWDED);
        let launches = schedule.launches as usize;
        let tolerance = if is_crowded { launches } else { 0 };
        let mut batches = 0;
        while before(first + batches + 1) < self.submissions.len() {
            batches += 1;
            let made = before(first + batches) - skipped;
            let error = made.abs_diff(launches * batches as usize);
            assert!(error <= tolerance, "batch {} has the wrong size", first + batches - 1);
        }
        batches
    }

    /// Call after each submission, with the kernel if it is one of ours.
    pub(crate) fn submitted(
        &mut self,
        gpu: &mut dyn Device,
        now: Duration,
        queue: Queue,
        kernel: Option<&Builtin>,
    ) {
        let item = self.fences.mark(gpu, queue);
        let on_pipeline = matches!(queue, Queue::Pipeline(_));
        if !on_pipeline {
            let mut holds = |count| {
                let oldest = Item { number: (item.number + 1).saturating_sub(count), ..item };
                !self.fences.is_over(gpu, oldest)
            };
            assert!(!holds(QUEUE_DEPTH + 1), "a queue is too deep");
            self.full_queues += u64::from(holds(QUEUE_DEPTH - 2));
        }
        let in_batch = match kernel {
            Some(Builtin::NoOp) => true,
            Some(Builtin::InstallKey { cell, .. }) => !self.sealing.contains(cell),
            _ => !on_pipeline,
        };
        self.submissions.extend(in_batch.then_some(now));
        match kernel.unwrap_or(&Builtin::NoOp) {
            &Builtin::Progress { tag, .. } => self.publish(tag),
            &Builtin::Open { to, len, tag, .. } => self.write(gpu, to, len.into(), tag),
            &Builtin::CopyOut { to, len, tag, .. } => self.write(gpu, to, len, tag),
            &Builtin::CopyIn { from, tag, .. } => {
                let content = self.contents.range_mut(..=from).next_back();
                let content =
                    content.filter(|(_, content)| content.tag == tag && from < content.end);
                content.expect("a slot was overwritten unread").1.readers.push(item);
            }
            &Builtin::Seal { cell, from, used, .. } => {
                self.sealing.insert(cell);
                self.read(gpu, from, used.into(), item);
            }
            // A mode in which the GPU does not seal.
            Builtin::Copy { from, .. } if on_pipeline => {
                self.read(gpu, from.addr, from.width, item)
            }
            _ => {}
        }
    }

    fn publish(&mut self, TagAt { word, tag }: TagAt) {
        assert!(self.latest.insert(word, tag) < Some(tag), "a tag was repeated");
    }

    fn write(&mut self, gpu: &mut dyn Device, to: DeviceAddr, len: u64, tag: TagAt) {
        let end = to.offset(len);
        let overlapping = self.contents.range(..end).rev().take_while(|(_, old)| old.end > to);
        for start in overlapping.map(|(&start, _)| start).collect::<Vec<_>>() {
            let readers = self.contents.remove(&start).map_or(Vec::new(), |old| old.readers);
            let is_read = readers.iter().all(|&reader| self.fences.is_over(gpu, reader));
            assert!(is_read && !readers.is_empty(), "a slot was overwritten unread");
            self.reuses += 1;
        }
        // Cover has no tag.
        if tag.tag != Tag(0) {
            assert!(self.tags.insert(tag.tag), "a tag was repeated");
            self.publish(tag);
            self.contents.insert(to, Content { end, tag, readers: Vec::new() });
        }
    }

    /// A padded copy runs on past what it is for: into older contents, or into the next slot.
    fn read(&mut self, gpu: &mut dyn Device, from: DeviceAddr, len: u64, reader: Item) {
        let Some(first) = self.contents.get(&from).map(|content| content.tag) else { return };
        for (_, content) in self.contents.range_mut(from..from.offset(len)) {
            // A speculative download may find what the slot held before.
            let is_spent = self.allows_speculation
                && content.readers.last().is_some_and(|&last| self.fences.is_over(gpu, last));
            if content.tag.word == first.word && content.tag.tag >= first.tag && !is_spent {
                content.readers.push(reader);
            }
        }
    }
}

impl Fences {
    /// Puts a fence behind the item that was just submitted.
    fn mark(&mut self, gpu: &mut dyn Device, on: Queue) -> Item {
        let queue = on.index();
        self.submitted[queue] += 1;
        let item = Item { queue, number: self.submitted[queue] };
        gpu.signal(on, self.behind(item)).expect("the GPU has just taken the item");
        item
    }

    /// A fault ends everything.
    fn is_over(&self, gpu: &mut dyn Device, item: Item) -> bool {
        let is_old = item.number == 0 || item.number + RING <= self.submitted[item.queue];
        is_old || gpu.reached(self.behind(item)).unwrap_or(true)
    }

    fn behind(&self, item: Item) -> Fence {
        Fence(self.first + (item.queue as u64 * RING + item.number % RING) as u32)
    }
}
