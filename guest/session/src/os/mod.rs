//! What the library needs from the operating system, in forms that are safe in someone else's
//! process.

pub(crate) mod address_space;
pub(crate) mod fork;
pub(crate) mod maps;
pub(crate) mod objects;
pub(crate) mod stdio;
pub(crate) mod thread;
pub(crate) mod write_marks;

use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex, poisoned or not: a library cannot give up on the process that it lives in.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tells the user something that no error code can.
pub(crate) fn say(words: &str) {
    let _ = io::stderr().write_all(format!("evenbeat: {words}\n").as_bytes());
}
