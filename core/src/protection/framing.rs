//! How long a sealed record is, and which of its bytes each MAC covers.

use crate::device::MAC_BYTES;
use crate::params::Flow;
use crate::record::{HEAD_BYTES, Header, OVERHEAD_BYTES};

/// How the records of a flow get their length.
#[derive(Clone, Copy)]
pub(crate) enum Framing {
    /// All have this many bytes, whatever they hold.
    Padded(usize),
    /// Each is as long as its content needs, and its header says how long that is.
    Unpadded,
}

impl Framing {
    pub(crate) fn of(flow: &Flow) -> Self {
        if flow.mode.is_padded() { Self::Padded(flow.record_bytes()) } else { Self::Unpadded }
    }

    pub(crate) fn record_len(self, header: &Header) -> usize {
        match self {
            Self::Padded(len) => len,
            Self::Unpadded => OVERHEAD_BYTES + header.used as usize,
        }
    }
}

/// The associated data of a record's header.
///
/// The server does not open a body that is sealed for the GPU, so the header's MAC covers that body
/// too. The server thus notices tampering at once, and its reaction does not show whether the GPU is
/// busy or dead.
pub(super) fn bound_to_header<'a>(flow: &Flow, body: &'a [u8]) -> &'a [u8] {
    if flow.reaches_gpu() { body } else { &[] }
}

/// Moves the body's MAC to the place of the header's, or back. A wrapped record is sealed as one
/// message, whose MAC needs the place at the end.
pub(super) fn swap_macs(record: &mut [u8]) {
    let (head, body) = record.split_at_mut(HEAD_BYTES);
    let at = body.len() - MAC_BYTES;
    head[HEAD_BYTES - MAC_BYTES..].swap_with_slice(&mut body[at..]);
}
