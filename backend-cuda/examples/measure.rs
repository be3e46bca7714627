//! Measures the builtins on the first NVIDIA GPU, and whether a busy program delays the pipeline.

use std::error::Error;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use evenbeat_backend_cuda::{ENVIRONMENT, open};
use evenbeat_conformance::Probe;
use evenbeat_core::device::{
    Builtin, Device, DeviceError, Direction, Dma, Fence, HostBuffer, KEY_CELL_BYTES, Key, Launch,
    ModuleId, Queue, Region, SCRATCH_BYTES, Setup, Tag, TagAt,
};
use evenbeat_core::limits::QUEUES;
use evenbeat_core::self_test::time_cipher;

const RECORD_BYTES: usize = 64 << 10;

fn main() -> Result<(), Box<dyn Error>> {
    if ENVIRONMENT.iter().any(|&(name, value)| std::env::var(name).as_deref() != Ok(value)) {
        let mut again = Command::new(std::env::current_exe()?);
        return Err(again.envs(ENVIRONMENT.iter().copied()).exec().into());
    }
    for reserved_units in [Some(0), None] {
        let host_buffers = vec![RECORD_BYTES];
        let setup = Setup {
            reserved_units,
            private_bytes: 1 << 20,
            host_buffers,
            fences: 1,
            arena_bytes: None,
            ..Setup::default()
        };
        let start = Instant::now();
        let mut device = open(0, &setup)?;
        let info = device.info();
        println!("{}, {} units reserved, arena {:?}", info.name, info.reserved_units, info.arena);
        println!("  opened in {:.1?}", start.elapsed());
        cipher(&mut device)?;
        if reserved_units == Some(0) {
            copies(&mut device)?;
        } else {
            used_bytes(&mut device)?;
            pipeline(&mut device)?;
        }
    }
    Ok(())
}

fn cipher(device: &mut impl Device) -> Result<(), DeviceError> {
    for len in [0, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 16 << 20, 256 << 20] {
        let times = time_cipher(device, Queue::Pipeline(0), len)?;
        let [seal, open] = [times.seal, times.open].map(|time| speed(len.into(), time));
        println!("  {len:>9} bytes: seal {seal}, open {open}");
    }
    let install = Builtin::InstallKey { cell: device.private_memory(), key: Key([1; 32]) };
    println!("  installing a key: {:.1?}", mean_time(device, &install)?);
    Ok(())
}

/// Times seals of one length that use more or less of it. The times should not differ.
fn used_bytes(device: &mut impl Device) -> Result<(), DeviceError> {
    const ROUNDS: u32 = 500;
    let cell = device.private_memory();
    let scratch = cell.offset(KEY_CELL_BYTES);
    let after = TagAt { word: scratch, tag: Tag(0) };
    let from = device.info().arena.addr.offset(1 << 20);
    let to = from.offset(1 << 20);
    let len = 512 << 10;
    for used in [0, 16, 4096, len / 2 + 48, len - 16, len].repeat(2) {
        let seal = Builtin::Seal { cell, nonce: [0; 12], scratch, after, from, used, len, to };
        let start = Instant::now();
        (0..ROUNDS).try_for_each(|_| device.builtin(Queue::Pipeline(0), &seal))?;
        device.drain()?;
        println!("  sealing {used:>6} of {len} bytes: {:.2?}", start.elapsed() / ROUNDS);
    }
    Ok(())
}

fn copies(device: &mut impl Device) -> Result<(), DeviceError> {
    const LEN: u64 = 1 << 30;
    let arena = device.info().arena.addr;
    let to = Region::linear(arena, LEN);
    let time = mean_time(device, &Builtin::Fill { to, pattern: [0; 4] })?;
    println!("  fill: {}", speed(LEN, time));
    for offset in [0, 4, 1] {
        let from = Region::linear(arena.offset(2 * LEN + offset), LEN);
        let time = mean_time(device, &Builtin::Copy { from, to })?;
        println!("  copy from offset {offset}: {}", speed(LEN, time));
    }
    Ok(())
}

/// Times a record's trip on the pipeline's queues, while some of the program's queues are stuck
/// behind a kernel of one thread, or one that fills the program's compute units and hammers one
/// word.
fn pipeline(device: &mut impl Device) -> Result<(), DeviceError> {
    let probe = Probe::load(device, ModuleId(0));
    let full = [2 * device.info().compute_units, 1024];
    // The last queue has the reserved units too, and never takes a program's kernel.
    let loads = [
        (0, [0, 0]),
        (1, [1, 1]),
        (1, full),
        (QUEUES - 1, [1, 1]),
        (QUEUES - 1, full),
        (0, [0, 0]),
    ];
    for (word, (queues, [blocks, threads])) in (0..).step_by(8).zip(loads) {
        let gate = TagAt { word: device.info().arena.addr.offset(word), tag: Tag(1) };
        let wait = probe.launch("probe_wait", &[gate.word.0]);
        let wait = Launch { grid: [blocks, 1, 1], block: [threads, 1, 1], ..wait };
        for queue in (0..queues as u8).map(Queue::Program) {
            device.launch(queue, &wait)?;
            (0..100).try_for_each(|_| device.builtin(queue, &Builtin::NoOp))?;
        }
        let times = trips(device)?;
        let [median, p99, most] = [50, 99, 100].map(|rank| times[(times.len() - 1) * rank / 100]);
        print!("  64 KiB up, sealed and down, beside {queues} queues of {blocks} x {threads}: ");
        println!("median {median:.1?}, p99 {p99:.1?}, most {most:.1?}");
        device.builtin(Queue::Pipeline(0), &Builtin::Progress { tag: gate, stamp: None })?;
        device.drain()?;
    }
    Ok(())
}

/// Returns the times in rising order.
fn trips(device: &mut impl Device) -> Result<Vec<Duration>, DeviceError> {
    let cell = device.private_memory();
    let len = RECORD_BYTES as u32;
    let scratch = cell.offset(KEY_CELL_BYTES);
    let from = scratch.offset(SCRATCH_BYTES);
    let to = from.offset(len.into());
    let after = TagAt { word: scratch, tag: Tag(0) };
    let seal = Builtin::Seal { cell, nonce: [0; 12], scratch, after, from, used: len, len, to };
    let dma = |direction, addr| Dma::new(direction, HostBuffer(0), addr, RECORD_BYTES);
    let mut times = Vec::new();
    for queue in (0..Queue::PIPELINES as u8).map(Queue::Pipeline) {
        for _ in 0..500 {
            let start = Instant::now();
            device.dma(queue, dma(Direction::Up, from))?;
            device.builtin(queue, &seal)?;
            device.dma(queue, dma(Direction::Down, to))?;
            device.signal(queue, Fence(0))?;
            while !device.reached(Fence(0))? {}
            times.push(start.elapsed());
        }
    }
    times.sort();
    Ok(times)
}

fn mean_time(device: &mut impl Device, builtin: &Builtin) -> Result<Duration, DeviceError> {
    let start = Instant::now();
    (0..20).try_for_each(|_| device.builtin(Queue::Pipeline(0), builtin))?;
    device.drain()?;
    Ok(start.elapsed() / 20)
}

fn speed(bytes: u64, time: Duration) -> String {
    format!("{time:>8.1?} {:>6.1} GB/s", bytes as f64 / time.as_secs_f64() / 1e9)
}
