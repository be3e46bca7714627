//! Checks a peer's code object before the driver sees it.
//!
//! The driver takes an image with no length, and believes the sizes and pointers inside it.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};

use evenbeat_codeobj::nvidia::{is_constant, is_managed, is_state};
use evenbeat_codeobj::{EMPTY_SECTIONS, SLACK_BYTES};
use object::LittleEndian as LE;
use object::elf::{FileHeader64, SHT_SYMTAB, STT_OBJECT};
use object::read::SectionIndex;
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};

use super::relocations::{self, HOST_CALLS};

const ELF_MAGIC: &[u8] = b"\x7fELF";
/// NVIDIA's kind of symbol for a variable.
const STT_CUDA_OBJECT: u8 = 13;
/// The function through which it takes memory from the heap.
const HEAP_CALL: &str = "malloc";
/// A part of the name of each through which it launches another.
const LAUNCH_CALL: &str = "LaunchDevice";

/// PTX, or a cubin that ends where it says it does.
#[derive(Debug, Default)]
pub struct Image {
    /// The bytes from `start` on, which is aligned, and then a NUL.
    bytes: Vec<u8>,
    start: usize,
    /// Names that may be variables. The driver cannot list those, but it can confirm one. Each says
    /// whether it is managed.
    pub names: BTreeMap<String, bool>,
    /// Whether any of its kernels may call on the host.
    pub calls_host: bool,
    /// Whether one may do so through the driver, although there is a console.
    pub loses_text: bool,
    /// Whether one may launch others.
    pub launches_children: bool,
    /// Whether it may have variables or use the heap.
    pub has_state: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadImage {
    #[error("the code object is not PTX, a cubin or a fat binary")]
    Unknown,
    #[error("the cubin is cut short or malformed")]
    Cubin,
}

impl Image {
    /// A vector with [`SLACK_BYTES`] to spare is seldom copied, which counts where a program has
    /// gigabytes of code.
    pub fn check(bytes: impl Into<Vec<u8>>) -> Result<Self, BadImage> {
        let mut bytes = bytes.into();
        let mut image = Self::default();
        image.read_code(&bytes)?;
        bytes.reserve_exact(SLACK_BYTES);
        let start = bytes.as_ptr().addr().wrapping_neg() % SLACK_BYTES;
        bytes.splice(..0, std::iter::repeat_n(0, start));
        bytes.push(0);
        Ok(Self { bytes, start, ..image })
    }

    pub fn as_ptr(&self) -> *const c_void {
        self.bytes[self.start..].as_ptr().cast()
    }

    /// Has its kernels print through our functions. PTX is first compiled, with the function given.
    pub fn redirect(
        &mut self,
        functions: [u64; 2],
        compile: impl FnOnce(&CStr) -> Option<Vec<u8>>,
    ) -> Result<(), BadImage> {
        let mut bytes = std::mem::take(&mut self.bytes);
        bytes.drain(..self.start);
        if !bytes.starts_with(ELF_MAGIC) {
            // If that fails, so will the load, which says why.
            bytes = CStr::from_bytes_until_nul(&bytes).ok().and_then(compile).unwrap_or(bytes);
        }
        let loses_text = !relocations::redirect(&mut bytes, functions);
        // A relocation could have changed any of it.
        *self = Self { loses_text, ..Self::check(bytes)? };
        Ok(())
    }

    fn read_code(&mut self, bytes: &[u8]) -> Result<(), BadImage> {
        if bytes.starts_with(ELF_MAGIC) {
            self.read_cubin(bytes).ok_or(BadImage::Cubin)
        } else {
            self.read_ptx(bytes).ok_or(BadImage::Unknown)
        }
    }

