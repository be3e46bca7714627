//! A tunnel's frames, each of which is one line.
//!
//! Slurm's `srun` merges its tasks' output line by line, and splits a line of 1,024 bytes or more. So a
//! frame is shorter than that, and its bytes are stuffed (COBS) to hold no line feed. That is done in
//! blocks which each grow by exactly one byte, so a frame's size does not depend on what it holds.

/// Starts a frame. No text has these bytes.
const MARK: &[u8] = b"\x1e\xfe\x01";
/// Before the mark there may be a label, as `srun --label` adds.
const LABEL_BYTES: usize = 16;
const BLOCK_BYTES: usize = 253;
const BLOCKS: usize = 4;
const HEAD_BYTES: usize = 4;

/// The most data in a frame.
pub(super) const DATA_BYTES: usize = BLOCKS * BLOCK_BYTES - HEAD_BYTES;

/// Room for a frame that has been decoded.
pub(super) type Room = [u8; HEAD_BYTES + DATA_BYTES];

/// Names a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Channel {
    pub(super) node: u8,
    pub(super) number: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Open,
    Data,
    /// Its sender will send no more on this channel.
    Close,
}

/// Appends a frame with at most [`DATA_BYTES`].
pub(super) fn encode(channel: Channel, kind: Kind, data: &[u8], lines: &mut Vec<u8>) {
    let mut plain: Room = [0; _];
    let [low, high] = channel.number.to_le_bytes();
    plain[..HEAD_BYTES].copy_from_slice(&[channel.node, kind as u8, low, high]);
    plain[HEAD_BYTES..][..data.len()].copy_from_slice(data);
    lines.extend(MARK);
    for block in plain[..HEAD_BYTES + data.len()].chunks(BLOCK_BYTES) {
        let mut stuffed = [0; BLOCK_BYTES + 2];
        let len = cobs::encode_with_sentinel(block, &mut stuffed, b'\n');
        lines.extend(&stuffed[..len]);
    }
    lines.push(b'\n');
}

/// Takes a line without its end. `None` if it is no frame.
pub(super) fn decode<'a>(line: &[u8], room: &'a mut Room) -> Option<(Channel, Kind, &'a [u8])> {
    let start = line.windows(MARK.len()).take(LABEL_BYTES).position(|bytes| bytes == MARK)?;
    let mut len = 0;
    for block in line[start + MARK.len()..].chunks(BLOCK_BYTES + 1) {
        let mut stuffed = [0; BLOCK_BYTES + 1];
        let stuffed = &mut stuffed[..block.len()];
        stuffed.copy_from_slice(block);
        let plain = cobs::decode_in_place_with_sentinel(stuffed, b'\n').ok()?;
        room.get_mut(len..len + plain)?.copy_from_slice(&stuffed[..plain]);
        len += plain;
    }
    let (&[node, kind, low, high], data) = room[..len].split_first_chunk()?;
    let kind = [Kind::Open, Kind::Data, Kind::Close].get(usize::from(kind))?;
    Some((Channel { node, number: u16::from_le_bytes([low, high]) }, *kind, data))
}

#[cfg(test)]
mod tests {
    use rand_xoshiro::Xoshiro256PlusPlus;
    use rand_xoshiro::rand_core::{RngCore, SeedableRng};

    use super::*;

    const SEED: u64 = 1;

    #[test]
    fn a_frame_is_one_short_line_whose_size_follows_from_its_length_alone() {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(SEED);
        let channel = Channel { node: b'\n', number: 0x0a00 };
        for len in 0..=DATA_BYTES {
            let mut noise = vec![0; len];
            random.fill_bytes(&mut noise);
            let sizes = [noise, vec![0; len], vec![b'\n'; len], vec![7; len]].map(|data| {
                let mut line = b"12: ".to_vec();
                encode(channel, Kind::Data, &data, &mut line);
                assert_eq!(line.iter().position(|&byte| byte == b'\n'), Some(line.len() - 1));
                let mut room = [0; _];
                let decoded = decode(&line[..line.len() - 1], &mut room);
                assert_eq!(decoded, Some((channel, Kind::Data, &data[..])), "seed {SEED}");
                line.len() - 4
            });
            assert!(sizes == [sizes[0]; 4] && sizes[0] < 1024, "{len}: {sizes:?}, seed {SEED}");
        }
    }

    #[test]
    fn text_is_no_frame_and_no_line_causes_a_panic() {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(SEED);
        assert_eq!(decode(b"Last login: today", &mut [0; _]), None);
        assert_eq!(decode(&[MARK, &[b'\n' ^ 1; 5000]].concat(), &mut [0; _]), None);
        for len in 0..2000 {
            let mut line = vec![0; len];
            random.fill_bytes(&mut line);
            let _ = decode(&[MARK, &line].concat(), &mut [0; _]);
        }
    }
}
