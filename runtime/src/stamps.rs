//! Reads from a socket, with the kernel's word on when the bytes came and what it has dropped.
//!
//! The time at which a thread gets to read depends on the machine's load, and so on the program. The
//! rate must not follow that.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};

/// The kernel stamps the time of day. A stamp seems older than this only if that has been set.
const OLDEST: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
pub(crate) struct Stamp {
    /// How long ago the bytes came. It is zero if the kernel does not say.
    pub(crate) age: Duration,
    /// The datagrams that the socket has had no room for.
    pub(crate) dropped: u32,
}

/// Room for the kernel's messages, aligned as they are.
#[repr(align(8))]
struct Messages([u8; 128]);

pub(crate) fn enable(socket: &impl AsFd) {
    let _ = setsockopt(socket, sockopt::ReceiveTimestampns, &true);
    let _ = setsockopt(socket, sockopt::RxqOvfl, &1);
}

/// Takes one datagram, or some bytes of a stream.
pub(crate) fn receive(socket: &impl AsRawFd, room: &mut [u8]) -> io::Result<(usize, Stamp)> {
    let mut messages = Messages([0; _]);
    let mut rooms = [IoSliceMut::new(room)];
    let received = loop {
        match recvmsg::<()>(
            socket.as_raw_fd(),
            &mut rooms,
            Some(&mut messages.0),
            MsgFlags::empty(),
        ) {
            Err(Errno::EINTR) => {}
            outcome => break outcome?,
        }
    };
    let mut stamp = Stamp::default();
    for message in received.cmsgs().into_iter().flatten() {
        match message {
            ControlMessageOwned::ScmTimestampns(time) => {
                let age = (SystemTime::UNIX_EPOCH + Duration::from(time)).elapsed();
                stamp.age = age.ok().filter(|&age| age < OLDEST).unwrap_or_default();
            }
            ControlMessageOwned::RxqOvfl(dropped) => stamp.dropped = dropped,
            _ => {}
        }
    }
    Ok((received.bytes, stamp))
}

/// Fills a buffer from a stream. The stamp is that of its last bytes.
pub(crate) fn receive_exact(socket: &impl AsRawFd, mut room: &mut [u8]) -> io::Result<Stamp> {
    let mut latest = Stamp::default();
    while !room.is_empty() {
        let (len, stamp) = receive(socket, room)?;
        if len == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        room = &mut room[len..];
        latest = stamp;
    }
    Ok(latest)
}
