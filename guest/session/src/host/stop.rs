//! Stops the program's threads as a debugger does, which no signal mask prevents and no sleep notices.
//!
//! No thread may trace its own process. So the *tracer* is a child that shares our memory. A thread
//! of ours starts it and is suspended until it ends, and meanwhile lends it its thread-local storage.
//! The tracer allocates nothing, since a stopped thread may hold the allocator's lock.

use std::ffi::c_void;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::threads::own_process;
use crate::os::{lock, thread};

const STACK_BYTES: usize = 64 << 10;
/// The longest wait for threads to stop. Linux does not report a process's first thread if that ends alone.
const STOP_TIME: Duration = Duration::from_secs(5);
const NAP: Duration = Duration::from_micros(10);

/// Whether a filter of system calls has killed a tracer, as it would each later one.
static IS_FORBIDDEN: AtomicBool = AtomicBool::new(false);

/// A process, and one of its threads.
type Target = (libc::pid_t, libc::pid_t);

/// Dropping it lets the threads go on.
pub(super) struct Stop {
    shared: Arc<Shared>,
    lender: Option<thread::Thread>,
    /// Kept until they go on, since freeing takes a lock that one may hold.
    _kept: Option<(Vec<Target>, Arc<Shared>)>,
}

#[derive(Default)]
struct Shared {
    phase: Mutex<Phase>,
    changed: Condvar,
    is_own_refused: AtomicBool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Starting,
    Stopped,
    Over,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Tracee {
    Running,
    /// With the signal that it was about to take, or zero.
    Stopped(i32),
    Ended,
}

struct Tracer {
    shared: Arc<Shared>,
    process: libc::pid_t,
    threads: Vec<(Target, Tracee)>,
    longest: Duration,
}

impl Stop {
    /// Stops some other threads, for at most a time. Gives `None` if the system refuses, as it does
    /// under a debugger. A process's threads come together, and before its children's.
    pub(super) fn new(threads: Vec<Target>, longest: Duration) -> Option<Self> {
        let allow_children_of = |process: libc::pid_t| {
            // SAFETY: the call takes only numbers.
            unsafe { libc::prctl(libc::PR_SET_PTRACER, process as libc::c_ulong) == 0 }
        };
        let first = Arc::<Shared>::default();
        let mut stop = Self::attempt(first.clone(), &threads, longest).or_else(|| {
            // Yama may ask for this. It replaces the program's own choice, so it is not done first.
            first.is_own_refused.load(Ordering::Relaxed).then_some(())?;
            allow_children_of(own_process()).then_some(())?;
            let stop = Self::attempt(Arc::default(), &threads, longest);
            allow_children_of(0);
            stop
        })?;
        stop._kept = Some((threads, first));
        Some(stop)
    }

    /// Whether the threads are still stopped.
    pub(super) fn holds(&self) -> bool {
        *lock(&self.shared.phase) == Phase::Stopped
    }

    fn attempt(shared: Arc<Shared>, targets: &[Target], longest: Duration) -> Option<Self> {
        (!IS_FORBIDDEN.load(Ordering::Relaxed)).then_some(())?;
        let threads = targets.iter().map(|&target| (target, Tracee::Running)).collect();
        let tracer = Tracer { shared: shared.clone(), process: own_process(), threads, longest };
        let lender = Some(thread::spawn(c"evenbeat-stop", move || tracer.run()).ok()?);
        drop(shared.changed.wait_while(lock(&shared.phase), |it| *it == Phase::Starting));
        Some(Self { shared, lender, _kept: None }).filter(Self::holds)
    }
}

impl Drop for Stop {
    fn drop(&mut self) {
        self.shared.enter(Phase::Over);
        self.lender.take().into_iter().for_each(thread::Thread::join);
    }
}

impl Shared {
    fn enter(&self, phase: Phase) {
        *lock(&self.phase) = phase;
        self.changed.notify_all();
    }
}

impl Tracer {
    /// Runs the tracer to its end.
    fn run(mut self) {
        extern "C" fn main(tracer: *mut c_void) -> i32 {
            // SAFETY: its owner is suspended until this returns.
            unsafe { &mut *tracer.cast::<Tracer>() }.trace();
            0
        }
        let mut stack = Box::<[u128]>::new_uninit_slice(STACK_BYTES / size_of::<u128>());
        let top = stack.as_mut_ptr_range().end.cast();
        // With no signal for its end, the program's own waits for children do not find it.
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::CLONE_FS;
        // SAFETY: the stack and `self` outlive the child, which has ended when `clone` returns.
        unsafe {
            let child = libc::clone(main, top, flags, (&raw mut self).cast());
            let mut status = 0;
            if child > 0 && libc::waitpid(child, &raw mut status, libc::__WCLONE) == child {
                IS_FORBIDDEN.fetch_or(libc::WTERMSIG(status) == libc::SIGSYS, Ordering::Relaxed);
            }
        }
        self.shared.enter(Phase::Over);
    }

