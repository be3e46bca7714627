//! The calls on modules that the program loads itself.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use evenbeat_core::limits::MODULE_BYTES;
use evenbeat_guest::lock;
use evenbeat_guest_common::ffi::{Handle, In, Out, Ptr, require};
use evenbeat_guest_common::status::{Error, Status};

use crate::entry::api;
use crate::loader::image_at;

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
        ptr.set_optional(variable.addr.into());
        len.set_optional(variable.len);
        Ok(())
    })
}
