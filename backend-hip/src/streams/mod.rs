//! [`Driver`] on HIP's streams, for the modes that do not pad the bus.

mod hostcalls;
mod launch;
mod module;

use std::ffi::c_void;
use std::ptr::NonNull;
use std::time::Duration;

use evenbeat_backend_driver::{Dispatch, Driver, Module, Units};
use evenbeat_core::console::Words;
use evenbeat_core::device::{
    DeviceAddr, DeviceError, DeviceInfo, Direction, Limit, Made, Object, Region,
};
use evenbeat_core::monitor::Sensors;
use evenbeat_kernels::{SOURCE, amd_code};

use self::hostcalls::Hostcalls;
use self::module::{Function, LoadedModule};
use crate::gpu::Gpu;
use crate::runtime::{Runtime, call};
use crate::sys::{self, Stream};

/// The pause between looks at a stream that is to empty, while its kernel may be calling.
const POLL: Duration = Duration::from_micros(100);

/// One GPU, and all that we have taken from it.
pub struct Hip {
    hip: &'static Runtime,
    streams: Vec<Stream>,
    /// Those that are the program's, which are made in their order.
    program_streams: Vec<Stream>,
    events: Vec<sys::Event>,
    modules: Vec<LoadedModule>,
    hostcalls: Hostcalls,
    /// The largest stack that a program has asked for.
    stack_bytes: u64,
    gpu: Gpu,
}

impl Hip {
    pub fn new(gpu: Gpu) -> Self {
        Self {
            hip: gpu.hip,
            streams: Vec::new(),
            program_streams: Vec::new(),
            events: Vec::new(),
            modules: Vec::new(),
            hostcalls: Hostcalls::default(),
            stack_bytes: 0,
            gpu,
        }
    }
}

// SAFETY: pinned memory is a fresh allocation, and is freed only when the driver is dropped. HIP
// orders a copy with the events and the synchronisation of its stream.
unsafe impl Driver for Hip {
    type Stream = Stream;
    type Event = sys::Event;
    type Function = Function;

    fn info(&mut self) -> Result<DeviceInfo, DeviceError> {
        Ok(self.gpu.info.clone())
    }

    fn sensors(&mut self) -> Sensors {
        self.gpu.sensors()
    }

    fn reserve_units(&mut self, units: Option<u32>) -> Result<u32, DeviceError> {
        self.gpu.reserve_units(units)
    }

    fn spare_units(&self) -> u32 {
        self.gpu.split.step
    }

    fn stream(&mut self, units: Units) -> Result<Stream, DeviceError> {
        // Streams share four hardware queues, but one with a mask gets its own, even a full mask.
        let mask = self.gpu.split.mask(units);
        let mut handle = Stream::default();
        let words = mask.len() as u32;
        let mask = mask.as_ptr();
        // SAFETY: the mask is as long as we say.
        unsafe { call!(self.hip, hipExtStreamCreateWithCUMask(&mut handle, words, mask)) }?;
        self.streams.push(handle);
        self.program_streams.extend((units != Units::Reserved).then_some(handle));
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
        self.gpu.free_bytes()
    }

    fn allocate(&mut self, bytes: u64) -> Result<DeviceAddr, DeviceError> {
        self.gpu.allocate(bytes)
    }

    fn allocate_arena(&mut self, addr: DeviceAddr, bytes: u64) -> Result<DeviceAddr, DeviceError> {
        self.gpu.allocate_arena(addr, bytes)
    }

    fn pin(&mut self, bytes: usize) -> Result<NonNull<u8>, DeviceError> {
        self.gpu.pin(bytes)
    }

    fn open_console(&mut self, _: Option<DeviceAddr>) -> Result<DeviceAddr, DeviceError> {
        self.hostcalls.open_console(&mut self.gpu)
    }

    fn console(&mut self) -> Option<&mut dyn Words> {
        Some(self.hostcalls.console.as_mut()?)
    }

    fn load_builtins(&mut self) -> Result<Module<Function>, DeviceError> {
        match amd_code(&self.gpu.info.arch).map(|code| self.load(code)) {
            Some(Ok(module)) => Ok(module),
            Some(Err(_)) | None => self.load(&self.gpu.compile(SOURCE)?),
        }
    }

    fn load(&mut self, image: &[u8]) -> Result<Module<Function>, DeviceError> {
        // This thread may have opened another GPU since.
        self.hip.select(self.gpu.ordinal as u32)?;
        let (loaded, module) = module::load(self.hip, &self.gpu.info.arch, image)?;
        self.modules.push(loaded);
        Ok(module)
    }

    fn make(&mut self, object: &Object) -> Result<Module<Function>, DeviceError> {
        const STACK: u32 = 0;
        self.hip.select(self.gpu.ordinal as u32)?;
        match (object, self.hip.hipDeviceSetLimit) {
            // HIP's heap grows as kernels use it.
            (Object::Limit(Limit::Heap, _), _) => {}
            (&Object::Limit(Limit::Stack, wanted), _) if wanted <= self.stack_bytes => {}
            (&Object::Limit(Limit::Stack, wanted), Some(set)) => {
                // SAFETY: the call takes only numbers.
                let status = unsafe { set(STACK, wanted as usize) };
                let checked = self.hip.check("hipDeviceSetLimit", status);
                checked.map_err(|error| error.in_load(status.into()))?;
                self.stack_bytes = wanted;
            }
            _ => return Err(Object::unsupported()),
        }
        Ok(Made::Limit.into())
    }

    fn unload(&mut self, module: Module<Function>) -> Result<(), DeviceError> {
        self.hip.select(self.gpu.ordinal as u32)?;
        self.modules.retain(|loaded| loaded.number() != module.handle);
        Ok(())
    }

    unsafe fn launch(
        &mut self,
        stream: &Stream,
        function: &Function,
        dispatch: &Dispatch<'_>,
    ) -> Result<(), DeviceError> {
        if dispatch.cooperative {
            let each = launch::resident_blocks(self.hip, function, dispatch)?;
            self.gpu.check_resident(each, dispatch)?;
        }
        let mut buffer = DeviceAddr::default();
        if !function.buffers.is_empty() {
            let queue = self.program_streams.iter().position(|it| it == stream);
            buffer = self.hostcalls.buffer(queue.unwrap_or(0), &mut self.gpu)?;
        }
        launch::launch(self.hip, *stream, function, dispatch, buffer)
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
        self.hostcalls.serve()?;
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
        self.hostcalls.serve()?;
        // SAFETY: handles live as long as the driver.
        self.hip.is_ready("hipStreamQuery", unsafe { (self.hip.hipStreamQuery)(*stream) })
    }

    fn synchronize(&mut self, stream: &Stream) -> Result<(), DeviceError> {
        while self.hostcalls.has_callers() && !self.is_idle(stream)? {
            std::thread::sleep(POLL);
        }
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
