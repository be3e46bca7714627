//! The end of a flow that seals.

use std::collections::TryReserveError;
use std::time::Duration;

use super::copies::Copies;
use super::{GpuKeys, HEARTBEAT, Keys, bound_to_header, carries_commands, record_len, swap_macs};
use crate::device::{Direction, MAC_BYTES};

use crate::failure::Failure;
use crate::keys::{Cipher, FlowSecrets};
use crate::params::{Flow, Mode};
use crate::record::{HEAD_BYTES, Header};
use crate::restart::Generation;

/// Without padding, this many reports are worth a record that holds nothing but their receipt.
const RECEIPT_EVERY: u64 = 8;

/// What a record must say about the session's end.
#[derive(Debug, Default)]
pub struct EndSignal {
    /// The session ends at the next step.
    pub closing: bool,
    /// No record follows.
    pub last: bool,
    /// Why the link is closing early. It takes the place of the body.
    pub failure: Option<Failure>,
}

/// Finishes the records of a flow.
pub struct Sender<C> {
    flow: Flow,
    keys: Keys<C>,
    gpu: Option<GpuKeys<C>>,
    /// The latest that it has been given, and the latest that it has named in a record of cover.
    generation: Generation,
    announced: Generation,
    /// Records of this generation, on all of the flow's connections. Up, it is the GPU's counter.
    sealed: u64,
    /// The next record's place in the flow's beat.
    tick: u64,
    /// When the latest record was due.
    latest: Duration,
    done: bool,
    /// Where the GPU seals the bodies: the CPU's cover for the next record, already sealed.
    standby: Option<Vec<u8>>,
    copies: Copies,
    /// The reports that this end has received, and those that it has given a receipt for.
    reports: u64,
    receipted: u64,
}

impl<C: Cipher> Sender<C> {
    /// The client's end of a flow up, or the server's end of a flow down. It takes the memory for a
    /// window of records.
    pub fn new(flow: Flow, secrets: &FlowSecrets) -> Result<Self, TryReserveError> {
        Ok(Self {
            keys: Keys::new(&flow, secrets),
            gpu: GpuKeys::new(&flow, secrets, flow.direction == Direction::Up),
            generation: Generation::default(),
            announced: Generation::default(),
            sealed: 0,
            tick: 0,
            latest: Duration::ZERO,
            done: false,
            standby: None,
            copies: Copies::new(flow)?,
            reports: 0,
            receipted: 0,
            flow,
        })
    }

    /// Gives it a faster way to make the copies that it keeps, which are seldom read.
    #[must_use]
    pub fn stowing_with(mut self, copy: fn(&mut [u8], &[u8])) -> Self {
        self.copies.stow = copy;
        self
    }

    /// Its flow.
    pub fn flow(&self) -> &Flow {
        &self.flow
    }

    /// When the next record may go, or `None` after the last. In a padded mode, it must.
    pub fn due(&self, now: Duration) -> Option<Duration> {
        let ticks = self.flow.sends();
        (!self.done).then(|| match self.flow.mode {
            Mode::Managed | Mode::Encrypted => ticks.tick(self.tick),
            Mode::Batched if carries_commands(&self.flow) => {
                ticks.tick(ticks.index_from(now.max(self.latest + ticks.period)))
            }
            Mode::Batched | Mode::Baseline => now,
        })
    }

    /// How long before its tick the work on the next record must start.
    pub fn lead(&self) -> Duration {
        self.flow.lead() * if self.keys.wraps() { 3 } else { 1 }
    }

    /// Tells it of the opposite flow of its connection: what that has
    /// [received](super::Receiver::received), and its latest [receipt](super::Receiver::receipt).
    pub fn hear(&mut self, received: u64, receipt: u64) {
        self.reports = received;
        self.copies.take_receipt(receipt);
    }

    /// Whether the next record can carry new content. If not, [`finish`](Self::finish) must be
    /// given cover.
    pub fn takes_content(&self) -> bool {
        !self.copies.owes() && !self.copies.is_full()
    }

    /// Whether the next record will carry content that was lost.
    pub fn is_repeating(&self) -> bool {
        self.copies.owes()
    }

