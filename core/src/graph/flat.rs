//! A graph with its children drawn into it, in an order that respects every edge.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Body, GraphError, GraphId, Graphs, NodeId};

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
    /// The places of the nodes that it waits for, in order.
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

/// A graph that is being flattened.
struct Open {
    /// Its nodes that have yet to be placed, last first.
    unplaced: Vec<NodeId>,
    /// For a child, its node and where it starts.
    opened: Option<(NodeId, u32)>,
    leaves: Vec<u32>,
}

impl<W: Clone> Graphs<W> {
    /// Sorts a graph and its children.
    pub fn flatten(&self, graph: GraphId) -> Result<Flat<W>, GraphError> {
        let open =
            |graph, opened| Ok(Open { unplaced: self.sort(graph)?, opened, leaves: Vec::new() });
        let (mut nodes, mut places) = (Vec::new(), BTreeMap::new());
        let mut stack = vec![open(graph, None)?];
        while let Some(top) = stack.last_mut() {
            let (place, start) = (nodes.len() as u32, top.opened.map(|(_, start)| start));
            let (id, work, mut before) = match top.unplaced.pop() {
                Some(id) => {
                    let node = self.node(id)?;
                    let mut before: Vec<_> = node.before.iter().map(|id| places[id]).collect();
                    before.extend(start.filter(|_| node.before.is_empty()));
                    match &node.body {
                        Body::Empty => (id, None, before),
                        Body::Work(work) => (id, Some(work.clone()), before),
                        &Body::Child(child) => {
                            before.sort_unstable();
                            nodes.push(FlatNode { id, work: None, before });
                            stack.push(open(child, Some((id, place)))?);
                            continue;
                        }
                    }
                }
                None => match stack.pop() {
                    Some(Open { opened: Some((id, start)), leaves, .. }) => {
                        (id, None, if leaves.is_empty() { vec![start] } else { leaves })
                    }
                    _ => break,
                },
            };
            before.sort_unstable();
            nodes.push(FlatNode { id, work, before });
            places.insert(id, place);
            if let Some(top) = stack.last_mut().filter(|_| self.nodes[&id].after.is_empty()) {
                top.leaves.push(place);
            }
        }
        let kept =
            self.family(graph)?.into_iter().flat_map(|graph| self.graphs[&graph].kept.clone());
        Ok(Flat { nodes, kept: kept.collect() })
    }

    /// A graph's own nodes, each before all that it waits for.
    fn sort(&self, graph: GraphId) -> Result<Vec<NodeId>, GraphError> {
        let (mut sorted, mut next, mut met) = (self.roots(graph)?, 0, BTreeMap::new());
        while let Some(id) = sorted.get(next) {
            next += 1;
            for &after in &self.nodes[id].after {
                let needed = self.nodes[&after].before.len();
                if needed == 1
                    || *met.entry(after).and_modify(|met| *met += 1).or_insert(1) == needed
                {
                    sorted.push(after);
                }
            }
        }
        sorted.reverse();
        (sorted.len() == self.nodes(graph)?.count()).then_some(sorted).ok_or(GraphError::Cycle)
    }
}

impl<W> Flat<W> {
    /// The places of the nodes within a child, if one starts at this place.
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
            let before = old.before.iter().filter_map(|place| place.checked_sub(first));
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
