//! Spreads a sorted graph over a few lanes, each of which runs in order.

use crate::limits::LANES;

/// Where each node of a graph runs.
#[derive(Clone, Debug, Default)]
pub struct Spread {
    /// In the order of the graph.
    pub nodes: Vec<Placement>,
    /// The lanes in use, which are the first ones.
    pub lanes: usize,
}

/// Where one node runs, and what it must wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// Its lane.
    pub lane: usize,
    /// For each other lane, the latest node that it needs, unless its own lane is already sure to
    /// be behind that.
    pub waits: [Option<u32>; LANES],
    /// Whether a node of another lane waits for it.
    pub awaited: bool,
}

impl Spread {
    /// Takes, for each node in turn, the earlier ones that it waits for.
    pub fn new<'a>(graph: impl Iterator<Item = &'a [u32]> + Clone) -> Self {
        if (0..).zip(graph.clone()).skip(1).all(|(node, before)| before.contains(&(node - 1))) {
            return Self { nodes: graph.map(|_| Placement::default()).collect(), lanes: 1 };
        }
        let mut spread = Self::default();
        // A clock gives, for each lane, the latest node that is sure to be over.
        let mut clocks = Vec::<[Option<u32>; LANES]>::new();
        let mut lane_clocks = [[None; LANES]; LANES];
        let mut continued = Vec::<bool>::new();
        let mut loads = [0_usize; LANES];
        for (node, before) in (0..).zip(graph) {
            // A branch stays in its lane, and a new one goes where there is least to do.
            let lane = match before.iter().rev().find(|&&earlier| !continued[earlier as usize]) {
                Some(&earlier) => {
                    continued[earlier as usize] = true;
                    spread.nodes[earlier as usize].lane
                }
                None => (0..LANES).min_by_key(|&lane| loads[lane]).unwrap_or(0),
            };
            let mut needed = [None; LANES];
            let clock = &mut lane_clocks[lane];
            for &earlier in before {
                let other = spread.nodes[earlier as usize].lane;
                needed[other] = needed[other].max(Some(earlier));
            }
            // The latest first, since waiting for that may imply the others.
            needed.sort_unstable();
            let mut waits = [None; LANES];
            for earlier in needed.into_iter().rev().flatten() {
                let target = &mut spread.nodes[earlier as usize];
                if clock[target.lane] < Some(earlier) {
                    (waits[target.lane], target.awaited) = (Some(earlier), true);
                    *clock = std::array::from_fn(|i| clock[i].max(clocks[earlier as usize][i]));
                }
            }
            clock[lane] = Some(node);
            clocks.push(*clock);
            continued.push(false);
            loads[lane] += 1;
            spread.nodes.push(Placement { lane, waits, awaited: false });
            spread.lanes = spread.lanes.max(lane + 1);
        }
        spread
    }
}
