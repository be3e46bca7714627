//! Finds the libraries that a process may come to open, from the files that it has.
//!
//! Those are what its files need, and their *parts*: cuDNN opens `libcudnn_ops.so.9` from beside
//! `libcudnn.so.9` only once a call needs it, and PyTorch does the same with its linear algebra. A
//! wrong guess costs only some loads, and a missed library is loaded when it is opened.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use evenbeat_codeobj::HostFile;
use evenbeat_core::device::Vendor;

/// The most files that are looked at for one process. Python with PyTorch has a few hundred.
const FILES: usize = 1 << 14;

/// The paths that the dynamic loader's cache has for each name.
static SYSTEM: LazyLock<HashMap<OsString, PathBuf>> =
    LazyLock::new(|| read_cache(&fs::read("/etc/ld.so.cache").unwrap_or_default()));

/// One version of a file, by whatever path.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct FileId {
    device: u64,
    inode: u64,
    changed: (i64, i64),
}

/// What has been found for one process.
#[derive(Default)]
pub(super) struct LibrarySearch {
    seen: HashSet<FileId>,
    /// The loader opens only one library of each name.
    names: HashSet<OsString>,
}

impl LibrarySearch {
    /// Those of some files, and of what they may open, that have a vendor's code and have not been
    /// found before. They are in the order of their names, whatever order they were opened in.
    pub(super) fn with_code<'a>(
        &mut self,
        paths: impl Iterator<Item = &'a Path>,
        vendor: Vendor,
    ) -> Vec<(FileId, PathBuf)> {
        let mut unread: Vec<_> = paths.map(Path::to_path_buf).collect();
        self.names.extend(unread.iter().filter_map(|path| Some(path.file_name()?.into())));
        let mut folders = HashMap::new();
        let mut found = Vec::new();
        while let Some(path) = unread.pop().filter(|_| self.seen.len() < FILES) {
            let Some((id, path)) = identify(&path).filter(|(id, _)| self.seen.insert(*id)) else {
                continue;
            };
            let Ok(file) = HostFile::open(&path) else { continue };
            let folder = path.parent().unwrap_or(&path);
            let search_path = file.search_path();
            for name in file.needed().into_iter().map(OsStr::from_bytes) {
                if self.names.insert(name.into()) {
                    unread.extend(resolve(name, &search_path, folder));
                }
            }
            let beside = folders.entry(folder.to_path_buf()).or_insert_with(|| names_in(folder));
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let parts = beside.iter().filter(|other| is_part(other, &name));
            unread.extend(parts.map(|part| folder.join(part)));
            found.extend(file.has_code(vendor).then_some((id, path)));
        }
        found.sort_by(|(_, a), (_, b)| (a.file_name(), a).cmp(&(b.file_name(), b)));
        found
    }
}

/// Also gives its real path. Opening anything but a plain file could block.
fn identify(path: &Path) -> Option<(FileId, PathBuf)> {
    let path = path.canonicalize().ok()?;
    let file = path.metadata().ok().filter(fs::Metadata::is_file)?;
    let changed = (file.ctime(), file.ctime_nsec());
    Some((FileId { device: file.dev(), inode: file.ino(), changed }, path))
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Whether a name is `libNAME_PART.soVERSION`, for a library `libNAME.soVERSION`.
fn is_part(name: &str, library: &str) -> bool {
    let split = name.split_once(".so").zip(library.split_once(".so"));
    split.is_some_and(|((stem, version), (whole, its_version))| {
        let part = stem.strip_prefix(whole).filter(|part| part.starts_with('_'));
        whole.starts_with("lib") && part.is_some() && version == its_version
    })
}

/// Looks for a library about as the loader does (see ld.so(8)), for a file in the folder `origin`.
fn resolve(name: &OsStr, search_path: &[&[u8]], origin: &Path) -> Option<PathBuf> {
    let origin = origin.to_string_lossy();
    let own = search_path.iter().map(|folder| {
        let folder = String::from_utf8_lossy(folder);
        PathBuf::from(folder.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin))
    });
    let chosen = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let paths = own.chain(std::env::split_paths(&chosen)).map(|folder| folder.join(name));
    paths.into_iter().find(|path| path.is_file()).or_else(|| SYSTEM.get(name).cloned())
}

/// Reads glibc's format. A header of 48 bytes counts the entries. Each has 24 bytes, and gives the
/// offsets of a name and a path.
fn read_cache(cache: &[u8]) -> HashMap<OsString, PathBuf> {
    let word = |bytes: &[u8], at| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let string = |entry, at| {
        let string = CStr::from_bytes_until_nul(cache.get(word(entry, at)? as usize..)?).ok()?;
        Some(OsStr::from_bytes(string.to_bytes()))
    };
    let count = word(cache, 20).filter(|_| cache.starts_with(b"glibc-ld.so.cache1.1"));
    let entries = cache.get(48..).unwrap_or_default().chunks(24).take(count.unwrap_or(0) as usize);
    // Of two with one name, the loader takes the first.
    entries.rev().filter_map(|it| Some((string(it, 4)?.into(), string(it, 8)?.into()))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_has_its_librarys_name_and_version() {
        assert!(is_part("libcudnn_ops.so.9", "libcudnn.so.9"));
        assert!(is_part("libtorch_cuda_linalg.so", "libtorch_cuda.so"));
        assert!(!is_part("libcudnn_ops.so.8", "libcudnn.so.9"));
        assert!(!is_part("libcusolverMg.so.12", "libcusolver.so.12"));
        assert!(!is_part("libcudnn.so.9", "libcudnn.so.9"));
    }

    #[test]
    fn the_system_says_where_its_c_library_is() {
        assert!(resolve("libc.so.6".as_ref(), &[], Path::new("/")).unwrap().is_file());
        assert!(read_cache(b"glibc-ld.so.cache1.1\xff\xff\xff\xff").is_empty());
    }
}
