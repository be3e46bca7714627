//! The host's loops around the kernels of `kernels.hip`.

use anyhow::Result;
use evenbeat_api::Arg;

use super::{Graph, Runner};

pub const PAGERANK_STEPS: u32 = 20;

const BLOCK_THREADS: u32 = 256;
const BLOCKS_PER_UNIT: u32 = 4;
/// Asking whether a search has ended costs a round trip, and an empty round costs almost nothing.
pub const ROUNDS_PER_CHECK: u32 = 64;
const WINDOW_ARCS: u64 = 32;

/// The kernels' `Frontier`. Its first word is its size.
pub type Frontier = [u32; 4];

/// The `window` of `sssp_round` for arcs of these lengths.
pub fn window(weights: &[u32]) -> u64 {
    let total: u64 = weights.iter().map(|&weight| u64::from(weight)).sum();
    WINDOW_ARCS * (total / weights.len().max(1) as u64 + 1)
}

/// A graph on a GPU.
pub struct Solver<'a, R: Runner> {
    gpu: &'a R,
    graph: &'a Graph,
    /// [`ROUNDS_PER_CHECK`], unless changed.
    pub rounds_per_check: u32,
    window: u64,
    offsets: R::Buffer<u32>,
    heads: R::Buffer<u32>,
    queues: R::Buffer<u32>,
    frontiers: R::Buffer<Frontier>,
}

impl<'a, R: Runner> Solver<'a, R> {
    pub fn new(gpu: &'a R, graph: &'a Graph) -> Result<Self> {
        let offsets = gpu.upload(&graph.offsets)?;
        let heads = gpu.upload(&graph.heads)?;
        Ok(Self {
            gpu,
            graph,
            rounds_per_check: ROUNDS_PER_CHECK,
            window: window(&graph.weights),
            offsets,
            heads,
            queues: gpu.zeros(2 * graph.nodes as usize)?,
            frontiers: gpu.zeros(3)?,
        })
    }

    /// The fewest arcs from the source to each node, or `u32::MAX`.
    pub fn bfs(&self, source: u32) -> Result<Vec<u32>> {
        let Self { gpu, graph: Graph { nodes, .. }, offsets, heads, queues, frontiers, .. } = self;
        let levels = gpu.zeros(*nodes as usize)?;
        self.launch("bfs_start", &[&levels, queues, frontiers, nodes, &source])?;
        self.search(|round| {
            self.launch("bfs_round", &[offsets, heads, &levels, queues, frontiers, nodes, &round])
        })?;
        gpu.download(&levels)
    }

    /// The length of the shortest path from the source to each node, or `u64::MAX`.
    pub fn sssp(&self, source: u32) -> Result<Vec<u64>> {
        let Self {
            gpu,
            graph: Graph { nodes, weights, .. },
            offsets,
            heads,
            queues,
            frontiers,
            ..
        } = self;
        let weights = gpu.upload(weights)?;
        let distances = gpu.zeros(*nodes as usize)?;
        let queued_for = gpu.zeros::<u32>(*nodes as usize)?;
        self.launch("sssp_start", &[&distances, &queued_for, queues, frontiers, nodes, &source])?;
        self.search(|round| {
            let args: [&dyn Arg; _] = [
                offsets,
                heads,
                &weights,
                &distances,
                &queued_for,
                queues,
                frontiers,
                &self.window,
                nodes,
                &round,
            ];
            self.launch("sssp_round", &args)
        })?;
        gpu.download(&distances)
    }

    /// The rank of each node after [`PAGERANK_STEPS`].
    pub fn pagerank(&self, reversed: &Graph) -> Result<Vec<f64>> {
        let Self { gpu, graph: Graph { nodes, .. }, offsets, .. } = self;
        let in_offsets = gpu.upload(&reversed.offsets)?;
        let tails = gpu.upload(&reversed.heads)?;
        let ranks = gpu.zeros(*nodes as usize)?;
        let shares = gpu.zeros::<f64>(2 * *nodes as usize)?;
        let stranded = gpu.zeros::<u64>(3)?;
        for round in 0..=PAGERANK_STEPS {
            self.launch(
                "pagerank_round",
                &[offsets, &in_offsets, &tails, &ranks, &shares, &stranded, nodes, &round],
            )?;
        }
        gpu.download(&ranks)
    }

    fn search(&self, launch: impl Fn(u32) -> Result<()>) -> Result<()> {
        let mut round = 0;
        loop {
            (round..round + self.rounds_per_check).try_for_each(&launch)?;
            round += self.rounds_per_check;
            if self.gpu.download(&self.frontiers)?[round as usize % 3][0] == 0 {
                return Ok(());
            }
        }
    }

    fn launch(&self, kernel: &str, args: &[&dyn Arg]) -> Result<()> {
        let blocks = self
            .graph
            .nodes
            .div_ceil(BLOCK_THREADS)
            .min(BLOCKS_PER_UNIT * self.gpu.compute_units());
        self.gpu.launch(kernel, blocks, BLOCK_THREADS, args)
    }
}
