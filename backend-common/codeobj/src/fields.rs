//! Reads ranges and numbers from untrusted bytes, with every bound checked.

use evenbeat_core::limits::MODULE_BYTES;

use crate::Error;

/// The `len` bytes at `at`.
pub(crate) fn slice(bytes: &[u8], at: u64, len: u64) -> Result<&[u8], Error> {
    let range = || Some(usize::try_from(at).ok()?..usize::try_from(at.checked_add(len)?).ok()?);
    range().and_then(|range| bytes.get(range)).ok_or_else(Error::truncated)
}

/// The little-endian number in the `len` bytes at `at`.
pub(crate) fn number(bytes: &[u8], at: u64, len: u64) -> Result<u64, Error> {
    Ok(slice(bytes, at, len)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

/// Gives the first so many bytes of an image whose length may not be known yet.
pub(crate) type Front<'f, 'a> = &'f dyn Fn(u64) -> Result<&'a [u8], Error>;

/// The number in the `len` bytes at `at`.
pub(crate) fn field(front: Front, at: u64, len: u64) -> Result<u64, Error> {
    let end = at.checked_add(len).filter(|&end| end <= MODULE_BYTES as u64);
    number(front(end.ok_or(Error::TooLarge)?)?, at, len)
}
