//! The shipped synchronisation code, checked by loom.
//!
//! Code that synchronises takes its primitives from a small module named `sync`. This crate
//! compiles those same files beside a [`sync`] of its own, so nothing that ships has a second
//! configuration. The library is `ipc` built in that way, and the tests add the guest's channel and
//! the client.

mod mapping;
#[path = "../../../runtime/ipc/src/notifier.rs"]
mod notifier;
#[path = "../../../runtime/ipc/src/pool.rs"]
mod pool;
#[path = "../../../runtime/ipc/src/ring/mod.rs"]
mod ring;
pub mod sync;
#[path = "../../../runtime/ipc/src/view.rs"]
mod view;

use std::env;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use evenbeat_core::codec;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::mapping::allow_races_in_pools;
pub use self::pool::{BufferPool, IncomingBuffer, OutgoingBuffer, PoolReader, PoolWriter};
pub use self::ring::{Closed, Closer, Consumer, Producer, ring};
pub use self::view::{SharedBytes, SharedBytesMut};

/// A program's view of its client's pools, as in `ipc`.
pub struct Pools {
    /// It writes uploads here.
    pub up: PoolWriter,
    /// It reads downloads from here.
    pub down: PoolReader,
}

/// Stands in for `ipc`'s, in a model that has no socket to watch.
pub fn wait_for_close<Socket>(_: &Socket) {
    unreachable!("a model closes the channel itself");
}

/// Names a flaw that a test of the checks has planted.
const FLAW: &str = "EVENBEAT_MODEL_FLAW";

/// Runs a model in every order that needs at most this many preemptions. `LOOM_MAX_PREEMPTIONS`
/// overrides the number.
pub fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    let runs = Arc::new(AtomicUsize::new(0));
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    let counted = runs.clone();
    let model = Arc::new(model);
    builder.check(move || {
        counted.fetch_add(1, Ordering::Relaxed);
        mapping::reset();
        model();
    });
    println!("{runs:?} orders");
}

/// The flaw that this process is to have, if any.
pub fn flaw() -> Option<String> {
    env::var(FLAW).ok()
}

/// Runs another test of this program with a flaw, and demands that it fail with these words. It
/// gets a process of its own, since a model that fails may abort.
pub fn assert_caught(test: &str, flaw: &str, words: &str) {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", test]).env(FLAW, flaw).env("RUST_BACKTRACE", "0");
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains(words), "{test}, with {flaw}: {said}");
}

/// Both ends of a ring that holds `count` messages of `len` bytes.
pub fn ends(count: usize, len: usize) -> (Producer, Consumer) {
    let file = ring(count, len).unwrap();
    (Producer::open(&file).unwrap(), Consumer::open(&file).unwrap())
}

/// Writes a message, which is lost if the ring has been closed.
pub fn send(ring: &mut Producer, message: &impl Serialize) {
    let bytes = codec::encode(message);
    if let Ok(room) = ring.reserve(bytes.len(), None) {
        room.unwrap().copy_from(&bytes[..]);
        ring.commit(bytes.len());
    }
}

/// Waits for a message.
pub fn receive<T: DeserializeOwned>(ring: &mut Consumer) -> T {
    let message = codec::decode(&ring.peek(None).unwrap().unwrap().to_vec());
    ring.pop();
    message.unwrap()
}
