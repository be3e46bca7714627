//! Divides a graph into what a server can replay by itself, and what needs the process.

use std::collections::BTreeMap;

use super::{Flat, Spread, added_order};
use crate::device::GpuId;

/// To add no order, a plan may have this many times the fewest tasks, and then so many more.
const TASKS_FACTOR: usize = 4;
const EXTRA_TASKS: usize = 64;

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
    /// Whether a node of another task waits for one of these, which the graph does not put ahead of it.
    pub holds_others: bool,
}

/// The nodes of each task. Every edge leads to the same task or a later one.
type Division = Vec<Vec<u32>>;

impl Plan {
    /// `gpu_of` gives the GPU that can do some work by itself, if one can.
    ///
    /// What waits for one node of a task waits for all of them. So if the fewest tasks would hold a branch
    /// behind another, each stretch of a branch is a task, where that helps and costs little.
    pub fn new<W>(graph: &Flat<W>, gpu_of: impl Fn(&W) -> Option<GpuId>) -> Self {
        let gpus: Vec<_> = graph.nodes.iter().map(|node| node.work.as_ref().map(&gpu_of)).collect();
        let usual = gpus.iter().find_map(|gpu| gpu.flatten()).unwrap_or_default();
        let gpus: Vec<_> = gpus.into_iter().map(|gpu| gpu.unwrap_or(Some(usual))).collect();
        let edges: Vec<_> = graph.nodes.iter().map(|node| &node.before[..]).collect();
        let fewest = Self::of(by_levels(&edges, &gpus), &edges, &gpus);
        if !fewest.holds_branches() {
            return fewest;
        }
        let stretches = by_stretches(&edges, &gpus);
        let is_cheap = stretches.len() <= TASKS_FACTOR * fewest.tasks.len() + EXTRA_TASKS;
        let finer = is_cheap.then(|| Self::of(stretches, &edges, &gpus));
        finer.filter(|plan| !plan.holds_branches()).unwrap_or(fewest)
    }

    fn of(division: Division, graph: &[&[u32]], gpus: &[Option<GpuId>]) -> Self {
        // Each node's task, and its position in that.
        let mut homes = vec![(0, 0); graph.len()];
        let mut tasks = Vec::new();
        let mut edges = Vec::new();
        for (task, nodes) in (0..).zip(division) {
            let mut inner = Vec::new();
            let mut outer = Vec::new();
            for (index, &position) in (0..).zip(&nodes) {
                homes[position as usize] = (task, index);
                let before = graph[position as usize].iter().map(|&it| homes[it as usize]);
                outer.extend(before.clone().map(|(other, _)| other).filter(|&other| other != task));
                inner.push(
                    before.filter(|&(other, _)| other == task).map(|(_, index)| index).collect(),
                );
            }
            outer.sort_unstable();
            outer.dedup();
            edges.push(outer);
            let spread = Spread::new(inner.iter().map(Vec::as_slice));
            tasks.push(Task { gpu: gpus[nodes[0] as usize], nodes, spread, holds_others: false });
        }
        let spread = Spread::new(edges.iter().map(Vec::as_slice));
        if tasks.len() > 1 {
            let task_of: Vec<_> = homes.into_iter().map(|(task, _)| task).collect();
            let holders = added_order::holders(graph, &task_of, &spread);
            tasks.iter_mut().zip(holders).for_each(|(task, holds)| task.holds_others = holds);
        }
        Self { tasks, spread }
    }

    fn holds_branches(&self) -> bool {
        self.tasks.iter().any(|task| task.holds_others)
    }
}

/// A node's level is the most changes of GPU, and nodes that need the process, on any path to it. The nodes
/// of one level and GPU make a task, and every edge between tasks then leads to a higher level.
fn by_levels(graph: &[&[u32]], gpus: &[Option<GpuId>]) -> Division {
    let mut levels = Vec::<u32>::new();
    let mut groups = BTreeMap::<_, Vec<u32>>::new();
    for (position, (before, &gpu)) in (0..).zip(graph.iter().zip(gpus)) {
        let after = |&earlier: &u32| {
            levels[earlier as usize] + u32::from(gpu.is_none() || gpus[earlier as usize] != gpu)
        };
        let level = before.iter().map(after).max().unwrap_or(0);
        levels.push(level);
        groups.entry((level, gpu.ok_or(position))).or_default().push(position);
    }
    groups.into_values().collect()
}

/// Each task is a chain on one GPU, which no edge enters or leaves but at its ends.
fn by_stretches(graph: &[&[u32]], gpus: &[Option<GpuId>]) -> Division {
    let mut followers = vec![0_u32; graph.len()];
    graph.iter().copied().flatten().for_each(|&earlier| followers[earlier as usize] += 1);
    let mut task_of = Vec::new();
    let mut tasks = Division::new();
    for (position, (before, &gpu)) in (0..).zip(graph.iter().zip(gpus)) {
        let leads_only_here = |it: usize| followers[it] == 1 && gpu.is_some() && gpus[it] == gpu;
        let task = match **before {
            [earlier] if leads_only_here(earlier as usize) => task_of[earlier as usize],
            _ => {
                tasks.push(Vec::new());
                tasks.len() - 1
            }
        };
        task_of.push(task);
        tasks[task].push(position);
    }
    tasks
}
