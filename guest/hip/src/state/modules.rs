//! The modules that this process has loaded, and the handles of their kernels.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use evenbeat_codeobj::kpack::Archives;
use evenbeat_core::device::Extent;
use evenbeat_guest::{GpuId, Kernel, Module, Process};
use evenbeat_guest_common::ffi::{Handle, Ptr};
use evenbeat_guest_common::status::Result;

use super::image::Code;

#[derive(Default)]
pub struct Modules {
    /// By a handle and a GPU: the binaries that are compiled into the program, and the modules that
    /// it has loaded itself.
    pub loaded: BTreeMap<(Handle, GpuId), Loaded>,
    /// On each GPU, the binaries that were sent before any use, and may have yet to load.
    pub early: BTreeMap<GpuId, Vec<Module>>,
    pub functions: HashMap<Handle, Arc<Function>>,
    pub by_stub: HashMap<(Ptr, GpuId), Arc<Function>>,
    pub archives: Archives,
}

pub struct Loaded {
    pub module: Module,
    /// Where its `__managed__` variables are.
    pub managed: HashMap<String, Extent>,
    pub functions: HashMap<String, Arc<Function>>,
    /// Both sides of each texture reference that the program has asked for.
    pub references: Vec<(Box<ReferenceWords>, Extent)>,
}

/// Room for a `textureReference`, which the program may write.
pub type ReferenceWords = [AtomicU64; 11];

/// What a `hipFunction_t` names.
pub struct Function {
    pub handle: Handle,
    pub kernel: Kernel,
    pub name: CString,
    pub module: Handle,
}

impl Modules {
    /// The module with this handle on a GPU. If there is none, code is sent for it.
    pub fn load<'a>(
        &mut self,
        process: &Process,
        (handle, gpu): (Handle, GpuId),
        code: impl FnOnce(&mut Archives) -> Code<'a>,
    ) -> Result<&mut Loaded> {
        Ok(match self.loaded.entry((handle, gpu)) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(vacant) => {
                let code = code(&mut self.archives).map_err(evenbeat_guest::Error::from)?;
                vacant.insert(Loaded::new(process.modules().load(gpu, &code)?))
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
    pub fn get(&self, handle: Handle) -> Option<&Loaded> {
        let (key, loaded) = self.loaded.range((handle, GpuId(0))..).next()?;
        (key.0 == handle).then_some(loaded)
    }
}

impl Loaded {
    pub fn new(module: Module) -> Self {
        Self { module, managed: HashMap::new(), functions: HashMap::new(), references: Vec::new() }
    }
}
