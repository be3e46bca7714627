//! The calls on libraries: code that is loaded wherever it is first used.

use std::time::Duration;

use evenbeat_core::device::Extent;
use evenbeat_guest::lock;
use evenbeat_guest_common::ffi::{Handle, In, Out, Ptr, require, require_or};
use evenbeat_guest_common::status::{Error, Result};

use crate::image;
use crate::jit::{Options, Outputs};
use crate::runtime::Runtime;

/// The options that follow the compiler's promise that the image will last, or give the table for
/// `cuLibraryGetUnifiedFunction`, which is refused.
pub fn load_data(rt: &Runtime, library: Out<Handle>, image: In<u8>, options: Options) -> Result {
    library.check()?;
    library.set(load(rt, image::at(&image)?, image::is_wrapper(&image), &options)?)
}

pub fn load_file(rt: &Runtime, library: Out<Handle>, path: In<u8>, options: Options) -> Result {
    library.check()?;
    library.set(load(rt, &image::read(&path)?, false, &options)?)
}

pub fn unload(rt: &Runtime, library: Handle) -> Result {
    rt.library(library).map(|library| rt.unload(&library))
}

pub fn get_kernel(rt: &Runtime, kernel: Out<Handle>, library: Handle, name: In<u8>) -> Result {
    kernel.check()?;
    kernel.set(rt.kernel_in(&rt.library(library)?, name.name()?)?)
}

pub fn count_kernels(rt: &Runtime, count: Out<u32>, library: Handle) -> Result {
    count.set(rt.kernel_names(&rt.library(library)?, rt.this_context())?.len() as u32)
}

pub fn list_kernels(rt: &Runtime, kernels: Out<Handle>, room: u32, library: Handle) -> Result {
    let library = rt.library(library)?;
    let mut names =
        rt.kernel_names(&library, rt.this_context())?.into_iter().take(room as usize).enumerate();
    names.try_for_each(|(at, name)| kernels.set_at(at, rt.kernel_in(&library, name)?))
}

pub fn get_module(rt: &Runtime, module: Out<Handle>, library: Handle) -> Result {
    module.set(rt.instance(&rt.library(library)?, rt.this_context())?.0)
}

pub fn get_global(
    rt: &Runtime,
    ptr: Out<Ptr>,
    len: Out<u64>,
    library: Handle,
    name: In<u8>,
) -> Result {
    write_variable(ptr, len, rt.global_in(&rt.library(library)?, rt.this_context(), &name.name()?)?)
}

pub fn get_managed(
    rt: &Runtime,
    ptr: Out<Ptr>,
    len: Out<u64>,
    library: Handle,
    name: In<u8>,
) -> Result {
    let library = rt.library(library)?;
    let name = name.name()?;
    let variable = rt.global_in(&library, rt.this_context(), &name)?;
    require_or(lock(&library.state).managed.contains_key(&name), Error::NotFound)?;
    write_variable(ptr, len, variable)
}

pub fn get_kernel_library(rt: &Runtime, library: Out<Handle>, kernel: Handle) -> Result {
    library.set(rt.library_kernel(kernel)?.library.handle)
}

pub fn write_variable(ptr: Out<Ptr>, len: Out<u64>, variable: Extent) -> Result {
    ptr.set_optional(variable.addr.into());
    len.set_optional(variable.len);
    require(!ptr.is_null() || !len.is_null())
}

/// Nothing is compiled until it is used, so there is nothing to tell.
fn load(rt: &Runtime, image: &[u8], is_compiled_in: bool, options: &Options) -> Result<Handle> {
    Outputs::find(options)?.write("", "", Duration::ZERO);
    Ok(rt.new_library(image, None, is_compiled_in, options)?.handle)
}
