//! Network namespaces with no names, which go when their last process and descriptor do.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Signal, getegid, geteuid, set_parent_process_death_signal};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

const DEVICE: &str = "link0";

/// A machine of its own, as far as the network goes. It has loopback and one TUN device.
pub struct Namespace(File);

/// Gains the right to make namespaces, by way of a user namespace if need be. The process must still
/// have only one thread.
pub fn prepare() -> Result<()> {
    let attempt = || {
        if !geteuid().is_root() {
            let user = geteuid().as_raw();
            let group = getegid().as_raw();
            // SAFETY: only unsharing the table of descriptors is unsafe.
            unsafe { unshare_unsafe(UnshareFlags::NEWUSER) }?;
            std::fs::write("/proc/self/setgroups", "deny")?;
            std::fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
            std::fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
        }
        Namespace::new(Ipv4Addr::new(192, 0, 2, 1)).map(drop)
    };
    attempt().context(
        "cannot make a network namespace with a TUN device, which takes /dev/net/tun and either root \
         or user namespaces (in a container: --cap-add SYS_ADMIN --cap-add NET_ADMIN --device /dev/net/tun)",
    )
}

impl Namespace {
    /// Also returns the device's other end, which does not block. The address is in a /24.
    pub fn new(address: Ipv4Addr) -> Result<(Self, File)> {
        on_thread(|| {
            // SAFETY: only unsharing the table of descriptors is unsafe.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("unshare")?;
            let mut options = File::options();
            options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
            let tun = options.open("/dev/net/tun").context("/dev/net/tun")?;
            let flags = |flags: i32| (flags as i16).to_ne_bytes();
            configure(
                tun.as_fd(),
                libc::TUNSETIFF,
                DEVICE,
                &flags(libc::IFF_TUN | libc::IFF_NO_PI),
            )?;

            let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
            let set = |request, device, value: &[u8]| {
                configure(socket.as_fd(), request as _, device, value)
            };
            let socket_address = |ip: [u8; 4]| [&flags(libc::AF_INET)[..], &[0, 0], &ip].concat();
            set(libc::SIOCSIFADDR, DEVICE, &socket_address(address.octets()))?;
            set(libc::SIOCSIFNETMASK, DEVICE, &socket_address([255, 255, 255, 0]))?;
            // Room for two seconds of packets, so that a late emulator loses none.
            set(libc::SIOCSIFTXQLEN, DEVICE, &20_000_i32.to_ne_bytes())?;
            set(libc::SIOCSIFFLAGS, DEVICE, &flags(libc::IFF_UP))?;
            set(libc::SIOCSIFFLAGS, "lo", &flags(libc::IFF_UP))?;
            Ok((Self(File::open("/proc/thread-self/ns/net")?), tun))
        })
    }

    /// A command that runs in it, and is killed if the thread that starts it ends.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let namespace = self.0.try_clone().expect("no descriptor is left");
        let enter = move || {
            move_into_link_name_space(namespace.as_fd(), None)?;
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        let mut command = Command::new(program);
        // SAFETY: it makes only system calls, and allocates nothing.
        unsafe { command.pre_exec(enter) };
        command
    }

    /// Calls a function in it. A socket that is made there stays there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> Result<T> {
        on_thread(|| {
            move_into_link_name_space(self.0.as_fd(), None)?;
            Ok(work()?)
        })
    }
}

/// Each thread is in a network namespace of its own choosing, so this leaves the caller's alone.
fn on_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| scope.spawn(work).join()).expect("the thread panicked")
}

/// Makes a request that takes a `struct ifreq`: a device's name, and then a value.
fn configure(file: BorrowedFd, request: libc::Ioctl, device: &str, value: &[u8]) -> Result<()> {
    let mut bytes = [0_u8; size_of::<libc::ifreq>()];
    bytes[..device.len()].copy_from_slice(device.as_bytes());
    bytes[libc::IFNAMSIZ..][..value.len()].copy_from_slice(value);
    // SAFETY: each of our requests copies one `ifreq` in or out, and follows no pointer in it.
    if unsafe { libc::ioctl(file.as_raw_fd(), request, bytes.as_mut_ptr()) } < 0 {
        return Err(io::Error::last_os_error()).context(format!("ioctl {request:#x} on {device}"));
    }
    Ok(())
}
