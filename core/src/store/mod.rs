//! What a server holds for a client: through restarts of its workers, and between sessions.
//!
//! The client names each piece of content by a keyed hash, and decides where it lies. An [`Entry`]
//! records both. The server holds the bytes and the entries in a [`Workspace`].

mod entry;
mod workspace;

pub use self::entry::{Digest, ENTRY_BYTES, Entry, Place};
pub use self::workspace::{Space, Workspace};
