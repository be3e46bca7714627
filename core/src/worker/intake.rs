//! Reads the client's instructions, and obeys those that every mode treats alike: code, modules and
//! pages.

use std::time::Duration;

use super::code::Code;
use super::commands::CommandChannel;
use super::drain::{Hold, Launches};
use super::error::TaskError;
use super::modules::Modules;
use super::pages::Pages;
use super::policy::ReadLimit;
use super::rings::Rings;
use super::round::Preload;
use crate::cached_graph::{CachedGraphId, Shape};
use crate::device::Device;
use crate::failure::{Failure, Violation, ensure};
use crate::message::{Command, Instruction};
use crate::params::{Connection, SessionParams};
use crate::program::GpuOp;
use crate::record::QueueId;

pub(super) struct Intake {
    pub(super) commands: CommandChannel,
    pub(super) code: Code,
    pub(super) pages: Pages,
    pub(super) modules: Modules,
}

/// The [`Instruction`]s that are left to the caller. Any launch in them has been checked.
pub(super) enum Work {
    Enqueue(QueueId, Command),
    Keep(CachedGraphId, Shape),
    Forget(CachedGraphId),
    Released(Connection, u64),
}

impl Intake {
    /// So many records of reports may wait for the wire.
    pub(super) fn new(params: &SessionParams, reports_ahead: usize) -> Self {
        Self {
            commands: CommandChannel::new(params, reports_ahead),
            code: Code::default(),
            pages: Pages::default(),
            modules: Modules::new(params.schedule.commands.interval),
        }
    }

    /// Obeys instructions up to the next that is for the caller, or up to a limit.
    pub(super) fn next(
        &mut self,
        limit: &mut ReadLimit,
        device: &dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<Option<Work>, Failure> {
        while let Some(instruction) = self.commands.next_instruction(limit, rings)? {
            if let Some(work) = self.obey(instruction, device)? {
                return Ok(Some(work));
            }
        }
        Ok(None)
    }

    /// What must be held back so that the GPU empties for a load. It takes each queue's latest
    /// kernel, and its latest launch that is over.
    pub(super) fn hold(&mut self, now: Duration, kernels: Launches, finished: Launches) -> Hold {
        self.modules.hold(now, kernels, finished, &mut self.commands.outbox)
    }

    /// Loads the modules that wait. Call only once the program's queues have drained.
    pub(super) fn load(&mut self, device: &mut dyn Device) -> Result<(), TaskError> {
        if self.commands.has_failed() {
            return Ok(());
        }
        self.modules.load(&self.code, device, &mut self.commands.outbox)
    }

    /// Whether a load or the move of a page has yet to end.
    pub(super) fn is_busy(&self) -> bool {
        self.modules.wants_load() || !self.pages.is_idle()
    }

    fn obey(
        &mut self,
        instruction: Instruction,
        device: &dyn Device,
    ) -> Result<Option<Work>, Failure> {
        match instruction {
            Instruction::Enqueue(queue, command) => {
                for op in command.work() {
                    if let GpuOp::Launch(launch) = op {
                        self.modules.check(launch, device.info())?;
                    }
                }
                return Ok(Some(Work::Enqueue(queue, command)));
            }
            Instruction::Keep(graph, shape) => return Ok(Some(Work::Keep(graph, shape))),
            Instruction::Forget(graph) => return Ok(Some(Work::Forget(graph))),
            Instruction::Released(connection, count) => {
                return Ok(Some(Work::Released(connection, count)));
            }
            Instruction::Move(page_move) => {
                ensure(device.info().page_bytes > 0, Violation::MoveWithoutPages)?;
                self.pages.enqueue(page_move)?;
            }
            Instruction::Code(at, part) => self.code.write(at, &part)?,
            Instruction::Record(kind, slot, entry) => {
                self.code.record((kind, slot), entry, &mut self.commands.outbox)?;
            }
            Instruction::List(kind) => self.code.list(kind, &mut self.commands.outbox)?,
            Instruction::Load(module, place) => self.modules.complete(module, place)?,
            Instruction::Preload(module, place, is_padded) => {
                self.modules.preload(Preload { module, place, is_padded })?;
            }
            Instruction::Round(start) => self.modules.round.end(start)?,
            Instruction::HoldOpening => self.modules.round.hold_opening(),
            Instruction::Describe(module) => self.modules.describe(module)?,
            Instruction::Unload(module) => self.modules.retire(module)?,
        }
        Ok(None)
    }
}
