//! Modules, and the handles of their kernels.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::slice;
use std::sync::Arc;

use evenbeat_core::device::{Extent, Region};
use evenbeat_core::limits::MODULE_BYTES;
use evenbeat_guest::{GpuId, Kernel, Module, Until, lock};
use evenbeat_guest_common::ffi::{Class, Handle, In, Out, Ptr, require, require_or};
use evenbeat_guest_common::status::{Error, Result, Status};

use crate::entry::api;
use crate::runtime::Runtime;

/// A module has a variable with this after its name for the first value of each `__managed__` one.
const MANAGED_SUFFIX: &str = ".managed";

#[derive(Default)]
pub struct Modules {
    /// The program's own binaries, on each GPU that has them, and what it has loaded since.
    loaded: BTreeMap<(Handle, GpuId), Loaded>,
    /// On each GPU, the last binary that was sent before any use. Modules load in order.
    pub last_early: BTreeMap<GpuId, Module>,
    functions: HashMap<Handle, Arc<Function>>,
    by_stub: HashMap<(Ptr, GpuId), Arc<Function>>,
}

pub struct Loaded {
    pub module: Module,
    /// Where its `__managed__` variables are.
    pub managed: HashMap<String, Extent>,
    functions: HashMap<String, Arc<Function>>,
}

/// What a `hipFunction_t` names.
pub struct Function {
    pub handle: Handle,
    pub kernel: Kernel,
    pub name: CString,
    module: Handle,
}

impl Modules {
    /// The module with this handle on a GPU. If there is none, an image is sent for it.
    pub fn load<'a>(
        &mut self,
        rt: &Runtime,
        (handle, gpu): (Handle, GpuId),
        image: impl FnOnce() -> Result<&'a [u8]>,
    ) -> Result<&mut Loaded> {
        Ok(match self.loaded.entry((handle, gpu)) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(vacant) => {
                vacant.insert(Loaded::new(rt.process.modules().load(gpu, image()?)?))
            }
        })
    }

    /// Makes a module's handles stale. Launches already made still run.
    pub fn forget(&mut self, handle: Handle) -> Vec<Loaded> {
        let all =
            self.loaded.extract_if((handle, GpuId(0))..=(handle, GpuId(u8::MAX)), |_, _| true);
        let loaded: Vec<_> = all.map(|(_, loaded)| loaded).collect();
        if loaded.iter().any(|loaded| !loaded.functions.is_empty()) {
            self.functions.retain(|_, function| function.module != handle);
            self.by_stub.retain(|_, function| function.module != handle);
        }
        loaded
    }

    /// What the program calls a kernel: its `__global__` function, or else its handle.
    pub fn name_of(&self, kernel: &Kernel) -> Ptr {
        let stub = self
            .by_stub
            .iter()
            .find(|(_, function)| function.kernel == *kernel)
            .map(|((stub, _), _)| *stub);
        let handle = || self.functions.values().find(|function| function.kernel == *kernel);
        stub.or_else(|| Some(Ptr(handle()?.handle.0 as usize))).unwrap_or_default()
    }

    /// A module that the program has loaded itself, which is on one GPU.
    fn get(&self, handle: Handle) -> Option<&Loaded> {
        let (key, loaded) = self.loaded.range((handle, GpuId(0))..).next()?;
        (key.0 == handle).then_some(loaded)
    }
}

impl Loaded {
    fn new(module: Module) -> Self {
        Self { module, managed: HashMap::new(), functions: HashMap::new() }
    }

    /// Tells the module's code where a `__managed__` variable is.
    pub fn point(&mut self, rt: &Runtime, name: &str, variable: Extent) -> Result {
        // The compiler leaves out the pointer to a variable that no kernel uses.
        if rt.process.modules().global_names(&self.module)?.iter().any(|global| global == name) {
            let slot = rt.process.modules().global(&self.module, name)?;
            let gpu = self.module.gpu();
            let addr = rt.process.host_memory().reach(rt.place(variable.addr.into())?, gpu)?;
            let stream = rt.device(gpu).own_stream;
            rt.process.copies().upload(stream, slot.addr, &addr.0.to_ne_bytes())?;
            rt.process.streams().synchronize(stream)?;
        }
        self.managed.insert(name.into(), variable);
        Ok(())
    }
}

impl Runtime {
    /// The kernel that a `hipFunction_t` names.
    pub fn function(&self, handle: Handle) -> Result<Arc<Function>> {
        lock(&self.modules).functions.get(&handle).cloned().ok_or(Error::InvalidHandle)
    }

    /// The kernel that a `__global__` function's address names, on the current GPU.
    pub fn function_of(&self, stub: Ptr) -> Result<Arc<Function>> {
        self.function_on(self.current(), stub).map_err(no_function)
    }

    /// The same on any GPU, for a launch.
    pub fn function_to_launch(&self, gpu: GpuId, stub: Ptr) -> Result<Arc<Function>> {
        self.for_launch(self.function_on(gpu, stub)).map_err(no_function)
    }

    fn function_on(&self, gpu: GpuId, stub: Ptr) -> Result<Arc<Function>> {
        if let Some(function) = lock(&self.modules).by_stub.get(&(stub, gpu)) {
            return Ok(function.clone());
        }
        let (binary, module, name) = self.registered_kernel(gpu, stub)?;
        // A load waits for running kernels and holds later work back, which a kernel may need.
        let last_early = lock(&self.modules).last_early.get(&gpu).cloned();
        if let Some(last) = last_early {
            // If the GPU refuses it, that is an error only where it is used.
            let _ = self.process.modules().wait_loaded(&last);
        }
        let function = self.function_in(binary, &module, name)?;
        lock(&self.modules).by_stub.insert((stub, gpu), function.clone());
        Ok(function)
    }

