//! Ranks that wait for each other, and ranks that are only slow.

use std::time::Duration;

use evenbeat_core::collective::Kind::{self, AllReduce, Broadcast, Receive, Send};
use evenbeat_core::collective::{Call, MemberId};
use evenbeat_core::device::GpuId;
use evenbeat_core::length::Length;
use evenbeat_core::limits::RANKS_WAIT;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::program::{Notice, Op, Point, Question, Request};
use evenbeat_core::schedule::Schedule;
use evenbeat_core::share::{ShareAnswer, ShareRequest};
use evenbeat_sim_session::sim::{RECORD, ms, params};

use crate::{SUM, World, call};

const REDUCE: Kind = AllReduce(SUM);
const CERTAIN: &str = "ranks wait for each other";
const MINUTE: Duration = Duration::from_secs(60);

impl World {
    fn quick(ranks: u8) -> Self {
        Self::of(Mode::Encrypted, (1, ranks), Length::Ladder, 1)
    }

    /// Two ranks, and few ticks.
    fn for_hours() -> Self {
        let mut params = SessionParams { gpus: 2, ..params(Mode::Encrypted, 1, Length::Ladder) };
        let Schedule { commands, up, down, peers, .. } = &mut params.schedule;
        [commands, up, down, peers].into_iter().for_each(|lane| lane.interval = ms(1000));
        Self::new(params, 1, 1, RECORD)
    }

    /// Has one rank's stream wait for a point of another's, by a shared event.
    fn wait_for_event(&mut self, (rank, stream): (u8, usize), (owner, point): (u8, Point)) {
        let mut share = |rank, it| self.at(rank, |sim, _| sim.ask(Request::Share(Question(0), it)));
        let Notice::Shared(_, ShareAnswer::Exported(event)) =
            share(owner, ShareRequest::ExportEvent)
        else {
            panic!("there is room")
        };
        share(owner, ShareRequest::Record(event, point));
        share(rank, ShareRequest::ImportEvent(event));
        let stream = self.ranks[usize::from(rank)].streams[stream];
        self.at(rank, |sim, _| sim.enqueue(stream, Op::WaitForShared(event)));
    }

    fn expect_first_to_fail(&mut self, words: &str) {
        self.settle();
        let failures = self.failures();
        assert!(failures[0].as_ref().is_some_and(|it| it.contains(words)), "{failures:?}");
    }

    fn expect_all_to_finish(&mut self) {
        self.settle();
        assert_eq!(self.failures(), vec![None; self.ranks.len()]);
    }
}

#[test]
fn a_cycle_in_one_communicator_is_named() {
    for kinds in [[Receive(1), Receive(2), Receive(0)], [Receive(1), REDUCE, REDUCE], [Send(0); 3]]
    {
        let mut world = World::quick(3);
        (0..).zip(kinds).for_each(|(rank, kind)| _ = world.call(rank, (0, 0), kind));
        world.expect_first_to_fail(CERTAIN);
    }
}

#[test]
fn so_is_one_through_two_communicators_by_stream_order_or_events() {
    for (stream, waits) in [(0, false), (1, true), (1, false)] {
        let mut world = World::quick(2);
        for rank in 0..2 {
            let first = world.call(rank, (rank.into(), 0), REDUCE);
            let own = world.ranks[usize::from(rank)].streams[stream];
            waits.then(|| world.at(rank, |sim, _| sim.enqueue(own, Op::Wait(first))));
            world.call(rank, (1 - u64::from(rank), stream), REDUCE);
        }
        match (stream, waits) {
            (1, false) => world.expect_all_to_finish(),
            _ => world.expect_first_to_fail(CERTAIN),
        }
    }
}

#[test]
fn so_is_one_through_an_event_of_another_process() {
    let mut world = World::quick(2);
    let end = world.call(0, (0, 0), REDUCE);
    world.wait_for_event((1, 0), (0, end));
    world.call(1, (0, 0), REDUCE);
    world.expect_first_to_fail(CERTAIN);
}

#[test]
fn a_cycle_through_a_call_that_can_be_buffered_finishes() {
    for (own, other) in [(Send(1), Receive(0)), (Broadcast(0), Broadcast(0))] {
        let mut world = World::quick(2);
        for (rank, number, kind) in [(0, 0, own), (0, 1, REDUCE), (1, 1, REDUCE), (1, 0, other)] {
            world.call(rank, (number, 0), kind);
        }
        world.expect_all_to_finish();
    }
}

#[test]
fn ranks_that_wait_before_their_next_calls_fail_at_the_limit() {
    for by_event in [false, true] {
        let mut world = World::for_hours();
        let end = world.call(0, (0, 0), REDUCE);
        match by_event {
            true => world.wait_for_event((1, 0), (0, end)),
            false => _ = world.call(1, (1, 0), REDUCE),
        }
        world.pass(RANKS_WAIT - MINUTE);
        assert_eq!(world.failures(), [None, None]);
        world.pass(2 * MINUTE);
        world.expect_first_to_fail("ranks have waited for each other for 30 minutes");
    }
}

#[test]
fn so_does_a_call_that_holds_up_another_branch_of_its_graph() {
    let mut world = World::for_hours();
    let end = world.call(0, (0, 0), REDUCE);
    let start = Point { count: 0, ..end };
    world.at(0, |sim, _| sim.request(Request::HoldsBranches(start, end.count)));
    world.pass(RANKS_WAIT - MINUTE);
    assert_eq!(world.failures(), [None, None]);
    world.pass(2 * MINUTE);
    world.expect_first_to_fail("has held up another stream");
}

#[test]
fn a_rank_with_a_long_step_in_flight_is_waited_for() {
    let mut world = World::for_hours();
    world.call(0, (0, 0), REDUCE);
    world.at(1, |sim, stream| {
        let to = sim.allocate_on(stream.gpu(), 8);
        sim.process.stopped = true;
        sim.upload(stream, to, &[1; 8]);
    });
    let (stream, at) = (world.ranks[1].streams[1], world.sim.allocate_on(GpuId(1), 8).addr);
    let second = Call { member: MemberId(1), ..call(REDUCE, 8, at, at) };
    world.at(1, |sim, _| sim.enqueue(stream, Op::Collectives(vec![second])));
    world.pass(RANKS_WAIT + MINUTE);
    world.ranks[1].process.stopped = false;
    world.call(1, (0, 0), REDUCE);
    world.call(0, (1, 1), REDUCE);
    world.expect_all_to_finish();
}

#[test]
fn a_slow_rank_is_waited_for_if_it_waits_for_nobody_or_keeps_working() {
    for is_waiting in [false, true] {
        let mut world = World::for_hours();
        world.call(0, (0, 0), REDUCE);
        world.call(0, (1, 0), Send(1));
        is_waiting.then(|| world.call(1, (1, 1), Receive(0)));
        for _ in 0..2 {
            world.pass(RANKS_WAIT / 2 + MINUTE);
            is_waiting.then(|| world.at(1, |sim, stream| sim.enqueue(stream, Op::Stamp)));
        }
        world.call(1, (0, 0), REDUCE);
        (!is_waiting).then(|| world.call(1, (1, 1), Receive(0)));
        world.expect_all_to_finish();
    }
}
