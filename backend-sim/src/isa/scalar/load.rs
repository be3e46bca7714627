//! Loads into scalar registers.

use crate::Fault;
use crate::isa::access::Buffer;
use crate::isa::trace::AddressSpace;
use crate::isa::wave::{Context, Wave};

pub struct Load {
    pub dest: u8,
    pub words: u8,
    /// An address, or a [`Buffer`].
    pub base: u8,
    pub buffer: bool,
    pub offset: i64,
    pub offset_register: Option<u8>,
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
