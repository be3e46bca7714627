//! One connection, with this end of both its flows.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::failure::Failure;
use evenbeat_core::flow::{Receiver, Sender};
use evenbeat_core::params::SessionParams;

use crate::cipher::HostCipher;
use crate::handshake::{Count, Line, Wire};

/// Lets the threads start and finish a record before their first tick. If it were late, its time
/// would show whether it repeats lost content.
const RUN_UP: Duration = Duration::from_millis(25);

pub(crate) struct Duplex {
    pub(crate) line: Line,
    pub(super) socket: Arc<TcpStream>,
    pub(super) sender: Sender<HostCipher>,
    pub(super) receiver: Receiver<HostCipher>,
}

impl Duplex {
    /// It takes and touches a window's memory, so call it before the clock starts.
    pub(crate) fn new(params: &SessionParams, sends: Direction, wire: Wire) -> io::Result<Self> {
        let receives = if sends == Direction::Up { Direction::Down } else { Direction::Up };
        let flow = |direction| params.flow(wire.connection, direction);
        let sender = Sender::new(flow(sends), wire.secrets(sends)).map_err(|_| {
            io::Error::new(io::ErrorKind::OutOfMemory, "no memory for the schedule's windows")
        })?;
        let sender = sender.stowing_with(evenbeat_ipc::copy_nontemporal);
        let receiver = Receiver::new(flow(receives), wire.secrets(receives));
        let line = (wire.gpu, wire.connection);
        Ok(Self { line, socket: Arc::new(wire.socket), sender, receiver })
    }

    /// What this end has received on each connection, for the other end to resume from.
    pub(crate) fn counts(all: &[Self]) -> Vec<Count> {
        all.iter().map(|duplex| duplex.receiver.received().into()).collect()
    }

    /// Moves each to a new connection, given the other end's [`counts`](Self::counts).
    pub(crate) fn resume(
        all: &mut [Self],
        wires: Vec<Wire>,
        counts: &[Count],
        now: Duration,
    ) -> Result<(), Failure> {
        if counts.len() != all.len() {
            return Err(Failure::Protocol("a resumption of other connections".into()));
        }
        for ((duplex, wire), &count) in all.iter_mut().zip(wires).zip(counts) {
            let Self { sender, receiver, .. } = duplex;
            sender.resume(wire.secrets(sender.flow().direction), count.into(), now + RUN_UP)?;
            receiver.resume(wire.secrets(receiver.flow().direction));
            duplex.socket = Arc::new(wire.socket);
        }
        Ok(())
    }
}
