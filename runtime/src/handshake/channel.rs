//! A connection inside TLS, and the secrets that it exports.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use evenbeat_attest::Challenge;
use evenbeat_core::codec::{self, Inbox, Outbox};
use evenbeat_core::device::{GpuId, Key};
use evenbeat_core::failure::printable;
use evenbeat_core::link::STEP_TIME;
use evenbeat_core::params::SessionParams;
use evenbeat_core::store::KeepName;
use evenbeat_core::wire::PathSecret;
use evenbeat_ipc::sync::spin_wait;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{HandshakeError, HandshakeFault};
use super::messages::{Answer, Hello, RefusalText, SessionId, VERSION};
use crate::identity::{PublicKey, SecretKey};
use crate::net::read_by;
use crate::tls;

/// The time allowed for opening a GPU, which may mean compiling our kernels.
pub(crate) const OPEN_TIME: Duration = Duration::from_secs(180);

pub(super) const TLS_HEADER_BYTES: usize = 5;
pub(super) const EXPORTER_LABEL: &[u8] = b"EXPORTER-evenbeat";

/// A connection on which both ends have proved their keys.
pub(crate) struct TlsChannel {
    socket: TcpStream,
    tls: rustls::Connection,
    inbox: Inbox,
}

/// A secret of the connection on which a server was attested. Every path's keys depend on it, so
/// whoever has only the server's key cannot take a session over as it resumes, or carry one of its paths.
pub(crate) struct Bond(Box<Key>);

/// A client's key, and the one that it expects of a server.
pub(crate) struct ClientKeys {
    pub(crate) key: SecretKey,
    pub(crate) server: PublicKey,
}

impl ClientKeys {
    /// Runs TLS on a new connection, and says what the client wants.
    pub(crate) fn greet(
        &self,
        socket: TcpStream,
        hello: &Hello,
        time: Duration,
    ) -> Result<TlsChannel, HandshakeError> {
        let tls = tls::client(&self.key, self.server);
        let mut channel = TlsChannel::establish(socket, tls, Instant::now() + time)?;
        channel.send(&VERSION).and_then(|()| channel.send(hello)).map(|()| channel)
    }
}

impl TlsChannel {
    /// Takes over a blocking socket, and the state of TLS on it.
    pub(super) fn new(socket: TcpStream, tls: rustls::Connection) -> io::Result<Self> {
        socket.set_write_timeout(Some(STEP_TIME))?;
        Ok(Self { socket, tls, inbox: Inbox::default() })
    }

    /// Runs the client's side of TLS.
    pub(crate) fn establish(
        socket: TcpStream,
        tls: Result<rustls::ClientConnection, rustls::Error>,
        deadline: Instant,
    ) -> Result<Self, HandshakeError> {
        socket.set_nodelay(true)?;
        let mut channel = Self::new(socket, tls?.into())?;
        channel.flush()?;
        while channel.tls.is_handshaking() {
            channel.read_record(deadline)?;
        }
        Ok(channel)
    }

