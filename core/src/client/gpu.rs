//! The client's state for one GPU: its memory, its modules, and what is on its way there and back.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::cached_graphs::CachedGraphs;
use super::code::Code;
use super::downloads::Downloads;
use super::keep::Keep;
use super::modules::Modules;
use super::pages::Pages;
use super::peer_copies::PeerCopies;
use super::preloads::Preloads;
use super::processes::{ProcessId, Processes};
use super::quarantine::Quarantine;
use super::queues::Queues;
use super::transfers::{Tally, Transfers};
use super::uploads::{RecordContent, Uploads};
use super::usage::Usage;
use crate::arena::Arena;
use crate::bulk::Bulk;
use crate::cached_graph::{part_cost, work_in, work_in_mut};
use crate::codec::Inbox;
use crate::console::{Messages, Owner};
use crate::device::{
    ChangeList, DeviceAddr, DeviceInfo, Direction, Extent, GpuId, Isolation, Patch, Patches,
    Region, ScanEntry, Vendor,
};
use crate::failure::{Failure, Violation, ensure};
use crate::limits::ARGUMENT_BYTES;
use crate::message::{Progress, Report};
use crate::monitor::{GpuStatus, GpuUser, Readings};
use crate::params::{Connection, SessionParams};
use crate::program::{GpuOp, Op};
use crate::record::{Header, QueueId};
use crate::store::{Growth, Kind};

/// A server that offers pages of another size is taken to have none.
const PAGE_BYTES: RangeInclusive<u64> = 64 << 10..=1 << 30;

pub(super) struct Gpu {
    pub(super) info: DeviceInfo,
    pub(super) arena: Arena<ProcessId>,
    pub(super) pages: Pages,
    pub(super) quarantine: Quarantine,
    pub(super) queues: Queues,
    pub(super) uploads: Uploads,
    /// With `--keep`, until the first worker has gone.
    pub(super) keep: Option<Keep>,
    /// What that had added when its worker was given up. The worker may yet live to store it.
    pub(super) earlier_growth: Growth,
    pub(super) downloads: Downloads,
    pub(super) code: Code,
    pub(super) modules: Modules,
    pub(super) preloads: Preloads,
    pub(super) cached_graphs: CachedGraphs,
    pub(super) usage: Usage,
    pub(super) messages: Messages,
    /// Whether one of those has told of a failed assertion.
    pub(super) has_asserted: bool,
    readings: Option<Readings>,
    /// The bytes in a record of data, up and down.
    records: [u64; 2],
    inbox: Inbox<{ crate::limits::TABLE_BYTES }>,
    /// The latest report. The next may not go back on it.
    progress: Progress,
    /// For each connection, the records with content that have been sent, and its window.
    transit: Vec<(u64, u64)>,
    /// For each connection, the bytes of code or data in each record that the worker has yet to take.
    untaken: Vec<VecDeque<u64>>,
    kernels: u64,
}

impl Gpu {
    pub(super) fn new(params: &SessionParams, id: GpuId, mut info: DeviceInfo, code: Code) -> Self {
        if !info.page_bytes.is_power_of_two() || !PAGE_BYTES.contains(&info.page_bytes) {
            info.page_bytes = 0;
        }
        let window = |connection| params.flow(connection, Direction::Up).window;
        let transit: Vec<_> =
            params.connections().map(|connection| (0, window(connection))).collect();
        Self {
            arena: Arena::new(info.arena),
            pages: Pages::new(info.page_bytes),
            quarantine: Quarantine::default(),
            queues: Queues::new(params),
            uploads: Uploads::new(params, id),
            downloads: Downloads::new(params),
            keep: None,
            earlier_growth: Growth::default(),
            code,
            modules: Modules::default(),
            preloads: Preloads::default(),
            cached_graphs: CachedGraphs::default(),
            usage: Usage::default(),
            messages: Messages::default(),
            has_asserted: false,
            readings: None,
            records: [params.schedule.up, params.schedule.down].map(|lane| lane.record.into()),
            inbox: Inbox::default(),
            progress: Progress::none(params),
            untaken: vec![VecDeque::new(); transit.len()],
            kernels: 0,
            transit,
            info,
        }
    }

