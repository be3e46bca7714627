//! Whole sessions under virtual time: the shipped state machines, joined in memory to simulated
//! GPUs, with an observer on every wire and every bus.
//!
//! It is a harness: a broken rule or a hang is a panic.

#![forbid(unsafe_code)]
#![allow(missing_docs)]

pub mod bus;
pub mod monitor;
pub mod node;
pub mod nonces;
pub mod process;
pub mod sim;
pub mod wire;
