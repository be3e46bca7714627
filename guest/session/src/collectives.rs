//! Joining communicators, and enqueueing their collectives. The client does the rest.

use std::collections::BTreeMap;
use std::sync::Arc;

use evenbeat_core::collective::{Call, Factor, Join, Kind, Meeting, MemberId, Position};
use evenbeat_core::device::{DeviceAddr, Extent, GpuId, Region};
use evenbeat_core::limits::{COMMUNICATORS, GROUP_CALLS};
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::{Op, Request, StreamId};

use crate::access::Access;
use crate::arena::ask_arena;
use crate::capture::Captures;
use crate::channel::{Channel, Membership, State};
use crate::coherence::{CoherenceSet, Writes};
use crate::error::{CollectiveError, Error};
use crate::memory::{AddressMap, HostMemory};
use crate::order::Streams;
use crate::work::{Action, Group, Work};

/// The process's ranks, and their calls.
pub struct Collectives {
    pub(crate) channel: Arc<Channel>,
    pub(crate) coherence: Arc<CoherenceSet>,
    pub(crate) streams: Arc<Streams>,
    pub(crate) captures: Arc<Captures>,
    pub(crate) addresses: Arc<AddressMap>,
    pub(crate) host_memory: Arc<HostMemory>,
    /// The most bytes in one copy between GPUs.
    pub(crate) peer_copy_bytes: u64,
}

impl Collectives {
    /// Asks for a place in a communicator of at most so many ranks, without waiting for the others. Give
    /// it to [`leave`](Self::leave), whatever becomes of it.
    pub fn join(&self, gpu: GpuId, meeting: Meeting, ranks: u8) -> Result<MemberId, Error> {
        let len = Join::scratch_bytes(ranks, self.peer_copy_bytes);
        let addr = ask_arena(&self.channel, gpu, len)?.ok_or(Error::OutOfMemory)?;
        let mut state = self.channel.state()?;
        if state.members.len() >= COMMUNICATORS {
            self.channel.send(&Request::Free(addr));
            return Err(CollectiveError::TooManyCommunicators.into());
        }
        let member = MemberId(state.next_number());
        state.members.insert(member, Membership::new(gpu, addr));
        let scratch = Extent { addr, len };
        self.channel.send(&Request::Join(Join { member, meeting, gpu, scratch }));
        Ok(member)
    }

    /// Takes part in a split, and joins none of its communicators.
    pub fn pass_split(&self, parent: MemberId) -> Result<(), Error> {
        let gpu = self.gpu(parent)?;
        let meeting = Meeting::Split { parent, colour: None, key: 0 };
        let scratch = Extent { addr: DeviceAddr(0), len: 0 };
        self.channel.send(&Request::Join(Join { member: parent, meeting, gpu, scratch }));
        Ok(())
    }

    /// Gives up a place without waiting. Its unfinished calls are dropped, which breaks the communicator.
    pub fn leave(&self, member: MemberId) -> Result<(), Error> {
        let mut state = self.channel.state()?;
        let Membership { gpu, scratch, .. } =
            state.members.remove(&member).ok_or(CollectiveError::NoCommunicator)?;
        self.channel.send(&Request::Leave(member));
        let points = state.order.gpu_frontier(gpu);
        drop(state);
        // Another thread may be waiting for it.
        self.channel.update(|_| ());
        // After a fault no stream moves, and the process can go on only once it has freed everything.
        if points.is_empty() {
            self.channel.send(&Request::Free(scratch));
            return Ok(());
        }
        let stream = self.streams.create(gpu, StreamKind::NonBlocking)?;
        let waited = points.into_iter().try_for_each(|point| self.streams.follow(stream, point));
        let free = |()| self.channel.admit(stream).map(|mut it| _ = it.append(Op::Free(scratch)));
        waited.and_then(free).and(self.streams.destroy(stream))
    }

    /// A rank's GPU.
    pub fn gpu(&self, member: MemberId) -> Result<GpuId, Error> {
        Ok(membership(&mut *self.channel.state()?, member)?.gpu)
    }

    /// Whether all its ranks have joined. Fails if the communicator has broken.
    pub fn is_ready(&self, member: MemberId) -> Result<bool, Error> {
        Ok(working(&mut *self.channel.state()?, member)?.position.is_some())
    }

