//! The table of vector moves and integer arithmetic.

use super::formula::Lane;
use super::table::{Form, Table, VOP1, VOP2};
use crate::Arch;

pub fn fill(t: &mut Table) {
    moves_and_bits(t);
    sums(t);
    products(t);
    ordering::<i32>(t, "i32", [VOP2 + 0x0c, VOP2 + 0x0d], 0x1d1);
    ordering::<u32>(t, "u32", [VOP2 + 0x0e, VOP2 + 0x0f], 0x1d2);
    ordering::<i16>(t, "i16", [VOP2 + 0x32, VOP2 + 0x30], 0x1f5);
    ordering::<u16>(t, "u16", [VOP2 + 0x31, VOP2 + 0x2f], 0x1f6);
}

#[rustfmt::skip]
fn moves_and_bits(t: &mut Table) {
    t.add(VOP1 + 0x01, "v_mov_b32", |a: u32| a);
    t.add(VOP1 + 0x38, "v_mov_b64", |a: u64| a).since(Arch::Gfx942);
    t.like(VOP1 + 0x52, "v_accvgpr_mov_b32", "v_mov_b32").form(Form::Accumulators(true, true));
    t.add(VOP2, "v_cndmask_b32", |a: u32, b: u32, second: bool| if second { b } else { a });

    t.add(VOP1 + 0x2b, "v_not_b32", |a: u32| !a);
    t.add(VOP2 + 0x13, "v_and_b32", |a: u32, b: u32| a & b);
    t.add(VOP2 + 0x14, "v_or_b32", |a: u32, b: u32| a | b);
    t.add(VOP2 + 0x15, "v_xor_b32", |a: u32, b: u32| a ^ b);
    t.add(VOP2 + 0x3d, "v_xnor_b32", |a: u32, b: u32| !(a ^ b));
    t.add(0x201, "v_and_or_b32", |a: u32, b: u32, c: u32| a & b | c);
    t.add(0x202, "v_or3_b32", |a: u32, b: u32, c: u32| a | b | c);
    t.add(0x1ca, "v_bfi_b32", |a: u32, b: u32, c: u32| a & b | !a & c);
    t.fast(0x234, "v_bitop3_b32", by_truth_table).form(Form::TruthTable).since(Arch::Gfx950);
    t.add(0x233, "v_bitop3_b16", |a: u16, b: u16, c: u16, table: u32| {
        by_truth_table(a.into(), b.into(), c.into(), table) as u16
    }).form(Form::TruthTable).since(Arch::Gfx950);
    t.add(VOP1 + 0x58, "v_prng_b32", |a: u32| a << 1 ^ ((a >> 31) * 197)).since(Arch::Gfx950);

    t.fast(VOP2 + 0x10, "v_lshrrev_b32", |by: u32, a: u32| a.wrapping_shr(by));
    t.fast(VOP2 + 0x11, "v_ashrrev_i32", |by: u32, a: i32| a.wrapping_shr(by));
    t.fast(VOP2 + 0x12, "v_lshlrev_b32", |by: u32, a: u32| a.wrapping_shl(by));
    t.add(VOP2 + 0x2a, "v_lshlrev_b16", |by: u16, a: u16| a.wrapping_shl(by.into()));
    t.add(VOP2 + 0x2b, "v_lshrrev_b16", |by: u16, a: u16| a.wrapping_shr(by.into()));
    t.add(VOP2 + 0x2c, "v_ashrrev_i16", |by: u16, a: i16| a.wrapping_shr(by.into()));
    t.fast(0x28f, "v_lshlrev_b64", |by: u32, a: u64| a.wrapping_shl(by));
    t.fast(0x290, "v_lshrrev_b64", |by: u32, a: u64| a.wrapping_shr(by));
    t.fast(0x291, "v_ashrrev_i64", |by: u32, a: i64| a.wrapping_shr(by));
    t.fast(0x200, "v_lshl_or_b32", |a: u32, by: u32, c: u32| a.wrapping_shl(by) | c);
    t.fast(0x1ce, "v_alignbit_b32", |a: u32, b: u32, by: u32| (join(a, b) >> (by % 32)) as u32);
    t.add(0x1cf, "v_alignbyte_b32", |a: u32, b: u32, by: u32| (join(a, b) >> (by % 4 * 8)) as u32);
    t.add(0x293, "v_bfm_b32", |bits: u32, at: u32| ones(bits).wrapping_shl(at));
    t.fast(0x1c8, "v_bfe_u32", |a: u32, at: u32, bits: u32| a.wrapping_shr(at) & ones(bits));
    t.fast(0x1c9, "v_bfe_i32", |a: i32, at: u32, bits: u32| {
        let sign = (ones(bits) + 1) >> 1;
        (a.wrapping_shr(at) as u32 & ones(bits) ^ sign).wrapping_sub(sign)
    });
    t.fast(0x1ed, "v_perm_b32", |a: u32, b: u32, picks: u32| {
        let byte = |at: u32| pick_byte(join(a, b), picks >> at & 0xff) << at;
        byte(0) | byte(8) | byte(16) | byte(24)
    });

    t.add(VOP1 + 0x2c, "v_bfrev_b32", u32::reverse_bits);
    t.add(VOP1 + 0x2d, "v_ffbh_u32", |a: u32| found(a.leading_zeros()));
    t.add(VOP1 + 0x2e, "v_ffbl_b32", |a: u32| found(a.trailing_zeros()));
    t.add(VOP1 + 0x2f, "v_ffbh_i32", |a: i32| found((a ^ a >> 31).leading_zeros()));
    t.add(0x28b, "v_bcnt_u32_b32", |a: u32, b: u32| b.wrapping_add(a.count_ones()));
    for (code, half, first) in [(0x28c, "lo", 0), (0x28d, "hi", 32)] {
        t.add(code, &format!("v_mbcnt_{half}_u32_b32"), move |a: u32, b: u32, lane: u32| {
            b.wrapping_add((u64::from(a) << first & !(u64::MAX << (lane % 64))).count_ones())
        }).form(Form::WithLane);
    }
}

