//! How much of a kernel the GPU holds at once, worked out on the client.

use evenbeat_guest_common::ffi::{Handle, In, Out, require, require_or};
use evenbeat_guest_common::status::{Error, Result};

use crate::launch::{Config, PORTABLE_CLUSTER};
use crate::runtime::Runtime;
use crate::state::function::Function;

/// The most that a GPU is said to allow, though a few of its clusters may be larger.
const LARGEST_CLUSTER: u32 = 16;
const SHARED_GRANULE: u64 = 128;

/// Gives the shared memory of a block of so many threads.
type SharedFor = Option<extern "C" fn(u32) -> u64>;

pub fn active_blocks(
    rt: &Runtime,
    blocks: Out<u32>,
    function: Handle,
    threads: i32,
    shared: u64,
    flags: u32,
) -> Result {
    require(threads > 0 && flags <= 1)?;
    blocks.set(resident(rt, &*rt.function(function, rt.current())?, threads as u32, shared))
}

/// The largest of the blocks that put the most threads on a unit, and the grid that fills the GPU.
pub fn best_block(
    rt: &Runtime,
    [blocks, threads]: [Out<u32>; 2],
    function: Handle,
    shared_for: SharedFor,
    shared: u64,
    limit: i32,
) -> Result {
    let function = require(limit >= 0).and(rt.function(function, rt.current()))?;
    let gpu = rt.process.gpu(function.kernel.gpu());
    let most = function.kernel.info().max_block_threads;
    let most = if limit == 0 { most } else { most.min(limit as u32) };
    let wave = gpu.wave_size.max(1);
    let sizes = (1..=most.div_ceil(wave)).map(|waves| (waves * wave).min(most));
    let tried = sizes.map(|size| {
        (resident(rt, &function, size, shared_for.map_or(shared, |it| it(size))), size)
    });
    let best = tried.filter(|&(count, _)| count > 0).max_by_key(|&(count, size)| count * size);
    let (count, size) = best.unwrap_or_default();
    blocks.set(count * gpu.compute_units).and(threads.set(size))
}

/// As in NVIDIA's driver, the answer leaves out what the driver itself takes from each block.
pub fn available_shared(
    rt: &Runtime,
    bytes: Out<u64>,
    function: Handle,
    blocks: i32,
    threads: i32,
) -> Result {
    let function = require(blocks > 0 && threads > 0).and(rt.function(function, rt.current()))?;
    require(blocks as u32 <= resident(rt, &function, threads as u32, 0))?;
    let unit = u64::from(rt.process.gpu(function.kernel.gpu()).unit_shared_bytes);
    let share = unit / blocks as u64 / SHARED_GRANULE * SHARED_GRANULE;
    let dynamic = share.saturating_sub(function.kernel.info().shared_bytes.into());
    bytes.set(dynamic.min(function.settings().most_shared_bytes.into()))
}

pub fn active_clusters(
    rt: &Runtime,
    clusters: Out<u32>,
    function: Handle,
    config: In<Config>,
) -> Result {
    let config = config.get()?;
    let function = rt.function(function, rt.current())?;
    let size = function.cluster(config.options()?.cluster)?.map(u32::from).iter().product();
    require_or(size > 0, Error::InvalidClusterSize)?;
    clusters.set(resident_clusters(rt, &function, config, size))
}

pub fn largest_cluster(
    rt: &Runtime,
    size: Out<u32>,
    function: Handle,
    config: In<Config>,
) -> Result {
    let config = config.get()?;
    let function = rt.function(function, rt.current())?;
    let settings = function.settings();
    let most = if settings.allows_large_clusters { LARGEST_CLUSTER } else { PORTABLE_CLUSTER };
    let fits = |&size: &u32| resident_clusters(rt, &function, config, size) > 0;
    size.set(match settings.cluster.map(u32::from).iter().product() {
        0 => (1..=most).rfind(fits).unwrap_or(0),
        required => required,
    })
}

fn resident(rt: &Runtime, function: &Function, threads: u32, shared: u64) -> u32 {
    let fits = shared <= function.settings().most_shared_bytes.into();
    if fits { rt.process.launches().resident_blocks(&function.kernel, threads, shared) } else { 0 }
}

fn resident_clusters(rt: &Runtime, function: &Function, config: &Config, size: u32) -> u32 {
    let threads = config.block.iter().fold(1, |all: u32, &side| all.saturating_mul(side));
    let unit_blocks = resident(rt, function, threads, config.shared.into());
    rt.process.gpu(function.kernel.gpu()).nvidia.resident_clusters(unit_blocks, size)
}
