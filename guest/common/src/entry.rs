//! What every call goes through, so that no panic escapes, and how a call speaks to the user.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::status::{Error, Result, Status};

/// Different notices that a process prints. Any more are dropped.
const NOTICES: usize = 1024;

thread_local! {
    static CALL: Cell<&'static str> = const { Cell::new("") };
    static PER_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// The body of an exported function whose arguments are declared as words. It gives each the type
/// that a function takes it as, and calls that function, or evaluates an expression.
#[macro_export]
macro_rules! bind {
    ($rt:ident, $name:ident($($arg:ident),*) = $function:path) => {
        $crate::bind!($rt, $name($($arg),*) => $function($rt, $($arg),*))
    };
    ($rt:ident, $name:ident($($arg:ident),*) => $body:expr) => {{
        $crate::entry::name_call(stringify!($name));
        // SAFETY: the program has passed what the vendor's header declares for this call.
        $(let $arg = unsafe { $crate::entry::from_word($arg) };)*
        $body
    }};
}

/// An argument that is no float and has at most 64 bits, from the register or the slot that C passes
/// it in.
///
/// # Safety
///
/// The word's low bytes are a valid `T`.
pub unsafe fn from_word<T>(word: u64) -> T {
    const { assert!(size_of::<T>() <= size_of::<u64>() && cfg!(target_endian = "little")) };
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&word) }
}

/// Says which call this thread is in, for [`refuse_call`].
pub fn name_call(name: &'static str) {
    CALL.set(name);
}

/// Runs a call, and gives its error code.
pub fn status(call: impl FnOnce() -> Result) -> Status {
    let result = catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Error::Unknown));
    result.map_or_else(|error| error as Status, |()| 0)
}

/// Runs a call that has no error to give. It gives `None` if it fails.
pub fn quietly<T>(call: impl FnOnce() -> Result<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(call)).ok()?.ok()
}

/// Runs a call with the thread's own stream in place of the null stream.
pub fn per_thread<T>(call: impl FnOnce() -> T) -> T {
    PER_THREAD.set(true);
    let result = call();
    PER_THREAD.set(false);
    result
}

/// Whether the call in progress is one of those.
pub(crate) fn is_per_thread() -> bool {
    PER_THREAD.get()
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

/// The same, for some use of the call in progress.
pub fn refuse_call(how: &str) -> Error {
    refuse(&format!("{} {how}", CALL.get()))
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
