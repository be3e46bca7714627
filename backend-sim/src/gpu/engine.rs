//! The parts of the GPU that do work: two sets of compute units and two DMA engines.
//!
//! Blocks wait for room on a compute unit. Those that are resident share the engine's time in
//! turns, so a kernel is slowed by whatever runs beside it.

use evenbeat_core::device::HostBuffers;

use super::hostcall::Host;
use super::model::{self, Cost};
use super::native::Job;
use super::scheduler::Rng;
use crate::machine::{Block, Grid};
use crate::{Fault, Machine};

/// What engines work on.
pub struct Hardware {
    pub machine: Machine,
    pub host: Host,
    pub buffers: HostBuffers,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EngineId {
    Program,
    Reserved,
    Up,
    Down,
}

/// What a compute unit has, or a block needs.
#[derive(Clone, Copy)]
pub struct Room {
    pub waves: u32,
    pub shared_bytes: u32,
}

impl Room {
    pub const UNIT: Self = Self { waves: 32, shared_bytes: Machine::SHARED_BYTES };

    /// How many blocks like this fit on one compute unit.
    pub fn per_unit(self) -> u32 {
        (Self::UNIT.waves / self.waves).min(Self::UNIT.shared_bytes / self.shared_bytes.max(1))
    }
}

/// An item that has started.
pub enum Task {
    Kernel { grid: Box<Grid>, cooperative: bool, calls_host: bool },
    Job(Box<Job>),
}

/// The item at the front of a queue.
pub struct Head {
    pub queue: usize,
    pub engine: EngineId,
    /// When it may first have a turn.
    pub ready: u64,
    /// When it ends, once that is known.
    pub end: Option<u64>,
    task: Task,
    residents: u32,
}

impl Head {
    pub fn new(queue: usize, engine: EngineId, ready: u64, task: Task) -> Self {
        Self { queue, engine, ready, end: None, task, residents: 0 }
    }

    /// The room that its next block needs, if it has one.
    fn wants(&self) -> Option<Room> {
        match &self.task {
            Task::Kernel { grid, .. } => grid.has_blocks().then(|| Room {
                waves: grid.block_waves() as u32,
                shared_bytes: grid.shared_bytes(),
            }),
            Task::Job(job) => (self.residents == 0 && !job.finished())
                .then_some(Room { waves: 4, shared_bytes: 0 }),
        }
    }

    fn cooperative(&self) -> bool {
        matches!(self.task, Task::Kernel { cooperative: true, .. })
    }
}

pub struct Engine {
    /// When it is next free.
    clock: u64,
    /// What each compute unit has left.
    units: Vec<Room>,
    residents: Vec<Resident>,
}

struct Resident {
    queue: usize,
    unit: usize,
    room: Room,
    /// `None` for a job.
    block: Option<Block>,
}

impl Engine {
    pub fn new(units: u32) -> Self {
        Self { clock: 0, units: vec![Room::UNIT; units as usize], residents: Vec::new() }
    }

    pub fn clock(&self) -> u64 {
        self.clock
    }

    pub fn idle_until(&mut self, time: u64) {
        self.clock = self.clock.max(time);
    }

    /// Makes a block or two resident, from queues chosen at random, if there is room.
    pub fn admit(&mut self, id: EngineId, heads: &mut [Head], on: &mut Hardware, rng: &mut Rng) {
        for _ in 0..rng.roll(1..3) {
            // Two cooperative kernels that each held part of the GPU would wait for ever.
            let gathering = heads.iter().any(|head| head.cooperative() && head.residents > 0);
            let mut chosen = None;
            let mut candidates = 0;
            for head in heads.iter_mut().filter(|h| h.engine == id && h.ready <= self.clock) {
                if gathering && head.cooperative() && head.residents == 0 {
                    continue;
                }
                let Some(room) = head.wants() else { continue };
                let fits = |u: &Room| u.waves >= room.waves && u.shared_bytes >= room.shared_bytes;
                let Some(unit) = self.units.iter().position(fits) else { continue };
                candidates += 1;
                if rng.index(candidates) == 0 {
                    chosen = Some((head, unit, room));
                }
            }
            let Some((head, unit, room)) = chosen else { return };
            self.units[unit].waves -= room.waves;
            self.units[unit].shared_bytes -= room.shared_bytes;
            head.residents += 1;
            let block = match &mut head.task {
                Task::Kernel { grid, .. } => Some(on.machine.next_block(grid)),
                Task::Job(_) => None,
            };
            self.residents.push(Resident { queue: head.queue, unit, room, block });
        }
    }

    /// Gives a turn to a resident chosen at random.
    pub fn turn(
        &mut self,
        heads: &mut [Head],
        on: &mut Hardware,
        rng: &mut Rng,
        duration: impl Fn(Cost) -> u64,
    ) -> Result<Cost, Fault> {
        let index = rng.index(self.residents.len());
        let Some(resident) = self.residents.get_mut(index) else {
            // Its only work waits for a cooperative kernel on another engine.
            self.clock += model::LATENCY_NS.end;
            return Ok(Cost::moving(0, 0));
        };
        let head = heads.iter_mut().find(|head| head.queue == resident.queue);
        let head = head.expect("an item stays at the front while it has residents");
        let (cost, finished) = match (&mut head.task, &mut resident.block) {
            (Task::Kernel { grid, calls_host, .. }, Some(block)) => {
                let turn = rng.roll(model::TURN) as u32;
                let usage = on.machine.run_block(grid, block, turn, self.clock)?;
                if *calls_host {
                    on.host
                        .serve(&mut on.machine.memory)
                        .map_err(|f| f.within(format_args!("kernel {}", grid.name())))?;
                }
                (Cost::executing(usage), block.finished())
            }
            (Task::Job(job), _) => (job.turn(on, self.clock)?, job.finished()),
            (Task::Kernel { .. }, None) => unreachable!("a kernel's residents are blocks"),
        };
        self.clock += duration(cost);
        if finished {
            let Resident { unit, room, block, .. } = self.residents.swap_remove(index);
            self.units[unit].waves += room.waves;
            self.units[unit].shared_bytes += room.shared_bytes;
            block.into_iter().for_each(|block| on.machine.recycle(block));
            head.residents -= 1;
            if head.residents == 0 && head.wants().is_none() {
                head.end = Some(self.clock);
            }
        }
        Ok(cost)
    }
}
