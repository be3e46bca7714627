//! [`Driver`] on the HIP runtime.

use std::env;
use std::ffi::c_void;
use std::ptr::NonNull;

use evenbeat_backend_driver::{Dispatch, Driver, Module, Units};
use evenbeat_core::device::{DeviceAddr, DeviceError, DeviceInfo, Direction, Region};
use evenbeat_kernels::{SOURCE, amd_code};

use crate::memory::Memory;
use crate::module::{self, Function, LoadedModule, refused};
use crate::runtime::{Runtime, call};
use crate::sys::{self, Stream};
use crate::units::{MASK_VARIABLES, Split};
use crate::{info, launch, rtc};

/// The runtime keeps the record of each launch until a marker follows it in its stream, and
/// nothing else marks the program's streams. So after this many launches the next stream in turn
/// gets one, wherever those launches went. Each stream's turn comes before ROCm 6.3 would add a
/// marker itself, which it does after 1,000 launches on one stream.
const LAUNCHES_PER_MARKER: usize = 32;

/// Variables under which a launch or a copy waits for the GPU.
const BLOCKING_VARIABLES: [&str; 3] =
    ["HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_KERNEL", "AMD_SERIALIZE_COPY"];

/// One GPU, and all that we have taken from it.
pub struct Hip {
    hip: &'static Runtime,
    gpu: i32,
    info: DeviceInfo,
    split: Split,
    streams: Vec<Stream>,
    launches: usize,
    marker: sys::Event,
    events: Vec<sys::Event>,
    modules: Vec<LoadedModule>,
    memory: Vec<Memory>,
}

impl Hip {
    pub fn new(gpu: u32) -> Result<Self, DeviceError> {
        let hip = Runtime::get()?;
        let gpu = hip.select(gpu)?;
        let is_on = |name: &&str| env::var_os(name).is_some_and(|value| value != "0");
        if let Some(name) = BLOCKING_VARIABLES.into_iter().find(is_on) {
            return Err(refused(format!("unset {name}: it makes the schedule wait for the GPU")));
        }
        if env::var_os("HSA_ENABLE_SDMA").is_some_and(|value| value == "0") {
            return Err(refused("unset HSA_ENABLE_SDMA: without it, copies wait for kernels"));
        }
        let info = info::query(hip, gpu)?;
        let split = Split::new(&info.arch, hip.version()?, info.compute_units, Some(0))?;
        let mut driver = Self {
            hip,
            gpu,
            info,
            split,
            streams: Vec::new(),
            launches: 0,
            marker: sys::Event::default(),
            events: Vec::new(),
            modules: Vec::new(),
            memory: Vec::new(),
        };
        driver.marker = driver.event(false)?;
        Ok(driver)
    }

    fn keep(&mut self, memory: Memory) -> &Memory {
        self.memory.push(memory);
        &self.memory[self.memory.len() - 1]
    }
}

// SAFETY: pinned memory is a fresh allocation, and is freed only when the driver is dropped. HIP
// orders a copy with the events and the synchronisation of its stream.
unsafe impl Driver for Hip {
    type Stream = Stream;
    type Event = sys::Event;
    type Function = Function;

    fn info(&mut self) -> Result<DeviceInfo, DeviceError> {
        Ok(self.info.clone())
    }

    fn reserve_units(&mut self, units: Option<u32>) -> Result<u32, DeviceError> {
        let DeviceInfo { arch, compute_units, .. } = &self.info;
        self.split = Split::new(arch, self.hip.version()?, *compute_units, units)?;
        match MASK_VARIABLES.into_iter().find(|name| env::var_os(name).is_some()) {
            Some(name) => Err(refused(format!("unset {name}: evenbeat sets its own CU masks"))),
            None => Ok(self.split.reserved),
        }
    }

    fn spare_units(&self) -> u32 {
        self.split.step
    }

    fn stream(&mut self, units: Units) -> Result<Stream, DeviceError> {
        // Streams share four hardware queues, but one with a mask gets its own, even a full mask.
        let mask = self.split.mask(units);
        let mut handle = Stream::default();
        let words = mask.len() as u32;
        let mask = mask.as_ptr();
        // SAFETY: the mask is as long as we say.
        unsafe { call!(self.hip, hipExtStreamCreateWithCUMask(&mut handle, words, mask)) }?;
        self.streams.push(handle);
        Ok(handle)
    }

