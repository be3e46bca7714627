//! The memory in which a server holds a session's code, and the tables of its stores.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::entry::{ENTRY_BYTES, Entry, Kind};

/// Bytes that grow as they are written. Those that were skipped are zeros.
pub trait Space: Send + Sync {
    /// The offset after the last byte written.
    fn end(&self) -> io::Result<u64>;

    /// Fills `into`, unless that would pass the end.
    fn read(&self, at: u64, into: &mut [u8]) -> io::Result<()>;

    /// Writes all of `bytes`.
    fn write(&self, at: u64, bytes: &[u8]) -> io::Result<()>;
}

/// What a worker holds on the host. Clones share it, and the default is empty and in this process.
#[derive(Clone)]
pub struct Workspace {
    /// The code, at the places that the client chose. It outlives the workers, which all share it.
    pub bytes: Arc<dyn Space>,
    /// An [`Entry`] for each code object that is whole. It is shared in the same way.
    pub table: Arc<dyn Space>,
    /// An entry for each piece that this worker's GPU keeps.
    pub kept: Arc<dyn Space>,
}

impl Default for Workspace {
    fn default() -> Self {
        let heap = Arc::<Heap>::default;
        Self { bytes: heap(), table: heap(), kept: heap() }
    }
}

impl Workspace {
    /// The same code, for another worker.
    #[must_use]
    pub fn for_worker(&self) -> Self {
        Self { kept: Arc::<Heap>::default(), ..self.clone() }
    }

    /// All the slots of a table, up to the last that has been written.
    pub(crate) fn entries(&self, kind: Kind) -> io::Result<Vec<Entry>> {
        let table = self.table_of(kind);
        let mut bytes = vec![0; table.end()? as usize];
        table.read(0, &mut bytes)?;
        Ok(bytes.as_chunks().0.iter().map(Entry::from_bytes).collect())
    }

    /// Fills some slots, from the `first` on.
    pub(crate) fn record(&self, kind: Kind, first: u32, entries: &[Entry]) -> io::Result<()> {
        let bytes: Vec<_> = entries.iter().map(Entry::to_bytes).collect();
        self.table_of(kind).write(u64::from(first) * ENTRY_BYTES as u64, bytes.as_flattened())
    }

    fn table_of(&self, kind: Kind) -> &dyn Space {
        match kind {
            Kind::Code => &*self.table,
            Kind::Uploads => &*self.kept,
        }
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
