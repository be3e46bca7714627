//! [`Driver`] on a GPU's primary context, split into two green contexts.

use std::ffi::CStr;
use std::ptr::{self, NonNull};

use evenbeat_backend_driver::{Dispatch, Driver, Module, Pager, SharedWords, Units};
use evenbeat_core::console::{BYTES as CONSOLE_BYTES, Words};
use evenbeat_core::device::{
    Builtin, DeviceAddr, DeviceError, DeviceInfo, Direction, Extent, JitOptions, Made, NvidiaInfo,
    Object, Region, Vendor,
};
use evenbeat_core::monitor::Sensors;
use evenbeat_kernels::Kernel;

use crate::api::{
    Api, Handle, LaunchAttribute, LaunchConfig, NOT_READY, Resource, Status, call, get,
};
use crate::arena::Arena;
use crate::image::{BadImage, Image};
use crate::module::{self, Function};
use crate::nvml::Nvml;
use crate::textures::Textures;
use crate::time_slices::TimeSlices;
use crate::{clusters, console, copies, limits, link};

/// The fewest compute units that recent GPUs split off without breaking up a cluster.
const DEFAULT_RESERVED_UNITS: u32 = 8;
/// Units come in pairs, and libraries size their grids for an even number.
const SPARE_UNITS: u32 = 2;

const RESOURCE_TYPE_SM: u32 = 1;
const SPLIT_IGNORE_SM_COSCHEDULING: u32 = 1;
const GREEN_CTX_DEFAULT_STREAM: u32 = 1;
pub const STREAM_NON_BLOCKING: u32 = 1;
pub const EVENT_DISABLE_TIMING: u32 = 2;
const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: u32 = 97;
const SHARED_MEMORY_CARVEOUT: u32 = 9;
/// Above the last `CUdevice_attribute` of any driver so far.
const ATTRIBUTES: u32 = 256;

pub struct Cuda {
    api: Api,
    gpu: i32,
    nvml: Option<Nvml>,
    context: Handle,
    /// The green contexts of the reserved units and of the rest.
    split: Option<[Handle; 2]>,
    arena: Option<Arena>,
    time_slices: Option<TimeSlices>,
    /// The addresses of our functions that write to the console, if there is one.
    printers: Option<[u64; 2]>,
    host_console: Option<SharedWords>,
    textures: Textures,
    /// Released in reverse.
    owned: Vec<Owned>,
    /// Room for a launch's pointers to its arguments.
    params: Vec<*const u8>,
}

enum Owned {
    GreenContext(Handle),
    Stream(Handle),
    Event(Handle),
    Module(Handle),
    Memory(u64),
    Pinned(NonNull<u8>),
}

/// Starts the driver, and finds a GPU in it and in NVML.
pub fn find(api: &Api, ordinal: u32) -> Result<(i32, Option<Nvml>), DeviceError> {
    // SAFETY: these calls take only numbers and pointers to their results, which have room.
    unsafe {
        call!(api, cuInit(0)).map_err(unavailable)?;
        let count = get!(api, cuDeviceGetCount()).map_err(unavailable)?;
        if i64::from(ordinal) >= count.into() {
            let message = format!("no NVIDIA GPU {ordinal}: this machine has {count}");
            return Err(DeviceError::Unavailable(message));
        }
        let gpu = get!(api, cuDeviceGet(ordinal as i32)).map_err(unavailable)?;
        let mut bus_id = [0u8; 32];
        call!(api, cuDeviceGetPCIBusId(bus_id.as_mut_ptr().cast(), 31, gpu))?;
        let nvml = CStr::from_bytes_until_nul(&bus_id).ok().and_then(Nvml::open);
        Ok((gpu, nvml))
    }
}

fn unavailable(error: DeviceError) -> DeviceError {
    DeviceError::Unavailable(format!("no NVIDIA GPU: {error}"))
}

impl Cuda {
    pub fn new(api: Api, ordinal: u32) -> Result<Self, DeviceError> {
        let (gpu, nvml) = find(&api, ordinal)?;
        // SAFETY: these calls take only numbers and pointers to their results, which have room.
        unsafe {
            let context = get!(api, cuDevicePrimaryCtxRetain(gpu)).map_err(unavailable)?;
            Ok(Self {
                api,
                gpu,
                nvml,
                context,
                split: None,
                arena: None,
                time_slices: None,
                printers: None,
                host_console: None,
                textures: Textures::default(),
                owned: Vec::new(),
                params: Vec::new(),
            })
        }
    }

