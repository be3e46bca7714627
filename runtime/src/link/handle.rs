//! What the threads of one link share.

use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use evenbeat_core::device::Direction;
use evenbeat_core::failure::Failure;
use evenbeat_core::link::{LinkState, Reaction};
use evenbeat_core::params::SessionParams;
use evenbeat_core::rate::{Governor, Rates};
use parking_lot::Mutex;

use super::status::{LinkStatus, PathStatus};
use crate::clock::Clock;
use crate::cores::{Placement, Reservation};

/// One end of the paths between a client and a server.
pub(crate) struct Link {
    pub(crate) clock: Clock,
    /// Lock this after a path's feedback, and before the governor.
    pub(crate) state: Mutex<LinkState>,
    /// A client's links share one.
    pub(crate) governor: Arc<Mutex<Governor>>,
    pub(super) placement: Option<Placement>,
    pub(super) paths: Vec<PathStatus>,
    /// Those that carry the link now. Lock this before `state`.
    sockets: Mutex<Vec<Arc<TcpStream>>>,
    is_closed: AtomicBool,
    ceiling: Rates,
    created: Instant,
}

impl Link {
    /// For the end that `sends` one way on some paths.
    pub(crate) fn new(
        params: &SessionParams,
        (sends, paths): (Direction, usize),
        clock: Clock,
        cores: &Reservation,
        governor: Arc<Mutex<Governor>>,
    ) -> Self {
        Self {
            clock,
            state: Mutex::new(LinkState::new(params, sends)),
            governor,
            placement: cores.placement(),
            paths: std::iter::repeat_with(PathStatus::default).take(paths).collect(),
            sockets: Mutex::default(),
            is_closed: AtomicBool::new(false),
            ceiling: params.ceiling(),
            created: Instant::now(),
        }
    }

    /// As a client sees it.
    pub(crate) fn status(&self) -> Option<LinkStatus> {
        LinkStatus::of(self.ceiling, &self.paths)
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
            Reaction::CloseConnections => self.shut(&mut sockets),
            Reaction::Report(failure) => return Some(failure),
        }
        None
    }

    pub(super) fn connect(&self, all: Vec<Arc<TcpStream>>) {
        let mut sockets = self.sockets.lock();
        *sockets = all;
        self.is_closed.store(false, Ordering::Relaxed);
        self.state.lock().on_connected();
    }

    pub(super) fn close(&self) {
        self.shut(&mut self.sockets.lock());
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    /// This ends every read and write that is blocked on them.
    fn shut(&self, sockets: &mut Vec<Arc<TcpStream>>) {
        self.is_closed.store(true, Ordering::Relaxed);
        for socket in sockets.drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}