#[rustfmt::skip]
fn sums(t: &mut Table) {
    t.add(VOP2 + 0x34, "v_add_u32", u32::wrapping_add).saturating(u32::saturating_add);
    t.add(VOP2 + 0x35, "v_sub_u32", u32::wrapping_sub).saturating(u32::saturating_sub);
    t.add(VOP2 + 0x36, "v_subrev_u32", |a: u32, b: u32| b.wrapping_sub(a))
        .saturating(|a: u32, b: u32| b.saturating_sub(a));
    t.add(VOP2 + 0x26, "v_add_u16", u16::wrapping_add).saturating(u16::saturating_add);
    t.add(VOP2 + 0x27, "v_sub_u16", u16::wrapping_sub).saturating(u16::saturating_sub);
    t.add(VOP2 + 0x28, "v_subrev_u16", |a: u16, b: u16| b.wrapping_sub(a))
        .saturating(|a: u16, b: u16| b.saturating_sub(a));
    t.like(0x29c, "v_add_i32", "v_add_u32").saturating(i32::saturating_add);
    t.like(0x29d, "v_sub_i32", "v_sub_u32").saturating(i32::saturating_sub);
    t.like(0x29e, "v_add_i16", "v_add_u16").saturating(i16::saturating_add);
    t.like(0x29f, "v_sub_i16", "v_sub_u16").saturating(i16::saturating_sub);

    t.add(VOP2 + 0x19, "v_add_co_u32", |a: u32, b: u32| add(a, b, false))
        .saturating(|a: u32, b: u32| (a.saturating_add(b), add(a, b, false).1));
    t.add(VOP2 + 0x1a, "v_sub_co_u32", |a: u32, b: u32| subtract(a, b, false))
        .saturating(|a: u32, b: u32| (a.saturating_sub(b), a < b));
    t.add(VOP2 + 0x1b, "v_subrev_co_u32", |a: u32, b: u32| subtract(b, a, false))
        .saturating(|a: u32, b: u32| (b.saturating_sub(a), b < a));
    t.add(VOP2 + 0x1c, "v_addc_co_u32", add);
    t.add(VOP2 + 0x1d, "v_subb_co_u32", subtract);
    t.add(VOP2 + 0x1e, "v_subbrev_co_u32", |a: u32, b: u32, c: bool| subtract(b, a, c));

    t.add(0x1ff, "v_add3_u32", |a: u32, b: u32, c: u32| a.wrapping_add(b).wrapping_add(c));
    t.add(0x1f3, "v_xad_u32", |a: u32, b: u32, c: u32| (a ^ b).wrapping_add(c));
    t.fast(0x1fd, "v_lshl_add_u32", |a: u32, by: u32, c: u32| a.wrapping_shl(by).wrapping_add(c));
    t.fast(0x1fe, "v_add_lshl_u32", |a: u32, b: u32, by: u32| a.wrapping_add(b).wrapping_shl(by));
    t.fast(0x208, "v_lshl_add_u64", |a: u64, by: u32, c: u64| (a << (by % 8)).wrapping_add(c))
        .since(Arch::Gfx942);

    t.add(0x1cd, "v_lerp_u8", |a: u32, b: u32, c: u32| {
        let mean = |at: u32| ((a >> at & 0xff) + (b >> at & 0xff) + (c >> at & 1)) >> 1 << at;
        mean(0) | mean(8) | mean(16) | mean(24)
    });
    let distances: [(u32, &str, Distance); 5] = [
        (0x1d9, "v_sad_u8", |a, b| distance(a, b, 8, false)),
        (0x1da, "v_sad_hi_u8", |a, b| distance(a, b, 8, false) << 16),
        (0x1db, "v_sad_u16", |a, b| distance(a, b, 16, false)),
        (0x1dc, "v_sad_u32", u32::abs_diff),
        (0x1e4, "v_msad_u8", |a, b| distance(a, b, 8, true)),
    ];
    for (code, name, f) in distances {
        t.add(code, name, move |a: u32, b: u32, c: u32| f(a, b).wrapping_add(c))
            .saturating(move |a: u32, b: u32, c: u32| f(a, b).saturating_add(c));
    }
}

