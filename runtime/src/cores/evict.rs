//! Moves the threads of a tree of processes off the clock's cores, and back.
//!
//! A new thread inherits its CPUs, so most need this only once. It is repeated for those that choose
//! CPUs of their own, and for when another session comes or goes. It allocates nothing.
//!
//! *Carriers* go the other way. They are the threads and commands, such as `ssh`, that pass the clock's
//! packets on, so the program must not delay them either.

use std::ffi::CStr;
use std::io::{Cursor, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{CWD, Mode, OFlags, RawDir, openat};
use rustix::io::read;
use rustix::process::{Pid, getpid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::cpu_set::{members, set_of};
use super::pin::Role;

/// The most processes that are visited. Any others keep the CPUs that they inherited.
const PROCESSES: usize = 4096;

/// The name of a thread that is a carrier.
const CARRIER: &CStr = c"evenbeat-carry";

/// Has this thread run on the clock's cores from now on, since what it does shows on the wire.
pub fn become_carrier() {
    let _ = rustix::thread::set_name(CARRIER);
}

pub(super) struct Evictor {
    /// Each with whether it is a carrier.
    found: Vec<(Pid, bool)>,
}

impl Evictor {
    pub(super) fn new() -> Self {
        Self { found: Vec::with_capacity(PROCESSES) }
    }

    /// Gives the `rest` of the CPUs to the threads of this process, of some `others`, and of their
    /// descendants but an `excluded` one. `allowed` is all the CPUs, and `before` is what the last call gave them.
    /// The `carriers`, with their descendants, get the `clock`'s.
    pub(super) fn run(
        &mut self,
        (others, excluded): (impl Iterator<Item = Pid>, Option<Pid>),
        (carriers, clock): (&[Pid], &CpuSet),
        allowed: &CpuSet,
        before: &CpuSet,
        rest: &CpuSet,
    ) {
        self.found.clear();
        let roots = [getpid()].into_iter().chain(others).take(PROCESSES);
        self.found.extend(roots.map(|process| (process, false)));
        let mut visited = 0;
        while let Some(&(process, is_carrier)) = self.found.get(visited) {
            visited += 1;
            if Some(process) == excluded {
                continue;
            }
            let Some(tasks) = open(CWD, format_args!("/proc/{process}/task")) else { continue };
            let is_carrier = is_carrier || carriers.contains(&process);
            // A command may have started its server on this machine, and that divides the cores itself.
            if is_carrier && name(&tasks, process).starts_with(b"evenbeat") {
                continue;
            }
            let mut buffer = [MaybeUninit::uninit(); 2048];
            let mut entries = RawDir::new(&tasks, &mut buffer);
            while let Some(Ok(entry)) = entries.next() {
                let Some(thread) = pid(entry.file_name().to_bytes()) else { continue };
                let Ok(has) = sched_getaffinity(Some(thread)) else { continue };
                let name = name(&tasks, thread);
                let is_named = |it: &CStr| name.starts_with(it.to_bytes_with_nul());
                let gets = match is_carrier || visited == 1 && is_named(CARRIER) {
                    true => *clock,
                    false => moved(&has, allowed, before, rest),
                };
                // A clock's thread may be that of another session, in a descendant.
                let is_clock = Role::ALL.iter().any(|role| is_named(role.name()))
                    || visited > 1 && is_named(CARRIER);
                if gets != has && !is_clock {
                    let _ = sched_setaffinity(Some(thread), &gets);
                }
                self.add_children(&tasks, thread, is_carrier);
            }
        }
    }

    fn add_children(&mut self, tasks: &OwnedFd, thread: Pid, is_carrier: bool) {
        let Some(file) = open(tasks, format_args!("{thread}/children")) else { return };
        let mut buffer = [0; 512];
        let mut number = 0_i32;
        while let Ok(len @ 1..) = read(&file, &mut buffer) {
            for &byte in &buffer[..len] {
                if byte.is_ascii_digit() {
                    number = number.saturating_mul(10).saturating_add((byte - b'0').into());
                    continue;
                }
                let child = Pid::from_raw(std::mem::take(&mut number));
                let has_room = self.found.len() < PROCESSES;
                let child = child.filter(|&child| has_room && child != self.found[0].0);
                self.found.extend(child.map(|child| (child, is_carrier)));
            }
        }
    }
}

/// A thread that has chosen its own CPUs keeps those of them that it can.
fn moved(has: &CpuSet, allowed: &CpuSet, before: &CpuSet, rest: &CpuSet) -> CpuSet {
    if has == before || has == allowed {
        return *rest;
    }
    let kept = set_of(members(has).filter(|&cpu| rest.is_set(cpu) || !allowed.is_set(cpu)));
    if kept.count() > 0 { kept } else { *rest }
}

/// A thread's name, and then zeros.
fn name(tasks: &OwnedFd, thread: Pid) -> [u8; 16] {
    let mut name = [0; 16];
    let _ = open(tasks, format_args!("{thread}/comm")).map(|file| read(file, &mut name));
    name.map(|byte| if byte == b'\n' { 0 } else { byte })
}

fn open(folder: impl AsFd, path: std::fmt::Arguments<'_>) -> Option<OwnedFd> {
    let mut buffer = Cursor::new([0; 64]);
    buffer.write_fmt(path).ok()?;
    let path = CStr::from_bytes_until_nul(buffer.get_ref()).ok()?;
    openat(folder, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()
}

fn pid(digits: &[u8]) -> Option<Pid> {
    Pid::from_raw(str::from_utf8(digits).ok()?.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_loses_only_the_clocks_cpus_and_gets_back_what_was_taken() {
        let set = |cpus: &[usize]| set_of(cpus.iter().copied());
        let allowed = set(&[0, 1, 2, 3]);
        let before = set(&[0, 1]);
        let rest = set(&[0, 1, 2]);
        let cases: [(&[_], &[_]); 6] = [
            (&[0, 1, 2, 3], &[0, 1, 2]),
            (&[0, 1], &[0, 1, 2]),
            (&[1], &[1]),
            (&[2, 3], &[2]),
            (&[3], &[0, 1, 2]),
            (&[3, 9], &[9]),
        ];
        for (has, gets) in cases {
            assert_eq!(moved(&set(has), &allowed, &before, &rest), set(gets), "{has:?}");
        }
    }
}
