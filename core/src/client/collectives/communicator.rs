//! One communicator: its ranks, and their calls that wait for partners.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Member;
use super::buffers::{Budget, Buffer, Buffered, Input, redirect};
use super::groups::GroupId;
use super::plan::{self, Flow, Party};
use crate::client::streams::StreamKey;
use crate::collective::{Breakage, Call, Kind, Position};
use crate::device::{Extent, GpuId};

pub(super) struct Communicator {
    ranks: Vec<Rank>,
    /// The calls of each rank and line, oldest first. None is empty. Calls at one index are partners.
    unmatched: BTreeMap<(u8, Line), VecDeque<Unmatched>>,
    /// Why, and since when.
    pub(super) broken: Option<(Breakage, Duration)>,
}

pub(super) struct Rank {
    pub(super) member: Member,
    pub(super) gpu: GpuId,
    pub(super) scratch: Extent,
    pub(super) gone: Option<Breakage>,
    /// The stream of each of its groups that has yet to close, oldest first.
    pub(super) pending: VecDeque<StreamKey>,
    splits: u64,
}

/// Calls that wait no longer, by their groups, and the flows that they need.
#[derive(Default)]
pub(super) struct Released {
    pub(super) calls: Vec<GroupId>,
    pub(super) flows: Vec<Flow>,
}

/// Calls are matched in their order within each of these.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Line {
    All,
    To(u8),
    From(u8),
}

/// A rank's line, and an index in that.
type Place = ((u8, Line), usize);

struct Unmatched {
    party: Party,
    /// What it gives the others, if it needs nothing from them.
    input: Option<Input>,
    state: State,
}

enum State {
    Waiting,
    /// It still waits, while its input is downloaded.
    Buffering(Buffer),
    /// Its group has gone on.
    Buffered(Buffered),
    /// Its group has gone on, with what its root had buffered.
    Served,
}

impl Rank {
    pub(super) fn new(member: Member, gpu: GpuId, scratch: Extent) -> Self {
        Self { member, gpu, scratch, gone: None, pending: VecDeque::new(), splits: 0 }
    }
}

impl Communicator {
    pub(super) fn new(ranks: Vec<Rank>) -> Self {
        Self { ranks, unmatched: BTreeMap::new(), broken: None }
    }

    pub(super) fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    pub(super) fn rank(&self, rank: u8) -> &Rank {
        &self.ranks[usize::from(rank)]
    }

    pub(super) fn rank_mut(&mut self, rank: u8) -> &mut Rank {
        &mut self.ranks[usize::from(rank)]
    }

    /// Those that have not left.
    pub(super) fn members(&self) -> impl Iterator<Item = Member> {
        self.ranks.iter().filter(|rank| rank.gone.is_none()).map(|rank| rank.member)
    }

    /// The number of a rank's next split.
    pub(super) fn count_split(&mut self, rank: u8) -> u64 {
        let splits = &mut self.rank_mut(rank).splits;
        *splits += 1;
        *splits
    }

    /// Says whether any call has yet to be matched by one of that rank.
    pub(super) fn leave(&mut self, rank: u8, why: Breakage) -> bool {
        self.rank_mut(rank).gone = Some(why);
        let mut latest = self.unmatched.iter().map(|(&line, calls)| (line, calls.len() - 1));
        latest.any(|place| self.absent(place).any(|it| it == rank))
    }

    /// Takes a call. Data will move in pieces of this size. After an error it is still among the unmatched.
    pub(super) fn offer(
        &mut self,
        (rank, group): (u8, GroupId),
        call: Call,
        piece: u64,
    ) -> Result<Released, Breakage> {
        let line = match call.kind {
            Kind::Send(to) => (rank, Line::To(to)),
            Kind::Receive(from) => (rank, Line::From(from)),
            _ => (rank, Line::All),
        };
        let &Rank { gpu, scratch, .. } = self.rank(rank);
        let input = Input::of(&call, Position { rank, ranks: self.ranks.len() as u8 });
        let party = Party { group, gpu, scratch, call };
        let calls = self.unmatched.entry(line).or_default();
        let place = (line, calls.len());
        calls.push_back(Unmatched { party, input, state: State::Waiting });
        if let Some(why) = self.absent(place).find_map(|it| self.rank(it).gone.clone()) {
            return Err(why);
        }
        let is_last = self.absent(place).next().is_none();
        self.check_alike(place)?;
        let served = self.serve(place, piece);
        let matched = is_last.then(|| self.take_matched(line, piece));
        Ok(served.or(matched).unwrap_or_default())
    }

    /// Whether a rank's open group has a call that needs another rank's data, or cannot be buffered.
    pub(super) fn must_wait(&self, open: (u8, GroupId), budget: &Budget) -> bool {
        self.calls_of(open).any(|(_, it)| it.waits() && !it.can_be_buffered(budget))
    }

