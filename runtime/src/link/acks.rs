//! Lets the kernel acknowledge a packet on TCP as it arrives.
//!
//! Linux does so only if it can go on offering the same window. Otherwise the acknowledgement waits
//! for the read, and shows how long the receiver took to wake, which depends on the machine's load.
//! So the window is kept a little smaller than the socket's buffer allows.

use std::net::TcpStream;

use libc::{IPPROTO_TCP, SO_RCVLOWAT, SOL_SOCKET, TCP_WINDOW_CLAMP, c_int};

use crate::net::{option, set_option};

/// The part of the buffer that is not offered, in packets: one to receive, and one since the kernel
/// may round its size up.
const SPARE_PACKETS: usize = 2;
/// A long link may need all its window, so at most one part in this many is held back.
const PARTS: usize = 16;

/// Holds a socket's TCP window below its buffer's size.
pub(super) struct Acks<'a> {
    socket: &'a TcpStream,
    spare: c_int,
    /// The most that is offered, as it was last set.
    window: c_int,
}

impl<'a> Acks<'a> {
    pub(super) fn prompt(socket: &'a TcpStream, packet_bytes: usize) -> Self {
        let spare = (SPARE_PACKETS * packet_bytes) as c_int;
        // This enlarges the buffer. Unlike `SO_RCVBUF`, it leaves the kernel free to go further.
        set_option(socket, SOL_SOCKET, SO_RCVLOWAT, spare * PARTS as c_int);
        set_option(socket, SOL_SOCKET, SO_RCVLOWAT, 1);
        let mut acks = Self { socket, spare, window: 0 };
        acks.renew();
        acks
    }

    /// Call after each packet. The kernel offers all the buffer again whenever it resizes it.
    pub(super) fn renew(&mut self) {
        let whole = option(self.socket, IPPROTO_TCP, TCP_WINDOW_CLAMP);
        if whole != self.window && whole / PARTS as c_int >= self.spare {
            self.window = whole - self.spare;
            set_option(self.socket, IPPROTO_TCP, TCP_WINDOW_CLAMP, self.window);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn room_is_held_back_once_and_only_from_a_window_that_can_spare_it() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let offered = || option(&socket, IPPROTO_TCP, TCP_WINDOW_CLAMP);
        let mut acks = Acks::prompt(&socket, 1000);
        assert_eq!(option(&socket, SOL_SOCKET, SO_RCVLOWAT), 1);
        for (whole, expected) in [(500_000, 498_000), (900_000, 898_000), (31_000, 31_000)] {
            set_option(&socket, IPPROTO_TCP, TCP_WINDOW_CLAMP, whole);
            acks.renew();
            acks.renew();
            assert_eq!(offered(), expected);
        }
    }
}
