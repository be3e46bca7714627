//! Finds the function or variable that a handle names, and loads its library if need be.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{Arc, Mutex, PoisonError, RwLockReadGuard, RwLockWriteGuard};

use evenbeat_codeobj::nvidia::is_ptx;
use evenbeat_core::device::Extent;
use evenbeat_guest::{Error as Guest, GpuId, Kernel, Module, Unsupported, lock};
use evenbeat_guest_common::ffi::{Class, Handle, Ptr};
use evenbeat_guest_common::status::{Error, Result};

use crate::jit::{self, Options};
use crate::runtime::Runtime;
use crate::state::code::{Code, GpuContext, Instance, Library, LibraryKernel, LibraryState};
use crate::state::function::Function;

/// The device attribute for the shared memory that a kernel has without asking for more.
const MAX_SHARED_MEMORY_PER_BLOCK: u32 = 8;

impl Runtime {
    /// What each handle of code names.
    pub fn code(&self) -> RwLockReadGuard<'_, Code> {
        self.code.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The function that a `CUfunction` names, or that a `CUkernel` names on a GPU.
    pub fn function(&self, handle: Handle, gpu: GpuId) -> Result<Arc<Function>> {
        if handle.number(Class::Function).is_some() {
            return self.code().functions.get(&handle).cloned().ok_or(Error::InvalidHandle);
        }
        let kernel = self.library_kernel(handle)?;
        let context = self.context_for(gpu);
        if let Some((_, function)) = lock(&kernel.functions).iter().find(|it| it.0 == context) {
            return Ok(function.clone());
        }
        kernel.library.require_code(gpu)?;
        let function =
            self.function_in(&kernel.library, context, &kernel.name.to_string_lossy())?;
        lock(&kernel.functions).push((context, function.clone()));
        Ok(function)
    }

    /// The same, for a launch.
    pub fn function_to_launch(&self, handle: Handle, gpu: GpuId) -> Result<Arc<Function>> {
        self.check_launched(handle);
        self.for_launch(self.function(handle, gpu))
    }

    pub fn library_kernel(&self, kernel: Handle) -> Result<Arc<LibraryKernel>> {
        self.code().kernels.get(&kernel).cloned().ok_or(Error::InvalidHandle)
    }

    /// Loads a module on this thread's GPU, and waits to hear whether the GPU takes it.
    pub fn load_module(
        &self,
        library: &Arc<Library>,
    ) -> std::result::Result<(Handle, Module), Guest> {
        self.instance(library, self.this_context()).inspect_err(|_| self.unload(library))
    }

    /// All the functions of a module.
    pub fn functions_of(&self, module: Handle) -> Result<Vec<Arc<Function>>> {
        let (library, context) = self.module(module)?;
        let names = self.kernel_names(&library, context)?;
        names.iter().map(|name| self.function_in(&library, context, name)).collect()
    }

    /// Unloads the modules that go with a context, whose work is over.
    pub fn unload_modules_of(&self, context: Handle) {
        for library in self.libraries() {
            if library.owner == Some(context) {
                self.unload(&library);
            } else {
                self.forget_instances(&library, |(_, owner), instance| {
                    owner == context && !instance.is_shared
                });
                // If that fails, so has the process.
                let _ = self.restore_first_values(&mut lock(&library.state), context);
            }
        }
    }

    /// Has libraries load anew on a GPU, so that their variables start again. One with
    /// `__managed__` variables stays, and this gives the memory that stays with it.
    pub fn forget_code_on(&self, gpu: GpuId) -> Vec<Ptr> {
        let mut managed = Vec::new();
        for library in self.libraries() {
            let state = lock(&library.state);
            managed.extend(state.managed.values().map(|it| Ptr::from(it.addr)));
            let kept = state.instances.values().flat_map(Instance::first_values);
            managed.extend(kept.map(|it| Ptr::from(it.1)));
            drop(state);
            self.forget_instances(&library, |(on, _), _| on == gpu);
        }
        managed
    }

