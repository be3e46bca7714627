//! What HSA's functions have in common.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard};

/// `hsa_status_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(u32);

impl Status {
    pub const OK: Self = Self(0);
    pub const ERROR: Self = Self(0x1000);
    pub const INVALID_ARGUMENT: Self = Self(0x1001);
    pub const OUT_OF_RESOURCES: Self = Self(0x1008);
    pub const INVALID_PACKET: Self = Self(0x1009);
    pub const INVALID_CODE_OBJECT: Self = Self(0x1010);
    pub const INVALID_SYMBOL_NAME: Self = Self(0x1013);
    pub const UNDEFINED_VARIABLE: Self = Self(0x1015);
    pub const EXCEPTION: Self = Self(0x1016);
}

/// Where a function puts its result.
pub type Out<'a, T> = &'a mut MaybeUninit<T>;

/// Where a query puts its answer, whose type depends on the question.
#[repr(transparent)]
pub struct Answer(*mut u8);

impl Answer {
    pub fn put<T: Copy>(self, value: T) -> Status {
        // SAFETY: only HIP makes an `Answer`, with room for the type that HSA gives the question,
        // and each arm of a query puts that type.
        unsafe { self.0.cast::<T>().write_unaligned(value) };
        Status::OK
    }

    /// Puts a string and its terminator.
    pub fn text(self, text: &str) -> Status {
        for (at, byte) in text.bytes().chain([0]).enumerate() {
            Self(self.0.wrapping_add(at)).put(byte);
        }
        Status::OK
    }
}

/// A pointer of the caller's that is only handed back to it, perhaps on another thread.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Context(usize);

/// Calls `visit` on each handle until one call does not succeed.
pub fn iterate<T>(handles: impl IntoIterator<Item = T>, visit: impl FnMut(T) -> Status) -> Status {
    handles.into_iter().map(visit).find(|&status| status != Status::OK).unwrap_or(Status::OK)
}

/// Hands a result to the caller.
pub fn deliver<T>(out: Out<T>, result: Result<T, Status>) -> Status {
    result.map(|value| out.write(value)).err().unwrap_or(Status::OK)
}

/// Locks a mutex. None is ever poisoned: a panic in this library ends the process.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic aborts")
}

#[unsafe(no_mangle)]
extern "C" fn hsa_status_string(status: Status, text: Out<*const c_char>) -> Status {
    let words = match status {
        Status::OK => c"success",
        Status::INVALID_ARGUMENT => c"an argument is invalid",
        Status::OUT_OF_RESOURCES => c"the GPU is out of memory",
        Status::INVALID_PACKET => c"a packet is malformed",
        Status::INVALID_CODE_OBJECT => c"the code object is invalid",
        Status::INVALID_SYMBOL_NAME => c"there is no such symbol",
        Status::UNDEFINED_VARIABLE => c"a variable is undefined",
        Status::EXCEPTION => c"a kernel raised an exception",
        _ => c"an error",
    };
    deliver(text, Ok(words.as_ptr()))
}

/// Memory that this library never looks at.
pub type Unused = *const c_void;

/// Ends the process, as AMD's HSA runtime does when the GPU touches memory that it does not have.
pub fn abort<T>(cause: impl std::fmt::Display) -> T {
    eprintln!("Memory access fault on the simulated GPU: {cause}");
    std::process::abort()
}
