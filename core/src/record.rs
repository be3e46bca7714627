//! The layout of a record: a sealed header, and then a sealed body.
//!
//! With its header in the clear, the same layout passes between the wire's process and the worker.

use crate::codec;
use crate::device::MAC_BYTES;
use crate::failure::Failure;
use crate::limits::QUEUES;
use crate::restart::Generation;

/// A header and its MAC.
pub const HEAD_BYTES: usize = FIELD_BYTES + MAC_BYTES;
/// What a record adds to the bytes that it can carry.
pub const OVERHEAD_BYTES: usize = HEAD_BYTES + MAC_BYTES;
/// Each copy starts at a multiple of this in its queue's stream of data.
pub(crate) const COPY_ALIGNMENT: u64 = 16;

const FIELD_BYTES: usize = 32;
/// With this much text a failure fits the smallest record.
const FAILURE_TEXT_BYTES: usize = 900;

/// What a record's body holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The bytes at the front of the body that mean something. With none, the record is cover.
    pub used: u32,
    /// On a data lane, the queue whose stream of data the body continues.
    pub queue: QueueId,
    /// On a data lane, where in that stream the body lies. On the command lane up, a receipt: the
    /// records of reports that the client has.
    pub offset: u64,
    /// Its place in its flow's beat. Ticks are left out while a link is cut.
    pub tick: u64,
    /// The workers that it is from or for.
    pub generation: Generation,
    /// The body's counter, if it is sealed under the GPU's key.
    pub gpu_counter: Option<u64>,
    /// The body is a [`Failure`].
    pub failure: bool,
    /// The session ends at the next step of the ladder.
    pub closing: bool,
    /// No record follows on this flow.
    pub last: bool,
}

impl Header {
    /// Puts a failure in a record's body, and returns the header for it.
    pub fn for_failure(failure: &Failure, record: &mut [u8]) -> Self {
        let mut failure = failure.clone();
        if let Some(text) = failure.text_mut() {
            text.truncate(text.floor_char_boundary(FAILURE_TEXT_BYTES));
        }
        codec::encode_into(&failure, &mut record[HEAD_BYTES..]);
        Self { used: codec::encoded_len(&failure) as u32, failure: true, ..Self::default() }
    }

    /// Whether the record carries nothing.
    pub fn is_cover(&self) -> bool {
        self.used == 0
    }

    /// The used part of the body of a record that this header was read from.
    pub fn content<'a>(&self, record: &'a [u8]) -> &'a [u8] {
        &record[HEAD_BYTES..][..self.used as usize]
    }

    /// Writes it, in the clear, at the front of a record.
    pub fn write(&self, record: &mut [u8]) {
        let flags = [self.gpu_counter.is_some(), self.failure, self.closing, self.last];
        let fields = &mut record[..FIELD_BYTES];
        fields.fill(0);
        fields[0] = flags.iter().enumerate().map(|(bit, &set)| u8::from(set) << bit).sum();
        fields[1] = self.queue.0;
        fields[2..4].copy_from_slice(&self.generation.0.to_le_bytes());
        fields[4..8].copy_from_slice(&self.used.to_le_bytes());
        fields[8..16].copy_from_slice(&self.offset.to_le_bytes());
        fields[16..24].copy_from_slice(&self.gpu_counter.unwrap_or(0).to_le_bytes());
        fields[24..32].copy_from_slice(&self.tick.to_le_bytes());
    }

    /// Reads one that is in the clear, for a body of at most `capacity` bytes.
    pub fn read(record: &[u8], capacity: usize) -> Result<Self, Failure> {
        let malformed = || Failure::Protocol("a malformed record header".into());
        // A copy, since the record may lie in memory that another process shares.
        let fields: [u8; FIELD_BYTES] = *record.first_chunk().ok_or_else(malformed)?;
        let words = fields.as_chunks::<8>().0;
        let [front, offset, counter, tick] = [0, 1, 2, 3].map(|i| u64::from_le_bytes(words[i]));
        let flag = |bit: u32| front >> bit & 1 == 1;
        let used = (front >> 32) as u32;
        if front & 0xf0 != 0 || used as usize > capacity {
            return Err(malformed());
        }
        Ok(Self {
            used,
            queue: QueueId::try_from(fields[1]).map_err(|_| malformed())?,
            offset,
            tick,
            generation: Generation((front >> 16) as u16),
            gpu_counter: flag(0).then_some(counter),
            failure: flag(1),
            closing: flag(2),
            last: flag(3),
        })
    }
}

/// One of the [`QUEUES`] that a session's streams are spread over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "u8")]
pub struct QueueId(u8);

impl QueueId {
    /// Takes nothing that may have to wait, so that a copy can get past any number of polling kernels.
    /// It always runs on [`Queue::COPIES`](crate::device::Queue::COPIES).
    pub const COPIES: Self = Self(QUEUES as u8 - 1);

    /// All of them.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..QUEUES as u8).map(Self)
    }

    /// All of them, starting after this one, so that they can take turns.
    pub fn round(self) -> impl Iterator<Item = Self> {
        Self::all().cycle().skip(self.index() + 1).take(QUEUES)
    }

    /// A number below [`QUEUES`].
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// Some of the queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct QueueSet(u16);

impl QueueSet {
    /// Its members.
    pub fn iter(self) -> impl Iterator<Item = QueueId> {
        QueueId::all().filter(move |queue| self.0 >> queue.0 & 1 == 1)
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.iter().next().is_none()
    }

    /// Adds one.
    pub fn insert(&mut self, queue: QueueId) {
        self.0 |= 1 << queue.0;
    }
}

impl TryFrom<u8> for QueueId {
    type Error = &'static str;

    fn try_from(index: u8) -> Result<Self, Self::Error> {
        if usize::from(index) < QUEUES { Ok(Self(index)) } else { Err("no such queue") }
    }
}
