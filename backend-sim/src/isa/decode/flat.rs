//! The FLAT and MUBUF encodings, which share their opcodes.

use super::decoder::{Decoder, LITERAL};
use super::image::{BufferFields, decode_formatted};
use crate::isa::access::atomic::{self, Combine};
use crate::isa::access::transfer::{Action, Size};
use crate::isa::access::{Access, Addressing, BufferAddressing, ToShared};
use crate::isa::inst::Inst;
use crate::isa::operand::Type;
use crate::{Arch, Fault};

/// In place of a scalar base.
const NO_BASE: u32 = 0x7f;

/// Flat, scratch and global instructions.
pub fn decode_flat(d: &mut Decoder) -> Result<Inst, Fault> {
    let addr = d.field(32..40);
    let base = d.field(48..55);
    let offset = d.signed(0..13);
    let based = base != NO_BASE;
    let segment = d.field(14..16);
    // From gfx942 on, this bit of a scratch instruction says that it has a vector address.
    let scratch_flag = segment == 1 && d.arch >= Arch::Gfx942;
    let (prefix, addressing) = match segment {
        0 => ("flat", Addressing::Flat { addr: d.vector(addr, 2, false), offset: offset & 0xfff }),
        1 => {
            let has_addr = if scratch_flag { d.flag(13) } else { !based };
            let addr = has_addr.then(|| d.vector(addr, 1, false));
            (
                "scratch",
                Addressing::Private { addr, base: based.then(|| d.scalar(base, 1)), offset },
            )
        }
        2 => {
            let addr = d.vector(addr, if based { 1 } else { 2 }, false);
            ("global", Addressing::Global { addr, base: based.then(|| d.scalar(base, 2)), offset })
        }
        _ => return Err(d.unknown()),
    };
    // gfx90a has a flag for a load to shared memory, and later targets have opcodes.
    let to_shared = match (d.field(18..25), d.arch) {
        _ if segment == 0 => None,
        (opcode, Arch::Gfx90a) => d.flag(13).then_some(opcode),
        (opcode @ 0x26..=0x2a, _) => Some(opcode - 0x16),
        (0x7d, Arch::Gfx950) => Some(0x17),
        (0x7e, Arch::Gfx950) => Some(0x16),
        _ => None,
    };
    if let Some(opcode) = to_shared {
        let inst = load_to_shared(d, prefix, opcode, addressing, offset)?;
        if d.arch != Arch::Gfx90a {
            d.name = d.name.replace("load", "load_lds").into();
        }
        return Ok(inst);
    }
    let action = action(d, prefix, d.field(56..64), d.flag(16))?;
    if d.flag(13) && !scratch_flag {
        return Err(d.unsupported("lds"));
    }
    Ok(Inst::Access(Access { addressing, action }))
}

pub fn decode_buffer(d: &mut Decoder) -> Result<Inst, Fault> {
    let cache_control = match (d.field(18..25), d.arch) {
        (0x28, _) => Some("buffer_wbl2"),
        (0x29, Arch::Gfx90a) => Some("buffer_invl2"),
        (0x29, _) => Some("buffer_inv"),
        (0x3e, _) => Some("buffer_wbinvl1"),
        (0x3f, _) => Some("buffer_wbinvl1_vol"),
        _ => None,
    };
    if let Some(name) = cache_control {
        d.name = name.into();
        return Ok(Inst::Nothing);
    }
    if d.field(56..64) == LITERAL {
        return Err(d.unknown());
    }
    let has_addr = d.flag(12);
    let has_index = d.flag(13);
    if let opcode @ ..8 = d.field(18..25) {
        let [index, data, base] = [32, 40, 56].map(|at| d.field(at..at + 8));
        let (resource, offset) = (4 * d.field(48..53), d.field(0..12));
        let is_plain = has_index && !has_addr && !d.flag(16) && !d.flag(55);
        let fields = BufferFields { opcode, data, index, resource, base, offset, is_plain };
        return decode_formatted(d, &fields);
    }
    let words = u8::from(has_addr) + u8::from(has_index);
    let first = (words > 0).then(|| d.vector(d.field(32..40), words, false));
    let addressing = Addressing::Buffer(BufferAddressing {
        buffer: d.scalar(4 * d.field(48..53), 4),
        index: first.filter(|_| has_index),
        addr: first.filter(|_| has_addr).map(|first| first + u16::from(has_index)),
        base: d.source(d.field(56..64), Type::Int32)?,
        offset: d.field(0..12),
        chooses_check: false,
    });
    if d.flag(16) {
        return load_to_shared(d, "buffer", d.field(18..25), addressing, d.field(0..12).into());
    }
    let action = action(d, "buffer", d.field(40..48), d.flag(14))?;
    Ok(Inst::Access(Access { addressing, action }))
}

/// `opcode` is that of the same load to registers.
fn load_to_shared(
    d: &mut Decoder,
    prefix: &str,
    opcode: u32,
    addressing: Addressing,
    offset: i64,
) -> Result<Inst, Fault> {
    let &(_, name, size) = MOVES.iter().find(|row| row.0 == opcode).ok_or_else(|| d.unknown())?;
    d.name = format!("{prefix}_{name}").into();
    if !matches!((opcode, d.arch), (0x10..=0x14, _) | (0x16 | 0x17, Arch::Gfx950)) {
        return Err(d.unsupported("lds"));
    }
    let load = Access { addressing, action: Action::Load { dest: 0, size } };
    let m0_mask = d.arch.shared_bytes().next_power_of_two() - 1;
    Ok(Inst::ToShared(Box::new(ToShared { load, words: size.words(), offset, m0_mask })))
}

