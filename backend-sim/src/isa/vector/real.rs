//! The table of floating-point arithmetic.

use super::formula::Lane;
use super::table::{Form, Table, VOP1, VOP2};
use crate::Arch::{Gfx90a, Gfx942, Gfx950};
use crate::isa::float::{self, Float, Half, flush, max, maximum, min, minimum};

pub fn fill(t: &mut Table) {
    singles(t);
    doubles(t);
    halves(t);
}

#[rustfmt::skip]
fn singles(t: &mut Table) {
    t.add(VOP2 + 0x01, "v_add_f32", |a: f32, b: f32| a + b);
    t.add(VOP2 + 0x02, "v_sub_f32", |a: f32, b: f32| a - b);
    t.add(VOP2 + 0x03, "v_subrev_f32", |a: f32, b: f32| b - a);
    t.add(VOP2 + 0x05, "v_mul_f32", |a: f32, b: f32| a * b);
    t.add(0x2a1, "v_mul_legacy_f32", legacy_product);
    t.fast(0x1cb, "v_fma_f32", f32::mul_add);
    t.like(VOP2 + 0x3b, "v_fmac_f32", "v_fma_f32").form(Form::Accumulate);
    t.like(VOP2 + 0x17, "v_fmamk_f32", "v_fma_f32").form(Form::Literal(1)).since(Gfx942);
    t.like(VOP2 + 0x18, "v_fmaak_f32", "v_fma_f32").form(Form::Literal(2)).since(Gfx942);
    // These round twice, and never keep denormals.
    t.add(0x1c1, "v_mad_f32", |a: f32, b: f32, c: f32| flush(flush(flush(a) * flush(b)) + flush(c)))
        .only(Gfx90a);
    t.add(0x1c0, "v_mad_legacy_f32", |a: f32, b: f32, c: f32| {
        flush(flush(legacy_product(flush(a), flush(b))) + flush(c))
    }).only(Gfx90a);
    t.like(VOP2 + 0x16, "v_mac_f32", "v_mad_f32").form(Form::Accumulate).only(Gfx90a);
    t.like(VOP2 + 0x17, "v_madmk_f32", "v_mad_f32").form(Form::Literal(1)).only(Gfx90a);
    t.like(VOP2 + 0x18, "v_madak_f32", "v_mad_f32").form(Form::Literal(2)).only(Gfx90a);

    t.add(0x288, "v_ldexp_f32", |a: f32, by: i32| a.map(|x| libm::scalbn(x, by)));
    t.add(VOP1 + 0x33, "v_frexp_exp_i32_f32", |a: f32| libm::frexp(a.wide()).1);
    t.add(0x1e0, "v_div_scale_f32", float::div_scale::<f32>);
    t.fast(0x1e2, "v_div_fmas_f32", float::div_fmas::<f32>);
    common::<f32>(t, "f32", Opcodes {
        min: VOP2 + 0x0a, max: VOP2 + 0x0b, div_fixup: 0x1de, trunc: 0x1c, ceil: 0x1d, rndne: 0x1e,
        floor: 0x1f, fract: 0x1b, rcp: 0x22, rsq: 0x24, sqrt: 0x27, frexp_mant: 0x34,
    });
    narrower::<f32>(t, "f32", 0x1d0, [0x20, 0x21, 0x29, 0x2a]);
    t.add(0x2a8, "v_minimum3_f32", |a: f32, b, c| minimum(minimum(a, b), c)).since(Gfx950);
    t.add(0x2a9, "v_maximum3_f32", |a: f32, b, c| maximum(maximum(a, b), c)).since(Gfx950);
    t.like(VOP1 + 0x23, "v_rcp_iflag_f32", "v_rcp_f32");
    t.like(VOP1 + 0x4b, "v_exp_legacy_f32", "v_exp_f32");
    t.like(VOP1 + 0x4c, "v_log_legacy_f32", "v_log_f32");
}

#[rustfmt::skip]
fn doubles(t: &mut Table) {
    t.add(0x280, "v_add_f64", |a: f64, b: f64| a + b);
    t.add(0x281, "v_mul_f64", |a: f64, b: f64| a * b);
    t.fast(0x1cc, "v_fma_f64", f64::mul_add);
    t.like(VOP2 + 0x04, "v_fmac_f64", "v_fma_f64").form(Form::Accumulate);
    t.add(0x284, "v_ldexp_f64", libm::scalbn);
    t.add(VOP1 + 0x30, "v_frexp_exp_i32_f64", |a: f64| libm::frexp(a).1);
    t.add(0x1e1, "v_div_scale_f64", float::div_scale::<f64>);
    t.fast(0x1e3, "v_div_fmas_f64", float::div_fmas::<f64>);
    t.add(0x292, "v_trig_preop_f64", float::trig_preop);
    common::<f64>(t, "f64", Opcodes {
        min: 0x282, max: 0x283, div_fixup: 0x1df, trunc: 0x17, ceil: 0x18, rndne: 0x19,
        floor: 0x1a, fract: 0x32, rcp: 0x25, rsq: 0x26, sqrt: 0x28, frexp_mant: 0x31,
    });
}

