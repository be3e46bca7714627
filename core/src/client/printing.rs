//! Hands a GPU's [console](crate::console) messages to the process whose kernel made them.

use super::Client;
use super::diagnostics::Diagnostic;
use super::gpu::Gpu;
use super::processes::ProcessId;
use super::resources::Resources;
use crate::console::{Kind, Message, Owner, mention_loss};
use crate::device::{GpuId, Vendor};
use crate::failure::{Failure, FaultKind};
use crate::limits::{PIECE_BYTES, UNREAD_TEXT_BYTES};
use crate::program::Notice;

impl Client {
    pub(super) fn pass_on_text(&mut self, id: GpuId) -> Result<(), Failure> {
        let mut batch = Vec::new();
        let mut cost = 0;
        let mut owner = Owner::NONE;
        while let Some((next, message)) = self.resources.gpus[id.index()].messages.pop()? {
            self.resources.gpus[id.index()].has_asserted |= message.kind == Kind::CudaAssertion;
            if next != owner || cost >= PIECE_BYTES {
                self.print(id, owner, std::mem::take(&mut batch));
                owner = next;
                cost = 0;
            }
            cost += message.cost();
            batch.push(message);
        }
        self.print(id, owner, batch);
        Ok(())
    }

    /// Adds to a worker's fault what only the client knows of kernels' text.
    pub(super) fn explain_fault(&self, failure: Failure) -> Failure {
        let Resources { gpus, params, .. } = &self.resources;
        let is_nvidia = gpus.iter().all(|gpu| gpu.info.vendor == Vendor::Nvidia);
        let (kind, mut text) = match failure {
            // The driver tells a failed assertion from any other trap, but takes ours for a plain one.
            Failure::Fault(FaultKind::Trap, _) if gpus.iter().any(|gpu| gpu.has_asserted) => {
                (FaultKind::Assertion, "device-side assert triggered (CUDA error 710)".into())
            }
            Failure::Fault(FaultKind::Trap, text) if is_nvidia => (FaultKind::Other, text),
            Failure::Fault(kind, text) if is_nvidia => (kind, text),
            other => return other,
        };
        let may_have_given_up = |(id, gpu): (u8, &Gpu)| {
            let may_print = |process| gpu.modules.table.may_print(process);
            gpu.info.reserved_units == 0 && self.streams.with_kernels_on(GpuId(id)).any(may_print)
        };
        if params.mode.pads_bus() && (0..).zip(gpus).any(may_have_given_up) {
            mention_loss(&mut text);
        }
        Failure::Fault(kind, text)
    }

    fn print(&mut self, gpu: GpuId, owner: Owner, batch: Vec<Message>) {
        if batch.is_empty() {
            return;
        }
        let Some(process) = self.printer(gpu, owner) else { return };
        if self.resources.processes.unread_text(process) < UNREAD_TEXT_BYTES {
            self.resources.processes.tell(process, Notice::Printed(batch));
        } else {
            self.diagnostics.push_once(process, Diagnostic::TextDropped);
        }
    }

    /// A process may have the owner of one that has gone, but it does not begin until that one's kernels
    /// have ended.
    fn printer(&mut self, gpu: GpuId, owner: Owner) -> Option<ProcessId> {
        let owner = if owner == Owner::NONE { self.parent(gpu)?.owner() } else { owner };
        let processes = &self.resources.processes;
        processes.live().find(|&process| process.owner() == owner && processes.has_begun(process))
    }

    /// A kernel that another has launched cannot tell whose it is. But its text comes before the news that
    /// its parent has ended. If that leaves several processes, they fail.
    fn parent(&mut self, gpu: GpuId) -> Option<ProcessId> {
        let mut running: Vec<_> = self.streams.with_kernels_on(gpu).collect();
        running.dedup();
        let table = &self.resources.gpus[gpu.index()].modules.table;
        if running.len() > 1 && running.iter().any(|&process| table.children_may_print(process)) {
            running.retain(|&process| table.children_may_print(process));
        }
        if let [process] = running[..] {
            return Some(process);
        }
        running.retain(|&process| self.resources.processes.is_live(process));
        running.into_iter().for_each(|process| self.reject(process, Failure::TextOfSeveral));
        None
    }
}
