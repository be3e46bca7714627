//! Libraries and modules.
//!
//! A library's code is asked for when it is first used on a GPU, and a module is a library in one
//! context. Contexts share a module if it has no variables.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{Arc, Mutex};

use evenbeat_codeobj::Error::NoCode;
use evenbeat_core::device::{DeviceAddr, Extent, JitOptions};
use evenbeat_guest::{Error as Guest, GpuId, Module};
use evenbeat_guest_common::ffi::{Handle, require_or};
use evenbeat_guest_common::status::{Error, Result};

use super::function::Function;

/// What each handle of code names.
#[derive(Default)]
pub struct Code {
    pub libraries: HashMap<Handle, Arc<Library>>,
    pub modules: HashMap<Handle, (Arc<Library>, GpuContext)>,
    pub kernels: HashMap<Handle, Arc<LibraryKernel>>,
    pub functions: HashMap<Handle, Arc<Function>>,
}

/// An image that the program has loaded.
pub struct Library {
    pub handle: Handle,
    /// The context that it goes with, if the program loaded it as a module.
    pub owner: Option<Handle>,
    /// Whether NVIDIA's runtime loaded it, for kernels that are part of the program.
    pub is_compiled_in: bool,
    /// For each GPU, the code that it would be sent.
    pub codes: Vec<std::result::Result<Arc<[u8]>, Guest>>,
    /// For the compiler, where that is PTX.
    pub options: JitOptions,
    pub state: Mutex<LibraryState>,
}

#[derive(Default)]
pub struct LibraryState {
    pub instances: HashMap<GpuContext, Instance>,
    pub kernels: HashMap<String, Handle>,
    /// Where the host has each `__managed__` variable that the program has asked for.
    pub managed: HashMap<String, Extent>,
}

/// A GPU, and a context on it.
pub type GpuContext = (GpuId, Handle);

/// A library's code as a module in one context.
pub struct Instance {
    pub handle: Handle,
    pub module: Module,
    /// Whether it is known to have no variables, so that every context on its GPU can use it.
    pub is_shared: bool,
    pub functions: HashMap<String, Arc<Function>>,
    /// If it has `__managed__` variables, and so may outlive its context: its other variables, and the
    /// allocations that hold their first values. It is `None` until the module has loaded.
    pub first_values: Option<Vec<(Extent, DeviceAddr)>>,
}

/// What a `CUkernel` names: a function of a library, on whichever GPU.
pub struct LibraryKernel {
    pub library: Arc<Library>,
    pub name: CString,
    /// For each context that it has been used in. It spares a launch the search by name.
    pub functions: Mutex<Vec<(GpuContext, Arc<Function>)>>,
}

impl LibraryState {
    /// The instance that serves a context. `__managed__` variables are the same in every context,
    /// so their module is too.
    pub fn instance(&mut self, context: GpuContext) -> Option<&mut Instance> {
        let is_managed = !self.managed.is_empty();
        let serves = |(other, it): &(&GpuContext, &mut Instance)| {
            **other == context || other.0 == context.0 && (it.is_shared || is_managed)
        };
        let nearest = self.instances.iter_mut().filter(serves).min_by_key(|it| *it.0 != context);
        nearest.map(|(_, instance)| instance)
    }
}

impl Instance {
    pub fn first_values(&self) -> &[(Extent, DeviceAddr)] {
        self.first_values.as_deref().unwrap_or_default()
    }
}

impl Library {
    /// Libraries try code for several GPUs, so this error is no news for the user.
    pub fn require_code(&self, gpu: GpuId) -> Result {
        let code = &self.codes[gpu.index()];
        require_or(!matches!(code, Err(Guest::Image(NoCode { .. }))), Error::NoBinaryForGpu)
    }
}

impl Code {
    pub fn forget(&mut self, instance: &Instance) {
        self.modules.remove(&instance.handle);
        instance
            .functions
            .values()
            .for_each(|function| _ = self.functions.remove(&function.handle));
    }
}
