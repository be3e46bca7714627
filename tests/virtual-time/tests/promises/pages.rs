//! GPU memory at the addresses of host memory.

use evenbeat_core::device::{Device, DeviceAddr, Extent, GpuId, Region};
use evenbeat_core::length::Length;
use evenbeat_core::params::Mode;
use evenbeat_core::program::{GpuOp, Mapping, Notice, Op, Question, Request};
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::process::Process;
use evenbeat_sim_session::sim::{MODES, SimSession, ms, params};

const GPU: GpuId = GpuId(0);

fn session(mode: Mode) -> SimSession {
    SimSession::new(params(mode, 1, Length::Fixed(ms(1000))))
}

fn host_memory(sim: &mut SimSession, len: u64) -> Extent {
    match sim.ask(Request::AllocateAddresses(Question(0), len)) {
        Notice::Allocated(_, Some(addr)) => Extent { addr, len },
        other => panic!("{other:?}"),
    }
}

fn map(sim: &mut SimSession, extent: Extent) -> Mapping {
    match sim.ask(Request::Map(Question(0), GPU, extent)) {
        Notice::Mapped(_, outcome) => outcome,
        other => panic!("{other:?}"),
    }
}

fn free_bytes(sim: &mut SimSession) -> u64 {
    match sim.ask(Request::FreeBytes(Question(0), GPU)) {
        Notice::FreeBytes(_, bytes) => bytes,
        other => panic!("{other:?}"),
    }
}

#[test]
fn what_is_mapped_shows_only_without_padding() {
    for mode in MODES {
        let mut idle = session(mode);
        idle.finish();
        let mut sim = session(mode);
        let free = free_bytes(&mut sim);
        sim.run_to(ms(100));
        let extent = host_memory(&mut sim, free / 16);
        assert_eq!(map(&mut sim, extent), Mapping::Done);
        assert!(free_bytes(&mut sim) <= free - extent.len);
        let stream = sim.stream();
        let to = Region::linear(extent.addr.offset(extent.len - 8), 8);
        sim.enqueue(stream, Op::Gpu(GpuOp::Fill { to, pattern: *b"host" }));
        assert_eq!(sim.read(stream, to), b"hosthost");
        sim.ask(Request::Unmap(Question(0), GPU, extent));
        assert_eq!(free_bytes(&mut sim), free);
        sim.finish();
        assert_eq!(sim.bus_trace() == idle.bus_trace(), mode.pads_bus(), "{mode}");
        assert_eq!(sim.wire_trace() == idle.wire_trace(), mode.pads_wire(), "{mode}");
        assert!(sim.bus_trace().iter().any(|&(_, call)| call == Call::Move));
    }
}

#[test]
fn a_page_is_one_processes_until_that_has_gone() {
    let mut sim = session(Mode::Encrypted);
    let free = free_bytes(&mut sim);
    let word = |at: u64| Extent { addr: DeviceAddr(0x5600_0000_0000 + at), len: 8 };
    assert_eq!([map(&mut sim, word(0)), map(&mut sim, word(8))], [Mapping::Done; 2]);
    sim.ask(Request::Unmap(Question(0), GPU, word(0)));
    assert!(free_bytes(&mut sim) < free, "the other word still needs the page");
    let second = Process::attach(&mut sim.client);
    let first = std::mem::replace(&mut sim.process, second);
    assert_eq!(map(&mut sim, word(16)), Mapping::Taken);
    sim.client.detach(first.id.unwrap());
    assert_eq!(map(&mut sim, word(16)), Mapping::Done);
    sim.ask(Request::Unmap(Question(0), GPU, word(16)));
    assert_eq!(free_bytes(&mut sim), free);
}

#[test]
fn a_mapping_that_cannot_be_made_takes_nothing() {
    let mut sim = session(Mode::Encrypted);
    let free = free_bytes(&mut sim);
    let too_large = host_memory(&mut sim, free + 1);
    assert_eq!(map(&mut sim, too_large), Mapping::NoRoom);
    let taken = sim.allocate(8).span().unwrap();
    assert_eq!(map(&mut sim, taken), Mapping::Failed);
    sim.ask(Request::Unmap(Question(0), GPU, taken));
    sim.request(Request::Free(taken.addr));
    assert_eq!(free_bytes(&mut sim), free);
}

fn reserve(sim: &mut SimSession, len: u64) -> Extent {
    match sim.ask(Request::ReserveAddresses(Question(0), len, 0)) {
        Notice::Allocated(_, Some(addr)) => Extent { addr, len },
        other => panic!("{other:?}"),
    }
}

#[test]
fn reserved_addresses_get_the_pages_that_were_set_aside_and_the_bus_shows_none_of_it() {
    let mut idle = session(Mode::Encrypted);
    idle.finish();
    let mut sim = session(Mode::Encrypted);
    let free = free_bytes(&mut sim);
    let page = sim.nodes[0].bus.info().page_bytes;
    let reserved = reserve(&mut sim, 1000 * free);
    assert_eq!(free_bytes(&mut sim), free);
    for (count, outcome) in [(3, Mapping::Done), (u64::MAX, Mapping::NoRoom)] {
        let answer = sim.ask(Request::SetAside(Question(0), GPU, count));
        assert_eq!(answer, Notice::Mapped(Question(0), outcome));
    }
    sim.allocate(free - 3 * page);
    assert_eq!(map(&mut sim, reserved), Mapping::NoRoom);
    let part = Extent { addr: reserved.addr.offset(500 * free + page - 4), len: 8 };
    assert_eq!(map(&mut sim, part), Mapping::Done);
    let stream = sim.stream();
    let to = Region::linear(part.addr, part.len);
    sim.enqueue(stream, Op::Gpu(GpuOp::Fill { to, pattern: *b"page" }));
    assert_eq!(sim.read(stream, to), b"pagepage");
    sim.kill_process();
    sim.next_process();
    sim.run_to(sim.now + ms(100));
    assert_eq!(free_bytes(&mut sim), free);
    sim.finish();
    assert!(sim.bus_trace() == idle.bus_trace() && sim.wire_trace() == idle.wire_trace());
}
