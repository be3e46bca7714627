//! Takes fields from the front of a report. Numbers are little-endian.

use crate::error::{Check, Result};

pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(|| Check::Format.fails("the report is cut short"))
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    /// One of `N` bytes, which are at most four.
    pub(crate) fn number<const N: usize>(&mut self) -> Result<usize> {
        Ok(self.take(N)?.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// The bytes that follow a length of `N` bytes.
    pub(crate) fn counted<const N: usize>(&mut self) -> Result<&'a [u8]> {
        let len = self.number::<N>()?;
        self.take(len)
    }
}

/// The field at an offset.
pub(crate) fn field<const N: usize>(bytes: &[u8], offset: usize) -> Result<[u8; N]> {
    let mut reader = Reader(bytes);
    reader.take(offset)?;
    reader.array()
}