    fn function_in(&self, handle: Handle, module: &Module, name: String) -> Result<Arc<Function>> {
        let kernel = self.process.modules().kernel(module, &name)?;
        let mut modules = lock(&self.modules);
        let loaded = modules.loaded.get_mut(&(handle, module.gpu())).ok_or(Error::NotFound)?;
        let function = loaded.functions.entry(name).or_insert_with_key(|name| {
            let name = CString::new(name.as_str()).unwrap_or_default();
            Arc::new(Function {
                handle: self.new_handle(Class::Function),
                kernel,
                name,
                module: handle,
            })
        });
        let function = function.clone();
        modules.functions.insert(function.handle, function.clone());
        Ok(function)
    }

    fn module(&self, handle: Handle) -> Result<Module> {
        require_or(!handle.is_null(), Error::InvalidHandle)?;
        Ok(lock(&self.modules).get(handle).ok_or(Error::NotFound)?.module.clone())
    }

    fn load_module(&self, image: &[u8]) -> Result<Handle> {
        let gpu = self.current();
        let mut loaded = Loaded::new(self.process.modules().load(gpu, image)?);
        for global in self.process.modules().global_names(&loaded.module)? {
            if let Some(name) = global.strip_suffix(MANAGED_SUFFIX) {
                let Extent { addr: initial, len } =
                    self.process.modules().global(&loaded.module, &global)?;
                let addr = self.process.host_memory().allocate_managed(gpu, len, 0)?;
                let [to, from] = [addr, initial].map(|addr| Region::linear(addr, len));
                self.copy(self.device(gpu).own_stream, to, from, Until::Done)?;
                loaded.point(self, name, Extent { addr, len })?;
            }
        }
        let handle = self.new_handle(Class::Module);
        lock(&self.modules).loaded.insert((handle, gpu), loaded);
        Ok(handle)
    }
}

fn no_function(error: Error) -> Error {
    if error == Error::NotFound { Error::InvalidDeviceFunction } else { error }
}

/// The image that starts at an address, as long as its own header says it is.
///
/// # Safety
///
/// An image is there, and stays for `'a`.
pub unsafe fn image_at<'a>(image: Ptr) -> Result<&'a [u8]> {
    image.addr()?;
    // SAFETY: `image_len` asks only for bytes that the image says it has.
    let front = |len| unsafe { slice::from_raw_parts(image.raw::<u8>(), len) };
    let len = evenbeat_codeobj::image_len(|len| Some(front(len)));
    Ok(front(len.map_err(evenbeat_guest::Error::from)?))
}

#[unsafe(no_mangle)]
extern "C" fn hipModuleLoad(module: Out<Handle>, path: In<u8>) -> Status {
    /// A bundle may hold a module of the largest size for each of several GPUs.
    const FILE_BYTES: u64 = 8 * MODULE_BYTES as u64;
    api(|rt| {
        module.check().and(path.name())?;
        let mut image = Vec::new();
        File::open(OsStr::from_bytes(path.text()?.to_bytes()))
            .and_then(|file| file.take(FILE_BYTES).read_to_end(&mut image))
            .or(Err(Error::FileNotFound))?;
        module.set(rt.load_module(&image)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipModuleLoadData(module: Out<Handle>, image: In<u8>) -> Status {
    api(|rt| {
        module.check()?;
        // SAFETY: HIP has the program pass an image that lasts for the call.
        module.set(rt.load_module(unsafe { image_at(image.ptr()) }?)?)
    })
}

/// The options that follow are for a compiler, and code objects need none.
#[unsafe(no_mangle)]
extern "C" fn hipModuleLoadDataEx(module: Out<Handle>, image: In<u8>) -> Status {
    hipModuleLoadData(module, image)
}

#[unsafe(no_mangle)]
extern "C" fn hipModuleLoadFatBinary(module: Out<Handle>, image: In<u8>) -> Status {
    hipModuleLoadData(module, image)
}

#[unsafe(no_mangle)]
extern "C" fn hipModuleUnload(module: Handle) -> Status {
    api(|rt| {
        rt.module(module)?;
        let loaded = lock(&rt.modules).forget(module);
        loaded
            .iter()
            .flat_map(|loaded| loaded.managed.values())
            .try_for_each(|variable| rt.free(variable.addr.into()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipModuleGetFunction(function: Out<Handle>, module: Handle, name: In<u8>) -> Status {
    api(|rt| {
        let name = function.check().and(name.name())?;
        let found = rt.module(module).and_then(|code| rt.function_in(module, &code, name.clone()));
        function.set(rt.by_name(&name, found)?.handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipModuleGetGlobal(
    ptr: Out<Ptr>,
    len: Out<u64>,
    module: Handle,
    name: In<u8>,
) -> Status {
    api(|rt| {
        let name = require(!ptr.is_null() || !len.is_null()).and(name.name())?;
        let code = rt.module(module)?;
        let managed = lock(&rt.modules).get(module).and_then(|it| it.managed.get(&name).copied());
        let variable = managed.map_or_else(|| rt.process.modules().global(&code, &name), Ok)?;
        ptr.offer(variable.addr.into());
        len.offer(variable.len);
        Ok(())
    })
}
