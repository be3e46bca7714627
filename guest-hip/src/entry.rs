//! What every call goes through: no panic escapes, and its result becomes the last error.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::ffi::In;
use crate::library::Abi;
use crate::runtime::Runtime;
use crate::status::{Error, Result, Status};

/// Different notices that a process prints. Any more are dropped.
const NOTICES: usize = 1024;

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
        runtime.process.check()?;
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

/// Runs a call that has no error to give. It gives `None` if it fails.
pub fn quietly<T>(call: impl FnOnce() -> Result<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(call)).ok()?.ok()
}

/// Prints a line on stderr, the first time only. It takes no lock, so a forked child may call it.
pub fn notice(text: &str) {
    static SEEN: [AtomicU64; NOTICES] = [const { AtomicU64::new(0) }; NOTICES];
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(text) | 1;
    for slot in &SEEN {
        match slot.compare_exchange(0, hash, Ordering::Relaxed, Ordering::Relaxed) {
            Ok(_) => return drop(RawStderr.write_all(format!("evenbeat: {text}\n").as_bytes())),
            Err(seen) if seen == hash => return,
            Err(_) => {}
        }
    }
}

/// Names what is not supported, and gives the error for it.
pub fn refuse(what: &str) -> Error {
    notice(&format!("{what} is not supported"));
    Error::NotSupported
}

/// The body of every export that `exports.txt` marks as refused.
#[unsafe(no_mangle)]
extern "C" fn evenbeat_refuse(name: In<u8>) -> Status {
    local(|| Err(refuse(&name.name()?)))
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
    let kept = quietly(|| Ok(Abi::get() >= Abi::V7)) == Some(true);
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

fn status(call: impl FnOnce() -> Result) -> Status {
    let result = catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Error::Unknown));
    result.map_or_else(|error| error as Status, |()| 0)
}

struct RawStderr;

impl Write for RawStderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // SAFETY: the bytes are readable.
        let written = unsafe { libc::write(2, bytes.as_ptr().cast(), bytes.len()) };
        usize::try_from(written).map_err(|_| io::Error::last_os_error())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
