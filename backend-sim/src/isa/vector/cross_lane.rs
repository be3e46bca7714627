//! Moving values between the lanes of a wave.

use super::table::VOP1;
use crate::Fault;
use crate::isa::Inst;
use crate::isa::decoder::Decoder;
use crate::isa::operand::{Operand, Type};
use crate::isa::wave::{Lanes, Wave, active};

pub enum CrossLane {
    ReadLane {
        dest: u8,
        source: Operand,
        lane: Operand,
    },
    WriteLane {
        dest: u16,
        value: Operand,
        lane: Operand,
    },
    Swap(u16, u16),
    /// A lane that is off gives zero, and so does a place that nothing is pushed to.
    Permute {
        dest: u16,
        source: u16,
        how: Permute,
    },
}

/// The permutations that go through the shared memory's crossbar.
#[derive(Clone, Copy)]
pub enum Permute {
    /// Each lane reads the lane whose number, times four, is this register plus this offset.
    Pull(u16, u32),
    /// Each lane writes it.
    Push(u16, u32),
    /// Each lane reads the lane that this pattern gives it.
    Swizzle(u32),
}

impl CrossLane {
    pub fn execute(&self, wave: &mut Wave) {
        let exec = wave.exec();
        match *self {
            Self::ReadLane { dest, source, lane } => {
                wave.scalars[usize::from(dest)] = match source {
                    Operand::Vector(register) => {
                        wave.vector(register)[wave.uniform(lane) as usize % 64]
                    }
                    uniform => wave.uniform(uniform) as u32,
                };
            }
            Self::WriteLane { dest, value, lane } => {
                let value = wave.uniform(value);
                let lane = wave.uniform(lane);
                wave.vector_mut(dest)[lane as usize % 64] = value as u32;
            }
            Self::Swap(a, b) => {
                let values = [*wave.vector(a), *wave.vector(b)];
                wave.blend(a, &values[1], exec);
                wave.blend(b, &values[0], exec);
            }
            Self::Permute { dest, source, how } => {
                let values = wave.vector(source);
                let mut moved = [0; 64];
                for lane in active(exec) {
                    let other = |register, offset: u32| {
                        wave.vector(register)[lane].wrapping_add(offset) as usize / 4 % 64
                    };
                    let (from, to) = match how {
                        Permute::Pull(register, offset) => (other(register, offset), lane),
                        Permute::Push(register, offset) => (lane, other(register, offset)),
                        Permute::Swizzle(pattern) => (swizzle(pattern as usize, lane), lane),
                    };
                    moved[to] = if exec >> from & 1 == 1 { values[from] } else { 0 };
                }
                wave.blend(dest, &moved, exec);
            }
        }
    }
}

/// Decodes a vector opcode if it is not arithmetic.
pub(super) fn decode(
    d: &mut Decoder,
    code: u32,
    dest: u32,
    [first, second]: [u32; 2],
) -> Result<Option<Inst>, Fault> {
    const NOP: u32 = VOP1;
    const READ_FIRST: u32 = VOP1 + 0x02;
    const CLEAR_EXCEPTIONS: u32 = VOP1 + 0x35;
    const SWAP: u32 = VOP1 + 0x51;
    const READ: u32 = 0x289;
    const WRITE: u32 = 0x28a;
    let (name, inst) = match code {
        NOP => ("v_nop", None),
        CLEAR_EXCEPTIONS => ("v_clrexcp", None),
        SWAP => {
            let swap = CrossLane::Swap(d.vector(dest, 1, false), d.vector(first, 1, false));
            ("v_swap_b32", Some(swap))
        }
        READ_FIRST | READ => {
            let dest = d.scalar(dest, 1);
            let source = d.source(first, Type::Int32)?;
            let (name, lane) = match code {
                READ => ("v_readlane_b32", d.source(second, Type::Int32)?),
                _ => ("v_readfirstlane_b32", Operand::Lane),
            };
            (name, Some(CrossLane::ReadLane { dest, source, lane }))
        }
        WRITE => {
            let value = d.source(first, Type::Int32)?;
            let lane = d.source(second, Type::Int32)?;
            let dest = d.vector(dest, 1, false);
            ("v_writelane_b32", Some(CrossLane::WriteLane { dest, value, lane }))
        }
        _ => return Ok(None),
    };
    d.name = name.into();
    Ok(Some(inst.map_or(Inst::Nothing, Inst::CrossLane)))
}

fn swizzle(pattern: usize, lane: usize) -> usize {
    if pattern & 0x8000 != 0 {
        return within_quad(pattern, lane);
    }
    lane & 32 | ((lane & pattern | pattern >> 5) ^ pattern >> 10) & 31
}

fn within_quad(pattern: usize, lane: usize) -> usize {
    lane & !3 | pattern >> (lane % 4 * 2) & 3
}

/// A data-parallel primitive: the first source of each lane comes from another.
#[derive(Clone)]
pub struct Dpp {
    /// The lane that each reads, or [`NO_LANE`].
    from: Box<[u8; 64]>,
    /// The lanes in the rows and banks that are written.
    enabled: u64,
    /// Whether a lane with nothing to read takes zero. If not, it is not written.
    zero_fill: bool,
}

const NO_LANE: u8 = 64;

impl Dpp {
    pub(super) fn decode(d: &Decoder) -> Result<Self, Fault> {
        let control = d.field(40..49) as usize;
        let mut from = Box::new([NO_LANE; 64]);
        let mut enabled = 0;
        for lane in 0..64 {
            let row = lane & !15;
            let column = lane % 16;
            let by = control % 16;
            let source = match control {
                0x000..=0x0ff => Some(within_quad(control, lane)),
                0x101..=0x10f => (column + by < 16).then(|| lane + by),
                0x111..=0x11f => (column >= by).then(|| lane - by),
                0x121..=0x12f => Some(row + (column + 16 - by) % 16),
                0x130 => (lane < 63).then(|| lane + 1),
                0x134 => Some((lane + 1) % 64),
                0x138 => lane.checked_sub(1),
                0x13c => Some((lane + 63) % 64),
                0x140 => Some(lane ^ 15),
                0x141 => Some(lane ^ 7),
                0x142 => row.checked_sub(1),
                0x143 => (lane >= 32).then_some(31),
                0x150..=0x15f => Some(row + by),
                _ => return Err(d.unsupported(format_args!("DPP control {control:#x}"))),
            };
            from[lane] = source.map_or(NO_LANE, |source| source as u8);
            let written = d.flag(60 + lane as u32 / 16) && d.flag(56 + column as u32 / 4);
            enabled |= u64::from(written) << lane;
        }
        Ok(Self { from, enabled, zero_fill: d.flag(51) })
    }

    /// Returns the lanes to write.
    pub(super) fn shuffle(&self, words: &mut [Lanes; 2], exec: u64) -> u64 {
        let old = *words;
        let mut lanes = exec & self.enabled;
        for lane in active(lanes) {
            let from = usize::from(self.from[lane]);
            let present = self.from[lane] != NO_LANE && exec >> from & 1 == 1;
            for (word, old) in words.iter_mut().zip(&old) {
                word[lane] = if present { old[from] } else { 0 };
            }
            lanes &= !(u64::from(!present && !self.zero_fill) << lane);
        }
        lanes
    }
}
