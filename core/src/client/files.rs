//! How the client's host hands over the code in the program's files, to be
//! [preloaded](crate::loading).
//!
//! The core reads no file. Its host calls [`Client::begin_opening`] before the program starts, reads
//! the program's own file, and calls [`Client::preload`] for no process. Later it reads the files
//! that each [`Request::Files`](crate::program::Request::Files) names, and calls that again for the
//! process, before it passes on the process's next request.

use super::catalogue::{CodeId, CodeNamer};
use super::gpu::Gpu;
use super::preloads::Library;
use super::transfers::Tally;
use super::{Client, ProcessId};
use crate::device::{DeviceInfo, GpuId};
use crate::rate::Loads;

impl Client {
    /// What the program is told of a GPU.
    pub fn gpu(&self, gpu: GpuId) -> &DeviceInfo {
        &self.resources.gpus[gpu.index()].info
    }

    /// Holds all work back until every GPU has had a [`preload`](Self::preload) for no process. The
    /// store remembers code for later sessions under `program`, which must not depend on the input.
    pub fn begin_opening(&mut self, program: &[u8]) {
        self.resources.gpus.iter_mut().for_each(|gpu| gpu.preloads.open(program));
    }

    /// In place of that, for a session whose programs are not known at its start. The store then
    /// remembers no program, and the ledger counts the files of each.
    pub fn count_all_files(&mut self) {
        self.resources.gpus.iter_mut().for_each(|gpu| gpu.preloads.count_all_files());
    }

    /// What names code for a GPU's server.
    pub fn namer(&self, gpu: GpuId) -> CodeNamer {
        self.resources.gpus[gpu.index()].code.namer()
    }

    /// Sends a file's code to a GPU's server, unless that has it. `expanded` names the form in which
    /// a process will ask for it, if that is another. Says whether the session had room.
    pub fn add_code(
        &mut self,
        gpu: GpuId,
        id: CodeId,
        bytes: Vec<u8>,
        expanded: Option<CodeId>,
    ) -> bool {
        for Gpu { preloads, queues, .. } in &mut self.resources.gpus {
            preloads.hold_opening(queues);
        }
        let has_room = self.resources.gpus[gpu.index()].code.add(id, bytes, expanded);
        self.advance();
        has_room
    }

    /// The bytes of code that have reached a GPU's server, and those that the client still holds for it.
    /// It is `None` once any process has work, which a wait for that code would hold up.
    pub fn code_tally_at_start(&self, gpu: GpuId) -> Option<Tally> {
        let processes = &self.resources.processes;
        let is_starting = !processes.live().any(|process| processes.has_begun(process));
        is_starting.then(|| self.resources.gpus[gpu.index()].code.tally())
    }

    /// Has a GPU load libraries whose code has been [added](Self::add_code): a process's, or those of
    /// the program before it starts.
    pub fn preload(&mut self, process: Option<ProcessId>, gpu: GpuId, libraries: &[Library]) {
        let preloads = &mut self.resources.gpus[gpu.index()].preloads;
        match process {
            None => preloads.add_common(libraries),
            Some(it) if self.resources.processes.is_live(it) => preloads.add(it, libraries),
            Some(_) => {}
        }
        self.advance();
    }

    /// How often running kernels have been [preempted](crate::device::Isolation), over all GPUs.
    pub fn preemptions(&self) -> u64 {
        self.resources.isolator.preemptions
    }

    /// The loads that may have depended on the program's input, over all GPUs.
    pub fn loads(&self) -> Loads {
        let of_gpu = |Gpu { preloads, modules, .. }: &Gpu| Loads {
            late: modules.late,
            between_moments: modules.between_moments,
            unloads: modules.unloads_seen,
            ..preloads.seen
        };
        self.resources.gpus.iter().map(of_gpu).fold(Loads::default(), Loads::plus)
    }
}
