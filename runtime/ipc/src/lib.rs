//! Message rings in memory that two processes share.
//!
//! A ring has one [`Producer`] and one [`Consumer`]. Its memory is an anonymous file, which one
//! process makes with [`ring`] and hands to the other over a Unix socket. That socket stays open,
//! and its closing is how each process learns that the other has gone. Bulk data goes beside the
//! rings, on a [`Shelf`].

mod bell;
mod mapping;
mod ring;
mod shelf;
mod socket;
mod stow;
pub mod sync;
pub mod ulimit;

pub use ring::{Closed, Closer, Consumer, Producer, ring};
pub use shelf::{Place, Shelf};
pub use socket::{
    Attachment, Listener, SESSION_VARIABLE, Shelves, receive_files, send_files, wait_for_close,
};
pub use stow::stow;
