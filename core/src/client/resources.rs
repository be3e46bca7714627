//! All that the operations of streams act on, and the command that each operation becomes.

use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::catalogue::Catalogue;
use super::code::Code;
use super::collectives::{Buffer, Collectives, GroupId};
use super::downloads::Recipient;
use super::forks::{Forks, Memory};
use super::gpu::Gpu;
use super::isolation::{Isolator, Owner};
use super::keep::OPEN;
use super::losses::Losses;
use super::peer_copies::{PeerCopies, Ticket};
use super::processes::{ProcessId, Processes};
use super::shared_memory::SharedMemory;
use super::uploads::Upload;
use crate::arena::Arena;
use crate::cached_graph::CachedGraphId;
use crate::device::{ChangeList, DeviceAddr, DeviceInfo, GpuId, Isolation, Region, Scan, Vendor};
use crate::failure::{Failure, Violation};
use crate::message::Command;
use crate::params::SessionParams;
use crate::program::{GpuOp, HOST_ADDRESSES, Op, Point, VIRTUAL_ADDRESSES};
use crate::record::QueueId;

/// A larger copy would keep the reserved units busy, and is rarely what a kernel polls for.
const SMALL_COPY_BYTES: u64 = 64 << 10;

pub(super) struct Resources {
    pub(super) params: SessionParams,
    pub(super) processes: Processes,
    pub(super) gpus: Vec<Gpu>,
    pub(super) peer_copies: PeerCopies,
    pub(super) collectives: Collectives,
    pub(super) forks: Forks,
    pub(super) losses: Losses,
    pub(super) isolator: Isolator,
    pub(super) host_addresses: Arena<ProcessId>,
    pub(super) virtual_addresses: Arena<ProcessId>,
    pub(super) shared: SharedMemory,
}

/// One step of a stream.
pub(super) enum StreamOp {
    Op(Op),
    /// The first half of a piece of a copy, and the GPU that it goes to.
    Send(Ticket, Region, GpuId),
    /// The second half, and the GPU that it comes from.
    Receive(Ticket, Region, GpuId),
    /// A download of a call's input, for ranks that have yet to make theirs.
    Buffer(Region, Buffer),
    /// An upload of a piece of that.
    Unbuffer(Region, Bytes),
    /// A kernel that shows whether the GPU has [room](super::room), and the memory that it writes.
    Trial(DeviceAddr),
    /// A wait for a point of another process, if there is one. The client holds it until that has
    /// settled, since it will not if the process is killed.
    WaitForProcess(Option<(ProcessId, Point)>),
}

/// What a step in flight needs in order to settle, and what follows when it has.
#[derive(Default)]
pub(super) struct InFlight {
    /// The stream's latest command, up to this step.
    pub(super) command: u64,
    /// For a download, the end of its bytes in the queue's stream of data.
    pub(super) delivered: u64,
    pub(super) after: Option<Point>,
    /// Whether it runs kernels of the program's, and so may never end.
    pub(super) runs_kernels: bool,
    pub(super) may_write: bool,
    pub(super) output: Option<Output>,
    /// Whether a kernel of it may have more blocks than the GPU holds at once.
    pub(super) is_large_grid: bool,
    /// Whether it is a replay that puts nodes in an order which their graph does not have.
    pub(super) orders_branches: bool,
    /// Whether it is an upload or a wait, which may bring data that the client has yet to see.
    pub(super) brings_data: bool,
    /// Whether it may be over but for a kernel of ours.
    pub(super) may_need_room: bool,
    frees: Option<Freed>,
}

/// Where a step may put what it makes of the GPU's memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Output {
    /// In the allocation that has this address.
    At(DeviceAddr),
    Anywhere,
}

enum Freed {
    Memory(DeviceAddr),
    Slot(Ticket),
    CachedGraph(GpuId, CachedGraphId),
    /// Those that were lent to a replay in this one.
    Queues(GpuId, QueueId),
    /// The kernels that an isolated step has held back.
    Kernels(Owner),
    Group(GroupId),
}

impl StreamOp {
    pub(super) fn runs_kernels(&self) -> bool {
        matches!(self, Self::Op(Op::Gpu(GpuOp::Launch(_) | GpuOp::Replay { .. })))
    }

