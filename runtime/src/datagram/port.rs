//! The server's UDP port. It hears every datagram that no session's socket is connected for, and sends
//! nothing but challenges.

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use evenbeat_core::device::Key;
use evenbeat_core::wire::{AddressChecker, DATAGRAM_BYTES, PathSecret, Verdict};
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};
use parking_lot::{Condvar, Mutex};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use super::socket::Datagrams;
use crate::cipher::{HostCipher, random};

/// After an error that would otherwise come again at once.
const PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Port {
    socket: UdpSocket,
    claims: Mutex<Vec<Weak<Claimed>>>,
}

/// A path's wish for datagrams. The port looks for those only while it is held.
#[derive(Clone)]
pub(crate) struct Claim(Arc<Claimed>);

struct Claimed {
    /// The address that the client has dialled, which every answer must come from.
    local: SocketAddr,
    checker: Mutex<AddressChecker<HostCipher>>,
    /// Once an address has been proved.
    socket: Mutex<Option<UdpSocket>>,
    proved: Condvar,
}

impl Port {
    pub(crate) fn bind(address: SocketAddr) -> io::Result<Self> {
        Ok(Self { socket: bind_shared(address)?, claims: Mutex::default() })
    }

    /// For a client whose TCP connection has come to `local`.
    pub(crate) fn claim(&self, local: SocketAddr, secret: &PathSecret) -> Claim {
        let checker = Mutex::new(AddressChecker::new(secret, Key(random())));
        let claimed =
            Arc::new(Claimed { local, checker, socket: None.into(), proved: Condvar::new() });
        let mut claims = self.claims.lock();
        claims.retain(|claim| claim.strong_count() > 0);
        claims.push(Arc::downgrade(&claimed));
        Claim(claimed)
    }

    pub(crate) fn run(&self) -> ! {
        let began = Instant::now();
        let mut room = [0; DATAGRAM_BYTES];
        loop {
            let Ok((len, from)) = self.socket.recv_from(&mut room) else {
                std::thread::sleep(PAUSE);
                continue;
            };
            let address = address_bytes(from);
            for claimed in self.claims.lock().iter().filter_map(Weak::upgrade) {
                let verdict =
                    claimed.checker.lock().on_datagram(&room[..len], &address, began.elapsed());
                // If either fails the client hears nothing, and turns to TCP.
                let _ = match verdict {
                    Some(Verdict::Challenge(challenge)) => {
                        self.send(&challenge, claimed.local.ip(), from)
                    }
                    Some(Verdict::Proved) => claimed.move_to(from),
                    None => Ok(()),
                };
            }
        }
    }

    fn send(&self, datagram: &[u8], from: IpAddr, to: SocketAddr) -> io::Result<()> {
        let send = |source: ControlMessage<'_>| {
            let to = SockaddrStorage::from(to);
            let data = [IoSlice::new(datagram)];
            sendmsg(self.socket.as_raw_fd(), &data, &[source], MsgFlags::MSG_DONTWAIT, Some(&to))
        };
        match from {
            IpAddr::V4(from) => send(ControlMessage::Ipv4PacketInfo(&libc::in_pktinfo {
                ipi_ifindex: 0,
                ipi_spec_dst: libc::in_addr { s_addr: u32::from_ne_bytes(from.octets()) },
                ipi_addr: libc::in_addr { s_addr: 0 },
            })),
            IpAddr::V6(from) => send(ControlMessage::Ipv6PacketInfo(&libc::in6_pktinfo {
                ipi6_addr: libc::in6_addr { s6_addr: from.octets() },
                ipi6_ifindex: 0,
            })),
        }?;
        Ok(())
    }
}

impl Claim {
    /// A socket to the client, if that has proved an address or does so in time.
    pub(crate) fn socket(&self, time: Duration) -> Option<Datagrams> {
        let mut socket = self.0.socket.lock();
        self.0.proved.wait_while_for(&mut socket, |socket| socket.is_none(), time);
        Some(Datagrams::to_client(socket.as_ref()?.try_clone().ok()?, self.clone()))
    }
}

impl Claimed {
    fn move_to(&self, client: SocketAddr) -> io::Result<()> {
        let mut held = self.socket.lock();
        match &*held {
            Some(socket) => socket.connect(client)?,
            None => {
                let socket = bind_shared(self.local)?;
                socket.connect(client)?;
                *held = Some(socket);
            }
        }
        self.proved.notify_all();
        Ok(())
    }
}

/// A socket on a port that other sockets of the same user may have too.
fn bind_shared(address: SocketAddr) -> io::Result<UdpSocket> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    rustix::net::bind(&socket, &address)?;
    Ok(socket.into())
}

fn address_bytes(address: SocketAddr) -> [u8; 18] {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let mut bytes = [0; 18];
    bytes[..16].copy_from_slice(&ip.octets());
    bytes[16..].copy_from_slice(&address.port().to_le_bytes());
    bytes
}
