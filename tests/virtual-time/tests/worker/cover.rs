//! Filler up, and cover down in the rings and the copy threads, which takes the path of data but
//! gives way to any backlog.

use std::collections::HashSet;
use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::params::{Connection, Mode};
use evenbeat_sim_session::cpu::Costs;
use evenbeat_sim_session::process::noise;
use evenbeat_sim_session::rings::SimCopyThread;
use evenbeat_sim_session::sim::{SimSession, ms};

use crate::{assert_same, calls, lane, schedule, session, session_in, us};

const RECORD: u32 = 128 << 10;
const DATA: Connection = Connection::Data(0);
const WAYS: [Direction; 2] = [Direction::Up, Direction::Down];

fn with_records(record: u32) -> SimSession {
    let costs = Costs { copy_thread: us(30), ..Costs::default() };
    session(&schedule(lane(1000, 1024), lane(1000, record), 8), costs)
}

fn thread(sim: &mut SimSession, way: Direction) -> &mut SimCopyThread {
    let mut threads = sim.nodes[0].rings.copy_threads.iter_mut();
    threads.find(|thread| thread.flow.direction == way).unwrap()
}

/// How long a word takes to the GPU and back, from a time.
fn round_trip(sim: &mut SimSession, start: Duration) -> Duration {
    let stream = sim.stream();
    let word = sim.allocate(4);
    sim.run_to(start);
    sim.upload(stream, word, b"word");
    assert_eq!(sim.read(stream, word), b"word");
    sim.now - start
}

#[test]
fn only_large_records_have_copy_threads() {
    let threads = |record| with_records(record).nodes[0].rings.copy_threads.len();
    assert_eq!((threads(RECORD - 16), threads(RECORD)), (0, 2));
}

#[test]
fn with_no_backlog_cover_down_takes_the_path_of_data() {
    let mut sim = with_records(RECORD);
    sim.run_to(ms(10));
    let before = thread(&mut sim, Direction::Down).copies;
    sim.run_to(ms(30));
    assert_eq!(thread(&mut sim, Direction::Down).copies, before + 20);
}

#[test]
fn no_bytes_cross_the_bus_twice_in_idle_ticks_or_behind_short_records() {
    let mut sim = with_records(4096);
    for start in [5, 10, 15] {
        round_trip(&mut sim, ms(start));
    }
    sim.run_to(ms(30));
    let words = sim.nodes[0].bus.uploaded.chunks(16);
    assert!(words.len() > 25 * 256);
    assert_eq!(words.clone().collect::<HashSet<_>>().len(), words.len());
}

/// A session in which a test can repeat a record, since the GPU does not number them.
fn managed(record: u32) -> SimSession {
    let costs = Costs { copy_thread: us(30), ..Costs::default() };
    session_in(Mode::Managed, &schedule(lane(1000, 1024), lane(1000, record), 8), costs)
}

#[test]
fn cover_down_does_not_queue_behind_a_copy() {
    let mut sim = with_records(RECORD);
    thread(&mut sim, Direction::Down).stall = ms(10)..ms(20);
    sim.run_to(ms(19));
    assert_eq!(thread(&mut sim, Direction::Down).jobs(), 1);
}

#[test]
fn a_backlog_in_the_ring_down_clears() {
    for record in [RECORD, 4096] {
        let usual = round_trip(&mut managed(record), ms(40));
        let mut sim = managed(record);
        assert!(sim.run_until(|sim| !sim.nodes[0].rings.from_worker[DATA].is_empty()));
        // The server's sender falls two records behind.
        let ring = &mut sim.nodes[0].rings.from_worker[DATA];
        ring.extend([ring[0].clone(), ring[0].clone()]);
        assert_eq!(round_trip(&mut sim, ms(40)), usual, "{record}");
    }
}

#[test]
fn a_stalled_copy_thread_moves_no_call_and_loses_no_data() {
    let idle = calls(&mut with_records(RECORD), ms(5)..ms(60));
    for way in WAYS {
        let mut sim = with_records(RECORD);
        let stream = sim.stream();
        let region = sim.allocate(u64::from(RECORD) * 12);
        let bytes = noise(1, region.width);
        // The stall starts in the middle of the copy that goes its way.
        let start = if way == Direction::Up { ms(6) } else { ms(22) };
        thread(&mut sim, way).stall = start..start + ms(12);
        sim.upload(stream, region, &bytes);
        let (transfer, _) = sim.download(stream, region);
        sim.run_to(start + ms(11));
        assert_eq!(thread(&mut sim, way).jobs(), 3, "{way:?}: the thread has every buffer");
        assert_same(&calls(&mut sim, ms(5)..ms(60)), &idle, &format!("{way:?}"));
        sim.settle_all();
        assert!(sim.process.stored[&transfer] == bytes, "{way:?}");
    }
}