    /// The calls of a rank's open group that could start to be buffered, each with the bytes that would
    /// then cross the wire. A send gains nothing by that if its group has to wait anyway.
    pub(super) fn to_buffer(
        &self,
        open: (u8, GroupId),
        with_sends: bool,
        budget: &Budget,
    ) -> impl Iterator<Item = u64> {
        let due = self.calls_of(open).filter(move |(_, it)| it.is_due(with_sends, budget));
        due.map(|(place, it)| it.party.call.bytes * (self.partners(place.0).count() as u64 - 1))
    }

    /// Starts to buffer those calls, as far as there is room. Gives the inputs to download.
    pub(super) fn buffer(
        &mut self,
        open: (u8, GroupId),
        with_sends: bool,
        budget: &Budget,
    ) -> Vec<(Input, Buffer)> {
        let places: Vec<_> = self.calls_of(open).map(|(place, _)| place).collect();
        let start = |place| {
            let call = self.call_mut(place).filter(|it| it.is_due(with_sends, budget))?;
            let buffer = budget.take(call.input?)?;
            call.state = State::Buffering(buffer.clone());
            Some((call.input?, buffer))
        };
        places.into_iter().filter_map(start).collect()
    }

    /// Releases the calls of a rank's open group whose inputs have arrived, and those that need only them.
    pub(super) fn release_buffered(&mut self, open: (u8, GroupId), piece: u64) -> Vec<Released> {
        let arrived = self.calls_of(open).filter_map(|(place, it)| match &it.state {
            State::Buffering(buffer) => Some((place, it.party, buffer.take_if_full(it.input?)?)),
            _ => None,
        });
        let mut all = Vec::new();
        for (place @ (line, index), party, buffered) in arrived.collect::<Vec<_>>() {
            self.set_state(place, State::Buffered(buffered));
            let own =
                plan::root(party.call.kind).map(|it| plan::delivery(party, (it, party), piece));
            all.push(Released { calls: vec![party.group], flows: own.into_iter().collect() });
            all.extend(self.partners(line).filter_map(|it| self.serve((it, index), piece)));
        }
        all
    }

    /// The ranks without whose next calls a rank's open group cannot go on, each with a call that needs it.
    pub(super) fn awaited(&self, open: (u8, GroupId), budget: &Budget) -> BTreeMap<u8, Call> {
        let mut awaited = BTreeMap::new();
        let waiting =
            self.calls_of(open).filter(|(_, it)| it.waits() && !it.can_be_buffered(budget));
        for (place @ (_, index), &Unmatched { party: Party { call, .. }, .. }) in waiting {
            let root =
                plan::root(call.kind).map(|root| (root, self.call(((root, Line::All), index))));
            match root {
                Some((root, None)) => _ = awaited.insert(root, call),
                Some((_, Some(root))) if root.can_be_buffered(budget) => {}
                _ => awaited.extend(self.absent(place).map(|rank| (rank, call))),
            }
        }
        awaited
    }

    /// Drops every call, and gives the group of each that was waiting.
    pub(super) fn take_unmatched(&mut self) -> Vec<GroupId> {
        let calls = std::mem::take(&mut self.unmatched).into_values().flatten();
        calls.filter(Unmatched::waits).map(|it| it.party.group).collect()
    }

    /// The workers have gone, and the open groups with them. What is buffered is still good.
    pub(super) fn reset(&mut self) {
        self.unmatched.retain(|_, calls| {
            calls.truncate(calls.iter().take_while(|it| !it.waits()).count());
            !calls.is_empty()
        });
    }

    /// The lines whose calls go together with those of one: by rank, or the sender first.
    fn partners(&self, (rank, line): (u8, Line)) -> impl Iterator<Item = (u8, Line)> + use<> {
        let pair = |from, to| [(from, Line::To(to)), (to, Line::From(from))];
        let (pair, ranks) = match line {
            Line::To(to) => (Some(pair(rank, to)), 0),
            Line::From(from) => (Some(pair(from, rank)), 0),
            Line::All => (None, self.ranks.len() as u8),
        };
        pair.into_iter().flatten().chain((0..ranks).map(|rank| (rank, Line::All)))
    }

    /// The ranks that have yet to make their part of a call.
    fn absent(&self, (line, index): Place) -> impl Iterator<Item = u8> {
        self.partners(line).filter(move |&it| self.call((it, index)).is_none()).map(|it| it.0)
    }

    /// A rank's groups follow one another, so those of its open one are the last in each line.
    fn calls_of(&self, (rank, group): (u8, GroupId)) -> impl Iterator<Item = (Place, &Unmatched)> {
        let lines = self.unmatched.range((rank, Line::All)..=(rank, Line::From(u8::MAX)));
        lines.flat_map(move |(&line, calls)| {
            let own =
                calls.iter().enumerate().rev().take_while(move |it| it.1.party.group == group);
            own.map(move |(index, call)| ((line, index), call))
        })
    }

