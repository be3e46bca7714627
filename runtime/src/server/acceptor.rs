//! Takes the server's connections as far as the proof of a client's key, all on one thread.
//!
//! Until then a connection costs a descriptor and no thread. A new connection always gets in, and
//! others make room for it.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use evenbeat_core::link::STEP_TIME;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustls::ServerConnection;

use super::error::Refusal;
use crate::handshake::{HandshakeError, HandshakeFault, PendingTls, TlsChannel, TlsProgress};
use crate::net::set_option;
use crate::overload::{RateLimitedLog, to_close};

/// The most connections that have yet to prove a key.
const MOST_PENDING: usize = 4096;
/// They may have one in this many of the process's descriptors. The rest are for sessions.
const DESCRIPTORS_EACH: u64 = 4;
/// Connections are accepted or closed in rounds, each of one part in this many of the room.
const PARTS: usize = 64;
/// The kernel holds back a connection that has sent nothing for this many seconds.
const DEFERRED: libc::c_int = 1;
/// After an error that would otherwise come again at once.
const PAUSE: Duration = Duration::from_millis(100);

/// What the acceptor needs of its server.
pub(super) trait Admission {
    fn tls(&self) -> Result<ServerConnection, rustls::Error>;

    /// Makes ready for a client that has proved its key, and has until the deadline to say what it
    /// wants. Returns the way to hand its channel over, or why it cannot be served.
    fn admit(&self, peer: SocketAddr, deadline: Instant)
    -> Result<SyncSender<TlsChannel>, Refusal>;
}

pub(super) struct Acceptor {
    listener: TcpListener,
    /// Oldest first.
    waiting: Vec<Waiting>,
    /// The most that may wait.
    room: usize,
    log: RateLimitedLog,
}

struct Waiting {
    tls: PendingTls,
    peer: SocketAddr,
    deadline: Instant,
}

impl Acceptor {
    pub(super) fn new(listener: TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        rustix::net::listen(&listener, MOST_PENDING as i32)?;
        // A client's connection then arrives with its first message, and is never among the silent.
        set_option(&listener, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, DEFERRED);
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let room = (descriptors / DESCRIPTORS_EACH).clamp(2, MOST_PENDING as u64) as usize;
        Ok(Self { listener, waiting: Vec::new(), room, log: RateLimitedLog::default() })
    }

    pub(super) fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub(super) fn run(mut self, admission: &impl Admission) -> ! {
        loop {
            let (has_new, ready) = self.wait();
            for index in ready.into_iter().rev() {
                self.advance(index, admission);
            }
            let late = self.waiting.partition_point(|waiting| waiting.deadline <= Instant::now());
            for index in (0..late).rev() {
                self.close(index, HandshakeError::from(HandshakeFault::TooSlow));
            }
            if has_new {
                self.accept(admission);
            }
        }
    }

    /// Says whether there are new connections, and which of those that wait have sent more.
    fn wait(&mut self) -> (bool, Vec<usize>) {
        let oldest = self.waiting.first().map(|waiting| waiting.deadline);
        let until = self.log.flush().into_iter().chain(oldest).min();
        let left = until.map(|until| until.saturating_duration_since(Instant::now()));
        let mut sockets = vec![PollFd::new(&self.listener, PollFlags::IN)];
        let pending = self.waiting.iter().map(|waiting| waiting.tls.socket());
        sockets.extend(pending.map(|socket| PollFd::new(socket, PollFlags::IN)));
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        if poll(&mut sockets, left.as_ref()).is_err_and(|error| error != Errno::INTR) {
            std::thread::sleep(PAUSE);
        }
        let is_ready = |index: usize| !sockets[index].revents().is_empty();
        (is_ready(0), (0..self.waiting.len()).filter(|index| is_ready(index + 1)).collect())
    }

    /// It accepts only a few, so that those which wait are read before they can be displaced.
    fn accept(&mut self, admission: &impl Admission) {
        for _ in 0..self.room.div_ceil(PARTS) {
            let accepted = self.listener.accept();
            match accepted.and_then(|(socket, peer)| Ok((PendingTls::new(socket)?, peer))) {
                Ok((tls, peer)) => {
                    let deadline = Instant::now() + STEP_TIME;
                    self.waiting.push(Waiting { tls, peer, deadline });
                    self.advance(self.waiting.len() - 1, admission);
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
                        self.log.add(own, format_args!("cannot take a connection: {why}"));
                    }
                    // Trying again at once would spin.
                    return std::thread::sleep(PAUSE);
                }
            }
        }
    }

    fn advance(&mut self, index: usize, admission: &impl Admission) {
        let Waiting { ref mut tls, peer, deadline } = self.waiting[index];
        match tls.advance(|| admission.tls()) {
            TlsProgress::Waiting => {}
            TlsProgress::Refused(why) => self.log.add(peer, why),
            TlsProgress::Gone(Some(why)) => self.close(index, why),
            TlsProgress::Gone(None) => drop(self.waiting.remove(index)),
            TlsProgress::Proved => {
                let Ok(channel) = self.waiting.remove(index).tls.into_channel() else {
                    return;
                };
                match admission.admit(peer, deadline) {
                    Ok(sender) => _ = sender.send(channel),
                    Err(why) => {
                        if let Ok(tls) = PendingTls::refuse(channel, &why) {
                            self.waiting.insert(index, Waiting { tls, peer, deadline });
                        }
                        self.log.add(peer, why);
                    }
                }
            }
        }
    }

    fn make_room(&mut self) {
        let count = self.waiting.len();
        let kinds = self.waiting.iter().map(|it| (it.peer.ip(), it.tls.is_answered()));
        let indices: Vec<_> = to_close(kinds).take(count.div_ceil(PARTS)).collect();
        for index in indices.into_iter().rev() {
            let why = format_args!("closed to make room: {count} connections have proved no key");
            self.close(index, why);
        }
    }

    fn close(&mut self, index: usize, why: impl std::fmt::Display) {
        let Waiting { tls, peer, .. } = self.waiting.remove(index);
        if !tls.is_refused() {
            self.log.add(peer, why);
        }
    }
}
