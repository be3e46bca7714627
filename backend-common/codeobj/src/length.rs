//! Finds where an image ends. A program's calls pass only a pointer to its start.

use evenbeat_core::limits::{BUNDLE_BYTES, MODULE_BYTES};
use object::elf::{ELFMAG, SHT_NOBITS};

use crate::bundle::{COMPRESSED_MAGIC, Compressed, MAGIC, index};
use crate::expand::Method;
use crate::fields::{Source, field, in_front};
use crate::{Error, nvidia, zstd};

/// The kinds of section that have no bytes in the file: the usual one, and NVIDIA's for global,
/// local and shared memory.
pub const EMPTY_SECTIONS: [u32; 4] = [SHT_NOBITS, 0x7000_0007, 0x7000_0009, 0x7000_000a];

/// The length of an image whose first `n` bytes `front(n)` gives, or `None` if there are fewer.
///
/// It asks for four bytes, and after that only for bytes that the image says it has.
pub fn image_len<'a>(front: impl Fn(usize) -> Option<&'a [u8]>) -> Result<usize, Error> {
    len_of(&in_front(front)).map(|len| len as usize)
}

/// The same, for an image anywhere.
pub(crate) fn len_of(image: Source) -> Result<u64, Error> {
    let mut magic = [0; 4];
    image(0, &mut magic).map_err(|_| Error::Unrecognised)?;
    let len = if magic == ELFMAG {
        elf_len(image)?
    } else if magic == COMPRESSED_MAGIC {
        compressed_len(image)?
    } else if magic == nvidia::MAGIC {
        nvidia::fat_binary_len(image)?
    } else if MAGIC.starts_with(&magic) {
        let (entries, index_end) = index(image)?;
        entries.iter().map(|entry| entry.at.saturating_add(entry.len)).fold(index_end, u64::max)
    } else {
        return Err(Error::Unrecognised);
    };
    if len > BUNDLE_BYTES { Err(Error::BundleTooLarge) } else { Ok(len) }
}

fn elf_len(image: Source) -> Result<u64, Error> {
    const PROGRAM_HEADER: u64 = 56;
    const SECTION_HEADER: u64 = 64;
    if field(image, 4, 2)? != 0x0102 {
        return Err(Error::Unrecognised);
    }
    let mut end = 64;
    let mut cover = |at: u64, len: u64| end = at.saturating_add(len).max(end);
    let segments = field(image, 32, 4)?;
    let sections = field(image, 40, 4)?;
    if segments.max(sections) > MODULE_BYTES as u64 {
        return Err(Error::TooLarge);
    }
    for at in (0..field(image, 56, 2)?).map(|i| segments + i * PROGRAM_HEADER) {
        cover(at, PROGRAM_HEADER);
        cover(field(image, at + 8, 8)?, field(image, at + 32, 8)?);
    }
    for at in (0..field(image, 60, 2)?).map(|i| sections + i * SECTION_HEADER) {
        cover(at, SECTION_HEADER);
        if !EMPTY_SECTIONS.contains(&(field(image, at + 4, 4)? as u32)) {
            cover(field(image, at + 24, 8)?, field(image, at + 32, 8)?);
        }
    }
    Ok(end)
}

fn compressed_len(image: Source) -> Result<u64, Error> {
    let header = Compressed::read(image)?;
    match (header.total_len, header.method) {
        (Some(len), _) if len >= header.len => Ok(len),
        (Some(_), _) => Err(Error::truncated()),
        (None, Method::Zstd) => zstd::frame_end(image, header.len),
        (None, Method::Zlib) => {
            Err(Error::Unsupported("finding the end of a version 1 zlib bundle".into()))
        }
    }
}
