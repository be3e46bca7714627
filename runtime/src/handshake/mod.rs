//! What is said inside TLS, before a connection switches to packets.
//!
//! ```text
//! the first:    Hello::Open ->  <- Offer  Terms, Keep ->  <- SessionId, the workers' shares, the stores' salts
//!               their keys, a share ->  <- the GPUs, any longer tick, summaries [route]  <- ()  Start ->
//! after a cut:  Hello::Resume ->  <- ResumeAnswer                              [route]         Start ->
//! each other:   Hello::Join ->  <- ()                       (just after the route)
//! ```
//!
//! With `Hello::OpenAttested`, the server's evidence comes between the `SessionId` and the shares. A client that
//! waits for GPUs first repeats `Hello::Wait ->  <- Place` until its turn has come.
//!
//! The server may give a reason for refusing in place of any answer. Packets start with the byte after
//! the TLS record that ends a direction's last message.
//!
//! `messages` defines what is said, and a [`TlsChannel`] says it and exports secrets. The server takes a
//! connection through TLS itself as a [`PendingTls`]. `route` chooses the transport and the first rates,
//! with the `trains` that measure the link.

#[cfg(test)]
mod attestation_tests;
mod channel;
mod error;
mod messages;
mod pending;
pub(crate) mod route;
#[cfg(test)]
mod tests;
mod trains;

pub(crate) use self::channel::{Bond, ClientKeys, OPEN_TIME, TlsChannel};
pub use self::error::{HandshakeError, HandshakeFault};
pub(crate) use self::messages::{
    Attempt, Hello, Keep, Offer, Place, QUEUE_SILENCE, ResumeAnswer, SessionId, Start, Terms,
    VERSION,
};
pub(crate) use self::pending::{PendingTls, TlsProgress};
