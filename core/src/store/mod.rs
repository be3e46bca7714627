//! What a server holds for a client: through restarts of its workers, and between sessions.
//!
//! The client names each object by a keyed hash, and decides where it lies. An [`Entry`] records
//! both. During a session the server holds the entries, and the code, in a [`Workspace`]. Kept uploads
//! lie at the top of the arena.
//!
//! On disk a *store* is a manifest and some *packs*. A pack holds what one session added, padded and
//! sealed under a key of its own, and never changes. The server reads all of a store before a session,
//! and writes after it. Nothing that decides those reads and writes is told which objects were used.
//! `docs/store.md` has the format.
//!
//! | file | job |
//! | --- | --- |
//! | `version` | opens a store, and writes its next version. Start reading here. |
//! | `manifest` | the manifest's format |
//! | `padding` | the sizes that a pack can have, and what the choice of one leaks |
//! | `keys` | the client's secret, and the keys that it gives a server |
//! | `code` | moves code between packs and the workspace, on the CPU |
//! | `uploads` | moves kept uploads between packs and the arena, on the GPU |
//! | `entry`, `workspace`, `name` | the types that the client and the worker share |

mod code;
mod entry;
mod keys;
mod manifest;
mod name;
mod padding;
mod uploads;
mod version;
mod workspace;

pub use self::code::CodeStore;
pub use self::entry::{Digest, ENTRY_BYTES, Entry, Kind, Place};
pub use self::keys::{Access, Salt, StoreKeys, StoreSecret};
pub use self::manifest::{MANIFEST, salt_of};
pub use self::name::{BadName, KeepName};
pub use self::padding::{BLOCK_BYTES, Growth};
pub use self::uploads::{Area, Staging, UploadStore};
pub use self::version::{Disk, SaveError, State, Summary};
pub use self::workspace::{Space, Workspace};
