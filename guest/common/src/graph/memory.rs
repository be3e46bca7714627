//! The nodes that allocate and free, and the counts of their memory.

use std::sync::Arc;

use evenbeat_guest::{Action, Work};

use crate::ffi::{Access, Handle, In, Location, Out, Ptr, require, require_or};
use crate::runtime::Runtime;
use crate::status::{Error, Result};

const PINNED: u32 = 1;
const USED_HIGH: u32 = 1;
const RESERVED_HIGH: u32 = 3;

/// `hipMemAllocNodeParams` and `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AllocateParams {
    kind: u32,
    shareable_as: u32,
    location: Location,
    rest_of_pool: [u64; 9],
    accesses: Ptr,
    access_count: usize,
    len: u64,
    ptr: Ptr,
}

/// It gives the address in `params`.
pub fn allocate_work(rt: &Runtime, params: &mut AllocateParams) -> Result<Work> {
    let device = params.location.device()?;
    let gpu = rt.gpu(device).or(Err(Error::InvalidValue))?;
    require(params.kind == PINNED && params.shareable_as == 0 && params.len > 0)?;
    if params.access_count > 0 {
        require(params.access_count <= rt.gpus().count())?;
        for access in In::<Access>::at(params.accesses).array(params.access_count)? {
            require(access.flags <= Access::READ_WRITE)?;
            require_or(
                access.location.device()? == device || access.flags == 0,
                Error::InvalidDevice,
            )?;
        }
    }
    let (work, addr) = rt.process.graph_memory().allocate_work(gpu, params.len)?;
    params.ptr = addr.into();
    Ok(work.with_note(Arc::new(*params)))
}

pub fn mem_alloc_node_get_params(
    rt: &Runtime,
    node: Handle,
    params: Out<AllocateParams>,
) -> Result {
    let work = rt.work(node)?;
    let Action::Allocate(memory) = work.action() else { return Err(Error::InvalidValue) };
    params.set(work.note_as().copied().unwrap_or(AllocateParams {
        kind: PINNED,
        shareable_as: 0,
        location: Location { kind: 1, device: rt.ordinal(memory.gpu) },
        rest_of_pool: [0; 9],
        accesses: Ptr::NULL,
        access_count: 0,
        len: memory.extent.len,
        ptr: memory.extent.addr.into(),
    }))
}

pub fn mem_free_node_get_params(rt: &Runtime, node: Handle, ptr: Out<Ptr>) -> Result {
    match rt.work(node)?.action() {
        Action::Free(memory) => ptr.set(memory.extent.addr.into()),
        _ => Err(Error::InvalidValue),
    }
}

pub fn device_get_graph_mem_attribute(
    rt: &Runtime,
    device: i32,
    attribute: u32,
    value: Out<u64>,
) -> Result {
    let all = rt
        .process
        .graph_memory()
        .usage(rt.gpu(device)?, |it| [it.used, it.used_high, it.reserved, it.reserved_high]);
    value.set(*all.get(attribute as usize).ok_or(Error::InvalidValue)?)
}

pub fn device_set_graph_mem_attribute(
    rt: &Runtime,
    device: i32,
    attribute: u32,
    value: In<u64>,
) -> Result {
    let gpu = rt.gpu(device)?;
    require(*value.get()? == 0 && [USED_HIGH, RESERVED_HIGH].contains(&attribute))?;
    rt.process.graph_memory().usage(gpu, |counts| {
        *if attribute == USED_HIGH { &mut counts.used_high } else { &mut counts.reserved_high } = 0;
    });
    Ok(())
}

pub fn device_graph_mem_trim(rt: &Runtime, device: i32) -> Result {
    rt.gpu(device).and_then(|_| Ok(rt.process.graph_memory().free_unused()?))
}
