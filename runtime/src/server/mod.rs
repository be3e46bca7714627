//! The server's main process. It owns the sockets and the clock, and never loads a driver.
//!
//! A connection passes through these parts in turn:
//!
//! | part | thread | job |
//! | --- | --- | --- |
//! | `acceptor` | one for all | Takes it through TLS, until the client has proved its key. |
//! | `service` | one for each connection | Reads what the client wants, and checks it. |
//! | `queue` | the same | Answers a client for as long as it waits for GPUs. |
//! | `leases` | | Gives a new session its GPUs, or finds the session that the connection belongs to. |
//! | `handoff` | | Passes a session's later connections to that session's thread. |
//! | `session` | that of the session's first connection | Starts the workers, and runs the link. |
//!
//! `workers` starts a session's workers and replaces them after a fault, `process` is its hold on one
//! of them, and `ends` moves records between the link and their rings. `stores` opens a session's
//! stores in its handshake, and writes them after its end. `figures` counts for the operator.

mod acceptor;
mod config;
mod ends;
mod error;
mod figures;
mod handoff;
mod leases;
mod process;
mod queue;
mod service;
mod session;
mod stores;
mod workers;

pub use self::config::{Config, GpuSummary};
pub use self::figures::Figures;
pub use self::leases::{DEFAULT_QUEUE, LONGEST_QUEUE};
pub use self::service::{Monitor, Server};
