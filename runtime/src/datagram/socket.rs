//! One end's connected UDP socket.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use evenbeat_core::wire::{AddressProver, PROOF_BYTES, PathSecret};
use libc::c_int;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{SendFlags, connect_unspec, send, sockopt};

use super::port::Claim;
use crate::cipher::HostCipher;
use crate::net::set_option;
use crate::stamps;

/// What each buffer of a socket is asked to hold. The system may grant less.
const BUFFER_BYTES: usize = 8 << 20;
/// A burst of more datagrams than this is handed to the kernel in large parts, for it to cut up.
const ONE_BY_ONE: usize = 16;
/// The datagrams in such a part. They must fit 64 KiB.
const SEGMENTS: usize = 48;
const IPV4_AND_UDP_BYTES: usize = 28;

pub(crate) struct Datagrams {
    socket: UdpSocket,
    role: Role,
}

enum Role {
    Client {
        server: SocketAddr,
        prover: Mutex<AddressProver>,
    },
    /// The claim moves the socket to each new address that is proved, for as long as it is held.
    Server {
        _claim: Claim,
    },
}

impl Datagrams {
    /// The client's, on a port of its own.
    pub(crate) fn to_server(server: SocketAddr, secret: &PathSecret) -> io::Result<Self> {
        let any: IpAddr = if server.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(server)?;
        let prover = Mutex::new(AddressProver::new::<HostCipher>(secret));
        Ok(Self::new(socket, Role::Client { server, prover }))
    }

    /// The server's, once its client has proved an address.
    pub(super) fn to_client(socket: UdpSocket, claim: Claim) -> Self {
        Self::new(socket, Role::Server { _claim: claim })
    }

    pub(crate) fn socket(&self) -> &UdpSocket {
        &self.socket
    }

    /// Whether this machine would send a datagram of some size in one piece.
    pub(crate) fn fits(&self, bytes: usize) -> bool {
        sockopt::ip_mtu(&self.socket)
            .ok()
            .is_none_or(|mtu| bytes + IPV4_AND_UDP_BYTES <= mtu as usize)
    }

    /// Sends datagrams of one size that lie one after another. What cannot be sent at once is lost, as it
    /// would be in a router.
    pub(crate) fn send_all(&self, datagrams: &[u8], size: usize) {
        // The option is set only for as long as it is needed, since a route that cannot take it refuses
        // even single datagrams.
        let cut_at =
            |size: usize| set_option(&self.socket, libc::SOL_UDP, libc::UDP_SEGMENT, size as c_int);
        let mut rest = datagrams;
        if rest.len() > ONE_BY_ONE * size && cut_at(size) {
            for part in datagrams.chunks(SEGMENTS * size) {
                if send(&self.socket, part, SendFlags::DONTWAIT)
                    .is_err_and(|error| error != Errno::AGAIN)
                {
                    break;
                }
                rest = &rest[part.len()..];
            }
            cut_at(0);
        }
        rest.chunks(size).for_each(|datagram| _ = self.send(datagram));
    }

    pub(crate) fn send(&self, datagram: &[u8]) -> Result<usize, Errno> {
        let outcome = send(&self.socket, datagram, SendFlags::DONTWAIT);
        if let Role::Client { server, .. } = self.role
            && let Err(Errno::NETUNREACH | Errno::INVAL | Errno::ADDRNOTAVAIL | Errno::DESTADDRREQ) =
                outcome
        {
            // This machine may have lost its address. Connecting again takes the one that it has now.
            let _ = connect_unspec(&self.socket);
            let _ = self.socket.connect(server);
        }
        outcome
    }

    /// Says whether a datagram has the size of a proof of address, and so is no packet. A client answers
    /// it if it is a challenge.
    pub(crate) fn take_proof(&self, datagram: &[u8]) -> bool {
        let is_proof = datagram.len() == PROOF_BYTES;
        if let Role::Client { prover, .. } = &self.role
            && is_proof
            && let Some(response) = prover.lock().respond::<HostCipher>(datagram)
        {
            let _ = self.send(&response);
        }
        is_proof
    }

    fn new(socket: UdpSocket, role: Role) -> Self {
        let _ = sockopt::set_socket_recv_buffer_size(&socket, BUFFER_BYTES);
        let _ = sockopt::set_socket_send_buffer_size(&socket, BUFFER_BYTES);
        // If the path's MTU shrinks below a datagram, it is better fragmented than dropped.
        set_option(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DONT);
        stamps::enable(&socket);
        Self { socket, role }
    }
}
