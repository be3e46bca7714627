//! The state machines of evenbeat, with no sockets, threads or clocks.
//!
//! Everything here is handed its input and the time, and is polled for output, so the same code
//! runs under real threads and under virtual time.

#![forbid(unsafe_code)]

pub mod codec;
pub mod device;
pub mod failure;
pub mod limits;
pub mod order;
pub mod program;
pub mod self_test;
