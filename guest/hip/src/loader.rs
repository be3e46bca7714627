//! Finds the kernel or variable that a stub or a handle names, and loads its module if need be.

use std::ffi::CString;
use std::ptr;
use std::sync::Arc;

use evenbeat_core::device::{Extent, Region};
use evenbeat_guest::{GpuId, Kind, Module, Until, lock};
use evenbeat_guest_common::ffi::{Class, Handle, Ptr, require_or};
use evenbeat_guest_common::status::{Error, Result};

use crate::runtime::Runtime;
use crate::state::image::Code;
use crate::state::modules::{Function, Loaded};
use crate::state::registry::{Managed, REGISTRY};
use crate::tuning;

/// A module has a variable with this after its name for the first value of each `__managed__` one.
const MANAGED_SUFFIX: &str = ".managed";

impl Runtime {
    /// The kernel that a `hipFunction_t` names.
    pub fn function(&self, handle: Handle) -> Result<Arc<Function>> {
        lock(&self.modules).functions.get(&handle).cloned().ok_or(Error::InvalidHandle)
    }

    /// The kernel that a `__global__` function's address names, on the current GPU.
    pub fn function_of(&self, stub: Ptr) -> Result<Arc<Function>> {
        self.function_on(self.current(), stub).map_err(no_function)
    }

    /// The same, where AMD's runtime also takes a `hipFunction_t` for the address.
    pub fn function_or_handle(&self, stub: Ptr) -> Result<Arc<Function>> {
        self.or_handle(stub, self.function_of(stub))
    }

    /// That on any GPU, for a launch.
    pub fn function_to_launch(&self, gpu: GpuId, stub: Ptr) -> Result<Arc<Function>> {
        self.for_launch(self.or_handle(stub, self.function_on(gpu, stub))).map_err(no_function)
    }

    /// An address comes first, since those of a program at a fixed address are as low as handles.
    fn or_handle(&self, stub: Ptr, found: Result<Arc<Function>>) -> Result<Arc<Function>> {
        match found {
            Err(Error::InvalidDeviceFunction) => self.function(Handle(stub.0 as u64)).or(found),
            _ => found,
        }
    }

    fn function_on(&self, gpu: GpuId, stub: Ptr) -> Result<Arc<Function>> {
        if let Some(function) = lock(&self.modules).by_stub.get(&(stub, gpu)) {
            return Ok(function.clone());
        }
        let (binary, module, name) = self.registered_kernel(gpu, stub)?;
        // A load waits for running kernels and holds later work back, which a kernel may need.
        let early = lock(&self.modules).early.get(&gpu).cloned().unwrap_or_default();
        // If the GPU refuses one, that is an error only where it is used.
        early.iter().for_each(|module| _ = self.process.modules().wait_loaded(module));
        if let Some(all) = lock(&self.modules).early.get_mut(&gpu) {
            all.retain(|module| !module.has_answer());
        }
        let function = self.function_in(binary, &module, name)?;
        lock(&self.modules).by_stub.insert((stub, gpu), function.clone());
        Ok(function)
    }

    /// A kernel of the module with this handle, by its mangled name.
    pub fn function_in(
        &self,
        handle: Handle,
        module: &Module,
        name: String,
    ) -> Result<Arc<Function>> {
        let kernel = self.process.modules().kernel(module, &name)?;
        tuning::mention(&name, self.process.gpu(module.gpu()));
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

    /// The module that a `hipModule_t` names.
    pub fn module(&self, handle: Handle) -> Result<Module> {
        require_or(!handle.is_null(), Error::InvalidHandle)?;
        Ok(lock(&self.modules).get(handle).ok_or(Error::NotFound)?.module.clone())
    }

    /// Loads the code that `read` gives for the current GPU's target, and gives its handle.
    pub fn load_module<'a>(&self, read: impl FnOnce(&str) -> Code<'a>) -> Result<Handle> {
        let gpu = self.current();
        let code = read(&self.process.gpu(gpu).arch).map_err(evenbeat_guest::Error::from)?;
        let mut loaded = Loaded::new(self.process.modules().load(gpu, &code)?);
        drop(code);
        for global in self.process.modules().global_names(&loaded.module)? {
            if let Some(name) = global.strip_suffix(MANAGED_SUFFIX) {
                let Extent { addr: initial, len } =
                    self.process.modules().global(&loaded.module, &global)?;
                let addr = self.process.host_memory().allocate_managed(gpu, len, 0)?;
                let [to, from] = [addr, initial].map(|addr| Region::linear(addr, len));
                self.copy(self.device(gpu).own_stream, to, from, Until::Done)?;
                self.bind_managed(&mut loaded, name, Extent { addr, len })?;
            }
        }
        let handle = self.new_handle(Class::Module);
        lock(&self.modules).loaded.insert((handle, gpu), loaded);
        Ok(handle)
    }

