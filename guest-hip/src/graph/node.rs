//! Adding a node, changing one in a graph or in an instance, and reading one back.

use std::sync::Arc;

use evenbeat_core::device::Region;
use evenbeat_core::graph::Body;
use evenbeat_guest::{Action, Work};

use super::kernel::{KernelParams, kernel_work};
use super::memory::{AllocateParams, allocate_work};
use super::{graph_handle, graph_id, node_handle, node_id, node_ids};
use crate::copy::{Way, symbol_ends};
use crate::entry::{api, refuse};
use crate::event::event_id;
use crate::ffi::{Handle, In, Out, Ptr, require};
use crate::runtime::Runtime;
use crate::status::{Error, Result, Status};
use crate::stream::HostFunction;
use crate::strided::{Copy3D, Ends, driver_3d};

/// `hipGraphNodeType`.
pub const KERNEL: u32 = 0;
pub const COPY: u32 = 1;
pub const FILL: u32 = 2;
pub const HOST: u32 = 3;
pub const CHILD: u32 = 4;
pub const EMPTY: u32 = 5;
pub const WAIT: u32 = 6;
pub const RECORD: u32 = 7;
const SEMAPHORES: [u32; 2] = [8, 9];
pub const ALLOCATE: u32 = 10;
pub const FREE: u32 = 11;

/// `hipMemsetParams`.
#[derive(Clone, Copy)]
#[repr(C)]
struct FillParams {
    to: Ptr,
    element: u32,
    height: u64,
    pitch: u64,
    value: u32,
    width: u64,
}

/// `hipHostNodeParams`.
#[derive(Clone, Copy)]
#[repr(C)]
struct HostParams {
    function: HostFunction,
    data: Ptr,
}

