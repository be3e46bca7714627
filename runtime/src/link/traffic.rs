//! The two threads of a path. They wait, read and write, and the core tells them when.

use std::io::{self, Write};
use std::net::TcpStream;
use std::time::Duration;

use evenbeat_core::failure::Failure;
use evenbeat_core::link::{CutReason, PathFault};
use evenbeat_core::wire::{Arrival, FRAME_BYTES, Feedback, Receiver, SendStep, Sender, Wait};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::acks::Acks;
use super::handle::Link;
use super::path_end::{PathSink, PathSource, Sockets};
use super::status::PathStatus;
use crate::cipher::HostCipher;
use crate::clock::sharpen_sleeps;
use crate::cores::{Pin, Role};
use crate::lateness;
use crate::stamps::{self, Stamp};

/// After this long with no datagram, a receiver looks whether its TCP connection has news.
const TCP_CHECK: Duration = Duration::from_millis(20);
/// Without padding, how often a receiver looks whether its sink has room again.
const SINK_POLL: Duration = Duration::from_micros(100);

/// What both threads of a path have, for one set of connections.
pub(super) struct Traffic<'a> {
    pub(super) link: &'a Link,
    pub(super) sockets: &'a Sockets,
    pub(super) status: &'a PathStatus,
    pub(super) feedback: Mutex<Feedback>,
}

impl Traffic<'_> {
    /// Sends a path's packets until its last, or until the link's connections are closed.
    pub(super) fn send(
        &self,
        sender: &mut Sender<HostCipher>,
        source: &mut impl PathSource,
        on_fault: &impl Fn(PathFault),
    ) -> Result<(), PathFault> {
        let Self { link, sockets, feedback, .. } = self;
        sharpen_sleeps();
        let mut pin = Pin::new(link.placement, Role::Sender(sender.path().index.into()));
        let longest_sleep = pin.longest_sleep();
        let clock = link.clock;
        let wait = |due, Wait { sleep_until, spin_until }| {
            clock.nap_before(due, sleep_until, longest_sleep);
            clock.spin_before(due, spin_until);
        };
        let (timeout, timed_out) = sender.write_timeout();
        sockets.tcp.set_write_timeout(Some(timeout)).map_err(cut)?;
        while !link.is_closed() {
            sender.on_feedback(&mut feedback.lock());
            let horizon = link.state.lock().horizon();
            let times = match sender.poll(clock.now(), horizon) {
                Ok(SendStep::Send(times)) => times,
                Ok(SendStep::Finished) => break,
                Ok(SendStep::Sleep(time)) => {
                    std::thread::sleep(time);
                    continue;
                }
                // The reason has yet to be sent.
                Err(fault @ PathFault::Break(_)) => {
                    on_fault(fault);
                    continue;
                }
                Err(fault) => return Err(fault),
            };
            let due = times.due;
            wait(due, times.before_seal);
            let now = clock.now();
            sender.consult(
                now,
                &mut feedback.lock(),
                &mut link.state.lock(),
                &mut link.governor.lock(),
            );
            source.start_tick(clock.instant_before(due, times.content_cutoff));
            sender.seal(source);
            wait(due, times.before_send);
            let began = clock.now();
            let burst = sender.burst();
            if let Some((socket, size)) =
                sockets.datagrams.as_ref().zip(sockets.transport.datagram_bytes())
            {
                socket.send_all(burst.datagrams, size);
            }
            // Beside datagrams, TCP has only a second copy of the last packet, and may be long dead.
            match (&*sockets.tcp).write_all(burst.framed) {
                Err(_) if sockets.datagrams.is_some() => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(timed_out),
                written => written.map_err(cut)?,
            }
            sender.on_sent(began);
            if sender.path().mode.pads_wire() {
                lateness::record(began.saturating_sub(due));
            }
            if let Some(mut status) = self.status.sending.try_lock() {
                *status = Some((sockets.transport, sender.status()));
            }
            pin.review();
        }
        Ok(())
    }

    /// Receives a path's packets until its last. Returns the failure that that one brought, if any.
    pub(super) fn receive(
        &self,
        receiver: &mut Receiver<HostCipher>,
        sink: &mut impl PathSink,
    ) -> Result<Option<Failure>, PathFault> {
        let Self { link, sockets, .. } = self;
        let mut pin = Pin::new(link.placement, Role::Receiver);
        let mut room = vec![1; receiver.largest_packet()];
        let mut acks = sockets.datagrams.is_none().then(|| Acks::prompt(&sockets.tcp, room.len()));
        // The socket's count includes the handshake's trains.
        let mut dropped_before = None;
        stamps::enable(&sockets.tcp);
        sockets.tcp.set_read_timeout(None).map_err(cut)?;
        if let Some(datagrams) = &sockets.datagrams {
            datagrams.socket().set_read_timeout(Some(TCP_CHECK)).map_err(cut)?;
        }
        loop {
            let Some((arrival, arrived, dropped)) = self.next_packet(receiver, sink, &mut room)?
            else {
                continue;
            };
            let dropped = dropped.wrapping_sub(*dropped_before.get_or_insert(dropped));
            while receiver.is_stalled() && !link.is_closed() {
                sink.on_packet();
                std::thread::sleep(SINK_POLL);
                receiver.retry(sink)?;
            }
            let mut feedback = self.feedback.lock();
            receiver.publish(&arrival, (arrived, dropped), &mut feedback, &mut link.state.lock());
            drop(feedback);
            sink.on_packet();
            if let Some(mut status) = self.status.receiving.try_lock() {
                *status = (receiver.link_rate(), receiver.damaged());
            }
            if arrival.is_last() {
                return Ok(arrival.failure);
            }
            acks.iter_mut().for_each(Acks::renew);
            pin.review();
        }
    }

    /// Waits for a packet and opens it. With it come the time of its arrival, and its socket's drops.
    fn next_packet(
        &self,
        receiver: &mut Receiver<HostCipher>,
        sink: &mut impl PathSink,
        room: &mut [u8],
    ) -> Result<Option<(Arrival, Duration, u32)>, PathFault> {
        let arrived = |stamp: Stamp| self.link.clock.now().saturating_sub(stamp.age);
        let tcp = &*self.sockets.tcp;
        if let Some(datagrams) = &self.sockets.datagrams {
            if self.link.is_closed() {
                return Err(PathFault::Cut(CutReason::Closed));
            }
            match stamps::receive(datagrams.socket(), room) {
                Ok((len, _)) if datagrams.take_proof(&room[..len]) => return Ok(None),
                Ok((len, stamp)) => {
                    let arrived = arrived(stamp);
                    let arrival = receiver.on_datagram(&mut room[..len], sink)?;
                    return Ok(arrival.map(|arrival| (arrival, arrived, stamp.dropped)));
                }
                // Any other error is about an earlier datagram, and anyone can forge the news of one.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && is_readable(tcp) => {}
                Err(_) => return Ok(None),
            }
        }
        let mut frame = [0; FRAME_BYTES];
        stamps::receive_exact(tcp, &mut frame).map_err(cut)?;
        let packet = &mut room[..receiver.framed_len(frame)?];
        let arrived = arrived(stamps::receive_exact(tcp, packet).map_err(cut)?);
        Ok(Some((receiver.on_framed(packet, sink)?, arrived, 0)))
    }
}

fn is_readable(socket: &TcpStream) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// What an error of a socket means for its link.
fn cut(error: io::Error) -> PathFault {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    PathFault::Cut(match error.kind() {
        UnexpectedEof | BrokenPipe | ConnectionReset => CutReason::Closed,
        _ => CutReason::Socket(error.to_string()),
    })
}
