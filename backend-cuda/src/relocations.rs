//! Points a cubin's calls of `vprintf` and `__assertfail` at other functions.
//!
//! It names those in relocations, which the driver would fill with the addresses of its own. They are
//! filled here instead, and taken out. Ours use the caller's stack, so a kernel that would fill that is made
//! to ask for more.

use object::LittleEndian as LE;
use object::elf::{FileHeader64, SHT_REL, SHT_RELA, SectionHeader64};
use object::read::SectionIndex;
use object::read::elf::{FileHeader, SectionHeader};

/// The functions through which a kernel reaches its host.
pub const HOST_CALLS: [&str; 2] = ["vprintf", "__assertfail"];

/// NVIDIA's kinds of relocation: a 64-bit word, and the target of a call before and from Hopper.
const R_CUDA_64: u32 = 2;
const R_CUDA_ABS47_34: u32 = 58;
const R_CUDA_ABS55_16_34: u32 = 75;

/// What our functions may use of a thread's stack.
pub const CALL_STACK_BYTES: u32 = 128;
/// A thread has this much, unless its kernel or the program asks for more.
const DEFAULT_STACK_BYTES: u32 = 1024;
/// How `.nv.info` starts the entry with the stack that a kernel asks for. Its symbol and that size follow.
const MIN_STACK_SIZE: [u8; 4] = [SIZED, 0x12, 8, 0];
/// The form of an entry whose second half is the size of what follows.
const SIZED: u8 = 4;

/// Points a cubin's calls on its host at these functions. Says whether it could do so for all.
pub fn redirect(cubin: &mut [u8], functions: [u64; 2]) -> bool {
    let Some(tables) = find_calls(cubin) else { return false };
    if !tables.is_empty() {
        lengthen_stacks(cubin);
    }
    let mut is_whole = true;
    for Relocations { entries, entry_bytes, size_field, calls } in tables {
        let mut kept = Vec::new();
        let mut calls = calls.into_iter().peekable();
        for (index, at) in entries.clone().step_by(entry_bytes).enumerate() {
            let call = calls.next_if(|call| call.index == index);
            let filled = call.map(|it| fill(cubin, &it, functions[it.function]).is_some());
            is_whole &= filled != Some(false);
            if filled != Some(true) {
                kept.extend_from_slice(&cubin[at..at + entry_bytes]);
            }
        }
        cubin[entries.start..][..kept.len()].copy_from_slice(&kept);
        cubin[size_field..][..8].copy_from_slice(&(kept.len() as u64).to_le_bytes());
    }
    is_whole
}

/// A section of relocations that names some of the [`HOST_CALLS`]. All places are in the file.
struct Relocations {
    entries: std::ops::Range<usize>,
    entry_bytes: usize,
    size_field: usize,
    calls: Vec<Call>,
}

struct Call {
    index: usize,
    kind: u32,
    function: usize,
    /// From the place to fill to the end of its section.
    place: std::ops::Range<usize>,
}

fn find_calls(cubin: &[u8]) -> Option<Vec<Relocations>> {
    let header = FileHeader64::<LE>::parse(cubin).ok()?;
    let sections = header.sections(LE, cubin).ok()?;
    let range = |section: &SectionHeader64<LE>| {
        let start = section.sh_offset(LE) as usize;
        Some(start..start.checked_add(section.data(LE, cubin).ok()?.len())?)
    };
    let mut tables = Vec::new();
    // Sections can share their bytes, so their entries could add up to far more than the file.
    let mut allowance = cubin.len();
    let symbols = sections.symbols(LE, cubin, object::elf::SHT_SYMTAB).ok()?;
    let function_of = |symbol: &_| {
        let name = symbols.symbol_name(LE, symbol).ok()?;
        HOST_CALLS.iter().position(|call| call.as_bytes() == name)
    };
    let functions: Vec<_> = symbols.iter().map(function_of).collect();
    for (number, section) in sections.enumerate() {
        let entry_bytes = match section.sh_type(LE) {
            SHT_REL => 16,
            SHT_RELA => 24,
            _ => continue,
        };
        let entries = range(section).filter(|it| it.len() % entry_bytes == 0)?;
        allowance = allowance.checked_sub(entries.len())?;
        let mut calls = Vec::new();
        for (index, entry) in cubin[entries.clone()].chunks(entry_bytes).enumerate() {
            let [offset, info] = [0, 1].map(|at| u64::from_le_bytes(entry.as_chunks().0[at]));
            let symbol = (info >> 32) as usize;
            let Some(function) = functions.get(symbol).copied().flatten() else { continue };
            let target = range(sections.section(SectionIndex(section.sh_info(LE) as usize)).ok()?)?;
            let place = target.start.checked_add(offset as usize)?..target.end;
            calls.push(Call { index, kind: info as u32, function, place });
        }
        let size_field = header.e_shoff(LE) as usize
            + number.0 * size_of::<SectionHeader64<LE>>()
            + std::mem::offset_of!(SectionHeader64<LE>, sh_size);
        tables.extend((!calls.is_empty()).then_some(Relocations {
            entries,
            entry_bytes,
            size_field,
            calls,
        }));
    }
    Some(tables)
}

