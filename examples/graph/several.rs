//! Shortest paths across several GPUs.
//!
//! Each GPU has the arcs that leave its share of the nodes, and a distance for every node. All search
//! as far as their own arcs lead. Then the first GPU takes the least of their distances and hands
//! those back, and each searches on from the nodes that have come nearer, until none has.

use anyhow::Result;
use evenbeat::{Arg, Buffer, Grid, Module, Placed, Session, Stream, StreamSet};
use evenbeat_graph_workload::{Frontier, Graph, ROUNDS_PER_CHECK, code_for, window};

/// A graph with fewer nodes than this for each GPU leaves some GPUs out.
const NODES_PER_GPU: usize = 256;
const BLOCK_THREADS: u32 = 256;

pub struct Fleet {
    streams: StreamSet<'static>,
    modules: Vec<Module>,
}

/// One GPU's part in a search.
struct Share<'a> {
    stream: &'a Stream,
    module: &'a Module,
    nodes: u32,
    offsets: Buffer<u32>,
    heads: Buffer<u32>,
    weights: Buffer<u32>,
    queued_for: Buffer<u32>,
    queues: Buffer<u32>,
    frontiers: Buffer<Frontier>,
}

impl Fleet {
    pub fn new(session: &Session) -> Result<Self> {
        let modules = session.gpus().iter().map(|gpu| Ok(gpu.load(code_for(gpu.arch())?)?));
        Ok(Self { modules: modules.collect::<Result<_>>()?, streams: session.streams()? })
    }

    /// The fewest arcs from the source to each node, or `u32::MAX`.
    pub fn bfs(&self, graph: &Graph, source: u32) -> Result<Vec<u32>> {
        let levels = self.search(graph, &vec![1; graph.heads.len()], 0, source)?;
        Ok(levels.into_iter().map(|level| level.try_into().unwrap_or(u32::MAX)).collect())
    }

    /// The length of the shortest path from the source to each node, or `u64::MAX`.
    pub fn sssp(&self, graph: &Graph, source: u32) -> Result<Vec<u64>> {
        self.search(graph, &graph.weights, window(&graph.weights), source)
    }

    fn search(&self, graph: &Graph, weights: &[u32], window: u64, source: u32) -> Result<Vec<u64>> {
        let nodes = graph.nodes as usize;
        let streams = self.streams.active(nodes, NODES_PER_GPU);
        let mut shares = Vec::new();
        let mut distances = Vec::new();
        for ((stream, module), own) in streams.iter().zip(&self.modules).zip(streams.split(nodes)) {
            let first = graph.offsets[own.start];
            let end = graph.offsets[own.end];
            let offsets: Vec<_> =
                graph.offsets.iter().map(|offset| offset.clamp(&first, &end) - first).collect();
            let share = Share {
                offsets: stream.upload(&offsets)?,
                heads: stream.upload(&graph.heads[first as usize..end as usize])?,
                weights: stream.upload(&weights[first as usize..end as usize])?,
                queued_for: stream.zeros(nodes)?,
                queues: stream.zeros(2 * nodes)?,
                frontiers: stream.zeros(3)?,
                nodes: graph.nodes,
                stream,
                module,
            };
            let own = stream.zeros::<u64>(nodes)?;
            let Share { queued_for, queues, frontiers, nodes, .. } = &share;
            share.launch("sssp_start", &[&own, queued_for, queues, frontiers, nodes, &source])?;
            shares.push(share);
            distances.push(own);
        }
        let distances = Placed::PerGpu(distances);
        let all = streams[0].zeros(streams.len() * nodes)?;
        let mut round = 0;
        loop {
            if are_done(&shares, round)? {
                streams.gather(&distances, &all)?;
                shares[0].adopt(distances.on(0), &all, round)?;
                let least = streams.broadcast(distances.on(0))?;
                for (gpu, share) in shares.iter().enumerate().skip(1) {
                    share.adopt(distances.on(gpu), least.on(gpu), round)?;
                }
                if are_done(&shares, round)? {
                    return Ok(streams[0].download(distances.on(0))?);
                }
            }
            for (gpu, share) in shares.iter().enumerate() {
                let Share { offsets, heads, weights, queued_for, queues, frontiers, nodes, .. } =
                    share;
                for round in round..round + ROUNDS_PER_CHECK {
                    let args: [&dyn Arg; _] = [
                        offsets,
                        heads,
                        weights,
                        distances.on(gpu),
                        queued_for,
                        queues,
                        frontiers,
                        &window,
                        nodes,
                        &round,
                    ];
                    share.launch("sssp_round", &args)?;
                }
            }
            round += ROUNDS_PER_CHECK;
        }
    }
}

impl Share<'_> {
    fn adopt(&self, distances: &Buffer<u64>, offered: &Buffer<u64>, round: u32) -> Result<()> {
        let Self { offsets, queues, frontiers, nodes, .. } = self;
        let copies = (offered.len() / distances.len()) as u32;
        self.launch(
            "sssp_adopt",
            &[offsets, distances, offered, queues, frontiers, &copies, nodes, &round],
        )
    }

    fn launch(&self, kernel: &str, args: &[&dyn Arg]) -> Result<()> {
        let blocks = self.nodes.div_ceil(BLOCK_THREADS).min(self.stream.gpu().compute_units());
        Ok(self.stream.launch(
            &self.module.kernel(kernel)?,
            Grid::new(blocks, BLOCK_THREADS),
            args,
        )?)
    }
}

fn are_done(shares: &[Share<'_>], round: u32) -> Result<bool> {
    for share in shares {
        if share.stream.download(&share.frontiers)?[round as usize % 3][0] > 0 {
            return Ok(false);
        }
    }
    Ok(true)
}
