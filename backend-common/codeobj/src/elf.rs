//! The ELF file of a code object.

use std::collections::BTreeMap;

use object::LittleEndian as Le;
use object::elf::{self, FileHeader64};
use object::read::SymbolIndex;
use object::read::elf::{
    FileHeader, NoteIterator, ProgramHeader, Rela, SectionHeader, SectionTable, Sym, SymbolTable,
};

use crate::fields::slice;
use crate::kernel::{self, Descriptor, Kernel};
use crate::{Error, Target};

/// A linked code object. Its addresses count from where a loader puts it, and all lie within
/// [`memory_bytes`](Self::memory_bytes).
#[derive(Clone, Debug)]
pub struct CodeObject<'a> {
    /// What it was compiled for.
    pub target: Target,
    /// The version of the format, from 3 to 6.
    pub version: u8,
    /// The memory that it takes once loaded.
    pub memory_bytes: u64,
    /// What to copy into that memory. The rest is zeros.
    pub segments: Vec<Segment<'a>>,
    /// What to patch after that.
    pub relocations: Vec<Relocation>,
    /// Its kernels, in the order of its metadata.
    pub kernels: Vec<Kernel>,
    /// The variables that it exports, by name.
    pub globals: Vec<Global>,
    /// Whether it has variables, exported or not, or may use the heap.
    pub has_state: bool,
}

/// A loadable part of a code object.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    /// Where it goes.
    pub addr: u64,
    /// Its contents, up to where only zeros follow.
    pub bytes: &'a [u8],
    /// Whether it holds instructions.
    pub executable: bool,
}

/// A word that depends on where the code object is loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relocation {
    /// Where the word lies.
    pub addr: u64,
    /// Which bytes of the little-endian 64-bit value go there.
    pub bytes: std::ops::Range<usize>,
    /// The value.
    pub value: RelocationValue,
}

/// What a [`Relocation`] stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RelocationValue {
    /// An address in this code object.
    Address(u64),
    /// A number that does not move.
    Absolute(u64),
    /// A symbol that something else must define.
    Undefined(String),
}

/// A variable of a code object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Global {
    /// Its symbol, as mangled.
    pub name: String,
    /// Where it lies.
    pub addr: u64,
    /// Its size.
    pub len: u64,
}

impl<'a> CodeObject<'a> {
    /// Reads a code object, such as [`select`](crate::select) gives.
    pub fn parse(file: &'a [u8]) -> Result<Self, Error> {
        let (target, version) = identify(file)?;
        let header = Header::parse(file)?;
        if header.e_type(Le) != elf::ET_DYN {
            return Err(Error::Unsupported("a code object that is not linked".into()));
        }
        let (segments, memory_bytes) = segments(header, file)?;
        let sections = header.sections(Le, file)?;
        let symbols = sections.symbols(Le, file, elf::SHT_DYNSYM)?;
        let mut objects = objects(&symbols, memory_bytes)?;
        let notes = metadata(header, &sections, file)?;
        let kernels = kernel::from_metadata(&notes, &target, |symbol| {
            let missing = || Error::malformed(format!("the descriptor {symbol:?} is missing"));
            let &(addr, _) = objects.get(symbol).ok_or_else(missing)?;
            let read = |segment: &Segment<'a>| {
                let skip = addr.checked_sub(segment.addr)?;
                slice(segment.bytes, skip, Descriptor::BYTES as u64).ok()?.first_chunk()
            };
            Ok((addr, Descriptor::new(segments.iter().find_map(read).ok_or_else(missing)?)))
        })?;
        kernels.iter().for_each(|kernel| _ = objects.remove(&kernel.symbol));
        // A descriptor whose note was passed over is no variable either.
        objects.retain(|name, &mut (_, len)| {
            !name.ends_with(".kd") || len != Descriptor::BYTES as u64
        });
        let globals = objects.into_iter().map(|(name, (addr, len))| Global { name, addr, len });
        let mut relocations = Vec::new();
        for section in sections.iter().filter(|s| s.sh_flags(Le) & u64::from(elf::SHF_ALLOC) != 0) {
            for entry in section.rela(Le, file)?.map_or(&[][..], |(entries, _)| entries) {
                relocations.extend(relocation(entry, &symbols, memory_bytes)?);
                if relocations.len() > file.len() / size_of_val(entry) {
                    return Err(Error::malformed("its tables of relocations overlap"));
                }
            }
        }
        let globals: Vec<_> = globals.collect();
        let marks = globals.iter().filter(|global| global.name.starts_with(MARK)).count();
        let has_state = globals.len() > marks
            || writable_bytes(&sections) > marks as u64
            || kernels.iter().any(may_use_heap);
        Ok(Self {
            target,
            version,
            memory_bytes,
            segments,
            relocations,
            kernels,
            globals,
            has_state,
        })
    }
}

