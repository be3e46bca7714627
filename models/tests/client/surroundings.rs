//! What the client's threads use of the rest of their crate, and of the system.

use std::io;

use evenbeat_models::{Consumer, Producer, ends};

use crate::sync::UnixStream;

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
    /// The greeting fills its ring.
    pub fn offer(socket: UnixStream, _: usize) -> io::Result<Self> {
        let ((producer, notices), (requests, consumer)) = (ends(1, 48), ends(2, 32));
        *socket.offered.lock().unwrap() = Some((requests, notices));
        Ok(Self { producer, consumer, socket })
    }
}

pub mod link {
    use std::time::Instant;

    use evenbeat_core::failure::Failure;
    use evenbeat_core::flow::Arrival;
    use evenbeat_core::record::Header;

    pub trait Source {
        fn wait(&mut self, deadline: Instant);
        fn next(&mut self, deadline: Instant) -> (Header, &mut [u8]);
    }

    pub trait Sink {
        fn room(&mut self) -> &mut [u8];
        fn accept(&mut self, arrival: Arrival, len: usize) -> Result<(), Failure>;
    }
}
