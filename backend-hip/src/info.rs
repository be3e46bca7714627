//! What the runtime says of a GPU.

use std::ffi::CStr;

use evenbeat_core::device::{DeviceError, DeviceInfo, Extent, Vendor};

use crate::runtime::{Runtime, call};
use crate::sys::{self, Properties};

/// The whole GPU, with no arena yet.
pub fn query(hip: &Runtime, gpu: i32) -> Result<DeviceInfo, DeviceError> {
    let get = |which| attribute(hip, gpu, which);
    let mut name = [0_u8; 256];
    // SAFETY: the buffer is as long as we say.
    unsafe { call!(hip, hipDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, gpu)) }?;
    let arch = arch(hip, gpu)?;
    // The oldest runtimes do not know the timer's rate.
    let usual_khz = if arch.starts_with("gfx90") { 25_000 } else { 100_000 };
    Ok(DeviceInfo {
        // `hipMemUnmap` waits for every stream, so no page can move on the schedule.
        page_bytes: 0,
        vendor: Vendor::Amd,
        name: Some(text(&name)).filter(|name| !name.is_empty()).unwrap_or_else(|| arch.clone()),
        arch,
        arena: Extent::default(),
        compute_units: get(sys::UNITS)?,
        reserved_units: 0,
        wave_size: get(sys::WAVE_SIZE)?,
        max_block_threads: get(sys::BLOCK_THREADS)?,
        max_block: [get(sys::BLOCK_X)?, get(sys::BLOCK_Y)?, get(sys::BLOCK_Z)?],
        max_grid: [get(sys::GRID_X)?, get(sys::GRID_Y)?, get(sys::GRID_Z)?],
        block_shared_bytes: get(sys::BLOCK_SHARED_BYTES)?,
        unit_shared_bytes: get(sys::UNIT_SHARED_BYTES)?,
        unit_threads: get(sys::UNIT_THREADS)?,
        // HIP gives one number for a block and a unit, and ROCm 5 gives it only for a block.
        unit_registers: get(sys::BLOCK_REGISTERS)?,
        l2_bytes: get(sys::L2_BYTES)?,
        clock_khz: get(sys::CLOCK_KHZ)?,
        memory_clock_khz: get(sys::MEMORY_CLOCK_KHZ)?,
        memory_bus_bits: get(sys::MEMORY_BUS_BITS)?,
        nvidia: Default::default(),
        timer_khz: get(sys::TIMER_KHZ).ok().filter(|&khz| khz > 0).unwrap_or(usual_khz),
        cooperative: hip.hipModuleLaunchCooperativeKernel.is_some() && get(sys::COOPERATIVE)? != 0,
    })
}

pub fn attribute(hip: &Runtime, gpu: i32, which: u32) -> Result<u32, DeviceError> {
    let mut value = 0;
    // SAFETY: each attribute in `sys` is an `int`.
    unsafe { call!(hip, hipDeviceGetAttribute(&mut value, which, gpu)) }?;
    Ok(value as u32)
}

/// No attribute gives the target, so this alone depends on the layout of `hipDeviceProp_t`.
fn arch(hip: &Runtime, gpu: i32) -> Result<String, DeviceError> {
    let new = hip.hipGetDevicePropertiesR0600.map(|get| (get, Properties::ARCH_AT));
    let old = hip.hipGetDeviceProperties.map(|get| (get, Properties::OLD_ARCH_AT));
    let nameless = || DeviceError::Unavailable("the HIP runtime names no target".into());
    let (get, at) = new.or(old).ok_or_else(nameless)?;
    let mut properties = Properties([0; _]);
    // SAFETY: there is room for either layout.
    hip.check("hipGetDeviceProperties", unsafe { get(&mut properties, gpu) })?;
    Some(text(&properties.0[at..])).filter(|arch| arch.starts_with("gfx")).ok_or_else(nameless)
}

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}
