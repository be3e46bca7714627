//! The nodes that launch kernels.

use std::sync::Arc;

use evenbeat_core::graph::Body;
use evenbeat_guest::{Action, Grid, Work, lock};
use evenbeat_guest_common::arguments::mention_printf;
use evenbeat_guest_common::ffi::{Dim3, Handle, In, Out, Ptr, require};
use evenbeat_guest_common::graph::node::Target;
use evenbeat_guest_common::graph::node_id;
use evenbeat_guest_common::status::{Error, Result, Status};

use crate::calls::launch::pack;
use crate::entry::api;
use crate::runtime::Runtime;

const WINDOW: u32 = 1;
const COOPERATIVE: u32 = 2;
const PRIORITY: u32 = 8;

/// `hipKernelNodeParams`.
#[repr(C)]
pub struct KernelParams {
    block: Dim3,
    extra: In<In<u8>>,
    /// A `__global__` function, or a `hipFunction_t`.
    function: Ptr,
    blocks: Dim3,
    params: In<In<u8>>,
    shared: u32,
}

/// The attributes that are hints. They are kept for the program to read back.
#[derive(Clone, Copy, Default)]
struct Hints {
    window: Window,
    priority: i32,
}

/// `hipAccessPolicyWindow`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Window {
    base: Ptr,
    on_hit: u32,
    hit_ratio: f32,
    on_miss: u32,
    len: u64,
}

/// A node that exists keeps its GPU and its attributes.
pub fn kernel_work(rt: &Runtime, target: &Target, params: &KernelParams) -> Result<Work> {
    let old = target.work(rt);
    let (gpu, cooperative) = match old.as_ref().map(Work::action) {
        Some(Action::Launch(kernel, grid, _)) => (kernel.gpu(), grid.cooperative),
        _ => (rt.current(), false),
    };
    let function = rt.function_to_launch(gpu, params.function)?;
    let Dim3(blocks) = params.blocks;
    let Dim3(block) = params.block;
    let kernel = &function.kernel;
    let grid = Grid { blocks, block, shared_bytes: params.shared, cooperative, ..Grid::default() };
    let mut work = rt.process.launches().launch_work(
        kernel,
        grid,
        &pack(kernel.info(), &params.params, &params.extra)?,
    )?;
    work.note = old.and_then(|old| old.note);
    mention_printf(kernel);
    Ok(work)
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphKernelNodeGetParams(node: Handle, params: Out<KernelParams>) -> Status {
    api(|rt| {
        let work = params.check().and(rt.work(node))?;
        let Action::Launch(kernel, grid, args) = work.action() else {
            return Err(Error::InvalidValue);
        };
        let pointers = rt.lend_arguments(node, kernel, args)?;
        params.set(KernelParams {
            block: Dim3(grid.block),
            extra: In::NULL,
            function: lock(&rt.modules).name_of(kernel),
            blocks: Dim3(grid.blocks),
            params: In::at(pointers),
            shared: grid.shared_bytes,
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphKernelNodeGetAttribute(
    node: Handle,
    attribute: u32,
    value: Out<()>,
) -> Status {
    api(|rt| {
        let (cooperative, hints) = attributes(rt, node)?;
        match attribute {
            WINDOW => value.cast().set(hints.window),
            COOPERATIVE => value.cast().set(i32::from(cooperative)),
            PRIORITY => value.cast().set(hints.priority),
            _ => Err(Error::InvalidValue),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphKernelNodeSetAttribute(
    node: Handle,
    attribute: u32,
    value: In<u8>,
) -> Status {
    api(|rt| {
        let (mut cooperative, mut hints) = attributes(rt, node)?;
        match attribute {
            WINDOW => hints.window = *value.cast().get()?,
            COOPERATIVE => cooperative = *value.cast::<i32>().get()? != 0,
            PRIORITY => hints.priority = *value.cast().get()?,
            _ => return Err(Error::InvalidValue),
        }
        // The third kind of access, which persists, is only for hits.
        let Window { on_hit, hit_ratio, on_miss, len, .. } = hints.window;
        require(on_hit <= 2 && on_miss <= 1 && (0.0..=1.0).contains(&hit_ratio) && len == 0)?;
        set_attributes(rt, node, (cooperative, hints))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphKernelNodeCopyAttributes(from: Handle, to: Handle) -> Status {
    api(|rt| set_attributes(rt, to, attributes(rt, from)?))
}

fn attributes(rt: &Runtime, node: Handle) -> Result<(bool, Hints)> {
    let work = rt.work(node)?;
    let Action::Launch(_, grid, _) = work.action() else { return Err(Error::InvalidValue) };
    Ok((grid.cooperative, work.note_as().copied().unwrap_or_default()))
}

fn set_attributes(rt: &Runtime, node: Handle, (cooperative, hints): (bool, Hints)) -> Result {
    let old = rt.work(node)?;
    let node = node_id(node)?;
    let Action::Launch(kernel, grid, args) = old.action() else { return Err(Error::InvalidValue) };
    let work = rt.process.launches().launch_work(kernel, Grid { cooperative, ..*grid }, args)?;
    rt.change_graphs(|graphs| graphs.replace(node, Body::Work(work.with_note(Arc::new(hints)))))
}
