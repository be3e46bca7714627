//! Message rings and buffer pools in memory that two processes share.
//!
//! evenbeat uses them between a program and its client, and between a server and its workers.
//!
//! # The parts
//!
//! - A [`ring()`] is a queue of messages with one [`Producer`] and one [`Consumer`]. Its memory is
//!   an anonymous file. An end that has to wait sleeps on a futex in that file.
//! - A [`BufferPool`] holds bulk data beside the rings, so that a message only has to say where the
//!   data lies. The other process sees it through a [`PoolReader`] or a [`PoolWriter`].
//! - An [`Attachment`] is a pair of rings and the Unix socket that their files were sent over. The
//!   socket stays open, and its closing is how each process learns that the other has gone.
//! - [`sync`] has the primitives that all this is built on, and [`ulimit`] deals with the resource
//!   limits that shared memory can run into.
//!
//! Start reading in `ring.rs`, and then `view.rs`.
//!
//! # The other process can write at any time
//!
//! It may be a user's program with a wild pointer. So:
//!
//! - Memory that it can write is handed out only as [`SharedBytes`] or [`SharedBytesMut`], which
//!   are not references. Copy a message out first, and then parse the copy. A slice of one takes
//!   `unsafe`. The runtime makes those only where a socket or a cipher must work in place.
//! - Each counter and length in a ring is read once and checked. An impossible one closes the ring.
//! - A process can always wake its own threads by closing a ring, whatever the ring's memory holds.
//!
//! A process that spoils a ring can still garble or stall its own messages, just as it could by
//! sending nonsense or nothing.

mod mapping;
mod nontemporal;
mod notifier;
mod pool;
mod ring;
mod socket;
pub mod sync;
pub mod ulimit;
mod view;

pub use nontemporal::copy_nontemporal;
pub use pool::{BufferPool, IncomingBuffer, OutgoingBuffer, PoolReader, PoolWriter};
pub use ring::{Closed, Closer, Consumer, Producer, ring};
pub use socket::{
    Attachment, Listener, Pools, SESSION_VARIABLE, connect, receive_files, send_files,
    wait_for_close,
};
pub use view::{SharedBytes, SharedBytesMut};
