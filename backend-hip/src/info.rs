//! What the runtime says of a GPU.

use std::ffi::CStr;
use std::path::{Path, PathBuf};

use evenbeat_core::device::{AmdInfo, DeviceError, DeviceInfo, Extent, Vendor};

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
        preemption_bytes: 0,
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
        amd: own_attributes(hip, gpu),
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

/// All that only AMD has, those of a later ROCm too.
fn own_attributes(hip: &Runtime, gpu: i32) -> AmdInfo {
    const COUNT: u32 = 64;
    /// These give an address in this process, which is no business of a client's.
    const FLUSH_REGISTERS: [u32; 2] = [10_005, 10_006];
    let get = |which| {
        // Not all are an `int`.
        let mut room = Properties([0; _]);
        // SAFETY: an attribute is a part of the properties, and there is room for them all.
        let status = unsafe { (hip.hipDeviceGetAttribute)((&raw mut room).cast(), which, gpu) };
        let (value, rest) = room.0.split_first_chunk()?;
        let is_int = !FLUSH_REGISTERS.contains(&which) && rest.iter().all(|&byte| byte == 0);
        (status == sys::SUCCESS && is_int).then(|| i32::from_ne_bytes(*value))
    };
    let knows_chip = get(AmdInfo::CHIP).is_some();
    let answer = |which| match which {
        // Before the chip had its present number, it may have had this one.
        AmdInfo::THREAD_REGISTERS if !knows_chip => None,
        AmdInfo::CHIP if !knows_chip => chip_on_bus(hip, gpu),
        _ => get(which),
    };
    AmdInfo { attributes: (AmdInfo::FIRST..AmdInfo::FIRST + COUNT).map(answer).collect() }
}

/// Where the kernel describes the GPU, if it has one of AMD's at that place.
pub fn folder_on_bus(hip: &Runtime, gpu: i32) -> Option<PathBuf> {
    const AMD: i32 = 0x1002;
    let place = [sys::PCI_DOMAIN, sys::PCI_BUS, sys::PCI_SLOT];
    let [domain, bus, slot] = place.map(|which| attribute(hip, gpu, which).ok());
    let folder = format!("/sys/bus/pci/devices/{:04x}:{:02x}:{:02x}.0", domain?, bus?, slot?);
    Some(PathBuf::from(folder)).filter(|folder| read_id(&folder.join("vendor")) == Some(AMD))
}

/// The GPU's PCI device ID.
fn chip_on_bus(hip: &Runtime, gpu: i32) -> Option<i32> {
    read_id(&folder_on_bus(hip, gpu)?.join("device"))
}

fn read_id(path: &Path) -> Option<i32> {
    let text = std::fs::read_to_string(path).ok()?;
    i32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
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