    /// Makes our context this thread's, since one thread may drive several GPUs.
    fn enter(&self) -> Result<(), DeviceError> {
        // SAFETY: the context is retained until `drop`.
        unsafe { call!(self.api, cuCtxSetCurrent(self.context)) }
    }

    fn attribute(&self, attribute: u32) -> Result<u32, DeviceError> {
        // SAFETY: the call takes only numbers and a pointer to its result.
        unsafe { get!(self.api, cuDeviceGetAttribute(attribute, self.gpu)).map(|n| n as u32) }
    }

    fn load_with(
        &mut self,
        image: &[u8],
        options: &JitOptions,
    ) -> Result<Module<Function>, DeviceError> {
        let code = evenbeat_codeobj::nvidia::code(image, &self.arch()?);
        let code = code.map_err(|bad| DeviceError::Refused(bad.to_string()))?;
        let refused = |bad: BadImage| DeviceError::Refused(bad.to_string());
        let mut image = Image::check(code).map_err(refused)?;
        let mut unused = options.clone();
        self.enter()?;
        if let Some(printers) = self.printers.filter(|_| image.calls_host) {
            let compile = |ptx: &CStr| {
                let cubin = console::compile(&self.api, ptx.to_bytes(), options.clone()).ok();
                cubin.inspect(|_| unused.clear())
            };
            image.redirect(printers, compile).map_err(refused)?;
        }
        let shared_bytes = self.attribute(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let (handle, module) = module::load_with(&self.api, &image, &unused, shared_bytes)?;
        self.owned.push(Owned::Module(handle));
        if image.loses_text && self.host_console.is_none() {
            self.unload(module)?;
            let why = "its printf or assert is built in a way that would show the text on the bus";
            return Err(DeviceError::Refused(why.into()));
        }
        Ok(module)
    }

    fn arch(&self) -> Result<String, DeviceError> {
        Ok(format!("sm_{}{}", self.attribute(75)?, self.attribute(76)?))
    }

    fn green_context(&mut self, units: &mut Resource) -> Result<Handle, DeviceError> {
        // SAFETY: the driver filled in `units`, and made the descriptor.
        let context = unsafe {
            let descriptor = get!(self.api, cuDevResourceGenerateDesc(units, 1))?;
            get!(self.api, cuGreenCtxCreate(descriptor, self.gpu, GREEN_CTX_DEFAULT_STREAM))?
        };
        self.owned.push(Owned::GreenContext(context));
        Ok(context)
    }

    fn is_done(&self, call: &str, status: Status) -> Result<bool, DeviceError> {
        if status == NOT_READY { Ok(false) } else { self.api.check(call, status).map(|()| true) }
    }
}

// SAFETY: `pin` hands out whole allocations of the driver, which only `drop` frees. CUDA orders a
// copy with the events and the synchronisation of its stream.
unsafe impl Driver for Cuda {
    type Stream = Handle;
    type Event = Handle;
    type Function = Function;

    fn info(&mut self) -> Result<DeviceInfo, DeviceError> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given.
        unsafe { call!(self.api, cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.gpu))? };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        // The numbers are those of `CUdevice_attribute`.
        let read = |attribute| self.attribute(attribute);
        Ok(DeviceInfo {
            vendor: Vendor::Nvidia,
            name: name.to_string_lossy().into_owned(),
            arch: self.arch()?,
            arena: Extent::default(),
            page_bytes: 0,
            // A time slice is about 2 ms, and this is half that at the memory's rate. Under MPS,
            // contexts run together.
            preemption_bytes: match read(133).unwrap_or(0) {
                0 => 2 * u64::from(read(36)?) * u64::from(read(37)?) / 8,
                _ => 0,
            },
            compute_units: read(16)?,
            reserved_units: 0,
            wave_size: read(10)?,
            max_block_threads: read(1)?,
            max_block: [read(2)?, read(3)?, read(4)?],
            max_grid: [read(5)?, read(6)?, read(7)?],
            block_shared_bytes: read(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            unit_shared_bytes: read(81)?,
            unit_threads: read(39)?,
            unit_registers: read(82)?,
            l2_bytes: read(38)?,
            clock_khz: read(13)?,
            memory_clock_khz: read(36)?,
            memory_bus_bits: read(37)?,
            // `%globaltimer` counts nanoseconds.
            timer_khz: 1_000_000,
            cooperative: read(95)? != 0,
            amd: Default::default(),
            nvidia: NvidiaInfo {
                // SAFETY: the call takes only a pointer to its result.
                version: unsafe { get!(self.api, cuDriverGetVersion())? },
                driver: self.nvml.and_then(Nvml::driver),
                link: self.nvml.and_then(Nvml::link),
                attributes: (0..ATTRIBUTES).map(|at| Some(read(at).ok()? as i32)).collect(),
                clusters: Vec::new(),
            },
        })
    }

