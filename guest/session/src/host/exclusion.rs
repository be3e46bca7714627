//! Keeps the program's threads out of memory for a moment, so that none sees half of a change.
//!
//! Memory does not show which of a kernel's writes came first, so a thread that polls one word must
//! find all the others there too. There are two means:
//!
//! - Pages are *closed*, with `mprotect`. A thread that touches one waits in our handler of
//!   `SIGSEGV`, while we write through `/proc/self/mem`. That needs whole pages of private memory.
//! - Threads are *paused*. Where the system allows, all of them are [stopped](super::stop). Otherwise
//!   the running ones wait in our handler of `SIGURG`, and a sleeping one is left alone, since a signal
//!   would end its sleep.
//!
//! The threads of [sharers](super::sharers) can only be stopped.

use std::ffi::c_void;
use std::fs::File;
use std::mem::MaybeUninit;
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use evenbeat_core::device::Extent;

use super::sharers::Turn;
use super::stop::Stop;
use super::threads::{self, Thread};
use crate::os::address_space::pointer;

/// A signalled thread may hold a lock that we need, so it goes on after this long at most.
const LONGEST_SIGNALLED: Duration = Duration::from_secs(10);
/// Threads that start as the others are being stopped cause at most this many new attempts.
const STOP_ATTEMPTS: usize = 8;
/// A thread that has not answered a signal by now has no core, and will answer before it does more.
const SIGNAL_TIME: Duration = Duration::from_micros(300);
const NAP: Duration = Duration::from_micros(20);
/// A thread may hear of its fault only after the page has opened again. So this many faults after
/// each closing are simply tried again, and a real one uses them up.
const RETRIES_EACH: u32 = 4096;
const SEGV_ACCERR: i32 = 2;

/// Whether there is an [`Exclusion`]. A fork takes it too, so that no child has closed pages.
static HELD: AtomicBool = AtomicBool::new(false);
/// The milliseconds for which a signalled thread waits, or zero once it is to go on.
static PAUSE_MILLIS: AtomicU64 = AtomicU64::new(0);
static PAUSED: AtomicU32 = AtomicU32::new(0);
static RETRIES: AtomicU32 = AtomicU32::new(0);
/// Every page that has been closed lies between these.
static LOWEST: AtomicU64 = AtomicU64::new(u64::MAX);
static HIGHEST: AtomicU64 = AtomicU64::new(0);
/// The program's own action for `SIGSEGV`. Each is leaked, since a handler may be reading it.
static THEIRS: AtomicPtr<libc::sigaction> = AtomicPtr::new(ptr::null_mut());

/// Dropping it lets every thread go on.
pub(crate) struct Exclusion {
    others: Vec<Thread>,
    sharers: Vec<libc::pid_t>,
    closed: Vec<Extent>,
}

impl Exclusion {
    /// It keeps out no thread yet. Gives `None` if there is no other, here or in a sharer.
    pub(crate) fn new(sharers: Vec<libc::pid_t>) -> Option<Self> {
        static HANDLERS: Once = Once::new();
        let mut others = threads::others();
        if others.iter().any(|thread| thread.blocks(libc::SIGSEGV)) {
            // The C library blocks all signals for a moment as a thread starts or ends.
            thread::sleep(NAP);
            others = threads::others();
        }
        (!others.is_empty() || !sharers.is_empty()).then(|| {
            HANDLERS.call_once(|| {
                // SAFETY: the handlers use only an atomic, and the library is never unloaded.
                unsafe { libc::pthread_atfork(Some(hold), Some(release), Some(release)) };
            });
            hold();
            Self { others, sharers, closed: Vec::new() }
        })
    }

    /// The means to read and write closed pages, if any can be closed. A thread that blocks
    /// `SIGSEGV` would be killed by touching one.
    pub(crate) fn memory(&self) -> Option<File> {
        let is_safe = self.others.iter().all(|thread| !thread.blocks(libc::SIGSEGV));
        File::options().read(true).write(true).open("/proc/self/mem").ok().filter(|_| is_safe)
    }

    /// Closes pages, and says whether it could. Call it only if there is [`memory`](Self::memory).
    ///
    /// # Safety
    ///
    /// They are readable and writable, and the calling thread does not touch them meanwhile.
    pub(crate) unsafe fn close(&mut self, pages: Extent) -> bool {
        if self.closed.is_empty() {
            catch_faults();
        }
        LOWEST.fetch_min(pages.addr.0, SeqCst);
        HIGHEST.fetch_max(pages.addr.0 + pages.len, SeqCst);
        self.closed.push(pages);
        // SAFETY: the caller's promise, and the program's threads wait in `on_fault`.
        unsafe { protect(pages, libc::PROT_NONE) || self.reopen_last() }
    }

