//! The two threads of a connection. They wait, read and write, and the core tells them when.

use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use evenbeat_core::failure::Failure;
use evenbeat_core::flow::{Feedback, Receiver, RecordTimes, SendStep, Sender, Wait};
use evenbeat_core::link::{CutReason, FlowFault, ReceiveWatchdog, SendWatchdog};
use evenbeat_core::record::{HEAD_BYTES, Header};

use super::acks::Acks;
use super::endpoints::{Sink, Source};
use super::handle::Link;
use crate::cipher::HostCipher;
use crate::clock::sharpen_sleeps;
use crate::cores::{Pin, Role};
use crate::lateness;
use crate::net::read_by;

/// Passes [`Feedback`] from a connection's receiver to its sender, with no lock.
pub(super) struct SharedFeedback {
    received: AtomicU64,
    receipt: AtomicU64,
}

impl SharedFeedback {
    pub(super) fn new(Feedback { received, receipt }: Feedback) -> Self {
        Self { received: received.into(), receipt: receipt.into() }
    }

    fn store(&self, feedback: Feedback) {
        self.received.store(feedback.received, Ordering::Relaxed);
        self.receipt.store(feedback.receipt, Ordering::Relaxed);
    }

    fn load(&self) -> Feedback {
        Feedback {
            received: self.received.load(Ordering::Relaxed),
            receipt: self.receipt.load(Ordering::Relaxed),
        }
    }
}

/// Sends a flow's records until its last, or until the link's connections are closed. `index` is the
/// connection's place among them.
pub(super) fn send(
    link: &Link,
    mut socket: &TcpStream,
    sender: &mut Sender<HostCipher>,
    source: &mut impl Source,
    feedback: &SharedFeedback,
    index: usize,
) -> Result<(), FlowFault> {
    sharpen_sleeps();
    let mut pin = Pin::new(link.placement, Role::Sender(index));
    let longest_sleep = pin.longest_sleep();
    let clock = link.clock;
    let wait = |due, Wait { sleep_until, spin_until }| {
        clock.nap_before(due, sleep_until, longest_sleep);
        clock.spin_before(due, spin_until);
    };
    let flow = *sender.flow();
    // Not zeros, which would leave its pages to be faulted in by the first repeated content.
    let mut own = vec![1; flow.record_bytes()];
    let mut watchdog = SendWatchdog::new(&flow, clock.now());
    let timed_out = watchdog.on_timeout();
    socket.set_write_timeout(Some(watchdog.timeout())).map_err(fault_of(&timed_out))?;
    while !link.is_closed()
        && let Some(times) = next_record(link, sender, source)
    {
        let due = times.due;
        wait(due, times.before_seal);
        sender.on_feedback(feedback.load());
        let is_new = sender.takes_content();
        let (header, record) = match is_new {
            true => source.next(clock.instant_before(due, times.content_cutoff)),
            false => (Header::default(), &mut own[..]),
        };
        let end = link.state.lock().end_signal(&flow, due);
        let record = sender.finish(due, header, end, record);
        wait(due, times.before_send);
        let began = clock.now();
        let written = socket.write_all(record);
        if times.is_fixed {
            lateness::record(began.saturating_sub(due));
        }
        if is_new {
            source.sent();
        }
        written.map_err(fault_of(&timed_out))?;
        watchdog.on_sent(due, clock.now())?;
        pin.review();
    }
    Ok(())
}

/// Receives a flow's records until its last.
pub(super) fn receive(
    link: &Link,
    socket: &TcpStream,
    receiver: &mut Receiver<HostCipher>,
    sink: &mut impl Sink,
    feedback: &SharedFeedback,
    on_break: &impl Fn(&Failure),
) -> Result<(), FlowFault> {
    let mut pin = Pin::new(link.placement, Role::Receiver);
    let mut watchdog = ReceiveWatchdog::new(receiver.flow(), link.clock.now());
    let timed_out = watchdog.on_timeout();
    let mut acks = Acks::prompt(socket, receiver.flow().record_bytes());
    loop {
        let room = sink.room();
        let deadline = Instant::now() + watchdog.timeout();
        let head = room.first_chunk_mut::<HEAD_BYTES>().expect("a record has a head");
        read_by(socket, head, deadline).map_err(fault_of(&timed_out))?;
        let len = receiver.record_len(head)?;
        read_by(socket, &mut room[HEAD_BYTES..len], deadline).map_err(fault_of(&timed_out))?;
        let arrival = watchdog.on_record(receiver, &mut room[..len], link.clock.now())?;
        feedback.store(receiver.feedback());
        let last = arrival.header.last.then(|| arrival.failure.clone());
        link.state.lock().on_record(&arrival);
        sink.accept(arrival, len)?;
        if let Some(failure) = last {
            failure.iter().for_each(on_break);
            return Ok(());
        }
        acks.renew();
        pin.review();
    }
}

/// Waits as the sender says, until it has a record to send or has finished.
fn next_record(
    link: &Link,
    sender: &mut Sender<HostCipher>,
    source: &mut impl Source,
) -> Option<RecordTimes> {
    loop {
        match sender.poll(link.clock.now()) {
            SendStep::AwaitContent(longest) => source.wait(Instant::now() + longest),
            SendStep::Sleep(time) => std::thread::sleep(time),
            SendStep::Send(times) => return Some(times),
            SendStep::Finished => return None,
        }
    }
}

/// What an error of a socket means for its link, given what a timeout would.
fn fault_of(timed_out: &FlowFault) -> impl Fn(io::Error) -> FlowFault {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
    |error| match error.kind() {
        WouldBlock | TimedOut => timed_out.clone(),
        UnexpectedEof | BrokenPipe | ConnectionReset => FlowFault::Cut(CutReason::Closed),
        _ => FlowFault::Cut(CutReason::Socket(error.to_string())),
    }
}
