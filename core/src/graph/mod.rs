//! Graphs of work, and how one is made ready to run.
//!
//! A process keeps all its graphs in one [`Graphs`], children too, so nothing here recurses however
//! deep they nest. To run one, it is [flattened](Graphs::flatten) and [planned](Plan::new).

mod added_order;
mod dot;
mod flat;
mod plan;
mod spread;

use std::collections::{BTreeMap, BTreeSet};

pub use self::flat::{Flat, FlatNode, Mismatch};
pub use self::plan::{Plan, Task};
pub use self::spread::{Placement, Spread};
use crate::limits::GRAPH_NODES;

/// A graph of one process. No number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GraphId(pub u64);

/// A node of one of them. No number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub u64);

/// What a node does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body<W> {
    /// Nothing. It only joins edges.
    Empty,
    /// Runs a graph, which the node owns.
    Child(GraphId),
    /// Whatever the caller means by it.
    Work(W),
}

/// A node with its edges.
pub struct Node<W> {
    /// What it does.
    pub body: Body<W>,
    /// The graph that it is in.
    pub graph: GraphId,
    /// The nodes that it waits for.
    pub before: BTreeSet<NodeId>,
    /// The nodes that wait for it.
    pub after: BTreeSet<NodeId>,
    /// The node that it is a copy of.
    original: Option<NodeId>,
}

/// Why a call on a graph did nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GraphError {
    /// The graph was destroyed, or never made.
    #[error("no such graph")]
    NoGraph,
    /// The node was removed, or is in another graph.
    #[error("no such node in this graph")]
    NoNode,
    /// The edge is not there to remove.
    #[error("no such edge")]
    NoEdge,
    /// The edge is there already, is given twice, or leads from a node to itself.
    #[error("an edge is repeated, or leads from a node to itself")]
    BadEdge,
    /// No order respects every edge.
    #[error("the graph has a cycle")]
    Cycle,
    /// The node is not of the kind that the call needs.
    #[error("the node is of another kind")]
    WrongKind,
    /// The graph belongs to a node, and goes when that does.
    #[error("the graph is a child of another")]
    Child,
    /// The process is at [`GRAPH_NODES`].
    #[error("a process may have {GRAPH_NODES} graphs and nodes")]
    TooLarge,
}

/// All the graphs of one process.
pub struct Graphs<W> {
    graphs: BTreeMap<GraphId, Graph<W>>,
    nodes: BTreeMap<NodeId, Node<W>>,
    last_id: u64,
}

struct Graph<W> {
    nodes: BTreeSet<NodeId>,
    kept: Vec<W>,
    is_child: bool,
}

impl<W> Default for Graphs<W> {
    fn default() -> Self {
        Self { graphs: BTreeMap::new(), nodes: BTreeMap::new(), last_id: 0 }
    }
}

impl<W: Clone> Graphs<W> {
    /// Makes an empty graph.
    pub fn create(&mut self) -> Result<GraphId, GraphError> {
        self.room(1).map(|()| self.new_graph(false))
    }

    /// Destroys a graph and its children. Returns their work, for the caller to drop where it likes.
    pub fn destroy(&mut self, graph: GraphId) -> Result<Vec<W>, GraphError> {
        match self.graphs.get(&graph).ok_or(GraphError::NoGraph)?.is_child {
            true => Err(GraphError::Child),
            false => Ok(self.discard(Body::Child(graph))),
        }
    }

    /// Copies a graph and its children. See [`copy_of`](Self::copy_of).
    pub fn duplicate(&mut self, graph: GraphId) -> Result<GraphId, GraphError> {
        self.copy(graph, false)
    }

    /// The node of a duplicate that was copied from this one.
    pub fn copy_of(&self, original: NodeId, duplicate: GraphId) -> Result<NodeId, GraphError> {
        self.node(original)?;
        let found = self.nodes(duplicate)?.find(|id| self.nodes[id].original == Some(original));
        found.ok_or(GraphError::NoNode)
    }

