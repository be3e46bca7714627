//! The layout of an opened packet: a header, a stretch of the stream, and padding.

use arrayvec::ArrayVec;
use bytes::{Buf, BufMut};

use crate::ending::EndSignal;
use crate::failure::{Failure, Violation};

/// The most bytes in an acknowledgement's bitmap.
pub(super) const BITMAP_BYTES: usize = 128;
/// The header, without that bitmap.
const FIXED_BYTES: usize = 38;
/// The longest delay that an acknowledgement can state, in microseconds.
pub(super) const LONGEST_HELD: u32 = (1 << 24) - 1;

/// What a packet says beside its stretch of the stream.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct PacketHeader {
    pub(super) end: EndSignal,
    /// The payload is why the link has broken, and no part of the stream.
    pub(super) has_failure: bool,
    /// The client has chosen the low rate.
    pub(super) is_low: bool,
    /// How far the link has brought the sender's rate below its ceiling, in quarters of a halving.
    pub(super) slowdown: u8,
    /// Where the payload lies in the stream.
    pub(super) offset: u64,
    pub(super) len: usize,
    pub(super) ack: Ack,
}

/// What an end has received. All but `delivered` is the same whatever the packets held.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Ack {
    /// One more than the highest packet number. It is zero before any packet has come.
    pub(super) next: u64,
    /// The packets so far, with those that its own socket dropped. It wraps.
    pub(super) received: u32,
    /// When the highest arrived, in microseconds. It wraps.
    pub(super) arrived: u32,
    /// The microseconds from then to this acknowledgement.
    pub(super) held: u32,
    /// The bytes of the stream that it has passed on.
    pub(super) delivered: u64,
    /// Which packets have come, from the highest down.
    pub(super) bitmap: ArrayVec<u8, BITMAP_BYTES>,
}

impl Ack {
    /// Whether it says that a packet has come.
    pub(super) fn has(&self, number: u64) -> bool {
        let Some(back) = self.next.checked_sub(number + 1) else { return false };
        let byte = usize::try_from(back / 8).ok().and_then(|index| self.bitmap.get(index));
        byte.is_some_and(|byte| byte >> (back % 8) & 1 == 1)
    }

    /// The lowest number that its bitmap covers.
    pub(super) fn first(&self) -> u64 {
        self.next.saturating_sub(8 * self.bitmap.len() as u64)
    }
}

impl PacketHeader {
    /// Where the payload starts.
    pub(super) fn bytes(&self) -> usize {
        FIXED_BYTES + self.ack.bitmap.len()
    }

    pub(super) fn write(&self, mut room: &mut [u8]) {
        let flags = [self.end.closing, self.end.last, self.has_failure, self.is_low];
        room.put_u8(flags.iter().enumerate().map(|(bit, &set)| u8::from(set) << bit).sum());
        room.put_u8(self.end.step);
        room.put_u8(self.slowdown);
        room.put_uint_le(self.offset, 7);
        room.put_uint_le(self.len as u64, 3);
        room.put_uint_le(self.ack.next, 6);
        room.put_u32_le(self.ack.received);
        room.put_u32_le(self.ack.arrived);
        room.put_uint_le(self.ack.held.into(), 3);
        room.put_uint_le(self.ack.delivered, 7);
        room.put_u8(self.ack.bitmap.len() as u8);
        room.put_slice(&self.ack.bitmap);
    }

    /// Reads the header of an opened packet, and returns it with the payload.
    pub(super) fn read(packet: &[u8]) -> Result<(Self, &[u8]), Failure> {
        Self::try_read(packet).ok_or_else(|| Violation::MalformedPacket.into())
    }

    fn try_read(packet: &[u8]) -> Option<(Self, &[u8])> {
        let (mut fixed, rest) = packet.split_at_checked(FIXED_BYTES)?;
        let flags = Some(fixed.get_u8()).filter(|flags| flags >> 4 == 0)?;
        let flag = |bit: u8| flags >> bit & 1 == 1;
        let mut header = Self {
            end: EndSignal { closing: flag(0), last: flag(1), step: fixed.get_u8() },
            has_failure: flag(2),
            is_low: flag(3),
            slowdown: fixed.get_u8(),
            offset: fixed.get_uint_le(7),
            len: fixed.get_uint_le(3) as usize,
            ack: Ack {
                next: fixed.get_uint_le(6),
                received: fixed.get_u32_le(),
                arrived: fixed.get_u32_le(),
                held: fixed.get_uint_le(3) as u32,
                delivered: fixed.get_uint_le(7),
                bitmap: ArrayVec::new(),
            },
        };
        let (bitmap, rest) = rest.split_at_checked(fixed.get_u8().into())?;
        header.ack.bitmap = bitmap.try_into().ok()?;
        let payload = rest.get(..header.len)?;
        Some((header, payload))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_reads_back_and_a_short_packet_is_refused() {
        let bitmap = [0b101, 0b1000_0000].into_iter().collect();
        let ack = Ack { next: 99, received: 7, arrived: 8, held: 9, delivered: 1 << 55, bitmap };
        let end = EndSignal { step: 3, closing: true, last: false };
        let header =
            PacketHeader { end, is_low: true, offset: 1 << 50, len: 5, ack, ..Default::default() };
        let mut packet = vec![1; header.bytes() + 5];
        header.write(&mut packet);
        assert_eq!(PacketHeader::read(&packet), Ok((header.clone(), &[1; 5][..])));
        assert!((0..packet.len()).all(|len| PacketHeader::read(&packet[..len]).is_err()));
        let acknowledged: Vec<_> = (0..200).filter(|&number| header.ack.has(number)).collect();
        assert_eq!((header.ack.first(), acknowledged), (83, vec![83, 96, 98]));
    }
}
