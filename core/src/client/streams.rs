//! Stream order: when an operation may be sent, and when it has settled.

mod stalls;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;

use super::keep::OPEN;
use super::processes::{ProcessId, Processes};
use super::queues::Queues;
use super::resources::{InFlight, Output, Resources, StreamOp};
use crate::device::GpuId;
use crate::failure::{Failure, Violation, ensure};
use crate::limits::{PROCESS_OPS, STREAM_OPS, STREAM_OPS_ASSURED, STREAMS};
use crate::program::{Notice, Op, Point, StreamId};
use crate::record::QueueId;

/// The most unsettled operations that a process can have while it keeps to its limits.
const MOST_OPS: u64 = PROCESS_OPS + STREAM_OPS + STREAM_OPS_ASSURED * STREAMS as u64;

pub(super) type StreamKey = (ProcessId, StreamId);

pub(super) struct Streams {
    all: BTreeMap<StreamKey, StreamState>,
    /// For each GPU, its streams with unsent operations, in the order of their turns.
    waiting: Vec<VecDeque<StreamKey>>,
    /// Streams with operations in flight.
    in_flight: BTreeSet<StreamKey>,
    counts: BTreeMap<ProcessId, ProcessCounts>,
    /// For each GPU, the latest step that [takes turns](Resources::takes_turns).
    latest_turns: Vec<Option<(ProcessId, Point)>>,
    /// The steps in flight that run kernels, and those of them whose processes have been abandoned.
    kernels: u64,
    orphans: u64,
    /// All the steps that have settled.
    settled: u64,
}

#[derive(Default)]
struct ProcessCounts {
    streams: usize,
    ops: u64,
    /// Its steps in flight that run kernels.
    kernels: u64,
    /// Those of them that may have more blocks than the GPU holds.
    large_grids: u64,
    shares_host_memory: bool,
    /// Counts the steps that its program has enqueued, and again as they settle.
    activity: u64,
    /// The process has failed or gone. Its memory is freed once its last operation has settled.
    abandoned: bool,
}

#[derive(Default)]
struct StreamState {
    unsent: VecDeque<StreamOp>,
    flight: VecDeque<InFlight>,
    settled: u64,
    /// Chosen afresh whenever nothing is in flight.
    queue: QueueId,
    /// Whether it has sent that queue anything that may block.
    may_block: bool,
    /// Whether it has ever had a kernel. If not, a small copy in it may be what a running one polls for.
    has_run: bool,
    /// Its share of the process's.
    large_grids: u64,
    /// The unsettled steps that other branches of a graph have been put behind, numbered from zero.
    holding: VecDeque<Range<u64>>,
    /// The counts of its unsettled steps that have dependent launches behind them.
    with_dependants: VecDeque<u64>,
    call: Call,
    destroyed: bool,
}

/// The state of an [`Op::Call`] at the front of a stream.
#[derive(Clone, Copy, Default, PartialEq)]
enum Call {
    #[default]
    NotDue,
    Running,
    Returned,
}

impl Streams {
    pub(super) fn new(gpus: usize) -> Self {
        let (all, in_flight, counts) = Default::default();
        Self {
            all,
            waiting: vec![VecDeque::new(); gpus],
            in_flight,
            counts,
            latest_turns: vec![None; gpus],
            kernels: 0,
            orphans: 0,
            settled: 0,
        }
    }

    pub(super) fn enqueue(
        &mut self,
        process: ProcessId,
        id: StreamId,
        step: StreamOp,
    ) -> Result<(), Failure> {
        if let StreamOp::Op(Op::Wait(point)) = &step {
            ensure(self.is_enqueued(process, *point), Violation::InvalidWait)?;
        }
        ensure(!id.is_urgent() || !step.runs_kernels(), Violation::KernelInUrgentStream)?;
        let counts = self.counts.entry(process).or_default();
        let stream = self.all.entry((process, id)).or_insert_with(|| {
            counts.streams += 1;
            StreamState::default()
        });
        // A destroyed stream lingers while it has operations, so it counts among those.
        ensure(
            counts.ops < MOST_OPS && counts.streams <= STREAMS + counts.ops as usize,
            Violation::TooManyOperations,
        )?;
        counts.ops += 1;
        counts.activity += u64::from(id.is_programs());
        if stream.unsent.is_empty() {
            self.waiting[id.gpu().index()].push_back((process, id));
        }
        stream.unsent.push_back(step);
        Ok(())
    }

