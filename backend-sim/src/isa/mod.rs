//! The instruction sets of gfx90a and gfx942. Each instruction is decoded once, from tables, into
//! a form that is quick to execute.

mod access;
mod decoder;
mod float;
mod operand;
mod refused;
mod scalar;
mod trace;
mod vector;
mod wave;

pub use self::access::Buffer;
use self::decoder::Decoder;
pub use self::trace::{AddressSpace, Step};
pub use self::wave::{Context, Flow, GridBarrier, Lanes, Usage, Wave, Workspace};
use crate::{Arch, Fault};

/// What the decoder makes of an instruction.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Description {
    /// Its mnemonic, without a suffix for its encoding.
    pub name: String,
    /// Its length: 4 or 8 bytes.
    pub len: usize,
    /// The registers that it names, in no particular order, as an assembler spells them.
    pub registers: Vec<String>,
}

/// Decodes the instruction at the front of these bytes, or says why it cannot be executed.
pub fn describe(arch: Arch, bytes: [u8; 8]) -> Result<Description, Fault> {
    let mut decoder = Decoder::new(arch, bytes);
    Inst::decode(&mut decoder)?;
    Ok(decoder.description())
}

/// An instruction, ready to execute.
pub struct Decoded {
    inst: Inst,
    len: u8,
    vector_registers: u16,
}

impl Decoded {
    pub fn new(arch: Arch, bytes: [u8; 8]) -> Result<Self, Fault> {
        let mut decoder = Decoder::new(arch, bytes);
        let inst = Inst::decode(&mut decoder)?;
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

// A plain tag is quicker to branch on than one hidden in a field.
#[repr(u8)]
enum Inst {
    Nothing,
    Scalar(scalar::Arithmetic),
    Control(scalar::Control),
    ScalarLoad(scalar::Load),
    Vector(vector::Arithmetic),
    CrossLane(vector::CrossLane),
    Access(access::Access),
}

impl Inst {
    /// The wave's program counter is already past this instruction.
    #[inline]
    fn execute(&self, wave: &mut Wave, context: &mut Context) -> Result<Flow, Fault> {
        match self {
            Self::Nothing => {}
            Self::Scalar(inst) => inst.execute(wave),
            Self::Control(inst) => return inst.execute(wave, context),
            Self::ScalarLoad(inst) => inst.execute(wave, context)?,
            Self::Vector(inst) => inst.execute(wave, context.workspace),
            Self::CrossLane(inst) => inst.execute(wave),
            Self::Access(inst) => inst.execute(wave, context)?,
        }
        Ok(Flow::Next)
    }

    fn decode(d: &mut Decoder) -> Result<Self, Fault> {
        d.len = if d.field(30..32) == 3 { 8 } else { 4 };
        match d.field(23..32) {
            0x000..=0x0ff => vector::decode_short(d),
            0x100..=0x15f => scalar::decode_sop2(d),
            0x160..=0x17c => scalar::decode_sopk(d),
            0x17d => scalar::decode_sop1(d),
            0x17e => scalar::decode_sopc(d),
            0x17f => scalar::decode_sopp(d),
            0x180..=0x187 => scalar::decode_smem(d),
            0x1a0..=0x1a6 => vector::decode_vop3(d),
            0x1a7 => vector::decode_vop3p(d),
            0x1b0..=0x1b7 => access::decode_ds(d),
            0x1b8..=0x1bf => access::decode_flat(d),
            0x1c0..=0x1c7 => access::decode_buffer(d),
            _ => Err(d.unknown()),
        }
    }
}