#[rustfmt::skip]
fn halves(t: &mut Table) {
    t.fast(VOP2 + 0x1f, "v_add_f16", |a: Half, b: Half| a.map(|a| a + b.wide()));
    t.fast(VOP2 + 0x20, "v_sub_f16", |a: Half, b: Half| a.map(|a| a - b.wide()));
    t.add(VOP2 + 0x21, "v_subrev_f16", |a: Half, b: Half| a.map(|a| b.wide() - a));
    t.fast(VOP2 + 0x22, "v_mul_f16", |a: Half, b: Half| a.map(|a| a * b.wide()));
    t.fast(0x206, "v_fma_f16", |a: Half, b: Half, c: Half| a.map(|a| a * b.wide() + c.wide()));
    t.add(0x203, "v_mad_f16", |a: Half, b: Half, c: Half| {
        a.map(|a| a * b.wide()).map(|product| product + c.wide())
    });
    t.like(0x1ee, "v_fma_legacy_f16", "v_fma_f16");
    t.like(0x1ea, "v_mad_legacy_f16", "v_mad_f16");
    t.like(VOP2 + 0x23, "v_mac_f16", "v_mad_f16").form(Form::Accumulate);
    t.like(VOP2 + 0x24, "v_madmk_f16", "v_mad_f16").form(Form::Literal(1));
    t.like(VOP2 + 0x25, "v_madak_f16", "v_mad_f16").form(Form::Literal(2));
    t.add(VOP2 + 0x33, "v_ldexp_f16", |a: Half, by: i16| a.map(|x| libm::scalbn(x, by.into())));
    t.add(VOP1 + 0x43, "v_frexp_exp_i16_f16", |a: Half| libm::frexp(a.wide()).1 as i16);
    common::<Half>(t, "f16", Opcodes {
        min: VOP2 + 0x2e, max: VOP2 + 0x2d, div_fixup: 0x207, trunc: 0x46, ceil: 0x45, rndne: 0x47,
        floor: 0x44, fract: 0x48, rcp: 0x3d, rsq: 0x3f, sqrt: 0x3e, frexp_mant: 0x42,
    });
    narrower::<Half>(t, "f16", 0x1f4, [0x41, 0x40, 0x49, 0x4a]);
    t.like(0x1ef, "v_div_fixup_legacy_f16", "v_div_fixup_f16");
}

/// Of what every format has. Those after the first three are opcodes of VOP1.
struct Opcodes {
    min: u32,
    max: u32,
    div_fixup: u32,
    trunc: u32,
    ceil: u32,
    rndne: u32,
    floor: u32,
    fract: u32,
    rcp: u32,
    rsq: u32,
    sqrt: u32,
    frexp_mant: u32,
}

fn common<F: Float + Lane + 'static>(t: &mut Table, suffix: &str, codes: Opcodes) {
    let name = |stem: &str| format!("v_{stem}_{suffix}");
    t.fast(codes.min, &name("min"), min::<F>);
    t.fast(codes.max, &name("max"), max::<F>);
    t.add(codes.div_fixup, &name("div_fixup"), float::div_fixup::<F>);
    t.fast(VOP1 + codes.trunc, &name("trunc"), |a: F| a.map(f64::trunc));
    t.fast(VOP1 + codes.ceil, &name("ceil"), |a: F| a.map(f64::ceil));
    t.fast(VOP1 + codes.rndne, &name("rndne"), |a: F| a.map(f64::round_ties_even));
    t.fast(VOP1 + codes.floor, &name("floor"), |a: F| a.map(f64::floor));
    t.add(VOP1 + codes.fract, &name("fract"), float::fraction::<F>);
    t.add(VOP1 + codes.rcp, &name("rcp"), |a: F| a.map(f64::recip));
    t.add(VOP1 + codes.rsq, &name("rsq"), |a: F| a.map(|x| x.sqrt().recip()));
    t.add(VOP1 + codes.sqrt, &name("sqrt"), |a: F| a.map(f64::sqrt));
    t.add(VOP1 + codes.frexp_mant, &name("frexp_mant"), |a: F| a.map(|x| libm::frexp(x).0));
}

/// What doubles lack. `libm` gives the same bits on every host.
fn narrower<F: Float + Lane + 'static>(t: &mut Table, suffix: &str, min3: u32, vop1: [u32; 4]) {
    let name = |stem: &str| format!("v_{stem}_{suffix}");
    let [exp, log, sin, cos] = vop1.map(|opcode| VOP1 + opcode);
    t.add(min3, &name("min3"), |a: F, b: F, c: F| min(min(a, b), c));
    t.add(min3 + 3, &name("max3"), |a: F, b: F, c: F| max(max(a, b), c));
    t.add(min3 + 6, &name("med3"), float::median::<F>);
    t.add(exp, &name("exp"), |a: F| a.map(libm::exp2));
    t.add(log, &name("log"), |a: F| a.map(libm::log2));
    t.add(sin, &name("sin"), |a: F| a.map(|turns| libm::sin(float::radians(turns))));
    t.add(cos, &name("cos"), |a: F| a.map(|turns| libm::cos(float::radians(turns))));
}

/// Zero times anything is zero.
#[inline]
fn legacy_product(a: f32, b: f32) -> f32 {
    if a == 0.0 || b == 0.0 { 0.0 } else { a * b }
}
