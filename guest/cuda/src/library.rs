//! Libraries and modules. A library's code goes to a GPU when it is first used there, and a module
//! is a library in one context. Contexts share a module if it has no variables.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{Arc, Mutex, PoisonError, RwLockReadGuard, RwLockWriteGuard};

use evenbeat_codeobj::Error::NoCode;
use evenbeat_core::device::Extent;
use evenbeat_guest::{Error as Guest, GpuId, Module, Unsupported, lock};
use evenbeat_guest_common::entry::refuse;
use evenbeat_guest_common::ffi::{Class, Handle, In, Out, Ptr, require, require_or};
use evenbeat_guest_common::status::{Error, Result};

use crate::context;
use crate::function::Function;
use crate::image;
use crate::runtime::Runtime;

const JIT_INFO_LOG_BUFFER: u32 = 3;
const JIT_ERROR_LOG_BUFFER: u32 = 5;

/// What each handle of code names.
#[derive(Default)]
pub struct Code {
    libraries: HashMap<Handle, Arc<Library>>,
    modules: HashMap<Handle, (Arc<Library>, Home)>,
    kernels: HashMap<Handle, Arc<Named>>,
    pub functions: HashMap<Handle, Arc<Function>>,
}

pub struct Library {
    handle: Handle,
    /// The context that it goes with, if the program loaded it as a module.
    owner: Option<Handle>,
    /// Whether NVIDIA's runtime loaded it, for kernels that are part of the program.
    is_compiled_in: bool,
    /// For each GPU, the code that it would be sent.
    codes: Vec<std::result::Result<Arc<[u8]>, Guest>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    instances: HashMap<Home, Instance>,
    kernels: HashMap<String, Handle>,
    /// Where the host has each `__managed__` variable that the program has asked for.
    managed: HashMap<String, Extent>,
}

/// A GPU, and a context on it.
type Home = (GpuId, Handle);

struct Instance {
    handle: Handle,
    module: Module,
    /// Whether it is known to have no variables.
    is_shared: bool,
    functions: HashMap<String, Arc<Function>>,
}

/// What a `CUkernel` names: a function of a library, on whichever GPU.
pub struct Named {
    library: Arc<Library>,
    pub name: CString,
    /// For each context that it has been used in. It spares a launch the search by name.
    functions: Mutex<Vec<(Home, Arc<Function>)>>,
}

impl Runtime {
    pub fn code(&self) -> RwLockReadGuard<'_, Code> {
        self.code.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The function that a `CUfunction` names, or that a `CUkernel` names on a GPU.
    pub fn function(&self, handle: Handle, gpu: GpuId) -> Result<Arc<Function>> {
        if handle.number(Class::Function).is_some() {
            return self.code().functions.get(&handle).cloned().ok_or(Error::InvalidHandle);
        }
        let named = self.named(handle)?;
        let home = self.home(gpu);
        if let Some((_, function)) = lock(&named.functions).iter().find(|it| it.0 == home) {
            return Ok(function.clone());
        }
        named.library.require_code(gpu)?;
        let function = self.function_in(&named.library, home, &named.name.to_string_lossy())?;
        lock(&named.functions).push((home, function.clone()));
        Ok(function)
    }

    /// The same, for a launch.
    pub fn function_to_launch(&self, handle: Handle, gpu: GpuId) -> Result<Arc<Function>> {
        self.check_launched(handle);
        self.for_launch(self.function(handle, gpu))
    }

    pub fn named(&self, kernel: Handle) -> Result<Arc<Named>> {
        self.code().kernels.get(&kernel).cloned().ok_or(Error::InvalidHandle)
    }

    /// Loads a module on this thread's GPU, and waits to hear whether the GPU takes it.
    pub fn load_module(&self, image: &[u8]) -> std::result::Result<Handle, Guest> {
        let library = self.new_library(image, Some(context::current()), false);
        self.instance(&library, self.here())
            .map(|(handle, _)| handle)
            .inspect_err(|_| self.unload(&library))
    }

    /// All the functions of a module.
    pub fn functions_of(&self, module: Handle) -> Result<Vec<Arc<Function>>> {
        let (library, home) = self.module(module)?;
        let names = self.kernel_names(&library, home)?;
        names.iter().map(|name| self.function_in(&library, home, name)).collect()
    }

    /// Unloads the modules that go with a context. Those of libraries go with a primary context only
    /// when its GPU is reset.
    pub fn unload_modules_of(&self, context: Handle) {
        for library in self.libraries() {
            if library.owner == Some(context) {
                self.unload(&library);
            } else {
                self.forget_instances(&library, |(gpu, owner), instance| {
                    owner == context && context != context::primary(gpu) && !instance.is_shared
                });
            }
        }
    }

