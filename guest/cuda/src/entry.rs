//! What every call goes through: a check of what it needs, and CUDA's code for its result.

use evenbeat_guest_common::entry::status;
use evenbeat_guest_common::ffi::In;
use evenbeat_guest_common::nccl;
use evenbeat_guest_common::status::{Error, Result, Status};

use crate::runtime::Runtime;

/// Runs a call that needs no session.
pub fn anywhere(call: impl FnOnce(()) -> Result) -> Status {
    status(|| call(()).map_err(translate))
}

/// Runs a query. Programs make millions, so it takes no lock, and it works after a fault.
pub fn query(call: impl FnOnce(&'static Runtime) -> Result) -> Status {
    anywhere(|()| call(Runtime::initialised()?))
}

/// Runs a call that needs a working session.
pub fn in_session(call: impl FnOnce(&'static Runtime) -> Result) -> Status {
    query(|rt| rt.check().and_then(|()| call(rt)))
}

/// Runs a call that needs this thread to have a context too.
pub fn in_context(call: impl FnOnce(&'static Runtime) -> Result) -> Status {
    in_session(|rt| rt.context().and_then(|_| call(rt)))
}

/// What the stand-in for `libnccl` passes every call to.
///
/// # Safety
///
/// As for [`nccl::call`].
#[unsafe(no_mangle)]
unsafe extern "C" fn evenbeat_nccl(name: In<u8>, arguments: &nccl::Arguments) -> u64 {
    // SAFETY: the caller's promise.
    unsafe { nccl::call(name, arguments, || Runtime::get().map(|rt| &**rt)) }
}

/// The shared calls give some codes that only HIP and CUDA's runtime have.
fn translate(error: Error) -> Error {
    match error {
        Error::InvalidConfiguration | Error::InvalidPitchValue => Error::InvalidValue,
        _ => error,
    }
}
