//! What is said inside TLS, before a connection switches to records.
//!
//! ```text
//! the first:    Hello::Open ->    <- SessionId                <- the GPUs   Start ->    records
//! after a cut:  Hello::Resume ->  <- Standing                               Restart ->  records
//! each other:                           Hello::Join ->  <- ()                           records
//! ```
//!
//! Each answer is a `Result`, whose error is the server's reason for refusing. Records start with
//! the byte after the TLS record that ends a direction's last message.

mod messages;
mod stranger;
#[cfg(test)]
mod tests;

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use evenbeat_core::codec::{self, Inbox, Outbox};
use evenbeat_core::device::{Direction, GpuId, Key};
use evenbeat_core::failure::printable;
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::params::{Connection, SessionParams};
use evenbeat_ipc::sync::spin_wait;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustls::AlertDescription;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::messages::{
    Attempt, Count, Hello, Line, Restart, SessionId, Standing, Start, VERSION, lines,
};
pub(crate) use self::stranger::{Progress, Stranger};
use crate::cipher::HostCipher;
use crate::identity::{PublicKey, SecretKey};
use crate::net::read_by;
use crate::tls;

/// The time allowed for each step, and for TLS and the greeting together.
pub(crate) const STEP_TIME: Duration = Duration::from_secs(10);
/// The time allowed for opening a GPU, which may mean compiling our kernels.
pub(crate) const OPEN_TIME: Duration = Duration::from_secs(180);

const TLS_HEADER_BYTES: usize = 5;
const EXPORTER_LABEL: &[u8] = b"EXPORTER-evenbeat";

/// Why a session could not start.
#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    /// The other end's key is not one that this end was given.
    #[error("wrong key: the other end's key is not the one that was pinned")]
    WrongKey,
    /// The other end was not given this end's key.
    #[error("wrong key: the other end does not accept this end's key")]
    KeyNotAccepted,
    /// The server gave a reason.
    #[error("the server refused the session: {0}")]
    Refused(String),
    /// The parameters break a limit.
    #[error("{0}")]
    SessionParams(String),
    /// The other end is not evenbeat, or something altered the handshake.
    #[error("the handshake failed: {0}")]
    Broken(String),
    /// The other end gave no reason.
    #[error("the handshake failed: the other end closed the connection")]
    Closed,
    /// The network or this machine failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl HandshakeError {
    pub(crate) fn too_slow() -> Self {
        Self::Broken("it took too long".into())
    }
}

/// A connection on which both ends have proved their keys.
pub(crate) struct Channel {
    socket: TcpStream,
    tls: rustls::Connection,
    inbox: Inbox,
}

/// A connection that has left TLS, with the secrets of its records.
pub(crate) struct Wire {
    pub(crate) gpu: GpuId,
    pub(crate) connection: Connection,
    pub(crate) socket: TcpStream,
    pub(crate) up: FlowSecrets,
    pub(crate) down: FlowSecrets,
}

impl Wire {
    pub(crate) fn secrets(&self, direction: Direction) -> &FlowSecrets {
        if direction == Direction::Up { &self.up } else { &self.down }
    }
}

/// A client's key, and the one that it expects of a server.
pub(crate) struct Caller {
    pub(crate) key: SecretKey,
    pub(crate) server: PublicKey,
}

impl Caller {
    pub(crate) fn greet(
        &self,
        socket: TcpStream,
        hello: &Hello,
        time: Duration,
    ) -> Result<Channel, HandshakeError> {
        let tls = tls::client(&self.key, self.server);
        let mut channel = Channel::establish(socket, tls, Instant::now() + time)?;
        channel.send(&VERSION).and_then(|()| channel.send(hello)).map(|()| channel)
    }
}

