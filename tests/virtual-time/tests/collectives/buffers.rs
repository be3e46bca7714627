//! Calls that need nothing from the ranks that have yet to make theirs.

use evenbeat_core::collective::{Breakage, Call, Kind};
use evenbeat_core::length::Length;
use evenbeat_core::params::Mode;
use evenbeat_core::program::{Notice, Op, Request};
use evenbeat_sim_session::process::{NOWHERE, noise};
use evenbeat_sim_session::sim::{MODES, RECORD, ms};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::SeedableRng;

use crate::{LAYOUTS, MEMBER, Side, World, call, enqueue_group};

const BYTES: u64 = 3 * RECORD + 5;

impl World {
    /// Has a rank make a call on noise, which it then overwrites. Waits for that, and gives the call's output.
    fn call_and_wait(&mut self, rank: u8, kind: Kind, seed: u64) -> Vec<u8> {
        let len = BYTES * u64::from(self.count());
        self.at(rank, |sim, stream| {
            let [from, to] = [(); 2].map(|()| sim.allocate_on(stream.gpu(), len));
            sim.upload(stream, from, &noise(seed, len));
            sim.enqueue(stream, Op::Collectives(vec![call(kind, BYTES, from.addr, to.addr)]));
            sim.upload(stream, from, &vec![0; len as usize]);
            sim.read(stream, to)[..BYTES as usize].to_vec()
        })
    }
}

#[test]
fn two_ranks_may_each_wait_for_their_sends_before_they_receive() {
    for mode in MODES {
        let mut world = World::of(mode, (1, 2), Length::Ladder, 1);
        for (rank, seed) in [(0, 1), (1, 2), (0, 3)] {
            world.call_and_wait(rank, Kind::Send(1 - rank), seed);
        }
        for (rank, seed) in [(1, 1), (0, 2), (1, 3)] {
            let found = world.call_and_wait(rank, Kind::Receive(1 - rank), 0);
            assert!(found == noise(seed, 2 * BYTES)[..BYTES as usize], "{mode}, seed {seed}");
        }
    }
}

#[test]
fn a_root_and_its_receivers_may_come_one_at_a_time_and_each_leave() {
    for (kind, step) in [(Kind::Broadcast(1), 0), (Kind::Scatter(1), BYTES as usize)] {
        let mut world = World::of(Mode::Encrypted, (1, 3), Length::Ladder, 1);
        for rank in [1, 2, 0] {
            let found = world.call_and_wait(rank, kind, rank.into());
            let wanted = &noise(1, 3 * BYTES)[step * usize::from(rank)..][..BYTES as usize];
            assert!(found == wanted, "{kind:?}, rank {rank}");
            world.at(rank, |sim, _| sim.kill_process());
        }
    }
}

#[test]
fn each_rank_of_a_reduce_or_a_gather_may_finish_before_its_root_calls() {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    let mut world = World::of(Mode::Encrypted, (1, 3), Length::Ladder, 0);
    let wanted: [fn(Call) -> bool; 3] = [
        |call| matches!(call.kind, Kind::Gather(_)),
        |call| matches!(call.kind, Kind::Reduce(..)) && call.bytes > RECORD,
        |call| matches!(call.kind, Kind::Reduce(_, 1 | 2)) && call.factor_extent().is_some(),
    ];
    for is_wanted in wanted {
        let draws = std::iter::repeat_with(|| world.random_call(&mut rng, 2 * RECORD));
        let mut sides = draws.take(5000).find(|sides| is_wanted(sides[0].1.call)).unwrap();
        sides.sort_by_key(|(_, side)| side.wanted.len());
        for (rank, side) in sides {
            let reads = world.at(rank, |sim, stream| enqueue_group(sim, stream, vec![side]));
            world.settle();
            let process = &world.ranks[usize::from(rank)].process;
            for (transfer, Side { call, wanted, .. }) in reads {
                assert!(process.stored.get(&transfer) == Some(&wanted), "seed 1: {call}");
            }
        }
    }
}

#[test]
fn random_collectives_match_a_reference_when_ranks_are_late() {
    let seeds = std::env::var("EVENBEAT_TEST_SEEDS").map_or(4, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let layout = LAYOUTS[1 + seed as usize % 5];
        println!("seed {seed}, {layout:?}");
        let mut world = World::of(Mode::Encrypted, layout, Length::Ladder, seed);
        world.lag = 60;
        world.run_random(seed, 12, 2 * RECORD);
    }
}

#[test]
fn what_is_buffered_outlasts_a_restart() {
    let mut world = World::of(Mode::Encrypted, (1, 2), Length::Ladder, 1);
    world.call_and_wait(0, Kind::Send(1), 1);
    world.sim.load_probe();
    let stream = world.sim.stream();
    world.sim.launch(stream, "probe_places", 1, &[0, NOWHERE.0, 0, 0]);
    world.sim.run_until(|sim| sim.process.failure.is_some());
    let found = world.call_and_wait(1, Kind::Receive(0), 0);
    assert!(found == noise(1, 2 * BYTES)[..BYTES as usize] && world.sim.client.restarts() == 1);
}

#[test]
fn a_buffered_call_that_is_never_matched_breaks_its_communicator() {
    let differs = "rank 0 calls a broadcast from rank 0 of 6149 bytes, and rank 1 calls a broadcast \
                   from rank 0 of 8 bytes";
    for why in [Breakage::Left(1), Breakage::Misuse(differs.into())] {
        let mut world = World::of(Mode::Encrypted, (1, 3), Length::Ladder, 1);
        world.call_and_wait(0, Kind::Broadcast(0), 1);
        match why {
            Breakage::Left(_) => world.at(1, |sim, _| sim.request(Request::Leave(MEMBER))),
            _ => _ = world.call(1, (0, 0), Kind::Broadcast(0)),
        }
        world.pass(ms(1));
        assert_eq!(world.ranks[0].process.answer, Some(Notice::Member(MEMBER, Err(why))));
    }
}
