//! Reads ranges and numbers from untrusted bytes, with every bound checked.

use std::io::{Read, Seek, SeekFrom};

use evenbeat_core::limits::BUNDLE_BYTES;

use crate::Error;

/// Fills a buffer from an offset in an image, which need not be in memory and whose length may not be
/// known yet.
pub(crate) type Source<'a> = &'a dyn Fn(u64, &mut [u8]) -> Result<(), Error>;

/// The `len` bytes at `at`.
pub(crate) fn slice(bytes: &[u8], at: u64, len: u64) -> Result<&[u8], Error> {
    let range = || Some(usize::try_from(at).ok()?..usize::try_from(at.checked_add(len)?).ok()?);
    range().and_then(|range| bytes.get(range)).ok_or_else(Error::truncated)
}

/// The little-endian number in the `len` bytes at `at`.
pub(crate) fn number(bytes: &[u8], at: u64, len: u64) -> Result<u64, Error> {
    Ok(slice(bytes, at, len)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

/// The same from a source, for at most eight bytes.
pub(crate) fn field(source: Source, at: u64, len: usize) -> Result<u64, Error> {
    let mut bytes = [0; 8];
    source(at, &mut bytes[..len]).map(|()| u64::from_le_bytes(bytes))
}

/// A copy of the `len` bytes at `at`. The caller has held `len` to a limit.
pub(crate) fn copy(source: Source, at: u64, len: u64) -> Result<Vec<u8>, Error> {
    let mut bytes = vec![0; len as usize];
    source(at, &mut bytes).map(|()| bytes)
}

pub(crate) fn in_memory(bytes: &[u8]) -> impl Fn(u64, &mut [u8]) -> Result<(), Error> {
    move |at, into| slice(bytes, at, into.len() as u64).map(|bytes| into.copy_from_slice(bytes))
}

/// An image whose first `n` bytes `front(n)` gives.
pub(crate) fn in_front<'a>(
    front: impl Fn(usize) -> Option<&'a [u8]>,
) -> impl Fn(u64, &mut [u8]) -> Result<(), Error> {
    move |at, into| {
        let end = at.checked_add(into.len() as u64).filter(|&end| end <= BUNDLE_BYTES);
        let bytes = front(end.ok_or(Error::BundleTooLarge)? as usize);
        in_memory(bytes.ok_or_else(Error::truncated)?)(at, into)
    }
}

pub(crate) fn in_file(
    file: &(impl Read + Seek + Clone),
) -> impl Fn(u64, &mut [u8]) -> Result<(), Error> {
    move |at, into| {
        let mut file = file.clone();
        file.seek(SeekFrom::Start(at))?;
        Ok(file.read_exact(into)?)
    }
}

/// The `len` bytes at `start`, as a source of their own.
pub(crate) fn part(
    source: Source,
    start: u64,
    len: u64,
) -> impl Fn(u64, &mut [u8]) -> Result<(), Error> {
    move |at, into| {
        let fits = at.checked_add(into.len() as u64).is_some_and(|end| end <= len);
        source(start.checked_add(at).filter(|_| fits).ok_or_else(Error::truncated)?, into)
    }
}