    fn trace(&mut self) {
        // SAFETY: the calls take only numbers.
        let is_orphan = unsafe {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            libc::getppid() != self.process
        };
        if !is_orphan && self.stop_all() {
            self.shared.enter(Phase::Stopped);
            let Shared { phase, changed, .. } = &*self.shared;
            let held =
                changed.wait_timeout_while(lock(phase), self.longest, |it| *it != Phase::Over);
            *held.unwrap_or_else(PoisonError::into_inner).0 = Phase::Over;
        }
        // Its own end releases those that it has only seized.
        for &((_, id), tracee) in &self.threads {
            if let Tracee::Stopped(signal) = tracee {
                ptrace(libc::PTRACE_DETACH, id, signal as usize);
            }
        }
    }

    fn stop_all(&mut self) -> bool {
        for ((process, id), tracee) in &mut self.threads {
            if ptrace(libc::PTRACE_SEIZE, *id, 0) {
                continue;
            }
            if io::Error::last_os_error().raw_os_error() != Some(libc::ESRCH) {
                self.shared.is_own_refused.store(*process == self.process, Ordering::Relaxed);
                return false;
            }
            *tracee = Tracee::Ended;
        }
        // A thread in `vfork` stops only once its child has gone on, so processes are stopped in turn.
        let start = Instant::now();
        let mut interrupted = None;
        while let Some(&((process, _), _)) = self.threads.iter().find(|it| it.1 == Tracee::Running)
        {
            if interrupted.replace(process) != Some(process) {
                let its =
                    self.threads.iter().filter(|it| it.0.0 == process && it.1 == Tracee::Running);
                its.for_each(|&((_, id), _)| _ = ptrace(libc::PTRACE_INTERRUPT, id, 0));
            }
            match next_event() {
                Some((id, event)) => {
                    self.threads.iter_mut().filter(|it| it.0.1 == id).for_each(|it| it.1 = event)
                }
                None if start.elapsed() < STOP_TIME => std::thread::sleep(NAP),
                None => return false,
            }
        }
        true
    }
}

/// A thread that has stopped or ended since the last call, if any has.
fn next_event() -> Option<(libc::pid_t, Tracee)> {
    let mut status = 0;
    // SAFETY: the call writes only the status.
    let thread = unsafe { libc::waitpid(-1, &raw mut status, libc::__WALL | libc::WNOHANG) };
    (thread > 0).then_some(())?;
    if !libc::WIFSTOPPED(status) {
        return Some((thread, Tracee::Ended));
    }
    if status >> 16 != libc::PTRACE_EVENT_STOP {
        return Some((thread, Tracee::Stopped(libc::WSTOPSIG(status))));
    }
    #[cfg(target_arch = "x86_64")]
    resume_call(thread);
    Some((thread, Tracee::Stopped(0)))
}

/// Linux resumes most system calls after a stop, but fails a few with `EINTR`: see signal(7). This has
/// those start again that have no timeout. One that has might then never time out. On aarch64 none can
/// start again, since the result has replaced the first argument.
#[cfg(target_arch = "x86_64")]
fn resume_call(thread: libc::pid_t) {
    /// The call starts again, unless a handler runs first.
    const ERESTARTNOHAND: i64 = 514;
    // SAFETY: zeros are valid numbers.
    let mut registers: libc::user_regs_struct = unsafe { std::mem::zeroed() };
    let is_read = ptrace(libc::PTRACE_GETREGS, thread, (&raw mut registers).expose_provenance());
    let may_restart = match registers.orig_rax as i64 {
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => (registers.r10 as i32) < 0,
        libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => registers.r10 == 0,
        libc::SYS_rt_sigtimedwait => registers.rdx == 0,
        libc::SYS_io_getevents => registers.r8 == 0,
        call => call == libc::SYS_semop,
    };
    if is_read && may_restart && registers.rax as i64 == -i64::from(libc::EINTR) {
        registers.rax = -ERESTARTNOHAND as u64;
        ptrace(libc::PTRACE_SETREGS, thread, (&raw mut registers).expose_provenance());
    }
}

/// Says whether a request succeeded.
fn ptrace(request: libc::c_uint, thread: libc::pid_t, data: usize) -> bool {
    // SAFETY: each request here takes a number, or the address of a whole set of registers.
    unsafe { libc::ptrace(request, thread, 0_usize, data) == 0 }
}

#[cfg(test)]
mod tests {
    use std::ptr;
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
    use std::sync::mpsc::channel;
    use std::thread::{JoinHandle, sleep};

