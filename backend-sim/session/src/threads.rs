//! Stand-ins for a path's two threads.
//!
//! Like the runtime's, they decide nothing: they do what the core's [`Sender`] and [`Receiver`] say. Where
//! a real thread would block, these note when to go on. A test can make them slow, as a busy machine would.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

use evenbeat_core::failure::Failure;
use evenbeat_core::link::{CutReason, LinkState, PathFault};
use evenbeat_core::rate::Governor;
use evenbeat_core::wire::{
    Arrival, FRAME_BYTES, Feedback, Path, PathSecret, Receiver, Route, SendStep, Sender, TickTimes,
    Wait,
};

use crate::nonces::WatchedPackets;
use crate::records::{Adapter, InHand, Records};

/// When a packet arrived, and the drops in its socket before it.
type Stamp = (Duration, u32);

/// What the threads of one end of a path share.
pub(crate) struct Surroundings<'a> {
    pub(crate) feedback: &'a mut Feedback,
    pub(crate) link: &'a mut LinkState,
    pub(crate) records: &'a mut dyn Records,
}

pub struct SendThread {
    /// Each sleep before a tick ends this much late. A spin ends on time.
    pub oversleep: Duration,
    /// How long it takes to seal a tick's packets.
    pub seal_time: Duration,
    /// How long each write blocks.
    pub write_time: Duration,
    /// In this time its source is locked, and gives no content.
    pub source_locked: Range<Duration>,
    /// In this time it does not run, and no timeout fires.
    pub suspended: Range<Duration>,
    pub sender: Sender<WatchedPackets>,
    in_hand: InHand,
    /// What it does next, and when.
    next: Next,
    wake: Duration,
}

enum Next {
    Poll,
    /// The same, for a sender without padding that has had nothing to say since this time.
    PollIdle(Duration),
    Consult(TickTimes),
    Seal(TickTimes),
    AwaitTick(TickTimes),
    Write,
    WriteTimesOut,
    Nothing,
}

/// What a [`SendThread`] does.
pub(crate) enum Output {
    /// It sends its sender's burst.
    Burst,
    /// It reports this, and goes on.
    Report(PathFault),
    Close(Result<(), PathFault>),
}

pub struct ReceiveThread {
    /// In this time it does not run. The kernel still notes when each packet comes.
    pub suspended: Range<Duration>,
    /// In this time its sink has no room.
    pub sink_full: Range<Duration>,
    /// The datagrams that its socket holds. It drops and counts any more.
    pub socket_room: usize,
    pub receiver: Receiver<WatchedPackets>,
    in_hand: InHand,
    /// What has come and has not been read: datagrams with their times and the drops before them, and
    /// the bytes of TCP with the time of the latest.
    datagrams: VecDeque<(Duration, u32, Vec<u8>)>,
    dropped: u32,
    pub(crate) stream: (Duration, Vec<u8>),
    is_running: bool,
    /// The checksums of the packets that were sent on this connection, unless its wire keeps no log.
    pub(crate) genuine: BTreeSet<u64>,
    pub(crate) checks_packets: bool,
}

impl SendThread {
    pub(crate) fn new(path: Path, route: &Route, secret: &PathSecret) -> Self {
        Self {
            oversleep: Duration::ZERO,
            seal_time: Duration::ZERO,
            write_time: Duration::ZERO,
            source_locked: Range::default(),
            suspended: Range::default(),
            in_hand: InHand::new(&path),
            sender: Sender::new(path, route, secret).unwrap(),
            next: Next::Poll,
            wake: Duration::ZERO,
        }
    }

    pub(crate) fn resume(&mut self, route: &Route, secret: &PathSecret, now: Duration) {
        self.sender.resume(route, secret, now);
        self.then(now, Next::Poll);
    }

    /// The write that it has just made returns no sooner than this.
    pub(crate) fn block_until(&mut self, time: Duration) {
        self.wake = self.wake.max(time);
    }

    pub(crate) fn stop(&mut self) {
        self.next = Next::Nothing;
    }

    pub(crate) fn is_running(&self) -> bool {
        !matches!(self.next, Next::Nothing)
    }

