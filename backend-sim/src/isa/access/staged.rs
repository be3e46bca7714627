//! Loads whose data does not simply land in its lane's registers.

use evenbeat_core::failure::FaultKind;

use super::transfer::{Action, Size};
use super::{Access, WaveMemory};
use crate::Fault;
use crate::isa::element::{read_field, write_field};
use crate::isa::lanes::Lanes;
use crate::isa::operand::M0;
use crate::isa::wave::{Context, Wave};

/// A load straight to shared memory, where each lane's data follows the last one's.
pub struct ToShared {
    /// A load into the first vector registers, which are lent to it.
    pub load: Access,
    pub words: u8,
    /// Added to `m0`, it gives the first lane's address.
    pub offset: i64,
    /// The bits of `m0` that count.
    pub m0_mask: u32,
}

/// A read of shared memory that transposes a matrix in each row of 16 lanes.
///
/// What those lanes read, end to end, is lines of 16 elements. Lane `n` gets element `n` of each.
pub struct Transposed {
    pub load: Access,
    pub dest: u16,
    pub words: u8,
    pub element_bits: u32,
}

impl ToShared {
    pub fn execute(&self, wave: &mut Wave, context: &mut Context) -> Result<(), Fault> {
        let lent: [Lanes; 4] = std::array::from_fn(|register| *wave.vector(register as u16));
        self.load.execute(wave, context)?;
        let start = u64::from(wave.scalar(M0) & self.m0_mask).wrapping_add_signed(self.offset);
        let stride = 4 * u64::from(self.words.next_power_of_two());
        let addrs = std::array::from_fn(|lane| start.wrapping_add(lane as u64 * stride));
        let store = Action::Store { data: 0, size: Size::unsigned(4 * self.words) };
        let exec = wave.exec();
        WaveMemory { wave, context }.shared(&store, &addrs, exec)?;
        wave.vectors_and_private().0[..lent.len()].copy_from_slice(&lent);
        Ok(())
    }
}

impl Transposed {
    pub fn execute(&self, wave: &mut Wave, context: &mut Context) -> Result<(), Fault> {
        if wave.exec() != u64::MAX {
            return Err(Fault::new(FaultKind::Instruction, "a transposing read needs every lane"));
        }
        self.load.execute(wave, context)?;
        let bits = self.element_bits;
        let count = (32 * u32::from(self.words) / bits) as usize;
        let registers = &mut wave.vectors_and_private().0[self.dest.into()..];
        let read: Vec<_> =
            (0..count as u32).map(|n| read_field(registers, n * bits, bits)).collect();
        for line in 0..count {
            let elements = std::array::from_fn(|lane| {
                let at = 16 * line + lane % 16;
                read[at & (count - 1)][lane / 16 * 16 + (at >> count.ilog2())]
            });
            write_field(registers, line as u32 * bits, bits, &elements);
        }
        Ok(())
    }
}