    /// The worker has gone. The next starts with all its credit, and knows nothing.
    pub(super) fn reset(&mut self, params: &SessionParams, id: GpuId, processes: &mut Processes) {
        self.queues = Queues::new(params);
        let meters = (self.uploads.meter.carry_over(), self.downloads.meter.carry_over());
        self.uploads = Uploads::new(params, id);
        self.downloads = Downloads::new(params);
        (self.uploads.meter, self.downloads.meter) = meters;
        self.untaken.iter_mut().for_each(VecDeque::clear);
        if let Some(mut keep) = self.keep.take() {
            self.earlier_growth = keep.kept.growth();
            keep.kept.release(None, &mut self.arena);
        }
        self.code.reset();
        self.preloads.reset();
        self.modules.reset(processes, &mut self.queues);
        self.pages.reset(&mut self.arena, &mut self.queues, processes);
        self.cached_graphs.reset();
        self.inbox = Inbox::default();
        self.messages = Messages::default();
        self.has_asserted = false;
        self.progress = Progress::none(params);
        self.transit.iter_mut().for_each(|(sent, _)| *sent = 0);
    }

    /// Takes the next piece that a process was asked for.
    pub(super) fn supply(&mut self, process: ProcessId, bytes: Bulk) -> Result<(), Failure> {
        let kept = self.uploads.supply(process, bytes)?;
        if let Some(((transfer, bytes), keep)) = kept.zip(self.keep.as_mut()) {
            keep.supply(process, transfer, bytes);
        }
        Ok(())
    }

    /// Whether a kept upload has more commands to send to a queue.
    pub(super) fn has_open_upload(&self, queue: QueueId) -> bool {
        self.keep.as_ref().is_some_and(|keep| keep.is_open_in(queue))
    }

    /// Takes memory for a process, aligned as its vendor's is. NVIDIA's textures need that.
    pub(super) fn allocate(&mut self, len: u64, process: ProcessId) -> Option<DeviceAddr> {
        let alignment = if self.info.vendor == Vendor::Nvidia { 512 } else { 256 };
        self.arena.allocate_aligned(
            len.max(1).checked_next_multiple_of(alignment)?,
            alignment,
            process,
        )
    }

    /// The bytes that processes could still allocate.
    pub(super) fn free_bytes(&self) -> u64 {
        self.arena.free_bytes() + self.keep.as_ref().map_or(0, |keep| keep.kept.borrowed_bytes())
    }

    /// Its users are those that have any of its memory, or all if it is a session's only GPU.
    pub(super) fn status(&self, processes: &Processes, is_alone: bool) -> GpuStatus {
        let held = self.arena.bytes_by_owner();
        let user = |(process, pid)| {
            let bytes = held.get(&process).copied().or(is_alone.then_some(0))?;
            Some(GpuUser { pid, bytes })
        };
        let users = processes.identified().filter_map(user).collect();
        GpuStatus { free_bytes: self.free_bytes(), readings: self.readings, users }
    }

    /// The process that has a byte of this GPU's memory.
    pub(super) fn owner_at(&self, addr: DeviceAddr) -> Option<ProcessId> {
        self.arena.owner_at(addr).or_else(|| self.modules.table.owner_of(Extent { addr, len: 1 }))
    }

    /// All of this GPU's memory that a process has.
    pub(super) fn owned_by(&self, process: ProcessId) -> impl Iterator<Item = Extent> {
        self.arena.owned_by(process).chain(self.modules.table.globals_of(process))
    }

    pub(super) fn has_content(&self, connection: Connection) -> bool {
        let (sent, window) = self.transit[connection.wire_index()];
        let ready = match connection {
            Connection::Commands => self.queues.has_record(),
            _ => self.uploads.next_queue().is_some(),
        };
        ready && sent - self.progress.taken[connection.wire_index()] < window
    }

    pub(super) fn take_content(
        &mut self,
        connection: Connection,
        processes: &mut Processes,
        content: &mut RecordContent,
    ) {
        let is_commands = connection == Connection::Commands;
        if !self.has_content(connection) {
            return;
        }
        self.transit[connection.wire_index()].0 += 1;
        if is_commands {
            self.queues.take_record(content);
            self.usage.command_bytes += content.bytes();
        } else {
            self.uploads.take_record(processes, content);
            self.usage.up_bytes += content.bytes();
        }
        let bytes =
            if is_commands { self.code.fill(content.bytes()) } else { content.data_bytes() };
        self.untaken[connection.wire_index()].push_back(bytes);
    }

