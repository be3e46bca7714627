//! Large pieces pass between the client and a process on shelves, and so are copied only once.
//!
//! Records down arrive on the session's shelf, which every process can read. Each process has one of
//! its own for uploads, since one that has been detached might still write.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Instant;

use evenbeat_core::bulk::{Bulk, Slab};
use evenbeat_core::device::{Direction, GpuId};
use evenbeat_core::limits::{MESSAGE_BYTES, PIECE_BYTES};
use evenbeat_core::params::{Connection, SessionParams};
use evenbeat_core::program::{Notice, Request, Shelved};
use evenbeat_ipc::{Attachment, Closed, Closer, Place, Producer, Shelf};
use parking_lot::Mutex;

use super::pool::Pool;

/// The places on a process's shelf. A piece that finds none free goes through the ring.
const PLACES_UP: usize = 48;
/// The most of the session's shelf that the notices in one process's ring refer to.
const HELD_BYTES: usize = 4 << 20;
/// Beyond a window of records down, each GPU has places for this much that awaits a process.
const SPARE_BYTES: usize = 12 << 20;
/// Small records go no further than the intake, so a few of those are enough.
const SPARE_RECORDS: usize = 16;

pub(super) type Records = Pool<Place>;
/// The pieces that a process has been asked to put on its shelf, in order.
pub(super) type Asked = Receiver<Request>;

/// Those of a session.
pub(super) struct Shelves {
    down: Shelf,
    file: OwnedFd,
    /// For each connection of each GPU, until its receiver takes them.
    places: Mutex<Vec<Vec<Vec<Place>>>>,
    /// The places of each process that has gone, while any has a piece yet to be sent. A sender that
    /// was the last to hold one would unmap the shelf, and be late.
    left: Mutex<Vec<Vec<Arc<Place>>>>,
}

/// Puts the pieces of one process's notices on shelves.
pub(super) struct Shelver {
    down: Shelf,
    ring: Closer,
    untouched: Vec<Place>,
    up: Vec<Arc<Place>>,
    asked: SyncSender<Request>,
    /// What the notices in the ring refer to, and where the ring ended before each.
    held: VecDeque<(Bulk, u64)>,
    held_bytes: usize,
}

impl Shelves {
    /// It takes and touches a window's memory for each GPU, so call it before the clock starts.
    pub(super) fn new(params: &SessionParams, gpus: usize) -> io::Result<Self> {
        let sizes = |connection| {
            let flow = params.flow(connection, Direction::Down);
            let spare = SPARE_BYTES / flow.capacity / usize::from(params.schedule.connections);
            let reaches_process = connection != Connection::Commands && flow.capacity > Slab::SMALL;
            let spare = if reaches_process { spare } else { SPARE_RECORDS };
            vec![flow.record_bytes(); 1 + flow.window as usize + spare]
        };
        let sizes: Vec<_> = params.connections().map(sizes).collect();
        let (down, file, places) = Shelf::create(&sizes.concat().repeat(gpus))?;
        let mut places = places.into_iter().map(Place::touched);
        let mut of_gpu =
            || sizes.iter().map(|own| places.by_ref().take(own.len()).collect()).collect();
        let places = Mutex::new((0..gpus).map(|_| of_gpu()).collect());
        Ok(Self { down, file, places, left: Mutex::default() })
    }

    /// Call once for each connection.
    pub(super) fn records(&self, gpu: GpuId, connection: Connection) -> Records {
        Pool::new(std::mem::take(&mut self.places.lock()[gpu.index()][connection.wire_index()]))
    }

    /// Offers a process its rings and shelves.
    pub(super) fn offer(&self, socket: UnixStream) -> io::Result<(Attachment, Shelver, Asked)> {
        self.free_left();
        let (_, file, untouched) = Shelf::create(&[PIECE_BYTES; PLACES_UP])?;
        let files = [file.as_fd(), self.file.as_fd()];
        let attachment = Attachment::offer_with(socket, MESSAGE_BYTES, Some(files))?;
        let down = self.down.clone();
        let ring = attachment.producer.closer();
        let (asked, answers) = sync_channel(PLACES_UP);
        let (up, held, held_bytes) = Default::default();
        Ok((attachment, Shelver { down, ring, untouched, up, asked, held, held_bytes }, answers))
    }

    /// For when a process gets no more notices.
    pub(super) fn take_back(&self, mut shelver: Shelver) {
        self.left.lock().push(std::mem::take(&mut shelver.up));
        self.free_left();
    }

    fn free_left(&self) {
        self.left.lock().retain(|places| places.iter().any(|place| Arc::strong_count(place) > 1));
    }
}

impl Shelver {
    /// The notice to write next in place of this one. It waits if the process is far behind.
    pub(super) fn shelve(&mut self, notice: Notice, ring: &Producer) -> Result<Notice, Closed> {
        while let Some((bytes, before)) = self.held.front() {
            let deadline = (self.held_bytes < HELD_BYTES).then(Instant::now);
            if !ring.is_read(before + 1, deadline)? {
                break;
            }
            self.held_bytes -= bytes.len();
            self.held.pop_front();
        }
        Ok(match notice {
            Notice::Store(transfer, bytes) if bytes.len() > Slab::SMALL => {
                let Some(offset) = self.down.offset_of(&bytes) else {
                    return Ok(Notice::Store(transfer, bytes));
                };
                let len = bytes.len();
                self.held_bytes += len;
                self.held.push_back((bytes, ring.position()));
                Notice::StoreFrom(transfer, Shelved { offset, len })
            }
            Notice::Fetch(gpu, transfer, len) if len as usize > Slab::SMALL => {
                let Some(place) = self.free_place() else { return Ok(notice) };
                let shelved = Shelved { offset: place.offset(), len: len as usize };
                let piece = Request::Piece(gpu, Bulk::lent(place, 0..shelved.len));
                self.asked.try_send(piece).map_err(|_| Closed)?;
                Notice::FetchTo(transfer, shelved)
            }
            _ => notice,
        })
    }

    fn free_place(&mut self) -> Option<Arc<Place>> {
        let free = self.up.iter_mut().position(|place| Arc::get_mut(place).is_some());
        if free.is_none() {
            self.up.push(Arc::new(self.untouched.pop()?.touched()));
        }
        Some(self.up[free.unwrap_or(self.up.len() - 1)].clone())
    }
}

impl Drop for Shelver {
    /// The process must be able to tell that what it reads is no longer held.
    fn drop(&mut self) {
        self.ring.close();
    }
}
