//! One end of the connections between a client and a server, from their start to the session's end.
//!
//! A connection that closes or falls silent *cuts* the link, which may then resume on new ones. A
//! record that does not verify, or a link that cannot keep up, *breaks* it for good.

mod acks;
mod duplex;
mod traffic;

use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use evenbeat_core::ending::Ending;
use evenbeat_core::failure::Failure;
use evenbeat_core::flow::Arrival;
use evenbeat_core::params::SessionParams;
use evenbeat_core::record::Header;
use parking_lot::Mutex;

pub(crate) use self::duplex::Duplex;
use self::traffic::{Stop, Tally};
use crate::clock::Clock;
use crate::cores::{Pin, Placement, Reservation, Role};

/// A link that is behind its schedule by this much is too slow for it.
const PATIENCE: Duration = Duration::from_secs(10);
/// A connection that carries nothing for this long is cut. It is less than [`PATIENCE`], so that a
/// stall is either caught up with or resumed from.
const SILENCE: Duration = Duration::from_secs(5);
/// How long a broken link stays open for the other end's last records.
const LINGER: Duration = Duration::from_secs(1);

/// Where a flow's records come from.
pub(crate) trait Source: Send {
    /// In a mode without padding, returns once there is content, or at the deadline.
    fn wait(&mut self, deadline: Instant);

    /// The next record, not yet sealed. If none can be had by the deadline, it is cover.
    fn next(&mut self, deadline: Instant) -> (Header, &mut [u8]);

    /// That record is no longer needed.
    fn sent(&mut self) {}
}

/// Where a flow's records go. It never waits for the program or the GPU.
pub(crate) trait Sink: Send {
    /// Room for the flow's largest record.
    fn room(&mut self) -> &mut [u8];

    /// The front of that room holds a verified record.
    fn accept(&mut self, arrival: Arrival, len: usize) -> Result<(), Failure>;
}

pub(crate) struct Link {
    pub(crate) clock: Clock,
    pub(crate) ending: Mutex<Ending>,
    grace: Duration,
    placement: Option<Placement>,
    current: Mutex<Connections>,
}

/// Those that carry the link now.
#[derive(Default)]
struct Connections {
    sockets: Vec<Arc<TcpStream>>,
    cut: Option<String>,
}

/// A link that waits to resume.
pub(crate) struct Cut {
    pub(crate) reason: String,
    /// The end of its grace period.
    pub(crate) deadline: Instant,
}

/// What became of a cut link, if it was not lost.
pub(crate) enum Mended {
    Resumed,
    /// The session had reached its end anyway.
    Ended,
}

impl Link {
    pub(crate) fn new(params: &SessionParams, clock: Clock, cores: &Reservation) -> Self {
        let ending = Mutex::new(Ending::new(params));
        let current = Mutex::default();
        Self { clock, ending, grace: params.grace, placement: cores.placement(), current }
    }

    /// Runs until the session ends. `on_break` hears at once of any failure that closes the link.
    /// After a cut, `mend` must [resume](Duplex::resume) every connection. This thread moves to the
    /// clock's cores for good.
    pub(crate) fn run(
        &self,
        mut duplexes: Vec<Duplex>,
        mut ends: Vec<(impl Source, impl Sink)>,
        on_break: impl Fn(&Failure) + Sync,
        mut mend: impl FnMut(&Cut, &mut [Duplex]) -> Result<Mended, Failure>,
    ) -> Result<(), Failure> {
        let _pin = Pin::new(self.placement, Role::Link);
        let mut deadline = None;
        loop {
            let cut = self.carry(&mut duplexes, &mut ends, &on_break);
            if let Some(failure) = self.broken() {
                on_break(&failure);
                return Err(failure);
            }
            let Some(reason) = cut else { return Ok(()) };
            // A link that resumes but carries nothing must not hold the GPU for good.
            deadline.take_if(|_| duplexes.iter().all(|duplex| duplex.receiver.has_heard()));
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + self.grace);
            let mended = match self.grace.is_zero() {
                true => Err(Failure::Link(reason)),
                false => mend(&Cut { reason, deadline }, &mut duplexes),
            };
            match mended.inspect_err(&on_break)? {
                Mended::Resumed => {}
                Mended::Ended => return Ok(()),
            }
        }
    }

    /// Gives up the present connections.
    pub(crate) fn cut(&self, reason: String) {
        let mut current = self.current.lock();
        current.cut.get_or_insert(reason);
        for socket in &current.sockets {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub(crate) fn broken(&self) -> Option<Failure> {
        self.ending.lock().broken().cloned()
    }

    /// Says that a cut has outlasted its grace period.
    pub(crate) fn expired(&self, cut: &Cut) -> String {
        format!("{}, and it did not resume within {:?}", cut.reason, self.grace)
    }

    /// Runs one set of connections, with a thread to send on each and one to receive. Says why
    /// they were cut, if they were.
    fn carry(
        &self,
        duplexes: &mut [Duplex],
        ends: &mut [(impl Source, impl Sink)],
        on_break: &(impl Fn(&Failure) + Sync),
    ) -> Option<String> {
        let sockets = duplexes.iter().map(|duplex| Arc::clone(&duplex.socket)).collect();
        *self.current.lock() = Connections { sockets, cut: None };
        let stop = &|stop| match stop {
            // A broken link still has its reason to deliver, on the connections that it has left.
            Stop::Cut(_) if self.broken().is_some() => {}
            Stop::Cut(reason) => self.cut(reason),
            Stop::Break(failure) => {
                self.ending.lock().break_off(failure.clone());
                on_break(&failure);
            }
        };
        let tallies: Vec<_> = duplexes.iter().map(|duplex| Tally::of(&duplex.receiver)).collect();
        thread::scope(|scope| {
            // Each channel closes when the threads that hold it have ended.
            let (sending, senders) = mpsc::channel::<()>();
            let (receiving, receivers) = mpsc::channel::<()>();
            let lines = duplexes.iter_mut().zip(ends).zip(&tallies);
            for (place, ((duplex, (source, sink)), tally)) in lines.enumerate() {
                let sending = sending.clone();
                let receiving = receiving.clone();
                let socket = &*duplex.socket;
                let sender = &mut duplex.sender;
                let receiver = &mut duplex.receiver;
                let send = move || {
                    self.send(socket, sender, source, tally, place).unwrap_or_else(stop);
                    let _ = socket.shutdown(Shutdown::Write);
                    drop(sending);
                };
                let receive = move || {
                    if let Err(reason) = self.receive(socket, receiver, sink, tally, on_break) {
                        stop(reason);
                        let _ = io::copy(&mut { socket }, &mut io::sink());
                    }
                    drop(receiving);
                };
                let started = thread::Builder::new()
                    .spawn_scoped(scope, send)
                    .and(thread::Builder::new().spawn_scoped(scope, receive));
                if let Err(error) = started {
                    stop(Stop::Break(Failure::Link(format!("cannot start a thread: {error}"))));
                }
            }
            drop((sending, receiving));
            let _ = senders.recv();
            let limit = if self.broken().is_some() { LINGER } else { 2 * PATIENCE };
            let _ = receivers.recv_timeout(limit);
            for socket in self.current.lock().sockets.drain(..) {
                let _ = socket.shutdown(Shutdown::Both);
            }
        });
        self.current.lock().cut.take()
    }

    fn is_cut(&self) -> bool {
        self.current.lock().cut.is_some()
    }
}