    use super::*;

    const SOON: Duration = Duration::from_millis(30);

    /// Starts a thread that blocks every signal.
    fn start<T: Send + 'static>(
        run: impl FnOnce() -> T + Send + 'static,
    ) -> (Target, JoinHandle<T>) {
        let (tell, told) = channel();
        let thread = std::thread::spawn(move || {
            // SAFETY: the set is filled before it is read.
            unsafe {
                let mut all = std::mem::zeroed();
                libc::sigfillset(&raw mut all);
                libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, ptr::null_mut());
                tell.send((own_process(), thread::id())).unwrap();
            }
            run()
        });
        let id = told.recv().unwrap();
        sleep(SOON);
        (id, thread)
    }

    #[test]
    fn neither_a_busy_thread_nor_one_that_naps_takes_a_step() {
        for nap in [Duration::ZERO, Duration::from_micros(50)] {
            let steps = Arc::new(AtomicU64::new(0));
            let counter = steps.clone();
            let (id, thread) = start(move || {
                while counter.fetch_add(1, SeqCst) < 1 << 60 {
                    sleep(nap);
                }
            });
            let stop = Stop::new(vec![id], Duration::MAX).unwrap();
            let before = steps.load(SeqCst);
            sleep(SOON);
            assert_eq!((steps.swap(1 << 60, SeqCst), stop.holds()), (before, true));
            drop(stop);
            thread.join().unwrap();
        }
    }

    #[test]
    fn threads_go_on_by_themselves_after_the_longest_time() {
        let (wake, woken) = channel();
        let (id, thread) = start(move || woken.recv().unwrap());
        let stop = Stop::new(vec![id], 10 * SOON).unwrap();
        wake.send(()).unwrap();
        thread.join().unwrap();
        assert!(!stop.holds());
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn no_sleep_ends_early_or_fails() {
        // SAFETY: the calls take numbers, and the addresses of locals.
        unsafe {
            let (poller, event) = (libc::epoll_create1(0), libc::eventfd(0, 0));
            let mut wanted = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
            libc::epoll_ctl(poller, libc::EPOLL_CTL_ADD, event, &raw mut wanted);
            let (first, polling) = start(move || libc::epoll_wait(poller, &raw mut wanted, 1, -1));
            let began = Instant::now();
            let (second, sleeping) = start(|| libc::usleep(300_000));
            (0..3).for_each(|_| drop(Stop::new(vec![first, second], Duration::MAX).unwrap()));
            assert_eq!(sleeping.join().unwrap(), 0);
            assert!(began.elapsed() >= Duration::from_millis(300));
            libc::eventfd_write(event, 1);
            assert_eq!(polling.join().unwrap(), 1);
        }
    }

    #[test]
    fn a_thread_that_has_a_tracer_already_is_refused() {
        let (wake, woken) = channel::<()>();
        let (id, _) = start(move || woken.recv());
        let first = Stop::new(vec![id], Duration::MAX);
        assert!(first.is_some() && Stop::new(vec![id], Duration::MAX).is_none());
        drop(wake);
    }
}
