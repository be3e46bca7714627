//! Directed graphs with lengths. Nodes count from zero here, and from one in files and in output.

#[derive(Clone, Copy)]
pub struct Arc {
    pub tail: u32,
    pub head: u32,
    pub weight: u32,
}

pub struct ArcList {
    pub nodes: u32,
    pub arcs: Vec<Arc>,
}

impl ArcList {
    /// A square of two-way streets, 100 to 999 long, one in eight of them missing. Every 32nd row
    /// and column is an unbroken highway, on which the same stretch counts a third as much.
    pub fn road_grid(nodes: u32) -> Self {
        let width = (nodes - 1).isqrt() + 1;
        let mut arcs = Vec::new();
        let mut state = 1_u64;
        let mut street = |from, to, highway: bool| {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1_442_695_040_888_963_407);
            let random = (state >> 32) as u32;
            if highway || !random.is_multiple_of(8) {
                let weight = (100 + random / 8 % 900) / if highway { 3 } else { 1 };
                arcs.extend([
                    Arc { tail: from, head: to, weight },
                    Arc { tail: to, head: from, weight },
                ]);
            }
        };
        for node in 0..nodes {
            let row = node / width;
            let column = node % width;
            if column + 1 < width && node + 1 < nodes {
                street(node, node + 1, row.is_multiple_of(32));
            }
            if node + width < nodes {
                street(node, node + width, column.is_multiple_of(32));
            }
        }
        Self { nodes, arcs }
    }
}

/// Compressed sparse rows, as `kernels.hip` describes them.
pub struct Graph {
    pub nodes: u32,
    pub offsets: Vec<u32>,
    pub heads: Vec<u32>,
    pub weights: Vec<u32>,
}

impl Graph {
    pub fn new(list: &ArcList, reversed: bool) -> Self {
        let ends = |arc: &Arc| if reversed { (arc.head, arc.tail) } else { (arc.tail, arc.head) };
        let mut offsets = vec![0; list.nodes as usize + 1];
        for arc in &list.arcs {
            offsets[ends(arc).0 as usize + 1] += 1;
        }
        for node in 0..list.nodes as usize {
            offsets[node + 1] += offsets[node];
        }
        let mut filled = offsets.clone();
        let mut heads = vec![0; list.arcs.len()];
        let mut weights = vec![0; list.arcs.len()];
        for arc in &list.arcs {
            let (tail, head) = ends(arc);
            let place = &mut filled[tail as usize];
            (heads[*place as usize], weights[*place as usize]) = (head, arc.weight);
            *place += 1;
        }
        Self { nodes: list.nodes, offsets, heads, weights }
    }

    /// The head and the length of each arc that leaves a node.
    pub fn arcs(&self, node: usize) -> impl ExactSizeIterator<Item = (usize, u32)> {
        let arcs = self.offsets[node] as usize..self.offsets[node + 1] as usize;
        arcs.map(|arc| (self.heads[arc] as usize, self.weights[arc]))
    }
}