impl Channel {
    pub(crate) fn establish(
        socket: TcpStream,
        tls: Result<rustls::ClientConnection, rustls::Error>,
        deadline: Instant,
    ) -> Result<Self, HandshakeError> {
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(STEP_TIME))?;
        let mut channel = Self { socket, tls: tls?.into(), inbox: Inbox::default() };
        channel.flush()?;
        while channel.tls.is_handshaking() {
            channel.read_record(deadline)?;
        }
        Ok(channel)
    }

    pub(crate) fn peer(&self) -> Option<PublicKey> {
        tls::public_key(self.tls.peer_certificates()?.first()?)
    }

    pub(crate) fn send(&mut self, message: &impl Serialize) -> Result<(), HandshakeError> {
        let mut outbox = Outbox::default();
        outbox.push(message);
        outbox.take(usize::MAX, |bytes| self.tls.writer().write_all(bytes))?;
        Ok(self.flush()?)
    }

    pub(crate) fn receive<T: DeserializeOwned>(
        &mut self,
        deadline: Instant,
    ) -> Result<T, HandshakeError> {
        loop {
            if let Some(message) =
                self.inbox.pop().map_err(|error| HandshakeError::Broken(error.to_string()))?
            {
                return Ok(message);
            }
            self.read_record(deadline)?;
        }
    }

    /// Stays awake a while for the next message, so that it is read as it comes.
    pub(crate) fn expect(&self, patience: Duration) {
        let mut socket = [PollFd::new(&self.socket, PollFlags::IN)];
        spin_wait(patience, || poll(&mut socket, Some(&Timespec::default())) != Ok(0));
    }

    /// Receives one of the server's answers.
    pub(crate) fn answer<T: DeserializeOwned>(
        &mut self,
        time: Duration,
    ) -> Result<T, HandshakeError> {
        let answer: Result<T, String> = self.receive(Instant::now() + time)?;
        answer.map_err(|reason| HandshakeError::Refused(printable(&reason)))
    }

    /// Answers with a reason, and returns it as an error.
    pub(crate) fn refuse(&mut self, reason: String) -> HandshakeError {
        if self.send(&Err::<(), _>(&reason)).is_ok() {
            self.linger();
        }
        HandshakeError::SessionParams(reason)
    }

    /// Derives the secrets of the connection's records. They differ unless both ends agree on
    /// the version, the parameters, the session, the GPU and the connection.
    pub(crate) fn wire(
        &self,
        params: &SessionParams,
        session: SessionId,
        (gpu, connection): Line,
    ) -> Result<Wire, HandshakeError> {
        let mut exported = Key([0; 32]);
        let context = exporter_context(params, session, (gpu, connection));
        self.tls.export_keying_material(&mut exported.0, EXPORTER_LABEL, Some(&context))?;
        let secrets =
            |direction| FlowSecrets::derive::<HostCipher>(&exported, gpu.0, connection, direction);
        Ok(Wire {
            gpu,
            connection,
            socket: self.socket.try_clone()?,
            up: secrets(Direction::Up),
            down: secrets(Direction::Down),
        })
    }

    /// Leaves TLS.
    pub(crate) fn into_socket(self) -> TcpStream {
        self.socket
    }

    /// Hands rustls exactly one of its records, so that it never swallows one of ours.
    fn read_record(&mut self, deadline: Instant) -> Result<(), HandshakeError> {
        let mut header = [0; TLS_HEADER_BYTES];
        self.read_exact(&mut header, deadline)?;
        let mut record = header.to_vec();
        record.resize(record_len(&header)?, 0);
        self.read_exact(&mut record[TLS_HEADER_BYTES..], deadline)?;
        let mut rest = &record[..];
        while !rest.is_empty() && self.tls.read_tls(&mut rest)? > 0 {}
        let state = self.tls.process_new_packets();
        let flushed = self.flush();
        let mut plain = vec![0; state.inspect_err(|_| self.linger())?.plaintext_bytes_to_read()];
        self.tls.reader().read_exact(&mut plain)?;
        self.inbox.extend(&plain);
        Ok(flushed?)
    }

    fn read_exact(&self, buffer: &mut [u8], deadline: Instant) -> Result<(), HandshakeError> {
        read_by(&self.socket, buffer, deadline).map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => HandshakeError::too_slow(),
            io::ErrorKind::UnexpectedEof => HandshakeError::Closed,
            _ => error.into(),
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.tls.wants_write() {
            self.tls.write_tls(&mut self.socket)?;
        }
        Ok(())
    }

    /// Closing with unread bytes resets the connection, and the peer would lose our last words.
    fn linger(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Write);
        let _ = self.read_exact(&mut [0; 16 << 10], Instant::now() + Duration::from_secs(1));
    }
}

/// The size of a record of TLS, with its header.
fn record_len(header: &[u8; TLS_HEADER_BYTES]) -> Result<usize, HandshakeError> {
    if !(20..=23).contains(&header[0]) {
        return Err(HandshakeError::Broken("the other end does not speak TLS".into()));
    }
    Ok(TLS_HEADER_BYTES + usize::from(u16::from_be_bytes([header[3], header[4]])))
}

fn exporter_context(params: &SessionParams, session: SessionId, line: Line) -> Vec<u8> {
    codec::encode(&(VERSION, params, session, line))
}

impl From<rustls::Error> for HandshakeError {
    fn from(error: rustls::Error) -> Self {
        match error {
            rustls::Error::AlertReceived(AlertDescription::AccessDenied) => Self::KeyNotAccepted,
            error if error == tls::UNKNOWN_KEY => Self::WrongKey,
            error => Self::Broken(error.to_string()),
        }
    }
}
