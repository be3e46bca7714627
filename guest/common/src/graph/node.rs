//! Adding a node, changing one in a graph or in an instance, and reading one back.

use std::sync::Arc;

use evenbeat_core::device::Region;
use evenbeat_core::graph::Body;
use evenbeat_guest::{Action, Work};

use super::handle::{graph_handle, graph_id, node_handle, node_id, node_ids};
use super::memory::{AllocateParams, allocate_work};
use crate::abi::Abi;
use crate::entry::refuse;
use crate::event::event_id;
use crate::ffi::{Handle, HostFunction, In, Out, Ptr, require};
use crate::runtime::Runtime;
use crate::status::{Error, Result};
use crate::strided::Ends;

/// `hipGraphNodeType` and `CUgraphNodeType`.
pub const KERNEL: u32 = 0;
pub const COPY: u32 = 1;
pub const FILL: u32 = 2;
pub const HOST: u32 = 3;
pub(crate) const CHILD: u32 = 4;
pub const EMPTY: u32 = 5;
pub const WAIT: u32 = 6;
pub const RECORD: u32 = 7;
const SEMAPHORES: [u32; 2] = [8, 9];
pub(crate) const ALLOCATE: u32 = 10;
pub(crate) const FREE: u32 = 11;
const BATCH: u32 = 12;
const CONDITIONAL: u32 = 13;

/// `hipHostNodeParams` and `CUDA_HOST_NODE_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct HostParams {
    function: HostFunction,
    data: Ptr,
}

/// `hipGraphNodeParams` and `CUgraphNodeParams`, up to the start of its union.
#[repr(C)]
struct AnyParams {
    kind: u32,
    reserved: [u32; 3],
    union: [u64; 0],
}

/// What a node that fills is made from. The vendors have these fields in different orders.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct FillParams {
    pub to: Ptr,
    pub pitch: u64,
    pub value: u32,
    pub element: u32,
    pub width: u64,
    pub height: u64,
}

/// The node that a call is about.
pub enum Target {
    /// A new one: where its handle goes, its graph, and the nodes that it waits for.
    New(Out<Handle>, Handle, In<Handle>, usize),
    Node(Handle),
    /// An instance, and a node of the graph that it was made from.
    InInstance(Handle, Handle),
}

impl Target {
    /// Gives it a body, which for a node that exists must be of the kind that it has.
    pub fn put(&self, rt: &Runtime, make: impl FnOnce() -> Result<Body<Work>>) -> Result {
        match *self {
            Self::New(ref out, graph, ref before, count) => {
                let graph = out.check().and(graph_id(graph))?;
                let before = node_ids(before, count)?;
                rt.process.graphs().check_members(graph, before.iter().copied())?;
                let body = make()?;
                out.set(node_handle(rt.process.graphs().add(graph, &before, body)?))
            }
            Self::Node(node) => {
                let old = rt.body(node)?;
                let new = make()?;
                let node = node_id(node)?;
                require(match (&old, &new) {
                    (Body::Work(old), Body::Work(new)) => old.is_like(new),
                    _ => std::mem::discriminant(&old) == std::mem::discriminant(&new),
                })?;
                rt.change_graphs(|graphs| graphs.replace(node, new))
            }
            Self::InInstance(instance, node) => {
                let node = rt.live_node(node)?;
                let new = make()?;
                rt.with_instance(instance, |instance| match new {
                    Body::Work(work) => {
                        Ok(rt.process.instances().set_work(instance, node, work)?)
                    }
                    Body::Child(graph) => {
                        Ok(rt.process.instances().update_child(instance, node, graph)?)
                    }
                    Body::Empty => Err(Error::InvalidValue),
                })
            }
        }
    }

    /// The work that it has now.
    pub fn work(&self, rt: &Runtime) -> Option<Work> {
        match *self {
            Self::New(..) => None,
            Self::Node(node) => rt.work(node).ok(),
            Self::InInstance(instance, node) => rt
                .with_instance(instance, |instance| Ok(instance.work(node_id(node)?)?.clone()))
                .ok(),
        }
    }
}

pub fn host_node_get_params(rt: &Runtime, node: Handle, params: Out<HostParams>) -> Result {
    params.set(*rt.work(node)?.note_as().ok_or(Error::InvalidValue)?)
}

pub fn child_graph_node_get_graph(rt: &Runtime, node: Handle, graph: Out<Handle>) -> Result {
    match rt.body(node)? {
        Body::Child(child) => graph.set(graph_handle(child)),
        _ => Err(Error::InvalidValue),
    }
}

pub fn event_record_node_get_event(rt: &Runtime, node: Handle, event: Out<Handle>) -> Result {
    event.set(event_of(&rt.work(node)?, |action| matches!(action, Action::Record(_)))?)
}