    fn copies_block(&self) -> bool {
        self.nvml.is_some_and(crate::evidence::is_confidential)
    }

    fn sensors(&mut self) -> Sensors {
        let nvml = self.nvml;
        Box::new(move |sensor| nvml?.read(sensor))
    }

    fn reserve_units(&mut self, units: Option<u32>) -> Result<u32, DeviceError> {
        let units = units.unwrap_or(DEFAULT_RESERVED_UNITS);
        if units == 0 {
            return Ok(0);
        }
        self.enter()?;
        let flags = if units < DEFAULT_RESERVED_UNITS { SPLIT_IGNORE_SM_COSCHEDULING } else { 0 };
        let mut whole = Resource::default();
        let mut reserved = Resource::default();
        let mut rest = Resource::default();
        let mut groups = 1;
        // SAFETY: there is room for the one group asked for, and for the remainder.
        unsafe {
            call!(self.api, cuDeviceGetDevResource(self.gpu, &raw mut whole, RESOURCE_TYPE_SM))?;
            let first = &raw mut reserved;
            let others = &raw mut rest;
            call!(
                self.api,
                cuDevSmResourceSplitByCount(first, &mut groups, &whole, others, flags, units)
            )?;
        }
        if groups != 1 || rest.units == 0 {
            let message = format!("cannot split {units} of {} compute units off", whole.units);
            return Err(DeviceError::Refused(message));
        }
        self.split = Some([self.green_context(&mut reserved)?, self.green_context(&mut rest)?]);
        Ok(whole.units - rest.units)
    }

    fn spare_units(&self) -> u32 {
        SPARE_UNITS
    }

    fn stream(&mut self, units: Units) -> Result<Handle, DeviceError> {
        self.enter()?;
        // SAFETY: the green contexts live until `drop`.
        let stream = unsafe {
            match (self.split, units) {
                (None, _) | (_, Units::All) => get!(self.api, cuStreamCreate(STREAM_NON_BLOCKING))?,
                (Some([green, _]), Units::Reserved) | (Some([_, green]), Units::Rest) => {
                    get!(self.api, cuGreenCtxStreamCreate(green, STREAM_NON_BLOCKING, 0))?
                }
            }
        };
        self.owned.push(Owned::Stream(stream));
        Ok(stream)
    }

    fn survey(&mut self, &stream: &Handle, info: &mut DeviceInfo) -> Result<(), DeviceError> {
        if clusters::are_supported(info) {
            let kernel = self.load(clusters::KERNEL)?.functions[0].handle;
            info.nvidia.clusters = clusters::count(&self.api, info, kernel, stream)?;
        }
        Ok(())
    }

    fn event(&mut self, keeps_time: bool) -> Result<Handle, DeviceError> {
        self.enter()?;
        let flags = if keeps_time { 0 } else { EVENT_DISABLE_TIMING };
        // SAFETY: the call takes only flags and a pointer to its result.
        let event = unsafe { get!(self.api, cuEventCreate(flags))? };
        self.owned.push(Owned::Event(event));
        Ok(event)
    }

    fn free_bytes(&mut self) -> Result<u64, DeviceError> {
        self.enter()?;
        // SAFETY: the call takes only pointers to its results.
        unsafe { get!(self.api, cuMemGetInfo_v2(&mut 0)) }
    }

    fn allocate(&mut self, bytes: u64) -> Result<DeviceAddr, DeviceError> {
        self.enter()?;
        // SAFETY: the call takes only a size and a pointer to its result.
        let addr = unsafe { get!(self.api, cuMemAlloc_v2(bytes))? };
        self.owned.push(Owned::Memory(addr));
        Ok(DeviceAddr(addr))
    }

    fn allocate_arena(
        &mut self,
        wanted: DeviceAddr,
        bytes: u64,
    ) -> Result<DeviceAddr, DeviceError> {
        self.enter()?;
        let arena = Arena::new(&self.api, self.context, self.gpu, wanted, bytes)?;
        Ok(self.arena.insert(arena).addr())
    }

    fn pager(&mut self) -> Option<Box<dyn Pager>> {
        Some(Box::new(self.arena.clone()?))
    }

