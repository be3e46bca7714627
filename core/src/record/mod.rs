//! The layout of a record: a header, and then a body.
//!
//! ```text
//! | header: 32 bytes | content | MAC: 16, if the GPU seals or opens it | unused |
//! ```
//!
//! Records lie like this in the rings at each end. [`wire`](crate::wire) carries those with content
//! from one end to the other, without their unused bytes.

mod body;
mod header;
mod queue;

pub use self::body::BodyCipher;
pub(crate) use self::header::COPY_ALIGNMENT;
pub use self::header::{HEAD_BYTES, Header, OVERHEAD_BYTES};
pub use self::queue::{NoSuchQueue, QueueId, QueueSet};
