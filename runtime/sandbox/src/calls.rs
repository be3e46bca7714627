//! The system calls that a process keeps, by seccomp.
//!
//! Any other fails with `ENOSYS`, as on an older kernel, so that a library which tries a new call falls
//! back on an old one. `clone3` depends on that: a filter cannot read its flags.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::{
    BpfProgram, Error, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use crate::Role;

const REFUSE: SeccompAction = SeccompAction::Errno(ENOSYS as u32);

/// What evenbeat, the C library and the GPUs' drivers use in a worker.
#[rustfmt::skip]
const COMMON: &[c_long] = &[
    // Memory. The drivers pin it, and choose its NUMA node.
    SYS_brk, SYS_get_mempolicy, SYS_madvise, SYS_mbind, SYS_membarrier, SYS_memfd_create, SYS_mincore,
    SYS_mlock, SYS_mlock2, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_msync, SYS_munlock, SYS_munmap,
    SYS_set_mempolicy,
    // Open files.
    SYS_close, SYS_close_range, SYS_copy_file_range, SYS_dup, SYS_dup3, SYS_fallocate, SYS_fcntl,
    SYS_fdatasync, SYS_flock, SYS_fstat, SYS_fstatfs, SYS_fsync, SYS_ftruncate, SYS_getdents64, SYS_lseek,
    SYS_pipe2, SYS_pread64, SYS_preadv, SYS_pwrite64, SYS_pwritev, SYS_read, SYS_readv, SYS_write,
    SYS_writev,
    // Paths. Landlock would not check `chmod`, `chown` or, at first, `truncate`, so those are left out.
    SYS_faccessat, SYS_faccessat2, SYS_getcwd, SYS_mkdirat, SYS_newfstatat, SYS_openat, SYS_readlinkat,
    SYS_renameat, SYS_renameat2, SYS_statfs, SYS_statx, SYS_umask, SYS_unlinkat,
    // Sockets, of the kinds that `socket` is allowed to make.
    SYS_accept, SYS_accept4, SYS_bind, SYS_connect, SYS_getpeername, SYS_getsockname, SYS_getsockopt,
    SYS_listen, SYS_recvfrom, SYS_recvmsg, SYS_sendmsg, SYS_sendto, SYS_setsockopt, SYS_shutdown,
    // Waiting, and time.
    SYS_clock_getres, SYS_clock_gettime, SYS_clock_nanosleep, SYS_epoll_create1, SYS_epoll_ctl,
    SYS_epoll_pwait, SYS_eventfd2, SYS_futex, SYS_gettimeofday, SYS_nanosleep, SYS_ppoll, SYS_pselect6,
    SYS_restart_syscall, SYS_timerfd_create, SYS_timerfd_gettime, SYS_timerfd_settime,
    // Threads, and their signals.
    SYS_exit, SYS_exit_group, SYS_prctl, SYS_rseq, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn,
    SYS_rt_sigtimedwait, SYS_set_robust_list, SYS_set_tid_address, SYS_sigaltstack,
    // Their CPUs and priorities.
    SYS_getcpu, SYS_getpriority, SYS_sched_get_priority_max, SYS_sched_get_priority_min,
    SYS_sched_getaffinity, SYS_sched_getattr, SYS_sched_getparam, SYS_sched_getscheduler,
    SYS_sched_setaffinity, SYS_sched_setattr, SYS_sched_setparam, SYS_sched_setscheduler, SYS_sched_yield,
    SYS_setpriority,
    // Questions.
    SYS_capget, SYS_getegid, SYS_geteuid, SYS_getgid, SYS_getgroups, SYS_getpid, SYS_getppid, SYS_getrandom,
    SYS_getresgid, SYS_getresuid, SYS_getrlimit, SYS_getrusage, SYS_gettid, SYS_getuid, SYS_sysinfo, SYS_times, SYS_uname,
];

/// The older forms of those, which the C library prefers where they exist.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const OLDER: &[c_long] = &[
    SYS_access, SYS_arch_prctl, SYS_creat, SYS_dup2, SYS_epoll_create, SYS_epoll_wait, SYS_eventfd,
    SYS_getdents, SYS_lstat, SYS_mkdir, SYS_open, SYS_pipe, SYS_poll, SYS_readlink, SYS_rename,
    SYS_rmdir, SYS_select, SYS_stat, SYS_time, SYS_unlink,
];
#[cfg(not(target_arch = "x86_64"))]
const OLDER: &[c_long] = &[];

