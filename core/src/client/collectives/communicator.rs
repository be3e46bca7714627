//! One communicator: its ranks, and their calls that wait for partners.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::Member;
use super::groups::GroupId;
use super::plan::Party;
use crate::collective::{Breakage, Call, Kind};
use crate::device::{Extent, GpuId};

pub(super) struct Communicator {
    ranks: Vec<Rank>,
    /// The calls of each rank and line, oldest first. None is empty.
    unmatched: BTreeMap<(u8, Line), VecDeque<(GroupId, Call)>>,
    /// Why, and since when.
    pub(super) broken: Option<(Breakage, Duration)>,
}

pub(super) struct Rank {
    pub(super) member: Member,
    pub(super) gpu: GpuId,
    pub(super) scratch: Extent,
    pub(super) gone: Option<Breakage>,
    splits: u64,
}

/// Calls are matched in their order within each of these.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Line {
    All,
    To(u8),
    From(u8),
}

impl Rank {
    pub(super) fn new(member: Member, gpu: GpuId, scratch: Extent) -> Self {
        Self { member, gpu, scratch, gone: None, splits: 0 }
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

    /// Those that have not left.
    pub(super) fn members(&self) -> impl Iterator<Item = Member> {
        self.ranks.iter().filter(|rank| rank.gone.is_none()).map(|rank| rank.member)
    }

    /// The number of a rank's next split.
    pub(super) fn count_split(&mut self, rank: u8) -> u64 {
        let splits = &mut self.ranks[usize::from(rank)].splits;
        *splits += 1;
        *splits
    }

    /// Says whether any call waits for that rank.
    pub(super) fn leave(&mut self, rank: u8, why: Breakage) -> bool {
        self.ranks[usize::from(rank)].gone = Some(why);
        let needs = |line| [Line::All, Line::To(rank), Line::From(rank)].contains(&line);
        self.unmatched.keys().any(|&(_, line)| needs(line))
    }

    /// Takes a call. If it was the last that its partners needed, gives them all: by rank, or the sender
    /// first. After an error it is still among the unmatched.
    pub(super) fn offer(
        &mut self,
        rank: u8,
        group: GroupId,
        call: Call,
    ) -> Result<Option<Vec<Party>>, Breakage> {
        let pair = |from, to| vec![(from, Line::To(to)), (to, Line::From(from))];
        let (own, lines) = match call.kind {
            Kind::Send(to) => (Line::To(to), pair(rank, to)),
            Kind::Receive(from) => (Line::From(from), pair(from, rank)),
            _ => (Line::All, (0..self.ranks.len() as u8).map(|it| (it, Line::All)).collect()),
        };
        self.unmatched.entry((rank, own)).or_default().push_back((group, call));
        if let Some(why) = lines.iter().find_map(|&(rank, _)| self.rank(rank).gone.clone()) {
            return Err(why);
        }
        let party = |line @ &(rank, _): &(u8, Line)| {
            let &(group, call) = self.unmatched.get(line)?.front()?;
            let &Rank { gpu, scratch, .. } = self.rank(rank);
            Some(Party { group, gpu, scratch, call })
        };
        let Some(parties) = lines.iter().map(party).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let first = parties[0].call;
        let differs =
            |it: &Call| it.bytes != first.bytes || own == Line::All && it.kind != first.kind;
        if let Some(index) = parties.iter().position(|party| differs(&party.call)) {
            let [(one, _), (other, _)] = [lines[0], lines[index]];
            let second = parties[index].call;
            let words = format!("rank {one} calls {first}, and rank {other} calls {second}");
            return Err(Breakage::Misuse(words));
        }
        for line in lines {
            self.unmatched.entry(line).and_modify(|calls| _ = calls.pop_front());
        }
        self.unmatched.retain(|_, calls| !calls.is_empty());
        Ok(Some(parties))
    }

    /// Fails if some ranks wait for each other. A rank's groups follow one another, so one with a call
    /// that waits can make no other.
    pub(super) fn check_progress(&self) -> Result<(), Breakage> {
        let mut stuck: BTreeSet<_> = self.unmatched.keys().map(|&(rank, _)| rank).collect();
        loop {
            let needs_stuck = |&&(_, line): &&(u8, Line)| match line {
                Line::All => stuck.iter().any(|&it| !self.unmatched.contains_key(&(it, Line::All))),
                Line::To(other) | Line::From(other) => stuck.contains(&other),
            };
            let lines: Vec<_> = self.unmatched.keys().filter(needs_stuck).collect();
            let Some(&first @ &(rank, _)) = lines.first() else { return Ok(()) };
            let still: BTreeSet<_> = lines.iter().map(|&&(rank, _)| rank).collect();
            if still == stuck {
                let (_, call) = self.unmatched[first][0];
                return Err(Breakage::Misuse(format!(
                    "ranks wait for each other, and rank {rank} in {call}. Sends are not buffered, so put \
                     those that cross in a group with their receives"
                )));
            }
            stuck = still;
        }
    }

    /// Drops the calls that wait, and gives the group of each.
    pub(super) fn take_unmatched(&mut self) -> Vec<GroupId> {
        let calls = std::mem::take(&mut self.unmatched).into_values().flatten();
        calls.map(|(group, _)| group).collect()
    }
}
