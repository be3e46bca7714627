//! Reads the GPU code in the program's files, and hands it to the client to be
//! [preloaded](evenbeat_core::loading).
//!
//! It runs on the thread that reads a process's requests, so those that follow wait for it. A file
//! that cannot be read costs nothing but late loads.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use evenbeat_codeobj::{Embedded, HostFile};
use evenbeat_core::client::{Library, ProcessId};
use evenbeat_core::device::{DeviceInfo, GpuId};
use parking_lot::Mutex;

use super::libraries::{FileId, LibrarySearch};
use super::shared::Shared;

/// The code of each file that has been read, for each server and each target there. Its lock is
/// held while a file is read, so that processes which start together read each only once.
#[derive(Default)]
pub(super) struct FileCache(Mutex<HashMap<(FileId, u8, String), Library>>);

/// Reads the files of one process, each once.
#[derive(Default)]
pub(super) struct FileReader(LibrarySearch);

impl FileReader {
    /// Has every GPU load the code of some files, and of the libraries that they may open. With no
    /// process, they are the program's own, before it starts.
    pub(super) fn read(
        &mut self,
        shared: &Shared,
        process: Option<ProcessId>,
        paths: &[impl AsRef<[u8]>],
    ) {
        if !shared.params.mode.pads_bus() {
            return;
        }
        let gpus = GpuId::all(shared.servers.len() * usize::from(shared.params.gpus));
        let gpus: Vec<_> = gpus.map(|gpu| (gpu, shared.client.lock().gpu(gpu).clone())).collect();
        let paths = paths.iter().map(|path| Path::new(OsStr::from_bytes(path.as_ref())));
        let files = self.0.with_code(paths, gpus[0].1.vendor);
        let mut cache = shared.files.0.lock();
        for (gpu, info) in gpus {
            let libraries = files.iter().map(|(id, path)| {
                let key = (*id, gpu.0 / shared.params.gpus, info.arch.clone());
                cache.entry(key).or_insert_with(|| send(shared, path, gpu, &info)).clone()
            });
            let libraries: Vec<_> = libraries.collect();
            shared.update(|client| client.preload(process, gpu, &libraries));
        }
    }
}

/// Gives the client the code that a file has for a GPU.
fn send(shared: &Shared, path: &Path, gpu: GpuId, info: &DeviceInfo) -> Library {
    let Ok(file) = HostFile::open(path) else { return Library::default() };
    let namer = shared.client.lock().namer(gpu);
    let mut library = Vec::new();
    file.each_code(info, |Embedded { code, expanded }| {
        let id = namer.name(&code);
        let expanded = expanded.map(|it| namer.name(&it));
        let has_room = shared.update(|client| client.add_code(gpu, id, code, expanded));
        library.extend(has_room.then_some(id));
    });
    library.into()
}