    pub(super) fn destroy(&mut self, process: ProcessId, id: StreamId) {
        if let Some(stream) = self.all.get_mut(&(process, id)) {
            stream.destroyed = true;
            self.forget_if_done((process, id));
        }
    }

    pub(super) fn note_host_memory(&mut self, process: ProcessId) {
        self.counts.entry(process).or_default().shares_host_memory = true;
    }

    pub(super) fn returned(&mut self, process: ProcessId, id: StreamId) -> Result<(), Failure> {
        let stream = self.all.get_mut(&(process, id)).filter(|stream| stream.call == Call::Running);
        stream.ok_or(Violation::InvalidReturn)?.call = Call::Returned;
        Ok(())
    }

    pub(super) fn abandon(&mut self, process: ProcessId, resources: &mut Resources) {
        resources.isolator.remove(process);
        let counts = self.counts.entry(process).or_default();
        if !std::mem::replace(&mut counts.abandoned, true) {
            self.orphans += counts.kernels;
        }
        for key in self.of(process).map(|(key, _)| *key).collect::<Vec<_>>() {
            // A piece that has left one GPU holds its slot until the other has taken it.
            let has_left = |step: &StreamOp| matches!(*step, StreamOp::Receive(ticket, ..) if resources.peer_copies.slot(ticket).is_some());
            self.all.entry(key).and_modify(|stream| stream.unsent.retain(has_left));
            self.destroy(process, key.1);
        }
        self.release_process(process, resources);
    }

    /// The workers have gone. Drops all that was in flight, and returns the processes that had any,
    /// each with whether it ran kernels. They must be abandoned.
    pub(super) fn reset(&mut self) -> BTreeMap<ProcessId, bool> {
        let mut affected = BTreeMap::new();
        for key @ (process, _) in std::mem::take(&mut self.in_flight) {
            self.all.entry(key).and_modify(|stream| {
                stream.flight.clear();
                stream.large_grids = 0;
            });
            let counts = self.counts.entry(process).or_default();
            counts.large_grids = 0;
            *affected.entry(process).or_default() |= std::mem::take(&mut counts.kernels) > 0;
        }
        self.latest_turns.fill(None);
        self.kernels = 0;
        self.orphans = 0;
        affected
    }

    /// The steps in flight that run kernels.
    pub(super) fn kernels(&self) -> u64 {
        self.kernels
    }

    /// Those of them whose processes have failed or gone.
    pub(super) fn orphans(&self) -> u64 {
        self.orphans
    }

    /// All the steps that have settled so far.
    pub(super) fn settled(&self) -> u64 {
        self.settled
    }

    /// The processes with steps in flight, once for each stream.
    pub(super) fn in_flight(&self) -> impl Iterator<Item = ProcessId> {
        self.in_flight.iter().map(|(process, _)| *process)
    }

    /// The processes with kernels in flight on a GPU, in order, once for each stream.
    pub(super) fn with_kernels_on(&self, gpu: GpuId) -> impl Iterator<Item = ProcessId> {
        let here = self.in_flight.iter().filter(move |(_, id)| id.gpu() == gpu);
        let has_kernels = |key: &&StreamKey| {
            self.all.get(key).is_some_and(|it| it.flight.iter().any(|sent| sent.runs_kernels))
        };
        here.filter(has_kernels).map(|(process, _)| *process)
    }

