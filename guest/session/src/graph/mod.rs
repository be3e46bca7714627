//! Running graphs.
//!
//! A graph's nodes hold [`Work`](crate::Work). [`Instances`] cuts a copy of a graph into tasks. A
//! task that one GPU can do alone becomes a *cached graph*, which the server keeps, so that
//! [`Replays`] can launch all of it with one command. Other tasks are enqueued node by node.

mod branches;
mod instance;
mod memory;
mod replay;

pub(crate) use self::branches::Branches;
pub use self::instance::{Instance, Instances};
pub use self::memory::{GraphMemory, GraphMemoryUsage};
pub use self::replay::Replays;
