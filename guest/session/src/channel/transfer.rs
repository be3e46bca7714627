//! The process's end of an upload or a download.

use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;
use evenbeat_core::device::{DeviceAddr, Direction, Extent, Region};
use evenbeat_ipc::sync::Mutex;
use evenbeat_ipc::{SharedBytes, SharedBytesMut};

use super::staging::StagingCache;
use crate::os::address_space::{address, pointer};
use crate::os::lock;

/// Host memory that the client reads or writes piece by piece.
pub(crate) struct Transfer {
    host: Region,
    done: u64,
    pub(crate) role: Role,
}

pub(crate) enum Role {
    /// Memory that is read in place.
    Source,
    /// A copy of the program's memory, at the start of this block.
    Staged(Vec<u8>),
    /// Bytes that a graph keeps too, so they take no more memory.
    Shared(Bytes),
    /// A download that is appended to a vector.
    Collect(Arc<Mutex<Vec<u8>>>),
    /// Memory that is written in place, with its buffer's address if it is pinned.
    Sink(Option<DeviceAddr>),
}

impl Transfer {
    /// # Safety
    ///
    /// The region has a span. It stays valid for the role until the transfer has
    /// settled or the session has failed.
    pub(crate) unsafe fn new(host: Region, role: Role) -> Self {
        Self { host, done: 0, role }
    }

    /// The same upload, from a copy made now.
    pub(crate) fn stage(mut self, staging_cache: &mut StagingCache) -> Self {
        let len = self.left() as usize;
        let mut block = staging_cache.take(len);
        let len = self.read((&mut block[..len]).into()).map_or(0, |()| len);
        Self::staged(block, len)
    }

    /// An upload of the first bytes of a block from [`StagingCache`].
    pub(crate) fn staged(block: Vec<u8>, len: usize) -> Self {
        let host = Region::linear(address(block[..len].as_ptr()), len as u64);
        Self { host, done: 0, role: Role::Staged(block) }
    }

    /// An upload of bytes that others keep too.
    pub(crate) fn sharing(bytes: Bytes) -> Self {
        let host = Region::linear(DeviceAddr::default(), bytes.len() as u64);
        Self { host, done: 0, role: Role::Shared(bytes) }
    }

    /// A download of `len` bytes onto the end of a vector.
    pub(crate) fn collect(vector: Arc<Mutex<Vec<u8>>>, len: u64) -> Self {
        Self {
            host: Region::linear(DeviceAddr::default(), len),
            done: 0,
            role: Role::Collect(vector),
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.host.bytes()
    }

    pub(crate) fn left(&self) -> u64 {
        self.bytes() - self.done
    }

    /// Counts the next `len` bytes as done and gives their start, if they are one run of memory
    /// that can simply be copied in this direction.
    pub(crate) fn take_run(&mut self, direction: Direction, len: usize) -> Option<NonNull<u8>> {
        let is_plain = match self.role {
            Role::Source | Role::Staged(_) => direction == Direction::Up,
            Role::Sink(_) => direction == Direction::Down,
            Role::Shared(_) | Role::Collect(_) => false,
        };
        let len = Some(len as u64).filter(|&len| is_plain && len <= self.left())?;
        let run = self.host.runs(self.done, len).next().filter(|run| run.len == len)?;
        NonNull::new(pointer(run.addr)).inspect(|_| self.done += len)
    }

    /// Fills some room with the next bytes, or gives `None` if this is no upload or has fewer.
    pub(crate) fn read(&mut self, mut room: SharedBytesMut<'_>) -> Option<()> {
        let len = room.len() as u64;
        if len > self.left() {
            return None;
        }
        for run in self.host.runs(self.done, len) {
            room.split_off_front(run.len as usize)?.copy_from(match &self.role {
                // SAFETY: the run is part of the region, which `new` was promised to be readable.
                Role::Source | Role::Staged(_) => unsafe { SharedBytes::from_raw(memory(run)?) },
                Role::Shared(all) => all[run.addr.0 as usize..][..run.len as usize].into(),
                Role::Collect(_) | Role::Sink(_) => return None,
            });
        }
        self.done += len;
        Some(())
    }

    /// Takes the next bytes, or gives `None` if this is no download or has less room.
    pub(crate) fn write(&mut self, mut bytes: SharedBytes<'_>) -> Option<()> {
        let len = bytes.len() as u64;
        if len > self.left() {
            return None;
        }
        for run in self.host.runs(self.done, len) {
            let new = bytes.split_off_front(run.len as usize)?;
            match self.role {
                Role::Source | Role::Staged(_) | Role::Shared(_) => return None,
                Role::Collect(ref vector) => new.append_to_vec(&mut lock(vector)),
                // SAFETY: the run is part of the region, which `new` was promised to be writable.
                Role::Sink(_) => unsafe { SharedBytesMut::from_raw(memory(run)?) }.copy_from(new),
            }
        }
        self.done += len;
        Some(())
    }
}

fn memory(run: Extent) -> Option<NonNull<[u8]>> {
    Some(NonNull::slice_from_raw_parts(NonNull::new(pointer(run.addr))?, run.len as usize))
}