    /// The streams whose oldest step may be waiting for room, each with how far it has settled. Either another
    /// stream on their GPU has a large grid in flight, or no unit is reserved to read their own kernel's text.
    pub(super) fn short_of_room(
        &self,
        resources: &Resources,
    ) -> impl Iterator<Item = (StreamKey, u64)> {
        let mut grids = vec![0; self.waiting.len()];
        self.busy().for_each(|((_, id), stream)| grids[id.gpu().index()] += stream.large_grids);
        let is_short = move |((process, id), stream): &(StreamKey, &StreamState)| {
            // On a bus without padding, only host memory and kept uploads take kernels of ours.
            let has_ours = resources.params.mode.pads_bus()
                || resources.gpus[id.gpu().index()].keep.is_some()
                || self.counts.get(process).is_some_and(|it| it.shares_host_memory);
            let needs_room =
                has_ours && stream.flight.front().is_some_and(|sent| sent.may_need_room);
            let gpu = &resources.gpus[id.gpu().index()];
            let may_wait_to_print = resources.params.mode.pads_bus()
                && gpu.info.reserved_units == 0
                && stream.flight.front().is_some_and(|sent| sent.runs_kernels)
                && gpu.modules.table.may_print(*process);
            needs_room && grids[id.gpu().index()] > stream.large_grids || may_wait_to_print
        };
        self.busy().filter(is_short).map(|(key, stream)| (key, stream.settled))
    }

    /// The processes with unsent steps, once for each stream.
    pub(super) fn waiting(&self) -> impl Iterator<Item = ProcessId> {
        self.waiting.iter().flatten().map(|(process, _)| *process)
    }

    /// The ends of a process's streams that have yet to settle.
    pub(super) fn frontier(&self, process: ProcessId) -> Vec<Point> {
        let busy = self.of(process).filter(|(_, stream)| stream.settled < stream.enqueued());
        busy.map(|(&(_, id), stream)| Point { stream: id, count: stream.enqueued() }).collect()
    }

    /// A process's steps that have yet to settle.
    pub(super) fn left(&self, process: ProcessId) -> u64 {
        self.of(process).map(|(_, stream)| stream.enqueued() - stream.settled).sum()
    }

    /// The outputs of the steps that will run even if their process is abandoned. With `of_uploads`, only of
    /// those that may read what its uploads in flight bring.
    pub(super) fn outputs(&self, process: ProcessId, of_uploads: bool) -> Vec<Output> {
        let brings_data = |sent: &InFlight| sent.brings_data && sent.after.is_none();
        let uploading = self.of(process).filter(|(_, it)| it.flight.iter().any(brings_data));
        let uploading: Vec<_> = uploading.map(|(key, _)| key).collect();
        let mut outputs = Vec::new();
        for (key, stream) in self.of(process) {
            let is_ahead =
                |sent: &&InFlight| of_uploads && uploading == [key] && !brings_data(sent);
            outputs.extend(stream.flight.iter().skip_while(is_ahead).filter_map(|it| it.output));
            let pieces = stream.unsent.iter().filter(|it| matches!(it, StreamOp::Receive(..)));
            outputs.extend(pieces.filter_map(StreamOp::output));
        }
        outputs
    }

    /// The processes that wait for a point of another that has yet to settle.
    pub(super) fn waiting_for(&self, process: ProcessId) -> BTreeSet<ProcessId> {
        let awaits = |step: &StreamOp| matches!(*step, StreamOp::WaitForProcess(Some((owner, point))) if owner == process && !self.is_settled(owner, point));
        let waiting = self.all.iter().filter(|(_, stream)| stream.unsent.iter().any(awaits));
        waiting.map(|((other, _), _)| *other).collect()
    }

    pub(super) fn is_enqueued(&self, process: ProcessId, point: Point) -> bool {
        self.all.get(&(process, point.stream)).is_none_or(|stream| point.count <= stream.enqueued())
    }

    pub(super) fn is_settled(&self, process: ProcessId, point: Point) -> bool {
        self.unsettled(process, point).is_none()
    }

    /// Whether a process must wait to see if orphans' kernels end. If they do not, the workers are
    /// replaced, and it would lose whatever it had put on a GPU meanwhile.
    pub(super) fn must_wait_for_orphans(&self, process: ProcessId, processes: &Processes) -> bool {
        self.orphans > 0 && processes.is_live(process) && !processes.has_begun(process)
    }