#[rustfmt::skip]
fn products(t: &mut Table) {
    t.add(VOP2 + 0x29, "v_mul_lo_u16", u16::wrapping_mul);
    t.fast(0x285, "v_mul_lo_u32", u32::wrapping_mul);
    t.fast(0x286, "v_mul_hi_u32", |a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32);
    t.fast(0x287, "v_mul_hi_i32", |a: i32, b: i32| ((i64::from(a) * i64::from(b)) >> 32) as i32);
    t.add(VOP2 + 0x07, "v_mul_hi_i32_i24", |a: i32, b: i32| (signed24(a, b) >> 32) as i32);
    t.add(VOP2 + 0x09, "v_mul_hi_u32_u24", |a: u32, b: u32| (unsigned24(a, b) >> 32) as u32);

    // Adds an instruction whose exact result is cut to size, or with clamp held within it.
    macro_rules! exact {
        ($code:expr, $name:literal, $result:ty, |$($arg:ident: $ty:ty),*| $exact:expr) => {
            t.add($code, $name, |$($arg: $ty),*| $exact as $result).saturating(|$($arg: $ty),*| {
                i64::clamp($exact, <$result>::MIN.into(), <$result>::MAX.into()) as $result
            })
        };
    }
    exact!(VOP2 + 0x06, "v_mul_i32_i24", i32, |a: i32, b: i32| signed24(a, b));
    exact!(VOP2 + 0x08, "v_mul_u32_u24", u32, |a: u32, b: u32| unsigned24(a, b));
    exact!(0x1c2, "v_mad_i32_i24", i32, |a: i32, b: i32, c: i32| mad(signed24(a, b), 1, c));
    exact!(0x1c3, "v_mad_u32_u24", u32, |a: u32, b: u32, c: u32| mad(unsigned24(a, b), 1, c));
    exact!(0x1f1, "v_mad_u32_u16", u32, |a: u16, b: u16, c: u32| mad(a, b, c));
    exact!(0x1f2, "v_mad_i32_i16", i32, |a: i16, b: i16, c: i32| mad(a, b, c));
    exact!(0x204, "v_mad_u16", u16, |a: u16, b: u16, c: u16| mad(a, b, c));
    exact!(0x205, "v_mad_i16", i16, |a: i16, b: i16, c: i16| mad(a, b, c));
    t.like(0x1eb, "v_mad_legacy_u16", "v_mad_u16");
    t.like(0x1ec, "v_mad_legacy_i16", "v_mad_i16");

    t.fast(0x1e8, "v_mad_u64_u32", |a: u32, b: u32, c: u64| {
        let sum = (u64::from(a) * u64::from(b)).wrapping_add(c);
        (sum, sum < c)
    });
    // The flag is the 65th bit of the sum.
    t.add(0x1e9, "v_mad_i64_i32", |a: i32, b: i32, c: i64| {
        let sum = i128::from(i64::from(a) * i64::from(b)) + i128::from(c);
        (sum as i64, sum < 0)
    });
}