    /// Adds a node that waits for some others. A child is a copy of the graph that is given.
    pub fn add(
        &mut self,
        graph: GraphId,
        before: &[NodeId],
        body: Body<W>,
    ) -> Result<NodeId, GraphError> {
        self.check_members(graph, before.iter().copied())?;
        let distinct: BTreeSet<_> = before.iter().copied().collect();
        if distinct.len() < before.len() {
            return Err(GraphError::BadEdge);
        }
        self.room(1)?;
        let body = self.adopt(body)?;
        let id = self.new_node(graph, body, None);
        distinct.into_iter().for_each(|from| self.link(from, id, true));
        Ok(id)
    }

    /// Gives a node another body, and returns the work of the old one.
    pub fn replace(&mut self, id: NodeId, body: Body<W>) -> Result<Vec<W>, GraphError> {
        self.node(id)?;
        let body = self.adopt(body)?;
        let node = self.nodes.get_mut(&id).ok_or(GraphError::NoNode)?;
        let old = std::mem::replace(&mut node.body, body);
        Ok(self.discard(old))
    }

    /// Removes a node with its edges, and returns its work.
    pub fn remove(&mut self, id: NodeId) -> Result<Vec<W>, GraphError> {
        let Node { body, graph, before, after, .. } =
            self.nodes.remove(&id).ok_or(GraphError::NoNode)?;
        before.into_iter().for_each(|from| self.link(from, id, false));
        after.into_iter().for_each(|to| self.link(id, to, false));
        self.graphs.entry(graph).and_modify(|graph| _ = graph.nodes.remove(&id));
        Ok(self.discard(body))
    }

    /// Adds all of some edges, or none. A cycle is found only by [`flatten`](Self::flatten).
    pub fn connect(
        &mut self,
        graph: GraphId,
        edges: &[(NodeId, NodeId)],
    ) -> Result<(), GraphError> {
        self.change_edges(graph, edges, true)
    }

    /// Removes all of some edges, or none.
    pub fn disconnect(
        &mut self,
        graph: GraphId,
        edges: &[(NodeId, NodeId)],
    ) -> Result<(), GraphError> {
        self.change_edges(graph, edges, false)
    }

    /// What a graph keeps alive and never runs. Its copies and instances keep the same.
    pub fn kept(&mut self, graph: GraphId) -> Result<&mut Vec<W>, GraphError> {
        Ok(&mut self.graphs.get_mut(&graph).ok_or(GraphError::NoGraph)?.kept)
    }

    /// A node.
    pub fn node(&self, id: NodeId) -> Result<&Node<W>, GraphError> {
        self.nodes.get(&id).ok_or(GraphError::NoNode)
    }