impl CodeObject<'_> {
    /// Fails if its variables have constructors. Call it unless a runtime will launch the kernel
    /// that the compiler has made of them.
    pub fn check_has_no_constructors(&self) -> Result<(), Error> {
        if self.kernels.iter().any(|kernel| kernel.info.name == "amdgcn.device.init") {
            return Err(Error::Unsupported("a GPU variable with a constructor".into()));
        }
        Ok(())
    }
}

type Header = FileHeader64<Le>;

/// No GPU has more memory than this.
const MAX_MEMORY_BYTES: u64 = 1 << 40;
const MAX_SEGMENTS: usize = 16;
/// Symbols can share their bytes, so the file's size does not bound the sum of their lengths.
const MAX_NAME_BYTES: usize = 64 << 20;
const METADATA_NOTE: u32 = 32;
const OS_ABI_HSA: u8 = 64;
/// Starts the name of a byte that the compiler adds for each source file, and that nothing uses.
const MARK: &str = "__hip_cuid_";

/// The target and the version of a code object.
pub(crate) fn identify(file: &[u8]) -> Result<(Target, u8), Error> {
    let header = Header::parse(file).map_err(|_| Error::Unrecognised)?;
    let ident = header.e_ident();
    if header.e_machine(Le) != elf::EM_AMDGPU || ident.os_abi != OS_ABI_HSA {
        return Err(Error::Unrecognised);
    }
    match ident.abi_version.saturating_add(2) {
        version @ 3..=6 => Ok((Target::from_flags(header.e_flags(Le), version), version)),
        version => Err(Error::Unsupported(format!("code object version {version}"))),
    }
}

fn segments<'a>(header: &Header, file: &'a [u8]) -> Result<(Vec<Segment<'a>>, u64), Error> {
    let mut segments = Vec::new();
    let mut end = 0;
    for segment in header.program_headers(Le, file)? {
        if segment.p_type(Le) != elf::PT_LOAD {
            continue;
        }
        let addr = segment.p_vaddr(Le);
        let len = segment.p_memsz(Le);
        let bytes = segment.data(Le, file).map_err(|()| Error::truncated())?;
        let fits = bytes.len() as u64 <= len && addr.saturating_add(len) <= MAX_MEMORY_BYTES;
        if !fits || addr < end || segments.len() == MAX_SEGMENTS {
            return Err(Error::malformed("its segments are too large, too many or out of order"));
        }
        end = addr + len;
        segments.push(Segment { addr, bytes, executable: segment.p_flags(Le) & elf::PF_X != 0 });
    }
    Ok((segments, end))
}

/// Before version 5 the heap is a variable of the code object's own.
fn may_use_heap(kernel: &Kernel) -> bool {
    kernel.info.calls_host && kernel.hidden.iter().any(|arg| arg.kind == "hidden_heap_v1")
}

/// The bytes that kernels can write. The loader's own tables do not count.
fn writable_bytes(sections: &SectionTable<Header>) -> u64 {
    let is_variables = |section: &&elf::SectionHeader64<Le>| {
        let name = sections.section_name(Le, section).unwrap_or_default();
        section.sh_flags(Le) & u64::from(elf::SHF_WRITE) != 0
            && !matches!(name, b".dynamic" | b".got" | b".relro_padding")
    };
    sections.iter().filter(is_variables).map(|it| it.sh_size(Le)).fold(0, u64::saturating_add)
}

