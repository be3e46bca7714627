//! Splits the console's stream into messages.

use bytes::{Buf, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::{MESSAGE_HEAD_BYTES, Owner, Packets, WORD_BYTES};
use crate::failure::{Failure, Violation};
use crate::limits::PRINT_BYTES;

/// One call of a kernel's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// What the body holds.
    pub kind: Kind,
    /// It is cut at [`PRINT_BYTES`].
    pub body: Bytes,
}

/// What a message holds. Numbers are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// A format. After each character that takes an argument comes a zero, and then a one and eight
    /// bytes, or a two and a string with its zero.
    CudaPrintf,
    /// The line, the block and the thread in seven 32-bit numbers. Then the file, the function and the
    /// condition, each with its zero.
    CudaAssertion,
    /// In the stream, one lane's packet: a word of flags and the call's number, and up to seven more.
    /// Joined, those are a word whose lowest bit means stderr, the format, and the arguments. Each
    /// fills whole words.
    HipPrintf,
}

const KINDS: [Kind; 3] = [Kind::CudaPrintf, Kind::CudaAssertion, Kind::HipPrintf];
/// What holding a call costs, beside its bytes.
pub(super) const CALL_BYTES: usize = 64;

#[derive(Default)]
pub(crate) struct Messages {
    stream: BytesMut,
    packets: Packets,
}

impl Messages {
    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        self.stream.extend_from_slice(bytes);
    }

    pub(crate) fn pop(&mut self) -> Result<Option<(Owner, Message)>, Failure> {
        while let Some(&[kind, len @ .., low, high]) =
            self.stream.first_chunk::<MESSAGE_HEAD_BYTES>()
        {
            let len = u32::from_le_bytes(len) as usize;
            let kind = KINDS.get(usize::from(kind)).filter(|_| len <= PRINT_BYTES);
            let &kind = kind.ok_or(Violation::MalformedText)?;
            let padded = (MESSAGE_HEAD_BYTES + len).next_multiple_of(WORD_BYTES);
            if self.stream.len() < padded {
                break;
            }
            let body = self.stream.copy_to_bytes(padded).slice(MESSAGE_HEAD_BYTES..).slice(..len);
            let body = if kind == Kind::HipPrintf { self.packets.join(&body)? } else { Some(body) };
            if let Some(body) = body {
                return Ok(Some((Owner(u16::from_le_bytes([low, high])), Message { kind, body })));
            }
        }
        Ok(None)
    }
}

impl Message {
    /// What holding it costs.
    pub fn cost(&self) -> usize {
        self.body.len() + 2 * CALL_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::super::{BYTES, CREDIT, RING_WORDS, append, mark};
    use super::*;

    const IS_LAST: u64 = Packets::IS_LAST;
    const OWNER: Owner = Owner(0x1234);

    fn packet(call: u64, flags: u64, text: &[u8]) -> Vec<u8> {
        [&(call << 8 | flags).to_le_bytes(), text].concat()
    }

    fn through_the_ring(sent: &[(Kind, Vec<u8>)]) -> Vec<Bytes> {
        let mut ring = vec![0; BYTES as usize / 8];
        let mut messages = Messages::default();
        let mut bodies = Vec::new();
        let mut place = 0;
        for (kind, body) in sent {
            let end = append(&mut ring, *kind, OWNER, body).unwrap();
            while let [bytes @ .., its] = ring[(place % RING_WORDS) as usize].to_le_bytes()
                && its == mark(place)
            {
                messages.extend(&bytes);
                if let Some((owner, message)) = messages.pop().unwrap() {
                    assert_eq!(owner, OWNER);
                    bodies.push(message.body);
                }
                place += 1;
            }
            assert_eq!(place, end);
            ring[CREDIT as usize] = 2 * place + 1;
        }
        bodies
    }

    #[test]
    fn messages_of_any_length_come_whole_over_several_laps() {
        let lengths = (0..20).chain([PRINT_BYTES; 8]);
        let sent: Vec<_> =
            lengths.map(|len| (Kind::CudaPrintf, vec![len as u8 | 0x80; len])).collect();
        assert!(through_the_ring(&sent).iter().eq(sent.iter().map(|(_, body)| body)));
    }

    #[test]
    fn a_full_ring_takes_no_more() {
        let mut ring = vec![0; BYTES as usize / 8];
        let room = RING_WORDS as usize * WORD_BYTES - MESSAGE_HEAD_BYTES;
        assert_eq!(append(&mut ring, Kind::CudaPrintf, OWNER, &vec![1; room + 1]), None);
        assert_eq!(append(&mut ring, Kind::CudaPrintf, OWNER, &vec![1; room]), Some(RING_WORDS));
        assert_eq!(append(&mut ring, Kind::CudaPrintf, OWNER, &[]), None);
    }

    #[test]
    fn packets_of_several_calls_may_alternate() {
        let packets =
            [(7, 1, "ab"), (9, 1, "xy"), (7, 0, "cd"), (9, IS_LAST, "z"), (7, IS_LAST, "")];
        let sent = packets.map(|(call, flags, text)| packet(call, flags, text.as_bytes()));
        assert_eq!(through_the_ring(&sent.map(|it| (Kind::HipPrintf, it))), ["xyz", "abcd"]);
    }

    #[test]
    fn an_unknown_kind_or_a_length_past_the_limit_is_refused() {
        for (kind, len) in [(KINDS.len() as u8, 0), (0, PRINT_BYTES as u32 + 1)] {
            let mut messages = Messages::default();
            messages.extend(&[&[kind][..], &len.to_le_bytes(), &[0; 2]].concat());
            assert_eq!(messages.pop(), Err(Violation::MalformedText.into()));
        }
    }
}