    /// Undoes the last [`close`](Self::close). Returns false, as that does if it fails.
    pub(crate) fn reopen_last(&mut self) -> bool {
        if let Some(pages) = self.closed.pop() {
            // SAFETY: `close` was promised that they were readable and writable.
            unsafe { protect(pages, libc::PROT_READ | libc::PROT_WRITE) };
        }
        false
    }

    /// Does some work with the threads paused, for at most a time, since one may hold a lock that the
    /// work needs. Says whether any ran all the same, and so may have seen or made a part of a change.
    pub(crate) fn paused<T>(&mut self, longest: Duration, work: impl FnOnce() -> T) -> (T, bool) {
        if self.sharers.is_empty() {
            return self.paused_here(longest, work);
        }
        let turn = Turn::take();
        // A sharer that is stopping its own threads refuses for that moment.
        let attempts = if turn.is_some() { STOP_ATTEMPTS } else { 0 };
        let sharers = self.sharers.clone();
        for attempt in 0..attempts {
            if let Some(stop) = self.stop(&sharers, longest) {
                return (work(), !stop.holds());
            }
            thread::sleep(NAP * (4 << attempt));
        }
        let list = || sharers.iter().flat_map(|&it| threads::of(it)).filter(|it| it.is_programs);
        let turns = || list().map(|thread| thread.turns()).collect::<Vec<_>>();
        let before = turns();
        let is_running = list().any(|thread| thread.is_running);
        let (outcome, has_run) = self.paused_here(longest, work);
        (outcome, has_run || is_running || turns() != before)
    }

    fn paused_here<T>(&mut self, longest: Duration, work: impl FnOnce() -> T) -> (T, bool) {
        match self.stop(&[], longest) {
            Some(stop) => (work(), !stop.holds()),
            None => self.signalled(longest.min(LONGEST_SIGNALLED), work),
        }
    }

    fn stop(&mut self, sharers: &[libc::pid_t], longest: Duration) -> Option<Stop> {
        for _ in 0..STOP_ATTEMPTS {
            let before = threads::count(sharers);
            self.others = threads::others();
            let theirs = sharers.iter().flat_map(|&sharer| threads::of(sharer));
            let ours = self.others.iter().map(|it| (it.process, it.id));
            let stop =
                Stop::new(ours.chain(theirs.map(|it| (it.process, it.id))).collect(), longest)?;
            // The stop has a thread of its own.
            if threads::count(sharers) <= before + 1 {
                return Some(stop);
            }
        }
        None
    }

    fn signalled<T>(&mut self, longest: Duration, work: impl FnOnce() -> T) -> (T, bool) {
        let has_signal = is_ours_to_pause();
        let left_alone = |this: &Self| -> Vec<_> {
            let is_held = |it: &Thread| has_signal && it.is_running && !it.blocks(libc::SIGURG);
            this.others.iter().filter(|it| !is_held(it)).map(Thread::turns).collect()
        };
        let before = left_alone(self);
        let start = Instant::now();
        self.signal(longest);
        let outcome = work();
        let has_run = start.elapsed() >= longest || left_alone(self) != before;
        PAUSE_MILLIS.store(0, SeqCst);
        (outcome, has_run)
    }

    /// Has the threads that are running wait, unless the program has its own use for the signal.
    fn signal(&mut self, longest: Duration) {
        if !is_ours_to_pause() {
            return;
        }
        action(libc::SIGURG, Some(&handled_by(pause_handler(), libc::SA_RESTART)));
        PAUSED.store(0, SeqCst);
        PAUSE_MILLIS.store(longest.as_millis() as u64, SeqCst);
        let running = self.others.iter().filter(|it| it.is_running && !it.blocks(libc::SIGURG));
        // SAFETY: the calls take only numbers, and the signal goes to our handler.
        let signal = |it: &&Thread| unsafe {
            libc::syscall(libc::SYS_tgkill, libc::getpid(), it.id, libc::SIGURG) == 0
        };
        let signalled = running.filter(signal).count() as u32;
        let start = Instant::now();
        while PAUSED.load(SeqCst) < signalled && start.elapsed() < SIGNAL_TIME {
            std::hint::spin_loop();
        }
    }
}