    /// Call once before each record, well ahead of its tick. On the server it seals cover that is
    /// used only if the GPU is late or dead, so that the work is the same when it is not.
    pub fn prepare(&mut self) {
        if self.flow.reaches_gpu() && self.gpu.is_none() {
            let standby = self.standby.get_or_insert_default();
            standby.clear();
            standby.resize(self.flow.record_bytes(), 0);
            self.keys.host.seal(self.keys.index, &[], &mut standby[HEAD_BYTES..]);
        }
    }

    /// Seals the record that is due at `due`, in place, and returns the bytes to send then. A mode
    /// without padding may send none. `record` has room for the flow's largest, and holds the body
    /// that `header` describes.
    pub fn finish<'a>(
        &'a mut self,
        due: Duration,
        header: Header,
        end: EndSignal,
        record: &'a mut [u8],
    ) -> &'a [u8] {
        self.enter(header.generation);
        let mut header = self.choose(header, &end, record);
        if !self.flow.mode.is_padded() && self.is_needless(&header, due) {
            return &[];
        }
        if carries_commands(&self.flow) {
            (header.offset, self.receipted) = (self.reports, self.reports);
        }
        let standby = self.standby.as_deref_mut().filter(|_| header.gpu_counter.is_none());
        let is_sealed = header.gpu_counter.is_some() || standby.is_some();
        if standby.is_some() {
            header = Header { last: header.last, ..Header::default() };
        }
        header.tick = self.tick;
        // Lost content down keeps the generation of the GPU that sealed it.
        if header.is_cover()
            || header.last && header.failure
            || self.flow.direction == Direction::Up
        {
            header.generation = self.generation;
        }
        if header.is_cover() {
            self.announced = self.generation;
        }
        let record = &mut standby.unwrap_or(record)[..record_len(&self.flow, &header)];
        let (head, body) = record.split_at_mut(HEAD_BYTES);
        if !is_sealed {
            let padding = header.used as usize..body.len() - MAC_BYTES;
            body[padding].fill(0);
            header.gpu_counter = self.gpu.is_some().then_some(self.sealed);
            match &mut self.gpu {
                Some(gpu) => gpu.chain.seal(self.sealed, &[], body),
                None => self.keys.host.seal(self.keys.index, &[], body),
            }
        }
        header.write(head);
        if self.keys.wraps() {
            swap_macs(record);
            self.keys.header.seal(self.keys.index, &[], record);
        } else {
            self.keys.header.seal(self.keys.index, bound_to_header(&self.flow, body), head);
        }
        self.keys.advance();
        (self.sealed, self.tick) = (self.sealed + 1, self.tick + 1);
        (self.latest, self.done) = (due, header.last);
        record
    }

    /// Moves to a new connection, whose secrets must be new too. It goes on at its first tick from
    /// `time`, with the content after what the other end has `received`.
    pub fn resume(
        &mut self,
        secrets: &FlowSecrets,
        received: u64,
        time: Duration,
    ) -> Result<(), Failure> {
        self.copies.rewind(received)?;
        self.keys = Keys::resumed(&self.flow, secrets);
        self.tick = self.tick.max(self.flow.sends().index_from(time));
        self.announced = Generation::default();
        self.done = false;
        Ok(())
    }

    fn enter(&mut self, generation: Generation) {
        if generation > self.generation {
            self.generation = generation;
            self.sealed = 0;
            self.gpu.iter_mut().for_each(|gpu| gpu.restart(&self.flow, generation));
        }
    }

    /// Settles what the record holds: a reason for closing, lost content, or what it was given.
    fn choose(&mut self, mut header: Header, end: &EndSignal, record: &mut [u8]) -> Header {
        if self.copies.owes() {
            assert!(header.is_cover(), "new content must wait for what was lost");
            header = self.copies.repeat(record);
        } else {
            self.copies.keep(&header, record);
        }
        if let Some(failure) = &end.failure {
            header = Header::for_failure(failure, record);
        } else if header.failure && end.last {
            // A failure in the last record means that the link broke, and this one has not.
            header = Header::default();
        }
        Header { closing: end.closing, last: end.last, ..header }
    }

    fn is_needless(&self, header: &Header, due: Duration) -> bool {
        let owes_receipt =
            carries_commands(&self.flow) && self.reports >= self.receipted + RECEIPT_EVERY;
        let is_empty = header.is_cover() && !header.closing && !header.last;
        let has_news = owes_receipt || self.announced < self.generation;
        is_empty && !has_news && due < self.latest + HEARTBEAT
    }
}
