//! Zstandard frames (RFC 8878), in which both vendors compress their code.

use zstd_safe::{DCtx, InBuffer, OutBuffer};

use crate::Error;
use crate::fields::{Source, field};

/// The room that is left after expanded code, so that a back end can align it and end it with a NUL
/// where it lies.
pub const SLACK_BYTES: usize = 8;

pub(crate) const MAGIC: &[u8] = &0xfd2f_b528_u32.to_le_bytes();

/// The longest header. A frame of any use has more.
pub(crate) const LEAST_BYTES: u64 = 18;

/// Expands the frame at the start of some bytes, unless that would give far more than `len`.
pub(crate) fn expand(bytes: &[u8], len: u64) -> Result<Vec<u8>, Error> {
    let mut expanded = Vec::with_capacity(len as usize + SLACK_BYTES);
    let frame = &bytes[..zstd_safe::find_frame_compressed_size(bytes).map_err(malformed)?];
    zstd_safe::decompress(&mut expanded, frame).map_err(|code| {
        let cause = zstd_safe::get_error_name(code);
        Error::malformed(format!("it does not expand to the size that it states ({cause})"))
    })?;
    Ok(expanded)
}

/// The frame at the start of some bytes, and the length that it says it expands to.
pub(crate) fn frame(bytes: &[u8]) -> Option<(&[u8], u64)> {
    let len = stated_len(bytes)?;
    Some((&bytes[..zstd_safe::find_frame_compressed_size(bytes).ok()?], len))
}

/// That length alone, from the frame's header.
pub(crate) fn stated_len(header: &[u8]) -> Option<u64> {
    zstd_safe::get_frame_content_size(header).ok()?
}

/// The first bytes that a frame expands to. It costs only the frame's first block.
pub(crate) fn front<const N: usize>(frame: &[u8]) -> Option<[u8; N]> {
    let mut front = [0; N];
    let mut output = OutBuffer::around(&mut front[..]);
    DCtx::try_create()?.decompress_stream(&mut output, &mut InBuffer::around(frame)).ok()?;
    (output.pos() == N).then_some(front)
}

/// Walks the blocks of a frame whose length is not known, and asks for no byte beyond it.
pub(crate) fn frame_end(image: Source, start: u64) -> Result<u64, Error> {
    let flags = field(image, start + 4, 1)? as usize;
    let single_segment = (flags >> 5 & 1) as u64;
    let content_size = [single_segment, 2, 4, 8][flags >> 6];
    let mut at = start + 5 + (1 - single_segment) + [0, 1, 2, 4][flags & 3] + content_size;
    loop {
        let block = field(image, at, 3)?;
        let run_length = block >> 1 & 3 == 1;
        at += 3 + if run_length { 1 } else { block >> 3 };
        if block & 1 == 1 {
            return Ok(at + if flags & 4 != 0 { 4 } else { 0 });
        }
    }
}

pub(crate) fn malformed(code: usize) -> Error {
    Error::malformed(zstd_safe::get_error_name(code))
}

#[cfg(test)]
pub(crate) fn compress(bytes: &[u8]) -> Vec<u8> {
    let mut frame = Vec::with_capacity(zstd_safe::compress_bound(bytes.len()));
    zstd_safe::compress(&mut frame, bytes, 1).unwrap();
    frame
}
