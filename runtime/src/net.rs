//! Connecting, accepting, and reading against a deadline.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use evenbeat_core::link::STEP_TIME;
use libc::{c_int, socklen_t};

/// Connects to the first address that answers.
pub(crate) fn dial(addresses: impl IntoIterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let mut outcome = Err(io::Error::other("the name has no address"));
    for address in addresses {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, STEP_TIME));
    }
    outcome
}

/// Hands each new connection to `serve`, and never returns.
pub(crate) fn accept_forever(
    listener: &TcpListener,
    mut serve: impl FnMut(TcpStream, SocketAddr) -> io::Result<()>,
) -> ! {
    loop {
        if let Err(error) = listener.accept().and_then(|(socket, peer)| serve(socket, peer)) {
            tracing::warn!("cannot take a connection: {error}");
            // Out of descriptors or threads, most likely. Trying again at once would spin.
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

/// Fills a buffer. The deadline is for all of it, so that a peer cannot hold on by sending a byte
/// at a time.
pub(crate) fn read_by(
    mut socket: &TcpStream,
    mut buffer: &mut [u8],
    deadline: Instant,
) -> io::Result<()> {
    while !buffer.is_empty() {
        let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        socket.set_read_timeout(Some(left.ok_or(io::ErrorKind::TimedOut)?))?;
        match socket.read(buffer) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(len) => buffer = &mut buffer[len..],
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
                ) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Sets an option that rustix lacks, and that a socket can do without. Says whether it was set.
#[expect(unsafe_code, reason = "it calls the C library")]
pub(crate) fn set_option(socket: &impl AsRawFd, level: c_int, name: c_int, value: c_int) -> bool {
    let len = size_of::<c_int>() as socklen_t;
    // SAFETY: the kernel reads `len` bytes of the value.
    unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), len) == 0
    }
}

/// Reads such an option. It is zero if the kernel lacks it.
#[expect(unsafe_code, reason = "it calls the C library")]
pub(crate) fn option(socket: &impl AsRawFd, level: c_int, name: c_int) -> c_int {
    let mut value = 0;
    let mut len = size_of::<c_int>() as socklen_t;
    let place = (&raw mut value).cast();
    // SAFETY: the kernel writes at most `len` bytes of the value.
    unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, place, &raw mut len) };
    value
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_trickle_does_not_put_the_deadline_off() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut peer = dial([listener.local_addr().unwrap()]).unwrap();
        std::thread::spawn(move || {
            for _ in 0..1000 {
                std::thread::sleep(Duration::from_millis(2));
                peer.write_all(&[0])?;
            }
            io::Result::Ok(())
        });
        let deadline = Instant::now() + Duration::from_millis(100);
        let outcome = read_by(&listener.accept().unwrap().0, &mut [0; 1000], deadline);
        assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
