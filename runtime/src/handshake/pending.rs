//! The server's side of TLS, with a peer that has yet to prove its key. It never waits, so one thread
//! can serve any number.

use std::fmt::Display;
use std::io::{self, Read};
use std::net::{Shutdown, TcpStream};

use rustls::ServerConnection;

use super::channel::{TLS_HEADER_BYTES, TlsChannel, record_len};
use super::error::{HandshakeError, HandshakeFault};

/// The most that such a peer may send. A client's handshake takes under 2 KiB.
const BYTES: usize = 8 << 10;

pub(crate) struct PendingTls {
    socket: TcpStream,
    /// From its first whole record on.
    tls: Option<Box<ServerConnection>>,
    /// What has come of the next record.
    record: Vec<u8>,
    bytes_left: usize,
    /// It has been told why it is refused, and the rest of what it sends is dropped.
    is_refused: bool,
}

/// How far the handshake has come.
pub(crate) enum TlsProgress {
    /// More must come.
    Waiting,
    /// The peer has proved a key that the server admits.
    Proved,
    /// The peer has been sent a refusal. Keep the connection until the peer has gone: closing it with
    /// unread bytes would reset it, and the peer would lose the reason.
    Refused(HandshakeError),
    /// The connection is over. This has the reason, unless `Refused` has given it.
    Gone(Option<HandshakeError>),
}

impl PendingTls {
    pub(crate) fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, tls: None, record: Vec::new(), bytes_left: BYTES, is_refused: false })
    }

    pub(crate) fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// Whether the server has sent its part, and waits for the peer's proof.
    pub(crate) fn is_answered(&self) -> bool {
        !self.is_refused && self.tls.as_ref().is_some_and(|tls| tls.handshake_kind().is_some())
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.is_refused
    }

    /// Takes what has come, up to the end of the handshake.
    pub(crate) fn advance(
        &mut self,
        start: impl Fn() -> Result<ServerConnection, rustls::Error>,
    ) -> TlsProgress {
        if self.is_refused {
            return self.discard();
        }
        loop {
            match self.fill_record() {
                Ok(true) => {}
                Ok(false) => return TlsProgress::Waiting,
                Err(error) => return TlsProgress::Gone(Some(error)),
            }
            match self.take_record(&start) {
                Ok(true) => return TlsProgress::Proved,
                Ok(false) => {}
                Err(error) => {
                    self.is_refused = true;
                    let _ = self.socket.shutdown(Shutdown::Write);
                    return TlsProgress::Refused(error);
                }
            }
        }
    }

    /// For one that has [proved](TlsProgress::Proved) its key.
    pub(crate) fn into_channel(self) -> io::Result<TlsChannel> {
        let Self { socket, tls, .. } = self;
        let tls = *tls.ok_or(io::ErrorKind::NotConnected)?;
        socket.set_nonblocking(false)?;
        TlsChannel::new(socket, tls.into())
    }

    /// Takes back one that the server cannot serve, and tells it why.
    pub(crate) fn refuse(mut channel: TlsChannel, why: &impl Display) -> io::Result<Self> {
        let _ = channel.send_refusal(why);
        let socket = channel.into_socket();
        socket.shutdown(Shutdown::Write)?;
        Ok(Self { is_refused: true, ..Self::new(socket)? })
    }

    /// Says whether the record is whole. It reads no further.
    fn fill_record(&mut self) -> Result<bool, HandshakeError> {
        loop {
            let len = self.record.first_chunk().map_or(Ok(TLS_HEADER_BYTES), record_len)?;
            let missing = len - self.record.len();
            if missing == 0 {
                return Ok(true);
            } else if len > self.bytes_left {
                return Err(HandshakeFault::TooLong.into());
            }
            match (&self.socket).take(missing as u64).read_to_end(&mut self.record) {
                Ok(read) if read < missing => return Err(HandshakeError::Closed),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Says whether that ended the handshake.
    fn take_record(
        &mut self,
        start: impl Fn() -> Result<ServerConnection, rustls::Error>,
    ) -> Result<bool, HandshakeError> {
        let tls = match &mut self.tls {
            Some(tls) => tls,
            none => none.insert(Box::new(start()?)),
        };
        let record = std::mem::take(&mut self.record);
        self.bytes_left -= record.len();
        let mut rest = &record[..];
        while !rest.is_empty() && tls.read_tls(&mut rest)? > 0 {}
        let state = tls.process_new_packets();
        // A new socket has room for all that the server says.
        while tls.wants_write() && tls.write_tls(&mut self.socket).is_ok_and(|len| len > 0) {}
        Ok(state.map(|_| !tls.is_handshaking())?)
    }

    fn discard(&mut self) -> TlsProgress {
        match self.socket.read(&mut [0; BYTES]) {
            Ok(len @ 1..) if len <= self.bytes_left => self.bytes_left -= len,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return TlsProgress::Gone(None),
        }
        TlsProgress::Waiting
    }
}
