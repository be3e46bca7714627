//! A running session, as the rest of the client's machine sees it.

use std::io;
use std::net::ToSocketAddrs;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use evenbeat_core::client::{Diagnostic, Transfers, Usage};
use evenbeat_core::device::Direction;
use evenbeat_core::failure::Failure;
use evenbeat_core::link::{FirstBreak, LinkError, program_ended};
use evenbeat_core::params::SessionParams;

use super::dial::{self, ConnectError, Remote, ServerConnections, Started};
use super::ends::{ClientSink, ClientSource, Dispatcher};
use super::process;
use super::redial::Redialler;
use super::shared::Shared;
use crate::handshake::HandshakeError;
use crate::identity::{PublicKey, SecretKey};
use crate::link::Link;
use crate::spawn;

/// A running session. Clones refer to the same one, and it runs on to its end without them.
#[derive(Clone)]
pub struct Session {
    shared: Arc<Shared>,
    /// One for each server. They share a clock, and so end together.
    links: Arc<[Link]>,
    shortfall: Option<Arc<str>>,
}

impl Session {
    /// Agrees on a session with a server and starts its schedule.
    pub fn connect(
        server: impl ToSocketAddrs,
        key: &SecretKey,
        server_key: PublicKey,
        params: SessionParams,
    ) -> Result<Self, HandshakeError> {
        let addresses = server.to_socket_addrs()?.collect();
        let server = Remote { name: String::new(), addresses, key: server_key };
        Self::connect_all(&[server], key, params).map_err(|(_, error)| error)
    }

    /// The same, with several servers.
    pub fn connect_all(
        servers: &[Remote],
        key: &SecretKey,
        params: SessionParams,
    ) -> Result<Self, ConnectError> {
        let Started { clock, cores, gpus, connected, buffers } =
            dial::connect(servers, key, &params)?;
        let names = servers.iter().map(|server| server.name.clone()).collect();
        let session = Self {
            links: servers.iter().map(|_| Link::new(&params, clock, &cores)).collect(),
            shared: Arc::new(Shared::new(params, names, gpus, buffers)),
            shortfall: cores.shortfall().map(|why| why.to_string().into()),
        };
        let running = session.clone();
        let started = spawn("session", move || {
            let outcome = running.run(connected);
            drop(cores);
            running.shared.end(outcome);
        });
        started.map(|()| session).map_err(|error| (None, error.into()))
    }

    /// Serves a process at the other end of a socket, until it goes.
    pub fn admit(&self, socket: UnixStream) -> io::Result<()> {
        process::serve(&self.shared, socket)
    }

    /// The same for the program's own process, whose errors count for the [exit status](Self::program_error).
    pub fn admit_program(&self, socket: UnixStream) -> io::Result<()> {
        process::serve_program(&self.shared, socket)
    }

    /// Why the program has not succeeded, whatever its exit status.
    pub fn program_error(&self) -> Option<Failure> {
        self.shared.client.lock().program_error().cloned()
    }

    /// How many operations of the program's own process could still fail, unless it is over.
    pub fn unsettled_of_program(&self) -> Option<u64> {
        self.shared.client.lock().unsettled_of_program()
    }

    /// Whether any process has ever attached.
    pub fn was_used(&self) -> bool {
        self.shared.client.lock().was_used()
    }

    /// Takes the next thing to tell the user.
    pub fn diagnostic(&self) -> Option<Diagnostic> {
        self.shared.client.lock().diagnostic()
    }

    /// Lets the session end when its length allows. Returns how long that will be.
    pub fn program_ended(&self) -> Duration {
        let mut states: Vec<_> = self.links.iter().map(|link| link.state.lock()).collect();
        let now = self.links[0].clock.now();
        program_ended(&self.shared.params, &mut states, now).saturating_sub(now)
    }

    /// Ends the session at the next tick. The observer sees when.
    pub fn cut_short(&self) {
        for link in self.links.iter() {
            link.state.lock().break_off(LinkError::CutShort);
        }
    }

    /// Why the session can do no more work, if it cannot.
    pub fn failure(&self) -> Option<Failure> {
        self.shared.client.lock().failure().cloned()
    }

    /// Why its clock has no cores of its own, if it has none.
    pub fn shortfall(&self) -> Option<&str> {
        self.shortfall.as_deref()
    }

    /// How long the session has run, and what it has asked of each GPU's lanes.
    pub fn usage(&self) -> (Duration, Vec<Usage>) {
        (self.links[0].clock.now(), self.shared.client.lock().usage())
    }

    /// How far the program's copies and code have come.
    pub fn transfers(&self) -> Transfers {
        self.shared.client.lock().transfers()
    }

    /// The loads that were answered after the opening phase.
    pub fn late_loads(&self) -> u64 {
        self.shared.client.lock().late_loads()
    }

    /// How often the workers have been replaced.
    pub fn restarts(&self) -> u64 {
        self.shared.client.lock().restarts()
    }

    /// Waits for the session's end. An error says why its link closed early.
    pub fn wait(&self) -> Result<(), Failure> {
        self.shared.wait()
    }

    /// Runs every link to its end. If some break, the error is that of the first to do so.
    fn run(&self, connected: Vec<ServerConnections>) -> Result<(), Failure> {
        let unstarted = |error: io::Error| Failure::Link(error.to_string());
        let named = |name: &str| thread::Builder::new().name(name.into());
        let first_break = &FirstBreak::default();
        thread::scope(|scope| {
            let (dispatcher, dispatch) = Dispatcher::new(&self.shared);
            named("dispatcher").spawn_scoped(scope, dispatch).map_err(unstarted)?;
            let start = |(server, connected)| {
                let dispatcher = dispatcher.clone();
                let link = named("link").spawn_scoped(scope, move || {
                    self.run_link(server, connected, &dispatcher, first_break)
                });
                link.map_err(unstarted).inspect_err(|failure| {
                    self.shared.update(|client| client.fail(failure.clone()))
                })
            };
            let links: Vec<_> = connected.into_iter().enumerate().map(start).collect();
            drop(dispatcher);
            let outcomes =
                links.into_iter().map(|link| link?.join().expect("a link does not panic"));
            let mut outcomes: Vec<_> = outcomes.collect();
            outcomes.swap(0, first_break.server().unwrap_or(0));
            outcomes.into_iter().collect()
        })
    }

    fn run_link(
        &self,
        server: usize,
        (dialler, connections): ServerConnections,
        dispatcher: &Dispatcher,
        first_break: &FirstBreak,
    ) -> Result<(), Failure> {
        let params = &self.shared.params;
        let link = &self.links[server];
        let ends = connections.iter().map(|end| {
            let (gpu, connection) = end.id;
            let source =
                ClientSource::new(&self.shared, gpu, params.flow(connection, Direction::Up))
                    .prompting(dispatcher);
            (source, ClientSink::new(&self.shared, dispatcher, gpu, connection))
        });
        let ends = ends.collect();
        let mut redialler = Redialler::new(dialler, params, link);
        let fail = |failure: &Failure| {
            if first_break.on_break(server, self.links.iter().map(|link| link.state.lock())) {
                let failure = self.shared.at_server(server, failure.clone());
                self.shared.update(|client| client.fail(failure));
            }
        };
        let outcome = link.run(connections, ends, fail, |outage, connections| {
            redialler.recover(outage, connections)
        });
        outcome.map_err(|failure| self.shared.at_server(server, failure))
    }
}
