//! Large pieces of a copy pass between the client and a process in shared buffers, so that they are
//! copied only once. The process's ring then only says where each piece lies.
//!
//! - **Downloads.** Records are opened into the session's pool, which every process can
//!   read. A buffer is held until the process has released the notice that names it.
//! - **Uploads.** The client names a free buffer, and the process fills it and answers. The buffer
//!   is held until a sealer has copied it into a record. Each process has a pool of its own for
//!   this, since one that has been detached might still write.
//!
//! A buffer is free when its pool has the only reference to it.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use evenbeat_core::bulk::{Bulk, Slab};
use evenbeat_core::device::{Direction, GpuId};
use evenbeat_core::limits::{MESSAGE_BYTES, PIECE_BYTES};
use evenbeat_core::params::{Connection, SessionParams};
use evenbeat_core::program::{Notice, PoolRange, Request};
use evenbeat_ipc::{
    Attachment, BufferPool, Closed, Closer, IncomingBuffer, OutgoingBuffer, Producer,
};

use super::receive_pool::ReceivePool;
use super::sync::{BufferArc, Mutex, Receiver, SyncSender, UnixStream, lend, sync_channel};

/// The buffers in a process's pool for uploads. A piece that finds none free goes through the ring.
const UPLOAD_BUFFERS: usize = 48;
/// The most bytes of the session's pool that the notices in one process's ring may hold.
const HELD_BYTES: usize = 4 << 20;
/// Beyond a window of records down, each GPU has buffers for this much data that awaits a process.
const SPARE_BYTES: usize = 12 << 20;

/// The shared buffers of a session.
pub(super) struct SessionBuffers {
    downloads: BufferPool,
    downloads_file: OwnedFd,
    /// The buffers of each connection of each GPU, until its dispatcher takes them.
    unclaimed: Mutex<Vec<Vec<Vec<OutgoingBuffer>>>>,
    /// The upload buffers of each process that has gone, while any holds a piece that is yet to be
    /// sent. Otherwise a sealer could drop the last one, and hold the uploads up while it unmaps the pool.
    orphaned: Mutex<Vec<Vec<BufferArc<UploadBuffer>>>>,
}

/// The shared buffers that one process is using.
pub(super) struct ProcessBuffers {
    downloads: BufferPool,
    notices: Closer,
    /// Upload buffers that have never been needed, and so take no memory.
    unused: Vec<IncomingBuffer>,
    uploads: Vec<BufferArc<UploadBuffer>>,
    pending: SyncSender<Request>,
    /// The downloads that notices in the ring refer to, each with the ring's position before it.
    held: VecDeque<(Bulk, u64)>,
    held_bytes: usize,
}

/// The pieces that a process has been asked to write into its upload buffers, in order.
pub(super) struct PendingUploads(Receiver<Request>);

struct UploadBuffer(IncomingBuffer);

impl SessionBuffers {
    /// It takes and touches a window's memory for each GPU, so call it before the clock starts.
    pub(super) fn new(params: &SessionParams, gpus: usize) -> io::Result<Self> {
        let sizes = |connection| {
            let flow = params.flow(connection, Direction::Down);
            let spare = SPARE_BYTES / flow.capacity / usize::from(params.schedule.connections);
            let reaches_process = connection != Connection::Commands && flow.capacity > Slab::SMALL;
            vec![flow.capacity; if reaches_process { flow.window as usize + spare } else { 1 }]
        };
        Self::with_sizes(&params.connections().map(sizes).collect::<Vec<_>>(), gpus)
    }

    /// `sizes` lists the buffers of each of a GPU's connections.
    pub(super) fn with_sizes(sizes: &[Vec<usize>], gpus: usize) -> io::Result<Self> {
        let (downloads, downloads_file, buffers) =
            BufferPool::outgoing(&sizes.concat().repeat(gpus))?;
        let mut buffers = buffers.into_iter().map(OutgoingBuffer::prefaulted);
        let mut of_gpu =
            || sizes.iter().map(|own| buffers.by_ref().take(own.len()).collect()).collect();
        let unclaimed = Mutex::new((0..gpus).map(|_| of_gpu()).collect());
        Ok(Self { downloads, downloads_file, unclaimed, orphaned: Mutex::default() })
    }

    /// The buffers for a connection's records. Call once for each connection.
    pub(super) fn receive_pool(&self, gpu: GpuId, connection: Connection) -> ReceivePool {
        let mut unclaimed = self.unclaimed.lock();
        ReceivePool::new(std::mem::take(&mut unclaimed[gpu.index()][connection.wire_index()]))
    }