    /// Tells a module's code where a `__managed__` variable is.
    pub fn bind_managed(&self, loaded: &mut Loaded, name: &str, variable: Extent) -> Result {
        // The compiler leaves out the pointer to a variable that no kernel uses.
        if self.process.modules().global_names(&loaded.module)?.iter().any(|global| global == name)
        {
            let slot = self.process.modules().global(&loaded.module, name)?;
            let gpu = loaded.module.gpu();
            let addr = self.process.host_memory().reach(self.locate(variable.addr.into())?, gpu)?;
            let stream = self.device(gpu).own_stream;
            self.process.copies().upload(stream, slot.addr, &addr.0.to_ne_bytes())?;
            self.process.streams().synchronize(stream)?;
        }
        loaded.managed.insert(name.into(), variable);
        Ok(())
    }

    /// Moves a `__managed__` variable into managed memory of this process, unless it is there.
    pub fn move_to_managed(&self, variable: &Managed) -> Result<Ptr> {
        if self.locate(variable.get()).is_err() {
            let host_memory = self.process.host_memory();
            let new = Ptr::from(host_memory.allocate_managed(GpuId(0), variable.len, 0)?);
            // SAFETY: both hold `len` bytes, and the slot is as in `Managed::get`.
            unsafe {
                ptr::copy(variable.get().raw::<u8>(), new.raw(), variable.len as usize);
                variable.slot.raw::<Ptr>().write(new);
            }
        }
        Ok(variable.get())
    }

    /// The binary, loaded module and name of the kernel with this stub.
    fn registered_kernel(&self, gpu: GpuId, stub: Ptr) -> Result<(Handle, Module, String)> {
        let found = lock(&REGISTRY).kernels.find(stub);
        let (binary, name) = found.ok_or(Error::InvalidDeviceFunction)?;
        Ok((binary, self.ready_module(gpu, binary)?, name))
    }

    /// Where a variable lies on the current GPU, given the address that stands for it on the host.
    pub fn variable(&self, symbol: Ptr) -> Result<Extent> {
        let found = lock(&REGISTRY).variables.find(symbol);
        let Some((binary, name)) = found else {
            // The program names a `__managed__` variable by where it is.
            let managed = self.locate(symbol).ok().filter(|it| it.buffer.kind == Kind::Managed);
            let registered = managed.filter(|_| lock(&REGISTRY).is_managed(symbol));
            return registered.map(|pos| pos.buffer.extent).ok_or(Error::InvalidSymbol);
        };
        let module = self.ready_module(self.current(), binary)?;
        let found = self.process.modules().global(&module, &name).map_err(Error::from);
        found.map_err(|error| if error == Error::NotFound { Error::InvalidSymbol } else { error })
    }

    /// A binary's module, sent if need be, with its `__managed__` variables in place.
    fn ready_module(&self, gpu: GpuId, handle: Handle) -> Result<Module> {
        let binary = lock(&REGISTRY).binaries.get(&handle).cloned().ok_or(Error::InvalidImage)?;
        let mut modules = lock(&self.modules);
        let loaded = modules.load(&self.process, (handle, gpu), |archives| {
            // SAFETY: the image is part of the program until its binary is unregistered.
            unsafe { binary.image.code(&self.process.gpu(gpu).arch, archives) }
        })?;
        for variable in &binary.managed {
            if !loaded.managed.contains_key(&variable.name) {
                let addr = self.move_to_managed(variable)?.addr()?;
                self.bind_managed(loaded, &variable.name, Extent { addr, len: variable.len })?;
            }
        }
        Ok(loaded.module.clone())
    }
}

fn no_function(error: Error) -> Error {
    if error == Error::NotFound { Error::InvalidDeviceFunction } else { error }
}
