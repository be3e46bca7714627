//! Launches.

use evenbeat_core::device::{BadLaunch, KernelInfo};
use evenbeat_guest::{Args, Error as Guest, Grid};
use evenbeat_guest_common::arguments::{self, Params, mention_printf};
use evenbeat_guest_common::entry::refuse_call;
use evenbeat_guest_common::event;
use evenbeat_guest_common::ffi::{Handle, In, Ptr, require, require_or};
use evenbeat_guest_common::status::{Error, Result};

use crate::runtime::Runtime;
use crate::state::Value;
use crate::state::function::Function;

/// The blocks that a cluster may have unless its kernel allows more.
pub const PORTABLE_CLUSTER: u32 = 8;

pub const COOPERATIVE: u32 = 2;
pub const CLUSTER_DIMENSION: u32 = 4;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
const PROGRAMMATIC_EVENT: u32 = 7;
const LAUNCH_COMPLETION_EVENT: u32 = 12;
const DEVICE_UPDATABLE_KERNEL_NODE: u32 = 13;
/// The attributes that allow or suggest something, and so are met by a plain launch: cache
/// policies, scheduling, priority, overlap with the kernel before, and domains of fences.
pub const HINTS: [u32; 11] = [0, 1, 3, 5, 6, 8, 9, 10, 11, 14, 16];

/// Tags and their values, which name one buffer with all the arguments.
pub type Extra = In<In<u8>>;

/// `CUlaunchConfig`.
#[repr(C)]
pub struct Config {
    pub blocks: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    stream: Handle,
    attributes: In<Attribute>,
    attribute_count: u32,
}

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
struct Attribute {
    id: [u32; 2],
    value: Value,
}

/// What a launch's attributes ask for.
#[derive(Clone, Copy, Default)]
pub struct LaunchOptions {
    pub cooperative: bool,
    pub cluster: [u32; 3],
    /// It may start before the kernel ahead has ended, and here starts after that.
    is_dependant: bool,
    /// They may happen before the kernel's end, and here happen at it.
    events: [Handle; 2],
}

impl Config {
    pub fn plain(blocks: [u32; 3], block: [u32; 3], shared: u32, stream: Handle) -> Self {
        Self { blocks, block, shared, stream, attributes: In::NULL, attribute_count: 0 }
    }

    pub fn options(&self) -> Result<LaunchOptions> {
        let mut options = LaunchOptions::default();
        let count = self.attribute_count as usize;
        for Attribute { id: [id, _], value } in
            if count == 0 { &[] } else { self.attributes.array(count)? }
        {
            options.add(*id, value)?;
        }
        Ok(options)
    }
}

impl LaunchOptions {
    pub fn add(&mut self, id: u32, &[first, second, third, ..]: &Value) -> Result {
        let event = Handle(u64::from(second) << 32 | u64::from(first));
        match id {
            COOPERATIVE => self.cooperative = first != 0,
            CLUSTER_DIMENSION => self.cluster = [first, second, third],
            PROGRAMMATIC_STREAM_SERIALIZATION => self.is_dependant = first != 0,
            PROGRAMMATIC_EVENT => self.events[0] = event,
            LAUNCH_COMPLETION_EVENT => self.events[1] = event,
            DEVICE_UPDATABLE_KERNEL_NODE if first != 0 => {
                return Err(refuse_call("for a node that kernels update"));
            }
            _ => require(id == DEVICE_UPDATABLE_KERNEL_NODE || HINTS.contains(&id))?,
        }
        Ok(())
    }
}

impl Function {
    /// The cluster of a launch. Zeros request none.
    pub fn cluster(&self, requested: [u32; 3]) -> Result<[u8; 3]> {
        let settings = self.settings();
        let required = settings.cluster.map(u32::from);
        let cluster = if requested == [0; 3] { required } else { requested };
        let size = cluster.iter().fold(1, |all: u32, &side| all.saturating_mul(side));
        let most = if settings.allows_large_clusters { u8::MAX.into() } else { PORTABLE_CLUSTER };
        let is_allowed = [[0; 3], cluster].contains(&required)
            && (cluster == [0; 3] || (1..=most).contains(&size));
        require_or(is_allowed, Error::InvalidClusterSize).map(|()| cluster.map(|side| side as u8))
    }

