//! The instructions of textures and surfaces: those on images, and on buffers with a format.

mod descriptor;
mod texel;

use evenbeat_core::failure::FaultKind;

use self::descriptor::{Image, Sampler};
use super::lanes::active;
use super::operand::Operand;
use super::trace::AddressSpace;
use super::wave::{Context, Wave};
use crate::{Arch, Fault};

/// A coordinate is rounded to this fraction of an element.
const STEPS: i64 = 256;

pub struct Inst {
    pub arch: Arch,
    pub action: Action,
    pub resource: Resource,
    /// The first register that it loads or stores.
    pub data: u16,
    /// The mask of the results that have a register.
    pub results: u32,
    /// The registers of a place along each axis, then of a layer, and then of a level.
    pub coordinates: Vec<u16>,
}

#[derive(Clone, Copy)]
pub enum Action {
    Load,
    Store,
    /// With the first register of a sampler. It may also take one channel of four elements unmixed.
    Sample {
        sampler: u8,
        counts_elements: bool,
        gathers: bool,
    },
}

/// Each has the first register of its descriptor.
pub enum Resource {
    /// On gfx9 only the descriptor says how many axes the coordinates have.
    Image {
        register: u8,
        axes: Option<usize>,
        has_layer: bool,
        has_level: bool,
    },
    Buffer {
        register: u8,
        base: Operand,
        offset: u32,
    },
}

impl Inst {
    pub fn execute(&self, wave: &mut Wave, context: &mut Context) -> Result<(), Fault> {
        if wave.exec() == 0 {
            return Ok(());
        }
        let (image, axes, has_layer, has_level) = match self.resource {
            Resource::Image { register, axes, has_layer, has_level } => {
                let image = Image::read(self.arch, wave, register)?;
                let axes = axes.unwrap_or(image.axes);
                (image, axes, has_layer && axes < 3, has_level)
            }
            Resource::Buffer { register, base, offset } => {
                let skip = u64::from(wave.uniform(base) as u32) + u64::from(offset);
                (Image::of_buffer(self.arch, wave, register, skip)?, 1, false, false)
            }
        };
        let chosen = || (0..4).filter(|at| self.results >> at & 1 == 1);
        let mut memory = Texels { image: &image, context };
        for lane in active(wave.exec()) {
            let given = |at: usize| wave.vector(self.coordinates[at])[lane];
            let mut at = [0; 3];
            (0..axes.min(image.axes)).for_each(|axis| at[axis] = given(axis));
            if has_layer && image.has_layers {
                at[2] = given(axes);
            }
            if has_level && given(axes + usize::from(has_layer)) != 0 {
                at[0] = u32::MAX;
            }
            let results = match self.action {
                Action::Load => memory.load(at)?,
                Action::Store => {
                    let mut words = [0; 4];
                    chosen()
                        .zip(self.data..)
                        .for_each(|(at, it)| words[at] = wave.vector(it)[lane]);
                    memory.store(at, words)?;
                    continue;
                }
                Action::Sample { sampler, counts_elements, gathers } => {
                    let mut sampler = Sampler::read(wave, sampler)?;
                    sampler.counts_elements |= counts_elements;
                    sampler.is_linear |= gathers;
                    let at = at.map(f32::from_bits);
                    if gathers {
                        let channel = self.results.trailing_zeros() as usize;
                        for (corner, register) in [2, 3, 1, 0].into_iter().zip(self.data..) {
                            let (place, _) = memory.corner(&sampler, at, corner);
                            wave.vector_mut(register)[lane] = memory.load(place)?[channel];
                        }
                        continue;
                    }
                    memory.sample(&sampler, at)?
                }
            };
            chosen().zip(self.data..).for_each(|(at, it)| wave.vector_mut(it)[lane] = results[at]);
        }
        Ok(())
    }
}

/// The memory of an image. Outside it, elements read as zero and are not written.
struct Texels<'a, 'b> {
    image: &'a Image,
    context: &'a mut Context<'b>,
}

impl Texels<'_, '_> {
    fn load(&mut self, at: [u32; 3]) -> Result<[u32; 4], Fault> {
        let bytes = &mut [0; 16][..self.image.format.bytes()];
        if let Some(addr) = self.reach(at) {
            self.context.memory.cursor().read(addr, bytes)?;
        }
        Ok(self.image.select(self.image.format.widen(bytes)))
    }

    fn store(&mut self, at: [u32; 3], words: [u32; 4]) -> Result<(), Fault> {
        let bytes =
            self.image.format.narrow(words).ok_or_else(|| unsupported("a store in sRGB"))?;
        self.reach(at).map_or(Ok(()), |addr| self.context.memory.cursor().write(addr, &bytes))
    }

    fn sample(&mut self, sampler: &Sampler, at: [f32; 3]) -> Result<[u32; 4], Fault> {
        if !sampler.is_linear {
            return self.load(self.corner(sampler, at, 0).0);
        }
        if self.image.format.is_integer() {
            return Err(unsupported("a linear filter of integers"));
        }
        let mut sums = [0.0; 4];
        for corner in 0..1 << self.image.axes {
            let (place, weight) = self.corner(sampler, at, corner);
            if weight > 0.0 {
                let values = self.load(place)?.map(|word| f64::from(f32::from_bits(word)));
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        Ok(sums.map(|sum| (sum as f32).to_bits()))
    }

    /// One of the elements around a point, and its weight. `corner` has a bit for each axis, which
    /// chooses the further one.
    fn corner(&self, sampler: &Sampler, at: [f32; 3], corner: u32) -> ([u32; 3], f64) {
        let Image { size, axes, .. } = *self.image;
        let mut place = [0, 0, (at[2].round_ties_even() as u32).min(size[2] - 1)];
        let mut weight = 1.0;
        for axis in 0..axes {
            let scale = if sampler.counts_elements { 1 } else { size[axis] };
            let steps = f64::from(at[axis]) * f64::from(scale) * STEPS as f64;
            let steps = steps.clamp(-1e18, 1e18).round_ties_even() as i64;
            let steps = steps - if sampler.is_linear { STEPS / 2 } else { 0 };
            let is_further = corner >> axis & 1 == 1;
            let fraction = steps.rem_euclid(STEPS) as f64 / STEPS as f64;
            weight *= if is_further { fraction } else { 1.0 - fraction };
            let element = steps.div_euclid(STEPS) + i64::from(is_further);
            place[axis] = sampler.fold(axis, element, size[axis]);
        }
        (place, weight)
    }

    fn reach(&mut self, at: [u32; 3]) -> Option<u64> {
        let addr = self.image.address(at)?;
        // Converting an element takes about as long as a simple instruction.
        self.context.usage.memory_accesses += 8;
        self.context.note(AddressSpace::Global, self.image.format.bytes() as u8, &[addr], 1);
        Some(addr)
    }
}

fn unsupported(what: &str) -> Fault {
    Fault::new(FaultKind::Instruction, format_args!("the simulator does not execute {what}"))
}
