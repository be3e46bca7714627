//! Queues and the clock. Times are in nanoseconds.

use std::collections::VecDeque;
use std::sync::Arc;

use evenbeat_core::device::Queue;
use evenbeat_core::limits::{QUEUE_DEPTH, QUEUES};

use super::config::SimConfig;
use super::engine::{ActiveItem, Engine, EngineId, StartedWork};
use super::hardware::Hardware;
use super::launch::KernelLaunch;
use super::model::{self, Cost};
use super::native::NativeJob;
use super::rng::Rng;
use super::sensors::Activity;
use crate::Fault;

/// An item of a queue.
pub enum Work {
    Kernel(KernelLaunch),
    Native(NativeJob),
    /// Starts only once a queue has finished so many items.
    Wait(usize, u64),
}

/// Runs events in the order of their times. An event is a turn of an engine or the end of an item.
pub struct Scheduler {
    pub hardware: Hardware,
    pub activity: Arc<Activity>,
    engines: [Engine; 4],
    queues: [Backlog; Queue::COUNT],
    /// The items that have left their backlog, at most one for each queue.
    active: Vec<ActiveItem>,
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
    /// One that has stopped the program's queues, and waits for the pipeline to send their text on.
    held_fault: Option<Fault>,
    /// If so, the console can be read after a fault.
    is_direct: bool,
}

#[derive(Default)]
struct Backlog {
    /// With their times of submission.
    items: VecDeque<(u64, EngineId, Work)>,
    submitted: u64,
    finished: u64,
}

impl Scheduler {
    pub fn new(
        hardware: Hardware,
        engines: [Engine; 4],
        config: &SimConfig,
        is_direct: bool,
    ) -> Self {
        Self {
            hardware,
            activity: Arc::default(),
            engines,
            queues: std::array::from_fn(|_| Backlog::default()),
            active: Vec::new(),
            incoming: Vec::new(),
            rng: Rng::new(config.seed),
            slowdown: config.slowdown.into(),
            now: 0,
            behind: false,
            blocked: 0,
            program_turn: Cost::default(),
            fault: None,
            held_fault: None,
            is_direct,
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
        self.wait_until(|this| this.queues.iter().all(|queue| queue.finished == queue.submitted))
    }

    pub fn drain_queue(&mut self, queue: usize) -> Result<(), Fault> {
        self.wait_until(|this| this.finished(queue) == this.submitted(queue))
    }

    /// Keeps the caller from submitting anything for a while.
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
        let is_busy = self.active.iter().any(ActiveItem::is_programs_kernel);
        self.activity.add(now.saturating_sub(self.now), is_busy);
        self.now = self.now.max(now);
        self.accept();
        // Nor may a pipeline or a scan that the host cannot keep up with starve the program. The last
        // of its queues has only our kernels.
        while outrun && spent < model::SLICE_NS / 4 {
            let Some(event) = self.next_event(QUEUES - 1).filter(|e| e.0 <= now) else { break };
            spent += self.handle(event);
        }
        loop {
            let event = self.next_event(Queue::COUNT);
            self.behind = event.is_some_and(|(time, _)| time <= now);
            if !self.behind || spent >= model::SLICE_NS {
                return event.map(|(time, _)| time);
            }
            spent += self.handle(event?);
        }
    }

    fn wait_until(&mut self, done: impl Fn(&Self) -> bool) -> Result<(), Fault> {
        while self.fault.is_none() && !done(self) {
            self.accept();
            let Some(event) = self.next_event(Queue::COUNT) else { break };
            self.handle(event);
            self.block_until(event.0);
        }
        // No more text leaves while the caller waits.
        if let Some(fault) = self.held_fault.clone().filter(|_| !done(self)) {
            self.kill(fault);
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
            self.promote(queue, self.now);
        }
    }

