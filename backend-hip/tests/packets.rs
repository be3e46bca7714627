//! What reaches HSA when the worker's calls hold cover, and when they hold a program's work.
// With `hip-sys` the runtime is the one that was linked, which is too old for these kernels.
#![cfg(not(feature = "hip-sys"))]

use std::{env, fs};

use evenbeat_backend_hip::{ENVIRONMENT, open};
use evenbeat_core::device::{
    Builtin, Device, Direction, Dma, Fence, HostBuffer, Launch, ModuleId, Queue, Setup,
};
use evenbeat_hsa_sim::Rocm;

const PROGRAM_VARIABLE: &str = "PACKETS_PROGRAM";
const BATCH: usize = 32;
const TICKS: usize = 40;
/// Over 1,000 launches and 2 MiB of arguments, after each of which HIP marks a stream.
const LONG_LAUNCHES: u32 = 1100;

#[test]
fn an_idle_and_a_flooding_program_give_the_same_calls() {
    let Some([idle, flood]) = calls(false) else { return };
    assert!(idle.len() > TICKS * BATCH);
    let same = idle.iter().zip(&flood).take_while(|(idle, flood)| idle == flood).count();
    assert_eq!(idle.get(same), flood.get(same), "call {same}");
}

/// The record does show what a runtime adds.
#[test]
fn on_hips_streams_a_flood_adds_packets_and_allocations() {
    let Some(both) = calls(true) else { return };
    for kind in ["barrier", "allocate", "queue"] {
        let [idle, flood] =
            both.each_ref().map(|it| it.iter().filter(|it| it.starts_with(kind)).count());
        assert!(flood > idle, "{kind}: {flood} against {idle}");
    }
}

/// All that is seen of both programs, to the last tick. Each runs in a process where this gives `None`.
fn calls(is_direct: bool) -> Option<[Vec<String>; 2]> {
    let [idle, flood] = ["idle", "flood"].map(|program| {
        let rocm = Rocm::six("gfx942");
        let mut command = rocm.rerun()?;
        command.env(PROGRAM_VARIABLE, program).envs(ENVIRONMENT.iter().copied());
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let mut seen = Vec::from_iter(rocm.calls().into_iter().map(|call| call.seen));
        seen.truncate(seen.iter().rposition(|call| call.starts_with("copy up")).unwrap());
        Some(seen)
    });
    if idle.is_none() {
        run(is_direct, env::var(PROGRAM_VARIABLE).unwrap() == "flood");
    }
    Some([idle?, flood?])
}

/// Makes a worker's calls: in each tick a batch, a DMA, a fence and a poll.
fn run(is_direct: bool, floods: bool) {
    let code = fs::read(Rocm::six("gfx942").compile("../tests/rocm/runtime_work.hip")).unwrap();
    let arena_bytes = Some(1 << 20);
    let setup =
        Setup { arena_bytes, is_direct, fences: 1, host_buffers: vec![4], ..Setup::default() };
    let mut device = open(0, &setup).unwrap();
    let mut work = flood(&mut *device, &code).into_iter().filter(|_| floods);
    let passed = device.info().arena.addr;
    for _ in 0..TICKS {
        for _ in 0..BATCH {
            match work.next() {
                Some((queue, launch)) => device.launch(Queue::Program(queue), &launch).unwrap(),
                None => device.builtin(Queue::Pipeline(0), &Builtin::NoOp).unwrap(),
            }
        }
        let dma = Dma::new(Direction::Up, HostBuffer(0), passed.offset(4096), 4);
        device.dma(Queue::Pipeline(1), dma).unwrap();
        device.signal(Queue::Pipeline(1), Fence(0)).unwrap();
        device.reached(Fence(0)).unwrap();
    }
    device.drain().unwrap();
    device.dma(Queue::Pipeline(1), Dma::new(Direction::Down, HostBuffer(0), passed, 4)).unwrap();
    device.drain().unwrap();
    let wanted = if floods { LONG_LAUNCHES + 7 } else { 0 };
    assert_eq!(device.host_buffer(HostBuffer(0)), wanted.to_le_bytes());
}

/// Loads the kernels, and gives their launches and queues. They count at the start of the arena.
fn flood(device: &mut dyn Device, code: &[u8]) -> Vec<(u8, Launch)> {
    let kernels = device.load(ModuleId(0), code).unwrap().kernels;
    let passed = device.info().arena.addr.0;
    let launch = |name, threads, rest: &[&[u8]]| {
        let kernel = kernels.iter().position(|kernel| kernel.name == name).unwrap() as u32;
        let args = [&passed.to_le_bytes()[..], &rest.concat()].concat();
        Launch::plain(ModuleId(0), kernel, [1; 3], [threads, 1, 1], args.into())
    };
    let long = launch("long_arguments", 1, &[&7_u32.to_le_bytes().repeat(2048)]);
    let meet = |blocks: u32, arrived: u32| Launch {
        grid: [blocks, 1, 1],
        cooperative: true,
        ..launch("meet", 1, &[&(passed + 8).to_le_bytes(), &arrived.to_le_bytes()])
    };
    let mut all = vec![(1, launch("await", 1, &[&LONG_LAUNCHES.to_le_bytes()]))];
    all.extend(vec![(0, long); LONG_LAUNCHES as usize]);
    all.push((0, launch("print", 1, &[])));
    all.push((1, launch("allocate", 2, &[&8192_u64.to_le_bytes()])));
    // The last finds its barrier as the first left it.
    all.extend([meet(3, 3), meet(5, 8), meet(3, 11)].map(|launch| (0, launch)));
    all
}
