//! Instances of graphs, which the vendors call executable graphs.

use std::sync::{Arc, Mutex};

use evenbeat_core::graph::{GraphError, Mismatch};
use evenbeat_guest::{Error as Guest, Instance, lock};

use super::handle::{graph_id, node_handle};
use crate::entry::refuse;
use crate::ffi::{Class, Handle, Out, require};
use crate::runtime::Runtime;
use crate::status::{Error, Result};

const FREE_ON_RELAUNCH: u64 = 1;
const UPLOAD: u64 = 2;
const DEVICE_LAUNCH: u64 = 4;
/// Met, as far as a stream's priority is.
const NODE_PRIORITY: u64 = 8;

impl Runtime {
    pub(super) fn with_instance<T>(
        &self,
        handle: Handle,
        act: impl FnOnce(&mut Instance) -> Result<T>,
    ) -> Result<T> {
        let instance =
            lock(&self.graphs).instances.get(&handle).cloned().ok_or(Error::InvalidValue)?;
        act(lock(&instance).as_mut().ok_or(Error::InvalidValue)?)
    }

    fn instantiate(&self, out: &Out<Handle>, graph: Handle, flags: u64) -> Result<Handle> {
        out.check().and(require(
            flags & !(FREE_ON_RELAUNCH | UPLOAD | DEVICE_LAUNCH | NODE_PRIORITY) == 0,
        ))?;
        if flags & DEVICE_LAUNCH != 0 {
            return Err(refuse("launching a graph from a kernel"));
        }
        let mut instance = self.process.instances().instantiate(graph_id(graph)?)?;
        instance.frees_on_relaunch = flags & FREE_ON_RELAUNCH != 0;
        let handle = self.new_handle(Class::Instance);
        lock(&self.graphs).instances.insert(handle, Arc::new(Mutex::new(Some(instance))));
        out.set(handle).map(|()| handle)
    }
}

/// It has nothing to add to its error code, so it leaves its other results empty.
pub fn instantiate(
    rt: &Runtime,
    instance: Out<Handle>,
    graph: Handle,
    bad_node: Out<Handle>,
    log: Out<u8>,
    room: usize,
) -> Result {
    bad_node.set_optional(Handle::NULL);
    let _ = log.set_text("", room);
    instantiate_with_flags(rt, instance, graph, 0)
}

pub fn instantiate_with_flags(
    rt: &Runtime,
    instance: Out<Handle>,
    graph: Handle,
    flags: u64,
) -> Result {
    require(flags & UPLOAD == 0).and_then(|()| rt.instantiate(&instance, graph, flags).map(drop))
}

pub fn get_flags(rt: &Runtime, instance: Handle, flags: Out<u64>) -> Result {
    flags.set(rt.with_instance(instance, |instance| Ok(instance.frees_on_relaunch.into()))?)
}

pub fn destroy(rt: &Runtime, instance: Handle) -> Result {
    let instance = lock(&rt.graphs).instances.remove(&instance).ok_or(Error::InvalidValue)?;
    let instance = lock(&instance).take().ok_or(Error::InvalidValue)?;
    Ok(rt.process.instances().destroy(instance)?)
}

pub fn launch(rt: &'static Runtime, instance: Handle, stream: Handle) -> Result {
    rt.enforce_access()?;
    rt.with_instance(instance, |instance| {
        Ok(rt.process.replays().replay(rt.stream(stream)?, instance)?)
    })
}

pub fn upload(rt: &'static Runtime, instance: Handle, stream: Handle) -> Result {
    rt.with_instance(instance, |instance| {
        Ok(rt.process.replays().upload(rt.stream(stream)?, instance)?)
    })
}

pub fn update(
    rt: &Runtime,
    instance: Handle,
    graph: Handle,
    bad_node: Out<Handle>,
    result: Out<u32>,
) -> Result {
    let graph = bad_node.check().and(result.check()).and(graph_id(graph))?;
    let outcome =
        rt.with_instance(instance, |instance| Ok(rt.process.instances().update(instance, graph)))?;
    let (code, node) = match outcome {
        Ok(()) => (0, None),
        Err(Guest::Mismatch(Mismatch::Shape(node))) => (2, node),
        Err(Guest::Graph(GraphError::Cycle)) => (2, None),
        Err(Guest::Mismatch(Mismatch::Kind(node))) => (3, Some(node)),
        Err(_) => (1, None),
    };
    result.set(code).and(bad_node.set(node.map_or(Handle::NULL, node_handle)))?;
    if code > 1 { Err(Error::GraphExecUpdateFailure) } else { Ok(outcome?) }
}

pub fn node_set_enabled(rt: &Runtime, instance: Handle, node: Handle, enabled: u32) -> Result {
    rt.with_instance(instance, |instance| {
        Ok(rt.process.instances().set_enabled(instance, rt.live_node(node)?, enabled != 0)?)
    })
}

pub fn node_get_enabled(rt: &Runtime, instance: Handle, node: Handle, enabled: Out<u32>) -> Result {
    rt.with_instance(instance, |instance| {
        enabled.set(instance.is_enabled(rt.live_node(node)?)?.into())
    })
}

/// Gives the instance, and uploads it to a stream if the flags say so.
pub fn instantiate_and_upload(
    rt: &'static Runtime,
    instance: Out<Handle>,
    graph: Handle,
    flags: u64,
    stream: Handle,
) -> Result {
    let made = rt.instantiate(&instance, graph, flags)?;
    if flags & UPLOAD == 0 { Ok(()) } else { upload(rt, made, stream) }
}
