//! Lends the terminal to a command that asks for a password, or about a host's key.
//!
//! The command has a process group of its own, so that Ctrl-C and Ctrl-Z do not reach it during a
//! session. So the kernel stops it when it turns to the terminal, and it is then put in the foreground
//! until it has logged in.

use std::fs::File;
use std::mem::MaybeUninit;
use std::sync::Mutex;

use rustix::process::Pid;
use rustix::termios::{tcgetpgrp, tcsetpgrp};

/// Held while the terminal changes hands.
static TURN: Mutex<()> = Mutex::new(());

/// Dropping it gives the terminal back.
pub struct Loan {
    terminal: File,
    lender: Pid,
    borrower: Pid,
}

impl Loan {
    /// Between two process groups. `None` unless the lender is in the foreground.
    pub fn new(lender: Pid, borrower: Pid) -> Option<Self> {
        let terminal = File::open("/dev/tty").ok()?;
        pass(&terminal, lender, borrower).then(|| Self { terminal, lender, borrower })
    }

    /// Whether it is still the borrower's.
    pub fn stands(&self) -> bool {
        tcgetpgrp(&self.terminal) == Ok(self.borrower)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        pass(&self.terminal, self.borrower, self.lender);
    }
}

/// `None` if the process has gone, or its group is outside this namespace.
pub fn group_of(process: Pid) -> Option<Pid> {
    // SAFETY: it takes only a number.
    Pid::from_raw(unsafe { libc::getpgid(process.as_raw_nonzero().get()) }.max(0))
}

fn pass(terminal: &File, from: Pid, to: Pid) -> bool {
    let _turn = TURN.lock();
    tcgetpgrp(terminal) == Ok(from) && unstopped(|| tcsetpgrp(terminal, to).is_ok())
}

/// From the background, a change to the terminal stops a process unless it blocks this signal.
fn unstopped<T>(change: impl FnOnce() -> T) -> T {
    let mut blocked = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    // SAFETY: each set is filled in before it is read, and only this thread's mask changes.
    unsafe {
        libc::sigemptyset(blocked.as_mut_ptr());
        libc::sigaddset(blocked.as_mut_ptr(), libc::SIGTTOU);
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let outcome = change();
    // SAFETY: the call above has filled it in.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    outcome
}