    pub fn grid(&self, config: &Config, options: &LaunchOptions) -> Result<Grid> {
        require(config.shared <= self.settings().most_shared_bytes)?;
        mention_printf(&self.kernel);
        Ok(Grid {
            blocks: config.blocks,
            block: config.block,
            short_by: [0; 3],
            cluster: self.cluster(options.cluster)?,
            shared_bytes: config.shared,
            cooperative: options.cooperative,
        })
    }

    /// The code for a launch that failed.
    pub fn error_code(&self, rt: &Runtime, grid: Grid, error: Guest) -> Error {
        let threads: u64 =
            grid.block.iter().fold(1, |all: u64, &side| all.saturating_mul(side.into()));
        match error {
            Guest::Launch(BadLaunch::Bounds)
                if threads > rt.process.launches().resident_threads(&self.kernel).into() =>
            {
                Error::LaunchOutOfResources
            }
            Guest::Launch(BadLaunch::Bounds) => Error::InvalidValue,
            other => other.into(),
        }
    }
}

pub fn plain(
    rt: &'static Runtime,
    function: Handle,
    config: Config,
    params: Params,
    extra: Extra,
) -> Result {
    launch(rt, function, &config, LaunchOptions::default(), &params, &extra)
}

pub fn cooperative(
    rt: &'static Runtime,
    function: Handle,
    config: Config,
    params: Params,
) -> Result {
    let options = LaunchOptions { cooperative: true, ..LaunchOptions::default() };
    launch(rt, function, &config, options, &params, &In::NULL)
}

pub fn with_attributes(
    rt: &'static Runtime,
    config: In<Config>,
    function: Handle,
    params: Params,
    extra: Extra,
) -> Result {
    let config = config.get()?;
    launch(rt, function, config, config.options()?, &params, &extra)
}

pub fn pack(kernel: &KernelInfo, params: &Params, extra: &Extra) -> Result<Args> {
    const END: Ptr = Ptr(0);
    const BUFFER: Ptr = Ptr(1);
    const SIZE: Ptr = Ptr(2);
    let mut buffer = None;
    let mut size = None;
    let mut at = 0;
    while !extra.is_null() && extra.array(at + 1)?[at].ptr() != END {
        match &extra.array(at + 2)?[at..] {
            [tag, value] if tag.ptr() == BUFFER && buffer.is_none() => buffer = Some(value),
            [tag, value] if tag.ptr() == SIZE && size.is_none() => {
                size = Some(*value.cast::<usize>().get()?)
            }
            _ => return Err(Error::InvalidValue),
        }
        at += 2;
    }
    let Some((buffer, size)) = buffer.zip(size) else {
        return arguments::pack(kernel, params, None);
    };
    require(params.is_null())?;
    // The buffer may leave out padding at its end, or have more.
    let given = buffer.array(size.min(kernel.argument_bytes()))?;
    let mut args = Args::zeroed(kernel.argument_bytes());
    args[..given.len()].copy_from_slice(given);
    Ok(args)
}

fn launch(
    rt: &'static Runtime,
    function: Handle,
    config: &Config,
    options: LaunchOptions,
    params: &Params,
    extra: &Extra,
) -> Result {
    let stream = rt.stream(config.stream)?;
    let function = rt.function_to_launch(function, stream.gpu())?;
    let grid = function.grid(config, &options)?;
    let args = pack(function.kernel.info(), params, extra)?;
    rt.enforce_access()?;
    if options.is_dependant {
        rt.process.launches().note_dependants(stream)?;
    }
    let launched = rt.process.launches().launch(stream, &function.kernel, grid, args);
    launched.map_err(|error| function.error_code(rt, grid, error))?;
    let mut events = options.events.into_iter().filter(|event| !event.is_null());
    events.try_for_each(|event| {
        rt.process.launches().note_dependants(stream)?;
        event::record_with_flags(rt, event, config.stream, 0)
    })
}
