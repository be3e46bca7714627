//! Scalar loads, shared memory, and flat, global, scratch and buffer memory.

use super::{name, names, refuse_as, respell};
use crate::isa::access::atomic::{self, Combine};
use crate::isa::access::transfer::{Action, Size};
use crate::isa::access::{Access, Addressing, BufferAddressing};
use crate::isa::decode::decoder::{Decoder, LITERAL, NULL};
use crate::isa::decode::ds;
use crate::isa::decode::image::{BufferFields, decode_formatted};
use crate::isa::inst::Inst;
use crate::isa::operand::Type;
use crate::isa::scalar::Load;
use crate::{Arch, Fault};

#[rustfmt::skip]
const CDNA_WORDS: &[(&str, &str)] = &[
    ("cmpstore", "cmpst"), ("storexchg", "wrxchg"), ("store", "write"), ("load", "read"),
    ("_2addr_stride64", "2st64"), ("_2addr", "2"), ("_num", ""),
];

/// Where each target has the fields of a vector memory instruction.
struct Fields {
    opcode: u32,
    data: u32,
    dest: u32,
    addr: u32,
    returns: bool,
}

pub fn decode_smem(d: &mut Decoder) -> Result<Inst, Fault> {
    let gfx12 = d.arch == Arch::Gfx1201;
    let stem = name(d, "s_", &names::SMEM, d.field(if gfx12 { 13..19 } else { 18..26 }))?;
    let buffer = stem.starts_with("buffer");
    let offset_register = |d: &mut Decoder| unless_null(d, d.field(57..64), 1);
    let base = |d: &mut Decoder| d.scalar(2 * d.field(0..6), if buffer { 4 } else { 2 });
    if stem.ends_with("inv") {
        return Ok(Inst::Nothing);
    }
    if stem.contains("prefetch") {
        offset_register(d);
        if !stem.ends_with("pc_rel") {
            base(d);
        }
        return Ok(Inst::Nothing);
    }
    let size = stem.split_once("load_").and_then(|(_, suffix)| size(suffix));
    let size = size.ok_or_else(|| d.refused())?;
    Ok(Inst::ScalarLoad(Load {
        dest: d.scalar(d.field(6..13), size.words()),
        size,
        base: base(d),
        buffer,
        offset: d.signed(if gfx12 { 32..56 } else { 32..53 }),
        offset_register: offset_register(d),
    }))
}

pub fn decode_ds(d: &mut Decoder) -> Result<Inst, Fault> {
    let stem = name(d, "ds_", &names::DS, d.field(18..26))?;
    if d.flag(17) {
        return Err(d.unsupported("gds"));
    }
    ds::named(d, &respell(stem, CDNA_WORDS))?.ok_or_else(|| d.refused())
}

/// Flat, scratch and global instructions.
pub fn decode_flat(d: &mut Decoder) -> Result<Inst, Fault> {
    let (fields, segment, base, has_addr, offset) = if d.arch == Arch::Gfx1201 {
        let fields = long_fields(d, d.field(55..63));
        (fields, d.field(24..26), d.field(0..7), d.flag(49), d.signed(72..96))
    } else {
        let [addr, data, dest] = [32, 40, 56].map(|at| d.field(at..at + 8));
        let fields = Fields { opcode: d.field(18..25), data, dest, addr, returns: d.flag(14) };
        let segment = d.field(16..18);
        let offset = if segment == 0 { d.field(0..12).into() } else { d.signed(0..13) };
        (fields, segment, d.field(48..55), d.flag(55), offset)
    };
    let prefix =
        *["flat_", "scratch_", "global_"].get(segment as usize).ok_or_else(|| d.unknown())?;
    let Some(action) = action(d, prefix, &fields)? else { return Ok(Inst::Nothing) };
    let addressing = match segment {
        0 => Addressing::Flat { addr: d.vector(fields.addr, 2, false), offset },
        1 => {
            let addr = has_addr.then(|| d.vector(fields.addr, 1, false));
            Addressing::Private { addr, base: unless_null(d, base, 1), offset }
        }
        _ => {
            let base = unless_null(d, base, 2);
            let addr = d.vector(fields.addr, if base.is_some() { 1 } else { 2 }, false);
            Addressing::Global { addr, base, offset }
        }
    };
    Ok(Inst::Access(Access { addressing, action }))
}

