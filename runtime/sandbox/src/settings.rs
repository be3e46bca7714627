//! Keeps the kernel's settings from a server of root's that may write in `/proc`.
//!
//! Root may change those with no capability, and some name programs for the kernel to run. Landlock
//! cannot leave a folder out of a rule, so they become read-only in a mount namespace of the server's own.

use std::ffi::CStr;
use std::ptr::null;

use libc::{
    MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REC, MS_REMOUNT, MS_SLAVE, c_ulong,
};
use rustix::fs::{Access, access};

const SETTINGS: [&CStr; 7] = [
    c"/proc/acpi",
    c"/proc/bus",
    c"/proc/fs",
    c"/proc/irq",
    c"/proc/scsi",
    c"/proc/sys",
    c"/proc/sysrq-trigger",
];

/// Says whether they are out of reach, as they already are for another user, and in most containers.
pub(crate) fn protect() -> bool {
    let is_open = || access(c"/proc/sys/kernel/core_pattern", Access::WRITE_OK).is_ok();
    // SAFETY: it takes only a flag, and leaves this process's descriptors alone.
    let is_apart = || unsafe { libc::unshare(libc::CLONE_NEWNS) } == 0;
    // Unless the namespace is a slave, a mount would show in the one that it came from.
    if is_open() && is_apart() && mount(c"/", MS_REC | MS_SLAVE) {
        for path in SETTINGS.into_iter().filter(|path| mount(path, MS_BIND)) {
            mount(path, MS_BIND | MS_REMOUNT | MS_RDONLY | MS_NODEV | MS_NOEXEC | MS_NOSUID);
        }
    }
    !is_open()
}

fn mount(path: &CStr, flags: c_ulong) -> bool {
    // SAFETY: the path is a string, and these flags need no type and no data.
    unsafe { libc::mount(path.as_ptr(), path.as_ptr(), null(), flags, null()) == 0 }
}
