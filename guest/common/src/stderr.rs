//! Messages to the user, for what an error code cannot say.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};

/// The different messages that a process prints. Any more are dropped.
const MESSAGES: usize = 1024;

/// Prints a line on stderr, the first time only. It takes no lock, so a forked child may call it.
pub fn print_once(text: &str) {
    static SEEN: [AtomicU64; MESSAGES] = [const { AtomicU64::new(0) }; MESSAGES];
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(text) | 1;
    for slot in &SEEN {
        match slot.compare_exchange(0, hash, Ordering::Relaxed, Ordering::Relaxed) {
            Ok(_) => return drop(RawStderr.write_all(format!("evenbeat: {text}\n").as_bytes())),
            Err(seen) if seen == hash => return,
            Err(_) => {}
        }
    }
}

/// Unlike `std`'s, it has no lock.
struct RawStderr;

impl Write for RawStderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // SAFETY: the bytes are readable.
        let written = unsafe { libc::write(2, bytes.as_ptr().cast(), bytes.len()) };
        usize::try_from(written).map_err(|_| io::Error::last_os_error())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
