//! A record's header, and the sizes that follow from it.

use super::queue::QueueId;
use crate::codec;
use crate::device::MAC_BYTES;
use crate::failure::{Failure, Violation};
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
    /// With a `gpu_counter`, the bytes of the body that its MAC covers, and which that MAC follows.
    /// At least `used`.
    pub sealed: u32,
    /// On a data lane, the queue whose stream of data the body continues.
    pub queue: QueueId,
    /// On a data lane, where in that stream the body lies. On the command lane up, a receipt: the
    /// records of reports that the client has.
    pub offset: u64,
    /// The index of its tick. Ticks are left out while a link is cut.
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
        fields[1] = self.queue.index() as u8;
        fields[2..4].copy_from_slice(&self.generation.0.to_le_bytes());
        fields[4..8].copy_from_slice(&self.used.to_le_bytes());
        fields[8..16].copy_from_slice(&self.offset.to_le_bytes());
        fields[16..24].copy_from_slice(&self.gpu_counter.unwrap_or(0).to_le_bytes());
        fields[24..28].copy_from_slice(&(self.tick as u32).to_le_bytes());
        fields[28..32].copy_from_slice(&self.sealed.to_le_bytes());
    }

    /// Reads one that is in the clear, for a body of at most `capacity` bytes.
    pub fn read(record: &[u8], capacity: usize) -> Result<Self, Failure> {
        let malformed = || Failure::from(Violation::MalformedHeader);
        // A copy, since the record may lie in memory that another process shares.
        let fields: [u8; FIELD_BYTES] = *record.first_chunk().ok_or_else(malformed)?;
        let word = |index: usize| u64::from_le_bytes(fields.as_chunks().0[index]);
        let front = word(0);
        let flag = |bit: u32| front >> bit & 1 == 1;
        let used = (front >> 32) as u32;
        let sealed = (word(3) >> 32) as u32;
        if front & 0xf0 != 0 || used.max(sealed) as usize > capacity || flag(0) && sealed < used {
            return Err(malformed());
        }
        Ok(Self {
            used,
            sealed,
            queue: QueueId::try_from(fields[1]).map_err(|_| malformed())?,
            offset: word(1),
            tick: (word(3) as u32).into(),
            generation: Generation((front >> 16) as u16),
            gpu_counter: flag(0).then_some(word(2)),
            failure: flag(1),
            closing: flag(2),
            last: flag(3),
        })
    }
}