    /// When it next has something to do. With no content it looks only every `idle`, and whenever the
    /// clock stops for another reason, so that long waits cost a test little.
    pub(crate) fn next_wake(
        &self,
        now: Duration,
        idle: Duration,
        records: &mut dyn Records,
    ) -> Option<Duration> {
        let wake = match self.next {
            Next::Nothing => return None,
            Next::PollIdle(since) if !self.in_hand.has_content(records) => {
                self.wake.max(since + idle)
            }
            _ => self.wake,
        };
        Some(after(&self.suspended, wake.max(now)))
    }

    /// Runs until it must wait, or has something for its caller to do.
    pub(crate) fn run(
        &mut self,
        now: Duration,
        around: &mut Surroundings<'_>,
        governor: &mut Governor,
    ) -> Option<Output> {
        while !self.suspended.contains(&now) && now >= self.wake {
            match std::mem::replace(&mut self.next, Next::Nothing) {
                Next::Poll | Next::PollIdle(_) => {
                    self.sender.on_feedback(around.feedback);
                    match self.sender.poll(now, around.link.horizon()) {
                        Ok(SendStep::Sleep(time)) if self.sender.path().mode.pads_wire() => {
                            self.then(now + time, Next::Poll);
                        }
                        Ok(SendStep::Sleep(time)) => self.then(now + time, Next::PollIdle(now)),
                        Ok(SendStep::Send(times)) => {
                            self.then(
                                self.end_of(times.before_seal, times.due, now),
                                Next::Consult(times),
                            );
                        }
                        Ok(SendStep::Finished) => return Some(Output::Close(Ok(()))),
                        Err(fault @ PathFault::Break(_)) => {
                            self.then(now, Next::Poll);
                            return Some(Output::Report(fault));
                        }
                        Err(fault) => return Some(Output::Close(Err(fault))),
                    }
                }
                Next::Consult(times) => {
                    self.sender.consult(now, around.feedback, around.link, governor);
                    self.then(now, Next::Seal(times));
                }
                Next::Seal(times) => self.seal(times, now, around.records),
                Next::AwaitTick(times) => {
                    self.then(self.end_of(times.before_send, times.due, now), Next::Write);
                }
                Next::Write if self.write_time > self.sender.write_timeout().0 => {
                    self.then(now + self.sender.write_timeout().0, Next::WriteTimesOut);
                }
                Next::Write => {
                    self.sender.on_sent(now);
                    self.then(now + self.write_time, Next::Poll);
                    return Some(Output::Burst);
                }
                Next::WriteTimesOut => {
                    return Some(Output::Close(Err(self.sender.write_timeout().1)));
                }
                Next::Nothing => break,
            }
        }
        None
    }

    fn seal(&mut self, times: TickTimes, now: Duration, records: &mut dyn Records) {
        let cutoff = times.due.saturating_sub(times.content_cutoff);
        let is_open = !self.source_locked.contains(&now);
        if !is_open && now < cutoff {
            return self.then(self.source_locked.end.min(cutoff), Next::Seal(times));
        }
        self.sender.seal(&mut Adapter { in_hand: &mut self.in_hand, records, is_open });
        self.then(now + self.seal_time, Next::AwaitTick(times));
    }

    /// When a wait that starts now is over.
    fn end_of(&self, wait: Wait, due: Duration, now: Duration) -> Duration {
        let sleep_until = due.saturating_sub(wait.sleep_until);
        let awake = if now < sleep_until { sleep_until + self.oversleep } else { now };
        awake.max(due.saturating_sub(wait.spin_until))
    }

    fn then(&mut self, wake: Duration, next: Next) {
        self.wake = wake;
        self.next = next;
    }
}

impl ReceiveThread {
    pub(crate) fn new(path: Path, route: &Route, secret: &PathSecret) -> Self {
        Self {
            suspended: Range::default(),
            sink_full: Range::default(),
            socket_room: usize::MAX,
            in_hand: InHand::new(&path),
            receiver: Receiver::new(path, route, secret).unwrap(),
            datagrams: VecDeque::new(),
            dropped: 0,
            stream: Default::default(),
            is_running: true,
            genuine: BTreeSet::new(),
            checks_packets: true,
        }
    }

