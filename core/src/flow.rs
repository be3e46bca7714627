//! The two ends of a [`Flow`]: one seals records on its beat, the other verifies every one.

use std::time::Duration;

use crate::codec;
use crate::device::{Direction, MAC_BYTES};
use crate::ending::Verdict;
use crate::failure::{Failure, ensure};
use crate::keys::{Chain, Cipher, FlowSecrets};
use crate::record::{HEAD_BYTES, Header, OVERHEAD_BYTES};
use crate::terms::{Connection, Flow, Mode};

/// A mode without padding sends an empty record after this much silence, so that a dead link or a
/// dropped record is noticed.
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// Finishes the records of a flow.
pub struct Sender<C> {
    flow: Flow,
    keys: Keys<C>,
    /// Records sealed so far.
    index: u64,
    /// When the latest of them was due.
    latest: Duration,
    done: bool,
    /// Where the GPU seals the bodies: the CPU's cover for the next record, already sealed.
    standby: Option<Vec<u8>>,
}

impl<C: Cipher> Sender<C> {
    /// The client's end of a flow up, or the server's end of a flow down.
    pub fn new(flow: Flow, secrets: &FlowSecrets) -> Self {
        let keys = Keys::new(&flow, secrets, flow.direction == Direction::Up);
        Self { flow, keys, index: 0, latest: Duration::ZERO, done: false, standby: None }
    }

    /// Its flow.
    pub fn flow(&self) -> &Flow {
        &self.flow
    }

    /// When the next record may go, or `None` after the last. In a padded mode, it must.
    pub fn due(&self, now: Duration) -> Option<Duration> {
        let beat = self.flow.sends();
        let batches =
            self.flow.connection == Connection::COMMANDS && self.flow.direction == Direction::Up;
        (!self.done).then(|| match self.flow.mode {
            Mode::Managed | Mode::Encrypted => beat.tick(self.index),
            Mode::Batched if batches => {
                beat.tick(beat.index_from(now.max(self.latest + beat.period)))
            }
            Mode::Batched | Mode::Baseline => now,
        })
    }

    /// Call once before each record, well ahead of its tick. On the server it seals cover that is
    /// used only if the GPU is late or dead, so that the work is the same when it is not.
    pub fn prepare(&mut self) {
        if self.flow.reaches_gpu() && self.keys.gpu.is_none() {
            let standby = self.standby.get_or_insert_default();
            standby.clear();
            standby.resize(self.flow.record_bytes(), 0);
            self.keys.host.seal(self.index, &[], &mut standby[HEAD_BYTES..]);
        }
    }

    /// Seals the record that is due at `due`, in place, and returns the bytes to send then. A mode
    /// without padding may send none. `record` has room for the flow's largest, and holds the body
    /// that `header` describes.
    pub fn finish<'a>(
        &'a mut self,
        due: Duration,
        mut header: Header,
        verdict: Verdict,
        record: &'a mut [u8],
    ) -> &'a [u8] {
        if let Some(failure) = &verdict.failure {
            header = Header::for_failure(failure, record);
        } else if header.failure && verdict.last {
            // A failure in the last record means that the link broke, and this one has not.
            header = Header::default();
        }
        (header.closing, header.last) = (verdict.closing, verdict.last);
        let needless =
            header.is_cover() && !header.closing && !header.last && due < self.latest + HEARTBEAT;
        if needless && !self.flow.mode.is_padded() {
            return &[];
        }
        let standby = self.standby.as_deref_mut().filter(|_| header.gpu_counter.is_none());
        let is_sealed = header.gpu_counter.is_some() || standby.is_some();
        if standby.is_some() {
            header = Header { last: header.last, ..Header::default() };
        }
        let record = &mut standby.unwrap_or(record)[..record_len(&self.flow, &header)];
        let (head, body) = record.split_at_mut(HEAD_BYTES);
        if !is_sealed {
            let padding = header.used as usize..body.len() - MAC_BYTES;
            body[padding].fill(0);
            header.gpu_counter = self.keys.gpu.is_some().then_some(self.index);
            self.keys.gpu.as_mut().unwrap_or(&mut self.keys.host).seal(self.index, &[], body);
        }
        header.write(head);
        self.keys.header.seal(self.index, bound_to_header(&self.flow, body), head);
        self.index += 1;
        self.keys.retire(self.index);
        (self.latest, self.done) = (due, header.last);
        record
    }
}

/// Verifies the records of a flow.
pub struct Receiver<C> {
    flow: Flow,
    keys: Keys<C>,
    /// Records verified so far.
    index: u64,
    /// The lowest counter that the GPU's key has not been seen with.
    gpu_counter: u64,
}

