//! A record's header, and the sizes that follow from it.

use super::queue::QueueId;
use crate::device::MAC_BYTES;
use crate::failure::{Failure, Violation};
use crate::params::Connection;
use crate::restart::Generation;

/// The room for a header.
pub const HEAD_BYTES: usize = 32;
/// What a record adds to the bytes that it can carry.
pub const OVERHEAD_BYTES: usize = HEAD_BYTES + MAC_BYTES;
/// Each copy starts at a multiple of this in its queue's stream of data.
pub(crate) const COPY_ALIGNMENT: u64 = 16;

/// A failure fits the smallest record.
const FAILURE_BYTES: usize = 1024;

/// What a record's body holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The bytes at the front of the body that mean something. With none, the record is cover.
    pub used: u32,
    /// On a data lane, the queue whose stream of data the body continues.
    pub queue: QueueId,
    /// On a data lane, where in that stream the body lies.
    pub offset: u64,
    /// The workers that it is from or for.
    pub generation: Generation,
    /// The body's counter, if it is sealed under the GPU's key.
    pub gpu_counter: Option<u64>,
    /// The bytes that are so sealed, and that the MAC follows. A speculative download may use fewer.
    pub sealed: u32,
    /// The body is a [`Failure`].
    pub failure: bool,
    /// The body is the public key of a new worker.
    pub is_share: bool,
}

impl Header {
    /// Puts a failure in a record's body, and returns the header for it.
    pub fn for_failure(failure: &Failure, record: &mut [u8]) -> Self {
        let used = failure.encode_within(&mut record[HEAD_BYTES..][..FAILURE_BYTES]);
        Self { used: used as u32, failure: true, ..Self::default() }
    }

    /// The same for a worker's public key.
    pub fn for_share(share: &[u8; 32], record: &mut [u8]) -> Self {
        record[HEAD_BYTES..][..share.len()].copy_from_slice(share);
        Self { used: share.len() as u32, is_share: true, ..Self::default() }
    }

    /// The failure in a record's content, if it has one.
    pub fn failure_in(&self, content: &[u8]) -> Option<Failure> {
        self.failure.then(|| crate::codec::decode(content).map_or_else(|it| it, Failure::printable))
    }

    /// Whether the record carries nothing.
    pub fn is_cover(&self) -> bool {
        self.used == 0
    }

    /// The used part of the body of a record that this header was read from.
    pub fn content<'a>(&self, record: &'a [u8]) -> &'a [u8] {
        &record[HEAD_BYTES..][..self.used as usize]
    }

    /// The bytes of the body that must travel.
    pub fn body_bytes(&self) -> usize {
        self.gpu_counter.map_or(self.used as usize, |_| self.sealed as usize + MAC_BYTES)
    }

    /// The bytes of a header that must travel. The rest are zeros.
    pub(crate) fn wire_bytes(connection: Connection) -> usize {
        if connection == Connection::Commands { 8 } else { 28 }
    }

    /// Writes it at the front of a record.
    pub fn write(&self, record: &mut [u8]) {
        let fields = &mut record[..HEAD_BYTES];
        fields.fill(0);
        fields[0] = u8::from(self.gpu_counter.is_some())
            | u8::from(self.failure) << 1
            | u8::from(self.is_share) << 2;
        fields[1] = self.queue.index() as u8;
        fields[2..4].copy_from_slice(&self.generation.0.to_le_bytes());
        fields[4..8].copy_from_slice(&self.used.to_le_bytes());
        fields[8..16].copy_from_slice(&self.offset.to_le_bytes());
        fields[16..24].copy_from_slice(&self.gpu_counter.unwrap_or(0).to_le_bytes());
        fields[24..28].copy_from_slice(&self.sealed.to_le_bytes());
    }

    /// Reads one, for a body of at most `capacity` bytes.
    pub fn read(record: &[u8], capacity: usize) -> Result<Self, Failure> {
        let malformed = || Failure::from(Violation::MalformedHeader);
        // A copy, since the record may lie in memory that another process shares.
        let fields: [u8; HEAD_BYTES] = *record.first_chunk().ok_or_else(malformed)?;
        let word = |index: usize| u64::from_le_bytes(fields.as_chunks().0[index]);
        let front = word(0);
        let flag = |bit: u32| front >> bit & 1 == 1;
        let used = (front >> 32) as u32;
        let sealed = word(3) as u32;
        if front & 0xf8 != 0 || used.max(sealed) as usize > capacity || flag(0) && sealed < used {
            return Err(malformed());
        }
        Ok(Self {
            used,
            queue: QueueId::try_from(fields[1]).map_err(|_| malformed())?,
            offset: word(1),
            generation: Generation((front >> 16) as u16),
            gpu_counter: flag(0).then_some(word(2)),
            sealed,
            failure: flag(1),
            is_share: flag(2),
        })
    }
}
