//! The state machines of evenbeat, with no sockets, threads or clocks.
//!
//! Everything here is handed its input and the time, and is polled for output, so the same code
//! runs under real threads and under virtual time. A [`client::Client`] and a [`worker::Worker`]
//! are the two ends of a session, and a [`flow::Sender`] and [`flow::Receiver`] on each
//! connection carry records between them.

#![forbid(unsafe_code)]

pub mod arena;
pub mod bulk;
pub mod cached_graph;
pub mod client;
pub mod codec;
mod credit;
pub mod device;
pub mod ending;
pub mod failure;
pub mod flow;
mod gpu_op;
pub mod graph;
pub mod keys;
pub mod length;
pub mod limits;
pub mod link;
mod message;
pub mod order;
pub mod params;
pub mod program;
pub mod protection;
pub mod record;
pub mod restart;
pub mod schedule;
pub mod self_test;
pub mod worker;
