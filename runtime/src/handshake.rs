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

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use evenbeat_core::codec::{self, Inbox, Outbox};
use evenbeat_core::device::{Direction, GpuId, Key};
use evenbeat_core::failure::{Failure, printable};
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::terms::{Connection, Terms};
use rustls::AlertDescription;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cipher::HostCipher;
use crate::identity::{PublicKey, SecretKey};
use crate::net::read_by;
use crate::tls;

/// The version of the handshake and of everything after it.
pub(crate) const VERSION: u32 = 2;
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
    /// The terms break a limit.
    #[error("{0}")]
    Terms(String),
    /// The other end is not evenbeat, or something altered the handshake.
    #[error("the handshake failed: {0}")]
    Broken(String),
    /// The network or this machine failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A client's first message. It follows [`VERSION`], which is a message of its own.
#[derive(Serialize, Deserialize)]
pub(crate) enum Hello {
    /// With the number that this server's first GPU has in the session.
    Open(Terms, GpuId),
    Join(SessionId, Attempt, Line),
    Resume(SessionId, Attempt),
    /// See [`probe`](crate::probe).
    Probe,
}

/// Numbers a client's sets of connections, so that a straggler from one cannot upset the next.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(crate) struct Attempt(u64);

impl Attempt {
    pub(crate) const FIRST: Self = Self(0);

    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// A number that depends on the program, in an encoding whose size does not.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Count([u8; 8]);

impl From<u64> for Count {
    fn from(count: u64) -> Self {
        Self(count.to_le_bytes())
    }
}

impl From<Count> for u64 {
    fn from(count: Count) -> Self {
        Self::from_le_bytes(count.0)
    }
}

/// The server's answer to [`Hello::Resume`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Standing {
    /// With the records with content that it has received on each connection.
    Waiting(Vec<Count>),
    /// With why the link broke, if it did.
    Over(Result<(), Failure>),
}

/// The client's last message on resuming.
#[derive(Serialize, Deserialize)]
pub(crate) struct Restart {
    /// The records with content that it has received on each connection.
    pub(crate) counts: Vec<Count>,
    /// In nanoseconds, or all ones if it is not settled.
    end: Count,
}

impl Restart {
    pub(crate) fn new(counts: Vec<Count>, end: Option<Duration>) -> Self {
        let end = end.and_then(|end| end.as_nanos().try_into().ok()).unwrap_or(u64::MAX);
        Self { counts, end: end.into() }
    }

    /// When the session ends, if that is settled.
    pub(crate) fn end(&self) -> Option<Duration> {
        Some(self.end.into()).filter(|&end| end != u64::MAX).map(Duration::from_nanos)
    }
}

/// One connection of one GPU.
pub(crate) type Line = (GpuId, Connection);

/// The connections to a server whose GPUs start at `first`, in the order in which they are made.
pub(crate) fn lines(terms: &Terms, first: GpuId) -> impl Iterator<Item = Line> {
    (0..terms.gpus).flat_map(move |gpu| {
        terms.connections().map(move |connection| (GpuId(first.0 + gpu), connection))
    })
}

/// The client's last message. Its clock starts as it sends this, and the server's as it arrives.
#[derive(Serialize, Deserialize)]
pub(crate) struct Start;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SessionId(pub(crate) [u8; 16]);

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
        tls: Result<impl Into<rustls::Connection>, rustls::Error>,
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
        self.tls.writer().write_all(&outbox.take(usize::MAX))?;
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
        HandshakeError::Terms(reason)
    }

    /// Derives the secrets of the connection's records. They differ unless both ends agree on
    /// the version, the terms, the session, the GPU and the connection.
    pub(crate) fn wire(
        &self,
        terms: &Terms,
        session: SessionId,
        (gpu, connection): Line,
    ) -> Result<Wire, HandshakeError> {
        let (mut exported, context) =
            (Key([0; 32]), codec::encode(&(VERSION, terms, session, gpu, connection)));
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
        let mut record = vec![0; TLS_HEADER_BYTES];
        self.read_exact(&mut record, deadline)?;
        if !(20..=23).contains(&record[0]) {
            return Err(HandshakeError::Broken("the other end does not speak TLS".into()));
        }
        record
            .resize(TLS_HEADER_BYTES + usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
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
            io::ErrorKind::TimedOut => HandshakeError::Broken("it took too long".into()),
            io::ErrorKind::UnexpectedEof => {
                HandshakeError::Broken("the other end closed the connection".into())
            }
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

impl From<rustls::Error> for HandshakeError {
    fn from(error: rustls::Error) -> Self {
        match error {
            rustls::Error::AlertReceived(AlertDescription::AccessDenied) => Self::KeyNotAccepted,
            error if error == tls::UNKNOWN_KEY => Self::WrongKey,
            error => Self::Broken(error.to_string()),
        }
    }
}