    /// Takes code or a load one step further, for the processes that may. Says whether it did.
    pub(super) fn dispatch_code(
        &mut self,
        may: impl Fn(ProcessId, &Processes) -> bool,
        processes: &mut Processes,
    ) -> bool {
        let Self { code, modules, preloads, queues, .. } = self;
        modules.given.drain(..).for_each(|id| preloads.remember(id, code));
        queues.has_room()
            && (preloads.dispatch(self.kernels > 0, &mut modules.table, code, queues)
                || modules.dispatch(
                    |it, all| may(it, all) && !preloads.holds(it),
                    code,
                    processes,
                    queues,
                )
                || code.dispatch(queues))
    }

    pub(super) fn transfers(&self) -> Transfers {
        Transfers {
            up: self.uploads.meter.tally(),
            down: self.downloads.meter.tally(),
            code: Tally {
                count: self.modules.table.count.into(),
                is_awaited: self.modules.awaited().next().is_some() || self.preloads.is_busy(),
                ..self.code.tally()
            },
            kernels: self.kernels,
        }
    }

    /// Adds a checked operation to the usage and the transfers.
    pub(super) fn count(&mut self, process: ProcessId, op: &Op) {
        let submissions = match op {
            Op::Gpu(GpuOp::Replay { cached_graph, .. }) => self.cached_graphs.steps(*cached_graph),
            Op::Upload { to, .. } => to.bytes().div_ceil(self.records[0]),
            Op::Download { from, .. } => from.bytes().div_ceil(self.records[1]),
            Op::Gpu(_) | Op::Stamp | Op::Write(..) | Op::Collectives(_) => 1,
            Op::Wait(_) | Op::WaitForShared(_) | Op::Call | Op::Free(_) | Op::Forget(_) => 0,
        };
        self.usage.launches = self.usage.launches.saturating_add(submissions);
        match op {
            Op::Upload { to, .. } => self.uploads.meter.ask(process, to.bytes()),
            Op::Download { from, .. } => self.downloads.meter.ask(process, from.bytes()),
            Op::Gpu(GpuOp::Launch(_) | GpuOp::Replay { .. }) => {
                self.kernels = self.kernels.saturating_add(submissions)
            }
            _ => {}
        }
    }

    /// Checks an operation as it is enqueued, and gives its launches their owner.
    pub(super) fn check(&mut self, process: ProcessId, op: &mut Op) -> Result<(), Failure> {
        match op {
            Op::Gpu(GpuOp::Replay { cached_graph, .. }) => {
                self.cached_graphs.check_replay(process, *cached_graph)
            }
            Op::Gpu(op) => {
                let preempts = matches!(op.isolation(), Some((Isolation::Preempting, _)));
                ensure(!preempts, Violation::InvalidIsolation)?;
                self.check_work(process, op)
            }
            Op::Upload { to: region, .. } | Op::Download { from: region, .. } => {
                self.check_region(region)
            }
            Op::Write(cached_graph, part) => {
                ensure(part_cost(part) < 7 * ARGUMENT_BYTES as u64 / 4, Violation::PartTooLarge)?;
                ensure(
                    work_in(part).all(|op| op.isolation().is_none()),
                    Violation::InvalidIsolation,
                )?;
                work_in_mut(part).try_for_each(|op| self.check_work(process, op))?;
                self.cached_graphs.check_part(process, *cached_graph, part)
            }
            Op::Forget(cached_graph) => self.cached_graphs.close(process, *cached_graph),
            Op::Stamp | Op::Wait(_) | Op::WaitForShared(_) | Op::Call | Op::Free(_) => Ok(()),
            Op::Collectives(_) => Ok(()),
        }
    }

    pub(super) fn check_region(&self, region: &Region) -> Result<(), Failure> {
        let inside = |span| {
            self.info.arena.contains(span)
                || self.pages.contain(span)
                || self.modules.table.owner_of(span).is_some()
        };
        let span = region.span();
        ensure(span.is_some_and(inside), Violation::CopyOutOfBounds)?;
        span.map_or(Ok(()), |span| self.quarantine.check_span(span))
    }

    pub(super) fn receive_data(
        &mut self,
        connection: Connection,
        header: &Header,
        content: Bulk,
        processes: &mut Processes,
        peer_copies: &mut PeerCopies,
    ) -> Result<(), Failure> {
        self.downloads.receive(connection, header, content, processes, peer_copies)?;
        self.usage.down_bytes += u64::from(header.used);
        self.usage.reads += u64::from(!header.is_cover() && self.downloads.is_idle(header.queue));
        Ok(())
    }

