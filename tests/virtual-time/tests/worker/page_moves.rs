//! Whether the calls around a page move show that a real page moved, and not the spare one.
//!
//! The driver here is the worst case: a move holds up every other call until it is over.

use std::time::Duration;

use evenbeat_core::device::{Device, Extent, GpuId};
use evenbeat_core::program::{Mapping, Notice, Question, Request};
use evenbeat_core::schedule::{PRESETS, Schedule};
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::cpu::Costs;
use evenbeat_sim_session::sim::{SimSession, ms};

use crate::{assert_same, session, us};

const MOVE: Duration = us(260);

/// The calls until a millisecond after the second move. With `real_move`, the program has a page
/// mapped meanwhile, which takes that long.
fn trace(schedule: &Schedule, real_move: Option<Duration>) -> Vec<(Duration, Call)> {
    let costs =
        Costs { spare_move: MOVE, real_move: real_move.unwrap_or(MOVE), ..Costs::default() };
    let mut sim = session(schedule, costs);
    if real_move.is_some() {
        let len = sim.nodes[0].bus.info().page_bytes / 2;
        let Notice::Allocated(_, Some(addr)) =
            sim.ask(Request::AllocateAddresses(Question(0), len))
        else {
            panic!("no addresses");
        };
        sim.request(Request::Map(Question(0), GpuId(0), Extent { addr, len }));
    }
    let moves = |sim: &SimSession| -> Vec<_> {
        let calls = sim.nodes[0].bus.calls.iter();
        calls.filter(|(_, call)| *call == Call::Move).map(|&(time, _)| time).collect()
    };
    let end = loop {
        run_briefly(&mut sim);
        if let [_, second, ..] = moves(&sim)[..] {
            break second + ms(1);
        }
    };
    while sim.now < end + ms(1) || (real_move.is_some() && sim.process.answer.is_none()) {
        run_briefly(&mut sim);
    }
    assert!(
        real_move.is_none() || matches!(sim.process.answer, Some(Notice::Mapped(_, Mapping::Done)))
    );
    sim.bus_trace().into_iter().filter(|&(time, _)| time < end).collect()
}

/// Drops what the observers have kept of the records, which on some presets is megabytes each time.
fn run_briefly(sim: &mut SimSession) {
    sim.run_to(sim.now + ms(1));
    assert_eq!(sim.process.failure, None);
    sim.links[0].wires_mut().for_each(|wire| wire.log.clear());
    sim.nodes[0].bus.uploaded.clear();
}

#[test]
fn only_the_length_of_a_move_can_show_and_only_where_no_pause_holds_it() {
    let mut shows_on = Vec::new();
    for (name, _) in PRESETS {
        let schedule = Schedule { opening: Duration::ZERO, ..Schedule::preset(name).unwrap() };
        let spare = trace(&schedule, None);
        let quicker = trace(&schedule, Some(MOVE - us(20)));
        if quicker != spare {
            shows_on.push(name);
            assert_same(&trace(&schedule, Some(MOVE)), &spare, name);
        }
    }
    // The threat model has this list.
    assert_eq!(
        shows_on,
        ["lan", "max", "train", "fast", "bulk", "launch", "upload", "download", "wait"]
    );
}