    fn forget_instances(&self, library: &Library, goes: impl Fn(GpuContext, &Instance) -> bool) {
        let LibraryState { instances, kernels, managed } = &mut *lock(&library.state);
        for (_, instance) in
            instances.extract_if(|&context, it| managed.is_empty() && goes(context, it))
        {
            self.free_first_values(&instance);
            let mut code = self.change_code();
            code.forget(&instance);
            for kernel in kernels.values().filter_map(|kernel| code.kernels.get(kernel)) {
                lock(&kernel.functions).retain(|(_, function)| function.module != instance.handle);
            }
        }
    }

    fn libraries(&self) -> Vec<Arc<Library>> {
        self.code().libraries.values().cloned().collect()
    }

    fn context_for(&self, gpu: GpuId) -> GpuContext {
        (gpu, self.context_on(gpu))
    }

    /// This thread's GPU and context.
    pub fn this_context(&self) -> GpuContext {
        self.context_for(self.current())
    }

    /// A thread that needs a library's state too takes that first.
    fn change_code(&self) -> RwLockWriteGuard<'_, Code> {
        self.code.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn library(&self, handle: Handle) -> Result<Arc<Library>> {
        self.code().libraries.get(&handle).cloned().ok_or(Error::InvalidHandle)
    }

    pub fn module(&self, handle: Handle) -> Result<(Arc<Library>, GpuContext)> {
        self.code().modules.get(&handle).cloned().ok_or(Error::InvalidHandle)
    }

    /// Enters an image in the table. Nothing is sent yet.
    pub fn new_library(
        &self,
        image: &[u8],
        owner: Option<Handle>,
        is_compiled_in: bool,
        options: &Options,
    ) -> Result<Arc<Library>> {
        let gpus = self.process.gpus();
        let mut codes = Vec::<std::result::Result<Arc<[u8]>, _>>::new();
        for (gpu, info) in GpuId::all(gpus.len()).zip(gpus) {
            let same_arch = gpus[..gpu.index()].iter().position(|other| other.arch == info.arch);
            let select = || self.process.modules().select(gpu, image).map(Arc::from);
            codes.push(same_arch.map_or_else(select, |same_arch| codes[same_arch].clone()));
        }
        let options = jit::for_image(options, || codes.iter().flatten().any(|it| is_ptx(it)))?;
        let handle = self.new_handle(Class::Library);
        let library = Arc::new(Library {
            handle,
            owner,
            is_compiled_in,
            codes,
            options,
            state: Mutex::default(),
        });
        self.change_code().libraries.insert(handle, library.clone());
        Ok(library)
    }

    /// Makes its handles stale. Launches already made still run.
    pub fn unload(&self, library: &Library) {
        let state = std::mem::take(&mut *lock(&library.state));
        for variable in state.managed.values() {
            // A later module may get its address on the GPU.
            let _ = self.process.host_memory().unregister(variable.addr);
        }
        state.instances.values().for_each(|instance| self.free_first_values(instance));
        let mut code = self.change_code();
        code.libraries.remove(&library.handle);
        state.instances.values().for_each(|instance| code.forget(instance));
        state.kernels.values().for_each(|kernel| _ = code.kernels.remove(kernel));
    }

    /// A library's module in a context, which is sent if need be.
    pub fn instance(
        &self,
        library: &Arc<Library>,
        context @ (gpu, _): GpuContext,
    ) -> std::result::Result<(Handle, Module), Guest> {
        let mut state = lock(&library.state);
        self.take_over(&mut state, context)?;
        if state.instance(context).is_none() {
            if !state.managed.is_empty() {
                return Err(Unsupported::SecondManagedModule.into());
            }
            let code = library.codes[gpu.index()].clone()?;
            let module = match !library.options.is_empty() && is_ptx(&code) {
                true => self.process.modules().compile(gpu, &code, &library.options),
                false => self.process.modules().load(gpu, &code),
            }?;
            let handle = self.new_handle(Class::Module);
            self.change_code().modules.insert(handle, (library.clone(), context));
            let instance = Instance {
                handle,
                module,
                is_shared: false,
                functions: HashMap::new(),
                first_values: None,
            };
            state.instances.insert(context, instance);
        }
        let Instance { handle, module, .. } = state.instance(context).expect("it is there now");
        let handle = *handle;
        let module = module.clone();
        drop(state);
        let has_variables = self.process.modules().has_variables(&module)?;
        if let Some(instance) = lock(&library.state).instance(context) {
            instance.is_shared = !has_variables;
            if instance.first_values.is_none() && library.owner.is_none() {
                instance.first_values = Some(self.keep_first_values(&module)?);
            }
        }
        Ok((handle, module))
    }

