//! The client's end of a session. It holds the schedule whatever becomes of the program.

mod ends;
mod process;

use std::io;
use std::net::ToSocketAddrs;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use evenbeat_core::client::Client;
use evenbeat_core::device::{DeviceInfo, Direction};
use evenbeat_core::failure::{Failure, printable};
use evenbeat_core::terms::{Connection, Terms};
use parking_lot::{Condvar, Mutex};

use self::ends::{ClientSink, ClientSource, Intake};
use crate::clock::Clock;
use crate::handshake::{
    Channel, HandshakeError, Hello, OPEN_TIME, STEP_TIME, Start, VERSION, Wire,
};
use crate::identity::{PublicKey, SecretKey};
use crate::link::Link;
use crate::net::dial;
use crate::{spawn, tls};

/// A running session. Clones refer to the same one, and it runs on to its end without them.
#[derive(Clone)]
pub struct Session(Arc<Shared>);

struct Shared {
    gpu: DeviceInfo,
    link: Link,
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
        terms.check().map_err(HandshakeError::Terms)?;
        let greet = |socket, hello: &Hello| {
            let mut channel = Channel::establish(
                socket,
                tls::client(key, server_key),
                Instant::now() + STEP_TIME,
            )?;
            channel.send(&VERSION).and_then(|()| channel.send(hello)).map(|()| channel)
        };
        let socket = dial(server.to_socket_addrs()?)?;
        // A name can stand for several servers, and all connections must reach this one.
        let address = socket.peer_addr()?;
        let mut channel = greet(socket, &Hello::Open(terms.clone()))?;
        let id = channel.answer(2 * STEP_TIME)?;
        let mut wires = vec![channel.wire(&terms, id, Connection::COMMANDS)?];
        for connection in terms.connections().skip(1) {
            let mut joining = greet(dial([address])?, &Hello::Join(id, connection))?;
            joining.answer::<()>(STEP_TIME)?;
            wires.push(joining.wire(&terms, id, connection)?);
        }
        let mut gpu: DeviceInfo = channel.answer(OPEN_TIME + STEP_TIME)?;
        (gpu.name, gpu.arch) = (printable(&gpu.name), printable(&gpu.arch));
        channel.send(&Start)?;
        Ok(Self::start(terms, gpu, wires)?)
    }

    /// The session's GPU.
    pub fn gpu(&self) -> &DeviceInfo {
        &self.0.gpu
    }

    /// Serves a process at the other end of a socket, until it goes.
    pub fn admit(&self, socket: UnixStream) -> io::Result<()> {
        process::serve(&self.0, socket)
    }

    /// Lets the session end when its length allows. Returns how long that will be.
    pub fn program_ended(&self) -> Duration {
        let Link { clock, ending } = &self.0.link;
        let now = clock.now();
        ending.lock().program_ended(now).saturating_sub(now)
    }

    /// Ends the session at the next tick. The observer sees when.
    pub fn cut_short(&self) {
        self.0
            .link
            .ending
            .lock()
            .break_off(Failure::Link("the client cut the session short".into()));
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

    fn start(terms: Terms, gpu: DeviceInfo, wires: Vec<Wire>) -> io::Result<Self> {
        let session = Self(Arc::new(Shared {
            link: Link::new(&terms, Clock::starting()),
            client: Mutex::new(Client::new(&terms, gpu.clone())),
            notices: Condvar::new(),
            content: (!terms.mode.is_padded()).then(Condvar::new),
            outcome: Mutex::new(None),
            ended: Condvar::new(),
            gpu,
        }));
        let shared = Arc::clone(&session.0);
        spawn("session", move || {
            let outcome = shared.run(&terms, wires);
            shared.update(|client| client.fail(outcome.clone().err().unwrap_or(Failure::Ended)));
            *shared.outcome.lock() = Some(outcome);
            shared.ended.notify_all();
        })?;
        Ok(session)
    }
}

impl Shared {
    fn run(&self, terms: &Terms, wires: Vec<Wire>) -> Result<(), Failure> {
        std::thread::scope(|scope| {
            let (intake, take_in) = Intake::new(self, terms);
            let started =
                std::thread::Builder::new().name("intake".into()).spawn_scoped(scope, take_in);
            started.map_err(|error| Failure::Link(error.to_string()))?;
            let ends = wires.into_iter().map(|wire| {
                let source = ClientSource::new(self, terms.flow(wire.connection, Direction::Up));
                let sink = ClientSink::new(&intake, terms.flow(wire.connection, Direction::Down));
                (wire, source, sink)
            });
            let fail = |failure: &Failure| self.update(|client| client.fail(failure.clone()));
            self.link.run(terms, Direction::Up, ends.collect(), fail)
        })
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
