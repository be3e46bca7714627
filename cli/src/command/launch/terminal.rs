//! Lends the terminal to a command that asks for a password, or about a host's key.
//!
//! The command has a process group of its own, so that Ctrl-C and Ctrl-Z do not reach it during a
//! session. So the kernel stops it when it turns to the terminal, and it is then put in the foreground
//! until it has logged in.

use std::fs::File;
use std::mem::MaybeUninit;
use std::sync::Mutex;

use rustix::process::Pid;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr, tcsetpgrp};

/// Held while the terminal changes hands.
static TURN: Mutex<()> = Mutex::new(());

/// Dropping it gives the terminal back.
pub struct Loan {
    terminal: File,
    lender: Pid,
    borrower: Pid,
    /// A command that was stopped during another's prompt takes that one's settings for the user's.
    settings: Termios,
}

impl Loan {
    /// Between two process groups. `None` unless the lender is in the foreground.
    pub fn new(lender: Pid, borrower: Pid) -> Option<Self> {
        let terminal = File::open("/dev/tty").ok()?;
        let _turn = TURN.lock();
        let settings = tcgetattr(&terminal).ok().filter(|_| tcgetpgrp(&terminal) == Ok(lender))?;
        unstopped(|| tcsetpgrp(&terminal, borrower)).ok()?;
        Some(Self { terminal, lender, borrower, settings })
    }

    /// Whether it is still the borrower's.
    pub fn stands(&self) -> bool {
        tcgetpgrp(&self.terminal) == Ok(self.borrower)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let _turn = TURN.lock();
        if self.stands() {
            let _ = unstopped(|| tcsetattr(&self.terminal, OptionalActions::Now, &self.settings));
            let _ = unstopped(|| tcsetpgrp(&self.terminal, self.lender));
        }
    }
}

/// `None` if the process has gone, or its group is outside this namespace.
pub fn group_of(process: Pid) -> Option<Pid> {
    // SAFETY: it takes only a number.
    Pid::from_raw(unsafe { libc::getpgid(process.as_raw_nonzero().get()) }.max(0))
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
