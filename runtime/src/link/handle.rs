//! What the threads of one link share.

use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use evenbeat_core::failure::Failure;
use evenbeat_core::link::{LinkState, Reaction};
use evenbeat_core::params::SessionParams;
use parking_lot::Mutex;

use crate::clock::Clock;
use crate::cores::{Placement, Reservation};

/// One end of the connections between a client and a server.
pub(crate) struct Link {
    pub(crate) clock: Clock,
    pub(crate) state: Mutex<LinkState>,
    pub(super) placement: Option<Placement>,
    /// Lock this before `state`.
    sockets: Mutex<Sockets>,
    created: Instant,
}

/// Those that carry the link now.
#[derive(Default)]
struct Sockets {
    all: Vec<Arc<TcpStream>>,
    are_closed: bool,
}

impl Link {
    pub(crate) fn new(params: &SessionParams, clock: Clock, cores: &Reservation) -> Self {
        Self {
            clock,
            state: Mutex::new(LinkState::new(params)),
            placement: cores.placement(),
            sockets: Mutex::default(),
            created: Instant::now(),
        }
    }

    /// The clock of grace periods. Unlike the session's it stops while the machine is suspended, so
    /// that a laptop which wakes still tries to resume.
    pub(crate) fn uptime(&self) -> Duration {
        self.created.elapsed()
    }

    /// Hands the state an event, and closes the connections if it says so. Returns a failure that is
    /// to be reported.
    pub(crate) fn react(&self, event: impl FnOnce(&mut LinkState) -> Reaction) -> Option<Failure> {
        let mut sockets = self.sockets.lock();
        let reaction = event(&mut self.state.lock());
        match reaction {
            Reaction::Ignore => {}
            Reaction::CloseConnections => sockets.close(),
            Reaction::Report(failure) => return Some(failure),
        }
        None
    }

    pub(super) fn connect(&self, all: Vec<Arc<TcpStream>>) {
        let mut sockets = self.sockets.lock();
        *sockets = Sockets { all, are_closed: false };
        self.state.lock().on_connected();
    }

    pub(super) fn close(&self) {
        self.sockets.lock().close();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.sockets.lock().are_closed
    }
}

impl Sockets {
    /// This ends every read and write that is blocked on them.
    fn close(&mut self) {
        self.are_closed = true;
        for socket in self.all.drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}
