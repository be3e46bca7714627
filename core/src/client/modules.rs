//! Code objects on their way to the server, and what it said of those that it loaded.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::processes::{ProcessId, Processes};
use super::queues::Queues;
use crate::device::{DeviceAddr, Extent, KernelInfo, Launch, ModuleId, ModuleInfo};
use crate::failure::{Failure, printable};
use crate::limits::{MODULE_BYTES, MODULES};
use crate::message::Instruction;
use crate::program::{Notice, Question};

/// Code goes in parts of this size, between commands.
const PART_BYTES: usize = 16 << 10;
/// The most code that waits in the client to be sent.
const WAITING_BYTES: usize = 4 * MODULE_BYTES;

#[derive(Default)]
pub(super) struct Modules {
    /// What each process has sent of its next module, or `None` if that has passed a limit.
    partial: BTreeMap<ProcessId, Option<Vec<u8>>>,
    unsent: VecDeque<(Asker, Bytes)>,
    unanswered: VecDeque<Asker>,
    /// The kernels of each module, by its number. One that failed to load has none.
    kernels: Vec<Vec<KernelInfo>>,
    globals: BTreeMap<DeviceAddr, Extent>,
}

struct Asker {
    process: ProcessId,
    question: Question,
    len: usize,
}

impl Modules {
    pub(super) fn append(&mut self, process: ProcessId, part: &[u8]) {
        let waiting = self.partial.values().flatten().map(Vec::len).sum::<usize>()
            + self.unsent.iter().map(|(asker, _)| asker.len).sum::<usize>();
        let image = self.partial.entry(process).or_insert(Some(Vec::new()));
        image.take_if(|image| {
            image.len() + part.len() > MODULE_BYTES || waiting + part.len() > WAITING_BYTES
        });
        if let Some(image) = image {
            image.extend_from_slice(part);
        }
    }

    /// Queues the parts that a process has sent, or says why they cannot be loaded.
    pub(super) fn submit(&mut self, process: ProcessId, question: Question) -> Result<(), String> {
        let count = self.kernels.len() + self.unanswered.len() + self.unsent.len();
        Err(match self.partial.remove(&process) {
            None => "the module is empty".into(),
            Some(None) => format!(
                "a module is at most {} MiB, and at most {} MiB can wait to be sent",
                MODULE_BYTES >> 20,
                WAITING_BYTES >> 20
            ),
            Some(Some(_)) if count >= MODULES as usize => {
                format!("a session loads at most {MODULES} modules")
            }
            Some(Some(image)) => {
                self.unsent
                    .push_back((Asker { process, question, len: image.len() }, image.into()));
                return Ok(());
            }
        })
    }

    pub(super) fn abandon(&mut self, process: ProcessId) {
        self.partial.remove(&process);
        // One that has begun must be finished: the server holds its first parts.
        self.unsent.retain(|(asker, rest)| asker.process != process || rest.len() < asker.len);
    }

    /// Sends the next part, if the server has room for all of its module. Says whether it did.
    pub(super) fn dispatch(&mut self, queues: &mut Queues) -> bool {
        let Some((asker, rest)) = self.unsent.front_mut() else { return false };
        if self.unanswered.iter().map(|earlier| earlier.len).sum::<usize>() + asker.len
            > MODULE_BYTES
        {
            return false;
        }
        queues.instruct(&Instruction::Code(rest.split_to(rest.len().min(PART_BYTES))));
        if let Some((asker, _)) = self.unsent.pop_front_if(|(_, rest)| rest.is_empty()) {
            queues.instruct(&Instruction::Load);
            self.unanswered.push_back(asker);
        }
        true
    }

    pub(super) fn loaded(
        &mut self,
        outcome: Result<ModuleInfo, String>,
        processes: &mut Processes,
    ) -> Result<(), Failure> {
        let asker = self
            .unanswered
            .pop_front()
            .ok_or_else(|| Failure::Protocol("a load that was not asked for".into()))?;
        let id = ModuleId(self.kernels.len() as u32);
        let ModuleInfo { kernels, globals } = outcome.clone().unwrap_or_default();
        self.kernels.push(kernels);
        for global in globals {
            // Variables can alias. The longest at an address covers the others.
            let extent = self.globals.entry(global.extent.addr).or_insert(global.extent);
            extent.len = extent.len.max(global.extent.len);
        }
        let outcome = outcome.map(|info| (id, info)).map_err(|why| printable(&why));
        processes.tell(asker.process, Notice::Loaded(asker.question, outcome));
        Ok(())
    }

    pub(super) fn kernel(&self, launch: &Launch) -> Option<&KernelInfo> {
        self.kernels.get(launch.module.0 as usize)?.get(launch.kernel as usize)
    }

    pub(super) fn has_global(&self, span: Extent) -> bool {
        self.globals.range(..=span.addr).rev().any(|(_, global)| global.contains(span))
    }
}
