//! Sends one train of a [`Survey`](evenbeat_core::wire::Survey), and times the one that comes the other way.

use std::io::{self, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use evenbeat_core::device::Direction;
use evenbeat_core::link::STEP_TIME;
use evenbeat_core::rate::Rate;
use evenbeat_core::wire::{
    PacketKeys, PathSecret, SMALL_DATAGRAM_BYTES, Train, Transport, estimate,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::error::{HandshakeError, HandshakeFault};
use crate::cipher::HostCipher;
use crate::clock::sharpen_sleeps;
use crate::datagram::Datagrams;
use crate::stamps;

/// A train of datagrams is over when none has come for this long, beyond three of its gaps.
const QUIET: Duration = Duration::from_millis(150);
/// The most datagrams that are sent together.
const BURST: u32 = 48;

/// One end's keys for all the trains of a handshake.
pub(super) struct Trains {
    sends: Direction,
    sealing: PacketKeys<HostCipher>,
    opening: PacketKeys<HostCipher>,
}

impl Trains {
    pub(super) fn new(secret: &PathSecret, sends: Direction) -> Self {
        let keys = |direction| PacketKeys::for_survey(secret, direction);
        Self { sends, sealing: keys(sends), opening: keys(sends.opposite()) }
    }

    /// A datagram that belongs to no train, and makes the server challenge its address.
    pub(super) fn knock(&mut self) -> [u8; SMALL_DATAGRAM_BYTES] {
        let mut datagram = [0; _];
        self.sealing.seal(&mut datagram);
        datagram
    }

    /// Returns the rate at which the incoming train arrived. With no `datagrams`, both go over TCP.
    pub(super) fn exchange(
        &mut self,
        tcp: &TcpStream,
        datagrams: Option<&Datagrams>,
        transport: Transport,
        outgoing: Train,
        incoming: Train,
    ) -> Result<Option<Rate>, HandshakeError> {
        let Self { sends, sealing, opening } = self;
        let (sent, arrivals) = thread::scope(|scope| {
            let send = || send(tcp, datagrams, sealing, outgoing);
            let sender = thread::Builder::new().name("train".into()).spawn_scoped(scope, send)?;
            let arrivals = match datagrams {
                Some(socket) => time_datagrams(
                    socket,
                    (*sends == Direction::Up).then_some(tcp),
                    opening,
                    incoming,
                ),
                None => time_stream(tcp, opening, incoming),
            };
            io::Result::Ok((sender.join().expect("sending does not panic"), arrivals))
        })?;
        let mut arrivals = sent.and(arrivals).map_err(HandshakeFault::NoThroughput)?;
        arrivals.sort_unstable();
        Ok(estimate(&arrivals, transport.on_wire(incoming.bytes as usize)))
    }
}

/// Each packet starts with the size of its train, and how many of that follow it.
fn send(
    mut tcp: &TcpStream,
    datagrams: Option<&Datagrams>,
    keys: &mut PacketKeys<HostCipher>,
    Train { packets, bytes, gap }: Train,
) -> io::Result<()> {
    sharpen_sleeps();
    let size = bytes as usize;
    let most = if datagrams.is_some() { BURST } else { 1 };
    let mut room = vec![0; size * most as usize];
    let began = Instant::now();
    let mut sent = 0;
    while sent < packets {
        thread::sleep((gap * sent).saturating_sub(began.elapsed()));
        let due = (began.elapsed().as_nanos() / gap.as_nanos() + 1).min(packets.into()) as u32;
        let burst = &mut room[..size * due.saturating_sub(sent).clamp(1, most) as usize];
        for packet in burst.chunks_mut(size) {
            sent += 1;
            let label = [packets, packets - sent].map(u32::to_le_bytes);
            PacketKeys::<HostCipher>::contents(packet)[..8].copy_from_slice(label.as_flattened());
            keys.seal(packet);
        }
        match datagrams {
            Some(socket) => socket.send_all(burst, size),
            None => tcp.write_all(burst)?,
        }
    }
    Ok(())
}

/// The client also has `answer` to watch. Until that has come, the server may not have heard the request.
fn time_datagrams(
    socket: &Datagrams,
    mut answer: Option<&TcpStream>,
    keys: &mut PacketKeys<HostCipher>,
    train: Train,
) -> io::Result<Vec<Duration>> {
    let began = Instant::now();
    let mut room = vec![0; train.bytes as usize];
    let mut arrivals = Vec::new();
    let mut quiet = QUIET + 3 * train.gap;
    let mut latest = began;
    socket.socket().set_read_timeout(Some(QUIET))?;
    while arrivals.len() < train.packets as usize && began.elapsed() < STEP_TIME {
        let mut sockets = vec![PollFd::new(socket.socket(), PollFlags::IN)];
        sockets.extend(answer.map(|tcp| PollFd::new(tcp, PollFlags::IN)));
        let left = quiet.saturating_sub(latest.elapsed());
        let left = Timespec::try_from(if answer.is_some() { QUIET } else { left }).ok();
        if poll(&mut sockets, left.as_ref()) == Ok(0) && answer.is_none() {
            break;
        }
        if sockets.get(1).is_some_and(|tcp| !tcp.revents().is_empty()) {
            answer = None;
            latest = Instant::now();
        }
        if sockets[0].revents().is_empty() {
            continue;
        }
        let Ok((len, stamp)) = stamps::receive(socket.socket(), &mut room) else { continue };
        let Some(following) = keys.open(&mut room[..len]).and_then(|(_, it)| read_label(it, train))
        else {
            continue;
        };
        // On a link that is far slower than the train, the gaps are too.
        if !arrivals.is_empty() {
            quiet = quiet.max(QUIET + 2 * latest.elapsed());
        }
        latest = Instant::now();
        arrivals.push(since(began, stamp.age));
        if following == 0 {
            break;
        }
    }
    Ok(arrivals)
}

fn time_stream(
    tcp: &TcpStream,
    keys: &mut PacketKeys<HostCipher>,
    train: Train,
) -> io::Result<Vec<Duration>> {
    let began = Instant::now();
    let mut room = vec![0; train.bytes as usize];
    stamps::enable(tcp);
    tcp.set_read_timeout(Some(STEP_TIME))?;
    let time = |_| {
        let stamp = stamps::receive_exact(tcp, &mut room)?;
        let arrived = since(began, stamp.age);
        if began.elapsed() > 2 * STEP_TIME {
            return Err(io::ErrorKind::TimedOut.into());
        }
        keys.open(&mut room).map(|_| arrived).ok_or(io::Error::other("a packet was altered"))
    };
    (0..train.packets).map(time).collect()
}

/// How many packets follow this one, unless it is a straggler from another train.
fn read_label(contents: &[u8], train: Train) -> Option<u32> {
    let (&[packets, following], _) = contents.first_chunk::<8>()?.as_chunks() else { return None };
    (u32::from_le_bytes(packets) == train.packets).then_some(u32::from_le_bytes(following))
}

/// The time of an arrival, which may be from before its reader began.
fn since(began: Instant, age: Duration) -> Duration {
    (STEP_TIME + began.elapsed()).saturating_sub(age)
}
