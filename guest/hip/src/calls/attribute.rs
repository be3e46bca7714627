//! `hipDeviceGetAttribute`. Its numbers are the same in ROCm 5, 6 and 7.

use evenbeat_core::device::{AmdArchitecture as Architecture, AmdInfo, DeviceInfo};
use evenbeat_guest_common::ffi::{Out, Ptr};
use evenbeat_guest_common::memory::{MAX_PITCH, PITCH_ALIGNMENT};
use evenbeat_guest_common::status::{Error, Status};

use super::array::MOST;
use super::properties::{COPY_ENGINES, constant_bytes, revision, unit_blocks};
use super::texture::MOST_LINEAR;
use crate::descriptor::Layout;
use crate::entry::api;

const PCI_BUS: u32 = 67;
/// The two attributes whose value is a pointer, to a register that flushes the GPU's host path.
const FLUSH_REGISTERS: [u32; 2] = [10_005, 10_006];

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetAttribute(value: Out<()>, attribute: u32, device: i32) -> Status {
    api(|rt| {
        let id = value.check().and(rt.gpu(device))?;
        if attribute == PCI_BUS {
            return value.cast().set(u32::from(id.0));
        }
        if FLUSH_REGISTERS.contains(&attribute) {
            return value.cast().set(Ptr::NULL);
        }
        value.cast().set(value_of(attribute, rt.process.gpu(id)).ok_or(Error::InvalidValue)?)
    })
}

fn value_of(attribute: u32, gpu: &DeviceInfo) -> Option<u32> {
    let has_images = Layout::find(gpu).is_some();
    Some(match attribute {
        2 => COPY_ENGINES,
        5 | 10_000 => gpu.clock_khz,
        10 => gpu.cooperative.into(),
        19 | 70 => gpu.l2_bytes,
        23 => Architecture::of(&gpu.arch).major,
        25 => unit_blocks(gpu),
        26..=28 => gpu.max_block[attribute as usize - 26],
        29..=31 => gpu.max_grid[attribute as usize - 29],
        32 | 39 | 43 | 44 | 49 | 50 if has_images => MOST[0],
        41 if has_images => MOST_LINEAR,
        51 if has_images => MOST[2],
        56 => gpu.max_block_threads,
        57 => gpu.unit_threads,
        58 => MAX_PITCH as u32,
        59 => gpu.memory_bus_bits,
        60 => gpu.memory_clock_khz,
        61 => Architecture::of(&gpu.arch).minor,
        63 | 10_015 => gpu.compute_units,
        71 | 72 => gpu.unit_registers,
        74 | 75 => gpu.block_shared_bytes,
        76 | 10_002 => gpu.unit_shared_bytes,
        79 | 81 | 82 => PITCH_ALIGNMENT as u32,
        83 | 84 => constant_bytes(gpu),
        87 => gpu.wave_size,
        // Without pages, a program that is told of virtual memory would reserve more than fits.
        89 => (gpu.page_bytes > 0).into(),
        // No memory of this machine is nearer to the GPU than any other.
        92 => u32::MAX,
        10_003 => Architecture::of(&gpu.arch).number(),
        AmdInfo::REVISION => revision(gpu),
        10_014 => has_images.into(),
        10_017 => gpu.timer_khz,
        AmdInfo::DIES => gpu.dies(),
        AmdInfo::THREAD_REGISTERS => gpu.thread_registers(),
        AmdInfo::CHIP => gpu.chip(),
        // Whether it has the expert mode of scheduling.
        10_021 => gpu.amd.attribute(attribute).unwrap_or(0),
        // Mapped memory, concurrent kernels, managed access and copies, both L1 caches, managed
        // memory, priorities, unified addresses, pools, registered memory, and waits for a value.
        3 | 8 | 9 | 12 | 14 | 20 | 24 | 78 | 85 | 88 | 90 | 10_013 => 1,
        // Those that are no integer, or no longer in use.
        21 | 55 | 64 | 86 | 10_001 | 10_004 => return None,
        // The rest are features that a session lacks, and its place on a bus that it is not on.
        0..=99 | 10_000..=10_022 => 0,
        _ => return gpu.amd.attribute(attribute),
    })
}
