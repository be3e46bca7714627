//! Joins the packets in which AMD's device library sends a call.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::messages::CALL_BYTES;
use crate::failure::{Failure, Violation, ensure};
use crate::limits::{PRINT_BYTES, UNREAD_TEXT_BYTES};

/// The calls that have more packets to come, by their numbers.
#[derive(Default)]
pub struct Packets {
    unfinished: BTreeMap<u64, Vec<u8>>,
    unfinished_bytes: usize,
}

impl Packets {
    /// The flag of a call's last packet, in its first word.
    pub const IS_LAST: u64 = 2;
    /// Where the call's number begins in that word.
    pub const NUMBER_SHIFT: u32 = 8;

    /// Takes a [packet](super::Kind::HipPrintf), and gives its call if that is whole.
    pub fn join(&mut self, packet: &[u8]) -> Result<Option<Bytes>, Failure> {
        let (&head, words) = packet.split_first_chunk().ok_or(Violation::MalformedText)?;
        let head = u64::from_le_bytes(head);
        let number = head >> Self::NUMBER_SHIFT;
        let earlier = self.unfinished.remove(&number);
        self.unfinished_bytes -= earlier.as_ref().map_or(0, |call| call.len() + CALL_BYTES);
        let mut call = earlier.unwrap_or_default();
        call.extend(words.iter().take(PRINT_BYTES - call.len()));
        if head & Self::IS_LAST != 0 {
            return Ok(Some(call.into()));
        }
        self.unfinished_bytes += call.len() + CALL_BYTES;
        self.unfinished.insert(number, call);
        ensure(self.unfinished_bytes <= 4 * UNREAD_TEXT_BYTES, Violation::MalformedText)
            .map(|()| None)
    }
}
