//! ROCm's kpack archives, which hold the code that has been taken out of executables and libraries.
//!
//! Such a file has the magic `HIPK` in each of its wrappers, which point to one [`Reference`] and have
//! a number each. An archive has a header of 16 bytes, its code objects, and a table in MessagePack that
//! finds them by the reference's name, that number and a target.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use evenbeat_core::limits::MODULE_BYTES;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::expand::{Method, expanded};
use crate::fields::{Source, copy, field, in_file, in_front, part};
use crate::{Error, Target};

/// What a wrapper starts with if its code is in an archive.
pub const WRAPPER_MAGIC: u32 = u32::from_le_bytes(*b"HIPK");

/// The magic, and version 1.
const HEADER: u64 = u64::from_le_bytes(*b"KPAK\x01\0\0\0");
/// Stands for each target that suits the GPU, in a path.
const PLACEHOLDER: &str = "@GFXARCH@";
/// These two are ROCm's own limits.
const MAX_REFERENCE_BYTES: u64 = 64 << 10;
const MAX_OBJECTS: u64 = 1 << 20;
/// An object takes about 100 bytes of the table.
const MAX_TABLE_BYTES: u64 = 128 * MAX_OBJECTS;

/// What a file keeps in place of its code.
#[derive(Clone, Debug, Deserialize)]
pub struct Reference {
    #[serde(rename = "kernel_name")]
    name: String,
    /// Archives, from the file's folder.
    #[serde(rename = "kpack_search_paths")]
    paths: Vec<String>,
}

/// Finds code in archives, and reads the table of each only once.
#[derive(Default)]
pub struct Archives(HashMap<PathBuf, Result<Archive, Error>>);

/// It holds no descriptor, since a program may close those that it does not know.
struct Archive {
    objects: HashMap<String, HashMap<String, Object>>,
    /// By each object's ordinal.
    places: Vec<Place>,
    is_compressed: bool,
}

#[derive(Deserialize)]
struct Table {
    toc: HashMap<String, HashMap<String, Object>>,
    compression_scheme: Option<String>,
    #[serde(default)]
    blobs: Vec<Place>,
    #[serde(default)]
    zstd_offset: u64,
    #[serde(default)]
    zstd_size: u64,
}

#[derive(Clone, Copy, Deserialize)]
struct Object {
    ordinal: u32,
    #[serde(default)]
    original_size: u64,
}

#[derive(Clone, Copy, Deserialize)]
struct Place {
    offset: u64,
    size: u64,
}

impl Reference {
    /// Reads one whose first `n` bytes `front(n)` gives. It asks for none past its end.
    pub fn read<'a>(front: impl Fn(usize) -> Option<&'a [u8]>) -> Result<Self, Error> {
        decode(InOrder(&in_front(front), 0).take(MAX_REFERENCE_BYTES))
    }

    /// The archives to look in for some targets, in ROCm's order and under its variables.
    fn archives(&self, file: &Path, targets: &[Target]) -> Vec<PathBuf> {
        let listed = |variable| {
            let list = env::var_os(variable).unwrap_or_default();
            Vec::from_iter(env::split_paths(&list).filter(|path| *path != OsString::new()))
        };
        let only = listed("ROCM_KPACK_PATH");
        if !only.is_empty() {
            return only;
        }
        let mut all = listed("ROCM_KPACK_PATH_PREFIX");
        let folder = file.parent().unwrap_or(file);
        for path in &self.paths {
            let named = |target: &Target| path.replacen(PLACEHOLDER, &target.to_string(), 1);
            all.extend(targets.iter().map(|target| folder.join(named(target))));
            all.dedup();
        }
        all
    }
}

impl Archives {
    /// The code that best suits a GPU, for the wrapper with some number. `file` is the real path of what
    /// holds the reference.
    pub fn code(
        &mut self,
        file: &Path,
        reference: &Reference,
        number: u32,
        gpu: &Target,
    ) -> Result<Vec<u8>, Error> {
        let (_, path, object) = self.find(file, reference, number, gpu)?;
        let archive = self.0[&path].as_ref().map_err(Error::clone)?;
        archive.read(&path, object).map_err(|error| in_archive(&path, &error))
    }

