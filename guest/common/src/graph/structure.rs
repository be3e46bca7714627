//! Making and destroying graphs, their edges, and what can be asked of them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use evenbeat_core::graph::{Body, NodeId};
use evenbeat_guest::{Action, Work, lock};

use super::handle::{graph_handle, graph_id, node_handle, node_id, node_ids};
use super::node;
use crate::ffi::{Handle, In, Out, require};
use crate::runtime::Runtime;
use crate::status::{Error, Result};

pub fn create(rt: &Runtime, graph: Out<Handle>, flags: u32) -> Result {
    graph.check().and(require(flags == 0))?;
    graph.set(graph_handle(rt.process.graphs().create()?))
}

pub fn destroy(rt: &Runtime, graph: Handle) -> Result {
    let graph = graph_id(graph)?;
    rt.change_graphs(|graphs| graphs.destroy(graph)).map(|()| rt.forget_arguments())
}

pub fn destroy_node(rt: &Runtime, node: Handle) -> Result {
    let node = node_id(node)?;
    lock(&rt.graphs).arguments.remove(&node);
    rt.change_graphs(|graphs| graphs.remove(node))
}

pub fn clone(rt: &Runtime, copy: Out<Handle>, graph: Handle) -> Result {
    copy.check()?;
    copy.set(graph_handle(rt.process.graphs().duplicate(graph_id(graph)?)?))
}

pub fn node_find_in_clone(
    rt: &Runtime,
    found: Out<Handle>,
    original: Handle,
    copy: Handle,
) -> Result {
    found.set(node_handle(rt.process.graphs().copy_of(node_id(original)?, graph_id(copy)?)?))
}

pub fn add_dependencies(
    rt: &Runtime,
    graph: Handle,
    from: In<Handle>,
    to: In<Handle>,
    count: usize,
) -> Result {
    Ok(rt.process.graphs().connect(graph_id(graph)?, &edges(&from, &to, count)?)?)
}

pub fn remove_dependencies(
    rt: &Runtime,
    graph: Handle,
    from: In<Handle>,
    to: In<Handle>,
    count: usize,
) -> Result {
    Ok(rt.process.graphs().disconnect(graph_id(graph)?, &edges(&from, &to, count)?)?)
}

pub fn get_edges(
    rt: &Runtime,
    graph: Handle,
    from: Out<Handle>,
    to: Out<Handle>,
    count: Option<&mut usize>,
) -> Result {
    let edges = rt.process.graphs().edges(graph_id(graph)?)?;
    let count = count.ok_or(Error::InvalidValue)?;
    require(from.is_null() == to.is_null())?;
    list(&from, Some(&mut { *count }), edges.iter().map(|edge| edge.0))?;
    list(&to, Some(count), edges.iter().map(|edge| edge.1))
}

pub fn get_nodes(
    rt: &Runtime,
    graph: Handle,
    nodes: Out<Handle>,
    count: Option<&mut usize>,
) -> Result {
    list(&nodes, count, rt.process.graphs().nodes(graph_id(graph)?)?)
}

pub fn get_root_nodes(
    rt: &Runtime,
    graph: Handle,
    nodes: Out<Handle>,
    count: Option<&mut usize>,
) -> Result {
    list(&nodes, count, rt.process.graphs().roots(graph_id(graph)?)?)
}

pub fn node_get_dependencies(
    rt: &Runtime,
    node: Handle,
    nodes: Out<Handle>,
    count: Option<&mut usize>,
) -> Result {
    list(&nodes, count, rt.process.graphs().node(node_id(node)?)?.before.iter().copied())
}

pub fn node_get_dependent_nodes(
    rt: &Runtime,
    node: Handle,
    nodes: Out<Handle>,
    count: Option<&mut usize>,
) -> Result {
    list(&nodes, count, rt.process.graphs().node(node_id(node)?)?.after.iter().copied())
}

pub fn node_get_type(rt: &Runtime, node: Handle, kind: Out<u32>) -> Result {
    kind.set(match rt.body(node)? {
        Body::Child(_) => node::CHILD,
        Body::Empty => node::EMPTY,
        Body::Work(work) => match work.action() {
            Action::Launch(..) => node::KERNEL,
            Action::Copy(..) | Action::Upload(..) | Action::Download(..) => node::COPY,
            Action::Fill(..) => node::FILL,
            Action::Call(_) => node::HOST,
            Action::Wait(_) => node::WAIT,
            Action::Record(_) => node::RECORD,
            Action::Allocate(_) => node::ALLOCATE,
            Action::Free(_) => node::FREE,
            Action::Keep | Action::Collectives(_) => node::EMPTY,
        },
    })
}

/// Its last argument asks for more or less detail, and there is one level.
pub fn debug_dot_print(rt: &Runtime, graph: Handle, path: In<u8>) -> Result {
    let text = rt.process.graphs().dot(graph_id(graph)?, Work::describe)?;
    std::fs::write(OsStr::from_bytes(path.text()?.to_bytes()), text).or(Err(Error::OperatingSystem))
}

fn edges(from: &In<Handle>, to: &In<Handle>, count: usize) -> Result<Vec<(NodeId, NodeId)>> {
    Ok(node_ids(from, count)?.into_iter().zip(node_ids(to, count)?).collect())
}

/// With no array, gives the number of nodes. Otherwise fills the array, with null after the last.
fn list(
    array: &Out<Handle>,
    count: Option<&mut usize>,
    nodes: impl IntoIterator<Item = NodeId>,
) -> Result {
    let count = count.ok_or(Error::InvalidValue)?;
    let nodes = Vec::from_iter(nodes);
    if array.is_null() {
        *count = nodes.len();
        return Ok(());
    }
    (0..*count).try_for_each(|at| {
        array.set_at(at, nodes.get(at).copied().map_or(Handle::NULL, node_handle))
    })?;
    *count = nodes.len().min(*count);
    Ok(())
}