    /// Confidential mode has this call, and refuses to register memory that a process already has.
    fn pin(&mut self, bytes: usize) -> Result<NonNull<u8>, DeviceError> {
        self.enter()?;
        // SAFETY: the call takes only numbers and a pointer to its result.
        let start = NonNull::new(unsafe { get!(self.api, cuMemHostAlloc(bytes, 0))? });
        let start = start.ok_or_else(|| DeviceError::Refused("no pinned memory".into()))?;
        self.owned.push(Owned::Pinned(start));
        Ok(start)
    }

    fn load_builtins(&mut self) -> Result<Module<Function>, DeviceError> {
        let mut module = self.load(evenbeat_kernels::PTX.to_bytes())?;
        // These stand in for what a local GPU does at once, so they go ahead of a grid's waiting blocks.
        let urgent = [
            Kernel::Progress,
            Kernel::CopyIn,
            Kernel::CopyOut,
            Kernel::Patch,
            Kernel::Scan,
            Kernel::Announce,
        ];
        let mut greatest = 0;
        // SAFETY: the call takes only pointers to its results.
        unsafe { call!(self.api, cuCtxGetStreamPriorityRange(&mut 0, &raw mut greatest))? };
        // By default these would ask for the shared memory of 32 resident blocks. A unit cannot
        // change how much it has while a block runs, so they would not get in beside large blocks.
        let small =
            [Kernel::Progress, Kernel::CopyIn, Kernel::CopyOut, Kernel::Announce].map(Kernel::name);
        for (kernel, function) in module.info.kernels.iter().zip(&mut module.functions) {
            if urgent.map(Kernel::name).contains(&kernel.name.as_str()) {
                function.priority = greatest;
            }
            if small.contains(&kernel.name.as_str()) {
                let handle = function.handle;
                // SAFETY: the function's module is loaded.
                unsafe { call!(self.api, cuFuncSetAttribute(handle, SHARED_MEMORY_CARVEOUT, 0))? };
            }
        }
        Ok(module)
    }

