//! GPU memory at the addresses of host memory.

use evenbeat_core::device::{DeviceAddr, Extent, GpuId, Region};
use evenbeat_core::length::Length;
use evenbeat_core::program::{GpuOp, Mapping, Notice, Op, Question, Request};
use evenbeat_core::terms::Mode;
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::process::Process;
use evenbeat_sim_session::world::{MODES, World, ms, terms};

const GPU: GpuId = GpuId(0);

fn session(mode: Mode) -> World {
    World::new(terms(mode, 1, Length::Fixed(ms(1000))))
}

fn host_memory(world: &mut World, len: u64) -> Extent {
    match world.ask(Request::AllocateAddresses(Question(0), len)) {
        Notice::Allocated(_, Some(addr)) => Extent { addr, len },
        other => panic!("{other:?}"),
    }
}

fn map(world: &mut World, extent: Extent) -> Mapping {
    match world.ask(Request::Map(Question(0), GPU, extent)) {
        Notice::Mapped(_, outcome) => outcome,
        other => panic!("{other:?}"),
    }
}

fn free_bytes(world: &mut World) -> u64 {
    match world.ask(Request::FreeBytes(Question(0), GPU)) {
        Notice::FreeBytes(_, bytes) => bytes,
        other => panic!("{other:?}"),
    }
}

#[test]
fn what_is_mapped_shows_only_without_padding() {
    for mode in MODES {
        let mut idle = session(mode);
        idle.finish();
        let mut world = session(mode);
        let free = free_bytes(&mut world);
        world.run_to(ms(100));
        let extent = host_memory(&mut world, free / 16);
        assert_eq!(map(&mut world, extent), Mapping::Done);
        assert!(free_bytes(&mut world) <= free - extent.len);
        let stream = world.stream();
        let to = Region::linear(extent.addr.offset(extent.len - 8), 8);
        world.enqueue(stream, Op::Gpu(GpuOp::Fill { to, pattern: *b"host" }));
        assert_eq!(world.read(stream, to), b"hosthost");
        world.ask(Request::Unmap(Question(0), GPU, extent));
        assert_eq!(free_bytes(&mut world), free);
        world.finish();
        assert_eq!(world.bus_trace() == idle.bus_trace(), mode.is_padded(), "{mode}");
        assert_eq!(world.wire_trace() == idle.wire_trace(), mode.is_padded(), "{mode}");
        assert!(world.bus_trace().iter().any(|&(_, call)| call == Call::Move));
    }
}

#[test]
fn a_page_is_one_processes_until_that_has_gone() {
    let mut world = session(Mode::Encrypted);
    let free = free_bytes(&mut world);
    let word = |at: u64| Extent { addr: DeviceAddr(0x5100_0000_0000 + at), len: 8 };
    assert_eq!([map(&mut world, word(0)), map(&mut world, word(8))], [Mapping::Done; 2]);
    world.ask(Request::Unmap(Question(0), GPU, word(0)));
    assert!(free_bytes(&mut world) < free, "the other word still needs the page");
    let second = Process::attach(&mut world.client);
    let first = std::mem::replace(&mut world.process, second);
    assert_eq!(map(&mut world, word(16)), Mapping::Taken);
    world.client.detach(first.id.unwrap());
    assert_eq!(map(&mut world, word(16)), Mapping::Done);
    world.ask(Request::Unmap(Question(0), GPU, word(16)));
    assert_eq!(free_bytes(&mut world), free);
}

#[test]
fn a_mapping_that_cannot_be_made_takes_nothing() {
    let mut world = session(Mode::Encrypted);
    let free = free_bytes(&mut world);
    let too_large = host_memory(&mut world, free + 1);
    assert_eq!(map(&mut world, too_large), Mapping::NoRoom);
    let taken = world.allocate(8).span().unwrap();
    assert_eq!(map(&mut world, taken), Mapping::Failed);
    world.ask(Request::Unmap(Question(0), GPU, taken));
    world.request(Request::Free(taken.addr));
    assert_eq!(free_bytes(&mut world), free);
}
