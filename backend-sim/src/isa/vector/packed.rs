//! The opcodes for pairs of values, mixed precision, dot products and accumulation registers.

use half::bf16;

use super::table::{Form, Table, VOP2, VOP3P};
use crate::Arch::Gfx950;
use crate::isa::float::{Float, Half, maximum, minimum};

#[rustfmt::skip]
pub(super) fn fill(t: &mut Table) {
    let paired = [
        "mad_i16", "mul_lo_u16", "add_i16", "sub_i16", "lshlrev_b16", "lshrrev_b16", "ashrrev_i16",
        "max_i16", "min_i16", "mad_u16", "add_u16", "sub_u16", "max_u16", "min_u16", "fma_f16",
        "add_f16", "mul_f16", "min_f16", "max_f16",
    ];
    for (opcode, name) in (0..).zip(paired).chain((0x30..).zip(["fma_f32", "mul_f32", "add_f32"])) {
        t.like(VOP3P + opcode, &format!("v_pk_{name}"), &format!("v_{name}")).form(Form::Packed);
    }
    t.add(VOP3P + 0x1b, "v_pk_minimum3_f16", |a: Half, b, c| minimum(minimum(a, b), c))
        .form(Form::Packed).since(Gfx950);
    t.add(VOP3P + 0x1c, "v_pk_maximum3_f16", |a: Half, b, c| maximum(maximum(a, b), c))
        .form(Form::Packed).since(Gfx950);
    t.add(VOP3P + 0x33, "v_pk_mov_b32", |a: u32, _: u32| a).form(Form::PackedMove);
    t.add(VOP2 + 0x3c, "v_pk_fmac_f16", |a: [Half; 2], b: [Half; 2], c: [Half; 2]| {
        [0, 1].map(|i| Half::narrow(a[i].wide() * b[i].wide() + c[i].wide()))
    }).form(Form::Accumulate);

    let to_half = |a: f32, b: f32, c: f32| Half::narrow(a.mul_add(b, c).into());
    t.like(VOP3P + 0x20, "v_fma_mix_f32", "v_fma_f32").form(Form::Mixed { upper: false });
    t.add(VOP3P + 0x21, "v_fma_mixlo_f16", to_half).form(Form::Mixed { upper: false });
    t.add(VOP3P + 0x22, "v_fma_mixhi_f16", to_half).form(Form::Mixed { upper: true });

    t.fast(VOP3P + 0x23, "v_dot2_f32_f16", |a: [Half; 2], b: [Half; 2], c: f32| {
        (a[0].wide() * b[0].wide() + a[1].wide() * b[1].wide() + c.wide()) as f32
    });
    t.like(VOP2 + 0x37, "v_dot2c_f32_f16", "v_dot2_f32_f16").form(Form::Accumulate);
    t.add(VOP3P + 0x1a, "v_dot2_f32_bf16", |a: [bf16; 2], b: [bf16; 2], c: f32| {
        let product = |i: usize| a[i].to_f32().wide() * b[i].to_f32().wide();
        (product(0) + product(1) + c.wide()) as f32
    }).since(Gfx950);
    t.like(VOP2 + 0x16, "v_dot2c_f32_bf16", "v_dot2_f32_bf16").form(Form::Accumulate).since(Gfx950);
    dot_products::<16>(t, 0);
    dot_products::<8>(t, 1);
    dot_products::<4>(t, 2);

    t.like(VOP3P + 0x58, "v_accvgpr_read_b32", "v_mov_b32").form(Form::Accumulators(true, false));
    t.like(VOP3P + 0x59, "v_accvgpr_write_b32", "v_mov_b32").form(Form::Accumulators(false, true));
}

#[rustfmt::skip]
fn dot_products<const BITS: u32>(t: &mut Table, index: u32) {
    let name = |kind, sign| format!("v_dot{}{kind}_{sign}32_{sign}{BITS}", 32 / BITS);
    let signed = |a: u32, b: u32, c: i32| dot::<BITS>(a, b, true).wrapping_add(c.into());
    let unsigned = |a: u32, b: u32, c: u32| dot::<BITS>(a, b, false).wrapping_add(c.into());
    t.fast(VOP3P + 0x26 + 2 * index, &name("", 'i'), move |a, b, c| signed(a, b, c) as i32)
        .saturating(move |a, b, c| signed(a, b, c).clamp(-1 << 31, i32::MAX.into()) as i32);
    t.fast(VOP3P + 0x27 + 2 * index, &name("", 'u'), move |a, b, c| unsigned(a, b, c) as u32)
        .saturating(move |a, b, c| unsigned(a, b, c).min(u32::MAX.into()) as u32);
    t.like(VOP2 + 0x38 + index, &name("c", 'i'), &name("", 'i')).form(Form::Accumulate);
}

/// The sum of the products of the elements of two words.
#[inline(always)]
fn dot<const BITS: u32>(a: u32, b: u32, signed: bool) -> i64 {
    let element = |word: u32, index: u32| {
        let top = word << (index * BITS);
        if signed { i64::from(top as i32 >> (32 - BITS)) } else { i64::from(top >> (32 - BITS)) }
    };
    let products = (0..32 / BITS).map(|index| element(a, index).wrapping_mul(element(b, index)));
    products.fold(0, i64::wrapping_add)
}
