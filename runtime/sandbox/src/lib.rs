//! Has a server or a worker give up, for good, what it does not need.
//!
//! | file | gives up | by |
//! | --- | --- | --- |
//! | `files` | every path but those listed, TCP connections, and signals to other processes | Landlock |
//! | `calls` | every system call but those listed | seccomp |
//! | `settings` | root's hold on the kernel's settings | a mount namespace |
//! | this one | most of root's capabilities | `capset` |
//!
//! A child inherits all this, so a server's sandbox must allow whatever its workers need. Each worker
//! then enters a narrower one. What is refused gives an error, and kills nothing.

mod calls;
mod files;
mod settings;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::geteuid;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities, set_no_new_privs};

pub use self::files::Access;

/// What a process keeps.
pub struct Sandbox {
    /// That decides its system calls.
    pub role: Role,
    /// Files, and folders with all that is beneath them. One that does not exist yet is left out.
    pub paths: Vec<(PathBuf, Access)>,
}

/// The two kinds of process.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It listens, and starts workers.
    Server {
        /// Whether those gather evidence, for which NVML may ask NVIDIA's daemon.
        gathers_evidence: bool,
        /// Whether it makes TCP connections, as the end of a tunnel does to its own port.
        connects: bool,
    },
    /// It has no network, and starts only threads.
    Worker,
}

impl Sandbox {
    /// Confines this process, as far as the kernel can: [`missing`] says what is left out. It returns a
    /// warning of each other gap.
    ///
    /// Call it before any thread starts, since Landlock and capabilities bind only the caller and
    /// what it starts later.
    pub fn enter(&self) -> io::Result<Vec<&'static str>> {
        let mut gaps = Vec::new();
        let has_landlock = files::is_supported();
        if has_landlock && self.role != Role::Worker {
            if !is_alone() {
                gaps.push("a library has started a thread, whose files the sandbox cannot limit");
            }
            let writes_in_proc = |(path, access): &(PathBuf, _)| {
                path == Path::new("/proc") && *access == Access::Use
            };
            if self.paths.iter().any(writes_in_proc) && !settings::protect() {
                gaps.push(
                    "root's server can leave the sandbox through /proc/sys; run it as another user",
                );
            }
        }
        // Or a child of root's would get its capabilities back. Landlock and seccomp fail without it.
        let _ = set_no_new_privs(true);
        self.drop_capabilities();
        if has_landlock {
            files::restrict(self).map_err(io::Error::other)?;
        }
        if calls::is_supported() {
            calls::restrict(self.role).map_err(io::Error::other)?;
        }
        Ok(gaps)
    }

    /// Root keeps its way into other users' files, its priorities, and its locked memory. Another user's
    /// server is given the first only to ask for the CPU's report, which its workers never do.
    fn drop_capabilities(&self) {
        let mut kept =
            CapabilitySet::IPC_LOCK | CapabilitySet::SYS_NICE | CapabilitySet::SYS_RESOURCE;
        let files =
            CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH | CapabilitySet::FOWNER;
        kept.set(files, self.role != Role::Worker || geteuid().is_root());
        kept.set(CapabilitySet::NET_BIND_SERVICE, self.role != Role::Worker);
        if let Ok(mut sets) = capabilities(None) {
            sets.effective &= kept;
            sets.permitted &= kept;
            sets.inheritable &= kept;
            let _ = set_capabilities(None, sets);
        }
    }
}

/// Whether this process has one thread. One that has been joined takes a moment to go.
fn is_alone() -> bool {
    (0..100).any(|tries| {
        std::thread::sleep(Duration::from_millis(tries.min(2)));
        std::fs::read_dir("/proc/self/task").map_or(true, |threads| threads.count() == 1)
    })
}

/// For a server that listens: from now on, none of its threads can make a TCP socket but by accepting.
pub fn forbid_tcp_sockets() -> io::Result<()> {
    match calls::is_supported() {
        true => calls::forbid_tcp_sockets().map_err(io::Error::other),
        false => Ok(()),
    }
}

/// What this kernel lacks and what is therefore not confined, unless it lacks nothing.
pub fn missing() -> Option<&'static str> {
    match (files::is_supported(), calls::is_supported()) {
        (true, true) => None,
        (false, true) => Some("this kernel has no Landlock, so the sandbox limits no files"),
        (true, false) => Some("this kernel has no seccomp, so the sandbox limits no system calls"),
        (false, false) => {
            Some("this kernel has neither Landlock nor seccomp, so there is no sandbox")
        }
    }
}
