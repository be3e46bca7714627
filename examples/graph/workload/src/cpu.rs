//! The textbook algorithms, which the GPU's answers are checked against.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::{Graph, PAGERANK_STEPS};

const DAMPING: f64 = 0.85;
const RANK_TOLERANCE: f64 = 1e-9;

pub fn bfs(graph: &Graph, source: u32) -> Vec<u32> {
    let mut levels = vec![u32::MAX; graph.nodes as usize];
    let mut found = VecDeque::from([source as usize]);
    levels[source as usize] = 0;
    while let Some(node) = found.pop_front() {
        for (head, _) in graph.arcs(node) {
            if levels[head] == u32::MAX {
                levels[head] = levels[node] + 1;
                found.push_back(head);
            }
        }
    }
    levels
}

pub fn sssp(graph: &Graph, source: u32) -> Vec<u64> {
    let mut distances = vec![u64::MAX; graph.nodes as usize];
    let mut paths = BinaryHeap::from([Reverse((0, source as usize))]);
    while let Some(Reverse((distance, node))) = paths.pop() {
        if distance < distances[node] {
            distances[node] = distance;
            let open = graph.arcs(node).filter(|&(head, _)| distances[head] == u64::MAX);
            paths.extend(open.map(|(head, weight)| Reverse((distance + u64::from(weight), head))));
        }
    }
    distances
}

pub fn pagerank(graph: &Graph) -> Vec<f64> {
    let nodes = f64::from(graph.nodes);
    let mut ranks = vec![1.0 / nodes; graph.nodes as usize];
    for _ in 0..PAGERANK_STEPS {
        let mut given = vec![0.0; ranks.len()];
        let mut stranded = 0.0;
        for (node, rank) in ranks.iter().enumerate() {
            match graph.arcs(node).len() {
                0 => stranded += rank,
                degree => {
                    graph.arcs(node).for_each(|(head, _)| given[head] += rank / degree as f64)
                }
            }
        }
        let spread = (1.0 - DAMPING + DAMPING * stranded) / nodes;
        ranks = given.into_iter().map(|given| spread + DAMPING * given).collect();
    }
    ranks
}

pub fn first_difference<T: PartialEq>(gpu: &[T], cpu: &[T]) -> Option<usize> {
    (0..cpu.len()).find(|&node| gpu.get(node) != Some(&cpu[node]))
}

pub fn first_wrong_rank(gpu: &[f64], cpu: &[f64]) -> Option<usize> {
    let is_close = |node: usize| {
        gpu.get(node).is_some_and(|rank| (rank - cpu[node]).abs() <= RANK_TOLERANCE * cpu[node])
    };
    (0..cpu.len()).find(|&node| !is_close(node))
}
