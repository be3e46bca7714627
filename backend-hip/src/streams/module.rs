//! Loads code objects through HIP.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ptr::null_mut;

use evenbeat_backend_driver::Module;
use evenbeat_codeobj::{self as codeobj, CodeObject, Global};
use evenbeat_core::device::{DeviceError, Param};
use evenbeat_hostcalls::Server;

use super::hostcalls::{self, HOSTCALL_BUFFER, PRINT_BUFFER};
use crate::image::{self, refused, symbol};
use crate::runtime::Runtime;
use crate::sys;

/// A module, which is unloaded when this is dropped.
pub struct LoadedModule {
    hip: &'static Runtime,
    handle: sys::Module,
    /// The runtime goes on reading the file in place, and takes it to be aligned.
    file: Vec<u64>,
}

pub struct Function {
    pub handle: sys::Function,
    pub name: String,
    /// As HIP knows them. They end with these buffers.
    pub params: Vec<Param>,
    /// The offset of each buffer through which it calls its host, and that of the buffer in a server's memory.
    pub buffers: Vec<(usize, u64)>,
    /// The size of its explicit and hidden arguments together.
    pub kernarg_bytes: usize,
}

/// Loads the code for `arch` from an image.
///
/// The runtime takes no length and trusts what it reads, so it gets only one code object that we
/// have read ourselves.
pub fn load(
    hip: &'static Runtime,
    arch: &str,
    image: &[u8],
) -> Result<(LoadedModule, Module<Function>), DeviceError> {
    let file = image::select(image, arch)?;
    let code = image::parse(&file)?;
    check_managed(&code.globals)?;
    let words = image::aligned(&for_hip(&file, &code)?);
    let mut handle = sys::Module::default();
    // SAFETY: all that the file's headers point to lies within it, and it outlives the module.
    let status = unsafe { (hip.hipModuleLoadData)(&mut handle, words.as_ptr().cast()) };
    check(hip, "hipModuleLoadData", status)?;
    let loaded = LoadedModule { hip, handle, file: words };
    let base = loaded.base(&code.globals)?;
    let module = image::describe(code, base, loaded.number(), |kernel| loaded.function(kernel))?;
    Ok((loaded, module))
}

fn for_hip<'a>(file: &'a [u8], code: &CodeObject<'_>) -> Result<Cow<'a, [u8]>, DeviceError> {
    let calls_host = |code: &CodeObject<'_>| code.kernels.iter().any(|it| it.info.calls_host);
    if !calls_host(code) {
        return Ok(file.into());
    }
    let mut file = file.to_vec();
    hostcalls::hide_from_hip(&mut file);
    // The same bytes could have been anywhere in it, so it is checked again.
    let changed = image::parse(&file)?;
    let sizes =
        |code: &CodeObject<'_>| Vec::from_iter(code.kernels.iter().map(|it| it.kernarg_bytes));
    check_managed(&changed.globals)?;
    if calls_host(&changed) || sizes(&changed) != sizes(code) {
        return Err(refused("its calls on the host are declared in a way that is not supported"));
    }
    Ok(file.into())
}

/// The runtime takes any variable with `.managed` in its name for the storage of another, which it
/// then uses as a pointer without looking at whether it exists or what size it has.
fn check_managed(globals: &[Global]) -> Result<(), DeviceError> {
    let pointers: HashSet<_> =
        globals.iter().filter(|global| global.len == 8).map(|global| &*global.name).collect();
    let is_paired =
        |name: &str| name.strip_suffix(".managed").is_some_and(|name| pointers.contains(name));
    match globals.iter().all(|global| !global.name.contains(".managed") || is_paired(&global.name))
    {
        true => Ok(()),
        false => Err(refused("the image is malformed: a managed variable has no pointer")),
    }
}

impl LoadedModule {
    /// No other module that is loaded has the same.
    pub fn number(&self) -> usize {
        self.file.as_ptr().addr()
    }

    /// There is none if the runtime has passed over the kernel's note, as an older one may.
    fn function(&self, kernel: &codeobj::Kernel) -> Result<Option<Function>, DeviceError> {
        let name = kernel.info.name.clone();
        let mut params = kernel.info.params.clone();
        let mut buffers = Vec::new();
        for hidden in &kernel.hidden {
            let place = match &*hidden.kind {
                HOSTCALL_BUFFER => 0,
                // It has no room, so such a kernel prints nothing.
                PRINT_BUFFER => Server::ZEROS,
                _ => continue,
            };
            params.push(hidden.param);
            buffers.push((hidden.param.offset as usize, place));
        }
        let symbol = symbol(&name)?;
        let mut handle = sys::Function::default();
        // SAFETY: the module is loaded, and the pointers are to locals.
        let status =
            unsafe { (self.hip.hipModuleGetFunction)(&mut handle, self.handle, symbol.as_ptr()) };
        if status == sys::NOT_FOUND {
            return Ok(None);
        }
        check(self.hip, "hipModuleGetFunction", status)?;
        Ok(Some(Function {
            handle,
            name,
            params,
            buffers,
            kernarg_bytes: kernel.kernarg_bytes as usize,
        }))
    }

    /// Where the runtime put a module that has variables. Asking about each is also what lets a
    /// copy reach it.
    fn base(&self, globals: &[Global]) -> Result<u64, DeviceError> {
        let managed = globals.iter().filter_map(|global| global.name.strip_suffix(".managed"));
        let managed: HashSet<_> = managed.collect();
        let mut base = 0;
        // For a `__managed__` variable it gives memory of its own, not the module's pointer to
        // that.
        for global in globals.iter().filter(|global| !managed.contains(&*global.name)) {
            let name = symbol(&global.name)?;
            let mut addr = null_mut();
            let mut len = 0;
            // SAFETY: the module is loaded, and the pointers are to locals.
            let status = unsafe {
                (self.hip.hipModuleGetGlobal)(&mut addr, &mut len, self.handle, name.as_ptr())
            };
            check(self.hip, "hipModuleGetGlobal", status)?;
            if len > 0 {
                base = (addr as u64).wrapping_sub(global.addr);
            }
        }
        Ok(base)
    }
}

impl Drop for LoadedModule {
    fn drop(&mut self) {
        // SAFETY: the module is loaded, and none of its kernels is running.
        unsafe { (self.hip.hipModuleUnload)(self.handle) };
    }
}

/// The program is to get the kind of any error in the calls of a load.
fn check(hip: &Runtime, call: &str, status: sys::Status) -> Result<(), DeviceError> {
    hip.check(call, status).map_err(|error| error.in_load(status.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_managed_variable_needs_its_pointer() {
        let allowed = |globals: &[(&str, u64)]| {
            let global = |&(name, len): &(&str, u64)| Global { name: name.into(), addr: 0, len };
            check_managed(&globals.iter().map(global).collect::<Vec<_>>()).is_ok()
        };
        assert!(allowed(&[("x", 8), ("x.managed", 100), ("y", 3)]));
        assert!(!allowed(&[("x.managed", 100)]) && !allowed(&[("x", 64), ("x.managed", 100)]));
        assert!(!allowed(&[("x", 8), ("x.managed.1", 100)]));
    }
}
