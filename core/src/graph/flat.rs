//! A graph with its children drawn into it, in an order that respects every edge.

use std::collections::VecDeque;
use std::ops::{Bound, Range};

use super::{Body, GraphError, GraphId, Graphs, Node, NodeId};

/// Graphs that were built by the same calls flatten to the same order.
#[derive(Clone, Debug)]
pub struct Flat<W> {
    /// Each after all that it waits for.
    pub nodes: Vec<FlatNode<W>>,
    /// What the graph and its children [keep](Graphs::kept).
    pub kept: Vec<W>,
}

/// A node of a [`Flat`]. A child graph lies between two with no work and the child node's ID: its
/// roots wait for the first, and the second waits for all its leaves.
#[derive(Clone, Debug)]
pub struct FlatNode<W> {
    /// The node that it was made from.
    pub id: NodeId,
    /// What it does.
    pub work: Option<W>,
    /// The positions of the nodes that it waits for, in order.
    pub before: Vec<u32>,
}

/// Why one graph cannot take the place of another, and the node of the new one that shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    /// The nodes or the edges differ.
    #[error("the graph has another shape")]
    Shape(Option<NodeId>),
    /// A node is of another kind.
    #[error("a node is of another kind")]
    Kind(NodeId),
}

/// A graph that is being flattened. An index is one into `ids`.
struct Open<'a, W> {
    /// Its own nodes, oldest first.
    ids: Vec<NodeId>,
    nodes: Vec<&'a Node<W>>,
    /// For each, the positions of those that it waits for, as far as they have been placed.
    before: Vec<Vec<u32>>,
    /// The indices of the nodes that wait for nothing unplaced.
    ready: VecDeque<usize>,
    placed: usize,
    /// For a child, the index of its node in the parent, and where it starts.
    opened: Option<(usize, u32)>,
    leaves: Vec<u32>,
}

impl<W: Clone> Graphs<W> {
    /// Sorts a graph and its children.
    pub fn flatten(&self, graph: GraphId) -> Result<Flat<W>, GraphError> {
        let mut flat = Flat { nodes: Vec::new(), kept: Vec::new() };
        let mut top = self.open(graph, None, &mut flat)?;
        let mut parents = Vec::new();
        loop {
            let position = flat.nodes.len() as u32;
            let (index, work, before) = if let Some(index) = top.ready.pop_front() {
                let mut before = std::mem::take(&mut top.before[index]);
                before.extend(top.opened.filter(|_| before.is_empty()).map(|(_, start)| start));
                match &top.nodes[index].body {
                    Body::Empty => (index, None, before),
                    Body::Work(work) => (index, Some(work.clone()), before),
                    &Body::Child(child) => {
                        flat.nodes.push(FlatNode { id: top.ids[index], work: None, before });
                        let child = self.open(child, Some((index, position)), &mut flat)?;
                        parents.push(std::mem::replace(&mut top, child));
                        continue;
                    }
                }
            } else if top.placed < top.ids.len() {
                return Err(GraphError::Cycle);
            } else if let Some(((index, start), parent)) = top.opened.zip(parents.pop()) {
                let leaves = std::mem::replace(&mut top, parent).leaves;
                (index, None, if leaves.is_empty() { vec![start] } else { leaves })
            } else {
                return Ok(flat);
            };
            flat.nodes.push(FlatNode { id: top.ids[index], work, before });
            top.note_placed(index, position);
        }
    }

    fn open(
        &self,
        graph: GraphId,
        opened: Option<(usize, u32)>,
        flat: &mut Flat<W>,
    ) -> Result<Open<'_, W>, GraphError> {
        let ids: Vec<_> = self.nodes(graph)?.collect();
        // Nodes that were added one after another lie side by side, and need no search.
        let mut next = self.nodes.range(..NodeId(0));
        let find = |id| match next.next() {
            Some((found, node)) if found == id => node,
            _ => {
                next = self.nodes.range((Bound::Excluded(id), Bound::Unbounded));
                &self.nodes[id]
            }
        };
        let nodes: Vec<_> = ids.iter().map(find).collect();
        flat.nodes.reserve(ids.len());
        flat.kept.extend_from_slice(&self.graphs[&graph].kept);
        let ready = (0..ids.len()).filter(|&index| nodes[index].before.is_empty()).collect();
        let before = vec![Vec::new(); ids.len()];
        Ok(Open { ids, nodes, before, ready, placed: 0, opened, leaves: Vec::new() })
    }
}

impl<W> Open<'_, W> {
    fn note_placed(&mut self, index: usize, position: u32) {
        self.placed += 1;
        let after = &self.nodes[index].after;
        if after.is_empty() {
            self.leaves.push(position);
        }
        for id in after {
            let later = self.ids.partition_point(|other| other < id);
            self.before[later].push(position);
            if self.before[later].len() == self.nodes[later].before.len() {
                self.ready.push_back(later);
            }
        }
    }
}

impl<W> Flat<W> {
    /// The positions of the nodes within a child, if one starts at this position.
    pub fn within(&self, start: usize) -> Option<Range<usize>> {
        let first = self.nodes.get(start).filter(|node| node.work.is_none())?;
        let len = self.nodes[start + 1..].iter().position(|node| node.id == first.id)?;
        Some(start + 1..start + 1 + len)
    }

    /// Checks that `new` has the shape of all of this graph, or of what is [`within`](Self::within)
    /// a child, and that each pair of nodes is `alike`.
    pub fn compare(
        &self,
        part: Range<usize>,
        new: &Self,
        alike: impl Fn(&W, &W) -> bool,
    ) -> Result<(), Mismatch> {
        let first = part.start as u32;
        if part.len() != new.nodes.len() {
            return Err(Mismatch::Shape(None));
        }
        for (old, new) in self.nodes[part].iter().zip(&new.nodes) {
            let before = old.before.iter().filter_map(|position| position.checked_sub(first));
            if !before.eq(new.before.iter().copied()) {
                return Err(Mismatch::Shape(Some(new.id)));
            }
            match (&old.work, &new.work) {
                (None, None) => {}
                (Some(old), Some(new)) if alike(old, new) => {}
                _ => return Err(Mismatch::Kind(new.id)),
            }
        }
        Ok(())
    }
}