    /// The target of that code, its archive, and its entry there.
    fn find(
        &mut self,
        file: &Path,
        reference: &Reference,
        number: u32,
        gpu: &Target,
    ) -> Result<(Target, PathBuf, Object), Error> {
        let targets = gpu.suited_targets();
        let mut paths = reference.archives(file, &targets);
        paths.retain(|path| self.0.contains_key(path) || path.is_file());
        let key = format!("{}#{number}", reference.name);
        let mut damage = None;
        for target in targets {
            for path in &paths {
                let archive = match self.0.entry(path.clone()) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => new.insert(Archive::open(path)),
                };
                let find = |it: &Archive| it.objects.get(&key)?.get(&target.to_string()).copied();
                match archive.as_ref().map(find) {
                    Ok(Some(object)) => return Ok((target, path.clone(), object)),
                    Ok(None) => {}
                    Err(error) => damage = Some(in_archive(path, error)),
                }
            }
        }
        let wanted = reference.archives(file, &[Target::bare(&gpu.processor)]);
        Err(damage.unwrap_or(Error::NoArchive { gpu: gpu.to_string(), key, wanted }))
    }

    /// The targets that a wrapper has code for, as far as they suit a GPU with the usual features.
    pub(crate) fn targets(&mut self, file: &Path, of: &Reference, number: u32) -> Vec<Target> {
        let found = Target::usual_gpus().filter_map(|gpu| self.find(file, of, number, &gpu).ok());
        found.map(|(target, ..)| target).collect()
    }
}

impl Archive {
    fn open(path: &Path) -> Result<Self, Error> {
        let file = &File::open(path)?;
        Self::parse(&in_file(&file), file.metadata()?.len())
    }

    fn parse(archive: Source, len: u64) -> Result<Self, Error> {
        if field(archive, 0, 8)? != HEADER {
            return Err(Error::Unsupported("anything but a kpack archive of version 1".into()));
        }
        let table_at = field(archive, 8, 8)?;
        let table_len = len.checked_sub(table_at).ok_or_else(Error::truncated)?;
        if table_len > MAX_TABLE_BYTES {
            let limit = MAX_TABLE_BYTES >> 20;
            return Err(Error::Unsupported(format!("a table of over {limit} MiB")));
        }
        let table: Table = decode(&copy(archive, table_at, table_len)?[..])?;
        let (is_compressed, places) = match table.compression_scheme.as_deref() {
            None | Some("none") => (false, table.blobs),
            Some("zstd-per-kernel") => (true, frames(archive, table.zstd_offset, table.zstd_size)?),
            Some(other) => return Err(Error::Unsupported(format!("compression by {other:?}"))),
        };
        Ok(Self { objects: table.toc, places, is_compressed })
    }

    fn read(&self, path: &Path, object: Object) -> Result<Vec<u8>, Error> {
        let place = self.places.get(object.ordinal as usize);
        let &Place { offset, size } =
            place.ok_or_else(|| Error::malformed("an object is missing"))?;
        let len = if self.is_compressed { object.original_size } else { size };
        if len > MODULE_BYTES as u64 {
            return Err(Error::TooLarge);
        }
        let file = &File::open(path)?;
        let archive = in_file(&file);
        let stored = part(&archive, offset, size);
        match self.is_compressed {
            true => copy(&expanded(Method::Zstd, &stored, size, len)?, 0, len),
            false => copy(&stored, 0, len),
        }
    }
}

/// Compressed objects lie behind their count, each behind its size.
fn frames(archive: Source, start: u64, len: u64) -> Result<Vec<Place>, Error> {
    let frames = part(archive, start, len);
    let count = field(&frames, 0, 4)?;
    if count > MAX_OBJECTS {
        return Err(Error::Unsupported(format!("an archive of over {MAX_OBJECTS} objects")));
    }
    let mut next = 4;
    let place = |_| {
        let size = field(&frames, next, 4)?;
        let offset = start.saturating_add(next + 4);
        next += 4 + size;
        Ok(Place { offset, size })
    };
    (0..count).map(place).collect()
}

fn decode<T: DeserializeOwned>(bytes: impl Read) -> Result<T, Error> {
    let mut reader = rmp_serde::Deserializer::new(bytes);
    reader.set_max_depth(16);
    T::deserialize(&mut reader).map_err(Error::malformed)
}

fn in_archive(path: &Path, error: &Error) -> Error {
    Error::Unreadable(format!("in {}, {error}", path.display()))
}

/// A source, and how far it has been read.
struct InOrder<'a>(Source<'a>, u64);

impl Read for InOrder<'_> {
    /// It gives one byte, since a caller may offer more room than the value that it reads needs.
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = into.len().min(1);
        (self.0)(self.1, &mut into[..len]).map_err(io::Error::other)?;
        self.1 += len as u64;
        Ok(len)
    }
}
