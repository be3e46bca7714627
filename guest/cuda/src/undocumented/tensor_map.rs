//! Tensor maps, which tell a GPU's copy engine the shape of a tensor.
//!
//! Their format is opaque, but programs make one for nearly every launch, so it cannot wait for the
//! server. This is the format of compute capability 9, as its driver's output shows it.

use evenbeat_guest_common::entry::refuse_call;
use evenbeat_guest_common::ffi::{In, Out, Ptr, require};
use evenbeat_guest_common::status::{Error, Result};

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
        let rank = self.rank as usize;
        let is_column = matches!(part, Part::Column(..));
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
        let row = width * element;
        let span = 16 << swizzle;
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
        let bits = 16 / count;
        let lower = corners[0].array(count)?;
        let upper = corners[1].array(count)?;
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

#[cfg(test)]
mod tests {
    use super::*;

    const FLOAT16: u32 = 6;
    const INT32: u32 = 3;

    /// A call's arguments. It makes a column's map if there are `pixels`, of `sides[0]` channels.
    #[derive(Clone, Debug)]
    struct Call {
        data_type: u32,
        rank: u32,
        address: usize,
        sizes: [u64; 5],
        strides: [u64; 4],
        steps: [u32; 5],
        options: [u32; 4],
        sides: [u32; 5],
        corners: [[i32; 3]; 2],
        pixels: Option<u32>,
    }

    type Change = fn(&mut Call);

    const TILE: Call = Call {
        data_type: FLOAT16,
        rank: 5,
        address: 0x0123_4567_89ab_cde0,
        sizes: [0x100, 0x201, 0x302, 0x403, 1 << 32],
        strides: [0x10_0000_0200, 0x20_0000_4000, 0x30_0008_0000, 0xf0_0100_0000],
        steps: [1, 2, 3, 4, 8],
        options: [0, 3, 2, 1],
        sides: [64, 4, 9, 16, 40],
        corners: [[0; 3]; 2],
        pixels: None,
    };
    const COLUMN: Call =
        Call { rank: 4, corners: [[-1, -128, 0], [2, 127, 0]], pixels: Some(1024), ..TILE };

    impl Call {
        fn with(mut self, change: Change) -> Self {
            change(&mut self);
            self
        }

        fn encode(&self) -> Result<Map> {
            fn array<T>(values: &[T]) -> In<T> {
                In::at(Ptr::of(values.as_ptr()))
            }
            let &Self { data_type, rank, address, options, .. } = self;
            let sizes = array(&self.sizes);
            let strides = array(&self.strides);
            let address = Ptr(address);
            let steps = array(&self.steps);
            let corners = self.corners.each_ref().map(|corner| array(corner));
            let part = match self.pixels {
                Some(pixels) => Part::Column(corners, self.sides[0], pixels),
                None => Part::Tile(array(&self.sides)),
            };
            Tensor { data_type, rank, address, sizes, strides, steps, options }.encode(&part)
        }
    }

    #[test]
    fn each_field_of_a_tile_has_its_place() {
        let mut wanted = [0; 32];
        wanted[..3].copy_from_slice(&[0x89ab_cde0, 0x0123_4567, 0x4_e340]);
        wanted[3..8].copy_from_slice(&[0x20, 0x400, 0x8000, 0x10_0000, 0xf321]);
        wanted[8..13].copy_from_slice(&[0xff, 0x200, 0x301, 0x402, u32::MAX]);
        wanted[13..15].copy_from_slice(&[63 << 24 | 0o73210, 0x270f_0803]);
        (wanted[16], wanted[18]) = (64 * 2 * 3 * 4 * 5 * 2, 1024);
        assert_eq!(TILE.encode(), Ok(wanted));

        let word = |change: Change, at: usize| TILE.with(change).encode().unwrap()[at];
        assert_eq!(word(|it| it.options = [2, 0, 0, 0], 2), 0x1340);
        assert_eq!(word(|it| it.options = [0; 4], 18), 16);
        assert_eq!(word(|it| (it.data_type, it.options) = (FIRST_TF32, [0; 4]), 2), 0x1_03c0);
        assert_eq!([2, 3, 9, 14].map(|at| word(|it| it.rank = 1, at)), [0x4_e300, 0, 0, 0]);
    }