    /// Starts the next item of a queue, if it has been free to since `time`.
    fn promote(&mut self, queue: usize, time: u64) {
        let is_held =
            self.awaited_by(queue).is_some_and(|(other, count)| self.finished(other) < count);
        let is_stopped = queue < QUEUES && self.held_fault.is_some();
        if is_held || is_stopped || self.active.iter().any(|item| item.queue == queue) {
            return;
        }
        let Some((submitted, engine, work)) = self.queues[queue].items.pop_front() else { return };
        let ready = time.max(submitted) + self.rng.in_range(model::LATENCY_NS) * self.slowdown;
        let task = match work {
            Work::Native(job) => Ok(StartedWork::Native(Box::new(job))),
            Work::Wait(..) => Ok(StartedWork::Native(Box::new(NativeJob::marker(None)))),
            Work::Kernel(kernel) => {
                kernel.start(&mut self.hardware.machine, queue, self.queues[queue].finished)
            }
        };
        match task {
            Ok(task) => self.active.push(ActiveItem::new(queue, engine, ready, task)),
            Err(fault) => self.fail(queue, fault),
        }
    }

    fn awaited_by(&self, queue: usize) -> Option<(usize, u64)> {
        match self.queues[queue].items.front()? {
            &(_, _, Work::Wait(other, count)) => Some((other, count)),
            _ => None,
        }
    }

    /// The time of the first event among the first `queues`, and the index of its item.
    fn next_event(&self, queues: usize) -> Option<(u64, usize)> {
        let time = |item: &ActiveItem| {
            item.end.unwrap_or_else(|| item.ready.max(self.engines[item.engine as usize].clock()))
        };
        let active = self.active.iter().enumerate().filter(|(_, item)| item.queue < queues);
        active.map(|(index, item)| (time(item), index)).min()
    }

    /// Returns an estimate of the host's time that it took.
    fn handle(&mut self, (time, index): (u64, usize)) -> u64 {
        let ActiveItem { queue, engine: id, end, .. } = self.active[index];
        if end.is_some() {
            self.active.swap_remove(index);
            self.queues[queue].finished += 1;
            self.promote(queue, time);
            for waiter in 0..Queue::COUNT {
                if self.awaited_by(waiter).is_some_and(|(other, _)| other == queue) {
                    self.promote(waiter, time);
                }
            }
            if self.held_fault.is_some() && !self.has_unsent_text() {
                self.held_fault.take().into_iter().for_each(|fault| self.kill(fault));
            }
            return 300;
        }
        let contended =
            id != EngineId::Program && self.engines[EngineId::Program as usize].clock() >= time;
        let beside = if contended { self.program_turn } else { Cost::default() };
        let engine = &mut self.engines[id as usize];
        engine.idle_until(time);
        engine.admit(id, &mut self.active, &mut self.hardware, &mut self.rng);
        let duration = |cost: Cost| cost.ns_beside(beside) * self.slowdown;
        match engine.turn(&mut self.active, &mut self.hardware, &mut self.rng, duration) {
            Ok(cost) => {
                if id == EngineId::Program {
                    self.program_turn = cost;
                }
                cost.host_ns
            }
            Err(fault) => {
                self.fail(queue, fault);
                0
            }
        }
    }

    fn has_unsent_text(&mut self) -> bool {
        self.hardware.host.has_unsent(&mut self.hardware.machine.memory)
    }

    /// AMD's calls wait until their text is printed, so no fault loses any. Here the fault waits instead.
    fn fail(&mut self, queue: usize, fault: Fault) {
        if self.is_direct || queue >= QUEUES || !self.has_unsent_text() {
            return self.kill(fault);
        }
        self.held_fault = Some(fault);
        self.active.retain(|item| item.queue >= QUEUES);
        self.engines.iter_mut().for_each(|engine| engine.evict(QUEUES));
    }

    fn kill(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
        self.active.clear();
        self.incoming.clear();
        self.queues.iter_mut().for_each(|queue| queue.items.clear());
    }
}