    fn call(&self, (line, index): Place) -> Option<&Unmatched> {
        self.unmatched.get(&line)?.get(index)
    }

    fn call_mut(&mut self, (line, index): Place) -> Option<&mut Unmatched> {
        self.unmatched.get_mut(&line)?.get_mut(index)
    }

    fn set_state(&mut self, place: Place, state: State) {
        if let Some(call) = self.call_mut(place) {
            call.state = state;
        }
    }

    /// Fails unless a call goes together with those of its partners that have come.
    fn check_alike(&self, (line, index): Place) -> Result<(), Breakage> {
        let call = |it: (u8, Line)| Some((it.0, self.call((it, index))?.party.call));
        let mut present = self.partners(line).filter_map(call);
        let Some((one, first)) = present.next() else { return Ok(()) };
        let differs =
            |it: &Call| it.bytes != first.bytes || line.1 == Line::All && it.kind != first.kind;
        present.find(|(_, it)| differs(it)).map_or(Ok(()), |(other, second)| {
            let words = format!("rank {one} calls {first}, and rank {other} calls {second}");
            Err(Breakage::Misuse(words))
        })
    }

    /// Releases a call that needs only its root's data, if that is buffered.
    fn serve(&mut self, place @ ((rank, _), index): Place, piece: u64) -> Option<Released> {
        let party = self.call(place).filter(|it| it.waits())?.party;
        let root = self.call(((plan::root(party.call.kind)?, Line::All), index))?;
        let State::Buffered(buffered) = &root.state else { return None };
        let buffered = [(root.party.group, buffered.clone())].into();
        let flow = redirect(plan::delivery(root.party, (rank, party), piece), &buffered);
        self.set_state(place, State::Served);
        Some(Released { calls: vec![party.group], flows: vec![flow] })
    }

    /// Takes the oldest calls of a line and its partners, which have all come.
    fn take_matched(&mut self, line: (u8, Line), piece: u64) -> Released {
        let oldest = self.partners(line).filter_map(|it| self.unmatched.get_mut(&it)?.pop_front());
        let matched: Vec<_> = oldest.collect();
        self.unmatched.retain(|_, calls| !calls.is_empty());
        let parties: Vec<_> = matched.iter().map(|it| it.party).collect();
        let calls: Vec<_> =
            matched.iter().filter(|it| it.waits()).map(|it| it.party.group).collect();
        let buffered = matched.into_iter().filter_map(|it| match it.state {
            State::Buffered(buffered) => Some((it.party.group, buffered)),
            _ => None,
        });
        let buffered = buffered.collect();
        let flows = if calls.is_empty() { Vec::new() } else { plan::flows(&parties, piece) };
        Released { calls, flows: flows.into_iter().map(|it| redirect(it, &buffered)).collect() }
    }
}

impl Unmatched {
    fn waits(&self) -> bool {
        matches!(self.state, State::Waiting | State::Buffering(_))
    }

    fn can_be_buffered(&self, budget: &Budget) -> bool {
        let has_begun = !matches!(self.state, State::Waiting);
        self.input.is_some_and(|input| has_begun || budget.has_room(input))
    }

    fn is_due(&self, with_sends: bool, budget: &Budget) -> bool {
        let is_wanted = with_sends || !matches!(self.party.call.kind, Kind::Send(_));
        is_wanted && matches!(self.state, State::Waiting) && self.can_be_buffered(budget)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::collectives::groups::Groups;
    use crate::collective::{Factor, MemberId};
    use crate::device::DeviceAddr;
    use crate::limits::BUFFERED_BYTES;
    use crate::program::{ProcessId, StreamId};

    #[test]
    fn only_a_send_that_is_too_large_to_buffer_needs_its_receiver() {
        let (process, member, addr) = (ProcessId(1), MemberId(0), DeviceAddr(0));
        let rank = |gpu| Rank::new((process, member), GpuId(gpu), Extent { addr, len: 0 });
        let stream = (process, StreamId(0));
        let open = (0, Groups::default().open(stream, Default::default(), Duration::ZERO));
        for (bytes, awaited) in [(BUFFERED_BYTES, None), (BUFFERED_BYTES + 1, Some(1))] {
            let mut communicator = Communicator::new(vec![rank(0), rank(1)]);
            let (kind, factor) = (Kind::Send(1), Factor::Value(0));
            let call = Call { member, kind, bytes, from: addr, to: addr, factor };
            communicator.offer(open, call, 64).unwrap();
            assert_eq!(communicator.awaited(open, &Budget::default()).into_keys().next(), awaited);
        }
    }
}
