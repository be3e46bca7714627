//! The parts of the GPU that do work: two sets of compute units and two DMA engines.
//!
//! Blocks wait for room on a compute unit. Those that are resident share the engine's time in
//! turns, so a kernel is slowed by whatever runs beside it.

use super::hardware::Hardware;
use super::model::{self, Cost, UnitSpace};
use super::native::NativeJob;
use super::rng::Rng;
use crate::Fault;
use crate::machine::{Block, Grid};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EngineId {
    Program,
    Reserved,
    Up,
    Down,
}

/// An item that has started.
pub enum StartedWork {
    Kernel { grid: Box<Grid>, cooperative: bool, calls_host: bool },
    Native(Box<NativeJob>),
}

/// The item at the front of a queue.
pub struct ActiveItem {
    pub queue: usize,
    pub engine: EngineId,
    /// When it may first have a turn.
    pub ready: u64,
    /// When it ends, once that is known.
    pub end: Option<u64>,
    task: StartedWork,
    residents: u32,
}

impl ActiveItem {
    pub fn new(queue: usize, engine: EngineId, ready: u64, task: StartedWork) -> Self {
        Self { queue, engine, ready, end: None, task, residents: 0 }
    }

    pub fn is_programs_kernel(&self) -> bool {
        self.engine == EngineId::Program && matches!(self.task, StartedWork::Kernel { .. })
    }

    /// The room that its next block needs, if it has one.
    fn wants(&self) -> Option<UnitSpace> {
        match &self.task {
            StartedWork::Kernel { grid, .. } => grid.has_blocks().then(|| UnitSpace {
                waves: grid.block_waves() as u32,
                shared_bytes: grid.shared_bytes(),
            }),
            StartedWork::Native(job) => (self.residents == 0 && !job.finished())
                .then_some(UnitSpace { waves: 4, shared_bytes: 0 }),
        }
    }

    fn cooperative(&self) -> bool {
        matches!(self.task, StartedWork::Kernel { cooperative: true, .. })
    }
}

pub struct Engine {
    /// When it is next free.
    clock: u64,
    /// What each compute unit has left.
    units: Vec<UnitSpace>,
    residents: Vec<Resident>,
}

struct Resident {
    queue: usize,
    unit: usize,
    room: UnitSpace,
    /// `None` for a job.
    block: Option<Block>,
}

impl Engine {
    pub fn new(units: u32, each: UnitSpace) -> Self {
        Self { clock: 0, units: vec![each; units as usize], residents: Vec::new() }
    }

    pub fn clock(&self) -> u64 {
        self.clock
    }

    pub fn idle_until(&mut self, time: u64) {
        self.clock = self.clock.max(time);
    }

    /// Drops the residents of the first so many queues.
    pub fn evict(&mut self, queues: usize) {
        for Resident { unit, room, .. } in self.residents.extract_if(.., |it| it.queue < queues) {
            self.units[unit].waves += room.waves;
            self.units[unit].shared_bytes += room.shared_bytes;
        }
    }

    /// Makes a block or two resident, from queues chosen at random, if there is room.
    pub fn admit(
        &mut self,
        id: EngineId,
        active: &mut [ActiveItem],
        on: &mut Hardware,
        rng: &mut Rng,
    ) {
        for _ in 0..rng.in_range(1..3) {
            // Two cooperative kernels that each held part of the GPU would wait for ever.
            let gathering = active.iter().any(|item| item.cooperative() && item.residents > 0);
            let mut chosen = None;
            let mut candidates = 0;
            for item in active.iter_mut().filter(|it| it.engine == id && it.ready <= self.clock) {
                if gathering && item.cooperative() && item.residents == 0 {
                    continue;
                }
                let Some(room) = item.wants() else { continue };
                let fits =
                    |u: &UnitSpace| u.waves >= room.waves && u.shared_bytes >= room.shared_bytes;
                let Some(unit) = self.units.iter().position(fits) else { continue };
                candidates += 1;
                if rng.index(candidates) == 0 {
                    chosen = Some((item, unit, room));
                }
            }
            let Some((item, unit, room)) = chosen else { return };
            self.units[unit].waves -= room.waves;
            self.units[unit].shared_bytes -= room.shared_bytes;
            item.residents += 1;
            let block = match &mut item.task {
                StartedWork::Kernel { grid, .. } => Some(on.machine.next_block(grid)),
                StartedWork::Native(_) => None,
            };
            self.residents.push(Resident { queue: item.queue, unit, room, block });
        }
    }

    /// Gives a turn to a resident chosen at random.
    pub fn turn(
        &mut self,
        active: &mut [ActiveItem],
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
        let item = active.iter_mut().find(|item| item.queue == resident.queue);
        let item = item.expect("an item stays at the front while it has residents");
        let (cost, finished) = match (&mut item.task, &mut resident.block) {
            (StartedWork::Kernel { grid, calls_host, .. }, Some(block)) => {
                let turn = rng.in_range(model::TURN) as u32;
                let usage = on.machine.run_block(grid, block, turn, self.clock)?;
                if *calls_host {
                    on.host
                        .serve(&mut on.machine.memory, item.queue)
                        .map_err(|f| f.within(format_args!("kernel {}", grid.name())))?;
                }
                (Cost::executing(usage), block.finished())
            }
            (StartedWork::Native(job), _) => (job.turn(on, self.clock)?, job.finished()),
            (StartedWork::Kernel { .. }, None) => unreachable!("a kernel's residents are blocks"),
        };
        self.clock += duration(cost);
        if finished {
            let Resident { unit, room, block, .. } = self.residents.swap_remove(index);
            self.units[unit].waves += room.waves;
            self.units[unit].shared_bytes += room.shared_bytes;
            block.into_iter().for_each(|block| on.machine.recycle(block));
            item.residents -= 1;
            if item.residents == 0 && item.wants().is_none() {
                item.end = Some(self.clock);
            }
        }
        Ok(cost)
    }
}