    /// Whether it may change host memory's copy on the GPU, as the program has it do.
    pub(super) fn may_write(&self) -> bool {
        self.runs_kernels()
            || matches!(self, Self::Op(Op::Gpu(GpuOp::Copy { .. } | GpuOp::Fill { .. })))
            || matches!(self, Self::Op(Op::Collectives(_)))
    }

    pub(super) fn output(&self) -> Option<Output> {
        match self {
            Self::Op(Op::Gpu(GpuOp::Copy { to, .. })) | Self::Receive(_, to, _) => {
                Some(Output::At(to.addr))
            }
            Self::Op(Op::Collectives(_)) => Some(Output::Anywhere),
            _ => self.runs_kernels().then_some(Output::Anywhere),
        }
    }

    /// With no more blocks than units, a kernel leaves the spare ones free.
    pub(super) fn is_large_grid(&self, gpu: &DeviceInfo) -> bool {
        match self {
            Self::Op(Op::Gpu(GpuOp::Launch(launch))) => {
                launch.grid.into_iter().fold(1, u32::saturating_mul) > gpu.compute_units
            }
            _ => self.runs_kernels(),
        }
    }

    /// Whether it may hold its queue for as long as the program likes.
    pub(super) fn may_block(&self) -> bool {
        self.runs_kernels()
            || matches!(self, Self::Op(Op::Wait(_) | Op::Collectives(_)))
            || matches!(self, Self::Receive(..) | Self::Trial(_))
    }

    /// A kernel's end is shown by one of ours. What waits for another stream is held up by that.
    pub(super) fn may_need_room(&self) -> bool {
        !matches!(
            self,
            Self::Op(Op::Wait(_) | Op::Collectives(_))
                | Self::Receive(..)
                | Self::Trial(_)
                | Self::WaitForProcess(_)
        )
    }

    /// Whether it stands for something that a local GPU does without a compute unit: a copy to or
    /// from the host, an event, or keeping host memory coherent.
    pub(super) fn needs_no_unit(&self) -> bool {
        match self {
            Self::Op(Op::Wait(awaited)) => awaited.stream.is_urgent(),
            Self::Op(
                Op::Upload { .. }
                | Op::Download { .. }
                | Op::Stamp
                | Op::Gpu(GpuOp::Patch(_) | GpuOp::Scan(_) | GpuOp::Snapshot(_)),
            ) => true,
            _ => false,
        }
    }

    pub(super) fn is_small_copy(&self) -> bool {
        matches!(self, Self::Op(Op::Upload { to: it, .. } | Op::Download { from: it, .. }) if it.bytes() <= SMALL_COPY_BYTES)
    }

    pub(super) fn brings_data(&self) -> bool {
        matches!(self, Self::Op(Op::Upload { .. } | Op::Wait(_)))
    }
}

impl Resources {
    pub(super) fn new(params: &SessionParams, gpus: Vec<DeviceInfo>) -> Self {
        let catalogue = |_| Arc::new(Mutex::new(Catalogue::new(None)));
        let catalogues: Vec<_> = gpus.chunks(params.gpus.into()).map(catalogue).collect();
        let gpus = GpuId::all(gpus.len()).zip(gpus).map(|(id, info)| {
            let catalogue = Arc::clone(&catalogues[usize::from(id.0 / params.gpus)]);
            Gpu::new(params, id, info, Code::new(id, catalogue))
        });
        Self {
            params: params.clone(),
            processes: Processes::default(),
            gpus: gpus.collect(),
            peer_copies: PeerCopies::new(params),
            collectives: Collectives::default(),
            forks: Forks::default(),
            losses: Losses::default(),
            isolator: Isolator::default(),
            host_addresses: Arena::new(HOST_ADDRESSES),
            virtual_addresses: Arena::new(VIRTUAL_ADDRESSES),
            shared: SharedMemory::default(),
        }
    }

    /// A GPU that a process has named.
    pub(super) fn gpu(&mut self, id: GpuId) -> Result<&mut Gpu, Failure> {
        self.gpus.get_mut(id.index()).ok_or_else(|| Failure::from(Violation::NoSuchGpu))
    }

