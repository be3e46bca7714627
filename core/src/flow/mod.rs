//! Delivers the records of one [`Flow`](crate::params::Flow): in order, on time, and across cuts.
//!
//! A [`Sender`] is made of three parts, each with one job:
//!
//! | part | decides |
//! | --- | --- |
//! | `pacer` | *when* each record is filled, sealed and sent |
//! | `retransmit` | whether it may hold new content, or must repeat content that was lost |
//! | [`Sealer`](crate::protection::Sealer) | its keys and nonces |
//!
//! Whoever drives a sender, a thread or a simulation, calls [`Sender::poll`] with the time and does
//! what the [`SendStep`] says. A [`Receiver`] opens what arrives, and counts it.
//!
//! A flow outlives its connection. When it resumes on a new one it takes new keys for what CPUs seal,
//! while the GPU's key and counter go on. It leaves out the ticks that it missed,
//! and repeats the lost content in its first records. [`link`](crate::link) decides when
//! a connection counts as lost.

mod pacer;
mod receiver;
mod retransmit;
mod sender;

pub use self::pacer::{RecordTimes, SendStep, Wait};
pub use self::receiver::{Arrival, Feedback, Receiver};
pub use self::sender::{EndSignal, Sender};
