//! Capturing a graph from streams.
//!
//! A capture's mode says which other calls a driver must refuse meanwhile. None of those can
//! disturb a capture here, so the mode decides only which thread may end it.

use std::cell::Cell;

use evenbeat_guest::lock;

use super::handle::{graph_handle, graph_id, node_handle, node_ids};
use crate::entry::refuse_call;
use crate::ffi::{Handle, In, Out, Ptr, require};
use crate::runtime::Runtime;
use crate::status::{Error, Result};

const RELAXED: u32 = 2;

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(0) };
}

pub fn begin_capture(rt: &'static Runtime, stream: Handle, mode: u32) -> Result {
    let stream = rt.stream(stream)?;
    require(mode <= RELAXED)?;
    Ok(rt.process.captures().begin(stream, mode != RELAXED, None)?)
}

pub fn begin_capture_to_graph(
    rt: &'static Runtime,
    stream: Handle,
    graph: Handle,
    after: In<Handle>,
    edge_data: Ptr,
    count: usize,
    mode: u32,
) -> Result {
    let stream = rt.stream(stream)?;
    let graph = graph_id(graph)?;
    let after = node_ids(&after, count)?;
    require(mode <= RELAXED)?;
    if !edge_data.is_null() {
        return Err(refuse_call("with data for its edges"));
    }
    Ok(rt.process.captures().begin(stream, mode != RELAXED, Some((graph, &after)))?)
}

pub fn end_capture(rt: &'static Runtime, stream: Handle, graph: Out<Handle>) -> Result {
    graph.check()?;
    let ended = rt.process.captures().end(rt.stream(stream)?);
    let streams: Vec<_> = lock(&rt.graphs).frontiers.keys().copied().collect();
    for stream in
        streams.into_iter().filter(|&it| !matches!(rt.process.captures().info(it), Ok(Some(_))))
    {
        lock(&rt.graphs).frontiers.remove(&stream);
    }
    graph.set(ended.clone().map_or(Handle::NULL, graph_handle))?;
    Ok(ended.map(drop)?)
}

pub fn get_capture_info(
    rt: &'static Runtime,
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
    graph: Out<Handle>,
    frontier: Out<Ptr>,
    count: Out<usize>,
) -> Result {
    let stream = status.check().and(rt.stream(stream))?;
    let Some(info) = rt.process.captures().info(stream)? else { return status.set(0) };
    id.set_optional(info.id);
    graph.set_optional(graph_handle(info.graph));
    count.set_optional(info.frontier.len());
    if !frontier.is_null() {
        let nodes: Vec<_> = info.frontier.into_iter().map(node_handle).collect();
        let mut state = lock(&rt.graphs);
        let kept = state.frontiers.entry(stream).or_default();
        if *kept != nodes {
            *kept = nodes;
        }
        frontier.set(kept.first().map_or(Ptr::NULL, |first| Ptr::of(first)))?;
    }
    status.set(1 + u32::from(info.invalidated))
}

pub fn update_capture_dependencies(
    rt: &'static Runtime,
    stream: Handle,
    nodes: In<Handle>,
    count: usize,
    alone: u32,
) -> Result {
    let stream = rt.stream(stream)?;
    let nodes = node_ids(&nodes, count)?;
    require(alone <= 1)?;
    Ok(rt.process.captures().move_frontier(stream, &nodes, alone == 1)?)
}

pub fn exchange_mode(mode: Option<&mut u32>) -> Result {
    let mode = mode.filter(|mode| **mode <= RELAXED).ok_or(Error::InvalidValue)?;
    *mode = MODE.replace(*mode);
    Ok(())
}

pub fn get_status(rt: &'static Runtime, stream: Handle, status: Out<u32>, id: Out<u64>) -> Result {
    get_capture_info(rt, stream, status, id, Out::NULL, Out::NULL, Out::NULL)
}