/// A record that has been verified.
#[derive(Clone, Debug)]
pub struct Arrival {
    /// Its header.
    pub header: Header,
    /// When it was due, on the sender's clock, if the mode is padded.
    pub due: Duration,
    /// The failure that it carries.
    pub failure: Option<Failure>,
}

impl<C: Cipher> Receiver<C> {
    /// The server's end of a flow up, or the client's end of a flow down.
    pub fn new(flow: Flow, secrets: &FlowSecrets) -> Self {
        let keys = Keys::new(&flow, secrets, flow.direction == Direction::Down);
        Self { flow, keys, index: 0, gpu_counter: 0 }
    }

    /// Its flow.
    pub fn flow(&self) -> &Flow {
        &self.flow
    }

    /// The size of the next record, given its first [`HEAD_BYTES`].
    pub fn record_len(&mut self, head: &[u8; HEAD_BYTES]) -> Result<usize, Failure> {
        if self.flow.mode.is_padded() {
            return Ok(self.flow.record_bytes());
        }
        let header = self.open_header(&mut { *head }, &[])?;
        Ok(record_len(&self.flow, &header))
    }

    /// Opens the next record in place. The server leaves sealed a body that is for the GPU.
    pub fn open(&mut self, record: &mut [u8]) -> Result<Arrival, Failure> {
        let (head, body) = record.split_at_mut_checked(HEAD_BYTES).ok_or_else(|| self.forged())?;
        let header = self.open_header(head, bound_to_header(&self.flow, body))?;
        ensure(
            HEAD_BYTES + body.len() == record_len(&self.flow, &header),
            "a record of the wrong size",
        )?;
        let (flow, counter) = (&self.flow, header.gpu_counter);
        let right_key = match flow.direction {
            Direction::Up => counter == flow.reaches_gpu().then_some(self.index),
            Direction::Down => {
                counter.is_none_or(|counter| flow.reaches_gpu() && counter >= self.gpu_counter)
            }
        };
        ensure(right_key, "a body under the wrong key or counter")?;
        let intact = match (counter, &mut self.keys.gpu) {
            (None, _) => self.keys.host.open(self.index, &[], body),
            (Some(counter), Some(gpu)) => gpu.open(counter, &[], body),
            (Some(_), None) => true,
        };
        if !intact {
            return Err(self.forged());
        }
        let for_commands = flow.connection == Connection::COMMANDS;
        ensure(for_commands || !(header.failure || header.closing), "a signal on a data lane")?;
        let failure = header.failure.then(|| codec::decode(header.content(record))).transpose()?;
        let due = flow.sends().tick(self.index);
        self.gpu_counter = counter.map_or(self.gpu_counter, |counter| counter.saturating_add(1));
        self.index += 1;
        self.keys.retire(self.index);
        Ok(Arrival { header, due, failure: failure.map(Failure::printable) })
    }

    fn open_header(&mut self, head: &mut [u8], bound: &[u8]) -> Result<Header, Failure> {
        if !self.keys.header.open(self.index, bound, head) {
            return Err(self.forged());
        }
        Header::read(head, self.flow.capacity)
    }

    fn forged(&self) -> Failure {
        let lane = if self.flow.connection == Connection::COMMANDS { "command" } else { "data" };
        let to = if self.flow.direction == Direction::Up { "server" } else { "client" };
        let index = self.index;
        Failure::Integrity(format!(
            "{lane} record {index} to the {to} was altered, dropped, repeated or reordered"
        ))
    }
}

struct Keys<C> {
    header: Chain<C>,
    host: Chain<C>,
    /// Only the client's CPU holds this.
    gpu: Option<Chain<C>>,
}

impl<C: Cipher> Keys<C> {
    fn new(flow: &Flow, secrets: &FlowSecrets, on_client: bool) -> Self {
        Self {
            header: Chain::new(&secrets.header, flow),
            host: Chain::new(&secrets.host, flow),
            gpu: (on_client && flow.reaches_gpu()).then(|| Chain::new(&secrets.gpu, flow)),
        }
    }

    /// Wipes the keys of epochs before a record's, even if that record will not use them.
    fn retire(&mut self, index: u64) {
        for chain in [&mut self.header, &mut self.host] {
            chain.advance(index).expect("the index rises by one");
        }
    }
}

fn record_len(flow: &Flow, header: &Header) -> usize {
    if flow.mode.is_padded() { flow.record_bytes() } else { OVERHEAD_BYTES + header.used as usize }
}

/// A body that only the GPU can open is also under its header's MAC. So the wire's process can
/// verify every record at once, and a tampered one looks the same whether the GPU is busy or dead.
fn bound_to_header<'a>(flow: &Flow, body: &'a [u8]) -> &'a [u8] {
    if flow.reaches_gpu() && flow.direction == Direction::Up { body } else { &[] }
}