    /// Gives each waiting stream of a GPU one turn, while there is room. Says whether any moved.
    pub(super) fn dispatch(&mut self, gpu: GpuId, resources: &mut Resources) -> bool {
        let mut moved = false;
        let gpu = gpu.index();
        for _ in 0..self.waiting[gpu].len() {
            let has_room = resources.gpus[gpu].queues.has_room();
            let Some(key) = self.waiting[gpu].pop_front_if(|_| has_room) else { break };
            let sent = self.send(key, resources);
            if self.all.get(&key).is_some_and(|stream| !stream.unsent.is_empty()) {
                self.waiting[gpu].push_back(key);
            }
            // One that needed no command settles now, with no word from the server.
            if sent && self.settle_one(key, resources) {
                self.settle(resources);
            }
            moved |= sent;
        }
        moved
    }

    /// A stream's open upload or group of collectives has sent its last command, or none if that is zero.
    pub(super) fn close(&mut self, key: StreamKey, command: u64, resources: &mut Resources) {
        let mut latest =
            self.all.get_mut(&key).into_iter().flat_map(|it| it.flight.iter_mut().rev());
        if let Some(open) = latest.next() {
            open.command = command.max(latest.next().map_or(0, |before| before.command));
        }
        self.settle(resources);
    }

    pub(super) fn settle(&mut self, resources: &mut Resources) {
        let mut moved = true;
        while std::mem::take(&mut moved) {
            let mut next = self.in_flight.first().copied();
            while let Some(key) = next {
                moved |= self.settle_one(key, resources);
                next = self.in_flight.range((Excluded(key), Unbounded)).next().copied();
            }
        }
    }

    fn busy(&self) -> impl Iterator<Item = (StreamKey, &StreamState)> {
        self.in_flight.iter().filter_map(|key| Some((*key, self.all.get(key)?)))
    }

    fn of(&self, process: ProcessId) -> impl Iterator<Item = (&StreamKey, &StreamState)> {
        self.all.range((process, StreamId(0))..=(process, StreamId(u64::MAX)))
    }

