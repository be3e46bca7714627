//! Threads, clocks and sockets around the core: the client, the server, its worker and the relay.

#![deny(unsafe_code)]

mod cipher;
pub mod client;
mod clock;
pub mod cores;
mod crowd;
mod handshake;
pub mod identity;
mod lateness;
mod link;
mod net;
pub mod probe;
pub mod relay;
mod schedule;
pub mod server;
mod text;
mod tls;
mod whole;
pub mod worker;

pub use cipher::{HostCipher, random};
pub use clock::oversleeps;
pub use handshake::HandshakeError;
pub use lateness::take_lateness;
pub use schedule::{LoadScheduleError, load_schedule, preset_named};
pub use text::read_trusted_text;
pub use whole::{create_whole, replace_whole};

/// Starts a named thread that nobody joins.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}
