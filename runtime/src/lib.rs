//! The threads, clocks and sockets that run [`evenbeat_core`] in real time.
//!
//! The core decides what is sent and when. This crate sleeps, reads, writes and starts processes as
//! the core says, so it holds no rule of pacing and no timeout of a running link.
//!
//! ```text
//!            client machine                              server machine
//! program <-> client::Session  <==== link ====>  server::Server <-> worker::run <-> GPU
//!      shared memory          packets, UDP or TCP           shared memory
//! ```
//!
//! # The programs
//!
//! | module | what it runs |
//! | --- | --- |
//! | [`client`] | The client's end of a session: its links, and threads for each attached process. |
//! | [`server`] | The server's main process: it admits clients, leases GPUs and starts workers. |
//! | [`worker`] | The process that owns one GPU. It may crash without the wire showing it. |
//! | [`relay`] | A forwarder with no key, which sees what an observer of the wire sees. |
//! | [`tunnel`] | Connections through a command's standard streams, as for `--ssh` with no open port. |
//! | [`probe`] | A measurement of the network between a client and a server. |
//!
//! # What they share
//!
//! | module | job |
//! | --- | --- |
//! | `handshake`, `tls`, [`identity`] | Prove both ends' keys, agree on the parameters, and find a route, and derive the secrets. |
//! | [`attestation`] | Has a server prove what it runs, before it is given any key. |
//! | `agreement` | Gives the client and each worker keys that the server's main process does not have. |
//! | `link` | Two threads for each path, one to send and one to receive. Both ends run the same ones. |
//! | `clock`, [`cores`] | The session's time, and cores on which the program cannot delay those threads. |
//! | `cipher` | AES-256-GCM and HKDF, for the core's [`Cipher`](evenbeat_core::keys::Cipher). |
//! | `datagram`, `stamps` | UDP sockets, proofs of address, and the kernel's times of arrival. |
//! | [`store`] | The files in which a server keeps code and uploads between sessions. |
//! | `net`, `overload` | Sockets with deadlines, and whom to drop when there are too many. |
//!
//! # Where to start
//!
//! `link/traffic.rs` is the loop that sends and the loop that receives. Then follow
//! [`client::Session::connect`] and [`server::Server::run`], which meet in `handshake`.

#![deny(unsafe_code)]

mod agreement;
mod atomic_write;
pub mod attestation;
mod cipher;
pub mod client;
mod clock;
pub mod cores;
mod datagram;
mod handshake;
pub mod identity;
mod lateness;
mod link;
mod net;
mod overload;
pub mod probe;
pub mod relay;
mod schedule;
pub mod server;
mod stamps;
pub mod store;
mod text;
mod tls;
pub mod tunnel;
pub mod worker;

pub use atomic_write::{create_whole, replace_whole};
pub use cipher::{HostCipher, random};
pub use clock::oversleeps;
pub use handshake::{HandshakeError, HandshakeFault};
pub use lateness::take_lateness;
pub use link::LinkStatus;
pub use schedule::{LoadScheduleError, load_schedule, preset_named};
pub use text::read_trusted_text;

/// Starts a named thread that nobody joins.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}
