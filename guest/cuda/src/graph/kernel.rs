//! The nodes that launch kernels.

use std::collections::BTreeMap;
use std::sync::Arc;

use evenbeat_core::graph::Body;
use evenbeat_guest::{Action, Grid, Kernel, Work};
use evenbeat_guest_common::arguments;
use evenbeat_guest_common::ffi::{Handle, In, Out, Ptr, require};
use evenbeat_guest_common::graph::node::Target;
use evenbeat_guest_common::graph::node_id;
use evenbeat_guest_common::status::{Error, Result};

use crate::launch::{CLUSTER_DIMENSION, COOPERATIVE, Config, Extra, HINTS, LaunchOptions, pack};
use crate::runtime::Runtime;
use crate::state::Value;
use crate::state::function::Function;

/// `CUDA_KERNEL_NODE_PARAMS_v1`. From CUDA 12 on, a [`Rest`] follows it.
#[repr(C)]
pub struct Params {
    function: Handle,
    blocks: [u32; 3],
    block: [u32; 3],
    shared: u32,
    params: arguments::Params,
    extra: Extra,
}

#[repr(C)]
struct Rest {
    /// These two serve if the function is null.
    kernel: Handle,
    context: Handle,
}

/// The attributes that are hints. They are kept for the program to read back.
type Hints = BTreeMap<u32, Value>;

/// A node that exists keeps its attributes.
pub fn work(rt: &Runtime, target: &Target, given: &In<Params>, is_whole: bool) -> Result<Work> {
    let params = given.get()?;
    let function = match params.function.is_null() && is_whole {
        false => rt.function_to_launch(params.function, rt.current())?,
        true => {
            let rest = In::<Rest>::at(Ptr(Ptr::of(params).0 + size_of::<Params>()));
            let &Rest { kernel, context } = rest.get()?;
            rt.function_to_launch(kernel, rt.gpu_of(context)?)?
        }
    };
    let old = target.work(rt);
    let options = match old.as_ref().map(Work::action) {
        Some(Action::Launch(kernel, grid, _)) => options_of(kernel, grid),
        _ => LaunchOptions::default(),
    };
    let config = Config::plain(params.blocks, params.block, params.shared, Handle::NULL);
    let args = pack(function.kernel.info(), &params.params, &params.extra)?;
    let mut work = launch_work(rt, &function, &config, &options, &args)?;
    work.note = old.and_then(|old| old.note);
    Ok(work)
}

pub fn get(rt: &Runtime, node: Handle, params: Out<()>, is_whole: bool) -> Result {
    let work = params.check().and(rt.work(node))?;
    let Action::Launch(kernel, grid, args) = work.action() else { return Err(Error::InvalidValue) };
    let front = Params {
        function: function_of(rt, kernel)?.handle,
        blocks: grid.blocks,
        block: grid.block,
        shared: grid.shared_bytes,
        params: In::at(rt.lend_arguments(node, kernel, args)?),
        extra: In::NULL,
    };
    if !is_whole {
        return params.cast().set(front);
    }
    #[repr(C)]
    struct Whole(Params, Rest);
    params
        .cast()
        .set(Whole(front, Rest { kernel: Handle::NULL, context: rt.context_on(kernel.gpu()) }))
}

pub fn get_attribute(rt: &Runtime, node: Handle, attribute: u32, value: Out<Value>) -> Result {
    let (options, hints) = attributes(rt, node)?;
    let mut found = hints.get(&attribute).copied().unwrap_or_default();
    match attribute {
        COOPERATIVE => found[0] = options.cooperative.into(),
        CLUSTER_DIMENSION => found[..3].copy_from_slice(&options.cluster),
        _ => require(HINTS.contains(&attribute))?,
    }
    value.set(found)
}

pub fn set_attribute(rt: &Runtime, node: Handle, attribute: u32, value: In<Value>) -> Result {
    let (mut options, mut hints) = attributes(rt, node)?;
    options.add(attribute, value.get()?)?;
    match HINTS.contains(&attribute) {
        true => drop(hints.insert(attribute, *value.get()?)),
        false => require([COOPERATIVE, CLUSTER_DIMENSION].contains(&attribute))?,
    }
    set_attributes(rt, node, (options, hints))
}

pub fn copy_attributes(rt: &Runtime, to: Handle, from: Handle) -> Result {
    set_attributes(rt, to, attributes(rt, from)?)
}

fn attributes(rt: &Runtime, node: Handle) -> Result<(LaunchOptions, Hints)> {
    let work = rt.work(node)?;
    let Action::Launch(kernel, grid, _) = work.action() else { return Err(Error::InvalidValue) };
    Ok((options_of(kernel, grid), work.note_as().cloned().unwrap_or_default()))
}

fn set_attributes(rt: &Runtime, node: Handle, (options, hints): (LaunchOptions, Hints)) -> Result {
    let old = rt.work(node)?;
    let node = node_id(node)?;
    let Action::Launch(kernel, grid, args) = old.action() else { return Err(Error::InvalidValue) };
    let config = Config::plain(grid.blocks, grid.block, grid.shared_bytes, Handle::NULL);
    let work = launch_work(rt, &*function_of(rt, kernel)?, &config, &options, args)?;
    rt.change_graphs(|graphs| graphs.replace(node, Body::Work(work.with_note(Arc::new(hints)))))
}

fn launch_work(
    rt: &Runtime,
    function: &Function,
    config: &Config,
    options: &LaunchOptions,
    args: &[u8],
) -> Result<Work> {
    let grid = function.grid(config, options)?;
    rt.process
        .launches()
        .launch_work(&function.kernel, grid, args)
        .map_err(|error| function.error_code(rt, grid, error))
}

/// A cluster that the kernel was built for is no option of the node's.
fn options_of(kernel: &Kernel, grid: &Grid) -> LaunchOptions {
    let mut options = LaunchOptions::default();
    options.cooperative = grid.cooperative;
    if grid.cluster != kernel.info().nvidia.cluster {
        options.cluster = grid.cluster.map(u32::from);
    }
    options
}

fn function_of(rt: &Runtime, kernel: &Kernel) -> Result<Arc<Function>> {
    let found = rt.code().functions.values().find(|function| function.kernel == *kernel).cloned();
    found.ok_or(Error::InvalidHandle)
}
