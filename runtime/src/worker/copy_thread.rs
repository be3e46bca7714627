//! A thread that copies one flow's records between its ring and pinned memory.
//!
//! It only does the jobs that it is given. The core decides which those are.

use std::io;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{Builder, Scope};

use evenbeat_core::params::Flow;
use evenbeat_core::record::HEAD_BYTES;
use evenbeat_core::worker::{COPY_BUFFERS, CopyJob};
use evenbeat_ipc::{Closer, Consumer, Producer, SharedBytesMut};

/// Dropping it closes its ring, which ends the thread.
pub(super) struct CopyThread {
    ring: Closer,
    jobs: SyncSender<CopyJob>,
    finished: Receiver<CopyJob>,
}

impl CopyThread {
    /// For a flow up.
    pub(super) fn from_ring<'a>(scope: &'a Scope<'a, '_>, mut ring: Consumer) -> io::Result<Self> {
        Self::spawn(scope, ring.closer(), move |job| {
            let mut body = ring.peek(None).ok()??;
            job.head = body.split_off_front(HEAD_BYTES)?.read_array()?;
            SharedBytesMut::from(job.body.bytes().get_mut(..body.len())?)
                .copy_from_nontemporal(body);
            ring.pop();
            Some(())
        })
    }

    /// For a flow down.
    pub(super) fn to_ring<'a>(
        scope: &'a Scope<'a, '_>,
        flow: &Flow,
        mut ring: Producer,
    ) -> io::Result<Self> {
        let len = flow.record_bytes();
        Self::spawn(scope, ring.closer(), move |job| {
            // If the ring is closed, the flow has sent its last record and this one is not wanted.
            if let Ok(Some(mut room)) = ring.reserve(len, None) {
                room.split_off_front(HEAD_BYTES)?.copy_from(&job.head[..]);
                room.copy_from_nontemporal(&job.body.bytes()[..len - HEAD_BYTES]);
                ring.commit(len);
            }
            Some(())
        })
    }

    /// The channel has room for every job, and the thread takes them for as long as this exists.
    pub(super) fn start(&self, job: CopyJob) {
        let _ = self.jobs.try_send(job);
    }

    pub(super) fn finished(&self) -> Option<CopyJob> {
        self.finished.try_recv().ok()
    }

    pub(super) fn ring(&self) -> &Closer {
        &self.ring
    }

    /// Once `copy` has returned `None`, no more jobs are finished.
    fn spawn<'a>(
        scope: &'a Scope<'a, '_>,
        ring: Closer,
        mut copy: impl FnMut(&mut CopyJob) -> Option<()> + Send + 'a,
    ) -> io::Result<Self> {
        let (jobs, started) = sync_channel(COPY_BUFFERS);
        let (done, finished) = sync_channel(COPY_BUFFERS);
        let work = move || {
            let mut jobs = started.into_iter();
            let failed = jobs.find_map(|mut job| match copy(&mut job) {
                Some(()) => done.send(job).err().map(|unsent| unsent.0),
                None => Some(job),
            });
            // Dropping a job wipes its buffer. If the worker's thread had to do that, it would be
            // late for its next call. So all are kept here until the worker is done.
            drop(failed.into_iter().chain(jobs).collect::<Vec<_>>());
        };
        Builder::new().name("copy".into()).spawn_scoped(scope, work)?;
        Ok(Self { ring, jobs, finished })
    }
}

impl Drop for CopyThread {
    fn drop(&mut self) {
        self.ring.close();
    }
}
