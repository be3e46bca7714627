//! BFS, SSSP and PageRank, to be timed both ways with their copies apart, and checked against the CPU.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenbeat::{Arg, Pod};
use evenbeat_graph_workload::{ArcList, Graph, Runner, Solver, cpu};

use super::table::{Figure, Unit};
use super::work::timed;

/// A read of up to this size asks whether a search has ended, and so is part of the search.
const CHECK_BYTES: usize = 48;

pub struct Graphs {
    graph: Graph,
    reversed: Graph,
    rounds_per_check: u32,
    levels: Vec<u32>,
    distances: Vec<u64>,
    ranks: Vec<f64>,
}

impl Graphs {
    pub fn prepare(nodes: u32, rounds_per_check: u32) -> Result<Self> {
        let list = ArcList::road_grid(nodes);
        let graph = Graph::new(&list, false);
        let reversed = Graph::new(&list, true);
        let (levels, distances, ranks) = std::thread::scope(|scope| {
            let distances = scope.spawn(|| cpu::sssp(&graph, 0));
            let ranks = scope.spawn(|| cpu::pagerank(&graph));
            Some((cpu::bfs(&graph, 0), distances.join().ok()?, ranks.join().ok()?))
        })
        .context("the CPU's solution failed")?;
        Ok(Self { graph, reversed, rounds_per_check, levels, distances, ranks })
    }

    pub fn measure(&self, gpu: &impl Runner) -> Result<Vec<Figure>> {
        let gpu = Apart { word: gpu.zeros(1)?, gpu, up: Cell::default(), down: Cell::default() };
        let mut solver = Solver::new(&gpu, &self.graph)?;
        solver.rounds_per_check = self.rounds_per_check;
        let (levels, bfs) = gpu.without_copies(|| solver.bfs(0))?;
        let (distances, sssp) = gpu.without_copies(|| solver.sssp(0))?;
        let (ranks, pagerank) = gpu.without_copies(|| solver.pagerank(&self.reversed))?;
        let wrong = [
            cpu::first_difference(&levels, &self.levels),
            cpu::first_difference(&distances, &self.distances),
            cpu::first_wrong_rank(&ranks, &self.ranks),
        ];
        ensure!(
            wrong == [None; 3],
            "BFS, SSSP and PageRank differ from the CPU at these nodes: {wrong:?}"
        );
        let times = [
            ("BFS".into(), bfs),
            ("SSSP".into(), sssp),
            ("PageRank".into(), pagerank),
            (format!("uploads of their graph of {} nodes", self.graph.nodes), gpu.up.get()),
            ("downloads of their results, to fresh memory".into(), gpu.down.get()),
        ];
        Ok(times.map(|(name, time)| Figure { name, time, unit: Unit::Time }).into())
    }
}

/// A runner that keeps the time of its large copies apart from that of the work before them.
struct Apart<'a, R: Runner> {
    gpu: &'a R,
    word: R::Buffer<u32>,
    up: Cell<Duration>,
    down: Cell<Duration>,
}

impl<R: Runner> Apart<'_, R> {
    fn without_copies<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
        let copies = || self.up.get() + self.down.get();
        let before = copies();
        let (value, time) = timed(work)?;
        Ok((value, time - (copies() - before)))
    }

    fn wait(&self) -> Result<()> {
        self.gpu.download(&self.word).map(drop)
    }
}

impl<R: Runner> Runner for Apart<'_, R> {
    type Buffer<T: Pod> = R::Buffer<T>;

    fn compute_units(&self) -> u32 {
        self.gpu.compute_units()
    }

    fn zeros<T: Pod>(&self, len: usize) -> Result<R::Buffer<T>> {
        self.gpu.zeros(len)
    }

    /// No upload here follows a kernel that is still running.
    fn upload<T: Pod>(&self, values: &[T]) -> Result<R::Buffer<T>> {
        let (buffer, time) =
            timed(|| self.gpu.upload(values).and_then(|buffer| self.wait().map(|()| buffer)))?;
        self.up.update(|sum| sum + time);
        Ok(buffer)
    }

    fn len<T: Pod>(buffer: &R::Buffer<T>) -> usize {
        R::len(buffer)
    }

    fn read<T: Pod>(&self, buffer: &R::Buffer<T>, values: &mut [T]) -> Result<()> {
        self.gpu.read(buffer, values)
    }

    fn download<T: Pod>(&self, buffer: &R::Buffer<T>) -> Result<Vec<T>> {
        if R::len(buffer) * size_of::<T>() <= CHECK_BYTES {
            return self.gpu.download(buffer);
        }
        self.wait()?;
        let (values, time) = timed(|| self.gpu.download(buffer))?;
        self.down.update(|sum| sum + time);
        Ok(values)
    }

    fn launch(&self, kernel: &str, blocks: u32, threads: u32, args: &[&dyn Arg]) -> Result<()> {
        self.gpu.launch(kernel, blocks, threads, args)
    }
}
