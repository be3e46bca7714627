//! Reads a peer's code before a runtime does, since those trust what they are given.

use std::borrow::Cow;
use std::ffi::CString;

use evenbeat_backend_driver::Module;
use evenbeat_codeobj::{self as codeobj, CodeObject, Global, Kernel};
use evenbeat_core::device::{DeviceAddr, DeviceError, Extent, GlobalInfo, ModuleInfo};

/// The most bytes of arguments, hidden ones included. With the ring that
/// [`ENVIRONMENT`](crate::ENVIRONMENT) asks HIP for, a full queue of such launches fits in the three
/// quarters that a stream may fill before it waits.
pub const MOST_KERNARG_BYTES: usize = 11 << 10;

/// The one code object for `arch`.
pub fn select<'a>(image: &'a [u8], arch: &str) -> Result<Cow<'a, [u8]>, DeviceError> {
    codeobj::select(image, &arch.parse().map_err(refused)?).map_err(refused)
}

/// It succeeds only if all that the file's headers point to lies within it.
pub fn parse(file: &[u8]) -> Result<CodeObject<'_>, DeviceError> {
    let code = CodeObject::parse(file).map_err(refused)?;
    if codeobj::image_len(|len| file.get(..len)).map_err(refused)? > file.len() {
        return Err(refused("the image is malformed: a section lies outside it"));
    }
    Ok(code)
}

/// A copy that a runtime can read in place.
pub fn aligned(file: &[u8]) -> Vec<u64> {
    let word = |bytes: &[u8]| std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0));
    file.chunks(8).map(word).map(u64::from_ne_bytes).collect()
}

/// The module that code loaded at `base` makes. It lacks the kernels that `find` does not give.
pub fn describe<F>(
    code: CodeObject<'_>,
    base: u64,
    handle: usize,
    find: impl Fn(&Kernel) -> Result<Option<F>, DeviceError>,
) -> Result<Module<F>, DeviceError> {
    let mut functions = Vec::new();
    let mut kernels = Vec::new();
    for kernel in code.kernels {
        if let Some(function) = find(&kernel)? {
            functions.push(function);
            kernels.push(kernel.info);
        }
    }
    let locate = |Global { name, addr, len }| GlobalInfo {
        is_managed: false,
        name,
        extent: Extent { addr: DeviceAddr(base).offset(addr), len },
    };
    let globals = code.globals.into_iter().map(locate).collect();
    let info = ModuleInfo { kernels, globals, has_state: code.has_state, made: None };
    Ok(Module { info, functions, handle })
}

pub fn check_arguments(kernel: &str, bytes: usize) -> Result<(), DeviceError> {
    if bytes > MOST_KERNARG_BYTES {
        return Err(refused(format!(
            "{kernel} takes {bytes} bytes of arguments, and the limit on ROCm is {MOST_KERNARG_BYTES}"
        )));
    }
    Ok(())
}

pub fn symbol(name: &str) -> Result<CString, DeviceError> {
    CString::new(name).map_err(|_| refused("the image is malformed: a name holds a zero byte"))
}

pub fn refused(why: impl ToString) -> DeviceError {
    DeviceError::Refused(why.to_string())
}
