//! Threads that are fit to live in someone else's process.
//!
//! They are not `std`'s, which take the dynamic loader's lock as they start. `dlopen` holds that
//! lock while a library's constructors run, so a constructor that waited for one would hang.

use std::ffi::{CStr, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

type Start = (&'static CStr, Box<dyn FnOnce() + Send>);

/// A thread, which runs on by itself if this is dropped.
pub(crate) struct Thread(libc::pthread_t);

/// Starts a thread that takes none of the signals that are meant for the program's own.
pub(crate) fn spawn(
    name: &'static CStr,
    run: impl FnOnce() + Send + 'static,
) -> io::Result<Thread> {
    let start: *mut Start = Box::into_raw(Box::new((name, Box::new(run))));
    let mut blocked = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    let mut thread = MaybeUninit::uninit();
    // SAFETY: each value is filled before it is read, and `start` goes to exactly one owner.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
        let error = libc::pthread_create(thread.as_mut_ptr(), ptr::null(), main, start.cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        if error != 0 {
            drop(Box::from_raw(start));
            return Err(io::Error::from_raw_os_error(error));
        }
        Ok(Thread(thread.assume_init()))
    }
}

/// The calling thread's number in Linux. glibc has a function for it only since 2.30.
pub(crate) fn id() -> libc::pid_t {
    // SAFETY: the call takes nothing.
    unsafe { libc::syscall(libc::SYS_gettid) as libc::pid_t }
}

impl Thread {
    /// Waits for the thread to end, unless it is this one.
    pub(crate) fn join(self) {
        let thread = ManuallyDrop::new(self);
        // SAFETY: the thread has been neither joined nor detached.
        if unsafe { libc::pthread_join(thread.0, ptr::null_mut()) } != 0 {
            drop(ManuallyDrop::into_inner(thread));
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: the thread has been neither joined nor detached.
        unsafe { libc::pthread_detach(self.0) };
    }
}

extern "C" fn main(start: *mut c_void) -> *mut c_void {
    // SAFETY: `spawn` gave this box away, and the name is a C string.
    let run = unsafe {
        let (name, run) = *Box::from_raw(start.cast::<Start>());
        libc::pthread_setname_np(libc::pthread_self(), name.as_ptr());
        run
    };
    let _ = catch_unwind(AssertUnwindSafe(run));
    ptr::null_mut()
}
