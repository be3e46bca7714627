//! Adding a node, changing one in a graph or in an instance, and reading one back.

use std::sync::Arc;

use evenbeat_core::device::Region;
use evenbeat_core::graph::Body;
use evenbeat_guest::{Action, Work};
use evenbeat_guest_common::ffi::{Handle, In, Out, Ptr, require};
use evenbeat_guest_common::graph::graph_id;
use evenbeat_guest_common::graph::node::Target;
use evenbeat_guest_common::graph::node::{
    self, COPY, FillParams, HostParams, KERNEL, RECORD, WAIT, allocate, copy_between, event_body,
    free, host,
};
use evenbeat_guest_common::status::{Error, Result, Status};

use super::kernel::{KernelParams, kernel_work};
use crate::calls::copy::{CopyKind, check_direction, direction_of, symbol_ends};
use crate::calls::strided::{Copy3D, driver_3d};
use crate::entry::api;
use crate::runtime::Runtime;

/// `hipMemsetParams`.
#[derive(Clone, Copy)]
#[repr(C)]
struct MemsetParams {
    to: Ptr,
    element: u32,
    height: u64,
    pitch: u64,
    value: u32,
    width: u64,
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
                let $rt = rt;
                let $target = &target;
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
        copy_1d(rt, symbol_ends(rt, [to, from], len, offset, kind, CopyKind::HostToDevice)?, len, kind);
    hipGraphAddMemcpyNodeFromSymbol, hipGraphMemcpyNodeSetParamsFromSymbol,
    hipGraphExecMemcpyNodeSetParamsFromSymbol
        (to: Ptr, from: Ptr, len: u64, offset: u64, kind: u32) = |rt, _|
        copy_1d(rt, symbol_ends(rt, [to, from], len, offset, kind, CopyKind::DeviceToHost)?, len, kind);
    hipGraphAddMemsetNode, hipGraphMemsetNodeSetParams, hipGraphExecMemsetNodeSetParams
        (params: In<MemsetParams>) = |rt, _| fill(rt, params.get()?);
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
                .unwrap_or_else(|| Copy3D::between(to, from, direction_of(rt, to, from) as u32)),
        )
    })
}

fn copy_3d(rt: &Runtime, copy: &Copy3D) -> Result<Body<Work>> {
    Ok(Body::Work(copy_between(rt, copy.ends(rt)?)?.with_note(Arc::new(*copy))))
}

fn copy_1d(rt: &Runtime, [to, from]: [Ptr; 2], len: u64, kind: u32) -> Result<Body<Work>> {
    check_direction(rt, to, from, CopyKind::from_number(kind)?)?;
    let to = Region::linear(to.addr()?, len);
    let from = Region::linear(from.addr()?, len);
    require(len > 0)?;
    // SAFETY: the program keeps a node's memory for as long as it launches the node.
    let work = unsafe { rt.process.copies().copy_work(to, from) }?;
    Ok(Body::Work(work.with_note(Arc::new(Copy3D::between(to, from, kind)))))
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphMemsetNodeGetParams(node: Handle, params: Out<MemsetParams>) -> Status {
    api(|rt| {
        let FillParams { to, pitch, value, element, width, height } = node::fill_params(rt, node)?;
        params.set(MemsetParams { to, element, height, pitch, value, width })
    })
}

fn fill(rt: &Runtime, params: &MemsetParams) -> Result<Body<Work>> {
    let &MemsetParams { to, element, height, pitch, value, width } = params;
    node::fill(rt, &FillParams { to, pitch, value, element, width, height })
}

fn any(rt: &Runtime, target: &Target, params: &In<u8>) -> Result<Body<Work>> {
    node::any(rt, target, params, |kind, inner| match kind {
        KERNEL => kernel_work(rt, target, inner.cast().get()?).map(Body::Work),
        COPY => copy_3d(rt, inner.cast().get()?),
        _ => fill(rt, inner.cast().get()?),
    })
}
