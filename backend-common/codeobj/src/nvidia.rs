//! NVIDIA's images: PTX, cubins, and fat binaries of both.
//!
//! A fat binary is a header and a list of entries, each with a header of its own. An entry travels
//! as it is, compressed or not, and the server expands it.

use std::borrow::Cow;

use evenbeat_core::limits::MODULE_BYTES;

use crate::fields::{Source, copy, number, slice};
use crate::{Error, image_len, zstd};

pub(crate) const MAGIC: &[u8] = &0xba55_ed50_u32.to_le_bytes();
const HEADER_BYTES: u64 = 16;
/// What follows the magic: version 1, and the header's size.
pub(crate) const VERSION_AND_SIZE: &[u8] = &[1, 0, HEADER_BYTES as u8, 0];
const ENTRY_HEADER_BYTES: u64 = 64;
/// The kinds of entry that a driver runs. The others are for linkers.
const PTX: u64 = 1;
const CUBIN: u64 = 2;
const LZ4: u64 = 0x2000;
const ZSTD: u64 = 0x8000;
/// Marks code such as `sm_90a`, which runs on that architecture alone.
const EXCLUSIVE: u64 = 0x10_0000;

/// An image with only the code for an architecture such as `sm_90`.
pub fn select<'a>(image: &'a [u8], arch: &str) -> Result<Cow<'a, [u8]>, Error> {
    let selected = match image.starts_with(MAGIC) {
        true => with_one_entry(&[best_entry(image, arch)?.bytes]).into(),
        false => Cow::Borrowed(image),
    };
    if selected.len() > MODULE_BYTES { Err(Error::TooLarge) } else { Ok(selected) }
}

/// The PTX or cubin that an image has for an architecture. Any other bytes are given back.
pub fn code<'a>(image: &'a [u8], arch: &str) -> Result<Cow<'a, [u8]>, Error> {
    if !image.starts_with(MAGIC) {
        return Ok(image.into());
    }
    let FatBinaryEntry { bytes, payload, flags, .. } = best_entry(image, arch)?;
    if flags & (LZ4 | ZSTD) == 0 {
        return Ok(payload.into());
    }
    let packed = slice(payload, 0, number(bytes, 16, 4)?)?;
    let len = number(bytes, 56, 8)?;
    if len > MODULE_BYTES as u64 {
        return Err(Error::TooLarge);
    }
    let expanded = match flags & ZSTD {
        0 => lz4_flex::block::decompress(packed, len as usize).map_err(Error::malformed)?,
        _ => zstd::expand(packed, len)?,
    };
    Error::check_expanded(expanded, len)
}

/// Whether a [selected](select) image is for the driver to compile.
pub fn is_ptx(selected: &[u8]) -> bool {
    match selected.starts_with(MAGIC) {
        true => ptx_len(selected) > 0,
        false => !selected.starts_with(&object::elf::ELFMAG),
    }
}

/// Whether a cubin's variable with this `st_other` is `__managed__`.
pub fn is_managed(other: u8) -> bool {
    other & 4 != 0
}

/// Whether a symbol in a section of a cubin is a variable that a kernel or the host may change, so
/// that processes cannot share its module.
pub fn is_state(section: &[u8], name: &str, size: u64) -> bool {
    // No kernel can write `__constant__` memory, and the host cannot name a function's own statics.
    let can_change = section.starts_with(b".nv.global")
        || section.starts_with(b".nv.constant3") && !name.starts_with("_ZZ");
    can_change && !is_constant(name, Some(size))
}

/// Whether a variable never changes. The compiler marks none as constant, so this knows the usual
/// ones by name.
pub fn is_constant(name: &str, size: Option<u64>) -> bool {
    // The compiler's strings and tables, and those of cuRAND's headers.
    const TABLES: [&str; 3] = ["$str", "__unnamed_", "__cudart_"];
    const CURAND: [&str; 9] = [
        "precalc_xorwow_matrix",
        "precalc_xorwow_offset_matrix",
        "mrg32k3aM1",
        "mrg32k3aM2",
        "mrg32k3aM1SubSeq",
        "mrg32k3aM2SubSeq",
        "mrg32k3aM1Seq",
        "mrg32k3aM2Seq",
        "__cr_lgamma_table",
    ];
    // NVIDIA's templates leave empty objects such as `thrust::seq` in every file that includes them.
    const EMPTY: [&str; 4] = ["4cuda3std", "6thrust", "3cub", "4cute"];
    let scope = name.strip_prefix("_ZN").map(|path| {
        let rest = path.trim_start_matches(|it: char| it.is_ascii_digit());
        let len = path[..path.len() - rest.len()].parse().ok();
        len.filter(|_| rest.starts_with("_INTERNAL_"))
            .and_then(|len| rest.get(len..))
            .unwrap_or(path)
    });
    TABLES.iter().any(|start| name.starts_with(start))
        || CURAND.contains(&name)
        || size == Some(1)
            && scope.is_some_and(|it| EMPTY.iter().any(|start| it.starts_with(start)))
}

