//! The host's side of memory that kernels may be given: pinned, managed and registered.
//!
//! Such memory has one address on the host and on every GPU. `docs/host-memory.md` describes what a
//! program sees. This module has the tools, and [`coherence`](crate::coherence) uses them:
//!
//! - [`blocks`] is the table of this memory, and of where each GPU has it.
//! - [`pointer_search`] finds out when a GPU is about to need a block.
//! - [`tracker`] says which pages the host has written.
//! - [`exclusion`] keeps the program's threads from seeing half of a change.
//! - [`sharers`] finds the other processes whose threads could.

mod blocks;
mod exclusion;
mod pointer_search;
mod sharers;
mod state;
mod stop;
mod threads;
mod tracker;

pub(crate) use self::blocks::{Block, Origin, PoolKind};
pub(crate) use self::exclusion::Exclusion;
pub(crate) use self::pointer_search::{PointerSearch, explain_fault};
pub(crate) use self::state::HostState;
pub(crate) use self::tracker::{Look, Tracker};
