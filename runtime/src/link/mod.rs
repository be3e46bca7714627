//! Runs one end of a link on threads and sockets, from the session's start to its end.
//!
//! Every decision is the core's: [`evenbeat_core::flow`] says when a record leaves, and
//! [`evenbeat_core::link`] when the link is cut, broken or over. This module sleeps, reads and writes
//! as they say. `run` starts two threads for each connection, and `traffic` is their loops.

mod acks;
mod connection;
mod endpoints;
mod handle;
mod run;
mod traffic;

pub(crate) use self::connection::ConnectionEnd;
pub(crate) use self::endpoints::{Sink, Source};
pub(crate) use self::handle::Link;