    /// Has libraries load anew on a GPU, so that their variables start again. One with `__managed__`
    /// variables stays, and this gives where those are.
    pub fn forget_code_on(&self, gpu: GpuId) -> Vec<Ptr> {
        let mut managed = Vec::new();
        for library in self.libraries() {
            managed.extend(lock(&library.state).managed.values().map(|it| Ptr::from(it.addr)));
            self.forget_instances(&library, |(on, _), _| on == gpu);
        }
        managed
    }

    fn forget_instances(&self, library: &Library, goes: impl Fn(Home, &Instance) -> bool) {
        let State { instances, kernels, managed } = &mut *lock(&library.state);
        for (_, instance) in instances.extract_if(|&home, it| managed.is_empty() && goes(home, it))
        {
            let mut code = self.change_code();
            code.forget(&instance);
            for named in kernels.values().filter_map(|kernel| code.kernels.get(kernel)) {
                lock(&named.functions).retain(|(_, function)| function.module != instance.handle);
            }
        }
    }

    fn libraries(&self) -> Vec<Arc<Library>> {
        self.code().libraries.values().cloned().collect()
    }

    fn home(&self, gpu: GpuId) -> Home {
        (gpu, self.context_on(gpu))
    }

    fn here(&self) -> Home {
        self.home(self.current())
    }

    /// Taken after a library's state, where both are.
    fn change_code(&self) -> RwLockWriteGuard<'_, Code> {
        self.code.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn library(&self, handle: Handle) -> Result<Arc<Library>> {
        self.code().libraries.get(&handle).cloned().ok_or(Error::InvalidHandle)
    }

    fn module(&self, handle: Handle) -> Result<(Arc<Library>, Home)> {
        self.code().modules.get(&handle).cloned().ok_or(Error::InvalidHandle)
    }

    fn new_library(
        &self,
        image: &[u8],
        owner: Option<Handle>,
        is_compiled_in: bool,
    ) -> Arc<Library> {
        let gpus = self.process.gpus();
        let mut codes = Vec::<std::result::Result<_, _>>::new();
        for (gpu, info) in GpuId::all(gpus.len()).zip(gpus) {
            let twin = gpus[..gpu.index()].iter().position(|other| other.arch == info.arch);
            let select = || self.process.modules().select(gpu, image).map(Arc::from);
            codes.push(twin.map_or_else(select, |twin| codes[twin].clone()));
        }
        let handle = self.new_handle(Class::Library);
        let library =
            Arc::new(Library { handle, owner, is_compiled_in, codes, state: Mutex::default() });
        self.change_code().libraries.insert(handle, library.clone());
        library
    }

    /// Makes its handles stale. Launches already made still run.
    fn unload(&self, library: &Library) {
        let state = std::mem::take(&mut *lock(&library.state));
        for variable in state.managed.values() {
            // A later module may get its place on the GPU.
            let _ = self.process.host_memory().unregister(variable.addr);
        }
        let mut code = self.change_code();
        code.libraries.remove(&library.handle);
        state.instances.values().for_each(|instance| code.forget(instance));
        state.kernels.values().for_each(|kernel| _ = code.kernels.remove(kernel));
    }

    /// A library's module in a context, which is sent if need be.
    fn instance(
        &self,
        library: &Arc<Library>,
        home @ (gpu, _): Home,
    ) -> std::result::Result<(Handle, Module), Guest> {
        let mut state = lock(&library.state);
        if state.instance(home).is_none() {
            if !state.managed.is_empty() {
                return Err(Unsupported::SecondManagedModule.into());
            }
            let module = self.process.modules().load(gpu, &library.codes[gpu.index()].clone()?)?;
            let handle = self.new_handle(Class::Module);
            self.change_code().modules.insert(handle, (library.clone(), home));
            let instance = Instance { handle, module, is_shared: false, functions: HashMap::new() };
            state.instances.insert(home, instance);
        }
        let Instance { handle, module, .. } = state.instance(home).expect("it is there now");
        let handle = *handle;
        let module = module.clone();
        drop(state);
        if !self.process.modules().has_variables(&module)?
            && let Some(instance) = lock(&library.state).instance(home)
        {
            instance.is_shared = true;
        }
        Ok((handle, module))
    }

    fn kernel_names(&self, library: &Arc<Library>, home: Home) -> Result<Vec<String>> {
        let kernels = self.process.modules().kernels(&self.instance(library, home)?.1)?;
        Ok(kernels.iter().map(|kernel| kernel.info().name.clone()).collect())
    }