    /// Waits until all its ranks have joined. A communicator that breaks later keeps its positions.
    pub fn position(&self, member: MemberId) -> Result<Position, Error> {
        let known = |state: &mut State| {
            let position = membership(state, member).ok().and_then(|it| it.position);
            position.map(Ok).or_else(|| working(state, member).err().map(Err))
        };
        self.channel.wait_for(known)?.0
    }

    /// Waits for a rank's calls so far.
    pub fn finish(&self, member: MemberId) -> Result<(), Error> {
        self.coherence.push_to_running()?;
        let is_over = |state: &mut State| {
            let last = membership(state, member).map(|it| it.last);
            match last {
                Ok(last) if last.is_none_or(|last| state.order.is_settled(last)) => Some(Ok(())),
                _ => working(state, member).err().map(Err),
            }
        };
        self.channel.wait_for(is_over)?.0
    }

    /// Checks a call that is to be made in a stream, and gives it with its GPU's addresses.
    pub fn prepare(&self, stream: StreamId, call: Call) -> Result<Call, Error> {
        let position = self.position(call.member)?;
        let gpu = working(&mut *self.channel.state()?, call.member)?.gpu;
        if gpu != stream.gpu() {
            return Err(CollectiveError::WrongGpu.into());
        }
        let [read, written] = call.lengths(position).ok_or(CollectiveError::BadCall)?;
        let [from, to] =
            [(call.from, read), (call.to, written)].map(|(addr, len)| Extent { addr, len });
        if call.kind == Kind::AllToAll && position.ranks > 1 && from.overlaps(to) {
            return Err(CollectiveError::InPlace.into());
        }
        self.addresses.check_access(Region::linear(from.addr, from.len), Access::Read)?;
        self.addresses.check_access(Region::linear(to.addr, to.len), Access::Write)?;
        let factor = call.factor_extent().map(|it| self.reach(it, gpu)).transpose()?;
        let factor = factor.map_or(call.factor, Factor::At);
        Ok(Call { from: self.reach(from, gpu)?, to: self.reach(to, gpu)?, factor, ..call })
    }

    /// Enqueues [prepared](Self::prepare) calls together. Those of one GPU start after all their streams'
    /// earlier work, and all those streams wait for them.
    pub fn enqueue(&self, calls: Vec<(StreamId, Call)>) -> Result<(), Error> {
        // A graph's branches can share a stream, so all that a capture gets is one node.
        let mut parts = BTreeMap::<Result<u64, GpuId>, (Vec<StreamId>, BTreeMap<_, Vec<_>>)>::new();
        for (stream, call) in calls.into_iter().filter(|(_, call)| call.bytes > 0) {
            let capture = self.captures.info(stream)?.map(|capture| capture.id);
            let (streams, group) = parts.entry(capture.ok_or(stream.gpu())).or_default();
            streams.extend((!streams.contains(&stream)).then_some(stream));
            group.entry(stream.gpu()).or_default().push(call);
        }
        if parts.values().flat_map(|(_, group)| group.values()).any(|it| it.len() > GROUP_CALLS) {
            return Err(CollectiveError::TooManyCalls.into());
        }
        parts.into_iter().try_for_each(|(capture, (streams, group))| match capture {
            Ok(capture) => self.capture(capture, &streams, group.into_iter().collect()),
            Err(_) => self.enqueue_joined(&streams, group.into_values().flatten().collect()),
        })
    }

    /// Enqueues a graph's node. No GPU's calls may wait for another's to end, so every stream is forked
    /// before any has them.
    pub(crate) fn replay(
        &self,
        stream: StreamId,
        group: &[(GpuId, Vec<Call>)],
    ) -> Result<(), Error> {
        let Some(((gpu, calls), rest)) = group.split_first() else { return Ok(()) };
        if *gpu == stream.gpu() && !rest.is_empty() {
            let own = self.streams.create(*gpu, StreamKind::NonBlocking)?;
            let forked = self.streams.end(stream).and_then(|start| self.streams.follow(own, start));
            let outcome = forked.and_then(|()| self.replay_beside(own, calls, stream, rest));
            let joined = self.streams.end(own).and_then(|end| self.streams.follow(stream, end));
            return outcome.and(joined).and(self.streams.destroy(own));
        }
        self.streams.run_on(*gpu, stream, |own| self.replay_beside(own, calls, stream, rest))
    }

