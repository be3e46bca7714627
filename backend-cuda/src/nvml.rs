//! What only NVIDIA's management library says of a GPU. A server without it serves all the same.

use std::ffi::{CStr, c_char};

use evenbeat_core::monitor::Sensor;
use libloading::Library;

use crate::api::{Handle, SUCCESS, Status, open_library};

/// One GPU in that library, which any thread may call. It is never shut down.
#[derive(Clone, Copy)]
pub struct Nvml {
    library: &'static Library,
    gpu: Handle,
}

impl Nvml {
    /// For the GPU at a place on the bus.
    pub fn open(bus_id: &CStr) -> Option<Self> {
        let library = open_library("libnvidia-ml.so.1").ok()?;
        let mut gpu = Handle::default();
        // SAFETY: the types are those of `nvml.h`, and the pointers are to a string and a local.
        let is_found = unsafe {
            let init = library.get::<unsafe extern "C" fn() -> Status>(b"nvmlInit_v2").ok()?;
            let find = library
                .get::<unsafe extern "C" fn(*const c_char, *mut Handle) -> Status>(
                    b"nvmlDeviceGetHandleByPciBusId_v2",
                )
                .ok()?;
            init() == SUCCESS && find(bus_id.as_ptr(), &mut gpu) == SUCCESS
        };
        is_found.then_some(Self { library, gpu })
    }

    pub fn driver(self) -> Option<String> {
        let mut text = [0_u8; 80];
        // SAFETY: the type is that of `nvml.h`, and the buffer is as long as we say.
        let status = unsafe {
            let name = b"nvmlSystemGetDriverVersion";
            let get =
                self.library.get::<unsafe extern "C" fn(*mut u8, u32) -> Status>(name).ok()?;
            get(text.as_mut_ptr(), text.len() as u32)
        };
        let text = CStr::from_bytes_until_nul(&text).ok().filter(|_| status == SUCCESS)?;
        Some(text.to_string_lossy().into_owned())
    }

    pub fn link(self) -> Option<[u32; 2]> {
        let generation = self.get(c"nvmlDeviceGetMaxPcieLinkGeneration", None)?;
        Some([generation[0], self.get(c"nvmlDeviceGetMaxPcieLinkWidth", None)?[0]])
    }

    pub fn read(self, sensor: Sensor) -> Option<u32> {
        let (call, which, word) = match sensor {
            Sensor::Busy => (c"nvmlDeviceGetUtilizationRates", None, 0),
            Sensor::MemoryBusy => (c"nvmlDeviceGetUtilizationRates", None, 1),
            Sensor::Temperature => (c"nvmlDeviceGetTemperature", Some(0), 0),
            Sensor::Power => (c"nvmlDeviceGetPowerUsage", None, 0),
            Sensor::PowerLimit => (c"nvmlDeviceGetEnforcedPowerLimit", None, 0),
            Sensor::Clock => (c"nvmlDeviceGetClockInfo", Some(1), 0),
            Sensor::MemoryClock => (c"nvmlDeviceGetClockInfo", Some(2), 0),
            Sensor::Fan => (c"nvmlDeviceGetFanSpeed", None, 0),
            Sensor::PerformanceState => (c"nvmlDeviceGetPerformanceState", None, 0),
        };
        Some(self.get(call, which)?[word])
    }

    /// # Safety
    /// The call takes only a pointer to a `T`.
    pub unsafe fn ask_system<T>(self, call: &CStr, answer: &mut T) -> Result<(), String> {
        type Call<T> = unsafe extern "C" fn(*mut T) -> Status;
        // SAFETY: the caller vouches for the type.
        let found = unsafe { self.library.get::<Call<T>>(call.to_bytes()).map(|it| it(answer)) };
        outcome(call, found.ok())
    }

    /// # Safety
    /// The call takes a GPU, and a pointer to a `T`.
    pub unsafe fn ask_gpu<T>(self, call: &CStr, answer: &mut T) -> Result<(), String> {
        type Call<T> = unsafe extern "C" fn(Handle, *mut T) -> Status;
        let name = call.to_bytes();
        // SAFETY: the caller vouches for the type.
        let found = unsafe { self.library.get::<Call<T>>(name).map(|it| it(self.gpu, answer)) };
        outcome(call, found.ok())
    }

    fn get(self, call: &CStr, which: Option<u32>) -> Option<[u32; 2]> {
        type Plain = unsafe extern "C" fn(Handle, *mut [u32; 2]) -> Status;
        type Choosing = unsafe extern "C" fn(Handle, u32, *mut [u32; 2]) -> Status;
        // With its terminator, the lookup allocates nothing.
        let name = call.to_bytes_with_nul();
        let mut words = [0; 2];
        // SAFETY: each call that this file names takes a GPU, `which` if it is given, and room for at
        // most two words.
        let status = unsafe {
            match which {
                None => self.library.get::<Plain>(name).ok()?(self.gpu, &mut words),
                Some(it) => self.library.get::<Choosing>(name).ok()?(self.gpu, it, &mut words),
            }
        };
        (status == SUCCESS).then_some(words)
    }
}

fn outcome(call: &CStr, status: Option<Status>) -> Result<(), String> {
    match status {
        Some(SUCCESS) => Ok(()),
        Some(status) => Err(format!("{} gave error {status}", call.to_string_lossy())),
        None => Err(format!("NVML has no {}", call.to_string_lossy())),
    }
}
