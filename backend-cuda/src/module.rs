//! Loads an image, and asks the driver what it holds.

use std::ffi::{CStr, CString};
use std::ops::Deref;

use evenbeat_backend_driver::Module;
use evenbeat_core::device::{
    DeviceAddr, DeviceError, Extent, GlobalInfo, JitOptions, KernelInfo, Made, ModuleInfo,
    NvidiaKernel, Param, THREADS_PER_BLOCK,
};

use crate::api::{Api, Handle, INVALID_VALUE, NOT_FOUND, Status, call, get};
use crate::image::Image;
use crate::link::{JIT_INFO_LOG_BUFFER, JIT_INFO_LOG_BUFFER_SIZE_BYTES, LOG_BYTES, split};

pub const JIT_ERROR_LOG_BUFFER: u32 = 5;
pub const JIT_ERROR_LOG_BUFFER_SIZE_BYTES: u32 = 6;
const MAX_THREADS_PER_BLOCK: u32 = 0;
const SHARED_SIZE_BYTES: u32 = 1;
const CONST_SIZE_BYTES: u32 = 2;
const LOCAL_SIZE_BYTES: u32 = 3;
const NUM_REGS: u32 = 4;
const PTX_VERSION: u32 = 5;
const BINARY_VERSION: u32 = 6;
const CACHE_MODE_CA: u32 = 7;
const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const CLUSTER_SIZE_MUST_BE_SET: u32 = 10;
const REQUIRED_CLUSTER: [u32; 3] = [11, 12, 13];
const NON_PORTABLE_CLUSTER_SIZE_ALLOWED: u32 = 14;

#[derive(Clone)]
pub struct Function {
    pub handle: Handle,
    /// Where each of its parameters starts.
    pub offsets: Vec<usize>,
    /// Of the blocks that wait for room on the GPU, those with the lowest number get it first.
    pub priority: i32,
}

/// The driver, in the calls of a load. The program is to get the kind of any error that they give.
pub struct Loader<'a>(pub &'a Api);

impl Loader<'_> {
    pub fn check(&self, call: &str, status: Status) -> Result<(), DeviceError> {
        self.0.check(call, status).map_err(|error| error.in_load(status.into()))
    }
}

impl Deref for Loader<'_> {
    type Target = Api;

    fn deref(&self) -> &Api {
        self.0
    }
}

/// Loads an image into the current context, whose blocks may have `shared_bytes`.
pub fn load(
    api: &Api,
    image: &Image,
    shared_bytes: u32,
) -> Result<(Handle, Module<Function>), DeviceError> {
    load_with(api, image, &Vec::new(), shared_bytes)
}

/// The same, with options for the compiler.
pub fn load_with(
    api: &Api,
    image: &Image,
    options: &JitOptions,
    shared_bytes: u32,
) -> Result<(Handle, Module<Function>), DeviceError> {
    let api = &Loader(api);
    let (handle, made) = compile(api, image, options)?;
    let describe = || {
        let mut kernels = Vec::new();
        for function in functions(api, handle)? {
            kernels.push(prepare(api, function, shared_bytes, image)?);
        }
        // The driver's order is its own affair.
        kernels.sort_by(|a, b| a.0.name.cmp(&b.0.name));
        let (kernels, functions) = kernels.into_iter().unzip();
        let globals = image.names.iter().filter_map(|it| global(api, handle, it).transpose());
        let globals = globals.collect::<Result<_, _>>()?;
        let info = ModuleInfo { kernels, globals, has_state: image.has_state, made };
        Ok((handle, Module { info, functions, handle: handle.0 }))
    };
    // SAFETY: if it fails, nothing has kept the module.
    describe().inspect_err(|_| _ = unsafe { (api.cuModuleUnload)(handle) })
}

fn compile(
    api: &Loader,
    image: &Image,
    options: &JitOptions,
) -> Result<(Handle, Option<Made>), DeviceError> {
    let (mut names, mut values) = split(options)?;
    let has_options = !names.is_empty();
    let mut log = [0u8; 1024];
    let mut info = vec![0u8; if has_options { LOG_BYTES } else { 0 }];
    names.extend([JIT_ERROR_LOG_BUFFER, JIT_ERROR_LOG_BUFFER_SIZE_BYTES]);
    values.extend([log.as_mut_ptr().expose_provenance(), log.len() - 1]);
    if has_options {
        names.extend([JIT_INFO_LOG_BUFFER, JIT_INFO_LOG_BUFFER_SIZE_BYTES]);
        values.extend([info.as_mut_ptr().expose_provenance(), LOG_BYTES - 1]);
    }
    let count = names.len() as u32;
    // SAFETY: an `Image` ends where its contents say it does, and the logs are as long as stated.
    let loaded = unsafe {
        get!(
            api,
            cuModuleLoadDataEx(image.as_ptr(), count, names.as_mut_ptr(), values.as_mut_ptr())
        )
    };
    let text = |log| CStr::from_bytes_until_nul(log).unwrap_or_default().to_string_lossy();
    let log = text(&log);
    let threads = names.iter().position(|&it| it == THREADS_PER_BLOCK).map_or(0, |at| values[at]);
    let made = has_options.then(|| Made::Compiled(text(&info).into_owned(), threads as u32));
    loaded.map(|handle| (handle, made)).map_err(|error| match error {
        DeviceError::NotLoaded(kind, why) if !log.is_empty() => {
            DeviceError::NotLoaded(kind, format!("{why}: {}", log.trim_end()))
        }
        other => other,
    })
}

