//! Keeps memory coherent that both the host and a GPU's kernels touch.
//!
//! A remote GPU cannot reach host memory, so it works on a copy. Each shared block has a
//! [`mirror`]: that copy, and on each side a *shadow* that holds what the two sides last agreed on.
//! Each side finds its own changes by comparing with its shadow, and only those travel, as
//! [`patches`].
//!
//! - A [`push`] sends the host's [`changes`], before GPU work that could read them.
//! - A [`pull`] has the GPU scan for its changes after a wait, fetches them, and [`publish`]es
//!   them.
//!
//! Each takes what memory held at one moment and shows it all at once, which keeps the order of
//! writes. A byte that both sides have changed fails the process.
//!
//! Pushes and pulls go in one order through streams of their own, which wait for none of the
//! program's. A pull is a second round trip, so a [`probe`] in the program's own stream spares most
//! waits from it. While kernels run for long, an [`exchange`] pushes and pulls unasked. A push
//! that would find another process's writes too is costly, so launches share one, at [`holds`].
//!
//! Start with [`triggers`], which has the calls that a launch makes, and then [`state`]. A block
//! gets its mirror in [`sharing`]. The same scans find writes to read-only memory, for [`guards`].

mod changes;
mod download;
mod event_probes;
mod exchange;
mod guards;
mod holds;
mod mirror;
mod patches;
mod probe;
mod publish;
mod pull;
mod push;
mod set;
mod sharing;
mod state;
mod tables;
mod triggers;
mod workspace;

pub(crate) use self::event_probes::EventProbes;
pub(crate) use self::set::CoherenceSet;
pub(crate) use self::sharing::Contents;
pub(crate) use self::triggers::Writes;
