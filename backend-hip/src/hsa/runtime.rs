//! Finds the HSA runtime beneath HIP, and HIP's GPU in it.

use std::ffi::{CStr, c_void};
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::LazyLock;

use evenbeat_core::device::DeviceError;
use libloading::Library;

use super::sys::{self, Agent, Functions, Pool, Status};
use crate::image::refused;
use crate::memory::Memory;
use crate::runtime::{Runtime, call};

/// The runtime, and one GPU.
#[derive(Clone, Copy)]
pub struct Agents {
    functions: &'static Functions,
    pub gpu: Agent,
    /// The CPU that is nearest to it.
    pub cpu: Agent,
}

impl Agents {
    /// For the GPU that this thread has selected in HIP.
    pub fn find(hip: &'static Runtime) -> Result<Self, DeviceError> {
        static FUNCTIONS: LazyLock<Result<Functions, libloading::Error>> = LazyLock::new(|| {
            // SAFETY: the loader knows that name, since HIP has started. It is never unloaded.
            unsafe { Functions::find(Box::leak(Box::new(Library::new("libhsa-runtime64.so.1")?))) }
        });
        let unusable =
            |why| DeviceError::Unavailable(format!("cannot use AMD's HSA runtime: {why}"));
        let functions = FUNCTIONS.as_ref().map_err(unusable)?;
        let hsa = Self { functions, gpu: Agent::default(), cpu: Agent::default() };
        // SAFETY: it takes no pointer.
        unsafe { call!(hsa, hsa_init()) }?;
        // Variables can make the two runtimes number the GPUs differently.
        let gpu = hsa.owner(&Memory::on_gpu(hip, 4096)?)?;
        Ok(Self { gpu, cpu: hsa.nearest_cpu(gpu)?, ..hsa })
    }

    /// The host's memory for kernels' arguments.
    pub fn argument_pool(&self) -> Result<Pool, DeviceError> {
        const FOR_ARGUMENTS: u32 = 1;
        self.pool(self.cpu, FOR_ARGUMENTS)?
            .ok_or_else(|| refused("HSA has no memory for arguments"))
    }

    /// The GPU's ordinary memory.
    pub fn gpu_pool(&self) -> Result<Pool, DeviceError> {
        const COARSE_GRAINED: u32 = 4;
        self.pool(self.gpu, COARSE_GRAINED)?.ok_or_else(|| refused("HSA has no memory on the GPU"))
    }

    fn pool(&self, agent: Agent, flag: u32) -> Result<Option<Pool>, DeviceError> {
        const SEGMENT: u32 = 0;
        const GLOBAL: u32 = 0;
        const FLAGS: u32 = 1;
        let mut pools = Vec::new();
        // SAFETY: the list outlives the call.
        unsafe { call!(self, hsa_amd_agent_iterate_memory_pools(agent, add, &mut pools)) }?;
        let get = |pool, attribute| {
            let mut value = 0;
            // SAFETY: both attributes have 32 bits.
            let status =
                unsafe { (self.hsa_amd_memory_pool_get_info)(pool, attribute, &mut value) };
            (status == sys::SUCCESS).then_some(value)
        };
        let serves = |&pool: &Pool| {
            get(pool, SEGMENT) == Some(GLOBAL)
                && get(pool, FLAGS).is_some_and(|flags| flags & flag != 0)
        };
        Ok(pools.into_iter().find(serves))
    }

    pub fn check(&self, call: &str, status: Status) -> Result<(), DeviceError> {
        if status == sys::SUCCESS {
            return Ok(());
        }
        let mut text = c"an unknown error".as_ptr();
        // SAFETY: it gives a constant string, or leaves ours.
        let text = unsafe {
            (self.hsa_status_string)(status, &mut text);
            CStr::from_ptr(text)
        };
        Err(refused(format!("{call} gave {status:#x}: {}", text.to_string_lossy())))
    }

    /// Before ROCm 5.7 it is the first.
    fn nearest_cpu(&self, gpu: Agent) -> Result<Agent, DeviceError> {
        const NEAREST_CPU: u32 = 0xa113;
        const DEVICE: u32 = 17;
        const CPU: u64 = 0;
        let get = |agent, attribute| {
            let mut value = 0;
            // SAFETY: neither attribute has more than 64 bits.
            let status = unsafe { (self.hsa_agent_get_info)(agent, attribute, &mut value) };
            (status == sys::SUCCESS).then_some(value)
        };
        let mut agents = Vec::new();
        // SAFETY: the list outlives the call.
        unsafe { call!(self, hsa_iterate_agents(add, &mut agents)) }?;
        let first = agents.into_iter().find(|&agent| get(agent, DEVICE) == Some(CPU));
        let nearest = get(gpu, NEAREST_CPU).filter(|&handle| handle != 0).map(Agent);
        nearest.or(first).ok_or_else(|| refused("HSA has no CPU"))
    }

    fn owner(&self, memory: &Memory) -> Result<Agent, DeviceError> {
        let addr = memory.gpu_addr().0 as *mut c_void;
        let mut info = sys::PointerInfo::default();
        info.size = size_of_val(&info) as u32;
        let none = null_mut();
        // SAFETY: it fills no more than the size that it is given.
        unsafe { call!(self, hsa_amd_pointer_info(addr, &mut info, none, none, none)) }?;
        Some(info.owner).filter(|_| info.kind != 0).ok_or_else(|| refused("HSA lacks HIP's memory"))
    }
}

extern "C" fn add<T>(handle: T, list: &mut Vec<T>) -> Status {
    list.push(handle);
    sys::SUCCESS
}

impl Deref for Agents {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        self.functions
    }
}
