//! Holds each queue's commands until their data has come and the driver has room, and submits them.

use std::collections::VecDeque;

use super::downloads::Downloads;
use super::driver_queues::DriverQueues;
use super::peers::Peers;
use super::replay::Replay;
use super::uploads::Uploads;
use crate::codec::Outbox;
use crate::credit::Credit;
use crate::device::{Device, DeviceError, Direction, Dma, HostBuffer, Region};
use crate::failure::{Failure, Violation, ensure};
use crate::limits::QUEUES;
use crate::message::{Command, Report};
use crate::params::{PeerChannel, SessionParams};
use crate::program::GpuOp;
use crate::record::QueueId;
use crate::worker::cached_graphs::CachedGraphs;
use crate::worker::drain::Hold;
use crate::worker::error::TaskError;
use crate::worker::peer_progress::PeerProgress;
use crate::worker::queues::Advance;

pub(super) struct Queues {
    pub(super) driver: DriverQueues,
    pub(super) cached_graphs: CachedGraphs,
    /// What is held back for the sake of a load.
    pub(super) hold: Hold,
    states: [State; QUEUES],
    credit: Credit,
    params: SessionParams,
    /// The queue that last took a step.
    turn: QueueId,
}

/// The data that copies take and give.
pub(super) struct Records {
    pub(super) uploads: Uploads,
    pub(super) downloads: Downloads,
    pub(super) peers: Peers,
}

/// The bytes of a host buffer that the next DMA of a copy may use.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    pub(super) buffer: HostBuffer,
    pub(super) offset: usize,
    pub(super) len: u64,
}

/// What the end of a DMA means.
pub(super) enum Effect {
    /// A slot up is free.
    Emptied(HostBuffer),
    /// A slot down holds so many bytes.
    Filled(HostBuffer, usize),
    /// A peer channel's slot is free.
    Received(PeerChannel, u32),
    /// One holds so many bytes for the other GPU.
    Sent(PeerChannel, u32, usize),
}

#[derive(Default)]
struct State {
    /// Commands that have not been wholly submitted.
    held: VecDeque<Command>,
    /// How far the first of those has come, if it is a copy or a replay.
    copied: u64,
    replay: Option<Box<Replay>>,
    /// Those that have been, and are not complete: the last item of each, and its cost.
    submitted: VecDeque<(u64, u64)>,
    completed: u64,
    /// Each with the item that it follows.
    effects: VecDeque<(u64, Effect)>,
}

impl Queues {
    pub(super) fn new(params: &SessionParams, driver: DriverQueues) -> Self {
        Self {
            driver,
            cached_graphs: CachedGraphs::default(),
            hold: Hold::Nothing,
            states: Default::default(),
            credit: Command::credit(),
            params: params.clone(),
            turn: QueueId::default(),
        }
    }

    pub(super) fn enqueue(&mut self, queue: QueueId, command: Command) -> Result<(), Failure> {
        ensure(command.is_well_formed(&self.params), Violation::MalformedCommand)?;
        ensure(self.credit.take(queue, command.cost()), Violation::CommandsBeyondCredit)?;
        self.states[queue.index()].held.push_back(command);
        Ok(())
    }

    /// Gives the queues a step each in turn, up to a number of steps. Returns how many they took.
    pub(super) fn submit(
        &mut self,
        most: usize,
        device: &mut dyn Device,
        records: &mut Records,
        peers: &PeerProgress,
    ) -> Result<usize, TaskError> {
        let mut taken = 0;
        loop {
            let before = taken;
            for id in self.turn.round() {
                if taken < most && self.step(id, device, records, peers)? {
                    taken += 1;
                    self.turn = id;
                }
            }
            if taken == before {
                return Ok(taken);
            }
        }
    }

    /// Asks the driver what is over, and does what follows from that.
    pub(super) fn observe(
        &mut self,
        device: &mut dyn Device,
        records: &mut Records,
        outbox: &mut Outbox,
    ) -> Result<(), DeviceError> {
        for (id, state) in QueueId::all().zip(&mut self.states) {
            self.driver.observe(id, device, |time| outbox.push(&Report::Stamped(id, time)))?;
            let is_over = |item| self.driver.has_finished(id, item);
            while let Some((_, effect)) = state.effects.pop_front_if(|it| is_over(it.0)) {
                match effect {
                    Effect::Emptied(slot) => records.uploads.free(id, slot),
                    Effect::Filled(slot, len) => records.downloads.filled(id, slot, len),
                    Effect::Received(channel, slot) => records.peers.free(channel, slot),
                    Effect::Sent(channel, slot, len) => records.peers.filled(channel, slot, len),
                }
            }
            while let Some((_, cost)) = state.submitted.pop_front_if(|it| is_over(it.0)) {
                state.completed += 1;
                self.credit.give_back(id, cost);
            }
        }
        Ok(())
    }

