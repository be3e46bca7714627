//! Capturing a graph from streams.
//!
//! A capture's mode says which other calls AMD's runtime must refuse meanwhile. None of those can
//! disturb a capture here, so the mode decides only which thread may end it.

use std::cell::Cell;

use evenbeat_guest::lock;

use super::{graph_handle, graph_id, node_handle, node_ids};
use crate::entry::{api, local, refuse};
use crate::ffi::{Handle, In, Out, Ptr, require};
use crate::status::{Error, Status};

const RELAXED: u32 = 2;

thread_local! {
static MODE: Cell<u32> = const { Cell::new(0) };
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamBeginCapture(stream: Handle, mode: u32) -> Status {
    api(|rt| {
        let stream = rt.stream(stream)?;
        require(mode <= RELAXED)?;
        Ok(rt.process.begin_capture(stream, mode != RELAXED, None)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamBeginCaptureToGraph(
    stream: Handle,
    graph: Handle,
    after: In<Handle>,
    edge_data: Ptr,
    count: usize,
    mode: u32,
) -> Status {
    api(|rt| {
        let (stream, graph, after) =
            (rt.stream(stream)?, graph_id(graph)?, node_ids(&after, count)?);
        require(mode <= RELAXED)?;
        if !edge_data.is_null() {
            return Err(refuse("hipStreamBeginCaptureToGraph with data for its edges"));
        }
        Ok(rt.process.begin_capture(stream, mode != RELAXED, Some((graph, &after)))?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Status {
    api(|rt| {
        graph.check()?;
        let ended = rt.process.end_capture(rt.stream(stream)?);
        let streams: Vec<_> = lock(&rt.graphs).frontiers.keys().copied().collect();
        for stream in
            streams.into_iter().filter(|&it| !matches!(rt.process.capture_info(it), Ok(Some(_))))
        {
            lock(&rt.graphs).frontiers.remove(&stream);
        }
        graph.set(ended.clone().map_or(Handle::NULL, graph_handle))?;
        Ok(ended.map(drop)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamIsCapturing(stream: Handle, status: Out<u32>) -> Status {
    hipStreamGetCaptureInfo(stream, status, Out::NULL)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamGetCaptureInfo(
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
) -> Status {
    hipStreamGetCaptureInfo_v2(stream, status, id, Out::NULL, Out::NULL, Out::NULL)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamGetCaptureInfo_v2(
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
    graph: Out<Handle>,
    frontier: Out<Ptr>,
    count: Out<usize>,
) -> Status {
    api(|rt| {
        let stream = status.check().and(rt.stream(stream))?;
        let Some(info) = rt.process.capture_info(stream)? else { return status.set(0) };
        id.offer(info.id);
        graph.offer(graph_handle(info.graph));
        count.offer(info.frontier.len());
        if !frontier.is_null() {
            let nodes: Vec<_> = info.frontier.into_iter().map(node_handle).collect();
            let mut state = lock(&rt.graphs);
            let kept = state.frontiers.entry(stream).or_default();
            if *kept != nodes {
                *kept = nodes;
            }
            frontier.set(kept.first().map_or(Ptr::NULL, |first| Ptr::of(first)))?;
        }
        status.set(1 + u32::from(info.spoilt))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamUpdateCaptureDependencies(
    stream: Handle,
    nodes: In<Handle>,
    count: usize,
    alone: u32,
) -> Status {
    api(|rt| {
        let (stream, nodes) = (rt.stream(stream)?, node_ids(&nodes, count)?);
        require(alone <= 1)?;
        Ok(rt.process.move_frontier(stream, &nodes, alone == 1)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> Status {
    local(|| {
        let mode = mode.filter(|mode| **mode <= RELAXED).ok_or(Error::InvalidValue)?;
        *mode = MODE.replace(*mode);
        Ok(())
    })
}
