//! From the handles of graphs and nodes to what they name.

use evenbeat_core::graph::{Body, GraphError, GraphId, Graphs, NodeId};
use evenbeat_guest::{Kernel, Work, lock};

use crate::ffi::{Class, Handle, In, Ptr};
use crate::runtime::Runtime;
use crate::status::{Error, Result};

pub fn graph_id(graph: Handle) -> Result<GraphId> {
    graph.number(Class::Graph).map(GraphId).ok_or(Error::InvalidValue)
}

pub(super) fn graph_handle(graph: GraphId) -> Handle {
    Handle::new(Class::Graph, graph.0)
}

pub fn node_id(node: Handle) -> Result<NodeId> {
    node.number(Class::Node).map(NodeId).ok_or(Error::InvalidValue)
}

pub(super) fn node_handle(node: NodeId) -> Handle {
    Handle::new(Class::Node, node.0)
}

/// An array of nodes, which may be null if it is empty.
pub(super) fn node_ids(nodes: &In<Handle>, count: usize) -> Result<Vec<NodeId>> {
    let nodes = if count == 0 { &[] } else { nodes.array(count)? };
    nodes.iter().map(|&node| node_id(node)).collect()
}

impl Runtime {
    /// Makes a change that returns work. Dropping that can run the program's destructors.
    pub fn change_graphs(
        &self,
        change: impl FnOnce(&mut Graphs<Work>) -> std::result::Result<Vec<Work>, GraphError>,
    ) -> Result {
        let work = change(&mut self.process.graphs());
        drop(work?);
        Ok(self.process.graph_memory().free_unused()?)
    }

    /// Pointers to a copy of a kernel node's arguments, which the program may keep.
    pub fn lend_arguments(&self, node: Handle, kernel: &Kernel, args: &[u8]) -> Result<Ptr> {
        Ok(lock(&self.graphs).arguments.entry(node_id(node)?).or_default().fill(kernel, args))
    }

    pub(super) fn forget_arguments(&self) {
        let mut state = lock(&self.graphs);
        let graphs = self.process.graphs();
        state.arguments.retain(|&node, _| graphs.node(node).is_ok());
    }

    /// The ID of a node that has not been destroyed, for a call on an instance.
    pub(super) fn live_node(&self, node: Handle) -> Result<NodeId> {
        self.body(node).and_then(|_| node_id(node))
    }

    pub fn body(&self, node: Handle) -> Result<Body<Work>> {
        Ok(self.process.graphs().node(node_id(node)?)?.body.clone())
    }

    pub fn work(&self, node: Handle) -> Result<Work> {
        if let Body::Work(work) = self.body(node)? { Ok(work) } else { Err(Error::InvalidValue) }
    }
}