fn lengthen_stacks(cubin: &mut [u8]) -> Option<()> {
    let sections = FileHeader64::<LE>::parse(&*cubin).ok()?.sections(LE, &*cubin).ok()?;
    let (start, len) = sections.section_by_name(LE, b".nv.info")?.1.file_range(LE)?;
    let mut rest = cubin.get_mut(start as usize..)?.get_mut(..len as usize)?;
    while let Some(&head) = rest.first_chunk::<4>() {
        let size = if head[0] == SIZED { u16::from_le_bytes([head[2], head[3]]) } else { 0 };
        let entry;
        (entry, rest) = rest.split_at_mut_checked(4 + usize::from(size))?;
        if let Some(bytes) = entry.last_chunk_mut().filter(|_| head == MIN_STACK_SIZE) {
            // The largest number means that the compiler does not know.
            let longer = u32::from_le_bytes(*bytes).checked_add(CALL_STACK_BYTES);
            *bytes = longer.filter(|&it| it > DEFAULT_STACK_BYTES).map_or(*bytes, u32::to_le_bytes);
        }
    }
    Some(())
}

fn fill(cubin: &mut [u8], call: &Call, address: u64) -> Option<()> {
    let place = cubin.get_mut(call.place.clone())?;
    let words = u128::from(address / 4);
    let bits = match call.kind {
        R_CUDA_64 => return place.first_chunk_mut().map(|word| *word = address.to_le_bytes()),
        R_CUDA_ABS47_34 => words << 34,
        R_CUDA_ABS55_16_34 => (words & 0xff) << 16 | (words >> 8) << 34,
        _ => return None,
    };
    let instruction = place.first_chunk_mut()?;
    *instruction = (u128::from_le_bytes(*instruction) | bits).to_le_bytes();
    Some(())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
    const FUNCTIONS: [u64; 2] = [0x7f12_3456_789c, 0x7f00_0000_0100];

    fn cubin(arch: &str, flags: &[&str]) -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        let [source, cubin] = ["k.cu", "k.cubin"].map(|name| folder.path().join(name));
        let text = "#include <cassert>\n#include <cstdio>\n\
                    __global__ void k(int n) { printf(\"%d\", n); assert(n); }\n\
                    __global__ void deep(int n) { volatile int a[2048]; a[n] = n; assert(a[1]); }";
        std::fs::write(&source, text).unwrap();
        let mut nvcc = Command::new(format!("{ROOT}/target/cuda/nvidia/cu13/bin/nvcc"));
        nvcc.args(["-cubin", "-arch", arch]).args(flags).arg(source).arg("-o").arg(&cubin);
        assert!(nvcc.status().unwrap().success());
        std::fs::read(cubin).unwrap()
    }

    /// NVIDIA's disassembler reads these instructions as calls of the first function.
    #[test]
    fn each_kind_of_relocation_is_filled_and_taken_out() {
        for (arch, flags, bytes) in [
            ("sm_80", &[][..], &FUNCTIONS[0].to_le_bytes()[..]),
            ("sm_90", &[], &FUNCTIONS[1].to_le_bytes()),
            ("sm_80", &["-rdc=true"], &[0x43, 0x79, 0, 0, 0x9c, 0x78, 0x56, 0x34, 0x12, 0x7f]),
            ("sm_90", &["-rdc=true"], &[0x43, 0x79, 0x27, 0, 0x78, 0x56, 0x34, 0x12, 0x7f, 0]),
        ] {
            let mut cubin = cubin(arch, flags);
            let has = |cubin: &[u8]| cubin.windows(bytes.len()).any(|it| it == bytes);
            assert!(!has(&cubin) && !find_calls(&cubin).unwrap().is_empty());
            assert!(redirect(&mut cubin, FUNCTIONS));
            assert!(has(&cubin) && find_calls(&cubin).unwrap().is_empty(), "{arch} {flags:?}");
        }
    }

    #[test]
    fn only_a_kernel_whose_frame_leaves_no_room_for_a_call_asks_for_more_stack() {
        let stacks = |cubin: &[u8]| {
            let entries = cubin.windows(12).filter(|it| it.starts_with(&MIN_STACK_SIZE));
            let mut sizes: Vec<_> =
                entries.map(|it| u32::from_le_bytes(*it.last_chunk().unwrap())).collect();
            sizes.sort_unstable();
            sizes
        };
        let mut cubin = cubin("sm_90", &[]);
        assert_eq!(stacks(&cubin), [8, 8192]);
        assert!(redirect(&mut cubin, FUNCTIONS));
        assert_eq!(stacks(&cubin), [8, 8192 + CALL_STACK_BYTES]);
    }

    #[test]
    fn a_cubin_with_any_byte_changed_causes_no_panic() {
        let whole = cubin("sm_90", &[]);
        for at in 0..whole.len() {
            let mut cubin = whole.clone();
            cubin[at] ^= 0xff;
            redirect(&mut cubin, FUNCTIONS);
            assert_eq!(cubin.len(), whole.len());
        }
    }
}
