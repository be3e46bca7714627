//! The scripts that one GPU's worker keeps, and the room that is left for more.

use std::collections::BTreeMap;

use super::processes::ProcessId;
use super::queues::Queues;
use crate::failure::{Failure, ensure};
use crate::limits::SCRIPT_BYTES;
use crate::message::Instruction;
use crate::script::{Part, ScriptId, Shape};

#[derive(Default)]
pub(super) struct Scripts {
    all: BTreeMap<ScriptId, Script>,
    bytes: u64,
    last_id: u64,
}

struct Script {
    owner: ProcessId,
    shape: Shape,
    /// The steps that have been enqueued.
    written: u64,
    /// The worker hears of a script only with its first part, when there is room to send that.
    announced: bool,
    /// Its end has been enqueued.
    closed: bool,
    /// It was with a worker that has gone.
    lost: bool,
}

impl Scripts {
    pub(super) fn reserve(&mut self, owner: ProcessId, shape: Shape) -> Option<ScriptId> {
        (shape.steps() > 0 && shape.cost() <= SCRIPT_BYTES - self.bytes).then(|| {
            self.bytes += shape.cost();
            self.last_id += 1;
            let script =
                Script { owner, shape, written: 0, announced: false, closed: false, lost: false };
            self.all.insert(ScriptId(self.last_id), script);
            ScriptId(self.last_id)
        })
    }

    pub(super) fn check_part(
        &mut self,
        process: ProcessId,
        id: ScriptId,
        part: &Part,
    ) -> Result<(), Failure> {
        let script = self.open(process, id)?;
        part.iter().try_for_each(|(place, step)| {
            ensure(
                script.shape.admits(script.written, *place, step),
                "a misplaced step of a script",
            )?;
            script.written = script.written.max(u64::from(*place) + 1);
            Ok(())
        })
    }

    pub(super) fn check_replay(&mut self, process: ProcessId, id: ScriptId) -> Result<(), Failure> {
        let script = self.open(process, id)?;
        ensure(script.written == script.shape.steps(), "a replay of an unfinished script")
    }

    pub(super) fn close(&mut self, process: ProcessId, id: ScriptId) -> Result<(), Failure> {
        self.open(process, id).map(|script| script.closed = true)
    }

    /// Called before each part is sent.
    pub(super) fn announce(&mut self, id: ScriptId, queues: &mut Queues) {
        if let Some(script) = self.all.get_mut(&id).filter(|script| !script.announced) {
            script.announced = true;
            queues.instruct(&Instruction::Keep(id, script.shape));
        }
    }

    pub(super) fn steps(&self, id: ScriptId) -> u64 {
        self.all.get(&id).map_or(0, |script| script.shape.steps())
    }

    /// The lanes of a script that have steps.
    pub(super) fn lanes(&self, id: ScriptId) -> usize {
        let last = self
            .all
            .get(&id)
            .and_then(|script| script.shape.lanes.iter().rposition(|&steps| steps > 0));
        last.map_or(1, |last| last + 1)
    }

    pub(super) fn forget(&mut self, id: ScriptId, queues: &mut Queues) {
        let Some(script) = self.all.remove(&id) else { return };
        self.bytes -= script.shape.cost();
        if script.announced {
            queues.instruct(&Instruction::Forget(id));
        }
    }

    pub(super) fn forget_all(&mut self, process: ProcessId, queues: &mut Queues) {
        let owned = self.all.iter().filter(|(_, script)| script.owner == process);
        owned
            .map(|(&id, _)| id)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.forget(id, queues));
    }

    /// The worker has gone, with all that it kept.
    pub(super) fn reset(&mut self) {
        for script in self.all.values_mut() {
            script.lost |= std::mem::take(&mut script.announced);
        }
    }

    pub(super) fn has_lost(&self, process: ProcessId) -> bool {
        self.all.values().any(|script| script.owner == process && script.lost && !script.closed)
    }

    fn open(&mut self, process: ProcessId, id: ScriptId) -> Result<&mut Script, Failure> {
        let script =
            self.all.get_mut(&id).filter(|script| script.owner == process && !script.closed);
        script.ok_or_else(|| Failure::Protocol("no such script".into()))
    }
}