pub fn decode_buffer(d: &mut Decoder) -> Result<Inst, Fault> {
    let (fields, buffer, base, offset, [status, has_addr, has_index]) = if d.arch == Arch::Gfx1201 {
        let fields = long_fields(d, d.field(32..40));
        (fields, d.field(41..48), d.field(0..7), d.field(72..96), [22, 62, 63])
    } else {
        let [addr, data] = [32, 40].map(|at| d.field(at..at + 8));
        let fields =
            Fields { opcode: d.field(18..26), data, dest: data, addr, returns: d.flag(14) };
        (fields, 4 * d.field(48..53), d.field(56..64), d.field(0..12), [53, 54, 55])
    };
    if let Fields { opcode: opcode @ ..8, data, addr: index, .. } = fields {
        let is_plain = d.flag(has_index) && !d.flag(has_addr) && !d.flag(status) && base != LITERAL;
        let fields = BufferFields { opcode, data, index, resource: buffer, base, offset, is_plain };
        return decode_formatted(d, &fields);
    }
    if matches!(fields.opcode, 8..=0xf | 0x26 | 0x27 | 0x80..) {
        return Err(refuse_as(d, "*buffer_*_format_*"));
    }
    let Some(action) = action(d, "buffer_", &fields)? else { return Ok(Inst::Nothing) };
    if d.flag(status) || base == LITERAL {
        return Err(d.unsupported("tfe or a literal"));
    }
    let [has_addr, has_index] = [has_addr, has_index].map(|bit| d.flag(bit));
    let words = u8::from(has_addr) + u8::from(has_index);
    let first = (words > 0).then(|| d.vector(fields.addr, words, false));
    let addressing = Addressing::Buffer(BufferAddressing {
        buffer: d.scalar(buffer, 4),
        index: first.filter(|_| has_index),
        addr: first.filter(|_| has_addr).map(|first| first + u16::from(has_index)),
        base: d.source(base, Type::Int32)?,
        offset,
        chooses_check: true,
    });
    Ok(Inst::Access(Access { addressing, action }))
}

/// Those of gfx12, whose instructions have three words.
fn long_fields(d: &mut Decoder, data: u32) -> Fields {
    d.len = 12;
    let [opcode, dest, addr] = [14, 32, 64].map(|at| d.field(at..at + 8));
    Fields { opcode, data, dest, addr, returns: d.flag(52) }
}

fn unless_null(d: &mut Decoder, code: u32, words: u8) -> Option<u8> {
    (code != NULL).then(|| d.scalar(code, words))
}

/// `None` for an instruction that only controls a cache.
fn action(d: &mut Decoder, prefix: &str, fields: &Fields) -> Result<Option<Action>, Fault> {
    let stem = name(d, prefix, &names::MEMORY, fields.opcode)?;
    let (verb, suffix) = stem.rsplit_once('_').unwrap_or((stem, ""));
    if stem.ends_with("inv") || stem == "wb" {
        return Ok(None);
    }
    let size = size(suffix).ok_or_else(|| d.refused())?;
    let mut load =
        |size: Size| Action::Load { dest: d.vector(fields.dest, size.words(), false), size };
    Ok(Some(match verb {
        "load" => load(size),
        "load_d16" => load(size.lower()),
        "load_d16_hi" => load(size.upper()),
        "store" => Action::Store { data: d.vector(fields.data, size.words(), false), size },
        "store_d16_hi" => {
            Action::Store { data: d.vector(fields.data, 1, false), size: size.upper() }
        }
        _ => {
            let combine = combine(verb, suffix).ok_or_else(|| d.refused())?;
            let words = size.words();
            let data = d.vector(fields.data, words << u8::from(verb.ends_with("cmpswap")), false);
            let dest = match prefix {
                "buffer_" => fields.returns.then_some(data),
                _ => fields.returns.then(|| d.vector(fields.dest, words, false)),
            };
            Action::Atomic {
                dest,
                data: [data, data + u16::from(words)],
                wide: words == 2,
                combine,
            }
        }
    }))
}

/// From a suffix like `u8` or `b128`.
fn size(suffix: &str) -> Option<Size> {
    let bits: u32 = suffix.trim_start_matches(char::is_alphabetic).parse().ok()?;
    Some(Size { signed: suffix.starts_with('i'), ..Size::unsigned((bits / 8) as u8) })
}

fn combine(verb: &str, suffix: &str) -> Option<Combine> {
    Some(match (verb.strip_prefix("atomic_")?.trim_end_matches("_num"), suffix) {
        ("add", "f32") => atomic::add::<f32>,
        ("min", "f32") => atomic::min::<f32>,
        ("max", "f32") => atomic::max::<f32>,
        ("cmpswap", "f32") => atomic::compare_swap::<f32>,
        ("min", "i32") => atomic::signed_min::<32>,
        ("max", "i32") => atomic::signed_max::<32>,
        ("min", "i64") => atomic::signed_min::<64>,
        ("max", "i64") => atomic::signed_max::<64>,
        ("pk_add", "f16") => atomic::ADD_HALVES,
        ("pk_add", _) => atomic::ADD_BFLOATS,
        ("swap", _) => atomic::SWAP,
        ("cmpswap", _) => atomic::COMPARE_SWAP,
        ("add", _) => atomic::ADD,
        ("sub", _) => atomic::SUBTRACT,
        ("min", _) => atomic::MIN,
        ("max", _) => atomic::MAX,
        ("and", _) => atomic::AND,
        ("or", _) => atomic::OR,
        ("xor", _) => atomic::XOR,
        ("inc", _) => atomic::INCREMENT,
        ("dec", _) => atomic::DECREMENT,
        _ => return None,
    })
}
