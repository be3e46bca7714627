//! A UDP socket that never blocks, and keeps together the datagrams that the kernel does.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant, SystemTime};

use quinn_udp::{EcnCodepoint, RecvMeta, Transmit, UdpSocketState};

/// What each buffer of a socket is asked to hold: 30 ms at 2 Gb/s. The system may grant less.
const BUFFER_BYTES: usize = 8 << 20;
/// The bursts that one call takes.
const BATCH: usize = 16;
/// The largest datagram, and the most that the kernel joins into one burst.
const BURST_BYTES: usize = 64 << 10;
/// The kernel stamps the time of day. A stamp seems older than this only if that was set.
const OLDEST_STAMP: Duration = Duration::from_secs(1);

pub(super) struct Socket {
    socket: UdpSocket,
    state: UdpSocketState,
}

/// A remote address, and the local one that it deals with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Path {
    pub(super) remote: SocketAddr,
    pub(super) local: Option<IpAddr>,
}

/// Datagrams of one path that came together.
#[derive(Clone, Copy)]
pub(super) struct Burst<Bytes> {
    pub(super) bytes: Bytes,
    /// The size of each. The last may be smaller.
    pub(super) each: usize,
    pub(super) ecn: Option<EcnCodepoint>,
}

/// Room for what one call receives.
pub(super) struct Inbox(Vec<u8>);

impl Default for Inbox {
    fn default() -> Self {
        Self(vec![0; BATCH * BURST_BYTES])
    }
}

impl Socket {
    pub(super) fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = UdpSocket::bind(address)?;
        let state = UdpSocketState::new((&socket).into())?;
        let _ = state.set_recv_buffer_size((&socket).into(), BUFFER_BYTES);
        let _ = state.set_send_buffer_size((&socket).into(), BUFFER_BYTES);
        Ok(Self { socket, state })
    }

    /// A socket on a port of its own, and the path to the one address that it hears.
    pub(super) fn connect(to: SocketAddr) -> io::Result<(Self, Path)> {
        let any: IpAddr =
            if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let new = Self::bind((any, 0).into())?;
        new.socket.connect(to)?;
        let remote = new.socket.peer_addr()?;
        Ok((new, Path { remote, local: None }))
    }

    /// Gives some of the bursts that wait, each with its path and the time at which it came.
    pub(super) fn receive(
        &self,
        inbox: &mut Inbox,
        mut take: impl FnMut(Path, Instant, Burst<&[u8]>),
    ) {
        let mut rooms = inbox.0.chunks_mut(BURST_BYTES);
        let mut rooms: [_; BATCH] =
            std::array::from_fn(|_| IoSliceMut::new(rooms.next().unwrap_or_default()));
        let mut metas = [RecvMeta::default(); BATCH];
        // An error is about an earlier datagram, which found the server's port closed.
        let count = self.state.recv((&self.socket).into(), &mut rooms, &mut metas).unwrap_or(0);
        // In this order, a pause between the two makes a burst seem later, and never earlier.
        let day = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let now = Instant::now();
        for (room, meta) in rooms.iter().zip(&metas).take(count) {
            let age = meta.timestamp.and_then(|stamp| day.checked_sub(stamp));
            let came = age.filter(|&age| age < OLDEST_STAMP).and_then(|age| now.checked_sub(age));
            let burst = Burst { bytes: &room[..meta.len], each: meta.stride, ecn: meta.ecn };
            take(Path { remote: meta.addr, local: meta.dst_ip }, came.unwrap_or(now), burst);
        }
    }

    /// What cannot be sent at once is lost, as it would be in a router.
    pub(super) fn send(&self, path: Path, Burst { bytes, each, ecn }: Burst<&[u8]>) {
        let send = |contents, segment_size| {
            let transmit = Transmit {
                destination: path.remote,
                ecn,
                contents,
                segment_size,
                src_ip: path.local,
            };
            let attempt = || self.state.try_send((&self.socket).into(), &transmit);
            attempt().or_else(|error| match error.kind() {
                // That was the fate of an earlier datagram.
                io::ErrorKind::ConnectionRefused => attempt(),
                _ => Err(error),
            })
        };
        if each == 0 || bytes.len() <= each {
            let _ = send(bytes, None);
            return;
        }
        for part in bytes.chunks(each * self.state.max_gso_segments()) {
            let outcome = send(part, Some(each));
            // Some devices refuse to split a burst, and say so only when they are given one.
            if part.len() > each && outcome.is_err_and(|it| it.kind() != io::ErrorKind::WouldBlock)
            {
                part.chunks(each).for_each(|datagram| _ = send(datagram, None));
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<Bytes: AsRef<[u8]>> Burst<Bytes> {
    pub(super) fn borrowed(&self) -> Burst<&[u8]> {
        Burst { bytes: self.bytes.as_ref(), each: self.each, ecn: self.ecn }
    }

    pub(super) fn copied(&self) -> Burst<Vec<u8>> {
        Burst { bytes: self.bytes.as_ref().to_vec(), each: self.each, ecn: self.ecn }
    }
}
