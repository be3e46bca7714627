//! The layout of a record: a sealed header, and then a sealed body.
//!
//! ```text
//! | header: 32 bytes | MAC: 16 | body: content, and then any padding | MAC: 16 |
//! ```
//!
//! With its header in the clear, the same layout passes between the server's main process and a worker.
//! [`protection`](crate::protection) seals and opens records, and [`flow`](crate::flow) delivers them.

mod header;
mod queue;

pub(crate) use self::header::COPY_ALIGNMENT;
pub use self::header::{HEAD_BYTES, Header, OVERHEAD_BYTES};
pub use self::queue::{NoSuchQueue, QueueId, QueueSet};