    /// The key that the other end has proved.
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
            if let Some(message) = self.inbox.pop().map_err(HandshakeFault::Malformed)? {
                return Ok(message);
            }
            self.read_record(deadline)?;
        }
    }

    /// Stays awake a while for the next message, so that it is read as it comes.
    pub(crate) fn stay_awake(&self, longest: Duration) {
        let mut socket = [PollFd::new(&self.socket, PollFlags::IN)];
        spin_wait(longest, || poll(&mut socket, Some(&Timespec::default())) != Ok(0));
    }

    /// Receives one of the server's answers.
    pub(crate) fn answer<T: DeserializeOwned>(
        &mut self,
        time: Duration,
    ) -> Result<T, HandshakeError> {
        let answer: Answer<T> = self.receive(Instant::now() + time)?;
        answer.map_err(|RefusalText(reason)| HandshakeError::Refused(printable(&reason)))
    }

    /// Sends one of the server's answers.
    pub(crate) fn accept(&mut self, answer: &impl Serialize) -> Result<(), HandshakeError> {
        self.send(&Answer::Ok(answer))
    }

    /// Sends a reason for refusing in place of an answer, and waits a moment for the client to read it.
    pub(crate) fn refuse(&mut self, reason: &impl Display) {
        if self.send_refusal(reason).is_ok() {
            self.linger();
        }
    }

    pub(super) fn send_refusal(&mut self, reason: &impl Display) -> Result<(), HandshakeError> {
        self.send(&Answer::<()>::Err(RefusalText(reason.to_string())))
    }

    /// The secret from which the GPUs' keys come. It differs unless both ends agree on all that is given.
    pub(crate) fn export_session(
        &self,
        params: &SessionParams,
        session: SessionId,
        first: GpuId,
    ) -> Result<Box<Key>, HandshakeError> {
        self.export(&Purpose::Session(params, session, first))
    }

    /// The connection as that of a path, with the path's secret.
    pub(crate) fn export_path(
        &self,
        params: &SessionParams,
        (session, bond): (SessionId, Option<&Bond>),
        path: u8,
    ) -> Result<(TcpStream, PathSecret), HandshakeError> {
        let secret = self.export(&match bond {
            Some(Bond(bond)) => Purpose::BondedPath(params, session, path, &bond.0),
            None => Purpose::Path(params, session, path),
        })?;
        Ok((self.socket.try_clone()?, PathSecret(secret)))
    }

    /// What a session's evidence must be bound to, and the secret that then binds its later connections.
    pub(crate) fn export_attestation(
        &self,
        session: SessionId,
        (params, first, keep): (&SessionParams, GpuId, Option<&KeepName>),
    ) -> Result<(Challenge, Bond), HandshakeError> {
        let challenge = self.export(&Purpose::Challenge(params, session, first, keep))?;
        Ok((Challenge(challenge.0), Bond(self.export(&Purpose::Bond)?)))
    }

    /// What evidence with no session must be bound to.
    pub(crate) fn export_inspection(&self) -> Result<Challenge, HandshakeError> {
        Ok(Challenge(self.export(&Purpose::Inspection)?.0))
    }

    /// The secret for measuring a link with no session.
    pub(crate) fn export_probe(&self) -> Result<PathSecret, HandshakeError> {
        self.export(&Purpose::Probe).map(PathSecret)
    }

    pub(crate) fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// Leaves TLS.
    pub(crate) fn into_socket(self) -> TcpStream {
        self.socket
    }

    fn export(&self, purpose: &Purpose<'_>) -> Result<Box<Key>, HandshakeError> {
        let mut exported = Box::new(Key([0; 32]));
        let context = purpose.context();
        self.tls.export_keying_material(&mut exported.0, EXPORTER_LABEL, Some(&context))?;
        Ok(exported)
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
            io::ErrorKind::TimedOut => HandshakeFault::TooSlow.into(),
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

    /// Closing with unread bytes resets the connection, and the peer would lose the last thing that we sent.
    fn linger(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Write);
        let _ = self.read_exact(&mut [0; 16 << 10], Instant::now() + Duration::from_secs(1));
    }
}

/// The size of a record of TLS, with its header.
pub(super) fn record_len(header: &[u8; TLS_HEADER_BYTES]) -> Result<usize, HandshakeError> {
    if !(20..=23).contains(&header[0]) {
        return Err(HandshakeFault::NotTls.into());
    }
    Ok(TLS_HEADER_BYTES + usize::from(u16::from_be_bytes([header[3], header[4]])))
}

/// What a secret is exported for.
#[derive(Serialize)]
pub(super) enum Purpose<'a> {
    Session(&'a SessionParams, SessionId, GpuId),
    Path(&'a SessionParams, SessionId, u8),
    Probe,
    Challenge(&'a SessionParams, SessionId, GpuId, Option<&'a KeepName>),
    Bond,
    BondedPath(&'a SessionParams, SessionId, u8, &'a [u8; 32]),
    Inspection,
}

impl Purpose<'_> {
    pub(super) fn context(&self) -> Vec<u8> {
        codec::encode(&(VERSION, self))
    }
}