/// `hipGraphNodeParams`, up to the start of its union.
#[repr(C)]
struct AnyParams {
    kind: u32,
    reserved: [u32; 3],
    union: [u64; 0],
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
    fn put(&self, rt: &Runtime, make: impl FnOnce() -> Result<Body<Work>>) -> Result {
        match *self {
            Self::New(ref out, graph, ref before, count) => {
                let (graph, before) = (out.check().and(graph_id(graph))?, node_ids(before, count)?);
                rt.process.graphs().check_members(graph, before.iter().copied())?;
                let body = make()?;
                out.set(node_handle(rt.process.graphs().add(graph, &before, body)?))
            }
            Self::Node(node) => {
                let (old, new, node) = (rt.body(node)?, make()?, node_id(node)?);
                require(match (&old, &new) {
                    (Body::Work(old), Body::Work(new)) => old.is_like(new),
                    _ => std::mem::discriminant(&old) == std::mem::discriminant(&new),
                })?;
                rt.discarding(|graphs| graphs.replace(node, new))
            }
            Self::InInstance(instance, node) => {
                let (node, new) = (rt.live_node(node)?, make()?);
                rt.with_instance(instance, |instance| match new {
                    Body::Work(work) => Ok(rt.process.set_work(instance, node, work)?),
                    Body::Child(graph) => Ok(rt.process.update_child(instance, node, graph)?),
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

/// For each way to describe a node: the call that adds one, those that change one in a graph and in
/// an instance, and the body that their last arguments give.
macro_rules! nodes {
    ($(
        $add:ident, $set:tt, $set_in_instance:tt $args:tt =
            |$rt:pat_param, $target:pat_param| $body:expr;
    )*) => {$(
        nodes!(@ $add(out: Out<Handle>, graph: Handle, before: In<Handle>, count: usize) $args
            Target::New(out, graph, before, count), $rt, $target, $body);
        nodes!(@ $set(node: Handle) $args Target::Node(node), $rt, $target, $body);
        nodes!(@ $set_in_instance(instance: Handle, node: Handle) $args
            Target::InInstance(instance, node), $rt, $target, $body);
    )*};
    (@ _ $($rest:tt)*) => {};
    (@ $name:ident($($first:ident: $first_type:ty),*) ($($arg:ident: $type:ty),*)
        $make_target:expr, $rt:pat, $target:pat, $body:expr
    ) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($first: $first_type,)* $($arg: $type),*) -> Status {
            let target = $make_target;
            api(|rt| {
                let ($rt, $target) = (rt, &target);
                target.put(rt, || $body)
            })
        }
    };
}

nodes! {
    hipGraphAddEmptyNode, _, _ () = |_, _| Ok(Body::Empty);
    hipGraphAddKernelNode, hipGraphKernelNodeSetParams, hipGraphExecKernelNodeSetParams
        (params: In<KernelParams>) = |rt, target|
        kernel_work(rt, target, params.get()?).map(Body::Work);
    hipGraphAddMemcpyNode, hipGraphMemcpyNodeSetParams, hipGraphExecMemcpyNodeSetParams
        (copy: In<Copy3D>) = |rt, _| copy_3d(rt, copy.get()?);
    hipDrvGraphAddMemcpyNode, hipDrvGraphMemcpyNodeSetParams, hipDrvGraphExecMemcpyNodeSetParams
        (copy: In<u8>) = |rt, _| copy_between(rt, driver_3d(&copy)?).map(Body::Work);
    hipGraphAddMemcpyNode1D, hipGraphMemcpyNodeSetParams1D, hipGraphExecMemcpyNodeSetParams1D
        (to: Ptr, from: Ptr, len: u64, kind: u32) = |rt, _| copy_1d(rt, [to, from], len, kind);
    hipGraphAddMemcpyNodeToSymbol, hipGraphMemcpyNodeSetParamsToSymbol,
    hipGraphExecMemcpyNodeSetParamsToSymbol
        (to: Ptr, from: Ptr, len: u64, offset: u64, kind: u32) = |rt, _|
        copy_1d(rt, symbol_ends(rt, [to, from], len, offset, kind, Way::HostToDevice)?, len, kind);
    hipGraphAddMemcpyNodeFromSymbol, hipGraphMemcpyNodeSetParamsFromSymbol,
    hipGraphExecMemcpyNodeSetParamsFromSymbol
        (to: Ptr, from: Ptr, len: u64, offset: u64, kind: u32) = |rt, _|
        copy_1d(rt, symbol_ends(rt, [to, from], len, offset, kind, Way::DeviceToHost)?, len, kind);
    hipGraphAddMemsetNode, hipGraphMemsetNodeSetParams, hipGraphExecMemsetNodeSetParams
        (params: In<FillParams>) = |rt, _| fill(rt, params.get()?);
    hipGraphAddHostNode, hipGraphHostNodeSetParams, hipGraphExecHostNodeSetParams
        (params: In<HostParams>) = |_, _| host(params.get()?);
    hipGraphAddChildGraphNode, _, hipGraphExecChildGraphNodeSetParams
        (child: Handle) = |_, _| graph_id(child).map(Body::Child);
    hipGraphAddEventRecordNode, hipGraphEventRecordNodeSetEvent, hipGraphExecEventRecordNodeSetEvent
        (event: Handle) = |rt, _| event_body(rt, RECORD, event);
    hipGraphAddEventWaitNode, hipGraphEventWaitNodeSetEvent, hipGraphExecEventWaitNodeSetEvent
        (event: Handle) = |rt, _| event_body(rt, WAIT, event);
    hipGraphAddMemAllocNode, _, _ (params: Ptr) = |rt, _| allocate(rt, params);
    hipGraphAddMemFreeNode, _, _ (ptr: Ptr) = |rt, _| free(rt, ptr);
    hipDrvGraphAddMemFreeNode, _, _ (ptr: Ptr) = |rt, _| free(rt, ptr);
    hipGraphAddNode, hipGraphNodeSetParams, hipGraphExecNodeSetParams
        (params: In<u8>) = |rt, target| any(rt, target, &params);
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphMemcpyNodeGetParams(node: Handle, params: Out<Copy3D>) -> Status {
    api(|rt| {
        let work = rt.work(node)?;
        let &Action::Copy(to, from) = work.action() else { return Err(Error::InvalidValue) };
        params.set(
            work.note_as()
                .copied()
                .unwrap_or_else(|| Copy3D::between(to, from, rt.way_of(to, from) as u32)),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphMemsetNodeGetParams(node: Handle, params: Out<FillParams>) -> Status {
    api(|rt| {
        let work = rt.work(node)?;
        let &Action::Fill(to, pattern) = work.action() else { return Err(Error::InvalidValue) };
        let element =
            [1, 2].into_iter().find(|&len| pattern[..4 - len] == pattern[len..]).unwrap_or(4);
        params.set(work.note_as().copied().unwrap_or(FillParams {
            to: to.addr.into(),
            element: element as u32,
            height: to.height * to.depth,
            pitch: to.row_pitch,
            value: u32::from_le_bytes(pattern) >> (32 - 8 * element),
            width: to.width / element as u64,
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphHostNodeGetParams(node: Handle, params: Out<HostParams>) -> Status {
    api(|rt| params.set(*rt.work(node)?.note_as().ok_or(Error::InvalidValue)?))
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphChildGraphNodeGetGraph(node: Handle, graph: Out<Handle>) -> Status {
    api(|rt| match rt.body(node)? {
        Body::Child(child) => graph.set(graph_handle(child)),
        _ => Err(Error::InvalidValue),
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphEventRecordNodeGetEvent(node: Handle, event: Out<Handle>) -> Status {
    api(|rt| event.set(event_of(&rt.work(node)?, |action| matches!(action, Action::Record(_)))?))
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphEventWaitNodeGetEvent(node: Handle, event: Out<Handle>) -> Status {
    api(|rt| event.set(event_of(&rt.work(node)?, |action| matches!(action, Action::Wait(_)))?))
}

/// The work of a host function.
pub fn host_work(call: extern "C" fn(Ptr), data: Ptr) -> Work {
    Work::call(Arc::new(move || call(data)))
        .with_note(Arc::new(HostParams { function: Some(call), data }))
}

fn host(params: &HostParams) -> Result<Body<Work>> {
    Ok(Body::Work(host_work(params.function.ok_or(Error::InvalidValue)?, params.data)))
}

fn copy_3d(rt: &Runtime, copy: &Copy3D) -> Result<Body<Work>> {
    Ok(Body::Work(copy_between(rt, copy.ends(rt)?)?.with_note(Arc::new(*copy))))
}

fn copy_between(rt: &Runtime, ends: Ends) -> Result<Work> {
    let [to, from] = ends.regions(rt)?.unwrap_or([Region::linear(Default::default(), 0); 2]);
    // SAFETY: HIP has the program keep a node's memory for as long as it launches the node.
    Ok(unsafe { rt.process.copy_work(to, from) }?)
}

fn copy_1d(rt: &Runtime, [to, from]: [Ptr; 2], len: u64, kind: u32) -> Result<Body<Work>> {
    rt.check_way(to, from, Way::from_number(kind)?)?;
    let (to, from) = (Region::linear(to.addr()?, len), Region::linear(from.addr()?, len));
    require(len > 0)?;
    // SAFETY: as in `copy_between`.
    let work = unsafe { rt.process.copy_work(to, from) }?;
    Ok(Body::Work(work.with_note(Arc::new(Copy3D::between(to, from, kind)))))
}

fn fill(rt: &Runtime, params: &FillParams) -> Result<Body<Work>> {
    let &FillParams { to, element, height, pitch, value, width } = params;
    require([1, 2, 4].contains(&element) && width > 0 && height > 0)?;
    let row = Region::linear(to.addr()?, width.saturating_mul(element.into()));
    let to = if height == 1 { row } else { Region { height, row_pitch: pitch, ..row } };
    let pattern = std::array::from_fn(|at| value.to_le_bytes()[at % element as usize]);
    Ok(Body::Work(rt.process.fill_work(to, pattern)?.with_note(Arc::new(*params))))
}

fn event_body(rt: &Runtime, kind: u32, event: Handle) -> Result<Body<Work>> {
    let id = event_id(event).or(Err(Error::InvalidValue))?;
    let work = if kind == RECORD { rt.process.record_work(id) } else { rt.process.wait_work(id) };
    Ok(Body::Work(work.or(Err(Error::InvalidValue))?.with_note(Arc::new(event))))
}

fn event_of(work: &Work, is_meant: fn(&Action) -> bool) -> Result<Handle> {
    work.note_as().copied().filter(|_| is_meant(work.action())).ok_or(Error::InvalidValue)
}

fn allocate(rt: &Runtime, params: Ptr) -> Result<Body<Work>> {
    // SAFETY: HIP has the program pass null, or a structure for the call to read and fill in.
    let params = unsafe { params.raw::<AllocateParams>().as_mut() }.ok_or(Error::InvalidValue)?;
    allocate_work(rt, params).map(Body::Work)
}

fn free(rt: &Runtime, ptr: Ptr) -> Result<Body<Work>> {
    Ok(Body::Work(rt.process.free_work(ptr.addr()?)?))
}

fn any(rt: &Runtime, target: &Target, params: &In<u8>) -> Result<Body<Work>> {
    let kind = params.cast::<AnyParams>().get()?.kind;
    let inner = params.skip(size_of::<AnyParams>());
    match kind {
        KERNEL => kernel_work(rt, target, inner.cast().get()?).map(Body::Work),
        // Flags and reserved words come first.
        COPY => copy_3d(rt, inner.skip(16).cast().get()?),
        FILL => fill(rt, inner.cast().get()?),
        HOST => host(inner.cast().get()?),
        CHILD => graph_id(*inner.cast().get()?).map(Body::Child),
        EMPTY => Ok(Body::Empty),
        WAIT | RECORD => event_body(rt, kind, *inner.cast().get()?),
        ALLOCATE if matches!(target, Target::New(..)) => allocate(rt, inner.ptr()),
        FREE if matches!(target, Target::New(..)) => free(rt, *inner.cast().get()?),
        _ if SEMAPHORES.contains(&kind) => Err(refuse("a node for an external semaphore")),
        _ => Err(Error::InvalidValue),
    }
}