/// The size of the PTX that a selected fat binary holds, or zero if it holds machine code.
pub(crate) fn ptx_len(selected: &[u8]) -> u64 {
    let entry = entries(selected).ok().and_then(|all| all.into_iter().find(|it| it.kind == PTX));
    entry.map_or(0, |entry| match entry.flags & (LZ4 | ZSTD) {
        0 => entry.payload.len() as u64,
        _ => number(entry.bytes, 56, 8).unwrap_or(u64::MAX),
    })
}

/// If a frame that expands to `len` bytes holds a cubin for an architecture: a fat binary of that
/// frame, and the cubin.
pub(crate) fn wrap_frame(frame: &[u8], len: u64, gpu: &str) -> Option<(Vec<u8>, Vec<u8>)> {
    const EM_CUDA: u64 = 190;
    let elf = zstd::front::<64>(frame).filter(|_| len <= MODULE_BYTES as u64)?;
    // From version 8 of NVIDIA's ABI, the architecture is in the second byte of the flags.
    let arch = elf[if elf[8] < 8 { 48 } else { 49 }].into();
    let entry = FatBinaryEntry { bytes: &[], payload: &[], kind: CUBIN, arch, flags: ZSTD };
    let is_cubin = elf.starts_with(&object::elf::ELFMAG) && number(&elf, 18, 2) == Ok(EM_CUDA);
    if !is_cubin || !entry.runs_on(arch_number(gpu).ok()?) {
        return None;
    }
    let mut cubin = zstd::expand(frame, len).ok()?;
    cubin.truncate(image_len(|len| cubin.get(..len)).ok()?);
    let packed = frame.len() as u64;
    let header = [ENTRY_HEADER_BYTES << 32 | CUBIN, packed, packed, arch << 32, 0, ZSTD, 0, len];
    Some((with_one_entry(&[header.map(u64::to_le_bytes).as_flattened(), frame]), cubin))
}

/// A fat binary of the entry with these parts.
fn with_one_entry(parts: &[&[u8]]) -> Vec<u8> {
    let len: u64 = parts.iter().map(|part| part.len() as u64).sum();
    [&[MAGIC, VERSION_AND_SIZE, &len.to_le_bytes()], parts].concat().concat()
}

fn arch_number(gpu: &str) -> Result<u64, Error> {
    let arch = gpu.strip_prefix("sm_").and_then(|digits| digits.parse().ok());
    arch.ok_or_else(|| Error::Unsupported(format!("the architecture {gpu}")))
}

/// The length of a fat binary, from its first [`HEADER_BYTES`].
pub(crate) fn fat_binary_len(image: Source) -> Result<u64, Error> {
    let header = &copy(image, 0, HEADER_BYTES)?;
    Ok(number(header, 6, 2)?.saturating_add(number(header, 8, 8)?))
}

struct FatBinaryEntry<'a> {
    /// All of it, header included.
    bytes: &'a [u8],
    payload: &'a [u8],
    kind: u64,
    arch: u64,
    flags: u64,
}

impl FatBinaryEntry<'_> {
    /// Machine code runs on later GPUs of its generation, and PTX on all later ones.
    fn runs_on(&self, arch: u64) -> bool {
        match self.kind {
            PTX | CUBIN if self.flags & EXCLUSIVE != 0 => self.arch == arch,
            PTX => self.arch <= arch,
            CUBIN => self.arch <= arch && self.arch / 10 == arch / 10,
            _ => false,
        }
    }

    fn target(&self) -> Option<String> {
        let kind = match self.kind {
            PTX => "compute",
            CUBIN => "sm",
            _ => return None,
        };
        Some(format!("{kind}_{}{}", self.arch, if self.flags & EXCLUSIVE != 0 { "a" } else { "" }))
    }
}

/// Machine code before PTX, and then the newest.
fn best_entry<'a>(image: &'a [u8], gpu: &str) -> Result<FatBinaryEntry<'a>, Error> {
    let arch = arch_number(gpu)?;
    let entries = entries(image)?;
    let found = entries.iter().filter_map(FatBinaryEntry::target).take(64).collect();
    let usable = entries.into_iter().rev().filter(|entry| entry.runs_on(arch));
    let best = usable.max_by_key(|entry| (entry.kind, entry.arch, entry.flags & EXCLUSIVE));
    best.ok_or_else(|| Error::NoCode { gpu: gpu.into(), found })
}

