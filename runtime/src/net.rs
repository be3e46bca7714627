//! Connecting and accepting.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use crate::handshake::STEP_TIME;

/// Connects to the first address that answers.
pub(crate) fn dial(addresses: impl IntoIterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let mut outcome = Err(io::Error::other("the name has no address"));
    for address in addresses {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, STEP_TIME));
    }
    outcome
}

pub(crate) fn accept_for_good(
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
