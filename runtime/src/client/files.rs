//! Reads the GPU code in the program's files, and hands it to the client to be
//! [preloaded](evenbeat_core::loading).
//!
//! It runs on the thread that reads a process's requests, so those that follow wait for it. A file
//! that cannot be read costs nothing but late loads.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use evenbeat_codeobj::{Embedded, HostFile};
use evenbeat_core::client::{Library, ProcessId, Tally};
use evenbeat_core::device::{DeviceInfo, GpuId};
use parking_lot::Mutex;

use super::libraries::{FileId, LibrarySearch};
use super::shared::Shared;

/// Reading pauses while this much code has yet to cross the wire. PyTorch has about 300 MB.
const READ_AHEAD: u64 = 32 << 20;
const PAUSE: Duration = Duration::from_millis(5);
/// If none crosses for this long, the server may be waiting for what comes after the file.
const STALL: Duration = Duration::from_secs(2);

/// Each build of a program is another file, so the cache starts again at this many.
const CACHED_FILES: usize = 4096;

/// The code of each file that has been read, for each server and each target there. Its lock is
/// held while a file is read, so that processes which start together read each only once.
#[derive(Default)]
pub(super) struct FileCache(Mutex<HashMap<(FileId, u8, String), Library>>);

/// Reads the files of one process, each once.
#[derive(Default)]
pub(super) struct FileReader(LibrarySearch);

impl FileReader {
    /// Has every GPU load the code of some files, and of the libraries that they may open. With no
    /// process, they are the program's own, before it starts. While `may_pause` holds and no process has
    /// work, it reads no faster than the wire takes the code.
    pub(super) fn read(
        &mut self,
        shared: &Shared,
        process: Option<ProcessId>,
        paths: &[impl AsRef<[u8]>],
        may_pause: impl Fn() -> bool,
    ) {
        if !shared.params.mode.pads_bus() {
            return;
        }
        let gpus = GpuId::all(shared.servers.len() * usize::from(shared.params.gpus));
        let gpus: Vec<_> = gpus.map(|gpu| (gpu, shared.client.lock().gpu(gpu).clone())).collect();
        let paths = paths.iter().map(|path| Path::new(OsStr::from_bytes(path.as_ref())));
        let files = self.0.with_code(paths, gpus[0].1.vendor);
        // A pause for one server would leave the links to the others idle.
        let may_pause = || shared.servers.len() == 1 && may_pause();
        let mut cache = shared.files.0.lock();
        if cache.len() >= CACHED_FILES {
            cache.clear();
        }
        for (gpu, info) in gpus {
            let libraries = files.iter().map(|(id, path)| {
                let key = (*id, gpu.0 / shared.params.gpus, info.arch.clone());
                cache
                    .entry(key)
                    .or_insert_with(|| send(shared, path, (gpu, &info), &may_pause))
                    .clone()
            });
            let libraries: Vec<_> = libraries.collect();
            shared.update(|client| client.preload(process, gpu, &libraries));
        }
    }
}

/// Gives the client the code that a file has for a GPU.
fn send(
    shared: &Shared,
    path: &Path,
    (gpu, info): (GpuId, &DeviceInfo),
    may_pause: &dyn Fn() -> bool,
) -> Library {
    let Ok(file) = HostFile::open(path) else { return Library::default() };
    let namer = shared.client.lock().namer(gpu);
    let mut library = Vec::new();
    let tally = || may_pause().then(|| shared.client.lock().code_tally_at_start(gpu)).flatten();
    let mut is_moving = true;
    file.each_code(info, |Embedded { code, expanded }| {
        let id = namer.name(&code);
        let expanded = expanded.map(|it| namer.name(&it));
        let has_room = shared.update(|client| client.add_code(gpu, id, code, expanded));
        library.extend(has_room.then_some(id));
        is_moving = is_moving && let_the_wire_catch_up(tally);
    });
    library.into()
}

/// Says whether it did. It gives up once there is no tally.
fn let_the_wire_catch_up(mut tally: impl FnMut() -> Option<Tally>) -> bool {
    let mut arrived = 0;
    let mut moved = Instant::now();
    while let Some(Tally { done, left, .. }) = tally().filter(|_| moved.elapsed() < STALL) {
        if left <= READ_AHEAD {
            return true;
        }
        if std::mem::replace(&mut arrived, done) != done {
            moved = Instant::now();
        }
        std::thread::sleep(PAUSE);
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_waits_for_the_wire_only_while_that_moves() {
        let mut done = 0;
        let moving = || {
            done += 1;
            Some(Tally { done, left: READ_AHEAD + 5 - done, ..Tally::default() })
        };
        assert!(let_the_wire_catch_up(moving));
        assert_eq!(done, 5);
        let stalled = || Some(Tally { left: READ_AHEAD + 1, ..Tally::default() });
        assert!(!let_the_wire_catch_up(stalled) && !let_the_wire_catch_up(|| None));
    }
}
