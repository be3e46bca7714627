//! Loads into scalar registers.

use super::Control;
use crate::isa::Inst;
use crate::isa::access::Buffer;
use crate::isa::decoder::Decoder;
use crate::isa::wave::{Context, Wave};
use crate::{AddressSpace, Fault, Machine};

pub struct Load {
    dest: u8,
    words: u8,
    /// An address, or a [`Buffer`].
    base: u8,
    buffer: bool,
    offset: i64,
    offset_register: Option<u8>,
}

impl Load {
    pub fn execute(&self, wave: &mut Wave, context: &mut Context) -> Result<(), Fault> {
        let by_register = self.offset_register.map_or(0, |register| wave.scalar(register));
        let offset = u64::from(by_register).wrapping_add_signed(self.offset);
        let mut words = [[0; 4]; 16];
        let (base, present) = if self.buffer {
            let buffer = Buffer::read(wave, self.base);
            (buffer.base, (buffer.bytes().saturating_sub(offset) / 4).min(self.words.into()))
        } else {
            (wave.pair(self.base), self.words.into())
        };
        if present > 0 {
            let addr = base.wrapping_add(offset) & !3;
            context.note(AddressSpace::Global, 4 * present as u8, &[addr], 1);
            context.memory.read(addr, words[..present as usize].as_flattened_mut())?;
        }
        let registers = &mut wave.scalars[self.dest.into()..][..self.words.into()];
        registers.iter_mut().zip(words).for_each(|(to, word)| *to = u32::from_le_bytes(word));
        context.usage.memory_accesses += 1;
        Ok(())
    }
}

pub fn decode_smem(d: &mut Decoder) -> Result<Inst, Fault> {
    let opcode = d.field(18..26);
    let dest = d.field(6..13);
    let mut clock = |khz| Inst::Control(Control::ReadClock { dest: d.scalar(dest, 2), khz });
    let (name, inst) = match opcode {
        0x20 => ("s_dcache_inv", Inst::Nothing),
        0x21 => ("s_dcache_wb", Inst::Nothing),
        0x22 => ("s_dcache_inv_vol", Inst::Nothing),
        0x23 => ("s_dcache_wb_vol", Inst::Nothing),
        0x24 => ("s_memtime", clock(Machine::CLOCK_KHZ)),
        0x25 => ("s_memrealtime", clock(Machine::TIMER_KHZ)),
        0x00..=0x04 | 0x08..=0x0c => return Ok(decode_load(d, 1 << (opcode % 8), opcode >= 8)),
        _ => return Err(d.unknown()),
    };
    d.name = name.into();
    Ok(inst)
}

fn decode_load(d: &mut Decoder, words: u8, buffer: bool) -> Inst {
    let size = if words > 1 { format!("x{words}") } else { String::new() };
    d.name = format!("s_{}load_dword{size}", if buffer { "buffer_" } else { "" }).into();
    let immediate = d.flag(17);
    let both = d.flag(14);
    let register = if both { d.field(57..64) } else { d.field(32..39) };
    Inst::ScalarLoad(Load {
        dest: d.scalar(d.field(6..13), words),
        words,
        base: d.scalar(2 * d.field(0..6), if buffer { 4 } else { 2 }),
        buffer,
        offset: if immediate { d.signed(32..53) } else { 0 },
        offset_register: (both || !immediate).then(|| d.scalar(register, 1)),
    })
}