    /// Says whether the process had an allocation there.
    pub(super) fn free(&mut self, addr: DeviceAddr, process: ProcessId) -> bool {
        self.losses.free(process, addr);
        let frees = |gpu: &mut Gpu| {
            gpu.arena.free(addr, process)
                || gpu.quarantine.free(addr, process, &mut gpu.pages, &mut gpu.queues)
        };
        self.shared.free(addr, process, &mut self.gpus)
            || self.gpus.iter_mut().any(frees)
            || self.host_addresses.free(addr, process)
            || self.virtual_addresses.free(addr, process)
    }

    /// Takes addresses for host memory that share no page of any GPU with others.
    pub(super) fn allocate_addresses(
        &mut self,
        len: u64,
        process: ProcessId,
    ) -> Option<DeviceAddr> {
        let page = self.gpus.iter().map(|gpu| gpu.info.page_bytes).max()?;
        self.host_addresses.allocate(len.checked_next_multiple_of(page)?, process)
    }

    /// The same, for addresses that a program is to put memory behind.
    pub(super) fn reserve_addresses(
        &mut self,
        len: u64,
        alignment: u64,
        process: ProcessId,
    ) -> Option<DeviceAddr> {
        let page = self.gpus.iter().map(|gpu| gpu.info.page_bytes).max()?;
        let len = len.max(1).checked_next_multiple_of(page)?;
        let alignment = alignment.checked_next_power_of_two()?.max(page);
        self.virtual_addresses.allocate_aligned(len, alignment, process)
    }

