//! From an instruction's bytes to the form in which it is executed. Each file has a family of
//! CDNA's encodings, and `rdna` builds on them.

mod control;
mod conversion;
mod cross_lane;
mod decoder;
mod ds;
mod flat;
mod image;
mod load;
mod matrix;
mod packed;
mod rdna;
mod refused;
mod scalar;
mod vector;

use self::decoder::Decoder;
pub use self::decoder::Description;
use super::inst::Inst;
use super::wave::{Context, Flow, Wave};
use crate::{Arch, Fault};

/// Decodes the instruction at the front of these bytes, or says why it cannot be executed.
/// Any of its bytes that are missing count as zeros.
pub fn describe(arch: Arch, bytes: &[u8]) -> Result<Description, Fault> {
    let mut decoder = Decoder::new(arch, bytes);
    decode(&mut decoder)?;
    Ok(decoder.description())
}

/// An instruction, ready to execute.
pub struct Decoded {
    inst: Inst,
    len: u8,
    vector_registers: u16,
}

impl Decoded {
    pub fn new(arch: Arch, bytes: &[u8]) -> Result<Self, Fault> {
        let mut decoder = Decoder::new(arch, bytes);
        let inst = decode(&mut decoder)?;
        Ok(Self { inst, len: decoder.len, vector_registers: decoder.vector_registers() })
    }

    /// Moves the wave's program counter on, unless it faults.
    #[inline]
    pub fn execute(&self, wave: &mut Wave, context: &mut Context) -> Result<Flow, Fault> {
        let pc = wave.pc;
        wave.pc += u64::from(self.len);
        wave.provide(self.vector_registers);
        context.usage.instructions += 1;
        self.inst.execute(wave, context).inspect_err(|_| wave.pc = pc)
    }
}

fn decode(d: &mut Decoder) -> Result<Inst, Fault> {
    if d.arch.is_rdna() {
        return rdna::decode(d);
    }
    d.len = if d.field(30..32) == 3 { 8 } else { 4 };
    match d.field(23..32) {
        0x000..=0x0ff => vector::decode_short(d),
        0x100..=0x15f => scalar::decode_sop2(d),
        0x160..=0x17c => scalar::decode_sopk(d),
        0x17d => scalar::decode_sop1(d),
        0x17e => scalar::decode_sopc(d),
        0x17f => control::decode_sopp(d),
        0x180..=0x187 => load::decode_smem(d),
        0x1a0..=0x1a6 => vector::decode_vop3(d),
        0x1a7 => packed::decode_vop3p(d),
        0x1b0..=0x1b7 => ds::decode_ds(d),
        0x1b8..=0x1bf => flat::decode_flat(d),
        0x1c0..=0x1c7 => flat::decode_buffer(d),
        0x1e0..=0x1e7 if d.arch == Arch::Gfx90a => image::decode_image(d),
        _ => Err(d.unknown()),
    }
}
