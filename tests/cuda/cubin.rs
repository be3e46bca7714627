//! Reads from a cubin what a driver would say of it, as far as the stand-in needs.

use evenbeat_codeobj::nvidia::{is_managed, is_state};
use evenbeat_core::device::{
    DeviceAddr, Extent, GlobalInfo, KernelInfo, ModuleInfo, NvidiaKernel, Param,
};
use object::LittleEndian as LE;
use object::elf::{FileHeader64, SHT_SYMTAB, STT_FUNC, STT_OBJECT};
use object::read::SectionIndex;
use object::read::elf::{FileHeader, SectionHeader, Sym};

const IS_KERNEL: u8 = 0x10;
const STT_CUDA_OBJECT: u8 = 13;
/// The tags of an argument's place, for short lists and for long ones.
const PARAM: u8 = 0x17;
const LONG_PARAM: u8 = 0x45;

/// Its variables are put at `next` and on.
pub fn read(bytes: &[u8], next: &mut DeviceAddr) -> Option<ModuleInfo> {
    let sections = FileHeader64::<LE>::parse(bytes).ok()?.sections(LE, bytes).ok()?;
    let symbols = sections.symbols(LE, bytes, SHT_SYMTAB).ok()?;
    let mut info = ModuleInfo::default();
    let by_name: std::collections::HashMap<_, _> =
        sections.iter().filter_map(|it| Some((sections.section_name(LE, it).ok()?, it))).collect();
    for symbol in symbols.iter() {
        let name = String::from_utf8_lossy(symbols.symbol_name(LE, symbol).ok()?).into_owned();
        if [STT_OBJECT, STT_CUDA_OBJECT].contains(&symbol.st_type()) {
            let extent = Extent { addr: *next, len: symbol.st_size.get(LE) };
            *next = next.offset(extent.len.next_multiple_of(256));
            let section = sections.section(SectionIndex(symbol.st_shndx(LE).into()));
            let section = section.and_then(|it| sections.section_name(LE, it)).unwrap_or_default();
            info.has_state |= is_state(section, &name, extent.len);
            info.globals.push(GlobalInfo { name, extent, is_managed: is_managed(symbol.st_other) });
        } else if symbol.st_type() == STT_FUNC && symbol.st_other & IS_KERNEL != 0 {
            let notes = by_name.get(format!(".nv.info.{name}").as_bytes())?.data(LE, bytes).ok()?;
            let nvidia =
                NvidiaKernel { versions: [90; 2], unit_blocks: 32, ..NvidiaKernel::default() };
            let params = params(notes)?;
            info.kernels.push(KernelInfo {
                name,
                params,
                max_block_threads: 1024,
                registers: 32,
                nvidia,
                ..KernelInfo::default()
            });
        }
    }
    Some(info)
}

/// Each note has a format, a tag and 16 bits, which in format 4 are the length of what follows.
fn params(mut notes: &[u8]) -> Option<Vec<Param>> {
    let mut params = Vec::new();
    while let Some((&[format, tag, low, high], rest)) = notes.split_first_chunk() {
        let value;
        (value, notes) = rest.split_at_checked(if format == 4 {
            u16::from_le_bytes([low, high]).into()
        } else {
            0
        })?;
        if let ([_, place, size], PARAM | LONG_PARAM) = (value.as_chunks().0, tag) {
            let size = u32::from_le_bytes(*size);
            let size = if tag == PARAM { size >> 18 } else { size & 0xffff };
            params.push(Param { offset: u32::from_le_bytes(*place) >> 16, size });
        }
    }
    params.sort_by_key(|param| param.offset);
    Some(params)
}