pub fn event_wait_node_get_event(rt: &Runtime, node: Handle, event: Out<Handle>) -> Result {
    event.set(event_of(&rt.work(node)?, |action| matches!(action, Action::Wait(_)))?)
}

/// The work of a host function.
pub(crate) fn host_work(call: extern "C" fn(Ptr), data: Ptr) -> Work {
    Work::call(Arc::new(move || call(data)))
        .with_note(Arc::new(HostParams { function: Some(call), data }))
}

pub fn host(params: &HostParams) -> Result<Body<Work>> {
    Ok(Body::Work(host_work(params.function.ok_or(Error::InvalidValue)?, params.data)))
}

pub fn copy_between(rt: &Runtime, ends: Ends) -> Result<Work> {
    let [to, from] = ends.regions(rt)?.unwrap_or([Region::linear(Default::default(), 0); 2]);
    // SAFETY: the program keeps a node's memory for as long as it launches the node.
    Ok(unsafe { rt.process.copies().copy_work(to, from) }?)
}

pub fn event_body(rt: &Runtime, kind: u32, event: Handle) -> Result<Body<Work>> {
    let id = event_id(event).or(Err(Error::InvalidValue))?;
    let work = if kind == RECORD {
        rt.process.events().record_work(id)
    } else {
        rt.process.events().wait_work(id)
    };
    Ok(Body::Work(work.or(Err(Error::InvalidValue))?.with_note(Arc::new(event))))
}

fn event_of(work: &Work, is_meant: fn(&Action) -> bool) -> Result<Handle> {
    work.note_as().copied().filter(|_| is_meant(work.action())).ok_or(Error::InvalidValue)
}

pub fn allocate(rt: &Runtime, params: Ptr) -> Result<Body<Work>> {
    // SAFETY: the program passes null, or a structure for the call to read and fill in.
    let params = unsafe { params.raw::<AllocateParams>().as_mut() }.ok_or(Error::InvalidValue)?;
    allocate_work(rt, params).map(Body::Work)
}

pub fn free(rt: &Runtime, ptr: Ptr) -> Result<Body<Work>> {
    Ok(Body::Work(rt.process.graph_memory().free_work(ptr.addr()?)?))
}

pub fn fill(rt: &Runtime, params: &FillParams) -> Result<Body<Work>> {
    let &FillParams { to, element, height, pitch, value, width } = params;
    require([1, 2, 4].contains(&element) && width > 0 && height > 0)?;
    let row = Region::linear(to.addr()?, width.saturating_mul(element.into()));
    let to = if height == 1 { row } else { Region { height, row_pitch: pitch, ..row } };
    let pattern = std::array::from_fn(|at| value.to_le_bytes()[at % element as usize]);
    Ok(Body::Work(rt.process.copies().fill_work(to, pattern)?.with_note(Arc::new(*params))))
}

pub fn fill_params(rt: &Runtime, node: Handle) -> Result<FillParams> {
    let work = rt.work(node)?;
    let &Action::Fill(to, pattern) = work.action() else { return Err(Error::InvalidValue) };
    let element = [1, 2].into_iter().find(|&len| pattern[..4 - len] == pattern[len..]).unwrap_or(4);
    Ok(work.note_as().copied().unwrap_or(FillParams {
        to: to.addr.into(),
        element: element as u32,
        height: to.height * to.depth,
        pitch: to.row_pitch,
        value: u32::from_le_bytes(pattern) >> (32 - 8 * element),
        width: to.width / element as u64,
    }))
}

/// Reads the description of a node of any kind. `own` reads that of a kernel, a copy or a fill.
pub fn any(
    rt: &Runtime,
    target: &Target,
    params: &In<u8>,
    own: impl FnOnce(u32, In<u8>) -> Result<Body<Work>>,
) -> Result<Body<Work>> {
    let kind = params.cast::<AnyParams>().get()?.kind;
    let inner = params.skip(size_of::<AnyParams>());
    match kind {
        KERNEL | FILL => own(kind, inner),
        // Flags and reserved words come first.
        COPY => own(kind, inner.skip(16)),
        HOST => host(inner.cast().get()?),
        CHILD => graph_id(*inner.cast().get()?).map(Body::Child),
        EMPTY => Ok(Body::Empty),
        WAIT | RECORD => event_body(rt, kind, *inner.cast().get()?),
        ALLOCATE if matches!(target, Target::New(..)) => allocate(rt, inner.ptr()),
        FREE if matches!(target, Target::New(..)) => free(rt, *inner.cast().get()?),
        _ if SEMAPHORES.contains(&kind) => Err(refuse("a node for an external semaphore")),
        BATCH if rt.abi == Abi::Cuda => Err(refuse("a node for a batch of memory operations")),
        CONDITIONAL if rt.abi == Abi::Cuda => Err(refuse("a conditional node")),
        _ => Err(Error::InvalidValue),
    }
}
