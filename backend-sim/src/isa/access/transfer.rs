//! Moves data between registers and one address in each lane.

use super::atomic::Combine;
use super::space::Space;
use crate::Fault;
use crate::isa::wave::{Lanes, active};

pub type Addresses = [u64; 64];

#[derive(Clone, Copy)]
pub enum Action {
    Load { dest: u16, size: Size },
    Store { data: u16, size: Size },
    Atomic { dest: Option<u16>, data: [u16; 2], wide: bool, combine: Combine },
}

/// How much is moved, and how it lies in the registers.
#[derive(Clone, Copy)]
pub struct Size {
    pub bytes: u8,
    /// Whether a load of less than a word extends its sign.
    pub signed: bool,
    /// The shift of the half of the register that is meant, if only one is.
    pub half: Option<u8>,
}

impl Size {
    pub const fn unsigned(bytes: u8) -> Self {
        Self { bytes, signed: false, half: None }
    }

    pub const fn signed(bytes: u8) -> Self {
        Self { bytes, signed: true, half: None }
    }

    pub const fn lower(self) -> Self {
        Self { half: Some(0), ..self }
    }

    pub const fn upper(self) -> Self {
        Self { half: Some(16), ..self }
    }

    pub fn words(self) -> u8 {
        self.bytes.div_ceil(4)
    }
}

impl Action {
    pub fn perform(
        &self,
        space: &mut impl Space,
        vectors: &mut [Lanes],
        addrs: &Addresses,
        lanes: u64,
    ) -> Result<(), Fault> {
        let mut transfer = Transfer { space, vectors, addrs, lanes };
        match *self {
            Self::Load { dest, size } => match size.bytes {
                1 => transfer.load::<1>(dest, size),
                2 => transfer.load::<2>(dest, size),
                4 => transfer.load::<4>(dest, size),
                8 => transfer.load::<8>(dest, size),
                12 => transfer.load::<12>(dest, size),
                _ => transfer.load::<16>(dest, size),
            },
            Self::Store { data, size } => match size.bytes {
                1 => transfer.store::<1>(data, size),
                2 => transfer.store::<2>(data, size),
                4 => transfer.store::<4>(data, size),
                8 => transfer.store::<8>(data, size),
                12 => transfer.store::<12>(data, size),
                _ => transfer.store::<16>(data, size),
            },
            Self::Atomic { dest, data, wide: false, combine } => {
                transfer.atomic::<4>(dest, data, combine)
            }
            Self::Atomic { dest, data, wide: true, combine } => {
                transfer.atomic::<8>(dest, data, combine)
            }
        }
    }

    /// The same as actions of at most a word each, with the offset and size of each. An atomic
    /// stays whole.
    pub fn by_word(self) -> impl Iterator<Item = (u32, u64, Self)> {
        let (words, bytes) = match self {
            Self::Load { size, .. } | Self::Store { size, .. } => (size.words(), size.bytes.min(4)),
            Self::Atomic { wide, .. } => (1, if wide { 8 } else { 4 }),
        };
        (0..u16::from(words)).map(move |word| {
            let mut part = self;
            if let Self::Load { dest: register, size } | Self::Store { data: register, size } =
                &mut part
            {
                (*register, size.bytes) = (*register + word, bytes);
            }
            (4 * u32::from(word), bytes.into(), part)
        })
    }
}

struct Transfer<'a, S> {
    space: &'a mut S,
    vectors: &'a mut [Lanes],
    addrs: &'a Addresses,
    lanes: u64,
}

impl<S: Space> Transfer<'_, S> {
    fn load<const N: usize>(&mut self, dest: u16, size: Size) -> Result<(), Fault> {
        let registers = &mut self.vectors[dest.into()..][..N.div_ceil(4)];
        for lane in active(self.lanes) {
            let bytes = self.space.load::<N>(lane, self.addrs[lane])?;
            for (register, word) in registers.iter_mut().zip(bytes.as_chunks().0) {
                register[lane] = u32::from_le_bytes(*word);
            }
            if N < 4 {
                let value = match (N, size.signed) {
                    (1, false) => bytes[0].into(),
                    (1, true) => bytes[0] as i8 as u32,
                    (_, false) => u16::from_le_bytes([bytes[0], bytes[N - 1]]).into(),
                    (_, true) => i16::from_le_bytes([bytes[0], bytes[N - 1]]) as u32,
                };
                let word = &mut registers[0][lane];
                *word =
                    size.half.map_or(value, |at| *word & !(0xffff << at) | (value & 0xffff) << at);
            }
        }
        Ok(())
    }

    fn store<const N: usize>(&mut self, data: u16, size: Size) -> Result<(), Fault> {
        let registers = &self.vectors[data.into()..][..N.div_ceil(4)];
        let shift = if N < 4 { size.half.unwrap_or(0) % 32 } else { 0 };
        for lane in active(self.lanes) {
            let mut bytes = [0; N];
            for (chunk, register) in bytes.chunks_mut(4).zip(registers) {
                chunk.copy_from_slice(&(register[lane] >> shift).to_le_bytes()[..N.min(4)]);
            }
            self.space.store(lane, self.addrs[lane], bytes)?;
        }
        Ok(())
    }

    fn atomic<const N: usize>(
        &mut self,
        dest: Option<u16>,
        data: [u16; 2],
        combine: Combine,
    ) -> Result<(), Fault> {
        for lane in active(self.lanes) {
            let [first, second] = data.map(|register| {
                let words = self.vectors[register.into()..][..N / 4].iter().rev();
                words.fold(0, |value, word| value << 32 | u64::from(word[lane]))
            });
            let old = self
                .space
                .update::<N>(lane, self.addrs[lane], |old| combine(old, first, second))?;
            if let Some(dest) = dest {
                for (register, word) in
                    self.vectors[dest.into()..][..N / 4].iter_mut().zip([old, old >> 32])
                {
                    register[lane] = word as u32;
                }
            }
        }
        Ok(())
    }
}
