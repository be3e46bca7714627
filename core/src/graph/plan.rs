//! Divides a graph into what a server can replay by itself, and what needs the process.

use std::collections::BTreeMap;

use super::spread::is_chain;
use super::{Flat, Spread};
use crate::device::GpuId;

/// How a graph runs: as tasks, on a few streams.
#[derive(Clone, Debug)]
pub struct Plan {
    /// Each after all that it waits for.
    pub tasks: Vec<Task>,
    /// The tasks over streams.
    pub spread: Spread,
}

/// One node that needs the process, or any number that make one cached graph.
#[derive(Clone, Debug)]
pub struct Task {
    /// The GPU of the cached graph.
    pub gpu: Option<GpuId>,
    /// Positions in the graph, in order.
    pub nodes: Vec<u32>,
    /// Those over the GPU's queues.
    pub spread: Spread,
}

impl Plan {
    /// `gpu_of` gives the GPU that can do some work by itself, if one can.
    ///
    /// A node's level is the most changes of GPU, and nodes that need the process, on any path to
    /// it. The nodes of one level and GPU make a cached graph. Every edge between tasks then leads to a
    /// higher level, so there is no cycle among them.
    pub fn new<W>(graph: &Flat<W>, gpu_of: impl Fn(&W) -> Option<GpuId>) -> Self {
        let gpus: Vec<_> = graph.nodes.iter().map(|node| node.work.as_ref().map(&gpu_of)).collect();
        let usual = gpus.iter().find_map(|gpu| gpu.flatten()).unwrap_or_default();
        let gpus: Vec<_> = gpus.into_iter().map(|gpu| gpu.unwrap_or(Some(usual))).collect();
        let mut levels = Vec::<u32>::new();
        let mut groups = BTreeMap::<_, Vec<u32>>::new();
        for (position, (node, &gpu)) in (0..).zip(graph.nodes.iter().zip(&gpus)) {
            let after = |&earlier: &u32| {
                levels[earlier as usize] + u32::from(gpu.is_none() || gpus[earlier as usize] != gpu)
            };
            let level = node.before.iter().map(after).max().unwrap_or(0);
            levels.push(level);
            groups.entry((level, gpu.ok_or(position))).or_default().push(position);
        }
        // Each node's task, and its position in that.
        let mut homes = vec![(0, 0); graph.nodes.len()];
        let mut tasks = Vec::new();
        let mut edges = Vec::new();
        for (task, ((_, gpu), nodes)) in (0..).zip(groups) {
            let mut inner = Vec::new();
            let mut outer = Vec::new();
            for (index, &position) in (0..).zip(&nodes) {
                homes[position as usize] = (task, index);
                let before = graph.nodes[position as usize]
                    .before
                    .iter()
                    .map(|&earlier| homes[earlier as usize]);
                outer.extend(before.clone().map(|(other, _)| other).filter(|&other| other != task));
                inner.push(
                    before.filter(|&(other, _)| other == task).map(|(_, index)| index).collect(),
                );
            }
            outer.sort_unstable();
            outer.dedup();
            edges.push(outer);
            tasks.push(Task {
                gpu: gpu.ok(),
                nodes,
                spread: Spread::new(inner.iter().map(Vec::as_slice)),
            });
        }
        let spread = Spread::new(edges.iter().map(Vec::as_slice));
        // What waits for one node of a task waits for all of them.
        let may_merge = tasks.len() > 1 && !is_chain(graph.nodes.iter().map(|it| &it.before[..]));
        for task in &mut tasks {
            task.spread.adds_order |= spread.adds_order || may_merge && task.nodes.len() > 1;
        }
        Self { tasks, spread }
    }
}
