//! Carries datagrams. Each direction has one thread, which both receives and sends, so a datagram
//! waits for no other thread to wake.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use evenbeat_core::device::Direction;
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use tracing::warn;

use super::delay_line::DelayLine;
use super::flows::{Flow, Flows, Numbered};
use super::socket::{Burst, Inbox, Socket};
use super::{Observation, Route};
use crate::clock::sharpen_sleeps;
use crate::spawn;

/// How often silent flows are looked for.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// The flows that are read between two looks at what is due.
const READY_FLOWS: usize = 16;

/// Passes on the datagrams of one direction.
struct Forwarder {
    direction: Direction,
    route: Arc<Route>,
    /// The socket that the clients send to.
    front: Arc<Socket>,
    /// What is held does not keep a closed flow's socket open.
    line: DelayLine<(Weak<Flow>, Burst<Vec<u8>>)>,
    has_overflowed: bool,
}

pub(super) fn start(front: Socket, route: &Arc<Route>) -> io::Result<()> {
    let front = Arc::new(front);
    let [up, down] = [Direction::Up, Direction::Down].map(|direction| Forwarder {
        direction,
        route: Arc::clone(route),
        front: Arc::clone(&front),
        line: DelayLine::new(),
        has_overflowed: false,
    });
    let flows = Flows::default();
    let numbered = Arc::clone(&flows.numbered);
    // It has every flow's socket. Closing one takes it out.
    let upstreams = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let watched = upstreams.try_clone()?;
    spawn("relay down", move || carry_down(down, &numbered, &watched))?;
    spawn("relay up", move || carry_up(up, flows, &upstreams))
}

fn carry_up(mut forwarder: Forwarder, mut flows: Flows, upstreams: &OwnedFd) {
    sharpen_sleeps();
    let route = Arc::clone(&forwarder.route);
    let front = Arc::clone(&forwarder.front);
    let mut inbox = Inbox::default();
    let mut swept = Instant::now();
    loop {
        if forwarder.send_due_and_wait(&*front) {
            front.receive(&mut inbox, |client, came, burst| {
                let open = || {
                    let server = route.server().ok_or(io::ErrorKind::AddrNotAvailable)?;
                    let flow = Flow::open(route.take_number(), client, server, came)?;
                    let number = epoll::EventData::new_u64(flow.number);
                    epoll::add(upstreams, &flow.upstream, number, epoll::EventFlags::IN)?;
                    Ok(flow)
                };
                if let Some(flow) = flows.of(client, came, open) {
                    forwarder.take(flow, came, burst);
                }
            });
        }
        if swept.elapsed() >= SWEEP_INTERVAL {
            swept = Instant::now();
            flows.close_silent(swept);
        }
    }
}

fn carry_down(mut forwarder: Forwarder, flows: &Numbered, upstreams: &OwnedFd) {
    sharpen_sleeps();
    let mut inbox = Inbox::default();
    let mut events = [MaybeUninit::<epoll::Event>::uninit(); READY_FLOWS];
    loop {
        // The wait is not epoll's own, which counts in milliseconds.
        if !forwarder.send_due_and_wait(upstreams) {
            continue;
        }
        let Ok((ready, _)) = epoll::wait(upstreams, &mut events, Some(&Timespec::default())) else {
            continue;
        };
        for &mut epoll::Event { data, .. } in ready {
            let Some(flow) = flows.lock().get(&data.u64()).cloned() else { continue };
            flow.upstream.receive(&mut inbox, |from, came, burst| {
                // Anyone could reach the socket in the moment before it was connected.
                let server = flow.server.remote;
                if (from.remote.ip(), from.remote.port()) == (server.ip(), server.port()) {
                    forwarder.take(&flow, came, burst);
                }
            });
        }
    }
}

impl Forwarder {
    fn take(&mut self, flow: &Arc<Flow>, came: Instant, burst: Burst<&[u8]>) {
        let Route { delay, start, ref observe, .. } = *self.route;
        flow.hear(self.direction, came);
        observe(Observation {
            time: came - start,
            connection: flow.number,
            direction: self.direction,
            bytes: burst.bytes.len(),
            datagram_bytes: Some(burst.each),
        });
        if delay.is_zero() {
            return self.send(flow, burst);
        }
        let is_answered = flow.is_answered();
        let copy = || (Arc::downgrade(flow), burst.copied());
        let is_held = self.line.hold(came + delay, burst.bytes.len(), is_answered, copy);
        if !is_held && is_answered && !std::mem::replace(&mut self.has_overflowed, true) {
            warn!("dropping datagrams: more come within the delay than can be held back");
        }
    }

    /// Waits until there is input or more is due, or for [`SWEEP_INTERVAL`]. Says whether there is input.
    fn send_due_and_wait(&mut self, input: impl AsFd) -> bool {
        let now = Instant::now();
        while let Some((flow, burst)) = self.line.take_due(now) {
            if let Some(flow) = flow.upgrade() {
                self.send(&flow, burst.borrowed());
            }
        }
        let left = self.line.next_due().map_or(SWEEP_INTERVAL, |due| due - Instant::now());
        let timeout = Timespec::try_from(left).unwrap_or_default();
        poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&timeout)).is_ok_and(|ready| ready > 0)
    }

    fn send(&self, flow: &Flow, burst: Burst<&[u8]>) {
        match self.direction {
            Direction::Up => flow.upstream.send(flow.server, burst),
            Direction::Down => self.front.send(flow.client, burst),
        }
    }
}
