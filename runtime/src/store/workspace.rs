//! A server's [`Workspace`], in shared memory that its workers inherit.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use evenbeat_core::store::{Space, Workspace};
use evenbeat_ipc::ulimit::with_file_size;
use rustix::fs::{MemfdFlags, memfd_create};

/// Its bytes, and its table. Neither is mapped, so a worker that crashes cannot scribble on them.
pub(crate) struct SharedWorkspace([Arc<SharedFile>; 2]);

struct SharedFile(File);

impl SharedWorkspace {
    pub(crate) fn new() -> io::Result<Self> {
        let file = || memfd_create("evenbeat-code", MemfdFlags::CLOEXEC);
        Ok(Self::from_files([file()?, file()?]))
    }

    /// Takes another process's [`files`](Self::files).
    pub(crate) fn from_files(files: [OwnedFd; 2]) -> Self {
        Self(files.map(|file| Arc::new(SharedFile(file.into()))))
    }

    pub(crate) fn files(&self) -> [BorrowedFd<'_>; 2] {
        self.0.each_ref().map(|file| file.0.as_fd())
    }

    pub(crate) fn get(&self) -> Workspace {
        let [bytes, table] = self.0.clone();
        Workspace { bytes, table, ..Workspace::default() }
    }
}

impl Space for SharedFile {
    fn end(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn read(&self, at: u64, into: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(into, at)
    }

    fn write(&self, at: u64, bytes: &[u8]) -> io::Result<()> {
        with_file_size(at + bytes.len() as u64, || self.0.write_all_at(bytes, at))
    }
}
