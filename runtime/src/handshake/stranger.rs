//! The server's side of TLS, with a peer that has yet to prove its key. It never waits, so one thread
//! can serve any number.

use std::io::{self, Read};
use std::net::{Shutdown, TcpStream};

use evenbeat_core::codec::Inbox;
use rustls::ServerConnection;

use super::{Channel, HandshakeError, STEP_TIME, TLS_HEADER_BYTES, record_len};

/// The most that a stranger may send. A client's handshake takes under 2 KiB.
const BYTES: usize = 8 << 10;

pub(crate) struct Stranger {
    socket: TcpStream,
    /// From its first whole record on.
    tls: Option<Box<ServerConnection>>,
    /// What has come of the next record.
    record: Vec<u8>,
    bytes_left: usize,
    /// It has been told why it is refused, and the rest of what it sends is dropped.
    is_refused: bool,
}

/// What a stranger's bytes have come to.
pub(crate) enum Progress {
    Waiting,
    Proved,
    /// Keep it until it has gone. Closing with unread bytes resets the connection, and it would lose
    /// the reason.
    Refused(HandshakeError),
    /// With the reason, unless that has been given.
    Gone(Option<HandshakeError>),
}

impl Stranger {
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
    ) -> Progress {
        if self.is_refused {
            return self.discard();
        }
        loop {
            match self.fill_record() {
                Ok(true) => {}
                Ok(false) => return Progress::Waiting,
                Err(error) => return Progress::Gone(Some(error)),
            }
            match self.take_record(&start) {
                Ok(true) => return Progress::Proved,
                Ok(false) => {}
                Err(error) => {
                    self.is_refused = true;
                    let _ = self.socket.shutdown(Shutdown::Write);
                    return Progress::Refused(error);
                }
            }
        }
    }

    /// For one that has [proved](Progress::Proved) its key.
    pub(crate) fn into_channel(self) -> io::Result<Channel> {
        let Self { socket, tls, .. } = self;
        let tls = *tls.ok_or(io::ErrorKind::NotConnected)?;
        socket.set_nonblocking(false)?;
        socket.set_write_timeout(Some(STEP_TIME))?;
        Ok(Channel { socket, tls: tls.into(), inbox: Inbox::default() })
    }

    /// Takes back one that the server cannot serve, and tells it why.
    pub(crate) fn refuse(mut channel: Channel, why: &str) -> io::Result<Self> {
        let _ = channel.send(&Err::<(), _>(why));
        channel.socket.shutdown(Shutdown::Write)?;
        Ok(Self { is_refused: true, ..Self::new(channel.socket)? })
    }

    /// Says whether the record is whole. It reads no further.
    fn fill_record(&mut self) -> Result<bool, HandshakeError> {
        loop {
            let len = self.record.first_chunk().map_or(Ok(TLS_HEADER_BYTES), record_len)?;
            let missing = len - self.record.len();
            if missing == 0 {
                return Ok(true);
            } else if len > self.bytes_left {
                return Err(HandshakeError::Broken("it is too long".into()));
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

    fn discard(&mut self) -> Progress {
        match self.socket.read(&mut [0; BYTES]) {
            Ok(len @ 1..) if len <= self.bytes_left => self.bytes_left -= len,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return Progress::Gone(None),
        }
        Progress::Waiting
    }
}
