//! What every exported call goes through, so that no panic escapes into the program.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::status::{Error, Result, Status};
use crate::stderr::print_once;

thread_local! {
    /// The name of the call that this thread is in.
    static CALL: Cell<&'static str> = const { Cell::new("") };
    static PER_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// The body of an exported function whose arguments are all declared as `u64`. Each is converted to
/// whatever type its use asks for. There are two forms:
///
/// - `name(a, b) = function` calls `function(rt, a, b)`.
/// - `name(a, b) => expression` evaluates the expression, which may use `rt`, `a` and `b`.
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

/// Gives an argument its type. C passes every argument that is no float and has at most 64 bits in
/// a register or slot of its own, so an export can declare them all as words.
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

/// Runs a call, and gives the code that a table has for its error, or else `other`.
pub fn code_of(call: impl FnOnce() -> Result, codes: &[(Error, u32)], other: u32) -> u32 {
    match status(call) {
        0 => 0,
        status => codes.iter().find(|(error, _)| *error as u32 == status).map_or(other, |it| it.1),
    }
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

/// Whether the call in progress runs in [`per_thread`].
pub(crate) fn is_per_thread() -> bool {
    PER_THREAD.get()
}

/// Names what is not supported, and gives the error for it.
pub fn refuse(what: &str) -> Error {
    print_once(&format!("{what} is not supported"));
    Error::NotSupported
}

/// The same, for some use of the call in progress.
pub fn refuse_call(how: &str) -> Error {
    refuse(&format!("{} {how}", CALL.get()))
}