fn ordering<T: Lane + Ord + 'static>(t: &mut Table, suffix: &str, [min, max]: [u32; 2], min3: u32) {
    t.add(min, &format!("v_min_{suffix}"), T::min);
    t.add(max, &format!("v_max_{suffix}"), T::max);
    t.add(min3, &format!("v_min3_{suffix}"), |a: T, b: T, c: T| a.min(b).min(c));
    t.add(min3 + 3, &format!("v_max3_{suffix}"), |a: T, b: T, c: T| a.max(b).max(c));
    t.add(min3 + 6, &format!("v_med3_{suffix}"), |a: T, b: T, c: T| a.min(b).max(a.max(b).min(c)));
}

type Distance = fn(u32, u32) -> u32;

#[inline]
fn join(upper: u32, lower: u32) -> u64 {
    u64::from(upper) << 32 | u64::from(lower)
}

#[inline]
fn ones(bits: u32) -> u32 {
    !u32::MAX.wrapping_shl(bits)
}

/// Bit 4a + 2b + c of the table is the result for the bits a, b and c.
#[inline(always)]
fn by_truth_table(a: u32, b: u32, c: u32, table: u32) -> u32 {
    let entry = |index: u32| (table >> index & 1).wrapping_neg();
    let choose = |by: u32, set: u32, clear: u32| by & set | !by & clear;
    let by_c = |first: u32| choose(c, entry(first + 1), entry(first));
    choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)))
}

#[inline]
fn found(position: u32) -> u32 {
    if position == 32 { u32::MAX } else { position }
}

#[inline]
fn pick_byte(bytes: u64, pick: u32) -> u32 {
    let byte = bytes.wrapping_shr(8 * pick) as u32 & 0xff;
    let sign = (bytes.wrapping_shr(16 * pick + 15) as u32 & 1) * 0xff;
    match pick {
        ..8 => byte,
        8..12 => sign,
        12 => 0,
        _ => 0xff,
    }
}

// These two avoid `overflowing_add`, which the compiler does not vectorise.
#[inline]
fn add(a: u32, b: u32, carry: bool) -> (u32, bool) {
    let sum = a.wrapping_add(b).wrapping_add(carry.into());
    (sum, ((a & b | (a | b) & !sum) as i32) < 0)
}

#[inline]
fn subtract(a: u32, b: u32, borrow: bool) -> (u32, bool) {
    let (difference, carry) = add(a, !b, !borrow);
    (difference, !carry)
}

/// The sum of the distances between elements. If `masked`, those that are zero in `b` are left out.
fn distance(a: u32, b: u32, bits: u32, masked: bool) -> u32 {
    let elements = (0..32 / bits).map(|i| [a, b].map(|word| word >> (i * bits) & ones(bits)));
    elements.filter(|[_, b]| !masked || *b != 0).map(|[a, b]| a.abs_diff(b)).sum()
}

#[inline]
fn signed24(a: i32, b: i32) -> i64 {
    i64::from(a << 8 >> 8) * i64::from(b << 8 >> 8)
}

#[inline]
fn unsigned24(a: u32, b: u32) -> i64 {
    i64::from(a & ones(24)) * i64::from(b & ones(24))
}

#[inline]
fn mad(a: impl Into<i64>, b: impl Into<i64>, c: impl Into<i64>) -> i64 {
    a.into().wrapping_mul(b.into()).wrapping_add(c.into())
}
