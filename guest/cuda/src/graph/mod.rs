//! The calls on graphs whose structures are CUDA's own.
//!
//! An edge may carry data that lets its second node start early. Every edge here is a full one,
//! which meets that, so the data is dropped and reads back as zeros.

pub mod kernel;

use std::sync::Arc;

use evenbeat_core::graph::Body;
use evenbeat_guest::{Action, Work};
use evenbeat_guest_common::ffi::{Handle, In, Out, Ptr};
use evenbeat_guest_common::graph::node::{self, COPY, FillParams, KERNEL, Target};
use evenbeat_guest_common::graph::{capture, instance};
use evenbeat_guest_common::status::{Error, Result};

use crate::copy::Copy3D;
use crate::runtime::Runtime;

/// The data of as many edges as a captured stream's next node is said to have.
static NO_EDGE_DATA: [u64; 1 << 12] = [0; 1 << 12];

/// `CUDA_GRAPH_INSTANTIATE_PARAMS`.
#[repr(C)]
pub struct InstantiateParams {
    flags: u64,
    upload_stream: Handle,
    bad_node: Handle,
    result: u32,
}

/// `CUgraphExecUpdateResultInfo`.
#[derive(Default)]
#[repr(C)]
pub struct UpdateResult {
    result: u32,
    bad_node: Handle,
    bad_predecessor: Handle,
}

/// A node's description, as each kind of call gives it.
pub enum Description {
    Empty,
    /// Whether it has the fields that CUDA 12 added.
    Kernel(In<kernel::Params>, bool),
    Copy(In<Copy3D>),
    Fill(In<FillParams>),
    Host(In<node::HostParams>),
    Child(Handle),
    Record(Handle),
    Wait(Handle),
    Allocate(Ptr),
    Free(Ptr),
    Any(In<u8>),
}

/// Adds a node, or changes one in a graph or in an instance.
pub fn put(rt: &Runtime, target: Target, description: Description) -> Result {
    target.put(rt, || body(rt, &target, description))
}

pub fn get_copy(rt: &Runtime, node: Handle, params: Out<Copy3D>) -> Result {
    let work = rt.work(node)?;
    let &Action::Copy(to, from) = work.action() else { return Err(Error::InvalidValue) };
    params.set(work.note_as().copied().unwrap_or_else(|| Copy3D::between(rt, to, from)))
}

pub fn get_fill(rt: &Runtime, node: Handle, params: Out<FillParams>) -> Result {
    params.set(node::fill_params(rt, node)?)
}

/// Takes the data of some new edges. Any but the default lets a kernel start early, and none does here.
pub fn note_edge_data(rt: &Runtime, data: In<[u8; 8]>, count: usize) {
    if count > 0 && data.array(count).is_ok_and(|all| all.iter().any(|it| *it != [0; 8])) {
        rt.process.launches().note_dependants_in_graphs();
    }
}

/// Lets `list` give some nodes or edges, and gives the data of as many.
pub fn with_edge_data(
    data: Out<u64>,
    count: Option<&mut usize>,
    list: impl FnOnce(Option<&mut usize>) -> Result,
) -> Result {
    let count = count.ok_or(Error::InvalidValue)?;
    list(Some(count))?;
    (0..*count).filter(|_| !data.is_null()).try_for_each(|at| data.set_at(at, 0))
}

pub fn get_capture_info(
    rt: &'static Runtime,
    stream: Handle,
    (status, id): (Out<u32>, Out<u64>),
    graph: Out<Handle>,
    [frontier, data]: [Out<Ptr>; 2],
    count: Out<usize>,
) -> Result {
    capture::get_capture_info(rt, stream, status, id, graph, frontier, count)?;
    if !data.is_null() {
        let info = rt.process.captures().info(rt.stream(stream)?)?;
        let fits = info.is_none_or(|info| info.frontier.len() <= NO_EDGE_DATA.len());
        data.set(if fits { Ptr::of(&NO_EDGE_DATA) } else { Ptr::NULL })?;
    }
    Ok(())
}

pub fn instantiate_with_params(
    rt: &'static Runtime,
    instance: Out<Handle>,
    graph: Handle,
    params: Option<&mut InstantiateParams>,
) -> Result {
    let params = params.ok_or(Error::InvalidValue)?;
    let made =
        instance::instantiate_and_upload(rt, instance, graph, params.flags, params.upload_stream);
    params.bad_node = Handle::NULL;
    params.result = made.is_err().into();
    made
}

pub fn update(rt: &Runtime, instance: Handle, graph: Handle, info: Out<UpdateResult>) -> Result {
    let mut found = UpdateResult::default();
    let bad_node = Ptr::of(&raw mut found.bad_node);
    let result = Ptr::of(&raw mut found.result);
    let updated = info
        .check()
        .and_then(|()| instance::update(rt, instance, graph, Out::at(bad_node), Out::at(result)));
    info.set(found).and(updated)
}

fn body(rt: &Runtime, target: &Target, description: Description) -> Result<Body<Work>> {
    match description {
        Description::Empty => Ok(Body::Empty),
        Description::Kernel(params, is_whole) => {
            kernel::work(rt, target, &params, is_whole).map(Body::Work)
        }
        Description::Copy(copy) => {
            let copy = *copy.get()?;
            Ok(Body::Work(node::copy_between(rt, copy.ends(rt))?.with_note(Arc::new(copy))))
        }
        Description::Fill(params) => node::fill(rt, params.get()?),
        Description::Host(params) => node::host(params.get()?),
        Description::Child(graph) => evenbeat_guest_common::graph::graph_id(graph).map(Body::Child),
        Description::Record(event) => node::event_body(rt, node::RECORD, event),
        Description::Wait(event) => node::event_body(rt, node::WAIT, event),
        Description::Allocate(params) => node::allocate(rt, params),
        Description::Free(ptr) => node::free(rt, ptr),
        Description::Any(params) => node::any(rt, target, &params, |kind, inner| {
            let description = match kind {
                KERNEL => Description::Kernel(inner.cast(), true),
                COPY => Description::Copy(inner.cast()),
                _ => Description::Fill(inner.cast()),
            };
            body(rt, target, description)
        }),
    }
}
