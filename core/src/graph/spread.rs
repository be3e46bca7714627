//! Spreads a sorted graph over a few *strands*: sequences of nodes that each run in order, on a queue
//! or a stream of their own.

use crate::limits::STRANDS;

/// Where each node of a graph runs.
#[derive(Clone, Debug, Default)]
pub struct Spread {
    /// In the order of the graph.
    pub nodes: Vec<Placement>,
    /// The strands in use, which are the first ones.
    pub strands: usize,
    /// Whether some node may be held behind one that the graph does not put ahead of it.
    pub adds_order: bool,
}

/// Where one node runs, and what it must wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// Its strand.
    pub strand: usize,
    /// For each other strand, the latest node that it needs, unless its own strand is already sure to
    /// be behind that.
    pub waits: [Option<u32>; STRANDS],
    /// Whether a node of another strand waits for it.
    pub awaited: bool,
}

impl Spread {
    /// Takes, for each node in turn, the earlier ones that it waits for.
    pub fn new<'a>(graph: impl Iterator<Item = &'a [u32]> + Clone) -> Self {
        if is_chain(graph.clone()) {
            let nodes = graph.map(|_| Placement::default()).collect();
            return Self { nodes, strands: 1, adds_order: false };
        }
        let mut spread = Self::default();
        // A clock gives, for each strand, the latest node that is sure to be over.
        let mut clocks = Vec::<[Option<u32>; STRANDS]>::new();
        let mut strand_clocks = [[None; STRANDS]; STRANDS];
        let mut continued = Vec::<bool>::new();
        let mut loads = [0_usize; STRANDS];
        for (node, before) in (0..).zip(graph) {
            let branch = before.iter().rev().find(|&&earlier| !continued[earlier as usize]);
            let own = branch.map(|&earlier| {
                continued[earlier as usize] = true;
                spread.nodes[earlier as usize].strand
            });
            let would_add_order = |strand: usize| {
                let follows = || before.iter().filter_map(|&it| clocks[it as usize][strand]).max();
                spread.adds_order || follows() < strand_clocks[strand][strand]
            };
            // A branch stays in its strand, and a new one goes where there is least to do, as far as
            // that adds no order.
            let cost = |it: usize| (would_add_order(it), Some(it) != own, loads[it]);
            let strand = (0..STRANDS).min_by_key(|&it| cost(it)).unwrap_or(0);
            spread.adds_order = would_add_order(strand);
            let mut needed = [None; STRANDS];
            let clock = &mut strand_clocks[strand];
            for &earlier in before {
                let other = spread.nodes[earlier as usize].strand;
                needed[other] = needed[other].max(Some(earlier));
            }
            // The latest first, since waiting for that may imply the others.
            needed.sort_unstable();
            let mut waits = [None; STRANDS];
            for earlier in needed.into_iter().rev().flatten() {
                let target = &mut spread.nodes[earlier as usize];
                if clock[target.strand] < Some(earlier) {
                    (waits[target.strand], target.awaited) = (Some(earlier), true);
                    *clock = std::array::from_fn(|i| clock[i].max(clocks[earlier as usize][i]));
                }
            }
            clock[strand] = Some(node);
            clocks.push(*clock);
            continued.push(false);
            loads[strand] += 1;
            spread.nodes.push(Placement { strand, waits, awaited: false });
            spread.strands = spread.strands.max(strand + 1);
        }
        spread
    }
}

/// Whether each node waits for the one before it.
fn is_chain<'a>(graph: impl Iterator<Item = &'a [u32]>) -> bool {
    (0..).zip(graph).skip(1).all(|(node, before)| before.contains(&(node - 1)))
}
