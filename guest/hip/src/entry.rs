//! What every call goes through, and the calls that read the last error that it records.

use std::cell::Cell;

use evenbeat_guest_common::abi::Abi;
use evenbeat_guest_common::entry::{quietly, refuse, status};
use evenbeat_guest_common::ffi::In;
use evenbeat_guest_common::nccl;
use evenbeat_guest_common::status::{Error, Result, Status};

use crate::runtime::Runtime;
use crate::version::abi;

thread_local! {
    /// The result of this thread's last call.
    static LAST_RESULT: Cell<Status> = const { Cell::new(0) };
    /// Its last error that has not been read.
    static LAST_ERROR: Cell<Status> = const { Cell::new(0) };
}

/// Runs a call that needs a working session.
pub fn api(call: impl FnOnce(&'static Runtime) -> Result) -> Status {
    local(|| {
        let runtime = Runtime::get()?;
        runtime.check()?;
        call(runtime)
    })
}

/// Runs a call that needs no session.
pub fn local(call: impl FnOnce() -> Result) -> Status {
    let status = status(call);
    LAST_RESULT.set(status);
    if status != 0 && status != Error::NotReady as Status {
        LAST_ERROR.set(status);
    }
    status
}

/// The body of every export that `exports.txt` marks as refused.
#[unsafe(no_mangle)]
extern "C" fn evenbeat_refuse(name: In<u8>) -> Status {
    local(|| Err(refuse(&name.name()?)))
}

/// What the stand-in for `librccl` passes every call to.
///
/// # Safety
///
/// As for [`nccl::call`].
#[unsafe(no_mangle)]
unsafe extern "C" fn evenbeat_nccl(name: In<u8>, arguments: &nccl::Arguments) -> u64 {
    // SAFETY: the caller's promise.
    unsafe { nccl::call(name, arguments, || Runtime::get().map(|rt| &**rt)) }
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> Status {
    let last = hipPeekAtLastError();
    LAST_RESULT.set(0);
    LAST_ERROR.set(0);
    last
}

/// Before ROCm 7, a call that succeeds clears the last error.
#[unsafe(no_mangle)]
extern "C" fn hipPeekAtLastError() -> Status {
    let kept = quietly(|| Ok(abi() >= Abi::V7)) == Some(true);
    or_failure(if kept { LAST_ERROR.get() } else { LAST_RESULT.get() })
}

#[unsafe(no_mangle)]
extern "C" fn hipExtGetLastError() -> Status {
    or_failure(LAST_RESULT.take())
}

fn or_failure(last: Status) -> Status {
    match Runtime::attached() {
        Some(runtime) if last == 0 => status(|| Ok(runtime.process.check()?)),
        _ => last,
    }
}
