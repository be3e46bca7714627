//! The calls on modules that the program loads itself.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;

use evenbeat_codeobj::select_from_file;
use evenbeat_guest::lock;
use evenbeat_guest_common::ffi::{Handle, In, Out, Ptr, require};
use evenbeat_guest_common::status::{Error, Status};

use crate::entry::api;
use crate::state::image::Image;

#[unsafe(no_mangle)]
extern "C" fn hipModuleLoad(module: Out<Handle>, path: In<u8>) -> Status {
    api(|rt| {
        module.check().and(path.name())?;
        let file = File::open(OsStr::from_bytes(path.text()?.to_bytes())).ok();
        let file = file.filter(|file| file.metadata().is_ok_and(|it| it.is_file()));
        let file = file.ok_or(Error::FileNotFound)?;
        module.set(rt.load_module(|target| Ok(select_from_file(&file, &target.parse()?)?.into()))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipModuleLoadData(module: Out<Handle>, image: In<u8>) -> Status {
    api(|rt| {
        module.check().and(image.get())?;
        // SAFETY: HIP has the program pass an image that lasts for the call.
        let code =
            |target: &str| unsafe { Image::At(image.ptr()).code(target, &mut <_>::default()) };
        module.set(rt.load_module(code)?)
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
extern "C" fn hipModuleGetFunctionCount(count: Out<u32>, module: Handle) -> Status {
    api(|rt| count.set(rt.process.modules().kernels(&rt.module(module)?)?.len() as u32))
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