    /// Sends a stream's next operation if it may go.
    fn send(&mut self, key @ (process, id): StreamKey, resources: &mut Resources) -> bool {
        let Some((stream, step)) =
            self.all.get(&key).and_then(|stream| Some((stream, stream.unsent.front()?)))
        else {
            return false;
        };
        let point = Point { stream: id, count: stream.settled + stream.flight.len() as u64 + 1 };
        let gpu = id.gpu();
        let latest = stream.flight.back();
        if latest.is_some_and(|latest| latest.command == OPEN) {
            return false;
        }
        let must_move = latest.is_some() && stream.queue != QueueId::COPIES;
        // A stamp is the very kernel that would show its stream to be empty, so it gains nothing by
        // waiting for that. On a bus without padding, the worker gets steps past any kernel by itself.
        let must_pass = resources.params.mode.pads_bus()
            && step.needs_no_unit()
            && !(must_move && matches!(step, StreamOp::Op(Op::Stamp)))
            && self.may_be_crowded_out(process, stream);
        if must_pass && must_move {
            return false;
        }
        // An urgent step does its waiting here, where it holds up no other.
        let waits_here = id.is_urgent() || must_pass;
        let blocks = step.may_block() && !waits_here;
        let may_block = blocks || latest.is_some() && stream.may_block;
        let is_urgent = waits_here || self.kernels > 0 && !stream.has_run && step.is_small_copy();
        let Some(queue) =
            stream.queue_for(may_block, is_urgent, &resources.gpus[gpu.index()].queues)
        else {
            return false;
        };
        let takes_turns = resources.takes_turns(gpu, step);
        let has_turn = |(owner, latest): (ProcessId, Point)| {
            (owner, latest.stream) == key || self.is_settled(owner, latest)
        };
        if self.must_wait_for_orphans(process, &resources.processes)
            || takes_turns && !self.latest_turns[gpu.index()].is_none_or(has_turn)
            || resources.losses.holds(process)
            || step.may_write() && resources.isolator.holds((process, gpu))
            || resources.gpus[gpu.index()].preloads.holds_all()
        {
            return false;
        }
        // What a forked child uploads is searched before any kernel can read it.
        let awaits_search = step.runs_kernels()
            && resources.forks.is_child(process)
            && stream.flight.iter().any(|sent| sent.brings_data);
        // The program may have been told that a stream's first copies are over. Other streams then wait
        // for those, and the kernel behind them may be polling for another stream.
        // And a replay whose time may be limited must be seen to start and to end.
        let is_timed =
            latest.is_some_and(|it| it.orders_branches) || resources.has_branches(gpu, step);
        let may_hide = (stream.may_block && !is_timed).then_some(key);
        let sent = match *step {
            _ if awaits_search => None,
            StreamOp::WaitForProcess(Some((owner, point))) if !self.is_settled(owner, point) => {
                None
            }
            StreamOp::Op(Op::Wait(awaited)) if waits_here => {
                self.unsettled(process, awaited).is_none().then(InFlight::default)
            }
            // The rest of a kept upload must not come behind a kernel that polls for it.
            _ if blocks && resources.gpus[gpu.index()].has_open_upload(queue) => None,
            _ if blocks && !resources.gpus[gpu.index()].queues.separate(queue, may_hide) => None,
            StreamOp::Op(Op::Upload { after_downloads: true, .. } | Op::Call)
                if latest.is_some() =>
            {
                None
            }
            // Its data is on the GPU before it holds any kernel up.
            StreamOp::Op(Op::Gpu(ref op)) if op.isolation().is_some() => match latest {
                Some(_) => None,
                None => {
                    resources.send_isolated((process, gpu), queue, op, self.running(process, gpu))
                }
            },
            StreamOp::Op(Op::Wait(awaited)) => {
                self.send_wait(process, (gpu, queue), awaited, resources)
            }
            StreamOp::Op(Op::Call) if stream.call == Call::NotDue => {
                resources.processes.tell(process, Notice::Call(point));
                self.all.entry(key).and_modify(|stream| stream.call = Call::Running);
                return false;
            }
            StreamOp::Op(Op::Call) if stream.call == Call::Running => None,
            _ => resources.send(process, point, queue, step),
        };
        let Some(mut sent) = sent else { return false };
        if sent.command > 0 {
            resources.processes.set_begun(process, true);
            resources.gpus[gpu.index()].queues.set_latest(queue, key);
        }
        sent.brings_data = step.brings_data();
        sent.may_need_room = step.may_need_room();
        sent.runs_kernels = step.runs_kernels();
        sent.may_write = step.may_write();
        sent.output = step.output();
        sent.is_large_grid = step.is_large_grid(&resources.gpus[gpu.index()].info);
        if takes_turns {
            self.latest_turns[gpu.index()] = Some((process, point));
        }
        if sent.runs_kernels {
            self.kernels += 1;
            let counts = self.counts.entry(process).or_default();
            counts.kernels += 1;
            counts.large_grids += u64::from(sent.is_large_grid);
        }
        sent.command = sent.command.max(latest.map_or(0, |latest| latest.command));
        if self.in_flight.insert(key) {
            resources.gpus[gpu.index()].queues.join(queue);
        }
        self.all.entry(key).and_modify(|stream| {
            stream.unsent.pop_front();
            stream.has_run |= sent.runs_kernels;
            stream.large_grids += u64::from(sent.is_large_grid);
            stream.flight.push_back(sent);
            stream.may_block = may_block;
            (stream.queue, stream.call) = (queue, Call::NotDue);
        });
        true
    }

    /// Whether another of a process's streams has a kernel in flight that may poll the host on every
    /// unit, the spare ones too. What a local GPU would let past it must then go where there is
    /// always room. That costs a round trip, so it is not done beside other kernels.
    fn may_be_crowded_out(&self, process: ProcessId, stream: &StreamState) -> bool {
        let counts = self.counts.get(&process);
        counts.is_some_and(|it| it.shares_host_memory && it.large_grids > stream.large_grids)
    }

    /// If a process has kernels or copies in flight within a GPU, how far their streams have settled.
    fn running(&self, process: ProcessId, gpu: GpuId) -> Option<u64> {
        let here = self.of(process).filter(|((_, id), _)| id.gpu() == gpu);
        let running = here.filter(|(_, stream)| stream.flight.iter().any(|it| it.may_write));
        running.map(|((_, id), stream)| id.0.wrapping_add(stream.settled)).reduce(u64::wrapping_add)
    }