fn entries(image: &[u8]) -> Result<Vec<FatBinaryEntry<'_>>, Error> {
    let mut rest = slice(image, number(image, 6, 2)?, number(image, 8, 8)?)?;
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let header = number(rest, 4, 4)?;
        let len = number(rest, 8, 8)?;
        if header < ENTRY_HEADER_BYTES {
            return Err(Error::malformed("an entry's header is too short"));
        }
        let payload = slice(rest, header, len)?;
        let (bytes, after) = rest.split_at((header + len) as usize);
        let kind = number(bytes, 0, 2)?;
        let arch = number(bytes, 28, 4)?;
        let flags = number(bytes, 40, 8)?;
        entries.push(FatBinaryEntry { bytes, payload, kind, arch, flags });
        rest = after;
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each entry is its kind, architecture, flags, payload and expanded length.
    fn fat_binary(entries: &[(u64, u64, u64, &[u8], u64)]) -> Vec<u8> {
        let encode = |&(kind, arch, flags, payload, len): &(u64, u64, u64, &[u8], u64)| {
            let size = payload.len() as u64;
            let header = [64 << 32 | kind, size, size, arch << 32, 0, flags, 0, len];
            [header.map(u64::to_le_bytes).as_flattened(), payload].concat()
        };
        let entries: Vec<_> = entries.iter().flat_map(encode).collect();
        let header = [0x0010_0001_ba55_ed50, entries.len() as u64].map(u64::to_le_bytes);
        [header.as_flattened(), &entries].concat()
    }

    #[test]
    fn each_gpu_gets_its_own_code_and_no_other() {
        let image = fat_binary(&[
            (CUBIN, 80, 0, b"sm_80", 0),
            (CUBIN, 90, 0, b"sm_90", 0),
            (CUBIN, 90, EXCLUSIVE, b"sm_90a", 0),
            (PTX, 90, EXCLUSIVE, b"compute_90a", 0),
            (PTX, 86, 0, b"compute_86", 0),
            (8, 90, 0, b"for a linker", 0),
        ]);
        for (arch, wanted) in [("sm_89", "sm_80"), ("sm_90", "sm_90a"), ("sm_100", "compute_86")] {
            let selected = select(&image, arch).unwrap();
            assert_eq!(selected.len(), 16 + 64 + wanted.len());
            assert_eq!(code(&selected, arch).unwrap(), wanted.as_bytes());
        }
        let error = select(&image, "sm_75").unwrap_err().to_string();
        assert!(error.ends_with("[sm_80, sm_90, sm_90a, compute_90a, compute_86]"), "{error}");
        assert_eq!(fat_binary_len(&crate::fields::in_memory(&image)), Ok(image.len() as u64));
        assert!((4..image.len()).all(|len| select(&image[..len], "sm_90").is_err()));
    }

    #[test]
    fn only_the_variables_of_nvidias_own_headers_count_as_constant() {
        let internal = |path| format!("_ZN34_INTERNAL_0a1b2c3d_4_a_cu_0a1b2c3d{path}");
        assert!(is_constant(&internal("4cuda3std3__45__cpo5beginE"), Some(1)));
        assert!(is_constant("_ZN6thrust3seqE", Some(1)) && is_constant("$str$1", None));
        assert!(!is_constant(&internal("4flagE"), Some(1)) && !is_constant("mrg32k3aM1x", None));
        assert!(is_state(b".nv.constant3", "scale", 4) && is_state(b".nv.global", "_ZZ1fvE1n", 4));
        assert!(!is_state(b".nv.constant3", "_ZZ1fvE1n", 4) && !is_state(b".nv.shared", "tile", 4));
        assert!(!is_constant("_ZN6thrust5countE", Some(4)));
        assert!(!is_constant("_ZN4cuda5foundE", Some(1)));
        assert!(!is_constant("_ZZ1kIN6thrust4plusEEvvE4flag", Some(1)));
    }

    #[test]
    fn an_entry_expands_to_its_stated_size_and_within_the_limit() {
        let text = b".version 8.0 ".repeat(50);
        let zstd = zstd::compress(&text);
        for (flag, packed) in [(LZ4, lz4_flex::block::compress(&text)), (ZSTD, zstd)] {
            let expand = |len| {
                code(&fat_binary(&[(PTX, 90, flag, &packed, len)]), "sm_90").map(Cow::into_owned)
            };
            assert_eq!(expand(650), Ok(text.clone()));
            assert!(expand(649).is_err() && expand(651).is_err());
            assert_eq!(expand(MODULE_BYTES as u64 + 1), Err(Error::TooLarge));
        }
    }
}
