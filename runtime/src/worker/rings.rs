//! The worker's [`Rings`], in memory that it shares with the server's process and the other
//! workers.

use std::io::{self, Write};
use std::thread::Scope;
use std::time::Instant;

use evenbeat_core::device::Direction;
use evenbeat_core::params::{Connection, Flow, PerConnection, SessionParams};
use evenbeat_core::worker::{CopyJob, Rings, has_copy_thread};
use evenbeat_ipc::{Closer, Consumer, Producer};

use super::copy_thread::CopyThread;

pub(super) struct SharedRings {
    up: PerConnection<RingEnd<Consumer>>,
    /// Each with the size of its records.
    down: PerConnection<(RingEnd<Producer>, usize)>,
    /// A deadline that has passed, with which no ring waits.
    past: Instant,
    /// Whether the server has closed the ring of commands, which ends the session.
    pub(super) closed: bool,
}

/// The worker's end of a ring, which either it or a copy thread holds.
enum RingEnd<End> {
    Direct(End),
    Threaded(CopyThread),
}

/// Gives this process the memory of a connection's rings, up and down, before the clock starts.
pub(crate) fn populate(params: &SessionParams, connection: Connection, rings: [Closer; 2]) {
    for (ring, way) in rings.iter().zip([Direction::Up, Direction::Down]) {
        ring.populate(params.flow(connection, way).record_bytes());
    }
}

impl SharedRings {
    /// Takes the two ends for each of [`SessionParams::ring_connections`], and starts the copy
    /// threads.
    pub(super) fn new<'a>(
        scope: &'a Scope<'a, '_>,
        params: &SessionParams,
        ends: Vec<(Consumer, Producer)>,
    ) -> io::Result<Self> {
        let mut rings = Self {
            up: PerConnection::default(),
            down: PerConnection::default(),
            past: Instant::now(),
            closed: false,
        };
        for (connection, (up, down)) in params.ring_connections().zip(ends) {
            let flow = params.flow(connection, Direction::Up);
            let up = match has_copy_thread(params, &flow) {
                true => RingEnd::Threaded(CopyThread::from_ring(scope, up)?),
                false => RingEnd::Direct(up),
            };
            rings.up.push(connection, up);
            let flow = params.flow(connection, Direction::Down);
            let down = match has_copy_thread(params, &flow) {
                true => RingEnd::Threaded(CopyThread::to_ring(scope, &flow, down)?),
                false => RingEnd::Direct(down),
            };
            rings.down.push(connection, (down, flow.record_bytes()));
        }
        Ok(rings)
    }

    /// Says whether a command came, or the ring closed, before a deadline.
    pub(super) fn await_command(&mut self, deadline: Instant) -> bool {
        let ring = self.up[Connection::Commands].direct();
        !matches!(ring.peek(Some(deadline)), Ok(None))
    }

    fn copy_thread(&self, flow: &Flow) -> &CopyThread {
        match flow.direction {
            Direction::Up => self.up[flow.connection].thread(),
            Direction::Down => self.down[flow.connection].0.thread(),
        }
    }
}

impl Rings for SharedRings {
    fn read(&mut self, connection: Connection, offset: usize, into: &mut [u8]) -> Option<usize> {
        let ring = self.up[connection].direct();
        let peeked = ring.peek(Some(self.past));
        self.closed |= peeked.is_err() && connection == Connection::Commands;
        let record = peeked.ok()??;
        Some(record.get(offset..record.len()).map_or(0, |bytes| bytes.read_prefix(into).len()))
    }

    fn pop(&mut self, connection: Connection) {
        self.up[connection].direct().pop();
    }

    fn backlog(&mut self, connection: Connection) -> usize {
        let (ring, len) = &self.down[connection];
        match ring {
            RingEnd::Direct(ring) => ring.closer().messages(*len),
            RingEnd::Threaded(thread) => thread.ring().messages(*len),
        }
    }

    fn push(&mut self, connection: Connection, head: &[u8], body: &[u8]) -> bool {
        let (ring, len) = &mut self.down[connection];
        let ring = ring.direct();
        match ring.reserve(*len, Some(self.past)) {
            Ok(Some(mut room)) => {
                let written = room.write_all(head).and_then(|()| room.write_all(body));
                written.expect("the worker's records fit their flow");
            }
            Ok(None) => return false,
            // The flow has sent its last record, so this one is not wanted.
            Err(_) => return true,
        }
        ring.commit(*len);
        true
    }

    fn start_copy(&mut self, flow: &Flow, job: CopyJob) {
        self.copy_thread(flow).start(job);
    }

    fn finished_copy(&mut self, flow: &Flow) -> Option<CopyJob> {
        self.copy_thread(flow).finished()
    }
}

impl<End> RingEnd<End> {
    fn direct(&mut self) -> &mut End {
        match self {
            Self::Direct(end) => end,
            Self::Threaded(_) => unreachable!("the worker leaves this ring to its copy thread"),
        }
    }

    fn thread(&self) -> &CopyThread {
        match self {
            Self::Threaded(thread) => thread,
            Self::Direct(_) => {
                unreachable!("the worker has no jobs for a flow with no copy thread")
            }
        }
    }
}
