//! The work that is timed both ways. Every result is checked.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use super::native::Native;
use crate::workload::{ArcList, Graph, Runner, Solver, cpu};

/// Small steps are repeated for this long.
const SAMPLE: Duration = Duration::from_millis(500);
const LAUNCHES_PER_WAIT: u32 = 4096;

pub struct Figure {
    pub name: String,
    pub time: Duration,
    pub unit: Unit,
}

#[derive(Clone, Copy)]
pub enum Unit {
    Time,
    /// The time moved this many bytes.
    Bytes(u64),
}

impl Unit {
    pub fn show(self, time: Duration) -> String {
        match self {
            Self::Time if time < Duration::from_millis(1) => {
                format!("{:.1} us", time.as_secs_f64() * 1e6)
            }
            Self::Time => format!("{:.1} ms", time.as_secs_f64() * 1e3),
            Self::Bytes(bytes) => format!("{:.3} GB/s", bytes as f64 / time.as_secs_f64() / 1e9),
        }
    }
}

pub struct Work {
    data: Vec<u8>,
    graph: Graph,
    reversed: Graph,
    levels: Vec<u32>,
    distances: Vec<u64>,
    ranks: Vec<f64>,
}

impl Work {
    pub fn prepare(nodes: u32, data_bytes: u64, native: &Native) -> Result<Self> {
        // The graph, its reverse and all the algorithms' arrays take less than this a node.
        let needed = data_bytes.max(u64::from(nodes) * 128);
        ensure!(data_bytes > 0, "--data must not be zero");
        ensure!(
            needed <= native.memory_bytes(),
            "this needs {needed} bytes, and the GPU has {}",
            native.memory_bytes()
        );
        let list = ArcList::road_grid(nodes);
        let (graph, reversed) = (Graph::new(&list, false), Graph::new(&list, true));
        std::thread::scope(|scope| {
            let (distances, ranks) =
                (scope.spawn(|| cpu::sssp(&graph, 0)), scope.spawn(|| cpu::pagerank(&graph)));
            let mut data = vec![0; data_bytes as usize];
            Xoshiro256PlusPlus::from_seed(evenbeat_runtime::random()).fill_bytes(&mut data);
            let levels = cpu::bfs(&graph, 0);
            let joined = distances.join().ok().zip(ranks.join().ok());
            joined.map(|(distances, ranks)| (data, levels, distances, ranks))
        })
        .map(|(data, levels, distances, ranks)| Self {
            data,
            graph,
            reversed,
            levels,
            distances,
            ranks,
        })
        .ok_or_else(|| anyhow::Error::msg("the CPU's solution failed"))
    }

    pub fn measure(&self, gpu: &impl Runner) -> Result<Vec<Figure>> {
        let mut figures = Vec::new();
        let mut add = |name: String, time, unit| figures.push(Figure { name, time, unit });
        let word = gpu.zeros::<u32>(1)?;
        let wait = || gpu.download(&word).map(drop);
        wait()?;

        let (size, bytes) =
            (bytesize::ByteSize(self.data.len() as u64), Unit::Bytes(self.data.len() as u64));
        let (buffer, time) =
            timed(|| gpu.upload(&self.data).and_then(|buffer| wait().map(|()| buffer)))?;
        add(format!("upload of {size}, pageable"), time, bytes);
        let (back, time) = timed(|| gpu.download(&buffer))?;
        add(format!("download of {size}, to fresh pageable memory"), time, bytes);
        ensure!(back == self.data, "the data came back changed");
        drop((buffer, back));

        // A round of a search whose frontier is empty.
        let frontiers = gpu.zeros::<u32>(12)?;
        let launch = || {
            gpu.launch("bfs_round", 1, 1, &[&word, &word, &word, &word, &frontiers, &0_u32, &0_u32])
        };
        add(
            "one kernel and a 4-byte read".into(),
            median(|| launch().and_then(|()| wait()))?,
            Unit::Time,
        );
        let many =
            median(|| (0..LAUNCHES_PER_WAIT).try_for_each(|_| launch()).and_then(|()| wait()))?;
        add("each launch of a long run".into(), many / LAUNCHES_PER_WAIT, Unit::Time);

        let (solver, time) =
            timed(|| Solver::new(gpu, &self.graph).and_then(|solver| wait().map(|()| solver)))?;
        add(format!("upload of a graph of {} nodes", self.graph.nodes), time, Unit::Time);
        let (levels, time) = timed(|| solver.bfs(0))?;
        add("BFS, and its result down".into(), time, Unit::Time);
        let (distances, time) = timed(|| solver.sssp(0))?;
        add("SSSP, with lengths up and its result down".into(), time, Unit::Time);
        let (ranks, time) = timed(|| solver.pagerank(&self.reversed))?;
        add("PageRank, with the reverse up and its result down".into(), time, Unit::Time);
        let wrong = [
            cpu::first_difference(&levels, &self.levels),
            cpu::first_difference(&distances, &self.distances),
            cpu::first_wrong_rank(&ranks, &self.ranks),
        ];
        ensure!(
            wrong == [None; 3],
            "BFS, SSSP and PageRank differ from the CPU at these nodes: {wrong:?}"
        );
        Ok(figures)
    }
}

pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed()))
}

fn median(work: impl Fn() -> Result<()>) -> Result<Duration> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while start.elapsed() < SAMPLE {
        times.push(timed(&work)?.1);
    }
    times.sort();
    Ok(times[times.len() / 2])
}
