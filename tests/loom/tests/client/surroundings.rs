//! What the client's threads use of the rest of their crate, and of the system.

use std::io;

use evenbeat_loom::{Consumer, Producer};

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

/// No model has a piece that is large enough for a shelf.
pub mod shelves {
    use std::io;
    use std::sync::mpsc::{Receiver, channel};

    use evenbeat_core::device::GpuId;
    use evenbeat_core::params::Connection;
    use evenbeat_core::program::{Notice, Request};
    use evenbeat_loom::{Closed, Producer, ends};

    use super::Attachment;
    use crate::pool::Pool;
    use crate::sync::UnixStream;

    pub type Records = Pool<Vec<u8>>;
    pub type Asked = Receiver<Request>;
    pub struct Shelves;
    pub struct Shelver;

    impl Shelves {
        pub fn records(&self, _: GpuId, _: Connection) -> Records {
            Pool::new([vec![0; 1024]])
        }

        /// The greeting fills its ring.
        pub fn offer(&self, socket: UnixStream) -> io::Result<(Attachment, Shelver, Asked)> {
            let (producer, notices) = ends(1, 48);
            let (requests, consumer) = ends(2, 32);
            *socket.offered.lock().unwrap() = Some((requests, notices));
            Ok((Attachment { producer, consumer, socket }, Shelver, channel().1))
        }

        pub fn take_back(&self, _: Shelver) {}
    }

    impl Shelver {
        pub fn shelve(&mut self, notice: Notice, _: &Producer) -> Result<Notice, Closed> {
            Ok(notice)
        }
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
        fn sent(&mut self);
    }

    pub trait Sink {
        fn room(&mut self) -> &mut [u8];
        fn accept(&mut self, arrival: Arrival, len: usize) -> Result<(), Failure>;
    }
}