/// Linking leaves a note from each object. Like comgr, this looks in sections only if no segment has any.
fn metadata<'a>(
    header: &Header,
    sections: &SectionTable<'a, Header>,
    file: &'a [u8],
) -> Result<Vec<&'a [u8]>, Error> {
    let segments = header.program_headers(Le, file)?.iter();
    let found = notes(segments.filter_map(|segment| segment.notes(Le, file).transpose()), file)?;
    match found.is_empty() {
        true => notes(sections.iter().filter_map(|it| it.notes(Le, file).transpose()), file),
        false => Ok(found),
    }
}

fn notes<'a>(
    lists: impl Iterator<Item = object::Result<NoteIterator<'a, Header>>>,
    file: &[u8],
) -> Result<Vec<&'a [u8]>, Error> {
    const NOTE_HEADER_BYTES: usize = 12;
    let mut found = Vec::new();
    let mut bytes = 0;
    for list in lists {
        for note in list? {
            let note = note?;
            bytes += NOTE_HEADER_BYTES + note.name_bytes().len() + note.desc().len();
            if bytes > file.len() {
                return Err(Error::malformed("its lists of notes overlap"));
            }
            if note.name() == b"AMDGPU" && note.n_type(Le) == METADATA_NOTE {
                found.push(note.desc());
            }
        }
    }
    Ok(found)
}

/// The address and size of each variable and kernel descriptor.
fn objects(
    symbols: &SymbolTable<Header>,
    memory_bytes: u64,
) -> Result<BTreeMap<String, (u64, u64)>, Error> {
    let mut objects = BTreeMap::new();
    let mut name_bytes = 0;
    for symbol in symbols.iter() {
        let name = symbols.symbol_name(Le, symbol)?;
        name_bytes += name.len();
        if name_bytes > MAX_NAME_BYTES {
            return Err(Error::TooLarge);
        }
        if symbol.st_type() == elf::STT_OBJECT && symbol.is_definition(Le) {
            let addr = symbol.st_value(Le);
            let len = symbol.st_size(Le);
            if addr.saturating_add(len) > memory_bytes {
                return Err(Error::malformed("a symbol lies outside its segments"));
            }
            objects.insert(String::from_utf8_lossy(name).into_owned(), (addr, len));
        }
    }
    Ok(objects)
}

fn relocation(
    entry: &elf::Rela64<Le>,
    symbols: &SymbolTable<Header>,
    memory_bytes: u64,
) -> Result<Option<Relocation>, Error> {
    const NONE: u32 = 0;
    const ABS32_LO: u32 = 1;
    const ABS32_HI: u32 = 2;
    const ABS64: u32 = 3;
    const ABS32: u32 = 6;
    const RELATIVE64: u32 = 13;
    let kind = entry.r_type(Le, false);
    let addr = entry.r_offset(Le);
    let bytes = match kind {
        NONE => return Ok(None),
        ABS32_LO | ABS32 => 0..4,
        ABS32_HI => 4..8,
        ABS64 | RELATIVE64 => 0..8,
        other => return Err(Error::Unsupported(format!("relocation type {other}"))),
    };
    if addr.saturating_add(bytes.len() as u64) > memory_bytes {
        return Err(Error::malformed("a relocation lies outside its segments"));
    }
    let addend = entry.r_addend(Le) as u64;
    let value = if kind == RELATIVE64 {
        RelocationValue::Address(addend)
    } else {
        let symbol = symbols.symbol(SymbolIndex(entry.r_sym(Le, false) as usize))?;
        let sum = symbol.st_value(Le).wrapping_add(addend);
        match symbol.st_shndx(Le) {
            elf::SHN_UNDEF if !symbol.is_weak() => {
                let name = symbols.symbol_name(Le, symbol)?;
                let shown = &name[..name.len().min(256)];
                RelocationValue::Undefined(String::from_utf8_lossy(shown).into_owned())
            }
            elf::SHN_UNDEF | elf::SHN_ABS => RelocationValue::Absolute(sum),
            _ => RelocationValue::Address(sum),
        }
    };
    Ok(Some(Relocation { addr, bytes, value }))
}