    #[test]
    fn a_columns_corners_share_their_bits() {
        let map = COLUMN.encode().unwrap();
        assert_eq!(map[2], 0x4_e331);
        assert_eq!(map[13..17], [63 << 24 | 0o3210, 0x7f02_80ff, 1023, 64 * 1024 * 2]);

        let corners = |change| COLUMN.with(change).encode().unwrap()[14];
        assert_eq!(corners(|it| it.rank = 3), 0x0002_ffff);
        let five: Change = |it| (it.rank, it.corners) = (5, [[-1, 0, -16], [1, 15, 2]]);
        assert_eq!(corners(five), (1 | 15 << 5 | 2 << 10) << 16 | 31 | 16 << 10);
    }

    #[test]
    fn each_limit_holds_and_one_past_it_is_refused() {
        let plain = TILE.with(|it| (it.options, it.sides) = ([0; 4], [8; 5]));
        let column = COLUMN.with(|it| (it.options, it.sides[0]) = ([0; 4], 8));
        let limits: &[(&Call, Change, Change)] = &[
            (&plain, |it| it.data_type = 12, |it| it.data_type = 13),
            (&plain, |it| it.rank = 1, |it| it.rank = 0),
            (&plain, |it| it.rank = 5, |it| it.rank = 6),
            (&plain, |it| (it.rank, it.options[0]) = (3, 1), |it| it.rank = 2),
            (&plain, |it| it.address = 16, |it| it.address = 8),
            (&plain, |it| it.address = (1 << 57) - 16, |it| it.address = 1 << 57),
            (&plain, |it| it.options[0] = 2, |it| it.address += 16),
            (&plain, |it| it.options[0] = 2, |it| it.strides[3] += 16),
            (&plain, |it| it.strides[0] = 16, |it| it.strides[0] = 8),
            (&plain, |it| it.strides[3] = (1 << 40) - 16, |it| it.strides[3] = 1 << 40),
            (&plain, |it| it.sizes[4] = 1, |it| it.sizes[4] = 0),
            (&plain, |it| it.sizes[0] = 1 << 32, |it| it.sizes[0] += 1),
            (&plain, |it| it.steps[4] = 1, |it| it.steps[4] = 0),
            (&plain, |it| it.steps[4] = 8, |it| it.steps[4] = 9),
            (&plain, |it| it.sides[4] = 1, |it| it.sides[4] = 0),
            (&plain, |it| it.sides[4] = 256, |it| it.sides[4] = 257),
            (&plain, |it| it.sides[0] = 16, |it| it.sides[0] = 12),
            (&plain, |it| it.sides = [256, 4, 3, 228, 32], |it| it.sides[3] += 4),
            (&plain, |it| it.options[0] = 2, |it| it.options[0] = 3),
            (&plain, |it| it.options[1] = 3, |it| it.options[1] = 4),
            (&plain, |it| it.options[2] = 3, |it| it.options[2] = 4),
            (&plain, |it| it.options[3] = 1, |it| it.options[3] = 2),
            (&plain, |it| it.options[3] = 1, |it| it.data_type = INT32),
            (&plain, |it| (it.options[1], it.sides[0]) = (1, 16), |it| it.sides[0] = 24),
            (&column, |it| it.rank = 3, |it| it.rank = 2),
            (&column, |it| it.pixels = Some(1), |it| it.pixels = Some(0)),
            (&column, |it| it.pixels = Some(1024), |it| it.pixels = Some(1025)),
            (&column, |it| (it.pixels, it.sides[0]) = (Some(1), 256), |it| it.sides[0] = 264),
            (&column, |it| it.corners[0][1] = -128, |it| it.corners[0][1] = -129),
            (&column, |it| it.corners[1][1] = 127, |it| it.corners[1][1] = 128),
            (&column, |it| (it.sizes[1], it.corners[1][0]) = (2, -2), |it| it.sizes[1] = 1),
        ];
        for &(call, reach, pass) in limits {
            let at_limit = call.clone().with(reach);
            assert!(at_limit.encode().is_ok(), "{at_limit:?}");
            let past = at_limit.with(pass);
            assert_eq!(past.encode(), Err(Error::InvalidValue), "{past:?}");
        }
    }
}
