//! The calls on modules: code that is loaded in one context.

use std::time::Instant;

use evenbeat_core::device::Made;
use evenbeat_guest_common::ffi::{Handle, In, Out, Ptr, require_or};
use evenbeat_guest_common::status::{Error, Result};

use crate::current_context::current;
use crate::image;
use crate::jit::{NO_OPTIONS, Options, Outputs};
use crate::library::write_variable;
use crate::runtime::Runtime;

pub fn load_file(rt: &Runtime, module: Out<Handle>, path: In<u8>) -> Result {
    module.check()?;
    module.set(
        rt.load_module(&rt.new_library(
            &image::read(&path)?,
            Some(current()),
            false,
            &NO_OPTIONS,
        )?)?
        .0,
    )
}

pub fn load_data(rt: &Runtime, module: Out<Handle>, image: In<u8>, options: Options) -> Result {
    let image = module.check().and(image::at(&image))?;
    let outputs = Outputs::find(&options)?;
    let began = Instant::now();
    let loaded = rt.load_module(&rt.new_library(image, Some(current()), false, &options)?);
    let (handle, loaded) =
        loaded.inspect_err(|error| outputs.write("", &error.to_string(), began.elapsed()))?;
    match rt.process.modules().made(&loaded)? {
        Some(Made::Compiled(log, threads)) => {
            outputs.write(&log, "", began.elapsed());
            outputs.write_threads(threads);
        }
        _ => outputs.write("", "", began.elapsed()),
    }
    module.set(handle)
}

pub fn unload(rt: &Runtime, module: Handle) -> Result {
    let (library, _) = rt.module(module)?;
    require_or(library.owner.is_some(), Error::InvalidHandle).map(|()| rt.unload(&library))
}

pub fn get_function(rt: &Runtime, function: Out<Handle>, module: Handle, name: In<u8>) -> Result {
    function.check()?;
    let find = |(library, context)| rt.function_in(&library, context, &name.name()?);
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

pub fn get_global(
    rt: &Runtime,
    ptr: Out<Ptr>,
    len: Out<u64>,
    module: Handle,
    name: In<u8>,
) -> Result {
    let (library, context) = rt.module(module)?;
    write_variable(ptr, len, rt.global_in(&library, context, &name.name()?)?)
}

/// NVIDIA's runtime is always told to load lazily. A session that hides the bus has loaded the code
/// already, from the program's files, and each request then only finds its module. Were it told
/// otherwise, the runtime would ask for thousands that it never uses, and cuBLASLt would still load
/// its own kernels one by one.
pub fn get_loading_mode(mode: Out<u32>) -> Result {
    const LAZY: u32 = 2;
    mode.set(LAZY)
}
