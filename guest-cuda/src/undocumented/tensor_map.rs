//! Tensor maps, which tell a GPU's copy engine the shape of a tensor.
//!
//! Their format is opaque, but programs make one for nearly every launch, so it cannot wait for the
//! server. This is the format of compute capability 9, as its driver's output shows it.

use evenbeat_guest_calls::entry::refuse_call;
use evenbeat_guest_calls::ffi::{In, Out, Ptr, require};
use evenbeat_guest_calls::status::{Error, Result};

use crate::runtime::Runtime;

/// For each `CUtensorMapDataType`: its size, its number in a map, and whether it is a float.
const TYPES: [(u32, u32, bool); 13] = [
    (1, 0, false),
    (2, 1, false),
    (4, 2, false),
    (4, 3, false),
    (8, 4, false),
    (8, 5, false),
    (2, 6, true),
    (4, 7, true),
    (8, 9, true),
    (2, 10, true),
    (4, 8, true),
    (4, 7, true),
    (4, 8, true),
];
/// The types from this one on are rounded to TF32.
const FIRST_TF32: u32 = 11;
const INTERLEAVE_32: u32 = 2;

pub type Map = [u32; 32];

/// The arguments that every kind of map has.
pub struct Tensor {
    pub data_type: u32,
    pub rank: u32,
    pub address: Ptr,
    pub sizes: In<u64>,
    pub strides: In<u64>,
    pub steps: In<u32>,
    /// Its interleave, swizzle, promotion to L2 and fill beyond its bounds.
    pub options: [u32; 4],
}

/// What one copy takes from a tensor.
pub enum Part {
    /// A box with these sides.
    Tile(In<u32>),
    /// A column of pixels: the two corners of their bounds, their channels and their number.
    Column([In<i32>; 2], u32, u32),
}

pub fn encode(rt: &Runtime, out: Out<Map>, tensor: Tensor, part: Part) -> Result {
    check(rt, &out)?;
    out.set(tensor.encode(&part)?)
}

pub fn replace_address(rt: &Runtime, out: Out<Map>, address: Ptr) -> Result {
    check(rt, &out)?;
    let mut map = out.get_at(0)?;
    put_address(&mut map, address)?;
    out.set(map)
}

fn check(rt: &Runtime, out: &Out<Map>) -> Result {
    if rt.capability(rt.current())?[0] != 9 {
        return Err(refuse_call("for a GPU of another compute capability than 9"));
    }
    require(out.ptr().0.is_multiple_of(64))
}

fn put_address(map: &mut Map, Ptr(address): Ptr) -> Result {
    let alignment = if map[2] >> 11 & 3 == INTERLEAVE_32 { 32 } else { 16 };
    (map[0], map[1]) = (address as u32, (address >> 32) as u32);
    require(address.is_multiple_of(alignment) && address >> 57 == 0)
}

impl Tensor {
    fn encode(&self, part: &Part) -> Result<Map> {
        let [interleave, swizzle, promotion, fill] = self.options;
        let &(element, format, is_float) =
            TYPES.get(self.data_type as usize).ok_or(Error::InvalidValue)?;
        let (rank, is_column) = (self.rank as usize, matches!(part, Part::Column(..)));
        let least_rank = if is_column || interleave != 0 { 3 } else { 1 };
        require((least_rank..=5).contains(&rank) && interleave <= 2 && swizzle <= 3)?;
        require(promotion <= 3 && fill <= is_float.into())?;

        let mut map = [0; 32];
        map[2] = u32::from(is_column)
            | (self.rank - 1) << 4
            | format << 7
            | interleave << 11
            | swizzle << 13
            | fill << 15
            | u32::from(self.data_type >= FIRST_TF32) << 16
            | promotion << 17;
        put_address(&mut map, self.address)?;
        let alignment = if interleave == INTERLEAVE_32 { 32 } else { 16 };
        for (at, &stride) in
            if rank == 1 { &[] } else { self.strides.array(rank - 1)? }.iter().enumerate()
        {
            require(stride.is_multiple_of(alignment) && stride >> 40 == 0)?;
            map[3 + at] = (stride >> 4) as u32;
            map[7] |= ((stride >> 36) as u32) << (4 * at);
        }
        let steps = self.steps.array(rank)?;
        for (at, (&size, &step)) in self.sizes.array(rank)?.iter().zip(steps).enumerate() {
            require((1..=1 << 32).contains(&size) && (1..=8).contains(&step))?;
            map[8 + at] = (size - 1) as u32;
            map[13] |= (step - 1) << (3 * at);
        }

        let (width, elements) = match part {
            Part::Tile(sides) => put_tile(&mut map, sides.array(rank)?, steps)?,
            &Part::Column(ref corners, channels, pixels) => {
                require((1..=256).contains(&channels) && (1..=1024).contains(&pixels))?;
                self.put_corners(&mut map, corners)?;
                map[15] = pixels - 1;
                (channels, u64::from(channels * pixels))
            }
        };
        map[13] |= (width - 1) << 24;
        let (row, span) = (width * element, 16 << swizzle);
        require(row.is_multiple_of(16) && (interleave != 0 || swizzle == 0 || row <= span))?;
        map[16] = u32::try_from(elements * u64::from(element))
            .ok()
            .filter(|&bytes| bytes <= MOST_BYTES)
            .ok_or(Error::InvalidValue)?;
        map[18] = if swizzle == 0 { 16 } else { 8 * span };
        Ok(map)
    }

    /// Each corner has 16 bits, which its coordinates share.
    fn put_corners(&self, map: &mut Map, corners: &[In<i32>; 2]) -> Result {
        let count = self.rank as usize - 2;
        let (bits, [lower, upper]) =
            (16 / count, [corners[0].array(count)?, corners[1].array(count)?]);
        for at in 0..count {
            for (offset, first_bit) in [(lower[at], 0), (upper[at], 16)] {
                require((-1 << (bits - 1)..1 << (bits - 1)).contains(&offset))?;
                map[14] |= (offset as u32 & ((1 << bits) - 1)) << (first_bit + bits * at);
            }
            let size = self.sizes.array(count + 1)?[at + usize::from(self.options[0] == 0)];
            require((size as i32).wrapping_add(upper[at] - lower[at]) > 0)?;
        }
        Ok(())
    }
}

/// The most that one copy may put in shared memory.
const MOST_BYTES: u32 = 228 << 10;

/// Gives the first side, and the elements in the box.
fn put_tile(map: &mut Map, sides: &[u32], steps: &[u32]) -> Result<(u32, u64)> {
    require(sides.iter().all(|side| (1..=256).contains(side)))?;
    for (at, side) in sides[1..].iter().enumerate() {
        map[14] |= (side - 1) << (8 * at);
    }
    Ok((sides[0], sides.iter().zip(steps).map(|(side, step)| u64::from(side / step)).product()))
}
