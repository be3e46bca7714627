//! What the client's threads wait on. `models` builds them on loom's primitives in their place.

pub(super) use std::os::unix::net::UnixStream;
pub(super) use std::sync::atomic::AtomicBool;
pub(super) use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

pub(super) use evenbeat_ipc::sync::doze;
pub(super) use parking_lot::{Condvar, Mutex};
