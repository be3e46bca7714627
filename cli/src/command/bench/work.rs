//! Copies, waits and launches, to be timed both ways. Every result is checked.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenbeat_graph_workload::Runner;
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use super::table::{Figure, Unit};

/// Small steps are repeated for this long.
const SAMPLE: Duration = Duration::from_millis(300);
/// Few enough that no queue fills and blocks the call.
const LAUNCHES_PER_BURST: u32 = 500;

/// Random bytes, and memory for them to come back to. It has been written, so it takes no faults.
pub struct Copies {
    data: Vec<u8>,
    back: Vec<u8>,
}

impl Copies {
    pub fn prepare(bytes: usize) -> Self {
        let mut data = vec![0; bytes];
        Xoshiro256PlusPlus::from_seed(evenbeat_runtime::random()).fill_bytes(&mut data);
        Self { data, back: vec![1; bytes] }
    }

    pub fn measure(&mut self, gpu: &impl Runner) -> Result<Vec<Figure>> {
        let word = gpu.zeros::<u32>(1)?;
        let len = self.data.len() as u64;
        gpu.download(&word)?;
        let (buffer, up) = timed(|| {
            gpu.upload(&self.data).and_then(|buffer| gpu.download(&word).map(|_| buffer))
        })?;
        let ((), down) = timed(|| gpu.read(&buffer, &mut self.back))?;
        ensure!(self.back == self.data, "the data came back changed");
        self.back.fill(1);
        let figure = |(verb, time)| {
            let name = format!("{verb} of {}, pageable", bytesize::ByteSize(len));
            Figure { name, time, unit: Unit::Bytes(len) }
        };
        Ok([("upload", up), ("download", down)].map(figure).into())
    }
}

pub fn launches(gpu: &impl Runner) -> Result<Vec<Figure>> {
    let word = gpu.zeros::<u32>(1)?;
    let frontiers = gpu.zeros::<u32>(12)?;
    // A round of a search whose frontier is empty.
    let launch = |_| {
        gpu.launch("bfs_round", 1, 1, &[&word, &word, &word, &word, &frontiers, &0_u32, &0_u32])
    };
    // The time of each launch of a run: until it is enqueued, and until all are over.
    let run = |count: u32| {
        let start = Instant::now();
        (0..count).try_for_each(launch)?;
        let enqueued = start.elapsed();
        gpu.download(&word)?;
        anyhow::Ok([enqueued, start.elapsed()].map(|time| time / count))
    };
    // So long that the one wait at its end adds little.
    let long_run = || {
        let start = Instant::now();
        let mut count = 0;
        while count == 0 || start.elapsed() < SAMPLE {
            (0..LAUNCHES_PER_BURST).try_for_each(launch)?;
            count += LAUNCHES_PER_BURST;
        }
        gpu.download(&word)?;
        anyhow::Ok(start.elapsed() / count)
    };
    run(1)?;
    let times = [
        ("one kernel and a 4-byte read", median(|| Ok(run(1)?[1]))?),
        ("the program's own cost of a launch", median(|| Ok(run(LAUNCHES_PER_BURST)?[0]))?),
        ("each launch of a long run", long_run()?),
    ];
    Ok(times.map(|(name, time)| Figure { name: name.into(), time, unit: Unit::Time }).into())
}

pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed()))
}

fn median(time: impl Fn() -> Result<Duration>) -> Result<Duration> {
    let start = Instant::now();
    let mut times = Vec::new();
    while times.is_empty() || start.elapsed() < SAMPLE {
        times.push(time()?);
    }
    times.sort();
    Ok(times[times.len() / 2])
}
