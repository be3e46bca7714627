//! A packet socket that is given the heads of one loopback port's TCP and UDP packets, and no others.
//!
//! The kernel writes each head and its time into a ring, and wakes nobody.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use libc::{sock_filter, tpacket2_hdr};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

/// The longest header of IP, and the fixed part of TCP's.
const HEAD_BYTES: u32 = 80;
const FRAME_BYTES: usize = 256;
const BLOCK_BYTES: usize = 64 << 10;
/// Room for 65,536 packets, which is 160 ms of the most datagrams that a session sends and receives.
const RING_BYTES: usize = 16 << 20;

pub struct Packets {
    socket: OwnedFd,
    ring: NonNull<u8>,
    /// Where the next frame starts.
    next: usize,
}

// SAFETY: the ring belongs to no thread.
unsafe impl Send for Packets {}

impl Packets {
    /// It gets no packet until it [watches](Self::watch). It needs `CAP_NET_RAW`.
    pub fn open() -> io::Result<Self> {
        let socket =
            socket_with(AddressFamily::PACKET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let version = libc::tpacket_versions::TPACKET_V2 as libc::c_int;
        set_option(&socket, libc::SOL_PACKET, libc::PACKET_VERSION, &version)?;
        // A packet is then timed as the device takes it, and not when this socket's turn comes.
        set_option(&socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, &1)?;
        attach(&socket, &[statement(libc::BPF_RET, 0)])?;
        let request = libc::tpacket_req {
            tp_block_size: BLOCK_BYTES as u32,
            tp_block_nr: (RING_BYTES / BLOCK_BYTES) as u32,
            tp_frame_size: FRAME_BYTES as u32,
            tp_frame_nr: (RING_BYTES / FRAME_BYTES) as u32,
        };
        set_option(&socket, libc::SOL_PACKET, libc::PACKET_RX_RING, &request)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let ring =
            unsafe { mm::mmap(ptr::null_mut(), RING_BYTES, access, MapFlags::SHARED, &socket, 0) }?;
        Ok(Self { socket, ring: NonNull::new(ring.cast()).ok_or(io::ErrorKind::Other)?, next: 0 })
    }

    /// From now on it gets what goes to and from a socket of this process's on loopback.
    pub fn watch(&self, server: SocketAddrV4) -> io::Result<()> {
        attach(&self.socket, &filter(*server.ip(), server.port()))?;
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            // With all protocols it would get each packet twice: as sent, and as received.
            sll_protocol: (libc::ETH_P_IP as u16).to_be(),
            sll_ifindex: netdevice::name_to_index(&self.socket, "lo")? as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let len = size_of_val(&address) as libc::socklen_t;
        // SAFETY: the kernel reads no more than the address's size.
        check(unsafe { libc::bind(self.socket.as_raw_fd(), (&raw const address).cast(), len) })
    }

    /// Gives each packet that waits: its time of day, its length, and its first bytes.
    pub fn drain(&mut self, mut see: impl FnMut(Duration, usize, &[u8])) {
        loop {
            // SAFETY: every frame lies in the ring, and starts with an aligned word of status.
            let (frame, status) = unsafe {
                let frame = self.ring.add(self.next);
                (frame, AtomicU32::from_ptr(frame.cast().as_ptr()))
            };
            if status.load(Ordering::Acquire) & libc::TP_STATUS_USER == 0 {
                return;
            }
            // SAFETY: the kernel has filled the frame, and leaves it alone until its status changes.
            let (header, bytes) = unsafe {
                (frame.cast::<tpacket2_hdr>().read(), frame.cast::<[u8; FRAME_BYTES]>().read())
            };
            status.store(libc::TP_STATUS_KERNEL, Ordering::Release);
            self.next = (self.next + FRAME_BYTES) % RING_BYTES;
            let time = Duration::new(header.tp_sec.into(), header.tp_nsec);
            let head = bytes.get(header.tp_net.into()..).unwrap_or_default();
            see(time, header.tp_len as usize, &head[..head.len().min(header.tp_snaplen as usize)]);
        }
    }

    /// The packets that have found the ring full since the last call.
    pub fn dropped(&self) -> io::Result<u32> {
        let mut counts = libc::tpacket_stats { tp_packets: 0, tp_drops: 0 };
        let mut len = size_of_val(&counts) as libc::socklen_t;
        let socket = self.socket.as_raw_fd();
        let name = libc::PACKET_STATISTICS;
        // SAFETY: the kernel writes no more than `len` bytes.
        check(unsafe {
            libc::getsockopt(socket, libc::SOL_PACKET, name, (&raw mut counts).cast(), &raw mut len)
        })?;
        Ok(counts.tp_drops)
    }
}

impl Drop for Packets {
    fn drop(&mut self) {
        // SAFETY: this is the range that `open` mapped, and nothing borrows it.
        let _ = unsafe { mm::munmap(self.ring.as_ptr().cast(), RING_BYTES) };
    }
}

/// Passes TCP and UDP from an address to itself, with a port at either end. Both start with the ports.
fn filter(address: Ipv4Addr, port: u16) -> [sock_filter; 14] {
    use libc::{BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_W};
    // It skips `jt` statements if the value that was loaded equals this one, and else `jf`.
    let equals = |value, jt, jf| sock_filter { jt, jf, ..statement(BPF_JMP | BPF_JEQ, value) };
    [
        statement(BPF_LD | BPF_B | BPF_ABS, 9),
        equals(libc::IPPROTO_UDP as u32, 1, 0),
        equals(libc::IPPROTO_TCP as u32, 0, 10),
        statement(BPF_LD | BPF_W | BPF_ABS, 12),
        equals(address.into(), 0, 8),
        statement(BPF_LD | BPF_W | BPF_ABS, 16),
        equals(address.into(), 0, 6),
        statement(BPF_LDX | BPF_B | BPF_MSH, 0),
        statement(BPF_LD | BPF_H | BPF_IND, 0),
        equals(port.into(), 2, 0),
        statement(BPF_LD | BPF_H | BPF_IND, 2),
        equals(port.into(), 0, 1),
        statement(libc::BPF_RET, HEAD_BYTES),
        statement(libc::BPF_RET, 0),
    ]
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn attach(socket: &OwnedFd, filter: &[sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
}

fn set_option<T>(socket: &OwnedFd, level: i32, name: i32, value: &T) -> io::Result<()> {
    let value = ptr::from_ref(value).cast();
    let len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel only reads the value, and what a filter points to, during the call.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) })
}

fn check(outcome: libc::c_int) -> io::Result<()> {
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
