//! Keeps the zeros that stand for a dead process's uploads from the processes that share its memory.
//!
//! An upload's command is sent before its data, and so is the work behind it. If the process goes, zeros
//! take the place of the rest, so that the queue moves on. They may land in shared memory, and any work in
//! flight may compute from them and write there. Whoever has such memory has [lost](super::losses) it.

use super::Client;
use super::processes::ProcessId;
use super::resources::Output;
use crate::device::DeviceAddr;

impl Client {
    /// Call once a process has left its communicators, with the address of each of its uploads that gets
    /// zeros. Gives the processes that must be abandoned too, since their work may read wrong results.
    pub(super) fn contain_zeros(
        &mut self,
        process: ProcessId,
        zeroed: &[DeviceAddr],
    ) -> Vec<ProcessId> {
        let Self { resources, streams, .. } = self;
        let has_lost = resources.losses.is_to_zeros(process);
        if zeroed.is_empty() && !has_lost {
            return Vec::new();
        }
        let mut outputs = streams.outputs(process, !has_lost);
        outputs.extend(zeroed.iter().copied().map(Output::At));
        let landed = outputs.iter().filter_map(|&output| match output {
            Output::At(addr) => resources.shared.start_of(addr),
            Output::Anywhere => None,
        });
        let mut spoiled: Vec<_> = landed.map(|addr| (process, addr)).collect();
        if outputs.contains(&Output::Anywhere) {
            // The other ranks of its collectives hear of the breakage, but their streams have gone on.
            for writer in [process].into_iter().chain(resources.collectives.held_processes()) {
                spoiled.extend(resources.shared.held_by(writer).map(|addr| (writer, addr)));
            }
        }
        let mut busy = Vec::new();
        for (writer, addr) in spoiled {
            for holder in resources.shared.spoil(addr).into_iter().filter(|&it| it != writer) {
                resources.losses.add_zeros(holder, addr);
                busy.extend((streams.left(holder) > 0).then_some(holder));
            }
        }
        busy
    }
}