    fn send_wait(
        &self,
        process: ProcessId,
        here: (GpuId, QueueId),
        awaited: Point,
        resources: &mut Resources,
    ) -> Option<InFlight> {
        let Some((other, index)) = self.unsettled(process, awaited) else {
            return Some(InFlight::default());
        };
        let there = (awaited.stream.gpu(), other.queue);
        let mut sent = resources.send_wait(here, there, other.flight.get(index)?.command)?;
        sent.after = Some(awaited);
        Some(sent)
    }

    /// The stream of a point that has not settled, and the point's position among its operations in flight.
    fn unsettled(&self, process: ProcessId, point: Point) -> Option<(&StreamState, usize)> {
        let stream = self.all.get(&(process, point.stream))?;
        Some((stream, point.count.checked_sub(stream.settled + 1)? as usize))
    }

    fn settle_one(&mut self, key @ (process, id): StreamKey, resources: &mut Resources) -> bool {
        let Some(stream) = self.all.get(&key) else { return false };
        let gpu = &resources.gpus[id.gpu().index()];
        let is_done = |sent: &&InFlight| {
            gpu.queues.is_complete(stream.queue, sent.command)
                && gpu.downloads.has_delivered(stream.queue, sent.delivered)
                && !resources.holds(sent)
                && sent.after.is_none_or(|point| self.unsettled(process, point).is_none())
        };
        let count = stream.flight.iter().take_while(is_done).count();
        let Some(stream) = self.all.get_mut(&key).filter(|_| count > 0) else { return false };
        let kernels = stream.flight.range(..count).filter(|sent| sent.runs_kernels).count() as u64;
        let counts = self.counts.entry(process).or_default();
        for sent in stream.flight.drain(..count) {
            counts.large_grids -= u64::from(sent.is_large_grid);
            stream.large_grids -= u64::from(sent.is_large_grid);
            resources.settled(process, &sent);
        }
        stream.settled += count as u64;
        while stream.holding.pop_front_if(|it| it.end <= stream.settled).is_some() {}
        while stream.with_dependants.pop_front_if(|it| *it <= stream.settled).is_some() {}
        counts.activity += u64::from(id.is_programs());
        resources
            .processes
            .tell(process, Notice::Settled(Point { stream: id, count: stream.settled }));
        counts.ops -= count as u64;
        counts.kernels -= kernels;
        self.kernels -= kernels;
        self.orphans -= if counts.abandoned { kernels } else { 0 };
        self.settled += count as u64;
        if stream.flight.is_empty() {
            resources.gpus[id.gpu().index()].queues.leave(stream.queue);
            self.in_flight.remove(&key);
            self.forget_if_done(key);
            self.release_process(process, resources);
        }
        true
    }

    /// Forgets a destroyed stream that has no work left.
    fn forget_if_done(&mut self, key: StreamKey) {
        if self
            .all
            .get(&key)
            .is_some_and(|stream| stream.destroyed && stream.enqueued() == stream.settled)
        {
            self.all.remove(&key);
            self.counts.entry(key.0).and_modify(|counts| counts.streams -= 1);
        }
    }

    /// Frees the memory of an abandoned process that has no work left.
    fn release_process(&mut self, process: ProcessId, resources: &mut Resources) {
        if self.counts.get(&process).is_some_and(|counts| counts.abandoned && counts.streams == 0) {
            self.counts.remove(&process);
            resources.release_process(process);
        }
    }
}

impl StreamState {
    /// The queue for its next step, unless it must first empty and move. A stream that has only
    /// copies never follows another's kernel, which may be polling for them.
    fn queue_for(&self, may_block: bool, is_urgent: bool, queues: &Queues) -> Option<QueueId> {
        match (self.flight.is_empty(), may_block) {
            (true, true) => Some(queues.least_busy()),
            (true, false) if is_urgent => Some(QueueId::COPIES),
            (true, false) => Some(queues.for_copy()),
            (false, true) => {
                Some(self.queue).filter(|&it| it != QueueId::COPIES && !queues.has_open_group(it))
            }
            (false, false) => (!queues.is_shared(self.queue)).then_some(self.queue),
        }
    }

    fn enqueued(&self) -> u64 {
        self.settled + (self.flight.len() + self.unsent.len()) as u64
    }
}
