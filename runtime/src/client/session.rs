//! A running session, as the rest of the client's machine sees it.

use std::io;
use std::net::ToSocketAddrs;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use evenbeat_core::client::{RunId, Usage};
use evenbeat_core::device::{DeviceInfo, Direction, GpuId};
use evenbeat_core::failure::Failure;
use evenbeat_core::link::{FirstBreak, LinkError, program_ended};
use evenbeat_core::params::SessionParams;
use evenbeat_core::rate::{Governor, Loads, Rates, Spent};
use evenbeat_core::store::Growth;
use parking_lot::Mutex;

use super::dial::{self, ConnectError, Remote, ServerPaths, Started};
use super::ends::ClientSource;
use super::files::FileReader;
use super::paths::PathParts;
use super::redial::Redialler;
use super::request::SessionRequest;
use super::run::Run;
use super::shared::Shared;
use super::{dispatcher, sealer};
use crate::handshake::HandshakeError;
use crate::identity::{PublicKey, SecretKey};
use crate::link::{Link, LinkStatus};
use crate::spawn;

/// A running session. Clones refer to the same one, and it runs on to its end without them.
#[derive(Clone)]
pub struct Session {
    shared: Arc<Shared>,
    /// One for each server. They share a clock, and so end together.
    links: Arc<[Link]>,
    shortfall: Option<Arc<str>>,
    asked: Rates,
}

impl Session {
    /// Agrees on a session with a server and starts its schedule.
    pub fn connect(
        server: impl ToSocketAddrs,
        key: &SecretKey,
        server_key: PublicKey,
        request: impl Into<SessionRequest>,
    ) -> Result<Self, HandshakeError> {
        let server = Remote::at(server, server_key)?;
        Self::connect_all(&[server], key, request).map_err(|(_, error)| error)
    }

    /// The same, with several servers.
    pub fn connect_all(
        servers: &[Remote],
        key: &SecretKey,
        request: impl Into<SessionRequest>,
    ) -> Result<Self, ConnectError> {
        let Started { params, asked, clock, cores, gpus, stores, servers: connected, buffers } =
            dial::connect(servers, key, &request.into())?;
        let names = servers.iter().map(|server| server.name.clone()).collect();
        let governor = Arc::new(Mutex::new(Governor::new(params.leak_bits, params.length)));
        let link = |server: &ServerPaths| {
            let paths = (Direction::Up, server.ends.len());
            Link::new(&params, paths, clock, &cores, Arc::clone(&governor))
        };
        let session = Self {
            asked,
            links: connected.iter().map(link).collect(),
            shared: Arc::new(Shared::new(params, names, gpus, buffers)),
            shortfall: cores.shortfall().map(|why| why.to_string().into()),
        };
        for (gpu, kind, access) in stores {
            session.shared.client.lock().use_store(gpu, kind, access);
        }
        let running = session.clone();
        let started = spawn("session", move || {
            let outcome = running.run(connected);
            drop(cores);
            running.shared.end(outcome);
        });
        started.map(|()| session).map_err(|error| (None, error.into()))
    }

    /// What it has agreed on with each server.
    pub fn params(&self) -> &SessionParams {
        &self.shared.params
    }

    /// The ceiling that was asked for, for each server. That of the [parameters](Self::params) is lower if
    /// a machine cannot keep this one.
    pub fn asked_ceiling(&self) -> Rates {
        self.asked
    }

    /// How the link to each server is doing. There is nothing to say before its first packets.
    pub fn links(&self) -> impl ExactSizeIterator<Item = Option<LinkStatus>> {
        self.links.iter().map(Link::status)
    }

    /// How long it has run.
    pub fn elapsed(&self) -> Duration {
        self.links[0].clock.now()
    }

    /// When it ends, if that is settled.
    pub fn end(&self) -> Option<Duration> {
        self.links[0].state.lock().end()
    }

    /// What has been spent on changes of rate. It takes a lock of the senders, so call it seldom.
    pub fn spent(&self) -> Spent {
        self.links[0].governor.lock().spent()
    }

    /// Has the opening phase last until the GPUs have loaded the code of an executable, of the
    /// libraries that it needs, and of earlier sessions of the program with this name. Call it
    /// before the program starts. The name must not depend on the program's input.
    pub fn preload(&self, name: &[u8], executable: Option<&Path>) {
        if self.params().mode.pads_bus() {
            self.shared.update(|client| client.begin_opening(name));
            let paths = Vec::from_iter(executable.map(|it| it.as_os_str().as_encoded_bytes()));
            FileReader::default().read(&self.shared, None, &paths, || false);
        }
    }

