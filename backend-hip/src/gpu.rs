//! What both drivers take from HIP: the GPU's description, its memory, and the split of its units.

use std::env;
use std::ptr::NonNull;

use evenbeat_backend_driver::Dispatch;
use evenbeat_core::device::{DeviceAddr, DeviceError, DeviceInfo};
use evenbeat_core::monitor::Sensors;

use crate::image::refused;
use crate::memory::Memory;
use crate::runtime::{Runtime, call};
use crate::units::{MASK_VARIABLES, Split};
use crate::{info, rtc, sensors};

/// Variables under which a launch or a copy waits for the GPU.
const BLOCKING_VARIABLES: [&str; 3] =
    ["HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_KERNEL", "AMD_SERIALIZE_COPY"];

/// One GPU. Its memory is freed when this is dropped.
pub struct Gpu {
    pub hip: &'static Runtime,
    pub ordinal: i32,
    pub info: DeviceInfo,
    pub split: Split,
    memory: Vec<Memory>,
}

impl Gpu {
    pub fn new(gpu: u32) -> Result<Self, DeviceError> {
        let hip = Runtime::get()?;
        let ordinal = hip.select(gpu)?;
        let is_on = |name: &&str| env::var_os(name).is_some_and(|value| value != "0");
        if let Some(name) = BLOCKING_VARIABLES.into_iter().find(is_on) {
            return Err(refused(format!("unset {name}: it makes the schedule wait for the GPU")));
        }
        if env::var_os("HSA_ENABLE_SDMA").is_some_and(|value| value == "0") {
            return Err(refused("unset HSA_ENABLE_SDMA: without it, copies wait for kernels"));
        }
        let info = info::query(hip, ordinal)?;
        let split = Split::new(&info.arch, hip.version()?, info.compute_units, Some(0))?;
        Ok(Self { hip, ordinal, info, split, memory: Vec::new() })
    }

    pub fn reserve_units(&mut self, units: Option<u32>) -> Result<u32, DeviceError> {
        let DeviceInfo { arch, compute_units, .. } = &self.info;
        self.split = Split::new(arch, self.hip.version()?, *compute_units, units)?;
        match MASK_VARIABLES.into_iter().find(|name| env::var_os(name).is_some()) {
            Some(name) => Err(refused(format!("unset {name}: evenbeat sets its own CU masks"))),
            None => Ok(self.split.reserved),
        }
    }

    /// A cooperative grid must fit in the program's units, of which each holds `each` blocks.
    pub fn check_resident(&self, each: u32, dispatch: &Dispatch<'_>) -> Result<(), DeviceError> {
        if dispatch.short_by != [0; 3] {
            return Err(refused("a cooperative launch cannot have a partial block"));
        }
        let blocks: u128 = dispatch.grid.iter().map(|&blocks| u128::from(blocks)).product();
        let most = u128::from(each) * u128::from(self.info.compute_units - self.split.reserved);
        if blocks > most {
            return Err(refused(format!("a cooperative grid has {blocks} blocks, and {most} fit")));
        }
        Ok(())
    }

    /// For kernels of our own that are not shipped for this GPU, or in a format that ROCm 5.2 knows.
    pub fn compile(&self, source: &str) -> Result<Vec<u8>, DeviceError> {
        rtc::compile(self.hip, source, &self.info.arch)
    }

    pub fn sensors(&self) -> Sensors {
        let folder = info::folder_on_bus(self.hip, self.ordinal);
        Box::new(move |sensor| sensors::read(folder.as_ref()?, sensor))
    }

    pub fn free_bytes(&self) -> Result<u64, DeviceError> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the pointers are to locals.
        unsafe { call!(self.hip, hipMemGetInfo(&mut free, &mut total)) }?;
        Ok(free as u64)
    }

    pub fn allocate(&mut self, bytes: u64) -> Result<DeviceAddr, DeviceError> {
        Ok(self.keep(Memory::on_gpu(self.hip, bytes as usize)?).gpu_addr())
    }

    pub fn allocate_arena(
        &mut self,
        wanted: DeviceAddr,
        bytes: u64,
    ) -> Result<DeviceAddr, DeviceError> {
        match Memory::at_address(self.hip, self.ordinal, wanted, bytes as usize) {
            Some(memory) => Ok(self.keep(memory).gpu_addr()),
            None => self.allocate(bytes),
        }
    }

    pub fn pin(&mut self, bytes: usize) -> Result<NonNull<u8>, DeviceError> {
        let addr = self.keep(Memory::pinned(self.hip, bytes)?).host_addr();
        addr.ok_or_else(|| refused("hipHostMalloc gave no memory"))
    }

    fn keep(&mut self, memory: Memory) -> &Memory {
        self.memory.push(memory);
        &self.memory[self.memory.len() - 1]
    }
}
