//! Living within the process's resource limits, and naming the one that was in the way.

use std::io;
use std::sync::{Mutex, PoisonError};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Each limit with its flag for `ulimit`, the unit that bash gives it, and the words that show a
/// process to have met it.
const LIMITS: [(Resource, char, u64, &[&str]); 7] = [
    (Resource::Nofile, 'n', 1, &["(os error 24)"]),
    (Resource::Fsize, 'f', 1024, &["(os error 27)", "SIGXFSZ"]),
    (Resource::Nproc, 'u', 1, &["(os error 11)", WORKER_GAVE_UP]),
    (Resource::As, 'v', 1024, OUT_OF_MEMORY),
    (Resource::Data, 'd', 1024, OUT_OF_MEMORY),
    (Resource::Stack, 's', 1024, &["(SIGSEGV)"]),
    (Resource::Cpu, 't', 1, &["SIGXCPU", "SIGKILL"]),
];
/// A signal in brackets is an exit status, and not advice that names it.
/// A thread's stack that cannot be had is error 11, and Rust aborts if an allocation fails.
const OUT_OF_MEMORY: &[&str] = &["memory", "(os error 11)", "SIGABRT", "(SIGSEGV)", WORKER_GAVE_UP];
/// All that is heard from a worker that cannot start its threads.
const WORKER_GAVE_UP: &str = "died: exit status: 1";

/// Makes a file of evenbeat's own, of up to `len` bytes. The limit on a file's size holds for
/// shared memory too. A soft one is lifted meanwhile, and a hard one is an error and not a signal.
pub fn with_file_size<T>(len: u64, make: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    static LIFTING: Mutex<()> = Mutex::new(());
    let _turn = LIFTING.lock().unwrap_or_else(PoisonError::into_inner);
    let limit = getrlimit(Resource::Fsize);
    if limit.current.is_none_or(|most| len <= most) {
        return make();
    }
    if let Some(most) = limit.maximum.filter(|&most| len > most) {
        let why = format!(
            "a session needs a file of {} KiB, and `ulimit -f` allows {} KiB; \
             a soft limit (`ulimit -S -f`) holds for the program alone",
            len.div_ceil(1024),
            most / 1024
        );
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
    }
    setrlimit(Resource::Fsize, Rlimit { current: Some(len), ..limit })?;
    let made = make();
    setrlimit(Resource::Fsize, limit)?;
    made
}

/// A session of many GPUs has more connections and rings than the usual soft limit allows. Only for
/// a process that starts no program of the user's.
pub fn allow_all_descriptors() {
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

/// Adds to an error's words the limits of this process that could have caused it. They are words by
/// now, since they may have come from a child.
pub fn blame(error: impl ToString) -> String {
    let error = error.to_string();
    let suspect = |(resource, flag, unit, signs): (_, _, u64, &[&str])| {
        let is_met = signs.iter().any(|sign| error.contains(sign)) && !error.contains("`ulimit");
        let most = getrlimit(resource).current.filter(|_| is_met)?;
        Some(format!("`ulimit -{flag} {}`", most / unit))
    };
    let suspects: Vec<_> = LIMITS.into_iter().filter_map(suspect).collect();
    if suspects.is_empty() { error } else { format!("{error}, under {}", suspects.join(" and ")) }
}