    fn replay_beside(
        &self,
        own: StreamId,
        calls: &[Call],
        stream: StreamId,
        rest: &[(GpuId, Vec<Call>)],
    ) -> Result<(), Error> {
        self.enqueue_joined(&[own], calls.to_vec()).and_then(|()| self.replay(stream, rest))
    }

    /// The streams are on one GPU, and the first takes the calls. A rank's calls follow its earlier ones.
    fn enqueue_joined(&self, streams: &[StreamId], calls: Vec<Call>) -> Result<(), Error> {
        let (&first, others) = streams.split_first().expect("a call has a stream");
        let members = members_of(&calls);
        for &member in &members {
            let last = working(&mut *self.channel.state()?, member)?.last;
            last.map_or(Ok(()), |last| self.streams.follow(first, last))?;
        }
        others
            .iter()
            .try_for_each(|&other| self.streams.follow(first, self.streams.end(other)?))?;
        let op = Op::Collectives(calls);
        let end = self.coherence.of(first.gpu()).enqueue_op(first, op, Writes::Any)?;
        self.note(&members, |it| it.last = Some(end))?;
        others.iter().try_for_each(|&other| self.streams.follow(other, end))
    }

    /// Adds a node after those of the streams, and after each rank's latest. Calls are matched in their
    /// order, which must not depend on how a graph is sorted.
    fn capture(&self, capture: u64, streams: &[StreamId], group: Group) -> Result<(), Error> {
        let (&first, others) = streams.split_first().expect("a call has a stream");
        let frontier = |stream| self.captures.info(stream).map(|it| it.map(|it| it.frontier));
        let members = members_of(group.iter().flat_map(|(_, calls)| calls));
        for &member in &members {
            let latest = working(&mut *self.channel.state()?, member)?.captured;
            if let Some((_, node)) = latest.filter(|&(it, _)| it == capture) {
                self.captures.move_frontier(first, &[node], false)?;
            }
        }
        for &other in others {
            self.captures.move_frontier(first, &frontier(other)?.unwrap_or_default(), false)?;
        }
        self.captures.capture(first, || Ok(Work::in_process(Action::Collectives(group))))?;
        let nodes = frontier(first)?.unwrap_or_default();
        self.note(&members, |it| it.captured = nodes.first().map(|&node| (capture, node)))?;
        others.iter().try_for_each(|&other| self.captures.move_frontier(other, &nodes, true))
    }

    fn note(&self, members: &[MemberId], change: impl Fn(&mut Membership)) -> Result<(), Error> {
        let mut state = self.channel.state()?;
        members.iter().for_each(|&member| _ = state.members.entry(member).and_modify(&change));
        Ok(())
    }

    fn reach(&self, extent: Extent, gpu: GpuId) -> Result<DeviceAddr, Error> {
        if extent.len == 0 {
            return Ok(extent.addr);
        }
        let pos = self.addresses.locate(extent.addr).filter(|pos| {
            extent.len <= pos.room() && (pos.buffer.kind.is_host() || pos.buffer.gpu == gpu)
        });
        self.host_memory.reach(pos.ok_or(CollectiveError::BadBuffer(extent))?, gpu)
    }
}

fn members_of<'a>(calls: impl IntoIterator<Item = &'a Call>) -> Vec<MemberId> {
    let mut members: Vec<_> = calls.into_iter().map(|call| call.member).collect();
    members.sort_unstable();
    members.dedup();
    members
}

fn membership(state: &mut State, member: MemberId) -> Result<&mut Membership, Error> {
    Ok(state.members.get_mut(&member).ok_or(CollectiveError::NoCommunicator)?)
}

fn working(state: &mut State, member: MemberId) -> Result<&mut Membership, Error> {
    let membership = membership(state, member)?;
    membership.broken.clone().map_or(Ok(membership), |why| Err(CollectiveError::Broken(why).into()))
}
