//! Runs our kernels in a context of their own.
//!
//! Within a context, a kernel waits for room, however long that takes. Between contexts the GPU takes
//! turns, and interrupts a kernel to do so. All contexts of a process have the same addresses.

use evenbeat_backend_driver::Module;
use evenbeat_core::device::DeviceError;

use crate::api::{Api, Handle, call, get};
use crate::driver::{EVENT_DISABLE_TIMING, STREAM_NON_BLOCKING};
use crate::image::Image;
use crate::module::{self, Function};

/// Values of `CUlimit`: each thread's stack, the buffer of `printf`, and the heap.
const MEMORY_LIMITS: [u32; 3] = [0, 1, 2];

pub struct TimeSlices {
    api: Api,
    context: Handle,
    stream: Handle,
    /// Marks the end of a kernel here.
    over: Handle,
    /// The program's context, and an event there that marks when a kernel may start.
    home: Handle,
    ready: Handle,
    functions: Vec<usize>,
}

impl TimeSlices {
    pub fn new(api: &Api, gpu: i32, home: Handle, ready: Handle) -> Result<Self, DeviceError> {
        // SAFETY: these calls take only numbers and pointers to their results.
        unsafe {
            let context = get!(api, cuCtxCreate_v2(0, gpu))?;
            let mut slices = Self {
                api: api.clone(),
                context,
                stream: Handle::default(),
                over: Handle::default(),
                home,
                ready,
                functions: Vec::new(),
            };
            // Our kernels need none of that memory. A driver that refuses only wastes it.
            MEMORY_LIMITS.into_iter().for_each(|limit| _ = (api.cuCtxSetLimit)(limit, 0));
            slices.stream = get!(api, cuStreamCreate(STREAM_NON_BLOCKING))?;
            slices.over = get!(api, cuEventCreate(EVENT_DISABLE_TIMING))?;
            get!(api, cuCtxPopCurrent_v2()).map(|_| slices)
        }
    }

    pub fn load_builtins(&mut self, shared_bytes: u32) -> Result<Module<Function>, DeviceError> {
        let image = Image::check(evenbeat_kernels::PTX.to_bytes());
        let image = image.map_err(|bad| DeviceError::Refused(bad.to_string()))?;
        // SAFETY: the context lives until `drop`.
        unsafe { call!(self.api, cuCtxSetCurrent(self.context))? };
        let (_, module) = module::load(&self.api, &image, shared_bytes)?;
        self.functions = module.functions.iter().map(|function| function.handle.0).collect();
        Ok(module)
    }

    pub fn has(&self, function: &Function) -> bool {
        self.functions.contains(&function.handle.0)
    }

    /// Has `launch` submit one of those kernels, which then runs as if it were in a stream of the
    /// program's context. That context must be current.
    pub fn run_for(
        &self,
        stream: Handle,
        launch: impl FnOnce(Handle) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let api = &self.api;
        // SAFETY: all these handles outlive this, and each event is recorded in its own context.
        unsafe {
            call!(api, cuEventRecord(self.ready, stream))?;
            call!(api, cuCtxSetCurrent(self.context))?;
            call!(api, cuStreamWaitEvent(self.stream, self.ready, 0))?;
            launch(self.stream)?;
            call!(api, cuEventRecord(self.over, self.stream))?;
            call!(api, cuCtxSetCurrent(self.home))?;
            call!(api, cuStreamWaitEvent(stream, self.over, 0))
        }
    }
}

impl Drop for TimeSlices {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and takes with it all that was made in it.
        unsafe { (self.api.cuCtxDestroy_v2)(self.context) };
    }
}
