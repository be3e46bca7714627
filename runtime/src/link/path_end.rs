//! One end of one path, in both directions.

use std::collections::TryReserveError;
use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use evenbeat_core::device::Direction;
use evenbeat_core::params::SessionParams;
use evenbeat_core::wire::{Path, PathSecret, Receiver, Route, Sender, Sink, Source, Transport};

use crate::cipher::HostCipher;
use crate::datagram::Datagrams;

/// Where a path's records come from, at either end.
pub(crate) trait PathSource: Source + Send {
    /// A tick's packets are about to be filled. Content that cannot be had by the deadline must wait.
    fn start_tick(&mut self, _deadline: Instant) {}
}

/// Where they go.
pub(crate) trait PathSink: Sink + Send {
    /// A packet has been taken, with or without content.
    fn on_packet(&mut self) {}
}

/// What a handshake has made for all of a link's paths.
pub(crate) struct Connected {
    pub(crate) route: Route,
    pub(crate) datagrams: Option<Datagrams>,
    /// Each path's TCP connection, which has left TLS, and its secret.
    pub(crate) paths: Vec<(TcpStream, PathSecret)>,
}

/// The sender and the receiver last for the whole session. The sockets are replaced when the link resumes.
pub(crate) struct PathEnd {
    pub(super) sockets: Sockets,
    pub(super) sender: Sender<HostCipher>,
    pub(super) receiver: Receiver<HostCipher>,
}

pub(super) struct Sockets {
    pub(super) transport: Transport,
    pub(super) tcp: Arc<TcpStream>,
    pub(super) datagrams: Option<Datagrams>,
}

impl PathEnd {
    /// It allocates and touches the memory of each path's windows, so call it before the clock starts.
    pub(crate) fn all(
        params: &SessionParams,
        sends: Direction,
        connected: Connected,
    ) -> io::Result<Vec<Self>> {
        let route = connected.route;
        let new = |(index, (sockets, secret)): (u8, (Sockets, PathSecret))| {
            let path = |direction| Path::new(params, route.paths, index, direction);
            let sender = Sender::new(path(sends), &route, &secret)?;
            let mut sender = sender.copying_with(evenbeat_ipc::copy_nontemporal);
            sender.dither(&secret);
            let receiver = Receiver::new(path(sends.opposite()), &route, &secret)?;
            Ok(Self { sockets, sender, receiver })
        };
        let all: Result<_, TryReserveError> = (0..).zip(connected.into_paths()).map(new).collect();
        all.map_err(|_| {
            io::Error::new(io::ErrorKind::OutOfMemory, "no memory for the rate's windows")
        })
    }

    /// The direction that it sends.
    pub(crate) fn path(&self) -> &Path {
        self.sender.path()
    }

    /// Moves each to new sockets. There must be as many paths as before.
    pub(crate) fn resume(all: &mut [Self], connected: Connected, now: Duration) {
        let route = connected.route;
        for (end, (sockets, secret)) in all.iter_mut().zip(connected.into_paths()) {
            end.sender.resume(&route, &secret, now);
            end.receiver.resume(&route, &secret);
            end.sockets = sockets;
        }
    }
}

impl Connected {
    fn into_paths(mut self) -> impl Iterator<Item = (Sockets, PathSecret)> {
        let transport = self.route.transport;
        self.paths.into_iter().map(move |(tcp, secret)| {
            (Sockets { transport, tcp: Arc::new(tcp), datagrams: self.datagrams.take() }, secret)
        })
    }
}