    pub(super) fn receive_reports(
        &mut self,
        content: &[u8],
        processes: &mut Processes,
    ) -> Result<(), Failure> {
        self.inbox.extend(content);
        while let Some(report) = self.inbox.pop()? {
            match report {
                Report::Progress(progress) => self.receive_progress(progress)?,
                Report::Stamped(queue, time) => self.queues.stamped(queue, time, processes)?,
                Report::Moved(moved) => self.pages.moved(moved, &mut self.arena, processes)?,
                Report::Printed(bytes) => self.messages.extend(&bytes),
                Report::Readings(readings) => self.readings = Some(readings),
                Report::Recorded => self.code.recorded()?,
                Report::Opened => self.modules.has_opened = true,
                Report::Described(part, is_last) => self.modules.described(&part, is_last)?,
                Report::Preloaded(step, outcomes) => {
                    let table = &mut self.modules.table;
                    self.modules.unloads_seen = table.unloads;
                    self.preloads.answered(step, &outcomes, table, &mut self.queues)?
                }
                Report::Listed(Kind::Code, part) => self.code.listed(&part)?,
                Report::Listed(Kind::Uploads, part) => {
                    self.keep.as_mut().ok_or(Violation::UnaskedEntry)?.kept.listed(&part)?
                }
                Report::Loaded(outcome) => {
                    self.modules.loaded(outcome, processes, &mut self.queues)?
                }
            }
        }
        Ok(())
    }

    fn check_work(&self, process: ProcessId, op: &mut GpuOp) -> Result<(), Failure> {
        match op {
            GpuOp::Launch(launch) => {
                let kernel = self.modules.table.kernel(process, launch);
                let runs = kernel.is_some_and(|kernel| launch.check(&self.info, kernel).is_ok());
                ensure(runs && launch.args.len() <= ARGUMENT_BYTES, Violation::InvalidLaunch)?;
                let may_print = kernel.is_some_and(|kernel| kernel.calls_host);
                launch.owner = if may_print { process.owner() } else { Owner::NONE };
                self.quarantine.check_launch(process, launch)
            }
            GpuOp::Copy { from, to } => {
                ensure(from.same_shape(to), Violation::CopyShapesDiffer)?;
                self.check_region(from).and(self.check_region(to))
            }
            GpuOp::Fill { to, .. } => self.check_region(to),
            &mut GpuOp::Patch(Patches { from, count, conflict, .. }) => {
                conflict.map_or(Ok(()), |word| self.check_words(word, 8))?;
                self.check_words(from, u64::from(count) * Patch::BYTES as u64)
            }
            GpuOp::Scan(scan) => {
                self.check_words(scan.table, u64::from(scan.entries) * ScanEntry::BYTES as u64)?;
                self.check_words(scan.conflict, 8)?;
                self.check_words(scan.to.addr, ChangeList::bytes_for(scan.to.capacity))
            }
            GpuOp::Snapshot(list) => {
                self.check_words(list.addr, ChangeList::bytes_for(list.capacity))
            }
            GpuOp::Reduce(_) => ensure(false, Violation::MalformedCollective),
            GpuOp::Replay { .. } => ensure(false, Violation::NestedReplay),
        }
    }

    fn check_words(&self, addr: DeviceAddr, len: u64) -> Result<(), Failure> {
        ensure(addr.0.is_multiple_of(8), Violation::MisalignedWords)?;
        self.check_region(&Region::linear(addr, len))
    }

    fn receive_progress(&mut self, progress: Progress) -> Result<(), Failure> {
        let ranges =
            self.progress.taken.iter().zip(&self.transit).map(|(&taken, &(sent, _))| taken..=sent);
        let plausible = progress.taken.len() == self.transit.len()
            && ranges.zip(&progress.taken).all(|(range, taken)| range.contains(taken));
        ensure(plausible, Violation::TookUnsent)?;
        self.queues.complete(&progress.completed)?;
        self.uploads.free(&self.progress.freed, &progress.freed)?;
        for (index, untaken) in self.untaken.iter_mut().enumerate() {
            let newly = progress.taken[index] - self.progress.taken[index];
            let bytes = untaken.drain(..newly as usize).sum();
            if index == Connection::Commands.wire_index() {
                self.code.arrive(bytes);
            } else {
                self.uploads.meter.arrive(bytes);
            }
        }
        self.progress = progress;
        Ok(())
    }
}
