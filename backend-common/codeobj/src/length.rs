//! Finds where an image ends. A program's calls pass only a pointer to its start.

use evenbeat_core::limits::MODULE_BYTES;
use object::elf::{ELFMAG, SHT_NOBITS};

use crate::bundle::{COMPRESSED_MAGIC, Compressed, MAGIC, Method, index};
use crate::fields::{Front, field};
use crate::{Error, nvidia, zstd};

/// The kinds of section that have no bytes in the file: the usual one, and NVIDIA's for global,
/// local and shared memory.
pub const EMPTY_SECTIONS: [u32; 4] = [SHT_NOBITS, 0x7000_0007, 0x7000_0009, 0x7000_000a];

/// The length of an image whose first `n` bytes `front(n)` gives, or `None` if there are fewer.
///
/// It asks for four bytes, and after that only for bytes that the image says it has.
pub fn image_len<'a>(front: impl Fn(usize) -> Option<&'a [u8]>) -> Result<usize, Error> {
    let front = |len: u64| usize::try_from(len).ok().and_then(&front).ok_or_else(Error::truncated);
    let magic = front(4).map_err(|_| Error::Unrecognised)?;
    let len = if magic == ELFMAG {
        elf_len(&front)?
    } else if magic == COMPRESSED_MAGIC {
        compressed_len(&front)?
    } else if magic == nvidia::MAGIC {
        nvidia::fat_binary_len(&front)?
    } else if MAGIC.starts_with(magic) {
        let (entries, index_end) = index(&front)?;
        entries.iter().map(|entry| entry.at.saturating_add(entry.len)).fold(index_end, u64::max)
    } else {
        return Err(Error::Unrecognised);
    };
    // A bundle holds code for many targets, so it may be larger than any one module.
    usize::try_from(len).ok().filter(|&len| len <= 16 * MODULE_BYTES).ok_or(Error::TooLarge)
}

fn elf_len(front: Front) -> Result<u64, Error> {
    const PROGRAM_HEADER: u64 = 56;
    const SECTION_HEADER: u64 = 64;
    if field(front, 4, 2)? != 0x0102 {
        return Err(Error::Unrecognised);
    }
    let mut end = 64;
    let mut cover = |at: u64, len: u64| end = at.saturating_add(len).max(end);
    let segments = field(front, 32, 4)?;
    let sections = field(front, 40, 4)?;
    for at in (0..field(front, 56, 2)?).map(|i| segments + i * PROGRAM_HEADER) {
        cover(at, PROGRAM_HEADER);
        cover(field(front, at + 8, 8)?, field(front, at + 32, 8)?);
    }
    for at in (0..field(front, 60, 2)?).map(|i| sections + i * SECTION_HEADER) {
        cover(at, SECTION_HEADER);
        if !EMPTY_SECTIONS.contains(&(field(front, at + 4, 4)? as u32)) {
            cover(field(front, at + 24, 8)?, field(front, at + 32, 8)?);
        }
    }
    Ok(end)
}

fn compressed_len(front: Front) -> Result<u64, Error> {
    let header = Compressed::read(front)?;
    match (header.total_len, header.method) {
        (Some(len), _) if len >= header.len => Ok(len),
        (Some(_), _) => Err(Error::truncated()),
        (None, Method::Zstd) => zstd::frame_end(front, header.len),
        (None, Method::Zlib) => {
            Err(Error::Unsupported("finding the end of a version 1 zlib bundle".into()))
        }
    }
}