    /// A graph's nodes, oldest first.
    pub fn nodes(&self, graph: GraphId) -> Result<impl Iterator<Item = NodeId> + '_, GraphError> {
        Ok(self.graphs.get(&graph).ok_or(GraphError::NoGraph)?.nodes.iter().copied())
    }

    /// Those that wait for none.
    pub fn roots(&self, graph: GraphId) -> Result<Vec<NodeId>, GraphError> {
        Ok(self.nodes(graph)?.filter(|id| self.nodes[id].before.is_empty()).collect())
    }

    /// Those that none waits for.
    pub fn leaves(&self, graph: GraphId) -> Result<Vec<NodeId>, GraphError> {
        Ok(self.nodes(graph)?.filter(|id| self.nodes[id].after.is_empty()).collect())
    }

    /// A graph's edges, each from the node that runs first.
    pub fn edges(&self, graph: GraphId) -> Result<Vec<(NodeId, NodeId)>, GraphError> {
        let leaving = |from| self.nodes[&from].after.iter().map(move |&to| (from, to));
        Ok(self.nodes(graph)?.flat_map(leaving).collect())
    }

    /// A graph and all that are nested in it, each before its children.
    pub fn family(&self, graph: GraphId) -> Result<Vec<GraphId>, GraphError> {
        let mut family = vec![graph];
        let mut next = 0;
        while let Some(&graph) = family.get(next) {
            next += 1;
            family.extend(self.nodes(graph)?.filter_map(|id| match self.nodes[&id].body {
                Body::Child(child) => Some(child),
                _ => None,
            }));
        }
        Ok(family)
    }

    /// Fails unless all of some nodes are in a graph.
    pub fn check_members(
        &self,
        graph: GraphId,
        mut nodes: impl Iterator<Item = NodeId>,
    ) -> Result<(), GraphError> {
        let members = &self.graphs.get(&graph).ok_or(GraphError::NoGraph)?.nodes;
        nodes.all(|id| members.contains(&id)).then_some(()).ok_or(GraphError::NoNode)
    }

    fn change_edges(
        &mut self,
        graph: GraphId,
        edges: &[(NodeId, NodeId)],
        linked: bool,
    ) -> Result<(), GraphError> {
        self.check_members(graph, edges.iter().flat_map(|&(from, to)| [from, to]))?;
        let mut seen = BTreeSet::new();
        for &(from, to) in edges {
            if from == to
                || self.nodes[&from].after.contains(&to) == linked
                || !seen.insert((from, to))
            {
                return Err(if linked { GraphError::BadEdge } else { GraphError::NoEdge });
            }
        }
        edges.iter().for_each(|&(from, to)| self.link(from, to, linked));
        Ok(())
    }

    fn link(&mut self, from: NodeId, to: NodeId, linked: bool) {
        let change =
            |set: &mut BTreeSet<_>, id| _ = if linked { set.insert(id) } else { set.remove(&id) };
        self.nodes.entry(from).and_modify(|node| change(&mut node.after, to));
        self.nodes.entry(to).and_modify(|node| change(&mut node.before, from));
    }

    fn adopt(&mut self, body: Body<W>) -> Result<Body<W>, GraphError> {
        match body {
            Body::Child(graph) => self.copy(graph, true).map(Body::Child),
            other => Ok(other),
        }
    }

    fn copy(&mut self, top: GraphId, is_child: bool) -> Result<GraphId, GraphError> {
        let family = self.family(top)?;
        self.room(
            family.iter().map(|graph| 1 + self.graphs[graph].nodes.len()).sum::<usize>() + 1,
        )?;
        let copies: BTreeMap<_, _> =
            family.iter().map(|&graph| (graph, self.new_graph(is_child || graph != top))).collect();
        for (&graph, &copy) in &copies {
            *self.kept(copy)? = self.graphs[&graph].kept.clone();
            let mut counterparts = BTreeMap::new();
            for id in self.graphs[&graph].nodes.clone() {
                let body = match &self.nodes[&id].body {
                    Body::Child(child) => Body::Child(copies[child]),
                    other => other.clone(),
                };
                counterparts.insert(id, self.new_node(copy, body, Some(id)));
            }
            self.edges(graph)?
                .into_iter()
                .for_each(|(from, to)| self.link(counterparts[&from], counterparts[&to], true));
        }
        Ok(copies[&top])
    }

    fn discard(&mut self, body: Body<W>) -> Vec<W> {
        let mut bodies = vec![body];
        let mut work = Vec::new();
        while let Some(body) = bodies.pop() {
            match body {
                Body::Empty => {}
                Body::Work(item) => work.push(item),
                Body::Child(graph) => {
                    let Some(Graph { nodes, kept, .. }) = self.graphs.remove(&graph) else {
                        continue;
                    };
                    work.extend(kept);
                    bodies.extend(nodes.iter().filter_map(|id| Some(self.nodes.remove(id)?.body)));
                }
            }
        }
        work
    }

    fn room(&self, wanted: usize) -> Result<(), GraphError> {
        let fits = self.graphs.len() + self.nodes.len() + wanted <= GRAPH_NODES;
        fits.then_some(()).ok_or(GraphError::TooLarge)
    }

    fn new_graph(&mut self, is_child: bool) -> GraphId {
        self.last_id += 1;
        self.graphs.insert(
            GraphId(self.last_id),
            Graph { nodes: BTreeSet::new(), kept: Vec::new(), is_child },
        );
        GraphId(self.last_id)
    }

    fn new_node(&mut self, graph: GraphId, body: Body<W>, original: Option<NodeId>) -> NodeId {
        self.last_id += 1;
        let id = NodeId(self.last_id);
        let (before, after) = Default::default();
        self.nodes.insert(id, Node { body, graph, before, after, original });
        self.graphs.entry(graph).and_modify(|graph| _ = graph.nodes.insert(id));
        id
    }
}
