//! The client's end of a session. It holds the schedule whatever becomes of the program.

mod dial;
mod ends;
mod process;

use std::io;
use std::net::ToSocketAddrs;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use evenbeat_core::client::Client;
use evenbeat_core::device::{Direction, GpuId};
use evenbeat_core::failure::Failure;
use evenbeat_core::terms::Terms;
use parking_lot::{Condvar, Mutex};

pub use self::dial::{ConnectError, Remote};
use self::ends::{ClientSink, ClientSource, Intake};
use crate::clock::Clock;
use crate::handshake::{HandshakeError, Wire};
use crate::identity::{PublicKey, SecretKey};
use crate::link::Link;
use crate::spawn;

/// A running session. Clones refer to the same one, and it runs on to its end without them.
#[derive(Clone)]
pub struct Session(Arc<Shared>);

struct Shared {
    terms: Terms,
    /// One for each server, with its name. They share a clock, and so end together.
    links: Vec<(String, Link)>,
    client: Mutex<Client>,
    /// Signalled when the client may have notices.
    notices: Condvar,
    /// Signalled, in a mode without padding, when the client may have content for a record.
    content: Option<Condvar>,
    outcome: Mutex<Option<Result<(), Failure>>>,
    ended: Condvar,
}

impl Session {
    /// Agrees a session with a server and starts its schedule.
    pub fn connect(
        server: impl ToSocketAddrs,
        key: &SecretKey,
        server_key: PublicKey,
        terms: Terms,
    ) -> Result<Self, HandshakeError> {
        let addresses = server.to_socket_addrs()?.collect();
        let server = Remote { name: String::new(), addresses, key: server_key };
        Self::connect_all(&[server], key, terms).map_err(|(_, error)| error)
    }

    /// The same, with several servers.
    pub fn connect_all(
        servers: &[Remote],
        key: &SecretKey,
        terms: Terms,
    ) -> Result<Self, ConnectError> {
        let (gpus, wires) = dial::connect(servers, key, &terms)?;
        let clock = Clock::starting();
        let link = |server: &Remote| (server.name.clone(), Link::new(&terms, clock));
        let session = Self(Arc::new(Shared {
            links: servers.iter().map(link).collect(),
            client: Mutex::new(Client::new(&terms, gpus)),
            notices: Condvar::new(),
            content: (!terms.mode.is_padded()).then(Condvar::new),
            outcome: Mutex::new(None),
            ended: Condvar::new(),
            terms,
        }));
        let shared = Arc::clone(&session.0);
        let started = spawn("session", move || {
            let outcome = shared.run(wires);
            shared.update(|client| client.fail(outcome.clone().err().unwrap_or(Failure::Ended)));
            *shared.outcome.lock() = Some(outcome);
            shared.ended.notify_all();
        });
        started.map(|()| session).map_err(|error| (None, error.into()))
    }

    /// Serves a process at the other end of a socket, until it goes.
    pub fn admit(&self, socket: UnixStream) -> io::Result<()> {
        process::serve(&self.0, socket)
    }

    /// Lets the session end when its length allows. Returns how long that will be.
    pub fn program_ended(&self) -> Duration {
        let Shared { terms, links, .. } = &*self.0;
        let mut endings: Vec<_> = links.iter().map(|(_, link)| link.ending.lock()).collect();
        let now = links[0].1.clock.now();
        // A sender decides a little ahead of its tick, and all links must decide alike.
        let margin =
            if links.len() > 1 { terms.schedule.commands.interval } else { Duration::ZERO };
        let margin = if terms.mode.is_padded() { margin } else { Duration::ZERO };
        let ends = endings.iter_mut().map(|ending| ending.program_ended(now + margin));
        ends.max().unwrap_or_default().saturating_sub(now)
    }

    /// Ends the session at the next tick. The observer sees when.
    pub fn cut_short(&self) {
        for (_, link) in &self.0.links {
            link.ending.lock().break_off(Failure::Link("the client cut the session short".into()));
        }
    }

    /// Why the session can do no more work, if it cannot.
    pub fn failure(&self) -> Option<Failure> {
        self.0.client.lock().failure().cloned()
    }

    /// Waits for the session's end. An error says why its link closed early.
    pub fn wait(&self) -> Result<(), Failure> {
        let mut outcome = self.0.outcome.lock();
        loop {
            match &*outcome {
                Some(outcome) => return outcome.clone(),
                None => self.0.ended.wait(&mut outcome),
            }
        }
    }
}

impl Shared {
    fn run(&self, wires: Vec<Vec<Wire>>) -> Result<(), Failure> {
        let unstarted = |error: io::Error| Failure::Link(error.to_string());
        let named = |name: &str| thread::Builder::new().name(name.into());
        thread::scope(|scope| {
            let (intake, take_in) = Intake::new(self);
            named("intake").spawn_scoped(scope, take_in).map_err(unstarted)?;
            let start = |(server, wires)| {
                let intake = intake.clone();
                let link = named("link")
                    .spawn_scoped(scope, move || self.run_link(server, wires, &intake));
                link.map_err(unstarted)
                    .inspect_err(|failure| self.update(|client| client.fail(failure.clone())))
            };
            let links: Vec<_> = wires.into_iter().enumerate().map(start).collect();
            drop(intake);
            let outcomes =
                links.into_iter().map(|link| link?.join().expect("a link does not panic"));
            outcomes.fold(Ok(()), Result::and)
        })
    }

    fn run_link(&self, server: usize, wires: Vec<Wire>, intake: &Intake) -> Result<(), Failure> {
        let ends = wires.into_iter().map(|wire| {
            let flow = |direction| self.terms.flow(wire.connection, direction);
            let source = ClientSource::new(self, wire.gpu, flow(Direction::Up));
            let sink = ClientSink::new(intake, wire.gpu, flow(Direction::Down));
            (wire, source, sink)
        });
        let fail = |failure: &Failure| {
            self.update(|client| client.fail(self.at_server(server, failure.clone())))
        };
        let outcome = self.links[server].1.run(&self.terms, Direction::Up, ends.collect(), fail);
        outcome.map_err(|failure| self.at_server(server, failure))
    }

    /// Names the server that a failure befell, if there are several.
    fn at_server(&self, server: usize, failure: Failure) -> Failure {
        if self.links.len() > 1 { failure.at(&self.links[server].0) } else { failure }
    }

    /// The same, and the GPU too, unless the failure is its whole link's.
    fn at_gpu(&self, gpu: GpuId, failure: Failure, closes_link: bool) -> Failure {
        let alone = self.links.len() == 1 && self.terms.gpus == 1;
        let failure =
            if alone || closes_link { failure } else { failure.at(format_args!("GPU {}", gpu.0)) };
        self.at_server((gpu.0 / self.terms.gpus).into(), failure)
    }

    /// Changes the client, and wakes the threads that may have work as a result.
    fn update<T>(&self, change: impl FnOnce(&mut Client) -> T) -> T {
        let mut client = self.client.lock();
        let result = change(&mut client);
        self.wake(&client);
        result
    }

    fn wake(&self, client: &Client) {
        if client.has_notices() {
            self.notices.notify_all();
        }
        if let Some(content) = &self.content {
            content.notify_all();
        }
    }
}
