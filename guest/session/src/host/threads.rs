//! The program's other threads and those of its sharers, as Linux lists them.

use std::fs;
use std::io::{Cursor, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::os::thread;

/// Our own threads have names that start like this. They touch the program's memory only for
/// copies.
const OURS: &str = "evenbeat-";
/// This one runs the program's host functions.
const HOST_FUNCTION: &str = "evenbeat-call";
/// This one waits for a [tracer](super::stop), which has its name too.
const STOPPER: &str = "evenbeat-stop";

pub(super) struct Thread {
    pub(super) process: libc::pid_t,
    pub(super) id: libc::pid_t,
    /// Whether it has a core, or waits only for one.
    pub(super) is_running: bool,
    /// Whether it runs the program's code.
    pub(super) is_programs: bool,
    /// Its mask of the first 31 signals.
    blocked: u32,
}

/// What we use of proc_pid_stat(5).
pub(super) struct Stat {
    pub(super) id: libc::pid_t,
    name: String,
    state: char,
    blocked: u32,
    pub(super) started: u64,
    /// Its start, its size and its page faults. One changes before it uses a new mapping.
    pub(super) footprint: [u64; 4],
}

impl Thread {
    pub(super) fn blocks(&self, signal: i32) -> bool {
        self.blocked >> (signal - 1) & 1 == 1
    }

    /// Its time on a core and its turns there, which change whenever it is given one.
    pub(super) fn turns(&self) -> Option<Vec<u8>> {
        fs::read(format!("/proc/{}/task/{}/schedstat", self.process, self.id)).ok()
    }
}

impl Stat {
    /// A process whose first thread has ended shows its memory only under another's number.
    pub(super) fn of_live_thread(process: libc::pid_t) -> Option<Self> {
        let first = Self::read(format!("/proc/{process}/stat"))?;
        if first.state != 'Z' {
            return Some(first);
        }
        Self::read(format!("/proc/{}/stat", of(process).next()?.id))
    }

    fn read(path: impl AsRef<Path>) -> Option<Self> {
        let line = fs::read(path).ok()?;
        let line = String::from_utf8_lossy(&line);
        let (id, rest) = line.split_once(" (")?;
        let (name, fields) = rest.rsplit_once(") ")?;
        let fields: Vec<_> = fields.split(' ').collect();
        // As the manual numbers them.
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            id: id.parse().ok()?,
            name: name.into(),
            state: fields[0].parse().ok()?,
            blocked: field(32)? as u32,
            started: field(22)?,
            footprint: [field(22)?, field(23)?, field(10)?, field(12)?],
        })
    }
}

pub(super) fn own_process() -> libc::pid_t {
    std::process::id() as libc::pid_t
}

/// Those of this process that run the program's code, but for the caller. Empty if `/proc` is not there.
pub(super) fn others() -> Vec<Thread> {
    let this = thread::id();
    listed_in("/proc/self/task", own_process())
        .filter(|it| it.is_programs && it.id != this)
        .collect()
}

/// A sharer's own library may be reading the memory for another GPU, so its threads are listed too.
pub(super) fn of(process: libc::pid_t) -> impl Iterator<Item = Thread> {
    listed_in(format!("/proc/{process}/task"), process)
}

/// A number that grows by one with each thread of this process and of some others. It allocates nothing.
pub(super) fn count(sharers: &[libc::pid_t]) -> u64 {
    let links = |folder: &str| fs::metadata(folder).map_or(0, |folder| folder.nlink());
    let its = |process: &libc::pid_t| {
        let mut path = Cursor::new([0; 32]);
        write!(path, "/proc/{process}/task").ok()?;
        str::from_utf8(&path.get_ref()[..path.position() as usize]).ok().map(links)
    };
    links("/proc/self/task") + sharers.iter().filter_map(its).sum::<u64>()
}

fn listed_in(folder: impl AsRef<Path>, process: libc::pid_t) -> impl Iterator<Item = Thread> {
    let tasks = fs::read_dir(folder).into_iter().flatten().flatten();
    let all = tasks.filter_map(|task| Stat::read(task.path().join("stat")));
    all.filter(|stat| stat.name != STOPPER && stat.state != 'Z').map(move |stat| Thread {
        process,
        id: stat.id,
        is_running: stat.state == 'R',
        is_programs: !stat.name.starts_with(OURS) || stat.name == HOST_FUNCTION,
        blocked: stat.blocked,
    })
}