    fn function_in(&self, library: &Arc<Library>, home: Home, name: &str) -> Result<Arc<Function>> {
        let kernel = self.process.modules().kernel(&self.instance(library, home)?.1, name)?;
        let mut state = lock(&library.state);
        let instance = state.instance(home).ok_or(Error::InvalidHandle)?;
        let function = instance.functions.entry(name.into()).or_insert_with(|| {
            let function = Arc::new(Function::new(self, instance.handle, kernel));
            self.change_code().functions.insert(function.handle, function.clone());
            function
        });
        Ok(function.clone())
    }

    fn kernel_in(&self, library: &Arc<Library>, name: String) -> Result<Handle> {
        let home @ (gpu, _) = self.here();
        let found = library.require_code(gpu).and_then(|()| self.function_in(library, home, &name));
        let function = match found {
            // The runtime gets the same error when it uses the kernel, which shows whether for a launch.
            Err(Error::NoBinaryForGpu | Error::InvalidImage) if library.is_compiled_in => None,
            found => Some(self.by_name(&name, found)?),
        };
        Ok(*lock(&library.state).kernels.entry(name).or_insert_with_key(|name| {
            let handle = self.new_handle(Class::Kernel);
            let named = Named {
                library: library.clone(),
                name: CString::new(name.as_str()).unwrap_or_default(),
                functions: Mutex::new(Vec::from_iter(function.map(|function| (home, function)))),
            };
            self.change_code().kernels.insert(handle, Arc::new(named));
            handle
        }))
    }

    fn global_in(&self, library: &Arc<Library>, home: Home, name: &str) -> Result<Extent> {
        let managed = lock(&library.state).managed.get(name).copied();
        managed.map_or_else(
            || Ok(self.process.modules().global(&self.instance(library, home)?.1, name)?),
            Ok,
        )
    }
}

impl State {
    /// `__managed__` variables are the same in every context, so their module is too.
    fn instance(&mut self, home: Home) -> Option<&mut Instance> {
        let is_managed = !self.managed.is_empty();
        let serves = |(other, it): &(&Home, &mut Instance)| {
            **other == home || other.0 == home.0 && (it.is_shared || is_managed)
        };
        let nearest = self.instances.iter_mut().filter(serves).min_by_key(|it| *it.0 != home);
        nearest.map(|(_, instance)| instance)
    }
}

impl Library {
    /// Libraries try code for several GPUs, so this error is no news for the user.
    fn require_code(&self, gpu: GpuId) -> Result {
        let code = &self.codes[gpu.index()];
        require_or(!matches!(code, Err(Guest::Image(NoCode { .. }))), Error::NoBinaryForGpu)
    }
}

impl Code {
    fn forget(&mut self, instance: &Instance) {
        self.modules.remove(&instance.handle);
        instance
            .functions
            .values()
            .for_each(|function| _ = self.functions.remove(&function.handle));
    }
}

/// Its options are for a compiler, or promise that the image will last.
pub fn load_data(rt: &Runtime, library: Out<Handle>, image: In<u8>) -> Result {
    library.check()?;
    library.set(rt.new_library(image::at(&image)?, None, image::is_wrapper(&image)).handle)
}

pub fn load_file(rt: &Runtime, library: Out<Handle>, path: In<u8>) -> Result {
    library.check()?;
    library.set(rt.new_library(&image::read(&path)?, None, false).handle)
}

pub fn unload(rt: &Runtime, library: Handle) -> Result {
    rt.library(library).map(|library| rt.unload(&library))
}

pub fn get_kernel(rt: &Runtime, kernel: Out<Handle>, library: Handle, name: In<u8>) -> Result {
    kernel.check()?;
    kernel.set(rt.kernel_in(&rt.library(library)?, name.name()?)?)
}

pub fn count_kernels(rt: &Runtime, count: Out<u32>, library: Handle) -> Result {
    count.set(rt.kernel_names(&rt.library(library)?, rt.here())?.len() as u32)
}

pub fn list_kernels(rt: &Runtime, kernels: Out<Handle>, room: u32, library: Handle) -> Result {
    let library = rt.library(library)?;
    let mut names =
        rt.kernel_names(&library, rt.here())?.into_iter().take(room as usize).enumerate();
    names.try_for_each(|(at, name)| kernels.set_at(at, rt.kernel_in(&library, name)?))
}

pub fn get_module(rt: &Runtime, module: Out<Handle>, library: Handle) -> Result {
    module.set(rt.instance(&rt.library(library)?, rt.here())?.0)
}

