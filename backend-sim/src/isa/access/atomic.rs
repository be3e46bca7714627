//! What atomics compute, wherever their memory is.

use crate::isa::float::{self, Float, Half};

/// From the old value and two of data, each zero-extended, to the new value.
pub type Combine = fn(u64, u64, u64) -> u64;

pub const SWAP: Combine = |_, new, _| new;
pub const COMPARE_SWAP: Combine = |old, new, expected| if old == expected { new } else { old };
pub const ADD: Combine = |old, data, _| old.wrapping_add(data);
pub const SUBTRACT: Combine = |old, data, _| old.wrapping_sub(data);
pub const SUBTRACT_FROM: Combine = |old, data, _| data.wrapping_sub(old);
pub const INCREMENT: Combine = |old, top, _| if old >= top { 0 } else { old + 1 };
pub const DECREMENT: Combine = |old, top, _| if old == 0 || old > top { top } else { old - 1 };
pub const WRAP: Combine = |old, step, back| old.checked_sub(step).unwrap_or(old + back);
pub const MIN: Combine = |old, data, _| old.min(data);
pub const MAX: Combine = |old, data, _| old.max(data);
pub const AND: Combine = |old, data, _| old & data;
pub const OR: Combine = |old, data, _| old | data;
pub const XOR: Combine = |old, data, _| old ^ data;
pub const MASK_OR: Combine = |old, clear, set| old & !clear | set;
pub const ADD_HALVES: Combine = |old, data, _| by_half(old, data, |a, b| add::<Half>(a, b, 0));
pub const ADD_BFLOATS: Combine = |old, data, _| by_half(old, data, add_bfloat);

pub fn signed_min<const BITS: u32>(old: u64, data: u64, _: u64) -> u64 {
    std::cmp::min_by_key(old, data, |value| (value << (64 - BITS)) as i64)
}

pub fn signed_max<const BITS: u32>(old: u64, data: u64, _: u64) -> u64 {
    std::cmp::max_by_key(old, data, |value| (value << (64 - BITS)) as i64)
}

pub fn add<F: Float>(old: u64, data: u64, _: u64) -> u64 {
    F::from_raw(old).map(|old| old + F::from_raw(data).wide()).to_raw()
}

pub fn min<F: Float>(old: u64, data: u64, _: u64) -> u64 {
    float::min(F::from_raw(old), F::from_raw(data)).to_raw()
}

pub fn max<F: Float>(old: u64, data: u64, _: u64) -> u64 {
    float::max(F::from_raw(old), F::from_raw(data)).to_raw()
}

pub fn compare_swap<F: Float>(old: u64, new: u64, expected: u64) -> u64 {
    if F::from_raw(old).wide() == F::from_raw(expected).wide() { new } else { old }
}

fn by_half(old: u64, data: u64, f: impl Fn(u64, u64) -> u64) -> u64 {
    f(old & 0xffff, data & 0xffff) | f(old >> 16, data >> 16) << 16
}

/// A bfloat is the upper half of a single.
fn add_bfloat(a: u64, b: u64) -> u64 {
    let sum = add::<f32>(a << 16, b << 16, 0);
    (sum + 0x7fff + (sum >> 16 & 1)) >> 16 & 0xffff
}
