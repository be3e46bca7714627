//! The encodings of RDNA 3 and 4, for waves of 32 lanes.
//!
//! Most instructions are CDNA's under another number, and often another name. So an opcode gives a
//! mnemonic, and that finds the operation in the tables that both share.

mod cross_lane;
mod matrix;
mod memory;
mod names;
mod scalar;
mod vector;

use self::names::Names;
use super::decoder::Decoder;
use super::image::decode_image;
use crate::isa::inst::Inst;
use crate::{Arch, Fault};

pub fn decode(d: &mut Decoder) -> Result<Inst, Fault> {
    let gfx12 = d.arch == Arch::Gfx1201;
    if d.field(30..32) == 3 {
        d.len = 8;
        d.literal_at = 64;
    }
    match d.field(23..32) {
        0x000 if d.field(0..32) == 0 => Err(refuse_as(d, "v_illegal")),
        0x000..=0x0ff => vector::decode_short(d),
        0x100..=0x15f => scalar::decode_sop2(d),
        0x160..=0x17c => scalar::decode_sopk(d),
        0x17d => scalar::decode_sop1(d),
        0x17e => scalar::decode_sopc(d),
        0x17f => scalar::decode_sopp(d),
        0x188..=0x18f if gfx12 => memory::decode_buffer(d),
        0x190..=0x197 => vector::decode_dual(d),
        0x198 => vector::decode_vop3p(d),
        0x1a8..=0x1af => vector::decode_vop3(d),
        0x1b0..=0x1b7 => memory::decode_ds(d),
        0x1b8..=0x1bf if !gfx12 => memory::decode_flat(d),
        0x1c0..=0x1c7 if !gfx12 => memory::decode_buffer(d),
        0x1d8..=0x1df if gfx12 => memory::decode_flat(d),
        0x1e8..=0x1ef => memory::decode_smem(d),
        0x1a0..=0x1a7 | 0x1c8..=0x1cf if gfx12 => decode_image(d),
        0x1e0..=0x1e7 if !gfx12 => decode_image(d),
        0x1d0..=0x1d7 if !gfx12 => Err(refuse_as(d, "tbuffer_*")),
        0x1f0..=0x1f7 => Err(refuse_as(d, "exp*")),
        _ => Err(d.unknown()),
    }
}

/// Looks an opcode up, and tells the decoder its whole name.
fn name(d: &mut Decoder, prefix: &str, names: &Names, opcode: u32) -> Result<&'static str, Fault> {
    let stem = names.get(d.arch, opcode).ok_or_else(|| d.unknown())?;
    d.name = format!("{prefix}{stem}").into();
    Ok(stem)
}

/// A mnemonic as CDNA spells it, by pairs of RDNA's words and CDNA's.
fn respell(name: &str, words: &[(&str, &str)]) -> String {
    words.iter().fold(name.to_owned(), |name, (new, old)| name.replace(new, old))
}

fn refuse_as(d: &mut Decoder, name: &'static str) -> Fault {
    d.name = name.into();
    d.refused()
}
