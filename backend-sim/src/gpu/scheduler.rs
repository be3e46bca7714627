//! Queues and the clock. Times are in nanoseconds.

use std::collections::VecDeque;
use std::ops::Range;

use evenbeat_core::device::Queue;
use evenbeat_core::limits::{QUEUE_DEPTH, QUEUES};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use super::SimConfig;
use super::engine::{Engine, EngineId, Hardware, Head, Task};
use super::launch::KernelLaunch;
use super::model::{self, Cost};
use super::native::Job;
use crate::Fault;

/// The program's queues, and then the pipeline's.
pub const ALL_QUEUES: usize = QUEUES + Queue::PIPELINES;

/// An item of a queue.
pub enum Work {
    Kernel(KernelLaunch),
    Job(Job),
}

/// The source of all the simulator's choices.
pub struct Rng(Xoshiro256PlusPlus);

impl Rng {
    pub fn roll(&mut self, range: Range<u64>) -> u64 {
        range.start + ((u64::from(self.0.next_u32()) * (range.end - range.start)) >> 32)
    }

    pub fn index(&mut self, len: usize) -> usize {
        self.roll(0..len as u64) as usize
    }
}

/// Runs events in the order of their times. An event is a turn of an engine or the end of an item.
pub struct Scheduler {
    pub hardware: Hardware,
    engines: [Engine; 4],
    queues: [Backlog; ALL_QUEUES],
    /// The items that have left their backlog, at most one for each queue.
    heads: Vec<Head>,
    /// Items that have not been given a time of submission yet.
    incoming: Vec<(usize, EngineId, Work)>,
    rng: Rng,
    slowdown: u64,
    /// The caller's latest time, or the end of a wait if that is later.
    now: u64,
    /// Whether the last call of `advance` left work that was due.
    behind: bool,
    blocked: u64,
    /// The program's latest turn, which others share the memory with.
    program_turn: Cost,
    fault: Option<Fault>,
}

#[derive(Default)]
struct Backlog {
    /// With their times of submission.
    items: VecDeque<(u64, EngineId, Work)>,
    submitted: u64,
    finished: u64,
}

impl Scheduler {
    pub fn new(hardware: Hardware, engines: [Engine; 4], config: &SimConfig) -> Self {
        Self {
            hardware,
            engines,
            queues: std::array::from_fn(|_| Backlog::default()),
            heads: Vec::new(),
            incoming: Vec::new(),
            rng: Rng(Xoshiro256PlusPlus::seed_from_u64(config.seed)),
            slowdown: config.slowdown.into(),
            now: 0,
            behind: false,
            blocked: 0,
            program_turn: Cost::default(),
            fault: None,
        }
    }

    pub fn alive(&self) -> Result<(), Fault> {
        self.fault.clone().map_or(Ok(()), Err)
    }

    pub fn submitted(&self, queue: usize) -> u64 {
        self.queues[queue].submitted
    }

    pub fn finished(&self, queue: usize) -> u64 {
        self.queues[queue].finished
    }

    pub fn blocked(&self) -> u64 {
        self.blocked
    }

    /// Blocks while the queue is full.
    pub fn submit(&mut self, queue: usize, engine: EngineId, work: Work) -> Result<(), Fault> {
        self.wait_until(|this| this.submitted(queue) - this.finished(queue) <= QUEUE_DEPTH)?;
        self.queues[queue].submitted += 1;
        self.incoming.push((queue, engine, work));
        Ok(())
    }

    pub fn drain(&mut self) -> Result<(), Fault> {
        self.wait_until(|this| this.heads.is_empty() && this.incoming.is_empty())
    }

    /// Keeps an idle GPU from starting anything for a while.
    pub fn stall(&mut self, ns: u64) {
        self.block_until(self.now + ns * self.slowdown);
    }