    pub(super) fn completed(&self) -> [u64; QUEUES] {
        self.states.each_ref().map(|state| state.completed)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.states.iter().all(|state| state.held.is_empty() && state.submitted.is_empty())
    }

    /// Takes a queue one call on the driver further. Says whether it could.
    fn step(
        &mut self,
        id: QueueId,
        device: &mut dyn Device,
        records: &mut Records,
        peers: &PeerProgress,
    ) -> Result<bool, TaskError> {
        let state = &self.states[id.index()];
        let may_go = |command: &&Command| self.hold.allows(command) && self.driver.has_room(id);
        let Some(command) = state.held.front().filter(may_go) else { return Ok(false) };
        let over_if = |is_over| if is_over { Advance::Over } else { Advance::Blocked };
        let advance = match *command {
            Command::Gpu(GpuOp::Replay { cached_graph, lent }) => {
                let graph = self.cached_graphs.finished(cached_graph)?;
                let replay = match &mut self.states[id.index()].replay {
                    Some(replay) => replay,
                    none => none.insert(Replay::start(id, lent, &mut self.driver, device)?.into()),
                };
                replay.advance(graph, &mut self.driver, device)?
            }
            Command::Gpu(ref op) => over_if(self.driver.run(id, op, device)?),
            Command::Write(cached_graph, ref part) => {
                self.cached_graphs.write(cached_graph, part.clone()).map(|()| Advance::Over)?
            }
            Command::Upload(_)
            | Command::Download(_)
            | Command::Send(..)
            | Command::Receive(..)
                if !self.driver.is_clear_for_dma(id) =>
            {
                self.driver.mark(id, device).map(|()| Advance::Blocked)?
            }
            Command::Upload(to) => {
                let stretch = records.uploads.next(id);
                let after = |len, is_last| records.uploads.consume(id, len, is_last);
                self.copy(id, Direction::Up, to, stretch, device, after)?
            }
            Command::Download(from) => {
                let stretch = records.downloads.room(id);
                let after = |len, is_last| records.downloads.append(id, len, is_last);
                self.copy(id, Direction::Down, from, stretch, device, after)?
            }
            Command::Send(channel, slot, from) => {
                let stretch = records.peers.room(channel, slot, state.copied);
                let sent = Effect::Sent(channel, slot, from.bytes() as usize);
                let after = |_, is_last: bool| is_last.then_some(sent);
                self.copy(id, Direction::Down, from, stretch, device, after)?
            }
            Command::Receive(channel, slot, to) => {
                let stretch = records.peers.content(channel, slot, state.copied);
                let after = |_, is_last: bool| is_last.then_some(Effect::Received(channel, slot));
                self.copy(id, Direction::Up, to, stretch, device, after)?
            }
            Command::Stamp => over_if(self.driver.stamp(id, device)?),
            Command::Mark => self.driver.mark(id, device).map(|()| Advance::Over)?,
            Command::Wait(other, count) => match self.states[other.index()].last_item(count) {
                Some(item) => over_if(self.driver.follow(id, (other, item), device)?),
                None => over_if(other == id),
            },
            Command::WaitForPeer(channel, other, count) => {
                over_if(peers.has_completed(channel, other, count))
            }
        };
        let state = &mut self.states[id.index()];
        if let Some(command) = state.held.pop_front_if(|_| advance == Advance::Over) {
            state.submitted.push_back((self.driver.end(id), command.cost()));
            state.copied = 0;
            state.replay = None;
        }
        Ok(advance != Advance::Blocked)
    }

    /// Starts the next DMA of a copy, if it has a stretch of a host buffer. `after` is told how long
    /// that is, and whether it is the copy's last.
    fn copy(
        &mut self,
        id: QueueId,
        direction: Direction,
        whole: Region,
        stretch: Option<Stretch>,
        device: &mut dyn Device,
        after: impl FnOnce(u64, bool) -> Option<Effect>,
    ) -> Result<Advance, DeviceError> {
        let Some(Stretch { buffer, offset, len }) = stretch else { return Ok(Advance::Blocked) };
        let state = &mut self.states[id.index()];
        let region = Dma::rows_of(whole, state.copied, len, device.info().page_bytes);
        self.driver.dma(id, Dma { direction, buffer, offset, region }, device)?;
        state.copied += region.bytes();
        let is_last = state.copied == whole.bytes();
        if let Some(effect) = after(region.bytes(), is_last) {
            state.effects.push_back((self.driver.end(id), effect));
            self.driver.mark(id, device)?;
        }
        Ok(if is_last { Advance::Over } else { Advance::Moved })
    }
}

impl State {
    /// The item with which its first so many commands end, once they have all been submitted.
    fn last_item(&self, commands: u64) -> Option<u64> {
        let Some(index) = commands.checked_sub(self.completed + 1) else { return Some(0) };
        self.submitted.get(index.try_into().ok()?).map(|&(item, _)| item)
    }
}