    fn event(&mut self, keeps_time: bool) -> Result<sys::Event, DeviceError> {
        let flags = if keeps_time { 0 } else { sys::EVENT_DISABLE_TIMING };
        let mut event = sys::Event::default();
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.hip, hipEventCreateWithFlags(&mut event, flags)) }?;
        self.events.push(event);
        Ok(event)
    }

    fn free_bytes(&mut self) -> Result<u64, DeviceError> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the pointers are to locals.
        unsafe { call!(self.hip, hipMemGetInfo(&mut free, &mut total)) }?;
        Ok(free as u64)
    }

    fn allocate(&mut self, bytes: u64) -> Result<DeviceAddr, DeviceError> {
        Ok(self.keep(Memory::on_gpu(self.hip, bytes as usize)?).gpu_addr())
    }

    fn allocate_arena(
        &mut self,
        wanted: DeviceAddr,
        bytes: u64,
    ) -> Result<DeviceAddr, DeviceError> {
        match Memory::at_address(self.hip, self.gpu, wanted, bytes as usize) {
            Some(memory) => Ok(self.keep(memory).gpu_addr()),
            None => self.allocate(bytes),
        }
    }

    fn pin(&mut self, bytes: usize) -> Result<NonNull<u8>, DeviceError> {
        let addr = self.keep(Memory::pinned(self.hip, bytes)?).host_addr();
        addr.ok_or_else(|| refused("hipHostMalloc gave no memory"))
    }

    fn load_builtins(&mut self) -> Result<Module<Function>, DeviceError> {
        let shipped = amd_code(&self.info.arch);
        // ROCm 5.2 does not know the format of the shipped code.
        match shipped.map(|code| self.load(code)) {
            Some(Ok(module)) => Ok(module),
            Some(Err(_)) | None => self.load(&rtc::compile(self.hip, SOURCE, &self.info.arch)?),
        }
    }

    fn load(&mut self, image: &[u8]) -> Result<Module<Function>, DeviceError> {
        // This thread may have opened another GPU since.
        self.hip.select(self.gpu as u32)?;
        let (loaded, module) = module::load(self.hip, &self.info.arch, image)?;
        self.modules.push(loaded);
        Ok(module)
    }

    fn unload(&mut self, module: Module<Function>) -> Result<(), DeviceError> {
        self.hip.select(self.gpu as u32)?;
        self.modules.retain(|loaded| loaded.number() != module.handle);
        Ok(())
    }

    unsafe fn launch(
        &mut self,
        stream: &Stream,
        function: &Function,
        dispatch: &Dispatch<'_>,
    ) -> Result<(), DeviceError> {
        self.launches += 1;
        if self.launches.is_multiple_of(LAUNCHES_PER_MARKER) {
            let next = self.streams[self.launches / LAUNCHES_PER_MARKER % self.streams.len()];
            self.record(&next, &{ self.marker })?;
        }
        if dispatch.cooperative {
            let units = self.info.compute_units - self.split.reserved;
            launch::check_resident(self.hip, units, function, dispatch)?;
        }
        launch::launch(self.hip, *stream, function, dispatch)
    }

    unsafe fn copy(
        &mut self,
        stream: &Stream,
        direction: Direction,
        host: NonNull<u8>,
        gpu: Region,
    ) -> Result<(), DeviceError> {
        let [width, height, pitch] = [gpu.width, gpu.height, gpu.row_pitch].map(|it| it as usize);
        let host = (host.as_ptr().cast(), width);
        let gpu = (gpu.addr.0 as *mut c_void, pitch);
        let ((to, to_pitch), (from, from_pitch), kind) = match direction {
            Direction::Up => (gpu, host, sys::HOST_TO_DEVICE),
            Direction::Down => (host, gpu, sys::DEVICE_TO_HOST),
        };
        // SAFETY: the caller vouches for the host's side, and the runtime checks the GPU's.
        unsafe {
            match height {
                1 => call!(self.hip, hipMemcpyAsync(to, from, width, kind, *stream)),
                _ => call!(
                    self.hip,
                    hipMemcpy2DAsync(to, to_pitch, from, from_pitch, width, height, kind, *stream)
                ),
            }
        }
    }

    fn record(&mut self, stream: &Stream, event: &sys::Event) -> Result<(), DeviceError> {
        // SAFETY: handles live as long as the driver.
        unsafe { call!(self.hip, hipEventRecord(*event, *stream)) }
    }

    fn is_reached(&mut self, event: &sys::Event) -> Result<bool, DeviceError> {
        // SAFETY: handles live as long as the driver.
        self.hip.is_ready("hipEventQuery", unsafe { (self.hip.hipEventQuery)(*event) })
    }

    fn wait(&mut self, stream: &Stream, event: &sys::Event) -> Result<(), DeviceError> {
        // SAFETY: handles live as long as the driver.
        unsafe { call!(self.hip, hipStreamWaitEvent(*stream, *event, 0)) }
    }

    fn elapsed_ms(&mut self, from: &sys::Event, to: &sys::Event) -> Result<f32, DeviceError> {
        let mut ms = 0.0;
        // SAFETY: handles live as long as the driver, and the pointer is to a local.
        unsafe { call!(self.hip, hipEventElapsedTime(&mut ms, *from, *to)) }.map(|()| ms)
    }

    fn is_idle(&mut self, stream: &Stream) -> Result<bool, DeviceError> {
        // SAFETY: handles live as long as the driver.
        self.hip.is_ready("hipStreamQuery", unsafe { (self.hip.hipStreamQuery)(*stream) })
    }

    fn synchronize(&mut self, stream: &Stream) -> Result<(), DeviceError> {
        // SAFETY: handles live as long as the driver.
        unsafe { call!(self.hip, hipStreamSynchronize(*stream)) }
    }
}

impl Drop for Hip {
    fn drop(&mut self) {
        // SAFETY: each handle is live, and is not used again.
        unsafe {
            for &event in &self.events {
                (self.hip.hipEventDestroy)(event);
            }
            for &stream in &self.streams {
                (self.hip.hipStreamDestroy)(stream);
            }
        }
    }
}
