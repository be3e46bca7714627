//! What the client's threads use of the rest of their crate, and of the system.

use std::io;
use std::os::fd::BorrowedFd;

use evenbeat_loom::{Consumer, PoolReader, PoolWriter, Pools, Producer, ends};

use super::sync::{Offer, UnixStream};

pub fn spawn(_: &str, work: impl FnOnce() + 'static) -> io::Result<()> {
    loom::thread::spawn(work);
    Ok(())
}

pub struct Attachment {
    pub producer: Producer,
    pub consumer: Consumer,
    pub socket: UnixStream,
}

impl Attachment {
    /// The rings are small. Unless the socket says otherwise, the greeting fills that of notices.
    pub fn offer_with(
        socket: UnixStream,
        _: usize,
        pools: Option<[BorrowedFd<'_>; 2]>,
    ) -> io::Result<Self> {
        let [up, down] = pools.unwrap();
        let pools = Pools { up: PoolWriter::open(up)?, down: PoolReader::open(down)? };
        let (producer, notices) =
            socket.room_for_notices.map_or_else(|| ends(1, 48), |count| ends(count, 16));
        let (requests, consumer) = ends(2, 32);
        *socket.offered.lock().unwrap() = Some(Offer { requests, notices, pools });
        Ok(Self { producer, consumer, socket })
    }
}
