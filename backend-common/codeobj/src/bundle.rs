//! Offload bundles: code objects for several targets in one image.
//!
//! A bundle can have gigabytes, so only its list of entries and the chosen one are ever held.

use std::borrow::Cow;
use std::fs::File;

use evenbeat_core::limits::{BUNDLE_BYTES, MODULE_BYTES};
use object::elf::ELFMAG;

use crate::expand::{Method, expanded};
use crate::fields::{Source, copy, field, in_file, in_memory, part, slice};
use crate::{Error, Target, elf};

/// The bytes of the code object in an image that best suits a GPU.
pub fn select<'a>(image: &'a [u8], gpu: &Target) -> Result<Cow<'a, [u8]>, Error> {
    let source = in_memory(image);
    if image.starts_with(COMPRESSED_MAGIC) {
        return extract(&source, image.len() as u64, gpu).map(Cow::Owned);
    }
    let Entry { at, len, .. } = best(&source, image.len() as u64, gpu)?;
    slice(image, at, len).map(Cow::Borrowed)
}

/// The same, for an image that is a file.
pub fn select_from_file(file: &File, gpu: &Target) -> Result<Vec<u8>, Error> {
    extract(&in_file(&file), file.metadata()?.len(), gpu)
}

/// The targets that an image has code for.
pub fn targets(image: &[u8]) -> Result<Vec<Target>, Error> {
    targets_in(&in_memory(image), image.len() as u64)
}

pub(crate) const MAGIC: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
pub(crate) const COMPRESSED_MAGIC: &[u8] = b"CCOB";
const MAX_ENTRIES: u64 = 1024;
const MAX_ID_BYTES: u64 = 1024;
const ELF_HEADER_BYTES: u64 = 64;

/// One file in a bundle.
pub(crate) struct Entry {
    pub at: u64,
    pub len: u64,
    /// `None` for the host's entry, and for what is not machine code.
    target: Option<Target>,
}

/// [`select`], for an image of `len` bytes anywhere.
pub(crate) fn extract(image: Source, len: u64, gpu: &Target) -> Result<Vec<u8>, Error> {
    with_plain(image, len, |plain, len| {
        best(plain, len, gpu).and_then(|entry| copy(plain, entry.at, entry.len))
    })
}

/// [`targets`], likewise.
pub(crate) fn targets_in(image: Source, len: u64) -> Result<Vec<Target>, Error> {
    Ok(with_plain(image, len, code_objects)?.into_iter().filter_map(|it| it.target).collect())
}

/// The entries of a plain bundle, and where the list of them ends.
pub(crate) fn index(bundle: Source) -> Result<(Vec<Entry>, u64), Error> {
    if !starts_with(bundle, MAGIC)? {
        return Err(Error::Unrecognised);
    }
    let count = field(bundle, 24, 8)?;
    if count > MAX_ENTRIES {
        return Err(Error::malformed("the bundle has too many entries"));
    }
    let mut entries = Vec::new();
    let mut next = 32;
    for _ in 0..count {
        let at = field(bundle, next, 8)?;
        let len = field(bundle, next + 8, 8)?;
        let id_len = field(bundle, next + 16, 8)?;
        if id_len > MAX_ID_BYTES {
            return Err(Error::malformed("the name of an entry is too long"));
        }
        let id = copy(bundle, next + 24, id_len)?;
        let id = String::from_utf8_lossy(&id);
        let target = id.split_once("-amdgcn-amd-amdhsa").and_then(|(_, id)| id.parse().ok());
        entries.push(Entry { at, len, target });
        next += 24 + id_len;
    }
    Ok((entries, next))
}

/// The header of a compressed bundle.
pub(crate) struct Compressed {
    pub method: Method,
    /// The length of this header.
    pub len: u64,
    /// The length of the header and the data.
    pub total_len: Option<u64>,
    expanded_len: u64,
}

impl Compressed {
    pub fn read(image: Source) -> Result<Self, Error> {
        let method = match field(image, 6, 2)? {
            0 => Method::Zlib,
            1 => Method::Zstd,
            other => return Err(Error::Unsupported(format!("compression method {other}"))),
        };
        let (len, total_len, expanded_len) = match field(image, 4, 2)? {
            1 => (20, None, field(image, 8, 4)?),
            2 => (24, Some(field(image, 8, 4)?), field(image, 12, 4)?),
            3 => (32, Some(field(image, 8, 8)?), field(image, 16, 8)?),
            other => return Err(Error::Unsupported(format!("compressed bundle version {other}"))),
        };
        Ok(Self { method, len, total_len, expanded_len })
    }
}

/// Lends an image and its length, as they are once it is expanded.
fn with_plain<T>(
    image: Source,
    len: u64,
    read: impl FnOnce(Source, u64) -> Result<T, Error>,
) -> Result<T, Error> {
    if !starts_with(image, COMPRESSED_MAGIC)? {
        return read(image, len);
    }
    let header = Compressed::read(image)?;
    if header.expanded_len > BUNDLE_BYTES {
        return Err(Error::BundleTooLarge);
    }
    let data_len = len.checked_sub(header.len).ok_or_else(Error::truncated)?;
    let data = part(image, header.len, data_len);
    read(&expanded(header.method, &data, data_len, header.expanded_len)?, header.expanded_len)
}

/// An image that is shorter than the magic does not start with it.
fn starts_with(image: Source, magic: &[u8]) -> Result<bool, Error> {
    match copy(image, 0, magic.len() as u64) {
        Err(error) if error == Error::truncated() => Ok(false),
        front => Ok(front? == magic),
    }
}

/// The entries that have a target. A bare code object is its own one entry.
fn code_objects(image: Source, len: u64) -> Result<Vec<Entry>, Error> {
    if starts_with(image, &ELFMAG)? {
        let (target, _) = elf::identify(&copy(image, 0, ELF_HEADER_BYTES.min(len))?)?;
        return Ok(vec![Entry { at: 0, len, target: Some(target) }]);
    }
    let (mut entries, _) = index(image)?;
    entries.retain(|entry| entry.target.is_some());
    let all_fit = entries.iter().all(|entry| entry.at.saturating_add(entry.len) <= len);
    all_fit.then_some(entries).ok_or_else(Error::truncated)
}

fn best(image: Source, len: u64, gpu: &Target) -> Result<Entry, Error> {
    let mut all = code_objects(image, len)?;
    let fits = (0..all.len()).filter_map(|at| Some((all[at].target.as_ref()?.fit(gpu)?, at)));
    match fits.max() {
        Some((_, at)) if all[at].len > MODULE_BYTES as u64 => Err(Error::TooLarge),
        Some((_, at)) => Ok(all.swap_remove(at)),
        None => {
            let found = all.iter().flat_map(|entry| &entry.target).map(Target::to_string);
            Err(Error::NoCode { gpu: gpu.to_string(), found: found.collect() })
        }
    }
}
