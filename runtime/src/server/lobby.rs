//! Takes the server's connections as far as the proof of a client's key, all on one thread.
//!
//! A stranger costs a descriptor and no thread. A new connection always gets in, and others make
//! room for it.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustls::ServerConnection;

use crate::crowd::{Complaints, to_close};
use crate::handshake::{Channel, HandshakeError, Progress, STEP_TIME, Stranger};
use crate::net::set_option;

/// The most connections that have yet to prove a key.
const STRANGERS: usize = 4096;
/// They get at most one descriptor in so many, and sessions the rest.
const DESCRIPTORS_EACH: u64 = 4;
/// One part in so many of the room is cleared or filled at a time.
const PARTS: usize = 64;
/// The kernel keeps a connection that has sent nothing for this many seconds.
const DEFERRED: libc::c_int = 1;
const PAUSE: Duration = Duration::from_millis(100);

/// What the lobby needs of its server.
pub(super) trait Host {
    fn tls(&self) -> Result<ServerConnection, rustls::Error>;

    /// Makes ready for a client that has proved its key, and has until the deadline to say what it
    /// wants. Returns the way to hand its channel over, or why it cannot be served.
    fn admit(&self, peer: SocketAddr, deadline: Instant) -> Result<SyncSender<Channel>, String>;
}

pub(super) struct Lobby {
    listener: TcpListener,
    /// Oldest first.
    waiting: Vec<Waiting>,
    room: usize,
    complaints: Complaints,
}

struct Waiting {
    stranger: Stranger,
    peer: SocketAddr,
    deadline: Instant,
}

impl Lobby {
    pub(super) fn new(listener: TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        rustix::net::listen(&listener, STRANGERS as i32)?;
        // A client's connection then arrives with its first message, and is never among the silent.
        set_option(&listener, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, DEFERRED);
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let room = (descriptors / DESCRIPTORS_EACH).clamp(2, STRANGERS as u64) as usize;
        Ok(Self { listener, waiting: Vec::new(), room, complaints: Complaints::default() })
    }

    pub(super) fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub(super) fn run(mut self, host: &impl Host) -> ! {
        loop {
            let (is_called, ready) = self.wait();
            for place in ready.into_iter().rev() {
                self.advance(place, host);
            }
            let late = self.waiting.partition_point(|waiting| waiting.deadline <= Instant::now());
            for place in (0..late).rev() {
                self.close(place, HandshakeError::too_slow());
            }
            if is_called {
                self.accept(host);
            }
        }
    }

    /// Says whether there are new connections, and which of those that wait have sent more.
    fn wait(&mut self) -> (bool, Vec<usize>) {
        let oldest = self.waiting.first().map(|waiting| waiting.deadline);
        let until = self.complaints.flush().into_iter().chain(oldest).min();
        let left = until.map(|until| until.saturating_duration_since(Instant::now()));
        let mut sockets = vec![PollFd::new(&self.listener, PollFlags::IN)];
        let strangers = self.waiting.iter().map(|waiting| waiting.stranger.socket());
        sockets.extend(strangers.map(|socket| PollFd::new(socket, PollFlags::IN)));
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        if poll(&mut sockets, left.as_ref()).is_err_and(|error| error != Errno::INTR) {
            std::thread::sleep(PAUSE);
        }
        let is_ready = |place: usize| !sockets[place].revents().is_empty();
        (is_ready(0), (0..self.waiting.len()).filter(|place| is_ready(place + 1)).collect())
    }

    /// It takes only a few, so that those which wait are heard before they can be displaced.
    fn accept(&mut self, host: &impl Host) {
        for _ in 0..self.room.div_ceil(PARTS) {
            let accepted = self.listener.accept();
            match accepted.and_then(|(socket, peer)| Ok((Stranger::new(socket)?, peer))) {
                Ok((stranger, peer)) => {
                    let deadline = Instant::now() + STEP_TIME;
                    self.waiting.push(Waiting { stranger, peer, deadline });
                    self.advance(self.waiting.len() - 1, host);
                    if self.waiting.len() > self.room {
                        self.make_room();
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(_) if self.waiting.len() > 1 => return self.make_room(),
                Err(error) => {
                    if let Ok(own) = self.address() {
                        let why = evenbeat_ipc::ulimit::blame(error);
                        self.complaints.add(own, format_args!("cannot take a connection: {why}"));
                    }
                    // Trying again at once would spin.
                    return std::thread::sleep(PAUSE);
                }
            }
        }
    }

    fn advance(&mut self, place: usize, host: &impl Host) {
        let Waiting { ref mut stranger, peer, deadline } = self.waiting[place];
        match stranger.advance(|| host.tls()) {
            Progress::Waiting => {}
            Progress::Refused(why) => self.complaints.add(peer, why),
            Progress::Gone(Some(why)) => self.close(place, why),
            Progress::Gone(None) => drop(self.waiting.remove(place)),
            Progress::Proved => {
                let Ok(channel) = self.waiting.remove(place).stranger.into_channel() else {
                    return;
                };
                match host.admit(peer, deadline) {
                    Ok(hand) => _ = hand.send(channel),
                    Err(why) => {
                        if let Ok(stranger) = Stranger::refuse(channel, &why) {
                            self.waiting.insert(place, Waiting { stranger, peer, deadline });
                        }
                        self.complaints.add(peer, why);
                    }
                }
            }
        }
    }

    fn make_room(&mut self) {
        let count = self.waiting.len();
        let kinds = self.waiting.iter().map(|it| (it.peer.ip(), it.stranger.is_answered()));
        let places: Vec<_> = to_close(kinds).take(count.div_ceil(PARTS)).collect();
        for place in places.into_iter().rev() {
            let why = format_args!("closed to make room: {count} connections have proved no key");
            self.close(place, why);
        }
    }

    fn close(&mut self, place: usize, why: impl std::fmt::Display) {
        let Waiting { stranger, peer, .. } = self.waiting.remove(place);
        if !stranger.is_refused() {
            self.complaints.add(peer, why);
        }
    }
}