    pub fn kernel_names(&self, library: &Arc<Library>, context: GpuContext) -> Result<Vec<String>> {
        let kernels = self.process.modules().kernels(&self.instance(library, context)?.1)?;
        Ok(kernels.iter().map(|kernel| kernel.info().name.clone()).collect())
    }

    /// A function of a library's module in a context.
    pub fn function_in(
        &self,
        library: &Arc<Library>,
        context: GpuContext,
        name: &str,
    ) -> Result<Arc<Function>> {
        let kernel = self.process.modules().kernel(&self.instance(library, context)?.1, name)?;
        let mut state = lock(&library.state);
        let instance = state.instance(context).ok_or(Error::InvalidHandle)?;
        let function = instance.functions.entry(name.into()).or_insert_with(|| {
            let function = Arc::new(self.new_function(instance.handle, kernel));
            self.change_code().functions.insert(function.handle, function.clone());
            function
        });
        Ok(function.clone())
    }

    /// The handle of a library's kernel, which is made when first asked for.
    pub fn kernel_in(&self, library: &Arc<Library>, name: String) -> Result<Handle> {
        let context @ (gpu, _) = self.this_context();
        let found =
            library.require_code(gpu).and_then(|()| self.function_in(library, context, &name));
        let function = match found {
            // NVIDIA's runtime asks for kernels that it may never launch. It gets the same error
            // when it uses one, and only a launch counts for the exit status.
            Err(error) if library.is_compiled_in && error.is_of_load() => None,
            found => Some(self.by_name(&name, found)?),
        };
        Ok(*lock(&library.state).kernels.entry(name).or_insert_with_key(|name| {
            let handle = self.new_handle(Class::Kernel);
            let library_kernel = LibraryKernel {
                library: library.clone(),
                name: CString::new(name.as_str()).unwrap_or_default(),
                functions: Mutex::new(Vec::from_iter(function.map(|function| (context, function)))),
            };
            self.change_code().kernels.insert(handle, Arc::new(library_kernel));
            handle
        }))
    }

    /// Where a variable of that module lies. The host gets a copy of a `__managed__` one, which is kept
    /// coherent with that of one GPU.
    pub fn global_in(
        &self,
        library: &Arc<Library>,
        context: GpuContext,
        name: &str,
    ) -> Result<Extent> {
        if let Some(&managed) = lock(&library.state).managed.get(name) {
            return Ok(managed);
        }
        let modules = self.process.modules();
        let module = self.instance(library, context)?.1;
        let variable = modules.global(&module, name)?;
        if !modules.is_managed(&module, name)? {
            return Ok(variable);
        }
        let mut state = lock(&library.state);
        if state.instances.len() > 1 {
            return Err(evenbeat_guest::Error::from(Unsupported::SecondManagedModule).into());
        }
        if !state.managed.contains_key(name) {
            let stream = self.device(module.gpu()).own_stream;
            state.managed.insert(name.into(), modules.share_variable(stream, variable)?);
        }
        Ok(state.managed[name])
    }

    fn new_function(&self, module: Handle, kernel: Kernel) -> Function {
        let plain_shared = self.attribute(kernel.gpu(), MAX_SHARED_MEMORY_PER_BLOCK).unwrap_or(0);
        Function::new(self.new_handle(Class::Function), module, kernel, plain_shared as u32)
    }
}
