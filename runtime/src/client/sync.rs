//! What the client's threads wait on. `models` builds them on loom's primitives in their place.

pub(super) use std::os::unix::net::UnixStream;
pub(super) use std::sync::atomic::AtomicBool;
pub(super) use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use std::time::{Duration, Instant};

use evenbeat_ipc::Consumer;
pub(super) use parking_lot::{Condvar, Mutex};

/// Stays awake a little for the next request. Waking this thread would cost a program more than
/// all the rest of a launch.
pub(super) fn linger(ring: &mut Consumer) {
    const PATIENCE: Duration = Duration::from_micros(50);
    let start = Instant::now();
    while matches!(ring.peek(Some(start)), Ok(None)) && start.elapsed() < PATIENCE {
        std::thread::yield_now();
    }
}
