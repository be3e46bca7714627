//! The two threads of a connection.
//!
//! A sender looks only at the clock. Whatever its source has not finished in time goes in a later
//! record.

use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use evenbeat_core::failure::Failure;
use evenbeat_core::flow::{Receiver, Sender};
use evenbeat_core::record::{HEAD_BYTES, Header};

use super::acks::Acks;
use super::{Link, PATIENCE, SILENCE, Sink, Source};
use crate::cipher::HostCipher;
use crate::clock::sharpen_sleeps;
use crate::cores::{Pin, Role};
use crate::lateness;
use crate::net::read_by;

/// The two ends' clocks may differ by one part in this many.
const DRIFT: u32 = 1000;
/// A core wakes sooner when its neighbours are busy, which would show the program's load. So the end
/// of the wait for a tick is a spin.
const SPIN: Duration = Duration::from_micros(100);
/// A sender wakes at least this long before its tick, so that a late waking does not delay its work.
const LEAST_AWAKE: Duration = Duration::from_micros(60);
/// How often an idle sender of a mode without padding looks for the session's end.
const IDLE: Duration = Duration::from_millis(20);
/// How often it looks for a receipt that it waits for.
const RECEIPT_POLL: Duration = Duration::from_millis(1);

/// Why a thread stopped before its flow's last record.
pub(super) enum Stop {
    Cut(String),
    Break(Failure),
}

/// What a connection's receiver tells its sender.
#[derive(Default)]
pub(super) struct Tally {
    received: AtomicU64,
    receipt: AtomicU64,
}

impl Tally {
    pub(super) fn of(receiver: &Receiver<HostCipher>) -> Self {
        let tally = Self::default();
        tally.update(receiver);
        tally
    }

    fn update(&self, receiver: &Receiver<HostCipher>) {
        self.received.store(receiver.received(), Ordering::Relaxed);
        self.receipt.store(receiver.receipt(), Ordering::Relaxed);
    }

    fn tell(&self, sender: &mut Sender<HostCipher>) {
        sender.hear(self.received.load(Ordering::Relaxed), self.receipt.load(Ordering::Relaxed));
    }
}

impl Link {
    pub(super) fn send(
        &self,
        mut socket: &TcpStream,
        sender: &mut Sender<HostCipher>,
        source: &mut impl Source,
        tally: &Tally,
        place: usize,
    ) -> Result<(), Stop> {
        sharpen_sleeps();
        let mut pin = Pin::new(self.placement, Role::Sender(place));
        let longest = pin.longest_sleep();
        socket.set_write_timeout(Some(SILENCE))?;
        let flow = *sender.flow();
        // Not zeros, which would leave its pages to be faulted in by the first repeated content.
        let mut own = vec![1; flow.record_bytes()];
        let mut latest = self.clock.now();
        while sender.due(self.clock.now()).is_some() && !self.is_cut() {
            sender.prepare();
            if !flow.mode.is_padded() && sender.takes_content() {
                source.wait(Instant::now() + IDLE);
            } else if !flow.mode.is_padded() && !sender.is_repeating() {
                std::thread::sleep(RECEIPT_POLL);
            }
            let Some(due) = sender.due(self.clock.now()) else { break };
            let lead = sender.lead();
            self.clock.nap_before(due, lead.max(LEAST_AWAKE), longest);
            self.clock.spin_before(due, lead);
            tally.tell(sender);
            let is_new = sender.takes_content();
            let (header, record) = match is_new {
                true => source
                    .next(self.clock.instant_before(due, lead - lead.min(flow.stage_budget()) / 2)),
                false => (Header::default(), &mut own[..]),
            };
            let verdict = self.ending.lock().decide(&flow, due);
            let record = sender.finish(due, header, verdict, record);
            let spin = if lead <= LEAST_AWAKE { lead } else { SPIN.min(flow.stage_budget() / 2) };
            self.clock.nap_before(due, spin, longest);
            self.clock.spin_before(due, Duration::ZERO);
            let began = self.clock.now();
            let written = socket.write_all(record);
            if flow.mode.is_padded() {
                lateness::record(began.saturating_sub(due));
            }
            if is_new {
                source.sent();
            }
            written?;
            let now = self.clock.now();
            if now > std::mem::replace(&mut latest, now) + SILENCE + flow.sends().period {
                return Err(silence());
            } else if now > due + PATIENCE {
                return Err(too_slow());
            }
            pin.review();
        }
        Ok(())
    }

    pub(super) fn receive(
        &self,
        socket: &TcpStream,
        receiver: &mut Receiver<HostCipher>,
        sink: &mut impl Sink,
        tally: &Tally,
        on_break: &impl Fn(&Failure),
    ) -> Result<(), Stop> {
        let mut pin = Pin::new(self.placement, Role::Receiver);
        let flow = *receiver.flow();
        let mut latest = self.clock.now();
        let mut acks = Acks::prompt(socket, flow.record_bytes());
        loop {
            let room = sink.room();
            let patience = SILENCE + flow.sends().period;
            let deadline = Instant::now() + patience;
            let head = room.first_chunk_mut::<HEAD_BYTES>().expect("a record has a head");
            read_by(socket, head, deadline)?;
            let len = receiver.record_len(head)?;
            read_by(socket, &mut room[HEAD_BYTES..len], deadline)?;
            // A process that was stopped or suspended wakes to old records. They are as good as lost.
            // One reading serves both checks, so that a stop is never taken for a slow link.
            let now = self.clock.now();
            if now > std::mem::replace(&mut latest, now) + patience {
                return Err(silence());
            }
            let arrival = receiver.open(&mut room[..len])?;
            // Or a relay could hold the GPU long after its client had gone, by doling out old records.
            if flow.mode.is_padded() && now > arrival.due + arrival.due / DRIFT + PATIENCE {
                return Err(too_slow());
            }
            tally.update(receiver);
            let last = arrival.header.last.then(|| arrival.failure.clone());
            self.ending.lock().hear(&arrival);
            sink.accept(arrival, len)?;
            if let Some(failure) = last {
                failure.iter().for_each(on_break);
                return Ok(());
            }
            acks.renew();
            pin.review();
        }
    }
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Break(failure)
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
        match error.kind() {
            WouldBlock | TimedOut => silence(),
            UnexpectedEof | BrokenPipe | ConnectionReset => {
                Self::Cut("a connection closed before the session's last record".into())
            }
            _ => Self::Cut(error.to_string()),
        }
    }
}

fn silence() -> Stop {
    Stop::Cut(format!("no record has got through for {SILENCE:?}"))
}

fn too_slow() -> Stop {
    Stop::Break(Failure::Link(format!(
        "it is {} s behind its schedule: the network or a CPU is too slow; \
         `evenbeat doctor` proposes a schedule that fits",
        PATIENCE.as_secs()
    )))
}
