//! Gathers the ranks of new communicators.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Member;
use super::communicator::Rank;
use crate::collective::{Breakage, Position};
use crate::limits::{COMMUNICATORS, JOIN_WAIT, PROCESSES};

#[derive(Default)]
pub(super) struct Meetings(BTreeMap<Name, Meeting>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Name {
    Given([u8; 16]),
    /// A communicator, and which of its splits.
    Split(u64, u64),
    /// A communicator, and the ranks that are left out.
    Shrink(u64, u64),
}

/// One who has come to a meeting.
pub(super) struct Guest {
    pub(super) rank: Rank,
    pub(super) colour: Option<u32>,
    pub(super) key: i32,
}

/// Some ranks in their order, and why they are no communicator, if they are not.
pub(super) struct Outcome {
    pub(super) ranks: Vec<Rank>,
    pub(super) failure: Option<Breakage>,
}

struct Meeting {
    seats: Vec<Option<Guest>>,
    since: Duration,
    /// Once it has failed, it stays only to turn away those who come later.
    failure: Option<Breakage>,
}

/// Failed meetings beyond this many are forgotten, and who comes late to one waits in vain.
const MOST_FAILED: usize = 4096;
/// Only ranks that split with no colour, and so wait for nobody, could start more.
const MOST: usize = MOST_FAILED + PROCESSES * COMMUNICATORS;

impl Meetings {
    pub(super) fn has_room(&self) -> bool {
        self.0.len() < MOST
    }

    pub(super) fn arrive(
        &mut self,
        name: Name,
        Position { rank, ranks }: Position,
        guest: Guest,
        now: Duration,
    ) -> Vec<Outcome> {
        let seats = || (0..ranks).map(|_| None).collect();
        let new = || Meeting { seats: seats(), since: now, failure: None };
        let meeting = self.0.entry(name).or_insert_with(new);
        let expected = meeting.seats.len();
        let misuse = |words| Some(Breakage::Misuse(words));
        let failure = match meeting.seats.get(usize::from(rank)) {
            _ if meeting.failure.is_some() => meeting.failure.clone(),
            _ if expected != ranks.into() => {
                misuse(format!("rank {rank} joins as one of {ranks}, and another of {expected}"))
            }
            Some(None) => None,
            _ => misuse(format!("two have joined as rank {rank}")),
        };
        if let Some(why) = failure {
            let mut outcome = meeting.fail(why);
            outcome.ranks.extend(guest.colour.map(|_| guest.rank));
            return vec![outcome];
        }
        meeting.seats[usize::from(rank)] = Some(guest);
        let is_full = meeting.seats.iter().all(Option::is_some);
        is_full.then(|| self.0.remove(&name)).flatten().map(Meeting::divide).unwrap_or_default()
    }

    /// Fails the meeting that a member is in, if it is in one.
    pub(super) fn leave(&mut self, member: Member, why: fn(u8) -> Breakage) -> Vec<Outcome> {
        self.fail_where(|_, meeting| {
            let is_it = |guest: &Guest| guest.colour.is_some() && guest.rank.member == member;
            let seat = meeting.seats.iter().position(|it| it.as_ref().is_some_and(is_it))?;
            Some(why(seat as u8))
        })
    }

    /// `gone` says of each rank of a communicator why it has left, if it has.
    pub(super) fn end_hopeless(
        &mut self,
        gone: impl Fn(u64) -> Vec<Option<Breakage>>,
    ) -> Vec<Outcome> {
        self.fail_where(|name, meeting| {
            let (parent, excluded) = match name {
                Name::Given(_) => return None,
                Name::Split(parent, _) => (parent, 0),
                Name::Shrink(parent, excluded) => (parent, excluded),
            };
            let invited = (0..).zip(gone(parent)).filter(|(rank, _)| excluded >> rank & 1 == 0);
            invited.zip(&meeting.seats).find_map(|((_, why), seat)| why.filter(|_| seat.is_none()))
        })
    }

    pub(super) fn expire(&mut self, now: Duration) -> Vec<Outcome> {
        let mut failed = 0;
        self.0.retain(|_, meeting| {
            failed += usize::from(meeting.failure.is_some());
            meeting.failure.is_none() || failed <= MOST_FAILED && now - meeting.since < JOIN_WAIT
        });
        self.fail_where(|_, it| (now - it.since >= JOIN_WAIT).then_some(Breakage::Absent))
    }

    pub(super) fn waiter(&self) -> Option<Member> {
        let mut guests = self.0.values().flat_map(|meeting| meeting.seats.iter().flatten());
        guests.find(|guest| guest.colour.is_some()).map(|guest| guest.rank.member)
    }

    fn fail_where(&mut self, why: impl Fn(Name, &Meeting) -> Option<Breakage>) -> Vec<Outcome> {
        let open = self.0.iter_mut().filter(|(_, meeting)| meeting.failure.is_none());
        open.filter_map(|(&name, it)| why(name, it).map(|why| it.fail(why))).collect()
    }
}

impl Meeting {
    fn fail(&mut self, why: Breakage) -> Outcome {
        self.failure = Some(why);
        let guests = self.seats.iter_mut().filter_map(Option::take);
        let ranks = guests.filter(|guest| guest.colour.is_some()).map(|guest| guest.rank).collect();
        Outcome { ranks, failure: self.failure.clone() }
    }

    fn divide(self) -> Vec<Outcome> {
        let mut guests: Vec<_> = self.seats.into_iter().flatten().collect();
        guests.sort_by_key(|guest| guest.key);
        let mut colours = BTreeMap::<_, Vec<_>>::new();
        for Guest { rank, colour, .. } in guests.into_iter().filter(|it| it.colour.is_some()) {
            colours.entry(colour).or_default().push(rank);
        }
        let outcome = |ranks: Vec<Rank>| {
            let shared = ranks.iter().enumerate().find_map(|(later, rank)| {
                let first = ranks[..later].iter().position(|other| other.gpu == rank.gpu)?;
                Some(Breakage::Misuse(format!(
                    "ranks {first} and {later} are on the same GPU; give each its own, with --gpus"
                )))
            });
            Outcome { ranks, failure: shared }
        };
        colours.into_values().map(outcome).collect()
    }
}
