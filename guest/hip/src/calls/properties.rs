//! `hipDeviceProp_t`, in its layouts before and since ROCm 6.
//!
//! A field that is zero here is folded into an array.

use evenbeat_core::device::{AmdArchitecture as Architecture, AmdInfo, DeviceInfo, GpuId};
use evenbeat_guest_common::ffi::Out;
use evenbeat_guest_common::gpu_choice::serial_digits;
use evenbeat_guest_common::memory::{MAX_PITCH, PITCH_ALIGNMENT};
use evenbeat_guest_common::status::Status;

use super::array::MOST;
use super::texture::MOST_LINEAR;
use crate::descriptor::Layout;
use crate::entry::api;

/// `hipDeviceArch_t`: all atomics, doubles, votes, shuffles, system fences and 3D grids.
const FEATURES: u32 = 0b0_1001_0111_1111_1111;
/// Uploads and downloads have a lane each.
pub const COPY_ENGINES: u32 = 2;
const WIDE: u32 = MOST[0];

/// Constant memory is ordinary memory, whose size must fit an `int`.
pub fn constant_bytes(gpu: &DeviceInfo) -> u32 {
    gpu.arena.len.min(i32::MAX as u64) as u32
}

pub fn revision(gpu: &DeviceInfo) -> u32 {
    gpu.amd.attribute(AmdInfo::REVISION).unwrap_or(0)
}

