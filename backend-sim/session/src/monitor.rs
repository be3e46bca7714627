//! Checks the worker's promises from its calls on the GPU alone, and panics at the first breach.
//!
//! It shares no bookkeeping with the worker. It learns what the GPU has finished from a fence of its
//! own behind each item of each queue.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use evenbeat_core::device::{
    Builtin, Device, DeviceAddr, Direction, Fence, HostBuffer, Queue, Tag, TagAt,
};
use evenbeat_core::limits::{QUEUE_DEPTH, QUEUES};
use evenbeat_core::params::{Connection, SessionParams};

/// The fences that it takes, which come after the worker's.
pub(crate) const FENCES: u32 = (ALL_QUEUES as u64 * RING) as u32;

const ALL_QUEUES: usize = QUEUES + Queue::PIPELINES;
/// Each queue's fences are used in turn. No queue of the simulator holds this many items.
const RING: u64 = QUEUE_DEPTH + 2;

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
    /// The latest DMA of each host buffer.
    dmas: BTreeMap<u32, Item>,
    /// Key cells that have sealed. Their keys change outside the batches.
    sealing: BTreeSet<DeviceAddr>,
    /// The time of each submission that took a place in a batch.
    places: Vec<Duration>,
    /// When its worker started, if it is not the first. It then catches up as after a stall.
    pub(crate) restarted: Option<Duration>,
    /// Whether the worker may seal a slot down before it knows what that holds.
    allows_guesses: bool,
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
    submitted: [u64; ALL_QUEUES],
}

impl Monitor {
    pub(crate) fn new(params: &SessionParams) -> Self {
        let fences =
            Fences { first: evenbeat_core::worker::setup(params).fences, ..Fences::default() };
        Self { fences, allows_guesses: params.schedule.is_in_step(), ..Self::default() }
    }

    /// Whether a slot holds something that nothing has been sent to read.
    pub fn has_unread(&self) -> bool {
        self.contents.values().any(|content| content.readers.is_empty())
    }

    /// Checks that each tick of a padded mode, but the latest, had a batch of the schedule's size.
    /// Returns how many that is.
    pub fn check_batches(&self, params: &SessionParams) -> u64 {
        let starts = params.flow(Connection::Commands, Direction::Down).ticks(3);
        let settled = self.restarted.map(|time| time + 2 * starts.period).unwrap_or_default();
        let first = params
            .flow(Connection::Commands, Direction::Down)
            .ticks(0)
            .index_from(params.schedule.opening.max(settled));
        let is_early = |&time: &Duration| self.restarted.is_some() && time < starts.tick(first);
        let mut places = &self.places[self.places.partition_point(is_early)..];
        let mut tick = first;
        while places.last().is_some_and(|&last| last >= starts.tick(tick + 1)) {
            let size = places.partition_point(|&time| time < starts.tick(tick + 1));
            assert_eq!(size, params.schedule.launches as usize, "batch {tick} has the wrong size");
            (places, tick) = (&places[size..], tick + 1);
        }
        tick - first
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
        self.places.extend(in_batch.then_some(now));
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

    pub(crate) fn dma_started(&mut self, gpu: &mut dyn Device, queue: Queue, buffer: HostBuffer) {
        self.dmas.insert(buffer.0, self.fences.mark(gpu, queue));
    }

    pub(crate) fn touched(&self, gpu: &mut dyn Device, buffer: HostBuffer) {
        let is_free = self.dmas.get(&buffer.0).is_none_or(|&dma| self.fences.is_over(gpu, dma));
        assert!(is_free, "a host buffer was touched during its DMA");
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
            // A guess may find what the slot held before.
            let is_spent = self.allows_guesses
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
        let queue = match on {
            Queue::Program(index) => usize::from(index),
            Queue::Pipeline(index) => QUEUES + usize::from(index),
        };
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
