//! Runs one end of a link on threads and sockets, from the session's start to its end.
//!
//! Every decision is the core's: [`evenbeat_core::wire`] says when a packet leaves, and
//! [`evenbeat_core::link`] when the link is cut, broken or over. This module sleeps, reads and writes
//! as they say. `run` starts two threads for each path, and `traffic` is their loops. Records come from
//! `rings` and go to them, so that no work which depends on the program is done here.

mod acks;
mod handle;
mod path_end;
pub(crate) mod rings;
mod run;
mod status;
mod traffic;

pub(crate) use self::handle::Link;
pub(crate) use self::path_end::{Connected, PathEnd, PathSink, PathSource};
pub use self::status::LinkStatus;
