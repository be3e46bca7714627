//! The worker's [`Port`]: rings to the wire's process and to the other workers.

use std::io;
use std::thread::Scope;
use std::time::Instant;

use evenbeat_core::device::{Device, Direction, HostBuffer, MAC_BYTES};
use evenbeat_core::params::{Connection, Flow, PerConnection, SessionParams};
use evenbeat_core::record::Header;
use evenbeat_core::worker::{Body, Port, copy_down, copy_up};
use evenbeat_ipc::{Closer, Consumer, Producer};

use super::ferry::{self, Ferry};

pub(super) struct Rings {
    ups: PerConnection<Way<Consumer>>,
    /// Each with the size of its largest record.
    downs: PerConnection<(Way<Producer>, usize)>,
    /// The wire's process has closed the ring of commands.
    pub(super) closed: bool,
}

enum Way<Ring> {
    Direct(Ring),
    Ferried(Ferry),
}

/// Whether a flow of the port has a ferry. Those between GPUs have none.
pub(super) fn is_ferried(flow: &Flow) -> bool {
    matches!(flow.connection, Connection::Data(_)) && ferry::is_worthwhile(flow)
}

/// Gives this process the memory of a connection's rings, up and down, before the clock starts.
pub(crate) fn populate(params: &SessionParams, connection: Connection, rings: [Closer; 2]) {
    for (ring, way) in rings.iter().zip([Direction::Up, Direction::Down]) {
        ring.populate(params.flow(connection, way).record_bytes());
    }
}

/// The sizes of the host buffers that the ferries need.
pub(super) fn host_buffers(params: &SessionParams) -> Vec<usize> {
    let both =
        |connection| [Direction::Up, Direction::Down].map(|way| params.flow(connection, way));
    let ferried = params.connections().flat_map(both).filter(is_ferried);
    ferried.flat_map(|flow| [flow.capacity + MAC_BYTES; ferry::BUFFERS]).collect()
}

impl Rings {
    /// `first` is where the device has the [`host_buffers`].
    pub(super) fn new<'a>(
        scope: &'a Scope<'a, '_>,
        params: &SessionParams,
        pairs: Vec<(Consumer, Producer)>,
        device: &mut dyn Device,
        first: HostBuffer,
    ) -> io::Result<Self> {
        let mut rings =
            Self { ups: PerConnection::default(), downs: PerConnection::default(), closed: false };
        let mut buffers = (first.0..).map(HostBuffer);
        for (connection, (up, down)) in params.port_connections().zip(pairs) {
            let flow = params.flow(connection, Direction::Up);
            let own = buffers.by_ref().take(ferry::BUFFERS);
            rings.ups.push(
                connection,
                match is_ferried(&flow) {
                    true => Way::Ferried(Ferry::from_ring(scope, &flow, up, own, device)?),
                    false => Way::Direct(up),
                },
            );
            let flow = params.flow(connection, Direction::Down);
            let own = buffers.by_ref().take(ferry::BUFFERS);
            let way = match is_ferried(&flow) {
                true => Way::Ferried(Ferry::to_ring(scope, &flow, down, own, device)?),
                false => Way::Direct(down),
            };
            rings.downs.push(connection, (way, flow.record_bytes()));
        }
        Ok(rings)
    }

    /// Says whether a command came, or the ring closed, before a deadline.
    pub(super) fn await_command(&mut self, deadline: Instant) -> bool {
        let Way::Direct(ring) = &mut self.ups[Connection::Commands] else { return true };
        !matches!(ring.peek(Some(deadline)), Ok(None))
    }
}

impl Port for Rings {
    #[expect(unsafe_code, reason = "a record must not gain a copy")]
    fn peek(&mut self, connection: Connection) -> Option<&[u8]> {
        match &mut self.ups[connection] {
            Way::Ferried(ferry) => ferry.peek(),
            Way::Direct(ring) => {
                let peeked = ring.peek(Some(Instant::now()));
                self.closed |= peeked.is_err() && connection == Connection::Commands;
                // SAFETY: the ring's producer has handed the record over until `pop`. The worker
                // copies out and checks its header, and only copies its body.
                peeked.ok().flatten().map(|record| unsafe { record.as_slice() })
            }
        }
    }

    fn pop(&mut self, connection: Connection) {
        match &mut self.ups[connection] {
            Way::Ferried(ferry) => ferry.pop(),
            Way::Direct(ring) => ring.pop(),
        }
    }

    fn has_backlog(&mut self, connection: Connection) -> bool {
        match &mut self.downs[connection].0 {
            Way::Ferried(ferry) => ferry.has_backlog(),
            Way::Direct(ring) => ring.backlog() > 0,
        }
    }

    #[expect(unsafe_code, reason = "a record must not gain a copy")]
    fn push(&mut self, connection: Connection, write: &mut dyn FnMut(&mut [u8])) -> bool {
        let (Way::Direct(ring), len) = &mut self.downs[connection] else { return false };
        match ring.reserve(*len, Some(Instant::now())) {
            // SAFETY: the ring's consumer has no right to this room before it is committed, and
            // the worker only writes it.
            Ok(Some(room)) => write(unsafe { room.into_slice() }),
            Ok(None) => return false,
            // The flow has sent its last record, so this one is not wanted.
            Err(_) => return true,
        }
        ring.commit(*len);
        true
    }

    fn stage_up(
        &mut self,
        connection: Connection,
        device: &mut dyn Device,
        buffer: HostBuffer,
        body: Body<'_>,
    ) -> Option<HostBuffer> {
        match (&mut self.ups[connection], body) {
            (Way::Ferried(ferry), Body::Oldest(_)) => ferry.unload(device, buffer),
            // What the buffer holds is as good, and a record takes no copying here either.
            (Way::Ferried(_), Body::Filler(_)) => Some(buffer),
            (Way::Direct(_), _) => copy_up(self, connection, device, buffer, body),
        }
    }

    fn can_send_down(&mut self, connection: Connection) -> bool {
        match &mut self.downs[connection].0 {
            Way::Ferried(ferry) => ferry.can_load(),
            Way::Direct(_) => true,
        }
    }

    fn send_down(
        &mut self,
        connection: Connection,
        device: &mut dyn Device,
        header: &Header,
        buffer: HostBuffer,
        len: usize,
    ) -> Option<HostBuffer> {
        match &mut self.downs[connection].0 {
            Way::Ferried(ferry) => ferry.load(device, header, buffer),
            Way::Direct(_) => copy_down(self, connection, device, header, buffer, len),
        }
    }
}