/// A server also sends datagrams, starts and ends workers, and lets those confine themselves further.
#[rustfmt::skip]
const SERVER: &[c_long] = &[
    SYS_recvmmsg, SYS_sendmmsg, SYS_socketpair,
    SYS_execve, SYS_kill, SYS_setpgid, SYS_tgkill, SYS_wait4, SYS_waitid,
    SYS_capset, SYS_landlock_add_rule, SYS_landlock_create_ruleset, SYS_landlock_restrict_self, SYS_seccomp,
];

const NAMESPACES: c_int = CLONE_NEWCGROUP
    | CLONE_NEWIPC
    | CLONE_NEWNET
    | CLONE_NEWNS
    | CLONE_NEWPID
    | CLONE_NEWUSER
    | CLONE_NEWUTS;

/// The bits of a socket's type that are not flags.
const SOCKET_KIND: u64 = 0xf;

/// An argument's place, a comparison, and a value. Only the low 32 bits count.
type Test = (u8, SeccompCmpOp, u64);

pub(crate) fn is_supported() -> bool {
    // SAFETY: with no filter to read, the call changes nothing.
    let outcome = unsafe { syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, 0_usize) };
    outcome < 0 && std::io::Error::last_os_error().raw_os_error() == Some(EFAULT)
}

pub(crate) fn restrict(role: Role) -> Result<(), Error> {
    use SeccompCmpOp::{Eq, MaskedEq, Ne};
    let family = |family: c_int| (0, Eq, family as u64);
    let kind = |kind: c_int| (1, MaskedEq(SOCKET_KIND), kind as u64);
    let mut calls: BTreeMap<_, _> = COMMON.iter().chain(OLDER).map(|&it| (it, vec![])).collect();
    let mut only_if = |call, tests: &[Test]| -> Result<(), Error> {
        calls.entry(call).or_default().push(rule(tests)?);
        Ok(())
    };
    // That one types into a terminal.
    only_if(SYS_ioctl, &[(1, Ne, TIOCSTI as _)])?;
    only_if(SYS_prlimit64, &[(0, Eq, 0)])?;
    // NVIDIA's driver needs the first. Services that give out power, such as D-Bus and Docker, take streams.
    only_if(SYS_socket, &[family(AF_UNIX), kind(SOCK_SEQPACKET)])?;
    match role {
        Role::Worker => {
            only_if(SYS_clone, &[(0, MaskedEq(CLONE_THREAD as u64), CLONE_THREAD as u64)])?;
            only_if(SYS_tgkill, &[(0, Eq, std::process::id().into())])?;
            only_if(SYS_socketpair, &[kind(SOCK_STREAM)])?;
            only_if(SYS_socketpair, &[kind(SOCK_SEQPACKET)])?;
        }
        Role::Server { gathers_evidence, .. } => {
            only_if(SYS_clone, &[(0, MaskedEq(NAMESPACES as u64), 0)])?;
            only_if(SYS_socket, &[family(AF_UNIX), kind(SOCK_DGRAM)])?;
            if gathers_evidence {
                only_if(SYS_socket, &[family(AF_UNIX)])?;
            }
            for network in [AF_INET, AF_INET6] {
                only_if(SYS_socket, &[family(network), kind(SOCK_STREAM)])?;
                only_if(SYS_socket, &[family(network), kind(SOCK_DGRAM)])?;
            }
            calls.extend(SERVER.iter().map(|&call| (call, vec![])));
        }
    }
    // With no path, it sets the times of an open file.
    let has_no_path = SeccompCondition::new(1, SeccompCmpArgLen::Qword, Eq, 0)?;
    calls.insert(SYS_utimensat, vec![SeccompRule::new(vec![has_no_path])?]);
    install(calls, REFUSE, SeccompAction::Allow)
}

pub(crate) fn forbid_tcp_sockets() -> Result<(), Error> {
    let is_stream = (1, SeccompCmpOp::MaskedEq(SOCKET_KIND), SOCK_STREAM as u64);
    let is_tcp = rule(&[(0, SeccompCmpOp::Ne, AF_UNIX as u64), is_stream])?;
    install([(SYS_socket, vec![is_tcp])].into(), SeccompAction::Allow, REFUSE)
}

fn rule(tests: &[Test]) -> Result<SeccompRule, Error> {
    let condition = |(place, comparison, value): &Test| {
        SeccompCondition::new(*place, SeccompCmpArgLen::Dword, comparison.clone(), *value)
    };
    Ok(SeccompRule::new(tests.iter().map(condition).collect::<Result<_, _>>()?)?)
}

/// A call matches if it is listed with no rule, or if any of its rules holds.
fn install(
    calls: BTreeMap<c_long, Vec<SeccompRule>>,
    otherwise: SeccompAction,
    on_match: SeccompAction,
) -> Result<(), Error> {
    let filter =
        SeccompFilter::new(calls, otherwise, on_match, std::env::consts::ARCH.try_into()?)?;
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)
}