    pub(super) fn memory(&self) -> Memory<'_> {
        Memory {
            gpus: &self.gpus,
            addresses: [&self.host_addresses, &self.virtual_addresses],
            shared: &self.shared,
        }
    }

    /// The workers have gone.
    pub(super) fn reset(&mut self) {
        self.peer_copies.reset();
        self.shared.reset();
        self.collectives.reset();
        for (id, gpu) in GpuId::all(self.gpus.len()).zip(&mut self.gpus) {
            gpu.reset(&self.params, id, &mut self.processes);
        }
    }

    /// Frees all that a process has, once it has no work left.
    pub(super) fn release_process(&mut self, process: ProcessId) {
        self.shared.free_all(process, &mut self.gpus);
        for gpu in &mut self.gpus {
            gpu.pages.unmap_all(process, &mut gpu.arena, &mut gpu.queues);
            gpu.quarantine.remove(process);
            gpu.arena.free_all(process);
            gpu.cached_graphs.forget_all(process, &mut gpu.queues);
            gpu.modules.remove_all(process, &mut gpu.queues);
        }
        self.host_addresses.free_all(process);
        self.virtual_addresses.free_all(process);
        self.forks.remove(process);
        self.losses.remove(process);
    }

    /// Whether a step has a cooperative grid that no other may run beside: two that each held a part
    /// of the GPU would wait for ever. Drivers see to that, but a padded bus goes past AMD's.
    pub(super) fn takes_turns(&self, gpu: GpuId, step: &StreamOp) -> bool {
        let Gpu { info, cached_graphs, .. } = &self.gpus[gpu.index()];
        let cooperates = match step {
            StreamOp::Op(Op::Gpu(GpuOp::Launch(launch))) => launch.cooperative,
            StreamOp::Op(Op::Gpu(GpuOp::Replay { cached_graph, .. })) => {
                cached_graphs.cooperates(*cached_graph)
            }
            _ => false,
        };
        cooperates && info.vendor == Vendor::Amd && self.params.mode.pads_bus()
    }

    /// Whether a step replays a cached graph of several strands.
    pub(super) fn has_branches(&self, gpu: GpuId, step: &StreamOp) -> bool {
        matches!(*step, StreamOp::Op(Op::Gpu(GpuOp::Replay { cached_graph, .. })) if self.gpus[gpu.index()].cached_graphs.strands(cached_graph) > 1)
    }

    /// Sends the command for the step that will be a process's `point`, if it needs one, and makes
    /// ready for what comes of it. Gives `None` if it must wait. The step waits for no other stream
    /// and no host function.
    pub(super) fn send(
        &mut self,
        process: ProcessId,
        point: Point,
        queue: QueueId,
        step: &StreamOp,
    ) -> Option<InFlight> {
        let here = point.stream.gpu();
        let takes_turns = self.takes_turns(here, step);
        let Self { params, gpus, peer_copies, collectives, processes, .. } = self;
        let Gpu { queues, uploads, downloads, cached_graphs, keep, .. } = &mut gpus[here.index()];
        let mut sent = InFlight::default();
        match *step {
            StreamOp::Op(Op::Gpu(GpuOp::Replay { cached_graph, .. })) => {
                let strands = if takes_turns { 1 } else { cached_graphs.strands(cached_graph) };
                let lent = queues.lend(queue, strands - 1);
                let Some(command) =
                    queues.send(queue, Command::Gpu(GpuOp::Replay { cached_graph, lent }))
                else {
                    queues.end_replay(queue);
                    return None;
                };
                sent.orders_branches =
                    cached_graphs.adds_order(cached_graph, 1 + lent.iter().count());
                (sent.command, sent.frees) = (command, Some(Freed::Queues(here, queue)));
            }
            StreamOp::Op(Op::Write(cached_graph, ref part)) => {
                cached_graphs.announce(cached_graph, queues);
                sent.command = queues.send(queue, Command::Write(cached_graph, part.clone()))?;
            }
            StreamOp::Op(Op::Forget(cached_graph)) => {
                sent.frees = Some(Freed::CachedGraph(here, cached_graph))
            }
            StreamOp::Op(Op::Gpu(ref op)) => {
                sent.command = queues.send(queue, Command::Gpu(op.clone()))?
            }
            StreamOp::Op(Op::Upload { transfer, to, .. }) => {
                let stream = (process, point.stream);
                if keep.as_mut().is_some_and(|keep| keep.open(stream, queue, (transfer, to))) {
                    sent.command = OPEN;
                } else {
                    sent.command = queues.send(queue, Command::Upload(to))?;
                    uploads.expect(queue, Upload::Transfer(process, transfer, to.addr, to.bytes()));
                }
            }
            StreamOp::Op(Op::Download { transfer, from }) => {
                sent.command = queues.send(queue, Command::Download(from))?;
                let recipient = Recipient::Transfer(process, transfer);
                sent.delivered = downloads.expect(queue, recipient, from.bytes());
            }
            StreamOp::Op(Op::Stamp) => {
                sent.command = queues.send(queue, Command::Stamp)?;
                queues.expect_stamp(queue, process, point);
            }
            StreamOp::Op(Op::Free(addr)) => sent.frees = Some(Freed::Memory(addr)),
            StreamOp::Op(Op::Wait(_) | Op::WaitForShared(_) | Op::Call)
            | StreamOp::WaitForProcess(_) => {}
            StreamOp::Op(Op::Collectives(ref calls)) => {
                let piece_bytes = params.schedule.peers.record.into();
                let place = ((process, point.stream), queue);
                let group = collectives.open(place, calls, piece_bytes, processes);
                queues.open_group(queue);
                (sent.command, sent.frees) = (OPEN, Some(Freed::Group(group)));
            }
            StreamOp::Buffer(from, ref buffer) => {
                sent.command = queues.send(queue, Command::Download(from))?;
                downloads.expect(queue, Recipient::Buffer(buffer.clone()), from.bytes());
            }
            StreamOp::Unbuffer(to, ref bytes) => {
                sent.command = queues.send(queue, Command::Upload(to))?;
                uploads.expect(queue, Upload::Relayed(bytes.clone()));
            }
            StreamOp::Trial(addr) => {
                // Of our kernels, a scan needs the most room. This one has nothing to compare.
                let scan = Scan {
                    table: addr,
                    entries: 0,
                    tiles: 0,
                    conflict: addr,
                    to: ChangeList { addr, capacity: 0 },
                    updates_shadows: false,
                    isolation: Isolation::None,
                };
                sent.command = queues.send(queue, Command::Gpu(GpuOp::Scan(scan)))?;
                sent.frees = Some(Freed::Memory(addr));
            }
            StreamOp::Send(ticket, from, target) => {
                let slot = peer_copies.begin(ticket, (here, target), queue)?;
                let peer_channel = params.peer_channel(here, target);
                let command = peer_channel.map_or(Command::Download(from), |peer_channel| {
                    Command::Send(peer_channel, slot, from)
                });
                let Some(command) = queues.send(queue, command) else {
                    peer_copies.end(ticket);
                    return None;
                };
                sent.command = command;
                if peer_channel.is_none() {
                    sent.delivered =
                        downloads.expect(queue, Recipient::Relay(ticket), from.bytes());
                }
            }
            StreamOp::Receive(ticket, to, source) => {
                if let Some(peer_channel) = params.peer_channel(source, here) {
                    sent.command = queues.send(
                        queue,
                        Command::Receive(peer_channel, peer_copies.slot(ticket)?, to),
                    )?;
                } else {
                    peer_copies.has_relayed(ticket, to.bytes()).then_some(())?;
                    sent.command = queues.send(queue, Command::Upload(to))?;
                    uploads.expect(queue, Upload::Relayed(peer_copies.take_relayed(ticket)));
                }
                sent.frees = Some(Freed::Slot(ticket));
            }
        }
        Some(sent)
    }

    /// The same for a step that asks for isolation. `running` is as for [`Isolator::admit`].
    pub(super) fn send_isolated(
        &mut self,
        owner @ (_, gpu): Owner,
        queue: QueueId,
        op: &GpuOp,
        running: Option<u64>,
    ) -> Option<InFlight> {
        let Gpu { queues, info, .. } = &mut self.gpus[gpu.index()];
        let (asked, traffic) = op.isolation()?;
        let can_preempt = traffic < info.preemption_bytes;
        let isolation = self.isolator.admit(owner, asked, running, can_preempt)?;
        let command = queues.send(queue, Command::Gpu(op.with_isolation(isolation)))?;
        self.isolator.begin(owner, isolation);
        let frees = (isolation != Isolation::Part).then_some(Freed::Kernels(owner));
        Some(InFlight { command, frees, ..InFlight::default() })
    }

    /// Has a queue wait for a command that has been sent to any. Gives `None` if it cannot yet: no
    /// server hears from another, so the client then does the waiting.
    pub(super) fn send_wait(
        &mut self,
        (here, queue): (GpuId, QueueId),
        (there, other): (GpuId, QueueId),
        command: u64,
    ) -> Option<InFlight> {
        (command != OPEN).then_some(())?;
        if self.gpus[there.index()].queues.is_complete(other, command) {
            return Some(InFlight::default());
        }
        let wait = match self.params.peer_channel(there, here) {
            Some(peer_channel) => Command::WaitForPeer(peer_channel, other, command),
            None => (here == there).then_some(Command::Wait(other, command))?,
        };
        let command = self.gpus[here.index()].queues.send(queue, wait)?;
        Some(InFlight { command, ..InFlight::default() })
    }

    /// Whether a step may not settle, though its commands are complete.
    pub(super) fn holds(&self, sent: &InFlight) -> bool {
        matches!(sent.frees, Some(Freed::Group(group)) if self.collectives.holds(group))
    }

    /// Does what follows from a step's settling.
    pub(super) fn settled(&mut self, process: ProcessId, sent: &InFlight) {
        match sent.frees {
            Some(Freed::Memory(addr)) => drop(self.free(addr, process)),
            Some(Freed::Slot(ticket)) => self.peer_copies.end(ticket),
            Some(Freed::CachedGraph(gpu, cached_graph)) => {
                let Gpu { cached_graphs, queues, .. } = &mut self.gpus[gpu.index()];
                cached_graphs.forget(cached_graph, queues);
            }
            Some(Freed::Queues(gpu, queue)) => self.gpus[gpu.index()].queues.end_replay(queue),
            Some(Freed::Kernels(owner)) => self.isolator.end(owner),
            Some(Freed::Group(group)) => self.collectives.end(group, &mut self.peer_copies),
            None => {}
        }
    }
}
