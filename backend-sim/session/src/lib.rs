//! Whole sessions under virtual time: the shipped state machines, joined in memory to simulated
//! GPUs, with an observer on every wire and every bus.
//!
//! A [`sim::SimSession`] has one thread and a clock that jumps from event to event, so a run is quick and
//! repeats exactly. Every rule that it follows is [`evenbeat_core`]'s. This crate only stands in for what
//! the runtime has around the core: threads, sockets and shared memory. The virtual-time tests use it,
//! and so does `evenbeat audit` when it attacks a simulated session.
//!
//! ```text
//! Process <-> core's Client <-> Wire (one each way) <-> core's Worker <-> Bus <-> simulated GPU
//!                               one SimLink a server    \________ one SimNode for each GPU _______/
//! ```
//!
//! | module | stands in for | lets a test |
//! | --- | --- | --- |
//! | [`sim`] | the clock | run until something holds, cut a link, and compare traces |
//! | [`process`] | the program | make requests, and check their results |
//! | [`threads`], [`records`] | a path's sending and receiving threads, and their rings | make them slow, or suspend them |
//! | [`wire`], [`network`] | the network, one way | read every packet, and lose, delay or tamper with any |
//! | [`link`] | the threads that close and resume a link | choose what an attempt to resume meets |
//! | [`bare`] | the client and the GPUs | run a link alone, for long or at a high rate |
//! | [`node`] | the server's share of one GPU | stall or kill its worker |
//! | [`cpu`], [`rings`] | the worker's thread, its copy threads and its shared memory | make them slow, and read what waits |
//! | [`bus`], [`monitor`] | an observer of the driver | read every call, and check rules on them |
//! | [`store`] | a server's disk, and the stores' part of the handshake | run sessions one after another, and read or harm what they store |
//! | [`nonces`] | | fail if any key and nonce are used twice |
//!
//! Start with [`sim::SimSession`], whose `step` is the whole loop. This is a harness: a broken rule or a hang
//! is a panic.

#![forbid(unsafe_code)]
#![allow(missing_docs)]

pub mod bare;
pub mod bus;
mod calls;
pub mod cpu;
pub mod link;
pub mod monitor;
pub mod network;
pub mod node;
pub mod nonces;
pub mod process;
pub mod records;
pub mod rings;
mod server;
pub mod sim;
pub mod store;
pub mod threads;
pub mod wire;