    /// In place of that, for a session that will have many programs.
    pub fn count_all_files(&self) {
        self.shared.client.lock().count_all_files();
    }

    /// Serves a process at the other end of a socket, until it goes. It is of the first run.
    pub fn admit(&self, socket: UnixStream) -> io::Result<()> {
        self.first_run().admit(socket, false)
    }

    /// The run that it starts with.
    pub fn first_run(&self) -> Run {
        Run { shared: Arc::clone(&self.shared), id: RunId::FIRST }
    }

    /// Starts another, which must be [ended](Run::end).
    pub fn begin_run(&self) -> Run {
        Run { shared: Arc::clone(&self.shared), id: self.shared.client.lock().begin_run() }
    }

    /// What the session has added to its stores so far.
    pub fn store_growth(&self) -> Growth {
        self.shared.client.lock().store_growth()
    }

    /// Lets the session end when its length allows. Returns how long that will be.
    pub fn program_ended(&self) -> Duration {
        let mut states: Vec<_> = self.links.iter().map(|link| link.state.lock()).collect();
        let now = self.links[0].clock.now();
        program_ended(&mut states, now).saturating_sub(now)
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

    /// What the program is told of each GPU.
    pub fn gpus(&self) -> Vec<DeviceInfo> {
        let all = GpuId::all(self.shared.servers.len() * usize::from(self.shared.params.gpus));
        all.map(|gpu| self.shared.client.lock().gpu(gpu).clone()).collect()
    }

    /// How long the session has run, and what it has asked of each GPU's lanes.
    pub fn usage(&self) -> (Duration, Vec<Usage>) {
        (self.links[0].clock.now(), self.shared.client.lock().usage())
    }

    /// The loads that may have depended on the program's input.
    pub fn loads(&self) -> Loads {
        self.shared.client.lock().loads()
    }

    /// How often running kernels have been preempted for the sake of host memory.
    pub fn preemptions(&self) -> u64 {
        self.shared.client.lock().preemptions()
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
    fn run(&self, connected: Vec<ServerPaths>) -> Result<(), Failure> {
        let first_break = &FirstBreak::default();
        thread::scope(|scope| {
            let start = |(server, paths)| {
                let link = named("link").spawn_scoped(scope, move || {
                    thread::scope(|scope| self.run_link(scope, server, paths, first_break))
                });
                link.map_err(|error| self.fail_to_start(&error))
            };
            let links: Vec<_> = connected.into_iter().enumerate().map(start).collect();
            let outcomes =
                links.into_iter().map(|link| link?.join().expect("a link does not panic"));
            let mut outcomes: Vec<_> = outcomes.collect();
            outcomes.swap(0, first_break.server().unwrap_or(0));
            outcomes.into_iter().collect()
        })
    }

    /// Starts each path's sealer and dispatcher, which end with the link.
    fn run_link<'scope>(
        &'scope self,
        scope: &'scope thread::Scope<'scope, '_>,
        server: usize,
        ServerPaths { dialler, ends, parts }: ServerPaths,
        first_break: &FirstBreak,
    ) -> Result<(), Failure> {
        let shared = &*self.shared;
        let params = &shared.params;
        let link = &self.links[server];
        let start = |PathParts { outgoing, uploads, sink, incoming, packets }| {
            named("sealer").spawn_scoped(scope, move || sealer::run(shared, uploads))?;
            named("dispatcher")
                .spawn_scoped(scope, move || dispatcher::run(shared, incoming, &packets))?;
            Ok((ClientSource::new(shared, outgoing), sink))
        };
        let endpoints: io::Result<_> = parts.into_iter().map(start).collect();
        let endpoints = endpoints.map_err(|error| self.fail_to_start(&error))?;
        let mut redialler = Redialler::new(dialler, params, link);
        let fail = |failure: &Failure| {
            if first_break.on_break(server, self.links.iter().map(|link| link.state.lock())) {
                let failure = self.shared.at_server(server, failure.clone());
                self.shared.update(|client| client.fail(failure));
            }
        };
        let outcome =
            link.run(ends, endpoints, fail, |outage, paths| redialler.recover(outage, paths));
        outcome.map_err(|failure| self.shared.at_server(server, failure))
    }

    fn fail_to_start(&self, error: &io::Error) -> Failure {
        let failure = Failure::from(LinkError::NoThread(error.to_string()));
        self.shared.update(|client| client.fail(failure.clone()));
        failure
    }
}

fn named(name: &str) -> thread::Builder {
    thread::Builder::new().name(name.into())
}
