//! What is said inside TLS, before a connection switches to records.
//!
//! ```text
//! the first:    Hello::Open ->    <- SessionId             <- the GPUs   Start ->        records
//! after a cut:  Hello::Resume ->  <- ResumeAnswer                        ResumeStart ->  records
//! each other:                        Hello::Join ->  <- ()                               records
//! ```
//!
//! The server may give a reason for refusing in place of any answer. Records start with the byte after
//! the TLS record that ends a direction's last message.
//!
//! `messages` defines what is said, and a [`TlsChannel`] says it. The server takes a connection through
//! TLS itself as a [`PendingTls`]. At the end, a channel exports the secrets of a [`KeyedSocket`].

mod channel;
mod error;
mod messages;
mod pending;
#[cfg(test)]
mod tests;

pub(crate) use self::channel::{ClientKeys, KeyedSocket, OPEN_TIME, TlsChannel};
pub use self::error::{HandshakeError, HandshakeFault};
pub(crate) use self::messages::{
    Attempt, ConnectionId, FixedU64, Hello, ResumeAnswer, ResumeStart, SessionId, Start, VERSION,
    connection_ids,
};
pub(crate) use self::pending::{PendingTls, TlsProgress};
