//! A server's [stores](evenbeat_core::store) as files: a folder for each client, and in it one for each
//! store.
//!
//! `folder` is one store's files and its lock, `root` lists and removes stores, `remote` lets a client
//! do that for its own, and `workspace` is the shared memory that holds a session's code.

mod folder;
pub mod remote;
mod root;
mod workspace;

pub use self::folder::Folder;
pub use self::root::{Listed, Root, Which, lasting_key};
pub(crate) use self::workspace::SharedWorkspace;