pub fn unit_blocks(gpu: &DeviceInfo) -> u32 {
    gpu.unit_threads / gpu.max_block_threads.max(1)
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDeviceProperties(out: Out<Properties5>, device: i32) -> Status {
    hipGetDevicePropertiesR0000(out, device)
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDevicePropertiesR0000(out: Out<Properties5>, device: i32) -> Status {
    api(|rt| {
        let id = out.check().and(rt.gpu(device))?;
        out.set(Properties5::of(id, rt.process.gpu(id)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDevicePropertiesR0600(out: Out<Properties6>, device: i32) -> Status {
    api(|rt| {
        let id = out.check().and(rt.gpu(device))?;
        out.set(Properties6::of(id, rt.process.gpu(id)))
    })
}

/// A C structure, each field with its value.
macro_rules! layout {
    ($name:ident, $size:literal, |$id:ident, $gpu:ident| $($field:ident: $type:ty = $value:expr,)*) => {
        #[repr(C)]
        struct $name {
            $($field: $type,)*
        }

        const _: () = assert!(size_of::<$name>() == $size);

        impl $name {
            fn of($id: GpuId, $gpu: &DeviceInfo) -> Self {
                Self { $($field: $value,)* }
            }
        }
    };
}

layout! {
    Properties5, 792, |id, gpu|
    name: [u8; 256] = text(&gpu.name),
    total_global_mem: u64 = gpu.arena.len,
    shared_mem_per_block: u64 = gpu.block_shared_bytes.into(),
    regs_per_block: u32 = gpu.unit_registers,
    warp_size: u32 = gpu.wave_size,
    max_threads_per_block: u32 = gpu.max_block_threads,
    max_threads_dim: [u32; 3] = gpu.max_block,
    max_grid_size: [u32; 3] = gpu.max_grid,
    clock_rate: u32 = gpu.clock_khz,
    memory_clock_rate: u32 = gpu.memory_clock_khz,
    memory_bus_width: u32 = gpu.memory_bus_bits,
    total_const_mem: u64 = constant_bytes(gpu).into(),
    major: u32 = Architecture::of(&gpu.arch).major,
    minor: u32 = Architecture::of(&gpu.arch).minor,
    multi_processor_count: u32 = gpu.compute_units,
    l2_cache_size: u32 = gpu.l2_bytes,
    max_threads_per_multi_processor: u32 = gpu.unit_threads,
    compute_mode: u32 = 0,
    clock_instruction_rate: u32 = gpu.clock_khz,
    arch: u32 = FEATURES,
    concurrent_kernels: u32 = 1,
    pci: [u32; 3] = [0, id.0.into(), 0],
    max_shared_memory_per_multi_processor: u64 = gpu.unit_shared_bytes.into(),
    is_multi_gpu_board: u32 = 0,
    can_map_host_memory: u32 = 1,
    gcn_arch: u32 = Architecture::of(&gpu.arch).number(),
    gcn_arch_name: [u8; 256] = text(&gpu.arch),
    integrated: u32 = 0,
    cooperative_launch: u32 = gpu.cooperative.into(),
    cooperative_multi_device_launch: u32 = 0,
    max_textures: [u32; 7] = with_images(gpu, [&[MOST_LINEAR, WIDE, WIDE, WIDE], &MOST]),
    flush_registers: [u64; 2] = [0; 2],
    mem_pitch: u64 = MAX_PITCH,
    texture_alignment: u64 = PITCH_ALIGNMENT,
    texture_pitch_alignment: u64 = PITCH_ALIGNMENT,
    timeout_to_large_bar: [u32; 8] = [0; 8],
    asic_revision: u32 = revision(gpu),
    managed_memory: u32 = 1,
    direct_managed_access_from_host: u32 = 0,
    concurrent_managed_access: u32 = 1,
    pageable_memory_access: [u32; 2] = [0; 2],
}

layout! {
    Properties6, 1472, |id, gpu|
    name: [u8; 256] = text(&gpu.name),
    uuid: [u8; 16] = serial_digits(id),
    luid: [u32; 3] = [0; 3],
    total_global_mem: u64 = gpu.arena.len,
    shared_mem_per_block: u64 = gpu.block_shared_bytes.into(),
    regs_per_block: u32 = gpu.unit_registers,
    warp_size: u32 = gpu.wave_size,
    mem_pitch: u64 = MAX_PITCH,
    max_threads_per_block: u32 = gpu.max_block_threads,
    max_threads_dim: [u32; 3] = gpu.max_block,
    max_grid_size: [u32; 3] = gpu.max_grid,
    clock_rate: u32 = gpu.clock_khz,
    total_const_mem: u64 = constant_bytes(gpu).into(),
    major: u32 = Architecture::of(&gpu.arch).major,
    minor: u32 = Architecture::of(&gpu.arch).minor,
    texture_alignment: u64 = PITCH_ALIGNMENT,
    texture_pitch_alignment: u64 = PITCH_ALIGNMENT,
    device_overlap: u32 = 1,
    multi_processor_count: u32 = gpu.compute_units,
    kernel_exec_timeout_enabled: u32 = 0,
    integrated: u32 = 0,
    can_map_host_memory: u32 = 1,
    compute_mode: u32 = 0,
    max_textures_1d: [u32; 3] = with_images(gpu, [&[WIDE, 0, MOST_LINEAR]]),
    max_textures_2d: [u32; 9] = with_images(gpu, [&[WIDE, WIDE, 0, 0, WIDE, WIDE, MOST_LINEAR, WIDE, WIDE]]),
    max_textures_3d_and_cube: [u32; 7] = with_images(gpu, [&MOST]),
    max_textures_layered: [u32; 7] = with_images(gpu, [&MOST[1..], &MOST]),
    max_surfaces: [u32; 14] = with_images(gpu, [&[WIDE; 3], &MOST, &MOST[1..], &MOST]),
    surface_alignment: u64 = PITCH_ALIGNMENT,
    concurrent_kernels: u32 = 1,
    ecc_to_tcc_driver: [u32; 5] = [0, id.0.into(), 0, 0, 0],
    async_engine_count: u32 = COPY_ENGINES,
    unified_addressing: u32 = 1,
    memory_clock_rate: u32 = gpu.memory_clock_khz,
    memory_bus_width: u32 = gpu.memory_bus_bits,
    l2_cache_size: u32 = gpu.l2_bytes,
    persisting_l2_cache_max_size: u32 = gpu.l2_bytes,
    max_threads_per_multi_processor: u32 = gpu.unit_threads,
    stream_priorities_supported: u32 = 1,
    l1_caches_supported: [u32; 2] = [1; 2],
    shared_mem_per_multiprocessor: u64 = gpu.unit_shared_bytes.into(),
    regs_per_multiprocessor: u32 = gpu.unit_registers,
    managed_memory: u32 = 1,
    multi_gpu_board_to_pageable_access: [u32; 5] = [0; 5],
    concurrent_managed_access: u32 = 1,
    preemption_and_registered_pointer: [u32; 2] = [0; 2],
    cooperative_launch: u32 = gpu.cooperative.into(),
    cooperative_multi_device_launch: u32 = 0,
    shared_mem_per_block_optin: u64 = gpu.block_shared_bytes.into(),
    finer_host_access: [u32; 2] = [0; 2],
    max_blocks_per_multi_processor: u32 = unit_blocks(gpu),
    access_policy_max_window_size: u32 = 0,
    reserved_shared_mem_per_block: u64 = 0,
    host_register_supported: u32 = 1,
    sparse_arrays_to_semaphores: [u32; 3] = [0; 3],
    memory_pools_supported: u32 = 1,
    rdma_to_reserved: [u32; 103] = [0; 103],
    gcn_arch_name: [u8; 256] = text(&gpu.arch),
    max_shared_memory_per_multi_processor: u64 = gpu.unit_shared_bytes.into(),
    clock_instruction_rate: u32 = gpu.clock_khz,
    arch: u32 = FEATURES,
    flush_registers: [u64; 2] = [0; 2],
    unmatched_launches_to_large_bar: [u32; 5] = [0; 5],
    asic_revision: u32 = revision(gpu),
}

fn text(text: &str) -> [u8; 256] {
    let mut bytes = [0; 256];
    bytes[..255].iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte);
    bytes
}

/// Limits one after another, and then zeros. They are all zero on a GPU with no texture units.
fn with_images<const N: usize, const PARTS: usize>(
    gpu: &DeviceInfo,
    parts: [&[u32]; PARTS],
) -> [u32; N] {
    let limits = Layout::find(gpu).map(|_| parts.concat()).unwrap_or_default();
    std::array::from_fn(|at| limits.get(at).copied().unwrap_or(0))
}