impl Drop for Exclusion {
    fn drop(&mut self) {
        if !self.closed.is_empty() {
            RETRIES.store(RETRIES_EACH, SeqCst);
        }
        while !self.closed.is_empty() {
            self.reopen_last();
        }
        release();
    }
}

fn pause_handler() -> libc::sighandler_t {
    on_pause as *const () as libc::sighandler_t
}

fn is_ours_to_pause() -> bool {
    [libc::SIG_DFL, pause_handler()].contains(&action(libc::SIGURG, None).sa_sigaction)
}

extern "C" fn hold() {
    while HELD.swap(true, SeqCst) {
        thread::sleep(NAP);
    }
}

extern "C" fn release() {
    HELD.store(false, SeqCst);
}

/// Makes the handler ours, if the program has set another since the last time.
fn catch_faults() {
    let ours = on_fault as *const () as libc::sighandler_t;
    let current = action(libc::SIGSEGV, None);
    if current.sa_sigaction != ours {
        THEIRS.store(Box::into_raw(Box::new(current)), SeqCst);
        let flags = libc::SA_SIGINFO | libc::SA_NODEFER | libc::SA_ONSTACK;
        action(libc::SIGSEGV, Some(&handled_by(ours, flags)));
    }
}

extern "C" fn on_fault(signal: i32, info: *mut libc::siginfo_t, _: *mut c_void) {
    keeping_errno(|| {
        // SAFETY: the kernel passes a valid structure, which has an address for this signal.
        let (code, addr) = unsafe { ((*info).si_code, (*info).si_addr().addr() as u64) };
        let may_be_ours =
            code == SEGV_ACCERR && (LOWEST.load(SeqCst)..HIGHEST.load(SeqCst)).contains(&addr);
        while may_be_ours && HELD.load(SeqCst) {
            thread::sleep(NAP);
        }
        if may_be_ours && RETRIES.try_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
            return;
        }
        // The access is made again, and faults into the program's own action as if we had never
        // been.
        // SAFETY: the pointer is null or came from a leaked box.
        let theirs = unsafe { THEIRS.swap(ptr::null_mut(), SeqCst).as_ref() };
        action(signal, Some(theirs.unwrap_or(&handled_by(libc::SIG_DFL, 0))));
        if code <= 0 {
            // SAFETY: it was sent and not caused, so it is sent again.
            unsafe { libc::raise(signal) };
        }
    });
}

extern "C" fn on_pause(_: i32) {
    keeping_errno(|| {
        PAUSED.fetch_add(1, SeqCst);
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(PAUSE_MILLIS.load(SeqCst)) {
            thread::sleep(NAP);
        }
    });
}

fn keeping_errno(handle: impl FnOnce()) {
    // SAFETY: each thread has its own, for as long as it lives.
    unsafe {
        let errno = libc::__errno_location().read();
        handle();
        libc::__errno_location().write(errno);
    }
}

fn handled_by(handler: libc::sighandler_t, flags: i32) -> libc::sigaction {
    // SAFETY: zeros are an empty mask and no other setting.
    let empty = unsafe { MaybeUninit::zeroed().assume_init() };
    libc::sigaction { sa_sigaction: handler, sa_flags: flags, ..empty }
}

/// Gives a signal's action, and sets another if one is given.
fn action(signal: i32, new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old = handled_by(libc::SIG_DFL, 0);
    // SAFETY: the new action is one of ours, or one that the program had set.
    unsafe { libc::sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &raw mut old) };
    old
}

unsafe fn protect(pages: Extent, access: i32) -> bool {
    // SAFETY: the caller answers for whoever uses the pages.
    unsafe { libc::mprotect(pointer(pages.addr).cast(), pages.len as usize, access) == 0 }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn a_sleeper_that_wakes_while_the_others_are_signalled_is_noticed() {
        let (ask, asked) = channel();
        let (answer, answered) = channel();
        thread::spawn(move || {
            while answer.send(crate::os::thread::id()).is_ok() && asked.recv().is_ok() {}
        });
        let id = answered.recv().unwrap();
        for wakes in [false, true] {
            let asleep = || threads::others().into_iter().find(|it| it.id == id && !it.is_running);
            let sleeper = std::iter::repeat_with(asleep).flatten().next().unwrap();
            thread::sleep(Duration::from_millis(50));
            hold();
            let mut exclusion =
                Exclusion { others: vec![sleeper], sharers: Vec::new(), closed: Vec::new() };
            let wake = || wakes.then(|| (ask.send(()), answered.recv()));
            assert_eq!(exclusion.signalled(LONGEST_SIGNALLED, wake).1, wakes);
        }
    }
}
