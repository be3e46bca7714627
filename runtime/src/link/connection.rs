//! One connection, with this end of both its flows.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::failure::{Failure, Violation};
use evenbeat_core::flow::{Receiver, Sender};
use evenbeat_core::params::SessionParams;

use crate::cipher::HostCipher;
use crate::handshake::{ConnectionId, FixedU64, KeyedSocket};

/// The sender and the receiver last for the whole session. The socket is replaced when the link resumes.
pub(crate) struct ConnectionEnd {
    pub(crate) id: ConnectionId,
    pub(super) socket: Arc<TcpStream>,
    pub(super) sender: Sender<HostCipher>,
    pub(super) receiver: Receiver<HostCipher>,
}

impl ConnectionEnd {
    /// It allocates and touches a window's memory, so call it before the clock starts.
    pub(crate) fn new(
        params: &SessionParams,
        sends: Direction,
        keyed: KeyedSocket,
    ) -> io::Result<Self> {
        let receives = if sends == Direction::Up { Direction::Down } else { Direction::Up };
        let flow = |direction| params.flow(keyed.connection, direction);
        let sender = Sender::new(flow(sends), keyed.secrets(sends)).map_err(|_| {
            io::Error::new(io::ErrorKind::OutOfMemory, "no memory for the schedule's windows")
        })?;
        let sender = sender.copying_with(evenbeat_ipc::copy_nontemporal);
        let receiver = Receiver::new(flow(receives), keyed.secrets(receives));
        let id = (keyed.gpu, keyed.connection);
        Ok(Self { id, socket: Arc::new(keyed.socket), sender, receiver })
    }

    /// What this end has received on each connection, for the other end to resume from.
    pub(crate) fn counts(all: &[Self]) -> Vec<FixedU64> {
        all.iter().map(|end| end.receiver.feedback().received.into()).collect()
    }

    /// Moves each to a new socket, given the other end's [`counts`](Self::counts).
    pub(crate) fn resume(
        all: &mut [Self],
        sockets: Vec<KeyedSocket>,
        counts: &[FixedU64],
        now: Duration,
    ) -> Result<(), Failure> {
        if counts.len() != all.len() {
            return Err(Violation::ResumedOtherConnections.into());
        }
        for ((end, keyed), &count) in all.iter_mut().zip(sockets).zip(counts) {
            let Self { sender, receiver, .. } = end;
            sender.resume(keyed.secrets(sender.flow().direction), count.into(), now)?;
            receiver.resume(keyed.secrets(receiver.flow().direction));
            end.socket = Arc::new(keyed.socket);
        }
        Ok(())
    }
}
