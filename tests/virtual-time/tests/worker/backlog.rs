//! Records that wait in the worker's rings: data down behind a slow wire, and bursts of commands.

use evenbeat_core::length::Length;
use evenbeat_core::params::{Connection, SessionParams};
use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::record::{HEAD_BYTES, Header};
use evenbeat_core::schedule::Lane;
use evenbeat_sim_session::cpu::Costs;
use evenbeat_sim_session::sim::{SimSession, ms};

use crate::{assert_same, calls, lane, schedule, session};

const RECORD: u32 = 8192;
const WINDOW: u32 = 64;

/// The lane down is over six times as fast as the wire.
fn behind_a_slow_wire() -> SimSession {
    let data = Lane { window: WINDOW, ..lane(1000, RECORD) };
    SimSession::new(SessionParams {
        schedule: schedule(lane(1000, 1024), data, 8),
        rates: Some(Rates::both(Rate::megabits(10))),
        length: Length::Fixed(ms(10_000)),
        ..SessionParams::default()
    })
}

#[test]
fn a_small_read_does_not_wait_for_a_window_of_another_streams_download() {
    let idle = calls(&mut behind_a_slow_wire(), ms(5)..ms(200));
    let mut sim = behind_a_slow_wire();
    let [long, short] = [(); 2].map(|()| sim.stream());
    let large = sim.allocate(u64::from(4 * WINDOW * RECORD));
    let word = sim.allocate(4);
    let (transfer, _) = sim.download(long, large);
    assert_same(&calls(&mut sim, ms(5)..ms(200)), &idle, "a download that the wire holds up");
    let before = sim.process.stored[&transfer].len();
    assert_eq!(sim.read(short, word), [0; 4]);
    let overtook = (sim.process.stored[&transfer].len() - before) / RECORD as usize;
    assert!((1..=12).contains(&overtook), "{overtook} records went first");
}

#[test]
fn a_tick_reads_sixteen_small_records_of_commands_or_one_full_one() {
    for (used, each_tick) in [(8, 16), (1024, 1)] {
        let schedule = schedule(lane(1000, 1024), lane(1000, RECORD), 64);
        let mut sim = session(&schedule, Costs::default());
        sim.run_to(ms(10));
        let mut record = vec![0; HEAD_BYTES];
        Header { used, ..Header::default() }.write(&mut record);
        // They are all parts of one message, which is longer than they are together.
        record.extend(50_000_u32.to_le_bytes().repeat(used as usize / 4));

        let waiting = |sim: &SimSession| sim.nodes[0].rings.to_worker[Connection::Commands].len();
        sim.nodes[0].rings.to_worker[Connection::Commands].extend(vec![record; 17]);
        assert!(sim.run_until(|sim| waiting(sim) < 17));
        assert_eq!(17 - waiting(&sim), each_tick);
    }
}