    pub(crate) fn resume(&mut self, route: &Route, secret: &PathSecret) {
        self.receiver.resume(route, secret);
        self.datagrams.clear();
        self.genuine.clear();
        self.dropped = 0;
        self.stream.1.clear();
        self.is_running = true;
    }

    pub(crate) fn stop(&mut self) {
        self.is_running = false;
    }

    pub(crate) fn is_running(&self) -> bool {
        self.is_running
    }

    pub(crate) fn on_datagram(&mut self, arrived: Duration, bytes: Vec<u8>) {
        if self.datagrams.len() >= self.socket_room {
            self.dropped += 1;
        } else if self.is_running {
            self.datagrams.push_back((arrived, self.dropped, bytes));
        }
    }

    /// When it next has something to do, if nothing arrives.
    pub(crate) fn next_wake(&self, now: Duration) -> Option<Duration> {
        let pauses = [&self.suspended, &self.sink_full].into_iter();
        pauses.filter(|pause| self.is_running && pause.contains(&now)).map(|pause| pause.end).min()
    }

    /// Takes the next packet that has come. `is_closed` says that TCP will bring no more. The outcome is
    /// the failure that a last packet has brought, if any.
    pub(crate) fn run(
        &mut self,
        now: Duration,
        around: &mut Surroundings<'_>,
        is_closed: bool,
    ) -> Option<Result<Option<Failure>, PathFault>> {
        if !self.is_running || self.suspended.contains(&now) {
            return None;
        }
        let outcome = self.next_packet(now, around.records, is_closed).transpose()?;
        self.is_running = outcome.as_ref().is_ok_and(|(arrival, _)| !arrival.is_last());
        Some(outcome.map(|(arrival, stamp)| {
            self.receiver.publish(&arrival, stamp, around.feedback, around.link);
            arrival.failure
        }))
    }

    fn next_packet(
        &mut self,
        now: Duration,
        records: &mut dyn Records,
        is_closed: bool,
    ) -> Result<Option<(Arrival, Stamp)>, PathFault> {
        let is_open = !self.sink_full.contains(&now);
        let sink = &mut Adapter { in_hand: &mut self.in_hand, records, is_open };
        if self.receiver.is_stalled() {
            self.receiver.retry(sink)?;
        }
        let is_genuine =
            |packet: &[u8]| !self.checks_packets || self.genuine.contains(&checksum(packet));
        while let Some((arrived, dropped, mut bytes)) = self.datagrams.pop_front() {
            let is_genuine = is_genuine(&bytes);
            if let Some(arrival) = self.receiver.on_datagram(&mut bytes, sink)? {
                assert!(is_genuine, "tampering went unnoticed");
                return Ok(Some((arrival, (arrived, dropped))));
            }
        }
        let (arrived, bytes) = &mut self.stream;
        let len = bytes.first_chunk().map(|&frame| self.receiver.framed_len(frame)).transpose()?;
        match len.map(|len| FRAME_BYTES + len).filter(|&end| end <= bytes.len()) {
            Some(end) => {
                let is_genuine = is_genuine(&bytes[..end]);
                let arrival = self.receiver.on_framed(&mut bytes[FRAME_BYTES..end], sink)?;
                assert!(is_genuine, "tampering went unnoticed");
                bytes.drain(..end);
                Ok(Some((arrival, (*arrived, self.dropped))))
            }
            None if is_closed => Err(PathFault::Cut(CutReason::Closed)),
            None => Ok(None),
        }
    }
}

/// Any one flipped bit changes it.
pub(crate) fn checksum(packet: &[u8]) -> u64 {
    let (words, rest) = packet.as_chunks();
    let start = rest.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    words.iter().fold(start, |sum, &word| sum.wrapping_add(u64::from_le_bytes(word)))
}

/// The first moment from `time` on that is not in a pause.
fn after(pause: &Range<Duration>, time: Duration) -> Duration {
    if pause.contains(&time) { pause.end } else { time }
}