pub fn get_global(
    rt: &Runtime,
    ptr: Out<Ptr>,
    len: Out<u64>,
    library: Handle,
    name: In<u8>,
) -> Result {
    give(ptr, len, rt.global_in(&rt.library(library)?, rt.here(), &name.name()?)?)
}

/// The host gets a copy of the variable, which is kept coherent with that of one GPU.
pub fn get_managed(
    rt: &Runtime,
    ptr: Out<Ptr>,
    len: Out<u64>,
    library: Handle,
    name: In<u8>,
) -> Result {
    let library = rt.library(library)?;
    let name = name.name()?;
    let variable = rt.global_in(&library, rt.here(), &name)?;
    let mut state = lock(&library.state);
    if state.instances.len() > 1 {
        return Err(refuse(&Unsupported::SecondManagedModule.to_string()));
    }
    if !state.managed.contains_key(&name) {
        let stream = rt.device(rt.current()).own_stream;
        state.managed.insert(name.clone(), rt.process.modules().share_variable(stream, variable)?);
    }
    give(ptr, len, state.managed[&name])
}

pub fn get_kernel_library(rt: &Runtime, library: Out<Handle>, kernel: Handle) -> Result {
    library.set(rt.named(kernel)?.library.handle)
}

pub fn load_module_file(rt: &Runtime, module: Out<Handle>, path: In<u8>) -> Result {
    module.check()?;
    module.set(rt.load_module(&image::read(&path)?)?)
}

/// Of the options, only the logs are used. The server's driver compiles PTX with its defaults.
pub fn load_module_data(
    rt: &Runtime,
    module: Out<Handle>,
    image: In<u8>,
    count: u32,
    options: In<u32>,
    values: Out<Ptr>,
) -> Result {
    let image = module.check().and(image::at(&image))?;
    let loaded = rt.load_module(image);
    let options = if count == 0 { &[] } else { options.array(count as usize)? };
    for (log, text) in [(JIT_INFO_LOG_BUFFER, None), (JIT_ERROR_LOG_BUFFER, loaded.as_ref().err())]
    {
        // The option after a log's gives its size, and gets the length of its text.
        let [buffer, size] =
            [log, log + 1].map(|option| options.iter().position(|&it| it == option));
        if let Some((buffer, size)) = buffer.zip(size) {
            let text = text.map(Guest::to_string).unwrap_or_default();
            let room = values.get_at(size)?.0 as u32 as usize;
            let _ = Out::at(values.get_at(buffer)?).set_text(&text, room);
            values.set_at(size, Ptr(text.len().min(room)))?;
        }
    }
    match loaded {
        Err(Guest::Refused(why)) if why.contains("PTX") => {
            let _ = Error::from(Guest::Refused(why));
            Err(Error::InvalidPtx)
        }
        loaded => module.set(loaded?),
    }
}

pub fn unload_module(rt: &Runtime, module: Handle) -> Result {
    let (library, _) = rt.module(module)?;
    require_or(library.owner.is_some(), Error::InvalidHandle).map(|()| rt.unload(&library))
}

pub fn get_function(rt: &Runtime, function: Out<Handle>, module: Handle, name: In<u8>) -> Result {
    function.check()?;
    let find = |(library, home)| rt.function_in(&library, home, &name.name()?);
    let found = rt.module(module).and_then(find);
    function.set(rt.by_name(&name.name().unwrap_or_default(), found)?.handle)
}

pub fn count_functions(rt: &Runtime, count: Out<u32>, module: Handle) -> Result {
    count.set(rt.functions_of(module)?.len() as u32)
}

pub fn list_functions(rt: &Runtime, functions: Out<Handle>, room: u32, module: Handle) -> Result {
    let all = rt.functions_of(module)?;
    all.iter()
        .take(room as usize)
        .enumerate()
        .try_for_each(|(at, it)| functions.set_at(at, it.handle))
}

pub fn get_module_global(
    rt: &Runtime,
    ptr: Out<Ptr>,
    len: Out<u64>,
    module: Handle,
    name: In<u8>,
) -> Result {
    let (library, home) = rt.module(module)?;
    give(ptr, len, rt.global_in(&library, home, &name.name()?)?)
}

/// Code is always loaded lazily.
pub fn get_loading_mode(mode: Out<u32>) -> Result {
    const LAZY: u32 = 2;
    mode.set(LAZY)
}

fn give(ptr: Out<Ptr>, len: Out<u64>, variable: Extent) -> Result {
    ptr.offer(variable.addr.into());
    len.offer(variable.len);
    require(!ptr.is_null() || !len.is_null())
}
