//! Keeps a thread of the clock on its CPUs, and ahead of whatever else runs there.
//!
//! A thread that never sleeps is not keeping up. Its times are lost already, and at real-time
//! priority it could starve the machine. So it runs as any other, on any CPU, until it sleeps again.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CpuSet, sched_setaffinity, set_name};

use super::cpu_set::{members, set_of};
use crate::clock::sharpen_sleeps;

/// How often a thread looks whether it has slept.
const REVIEW_EVERY: Duration = Duration::from_millis(50);
/// A CPU that is idle for longer goes into a deep sleep, or is taken away by its hypervisor. How fast
/// it runs afterwards depends on what the other cores have done meanwhile.
const NAP: Duration = Duration::from_micros(150);
/// Since Linux 6.12 any thread may ask for a short slice, and then runs at once when it wakes.
const SLICE: Duration = Duration::from_micros(400);

/// Where the threads of one clock run.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    /// `None` if the CPUs that it could get cannot carry it.
    pub(super) own: Option<CpuSet>,
    pub(super) all: CpuSet,
    /// Whether its CPUs would be idle for most of the time.
    pub(super) is_light: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// The thread that starts the other two kinds, and makes new connections after a cut.
    Link,
    Receiver,
    /// With its place among the senders of its link.
    Sender(usize),
}

/// Dropping it gives up its priority.
pub(crate) struct Pin {
    placement: Option<Placement>,
    role: Role,
    is_keeping_up: bool,
    reviewed: Instant,
    sleeps: libc::c_long,
}

impl Role {
    pub(super) const ALL: [Self; 3] = [Self::Link, Self::Receiver, Self::Sender(0)];

    /// The name of its thread, by which every session's evictor knows to leave it alone.
    pub(super) fn name(self) -> &'static CStr {
        match self {
            Self::Link => c"evenbeat-link",
            Self::Receiver => c"evenbeat-recv",
            Self::Sender(_) => c"evenbeat-send",
        }
    }

    /// The real-time priorities to try. A sender goes ahead of a receiver, and the kernel's own
    /// threads ahead of both. Where two ticks fall together on one CPU, the path with the commands goes first.
    fn priorities(self) -> &'static [u32] {
        match self {
            Self::Link => &[],
            Self::Receiver => &[1],
            Self::Sender(0) => &[3, 2, 1],
            Self::Sender(_) => &[2, 1],
        }
    }
}

impl Pin {
    /// For this thread. With no placement it only names it.
    pub(crate) fn new(placement: Option<Placement>, role: Role) -> Self {
        let _ = set_name(role.name());
        let reviewed = Instant::now();
        let pin = Self { placement, role, is_keeping_up: true, reviewed, sleeps: sleeps() };
        pin.set_cpus();
        pin.set_priority();
        pin
    }

    /// Call after each tick or packet. Now and then it checks that the thread still sleeps.
    pub(crate) fn review(&mut self) {
        if self.placement.is_none() || self.reviewed.elapsed() < REVIEW_EVERY {
            return;
        }
        let has_slept = sleeps() != self.sleeps;
        if has_slept != std::mem::replace(&mut self.is_keeping_up, has_slept) {
            self.set_priority();
        }
        // Even if nothing has changed here: an evictor may have come upon it before it had its name.
        self.set_cpus();
        self.reviewed = Instant::now();
        self.sleeps = sleeps();
    }

    /// The longest that this thread may sleep at once. Each CPU of a light clock has one that naps.
    pub(crate) fn longest_sleep(&self) -> Duration {
        let naps = self.placement.is_some_and(|Placement { own, all, is_light }| {
            let cpus = own.filter(|own| *own != all).map_or(0, |own| own.count() as usize);
            is_light && matches!(self.role, Role::Sender(index) if index < cpus)
        });
        if naps { NAP } else { Duration::MAX }
    }

    fn own(&self) -> Option<CpuSet> {
        let Placement { own, is_light, .. } = self.placement?;
        let own = own.filter(|_| self.is_keeping_up)?;
        Some(match self.role {
            Role::Sender(index) if is_light => {
                set_of(members(&own).nth(index % own.count() as usize))
            }
            _ => own,
        })
    }

    fn set_cpus(&self) {
        if let Some(placement) = &self.placement {
            let _ = sched_setaffinity(None, &self.own().unwrap_or(placement.all));
        }
    }

    fn set_priority(&self) {
        let Some(mut attributes) = self.placement.and_then(|_| attributes()) else { return };
        let is_ours = attributes.sched_flags & libc::SCHED_FLAG_RESET_ON_FORK as u64 != 0;
        if attributes.sched_policy != libc::SCHED_OTHER as u32 && !is_ours {
            // The user has chosen a policy.
            return;
        }
        attributes.sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
        // Past this limit the kernel would kill the process before a review came.
        let limit = getrlimit(Resource::Rttime).current.map(Duration::from_micros);
        let may_be_real_time = self.own().is_some() && limit.is_none_or(|it| it > 3 * REVIEW_EVERY);
        let is_real_time = may_be_real_time
            && self.role.priorities().iter().any(|&sched_priority| {
                let sched_policy = libc::SCHED_FIFO as u32;
                set_attributes(&libc::sched_attr { sched_policy, sched_priority, ..attributes })
            });
        if !is_real_time {
            set_attributes(&libc::sched_attr {
                sched_policy: libc::SCHED_OTHER as u32,
                sched_priority: 0,
                sched_nice: rustix::process::getpriority_process(None).unwrap_or(0),
                sched_runtime: SLICE.as_nanos() as u64,
                ..attributes
            });
            sharpen_sleeps();
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.is_keeping_up = false;
        self.set_priority();
    }
}

/// How often this thread has given up its CPU of its own accord.
fn sleeps() -> libc::c_long {
    // SAFETY: all its fields are numbers, and the call writes no more than that one struct.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_nvcsw
    }
}

fn attributes() -> Option<libc::sched_attr> {
    // SAFETY: all its fields are numbers, and the kernel is told its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes) as libc::c_uint;
        let outcome = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0);
        (outcome == 0).then_some(libc::sched_attr { size, ..attributes })
    }
}

fn set_attributes(attributes: &libc::sched_attr) -> bool {
    // SAFETY: the kernel only reads the struct, which came from `attributes` and states its own size.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, std::ptr::from_ref(attributes), 0) == 0 }
}

#[cfg(test)]
mod tests {
    use rustix::thread::sched_getaffinity;

    use super::*;

    fn state() -> (CpuSet, u32) {
        (sched_getaffinity(None).unwrap(), attributes().unwrap().sched_policy)
    }

    #[test]
    fn a_thread_that_never_sleeps_loses_its_cpus_and_priority_until_it_does() {
        let test = || {
            let all = sched_getaffinity(None).unwrap();
            let own = set_of(members(&all).last());
            let mut pin =
                Pin::new(Some(Placement { own: Some(own), all, is_light: true }), Role::Sender(0));
            let pinned = state();
            assert_eq!(pinned.0, own);
            // A page fault can count as a sleep, so it may take more than one review.
            let deadline = Instant::now() + Duration::from_secs(5);
            while pin.is_keeping_up && Instant::now() < deadline {
                pin.review();
            }
            assert_eq!(state(), (all, libc::SCHED_OTHER as u32));
            std::thread::sleep(REVIEW_EVERY);
            pin.review();
            assert_eq!(state(), pinned);
            drop(pin);
            assert_eq!(state().1, libc::SCHED_OTHER as u32);
        };
        std::thread::spawn(test).join().unwrap();
    }
}