fn functions(api: &Loader, module: Handle) -> Result<Vec<Handle>, DeviceError> {
    // SAFETY: the module is loaded, and the list is as long as stated.
    unsafe {
        let count = get!(api, cuModuleGetFunctionCount(module))?;
        let mut functions = vec![Handle::default(); count as usize];
        if count > 0 {
            call!(api, cuModuleEnumerateFunctions(functions.as_mut_ptr(), count, module))?;
        }
        Ok(functions)
    }
}

/// Makes a kernel ready for any launch that fits the GPU, and describes it.
fn prepare(
    api: &Loader,
    handle: Handle,
    block_shared_bytes: u32,
    image: &Image,
) -> Result<(KernelInfo, Function), DeviceError> {
    // SAFETY: the function's module is loaded, and the name is copied while it still is.
    let info = unsafe {
        call!(api, cuFuncLoad(handle))?;
        let read = |attribute| get!(api, cuFuncGetAttribute(attribute, handle)).map(|n| n as u32);
        let shared_bytes = read(SHARED_SIZE_BYTES)?;
        let dynamic = block_shared_bytes.saturating_sub(shared_bytes) as i32;
        call!(api, cuFuncSetAttribute(handle, MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))?;
        // A GPU with no clusters may refuse this.
        (api.cuFuncSetAttribute)(handle, NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
        KernelInfo {
            pointers: Vec::new(),
            name: CStr::from_ptr(get!(api, cuFuncGetName(handle))?).to_string_lossy().into_owned(),
            params: params(api, handle)?,
            max_block_threads: read(MAX_THREADS_PER_BLOCK)?,
            shared_bytes,
            private_bytes: read(LOCAL_SIZE_BYTES)?,
            registers: read(NUM_REGS)?,
            calls_host: image.calls_host,
            loses_text: image.loses_text,
            whole_blocks: true,
            amd: Default::default(),
            nvidia: NvidiaKernel {
                constant_bytes: read(CONST_SIZE_BYTES)?,
                versions: [read(PTX_VERSION)?, read(BINARY_VERSION)?],
                caches_loads: read(CACHE_MODE_CA)? != 0,
                needs_cluster: read(CLUSTER_SIZE_MUST_BE_SET).is_ok_and(|needs| needs != 0),
                cluster: REQUIRED_CLUSTER.map(|side| read(side).unwrap_or(0) as u8),
                unit_blocks: get!(api, cuOccupancyMaxActiveBlocksPerMultiprocessor(handle, 1, 0))?,
                launches_children: image.launches_children,
            },
        }
    };
    let offsets = info.params.iter().map(|param| param.offset as usize).collect();
    Ok((info, Function { handle, offsets, priority: 0 }))
}

fn params(api: &Loader, function: Handle) -> Result<Vec<Param>, DeviceError> {
    let mut params = Vec::new();
    loop {
        let mut offset = 0;
        let mut size = 0;
        // SAFETY: the function's module is loaded.
        match unsafe { (api.cuFuncGetParamInfo)(function, params.len(), &mut offset, &mut size) } {
            // The only way to count them is to ask for one too many.
            INVALID_VALUE => return Ok(params),
            status => api.check("cuFuncGetParamInfo", status)?,
        }
        params.push(Param { offset: offset as u32, size: size as u32 });
    }
}

fn global(
    api: &Loader,
    module: Handle,
    (name, &is_managed): (&String, &bool),
) -> Result<Option<GlobalInfo>, DeviceError> {
    let Ok(symbol) = CString::new(name.as_str()) else { return Ok(None) };
    let mut addr = 0;
    let mut len = 0;
    // SAFETY: the module is loaded, and the name ends in a NUL.
    match unsafe { (api.cuModuleGetGlobal_v2)(&mut addr, &mut len, module, symbol.as_ptr()) } {
        // The second is the answer for the symbols that the compiler adds for itself.
        NOT_FOUND | INVALID_VALUE => return Ok(None),
        status => api.check("cuModuleGetGlobal", status)?,
    }
    let extent = Extent { addr: DeviceAddr(addr), len };
    Ok(Some(GlobalInfo { name: name.clone(), extent, is_managed }))
}
