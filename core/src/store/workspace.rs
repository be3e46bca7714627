//! The memory in which a server holds a session's code. It outlives the workers, which all share it.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Bytes that grow as they are written. Those that were skipped are zeros.
pub trait Space: Send + Sync {
    /// The offset after the last byte written.
    fn end(&self) -> io::Result<u64>;

    /// Fills `into`, unless that would pass the end.
    fn read(&self, at: u64, into: &mut [u8]) -> io::Result<()>;

    /// Writes all of `bytes`.
    fn write(&self, at: u64, bytes: &[u8]) -> io::Result<()>;
}

/// A session's code on one server. Clones share it, and the default is empty and in this process.
#[derive(Clone)]
pub struct Workspace {
    /// The code, at the places that the client chose.
    pub bytes: Arc<dyn Space>,
    /// An [`Entry`](super::Entry) for each object that is whole.
    pub table: Arc<dyn Space>,
}

impl Default for Workspace {
    fn default() -> Self {
        Self { bytes: Arc::<Heap>::default(), table: Arc::<Heap>::default() }
    }
}

/// Only the pages that have been written take memory, as in a sparse file.
#[derive(Default)]
struct Heap(Mutex<Pages>);

#[derive(Default)]
struct Pages {
    written: BTreeMap<u64, Box<[u8; PAGE_BYTES]>>,
    end: u64,
}

const PAGE_BYTES: usize = 4096;

impl Heap {
    fn pages(&self) -> MutexGuard<'_, Pages> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Space for Heap {
    fn end(&self) -> io::Result<u64> {
        Ok(self.pages().end)
    }

    fn read(&self, at: u64, into: &mut [u8]) -> io::Result<()> {
        let pages = self.pages();
        if at.saturating_add(into.len() as u64) > pages.end {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        for (page, within, part) in parts(at, into.len()) {
            let page = pages.written.get(&page).map_or(&[0; PAGE_BYTES], |page| page);
            into[part].copy_from_slice(&page[within]);
        }
        Ok(())
    }

    fn write(&self, at: u64, bytes: &[u8]) -> io::Result<()> {
        let mut pages = self.pages();
        for (page, within, part) in parts(at, bytes.len()) {
            let page = pages.written.entry(page).or_insert_with(|| Box::new([0; PAGE_BYTES]));
            page[within].copy_from_slice(&bytes[part]);
        }
        pages.end = pages.end.max(at + bytes.len() as u64);
        Ok(())
    }
}

/// Each page that some bytes touch, with their range in it and in themselves.
fn parts(at: u64, len: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let offset = at + done as u64;
        let start = offset as usize % PAGE_BYTES;
        let part = done..len.min(done + PAGE_BYTES - start);
        done = part.end;
        (!part.is_empty()).then(|| (offset / PAGE_BYTES as u64, start..start + part.len(), part))
    })
}