    /// Offers a process its rings and pools.
    pub(super) fn offer(
        &self,
        socket: UnixStream,
    ) -> io::Result<(Attachment, ProcessBuffers, PendingUploads)> {
        self.free_orphans();
        let (uploads_file, unused) = BufferPool::incoming(&[PIECE_BYTES; UPLOAD_BUFFERS])?;
        let files = [uploads_file.as_fd(), self.downloads_file.as_fd()];
        let attachment = Attachment::offer_with(socket, MESSAGE_BYTES, Some(files))?;
        let (pending, to_be_answered) = sync_channel(UPLOAD_BUFFERS);
        let buffers = ProcessBuffers {
            downloads: self.downloads.clone(),
            notices: attachment.producer.closer(),
            unused,
            uploads: Vec::new(),
            pending,
            held: VecDeque::new(),
            held_bytes: 0,
        };
        Ok((attachment, buffers, PendingUploads(to_be_answered)))
    }

    /// Takes back the buffers of a process that gets no more notices.
    pub(super) fn take_back(&self, mut buffers: ProcessBuffers) {
        self.orphaned.lock().push(std::mem::take(&mut buffers.uploads));
        self.free_orphans();
    }

    fn free_orphans(&self) {
        let is_lent = |buffer: &BufferArc<UploadBuffer>| BufferArc::strong_count(buffer) > 1;
        self.orphaned.lock().retain(|buffers| buffers.iter().any(is_lent));
    }
}

impl ProcessBuffers {
    /// Turns a notice about a large piece into one that names a shared buffer, where it can. The
    /// result must be the next thing written to `ring`. It waits if the process is far behind.
    pub(super) fn redirect(&mut self, notice: Notice, ring: &Producer) -> Result<Notice, Closed> {
        self.release_downloads(ring)?;
        Ok(match notice {
            Notice::Store(transfer, bytes) if bytes.len() > Slab::SMALL => {
                let Some(offset) = self.downloads.offset_of(&bytes) else {
                    return Ok(Notice::Store(transfer, bytes));
                };
                let len = bytes.len();
                self.held_bytes += len;
                self.held.push_back((bytes, ring.position()));
                Notice::StoreFrom(transfer, PoolRange { offset, len })
            }
            Notice::Fetch(gpu, transfer, len) if len as usize > Slab::SMALL => {
                let Some(buffer) = self.free_upload_buffer() else { return Ok(notice) };
                let range = PoolRange { offset: buffer.0.offset(), len: len as usize };
                let piece = Request::Piece(gpu, lend(buffer, 0..range.len));
                self.pending.try_send(piece).map_err(|_| Closed)?;
                Notice::FetchTo(transfer, range)
            }
            _ => notice,
        })
    }

    /// Lets go of the downloads that the process has read, and waits for more if too many are held.
    fn release_downloads(&mut self, ring: &Producer) -> Result<(), Closed> {
        while let Some((bytes, before)) = self.held.front() {
            let deadline = (self.held_bytes < HELD_BYTES).then(Instant::now);
            if !ring.is_read(before + 1, deadline)? {
                break;
            }
            self.held_bytes -= bytes.len();
            self.held.pop_front();
        }
        Ok(())
    }

    fn free_upload_buffer(&mut self) -> Option<BufferArc<UploadBuffer>> {
        let free = self.uploads.iter_mut().position(|it| BufferArc::get_mut(it).is_some());
        if free.is_none() {
            self.uploads.push(BufferArc::new(UploadBuffer(self.unused.pop()?.prefaulted())));
        }
        Some(self.uploads[free.unwrap_or(self.uploads.len() - 1)].clone())
    }
}

impl Drop for ProcessBuffers {
    /// The ring closes before the held downloads are let go. So a process that finds it still open
    /// after a copy knows that the buffer had not been used again.
    fn drop(&mut self) {
        self.notices.close();
    }
}

impl PendingUploads {
    /// Turns a process's word that it has filled a buffer into the piece that the buffer holds. If
    /// none was asked for, the request stays as it is, and the client refuses it.
    pub(super) fn resolve(&self, request: Request) -> Request {
        match request {
            Request::Fetched => self.0.try_recv().unwrap_or(Request::Fetched),
            _ => request,
        }
    }
}

impl AsRef<[u8]> for UploadBuffer {
    #[expect(unsafe_code, reason = "an upload must not gain a copy")]
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the client gets the piece only once the process has said that it has finished
        // writing. It only copies, hashes or searches a piece's bytes, and any value of them will do.
        unsafe { self.0.bytes().as_slice() }
    }
}
