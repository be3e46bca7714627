//! The opcodes for pairs of values, mixed precision, dot products and accumulation registers.

use super::table::{Form, Table, VOP2, VOP3P};
use crate::isa::float::{Float, Half};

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
    t.add(VOP3P + 0x33, "v_pk_mov_b32", |a: u32, _: u32| a).form(Form::PackedMove);
    t.add(VOP2 + 0x3c, "v_pk_fmac_f16", |a: [Half; 2], b: [Half; 2], c: [Half; 2]| {
        [0, 1].map(|i| Half::narrow(a[i].wide() * b[i].wide() + c[i].wide()))
    }).form(Form::Accumulate);

    let to_half = |a: f32, b: f32, c: f32| Half::narrow(a.mul_add(b, c).into());
    t.like(VOP3P + 0x20, "v_fma_mix_f32", "v_fma_f32").form(Form::Mixed { upper: false });
    t.add(VOP3P + 0x21, "v_fma_mixlo_f16", to_half).form(Form::Mixed { upper: false });
    t.add(VOP3P + 0x22, "v_fma_mixhi_f16", to_half).form(Form::Mixed { upper: true });

    t.add(VOP3P + 0x23, "v_dot2_f32_f16", |a: [Half; 2], b: [Half; 2], c: f32| {
        (a[0].wide() * b[0].wide() + a[1].wide() * b[1].wide() + c.wide()) as f32
    });
    t.like(VOP2 + 0x37, "v_dot2c_f32_f16", "v_dot2_f32_f16").form(Form::Accumulate);
    for (index, bits) in (0..).zip([16, 8, 4]) {
        let name = |kind, sign| format!("v_dot{}{kind}_{sign}32_{sign}{bits}", 32 / bits);
        let signed = move |a: u32, b: u32, c: i32| dot(a, b, bits, true) + i64::from(c);
        let unsigned = move |a: u32, b: u32, c: u32| dot(a, b, bits, false) + i64::from(c);
        t.add(VOP3P + 0x26 + 2 * index, &name("", 'i'), move |a, b, c| signed(a, b, c) as i32)
            .saturating(move |a, b, c| signed(a, b, c).clamp(-1 << 31, i32::MAX.into()) as i32);
        t.add(VOP3P + 0x27 + 2 * index, &name("", 'u'), move |a, b, c| unsigned(a, b, c) as u32)
            .saturating(move |a, b, c| unsigned(a, b, c).min(u32::MAX.into()) as u32);
        t.like(VOP2 + 0x38 + index, &name("c", 'i'), &name("", 'i')).form(Form::Accumulate);
    }

    t.like(VOP3P + 0x58, "v_accvgpr_read_b32", "v_mov_b32").form(Form::Accumulators(true, false));
    t.like(VOP3P + 0x59, "v_accvgpr_write_b32", "v_mov_b32").form(Form::Accumulators(false, true));
}

/// The sum of the products of the elements of two words.
#[inline(never)]
fn dot(a: u32, b: u32, bits: u32, signed: bool) -> i64 {
    let element = |word: u32, index: u32| {
        let top = word << (index * bits);
        if signed { i64::from(top as i32 >> (32 - bits)) } else { i64::from(top >> (32 - bits)) }
    };
    (0..32 / bits).map(|index| element(a, index) * element(b, index)).sum()
}
