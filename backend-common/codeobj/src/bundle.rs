//! Offload bundles: code objects for several targets in one image.

use std::borrow::Cow;

use evenbeat_core::limits::MODULE_BYTES;
use object::elf::ELFMAG;

use crate::fields::{Front, field, slice};
use crate::{Error, Target, elf, zstd};

/// The bytes of the code object in an image that best suits a GPU.
pub fn select<'a>(image: &'a [u8], gpu: &Target) -> Result<Cow<'a, [u8]>, Error> {
    match expand(image)? {
        Cow::Borrowed(image) => best(image, gpu).map(Cow::Borrowed),
        Cow::Owned(image) => best(&image, gpu).map(|code| Cow::Owned(code.to_vec())),
    }
}

/// The targets that an image has code for.
pub fn targets(image: &[u8]) -> Result<Vec<Target>, Error> {
    Ok(code_objects(&expand(image)?)?.into_iter().map(|(target, _)| target).collect())
}

pub(crate) const MAGIC: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
pub(crate) const COMPRESSED_MAGIC: &[u8] = b"CCOB";
const MAX_ENTRIES: u64 = 1024;
const MAX_ID_BYTES: u64 = 1024;

/// One file in a bundle.
pub(crate) struct BundleEntry {
    pub at: u64,
    pub len: u64,
    /// `None` for the host's entry, and for what is not machine code.
    target: Option<Target>,
}

/// The entries of a plain bundle, and where the list of them ends.
pub(crate) fn index(front: Front) -> Result<(Vec<BundleEntry>, u64), Error> {
    if front(MAGIC.len() as u64) != Ok(MAGIC) {
        return Err(Error::Unrecognised);
    }
    let count = field(front, 24, 8)?;
    if count > MAX_ENTRIES {
        return Err(Error::malformed("the bundle has too many entries"));
    }
    let mut entries = Vec::new();
    let mut at = 32;
    for _ in 0..count {
        let id_len = field(front, at + 16, 8)?;
        if id_len > MAX_ID_BYTES {
            return Err(Error::malformed("the name of an entry is too long"));
        }
        let end = at + 24 + id_len;
        let id = String::from_utf8_lossy(slice(front(end)?, at + 24, id_len)?);
        let target = id.split_once("-amdgcn-amd-amdhsa").and_then(|(_, id)| id.parse().ok());
        entries.push(BundleEntry {
            at: field(front, at, 8)?,
            len: field(front, at + 8, 8)?,
            target,
        });
        at = end;
    }
    Ok((entries, at))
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

#[derive(Clone, Copy)]
pub(crate) enum Method {
    Zlib,
    Zstd,
}

impl Compressed {
    pub fn read(front: Front) -> Result<Self, Error> {
        let method = match field(front, 6, 2)? {
            0 => Method::Zlib,
            1 => Method::Zstd,
            other => return Err(Error::Unsupported(format!("compression method {other}"))),
        };
        let (len, total_len, expanded_len) = match field(front, 4, 2)? {
            1 => (20, None, field(front, 8, 4)?),
            2 => (24, Some(field(front, 8, 4)?), field(front, 12, 4)?),
            3 => (32, Some(field(front, 8, 8)?), field(front, 16, 8)?),
            other => return Err(Error::Unsupported(format!("compressed bundle version {other}"))),
        };
        Ok(Self { method, len, total_len, expanded_len })
    }
}

fn expand(image: &[u8]) -> Result<Cow<'_, [u8]>, Error> {
    if !image.starts_with(COMPRESSED_MAGIC) {
        return Ok(Cow::Borrowed(image));
    }
    let header = Compressed::read(&|len| slice(image, 0, len))?;
    if header.expanded_len > MODULE_BYTES as u64 {
        return Err(Error::TooLarge);
    }
    let data = image.get(header.len as usize..).ok_or_else(Error::truncated)?;
    let limit = header.expanded_len + 1;
    let expanded = match header.method {
        Method::Zlib => {
            miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(data, limit as usize)
                .map_err(Error::malformed)?
        }
        Method::Zstd => zstd::expand(data, header.expanded_len)?,
    };
    Error::check_expanded(expanded, header.expanded_len)
}

fn code_objects(image: &[u8]) -> Result<Vec<(Target, &[u8])>, Error> {
    if image.starts_with(&ELFMAG) {
        return Ok(vec![(elf::identify(image)?.0, image)]);
    }
    let (entries, _) = index(&|len| slice(image, 0, len))?;
    let code = |entry: BundleEntry| {
        let target = entry.target?;
        Some(slice(image, entry.at, entry.len).map(|code| (target, code)))
    };
    entries.into_iter().filter_map(code).collect()
}

fn best<'a>(image: &'a [u8], gpu: &Target) -> Result<&'a [u8], Error> {
    let all = code_objects(image)?;
    let fitting = all.iter().filter_map(|(target, code)| Some((target.fit(gpu)?, *code)));
    match fitting.max_by_key(|(fit, _)| *fit) {
        Some((_, code)) if code.len() > MODULE_BYTES => Err(Error::TooLarge),
        Some((_, code)) => Ok(code),
        None => {
            let found = all.iter().map(|(target, _)| target.to_string()).collect();
            Err(Error::NoCode { gpu: gpu.to_string(), found })
        }
    }
}
