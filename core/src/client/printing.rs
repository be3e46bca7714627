//! Hands a GPU's [console](crate::console) messages to the process whose kernel made them.
//!
//! A message does not say which that was. But it comes before the news that its kernel has ended, so it
//! is one of those that have kernels in flight.

use super::Client;
use super::diagnostics::Diagnostic;
use super::processes::ProcessId;
use crate::console::Message;
use crate::device::GpuId;
use crate::failure::Failure;
use crate::limits::{PIECE_BYTES, UNREAD_TEXT_BYTES};
use crate::program::Notice;

impl Client {
    pub(super) fn pass_on_text(&mut self, gpu: GpuId) -> Result<(), Failure> {
        loop {
            let messages = &mut self.resources.gpus[gpu.index()].messages;
            let mut batch = Vec::new();
            let mut cost = 0;
            while cost < PIECE_BYTES
                && let Some(message) = messages.pop()?
            {
                cost += message.cost();
                batch.push(message);
            }
            if batch.is_empty() {
                return Ok(());
            }
            self.print(gpu, batch);
        }
    }

    fn print(&mut self, gpu: GpuId, batch: Vec<Message>) {
        let Some(process) = self.printer(gpu) else { return };
        if self.resources.processes.unread_text(process) < UNREAD_TEXT_BYTES {
            self.resources.processes.tell(process, Notice::Printed(batch));
        } else {
            self.diagnostics.push_once(process, Diagnostic::TextDropped);
        }
    }

    fn printer(&mut self, gpu: GpuId) -> Option<ProcessId> {
        let mut running: Vec<_> = self.streams.with_kernels_on(gpu).collect();
        running.dedup();
        if running.len() > 1 {
            let table = &self.resources.gpus[gpu.index()].modules.table;
            running.retain(|&process| table.may_print(process));
        }
        for &process in running.iter().filter(|_| running.len() > 1) {
            self.diagnostics.push_once(process, Diagnostic::TextOfSeveral);
        }
        running.into_iter().find(|&process| self.resources.processes.is_live(process))
    }
}