    pub fn advance(&mut self, now: u64) -> Option<u64> {
        let mut spent = 0;
        let outrun = self.behind && now > self.now;
        if outrun {
            // The host is slower than the model. The program's work takes that much longer, so
            // that the pipeline's does not queue up behind a growing debt.
            self.engines[EngineId::Program as usize].idle_until(self.now);
        }
        self.now = self.now.max(now);
        self.accept();
        // Nor may a pipeline that the host cannot keep up with starve the program.
        while outrun && spent < model::SLICE_NS / 4 {
            let Some(event) = self.next_event(QUEUES).filter(|e| e.0 <= now) else { break };
            spent += self.handle(event);
        }
        loop {
            let event = self.next_event(ALL_QUEUES);
            self.behind = event.is_some_and(|(time, _)| time <= now);
            if !self.behind || spent >= model::SLICE_NS {
                return event.map(|(time, _)| time);
            }
            spent += self.handle(event?);
        }
    }

    fn wait_until(&mut self, done: impl Fn(&Self) -> bool) -> Result<(), Fault> {
        while !done(self) {
            self.accept();
            let Some(event) = self.next_event(ALL_QUEUES) else { break };
            self.handle(event);
            self.block_until(event.0);
        }
        self.alive()
    }

    fn block_until(&mut self, time: u64) {
        self.blocked += time.saturating_sub(self.now);
        self.now = self.now.max(time);
    }

    fn accept(&mut self) {
        for (queue, engine, work) in std::mem::take(&mut self.incoming) {
            self.queues[queue].items.push_back((self.now, engine, work));
            if self.heads.iter().all(|head| head.queue != queue) {
                self.promote(queue, self.now);
            }
        }
    }

    /// Starts the next item of a queue that has been free since `time`.
    fn promote(&mut self, queue: usize, time: u64) {
        let Some((submitted, engine, work)) = self.queues[queue].items.pop_front() else { return };
        let ready = time.max(submitted) + self.rng.roll(model::LATENCY_NS) * self.slowdown;
        let task = match work {
            Work::Job(job) => Ok(Task::Job(Box::new(job))),
            Work::Kernel(kernel) => {
                kernel.start(&mut self.hardware.machine, queue, self.queues[queue].finished)
            }
        };
        match task {
            Ok(task) => self.heads.push(Head::new(queue, engine, ready, task)),
            Err(fault) => self.kill(fault),
        }
    }

    /// The time of the first event among the first `queues`, and the index of its head.
    fn next_event(&self, queues: usize) -> Option<(u64, usize)> {
        let time = |head: &Head| {
            head.end.unwrap_or_else(|| head.ready.max(self.engines[head.engine as usize].clock()))
        };
        let heads = self.heads.iter().enumerate().filter(|(_, head)| head.queue < queues);
        heads.map(|(index, head)| (time(head), index)).min()
    }

    /// Returns an estimate of the host's time that it took.
    fn handle(&mut self, (time, index): (u64, usize)) -> u64 {
        let Head { queue, engine: id, end, .. } = self.heads[index];
        if end.is_some() {
            self.heads.swap_remove(index);
            self.queues[queue].finished += 1;
            self.promote(queue, time);
            return 300;
        }
        let contended =
            id != EngineId::Program && self.engines[EngineId::Program as usize].clock() >= time;
        let beside = if contended { self.program_turn } else { Cost::default() };
        let engine = &mut self.engines[id as usize];
        engine.idle_until(time);
        engine.admit(id, &mut self.heads, &mut self.hardware, &mut self.rng);
        let duration = |cost: Cost| cost.ns_beside(beside) * self.slowdown;
        match engine.turn(&mut self.heads, &mut self.hardware, &mut self.rng, duration) {
            Ok(cost) => {
                if id == EngineId::Program {
                    self.program_turn = cost;
                }
                cost.host_ns
            }
            Err(fault) => {
                self.kill(fault);
                0
            }
        }
    }

    fn kill(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
        self.heads.clear();
        self.incoming.clear();
        self.queues.iter_mut().for_each(|queue| queue.items.clear());
    }
}
