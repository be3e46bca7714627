//! The client's end of the models: its shipped files, and one handle for each of its threads.

#[path = "../../../../runtime/src/client/buffers.rs"]
mod buffers;
#[path = "../client/files.rs"]
mod files;
#[path = "../../../../runtime/src/client/process.rs"]
mod process;
#[path = "../../../../runtime/src/client/receive_pool.rs"]
mod receive_pool;
#[path = "../../../../runtime/src/client/shared.rs"]
mod shared;
#[path = "../client/surroundings.rs"]
pub mod surroundings;
#[path = "../client/sync.rs"]
pub mod sync;

use evenbeat_core::bulk::{Bulk, Slab};
use evenbeat_core::device::GpuId;
use evenbeat_core::params::Connection;
use evenbeat_core::program::{Notice, Request};
use evenbeat_loom::{Consumer, Producer};

use self::buffers::{PendingUploads, ProcessBuffers, SessionBuffers};
use self::receive_pool::ReceivePool;
use self::sync::{Offer, UnixStream};

pub const GPU: GpuId = GpuId(0);
/// Large enough to travel in a shared buffer. Loom watches memory in pages of this size.
pub const PIECE: usize = 2 * Slab::SMALL;

pub struct Client {
    pub requests: Requests,
    pub notices: Notices,
    pub session: Session,
}

pub struct Session(SessionBuffers);

/// What the thread that reads a process's requests has.
pub struct Requests(Consumer, PendingUploads);

/// What the thread that writes its notices has.
pub struct Notices(Producer, ProcessBuffers);

/// What the thread that receives a connection's records has.
pub struct Receiver(ReceivePool);

impl Client {
    /// A client with so many buffers for records, and what it offers a process.
    pub fn new(buffers: usize) -> (Self, Receiver, Offer) {
        let session = SessionBuffers::with_sizes(&[vec![PIECE; buffers]], 1).unwrap();
        let receiver = Receiver(session.receive_pool(GPU, Connection::Commands));
        let socket = UnixStream::with_room_for_notices(2);
        let (rings, buffers, pending) = session.offer(socket.clone()).unwrap();
        let offer = socket.offered.lock().unwrap().take().unwrap();
        let requests = Requests(rings.consumer, pending);
        let notices = Notices(rings.producer, buffers);
        (Self { requests, notices, session: Session(session) }, receiver, offer)
    }

    /// Lets go of the process's buffers. It gives back the rings, since dropping those closes them
    /// too.
    pub fn detach(self) -> (Requests, Producer) {
        let Notices(ring, buffers) = self.notices;
        self.session.0.take_back(buffers);
        (self.requests, ring)
    }
}

impl Requests {
    pub fn next(&mut self) -> Request {
        process::read_request(&mut self.0, &mut Slab::default(), &self.1).unwrap()
    }
}

impl Notices {
    pub fn write(&mut self, notice: Notice) {
        process::write_notice(&mut self.0, &mut self.1, notice).unwrap();
    }
}

impl Receiver {
    /// Receives a record whose content is `len` copies of a byte.
    pub fn receive(&mut self, byte: u8, len: usize) -> Bulk {
        self.0.copy(&vec![byte; len])
    }
}
