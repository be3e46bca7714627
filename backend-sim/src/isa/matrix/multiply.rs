//! Adds the product of two unpacked matrices to a third.
//!
//! Each entry is a chain of fused multiply-adds along K, so every host gives the same bits.

use super::Unpacked;
use super::layout::Layout;
use crate::isa::lanes::Lanes;

pub trait Number: Copy + Default {
    fn add_product(self, a: Self, b: Self) -> Self;
}

impl Number for f32 {
    #[inline(always)]
    fn add_product(self, a: Self, b: Self) -> Self {
        a.mul_add(b, self)
    }
}

impl Number for f64 {
    #[inline(always)]
    fn add_product(self, a: Self, b: Self) -> Self {
        a.mul_add(b, self)
    }
}

#[inline(always)]
pub fn dense<T: Number>(layout: &Layout, a: &Unpacked<T>, b: &Unpacked<T>, d: &mut [[T; 64]]) {
    let [a, b] = [a, b].map(|input| input.as_flattened());
    match layout.size {
        4 => by_tiles::<T, 4>(layout, a, b, d.as_flattened_mut()),
        _ => by_tiles::<T, 16>(layout, a, b, d.as_flattened_mut()),
    }
}

/// A has only two of each four entries along K. For each, two bits in its lane say which it is.
#[inline(always)]
pub fn sparse(
    layout: &Layout,
    a: &Unpacked<f32>,
    indices: &Lanes,
    b: &Unpacked<f32>,
    d: &mut [[f32; 64]],
) {
    let [a_places, b_places] = &layout.inputs;
    for (row, &place) in layout.output.iter().enumerate() {
        let sums = &mut d.as_flattened_mut()[place.into()..][..layout.size];
        for (step, &place) in a_places.iter().enumerate() {
            let element = usize::from(place) / 64;
            let lane = usize::from(place) % 64 + row;
            let k = step / 2 * 4 + (indices[lane] >> (2 * element) & 3) as usize;
            for (sum, &b) in sums.iter_mut().zip(&b.as_flattened()[b_places[k].into()..]) {
                *sum = sum.add_product(a[element][lane], b);
            }
        }
    }
}

/// A tile of four rows stays in the host's registers all along K.
#[inline(always)]
fn by_tiles<T: Number, const COLUMNS: usize>(layout: &Layout, a: &[T], b: &[T], d: &mut [T]) {
    let size = layout.size;
    let [a_places, b_places] = &layout.inputs;
    let blocks = layout.output.chunks_exact(size).zip(&layout.a_blocks).enumerate();
    for (block, (rows, &a_block)) in blocks {
        for (tile, places) in rows.as_chunks::<4>().0.iter().enumerate() {
            let a = &a[usize::from(a_block) * size + 4 * tile..];
            for column in (0..size).step_by(COLUMNS) {
                let b = &b[block * size + column..];
                let mut sums = [[T::default(); COLUMNS]; 4];
                for (sums, &place) in sums.iter_mut().zip(places) {
                    sums.copy_from_slice(&d[usize::from(place) + column..][..COLUMNS]);
                }
                for (&a_place, &b_place) in a_places.iter().zip(b_places) {
                    let a = &a[a_place.into()..][..4];
                    let b = &b[b_place.into()..][..COLUMNS];
                    for (sums, &a) in sums.iter_mut().zip(a) {
                        for (sum, &b) in sums.iter_mut().zip(b) {
                            *sum = sum.add_product(a, b);
                        }
                    }
                }
                for (sums, &place) in sums.iter().zip(places) {
                    d[usize::from(place) + column..][..COLUMNS].copy_from_slice(sums);
                }
            }
        }
    }
}