fn action(d: &mut Decoder, prefix: &str, dest: u32, returns: bool) -> Result<Action, Fault> {
    let opcode = d.field(18..25);
    let data = d.field(40..48);
    let accumulator = d.flag(55);
    if let Some(&(_, name, size)) = MOVES.iter().find(|row| row.0 == opcode) {
        d.name = format!("{prefix}_{name}").into();
        return Ok(if name.starts_with("load") {
            Action::Load { dest: d.vector(dest, size.words(), accumulator), size }
        } else {
            Action::Store { data: d.vector(data, size.words(), accumulator), size }
        });
    }
    let integer = INTEGER_ATOMICS.get((opcode % 0x20) as usize).filter(|_| opcode >= 0x40);
    let (name, wide, combine) = match (integer, FLOAT_ATOMICS.iter().find(|row| row.0 == opcode)) {
        (Some(&(name, narrow, _)), _) if opcode < 0x60 => (name.to_owned(), false, narrow),
        (Some(&(name, _, wide)), _) => (format!("{name}_x2"), true, wide),
        (_, Some(&(_, name, combine))) => (name.to_owned(), name.ends_with("64"), combine),
        _ => return Err(d.unknown()),
    };
    d.name = format!("{prefix}_atomic_{name}").into();
    let words = 1 + u8::from(wide);
    let data_words = if name.starts_with("cmpswap") { 2 * words } else { words };
    let data = d.vector(data, data_words, accumulator);
    let dest = match prefix {
        "buffer" => returns.then_some(data),
        _ => returns.then(|| d.vector(dest, words, accumulator)),
    };
    Ok(Action::Atomic { dest, data: [data, data + u16::from(words)], wide, combine })
}

const MOVES: &[(u32, &str, Size)] = &[
    (0x10, "load_ubyte", Size::unsigned(1)),
    (0x11, "load_sbyte", Size::signed(1)),
    (0x12, "load_ushort", Size::unsigned(2)),
    (0x13, "load_sshort", Size::signed(2)),
    (0x14, "load_dword", Size::unsigned(4)),
    (0x15, "load_dwordx2", Size::unsigned(8)),
    (0x16, "load_dwordx3", Size::unsigned(12)),
    (0x17, "load_dwordx4", Size::unsigned(16)),
    (0x18, "store_byte", Size::unsigned(1)),
    (0x19, "store_byte_d16_hi", Size::unsigned(1).upper()),
    (0x1a, "store_short", Size::unsigned(2)),
    (0x1b, "store_short_d16_hi", Size::unsigned(2).upper()),
    (0x1c, "store_dword", Size::unsigned(4)),
    (0x1d, "store_dwordx2", Size::unsigned(8)),
    (0x1e, "store_dwordx3", Size::unsigned(12)),
    (0x1f, "store_dwordx4", Size::unsigned(16)),
    (0x20, "load_ubyte_d16", Size::unsigned(1).lower()),
    (0x21, "load_ubyte_d16_hi", Size::unsigned(1).upper()),
    (0x22, "load_sbyte_d16", Size::signed(1).lower()),
    (0x23, "load_sbyte_d16_hi", Size::signed(1).upper()),
    (0x24, "load_short_d16", Size::unsigned(2).lower()),
    (0x25, "load_short_d16_hi", Size::unsigned(2).upper()),
];

/// On one word from opcode 0x40, and on two from 0x60.
const INTEGER_ATOMICS: &[(&str, Combine, Combine)] = &[
    ("swap", atomic::SWAP, atomic::SWAP),
    ("cmpswap", atomic::COMPARE_SWAP, atomic::COMPARE_SWAP),
    ("add", atomic::ADD, atomic::ADD),
    ("sub", atomic::SUBTRACT, atomic::SUBTRACT),
    ("smin", atomic::signed_min::<32>, atomic::signed_min::<64>),
    ("umin", atomic::MIN, atomic::MIN),
    ("smax", atomic::signed_max::<32>, atomic::signed_max::<64>),
    ("umax", atomic::MAX, atomic::MAX),
    ("and", atomic::AND, atomic::AND),
    ("or", atomic::OR, atomic::OR),
    ("xor", atomic::XOR, atomic::XOR),
    ("inc", atomic::INCREMENT, atomic::INCREMENT),
    ("dec", atomic::DECREMENT, atomic::DECREMENT),
];

const FLOAT_ATOMICS: &[(u32, &str, Combine)] = &[
    (0x4d, "add_f32", atomic::add::<f32>),
    (0x4e, "pk_add_f16", atomic::ADD_HALVES),
    (0x4f, "add_f64", atomic::add::<f64>),
    (0x50, "min_f64", atomic::min::<f64>),
    (0x51, "max_f64", atomic::max::<f64>),
    (0x52, "pk_add_bf16", atomic::ADD_BFLOATS),
];