    fn load_time_sliced(&mut self) -> Result<Option<Module<Function>>, DeviceError> {
        let shared_bytes = self.attribute(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let ready = self.event(false)?;
        // A GPU in an exclusive compute mode has room for only one context.
        let Ok(slices) = TimeSlices::new(&self.api, self.gpu, self.context, ready) else {
            return Ok(None);
        };
        self.time_slices.insert(slices).load_builtins(shared_bytes).map(Some)
    }

    fn open_console(&mut self, addr: Option<DeviceAddr>) -> Result<DeviceAddr, DeviceError> {
        let addr = match addr {
            Some(addr) => addr,
            None => {
                let len = CONSOLE_BYTES as usize;
                let start = self.pin(len)?;
                // SAFETY: the memory is new, and only `drop` frees it.
                self.host_console.insert(unsafe { SharedWords::new(start, len) }).addr()
            }
        };
        self.enter()?;
        let may_stall = self.host_console.is_none() && self.split.is_none();
        let table = self.load(&console::functions(&self.api, addr.0, may_stall)?)?.info.globals;
        self.printers = Some(console::addresses(&self.api, &table)?);
        Ok(addr)
    }

    fn console(&mut self) -> Option<&mut dyn Words> {
        Some(self.host_console.as_mut()?)
    }

    fn replace_builtin(&mut self, &stream: &Handle, kernel: &Builtin) -> Result<bool, DeviceError> {
        self.enter()?;
        copies::replace_builtin(&self.api, stream, kernel)
    }

    fn load(&mut self, image: &[u8]) -> Result<Module<Function>, DeviceError> {
        self.load_with(image, &Vec::new())
    }

    fn make(&mut self, object: &Object) -> Result<Module<Function>, DeviceError> {
        self.enter()?;
        let Self { api, textures, .. } = self;
        Ok(match *object {
            Object::Limit(limit, wanted) => limits::raise(api, limit, wanted)?.into(),
            Object::Link(ref options, ref inputs) => {
                let (cubin, log) = link::link(api, options, inputs)?;
                Made::Linked(cubin.into(), log).into()
            }
            Object::Compiled(ref options, ref image) => self.load_with(image, options)?,
            Object::Array(shape, levels) => textures.make_array(api, shape, levels)?,
            Object::Texture(texels, sampler, view) => {
                textures.make_texture(api, texels, sampler, view)?.into()
            }
        })
    }

    fn unload(&mut self, module: Module<Function>) -> Result<(), DeviceError> {
        self.enter()?;
        module.info.made.iter().for_each(|made| self.textures.destroy(&self.api, made));
        let is_it = |it: &mut Owned| matches!(it, Owned::Module(it) if it.0 == module.handle);
        match self.owned.extract_if(.., is_it).next() {
            // SAFETY: the module is loaded, and its functions have gone with `module`.
            Some(Owned::Module(handle)) => unsafe { call!(self.api, cuModuleUnload(handle)) },
            _ => Ok(()),
        }
    }

    unsafe fn launch(
        &mut self,
        &stream: &Handle,
        function: &Function,
        dispatch: &Dispatch<'_>,
    ) -> Result<(), DeviceError> {
        self.enter()?;
        let &Dispatch { grid, block, cluster, shared_bytes, cooperative, args, .. } = dispatch;
        let priority = LaunchAttribute::priority(function.priority);
        let all = [LaunchAttribute::cooperative(), priority, LaunchAttribute::cluster(cluster)];
        let wanted = &all[usize::from(!cooperative)..2 + usize::from(cluster != [0; 3])];
        let attributes = wanted.as_ptr();
        let attribute_count = wanted.len() as u32;
        self.params.clear();
        self.params.extend(function.offsets.iter().map(|&at| args.as_ptr().wrapping_add(at)));
        let kernel = function.handle;
        let params = self.params.as_mut_ptr();
        let launch = |stream| {
            let config =
                LaunchConfig { grid, block, shared_bytes, stream, attributes, attribute_count };
            // SAFETY: the caller promises that each parameter lies within `args`, and the driver has
            // copied them by the time it returns.
            unsafe { call!(self.api, cuLaunchKernelEx(&config, kernel, params, ptr::null_mut())) }
        };
        match self.time_slices.as_ref().filter(|slices| slices.has(function)) {
            Some(slices) => slices.run_for(stream, launch),
            None => launch(stream),
        }
    }

    unsafe fn copy(
        &mut self,
        &stream: &Handle,
        direction: Direction,
        host: NonNull<u8>,
        gpu: Region,
    ) -> Result<(), DeviceError> {
        self.enter()?;
        // SAFETY: the caller promises the same.
        unsafe { copies::dma(&self.api, stream, direction, host, gpu) }
    }

    fn record(&mut self, &stream: &Handle, &event: &Handle) -> Result<(), DeviceError> {
        self.enter()?;
        // SAFETY: streams and events live until `drop`.
        unsafe { call!(self.api, cuEventRecord(event, stream)) }
    }

    fn is_reached(&mut self, &event: &Handle) -> Result<bool, DeviceError> {
        self.enter()?;
        // SAFETY: events live until `drop`.
        self.is_done("cuEventQuery", unsafe { (self.api.cuEventQuery)(event) })
    }

    fn wait(&mut self, &stream: &Handle, &event: &Handle) -> Result<(), DeviceError> {
        self.enter()?;
        // SAFETY: streams and events live until `drop`.
        unsafe { call!(self.api, cuStreamWaitEvent(stream, event, 0)) }
    }

    fn elapsed_ms(&mut self, &from: &Handle, &to: &Handle) -> Result<f32, DeviceError> {
        self.enter()?;
        // SAFETY: events live until `drop`.
        unsafe { get!(self.api, cuEventElapsedTime(from, to)) }
    }

    fn is_idle(&mut self, &stream: &Handle) -> Result<bool, DeviceError> {
        self.enter()?;
        // SAFETY: streams live until `drop`.
        self.is_done("cuStreamQuery", unsafe { (self.api.cuStreamQuery)(stream) })
    }

    fn synchronize(&mut self, &stream: &Handle) -> Result<(), DeviceError> {
        self.enter()?;
        // SAFETY: streams live until `drop`.
        unsafe { call!(self.api, cuStreamSynchronize(stream)) }
    }
}

impl Drop for Cuda {
    /// After a fault most of these calls fail, and releasing the context frees what they leave.
    fn drop(&mut self) {
        self.time_slices = None;
        let _ = self.enter();
        self.textures.destroy_all(&self.api);
        self.arena = None;
        let api = &self.api;
        // SAFETY: each thing is ours, is released once, and goes before what it was made from.
        unsafe {
            for thing in self.owned.drain(..).rev() {
                match thing {
                    Owned::GreenContext(context) => (api.cuGreenCtxDestroy)(context),
                    Owned::Stream(stream) => (api.cuStreamDestroy_v2)(stream),
                    Owned::Event(event) => (api.cuEventDestroy_v2)(event),
                    Owned::Module(module) => (api.cuModuleUnload)(module),
                    Owned::Memory(addr) => (api.cuMemFree_v2)(addr),
                    Owned::Pinned(start) => (api.cuMemFreeHost)(start.as_ptr()),
                };
            }
            (api.cuCtxSetCurrent)(Handle::default());
            (api.cuDevicePrimaryCtxRelease_v2)(self.gpu);
        }
    }
}