    fn read_cubin(&mut self, bytes: &[u8]) -> Option<()> {
        let header = FileHeader64::<LE>::parse(bytes).ok()?;
        header.endian().ok()?;
        for segment in header.program_headers(LE, bytes).ok()? {
            segment.data(LE, bytes).ok()?;
        }
        let sections = header.sections(LE, bytes).ok()?;
        for section in sections.iter() {
            sections.section_name(LE, section).ok()?;
            if !EMPTY_SECTIONS.contains(&section.sh_type(LE)) {
                section.data(LE, bytes).ok()?;
            }
        }
        let symbols = sections.symbols(LE, bytes, SHT_SYMTAB).ok()?;
        // Symbols can share one long name, so their names could add up to far more than the file.
        let mut allowance = bytes.len();
        for symbol in symbols.iter() {
            let name = String::from_utf8_lossy(symbols.symbol_name(LE, symbol).ok()?);
            allowance = allowance.checked_sub(name.len())?;
            self.calls_host |= HOST_CALLS.contains(&&*name);
            self.has_state |= name == HEAP_CALL;
            self.launches_children |= name.contains(LAUNCH_CALL);
            if matches!(symbol.st_type(), STT_OBJECT | STT_CUDA_OBJECT) {
                let section = sections.section(SectionIndex(symbol.st_shndx(LE).into()));
                let section = section.and_then(|it| sections.section_name(LE, it));
                let size = symbol.st_size.get(LE);
                self.has_state |= section.is_ok_and(|section| is_state(section, &name, size));
                self.names.insert(name.into_owned(), is_managed(symbol.st_other));
            }
        }
        Some(())
    }

    fn read_ptx(&mut self, bytes: &[u8]) -> Option<()> {
        // The driver's other formats, some of which hold pointers, begin with a byte above 127 or
        // a control character.
        bytes.first().filter(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace())?;
        let text = str::from_utf8(bytes.split(|&byte| byte == 0).next()?).ok()?;
        text.find(".version")?;
        let mut declaring = false;
        let mut managed = false;
        for word in text.split(|c: char| c.is_ascii_whitespace() || "[;=,()".contains(c)) {
            self.calls_host |= HOST_CALLS.contains(&word);
            declaring |= matches!(word, ".global" | ".const");
            managed |= word == ".managed";
            self.has_state |= word == HEAP_CALL;
            if declaring && word.starts_with(|c: char| c != '.' && !c.is_ascii_digit()) {
                self.has_state |= !is_constant(word, None);
                *self.names.entry(word.to_owned()).or_default() |= std::mem::take(&mut managed);
                declaring = false;
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PTX: &[u8] =
        b".version 7.0\n.visible .global .attribute(.managed) .align 4 .u32 count = 1;\n\
        .const .align 8 .b8 table[16];\n.entry k() { ld.global.u32 %r, [other]; }";

    /// Any ELF file serves, since the driver judges whose code it is.
    fn elf() -> &'static [u8] {
        evenbeat_kernels::amd_code("gfx90a").unwrap()
    }

    #[test]
    fn variables_are_found_in_ptx() {
        let image = Image::check(PTX).unwrap();
        assert_eq!(Vec::from_iter(image.names), [("count".into(), true), ("table".into(), false)]);
        assert!(!image.calls_host && image.has_state);
        assert!(
            !Image::check(
                b".version 7.0\n.global .b8 $str[2];\n.entry k() { ld.global.u32 %r, [a]; }"
            )
            .unwrap()
            .has_state
        );
        assert!(Image::check(b".version 7.0\n.extern .func vprintf(").unwrap().calls_host);
    }

    #[test]
    fn ptx_of_any_length_gets_a_nul() {
        for len in 8..25 {
            let Image { bytes, start, .. } = Image::check(&PTX[..len]).unwrap();
            assert_eq!(bytes[start..], [&PTX[..len], &[0]].concat());
        }
    }

    #[test]
    fn a_wrapper_that_holds_a_pointer_is_refused() {
        let wrapper = [&0x4662_43b1_u32.to_le_bytes()[..], b".version"].concat();
        assert_eq!(Image::check(wrapper).unwrap_err(), BadImage::Unknown);
        assert_eq!(Image::check([]).unwrap_err(), BadImage::Unknown);
    }

    #[test]
    fn an_image_that_is_cut_short_is_refused() {
        assert!(Image::check(elf()).unwrap().names.contains_key("evenbeat_seal.kd"));
        for len in (4..elf().len()).step_by(997) {
            assert_eq!(Image::check(&elf()[..len]).unwrap_err(), BadImage::Cubin);
        }
    }

    #[test]
    fn a_section_that_lies_outside_its_file_is_refused() {
        let mut bytes = elf().to_vec();
        let first_size = usize::from_le_bytes(*bytes[0x28..].first_chunk().unwrap()) + 64 + 32;
        bytes[first_size + 4] = 1;
        assert_eq!(Image::check(bytes).unwrap_err(), BadImage::Cubin);
    }
}
