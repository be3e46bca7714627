//! The table of conversions. Like the hardware, `as` saturates and takes NaN to zero.

use half::bf16;

use super::table::{Form, Table, VOP1};
use crate::Arch::{Gfx942, Gfx950};
use crate::isa::float::{Float, Half};
use crate::isa::minifloat::{E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ};

#[rustfmt::skip]
pub fn fill(t: &mut Table) {
    t.add(VOP1 + 0x03, "v_cvt_i32_f64", |a: f64| a as i32);
    t.add(VOP1 + 0x04, "v_cvt_f64_i32", |a: i32| f64::from(a));
    t.add(VOP1 + 0x05, "v_cvt_f32_i32", |a: i32| a as f32);
    t.add(VOP1 + 0x06, "v_cvt_f32_u32", |a: u32| a as f32);
    t.add(VOP1 + 0x07, "v_cvt_u32_f32", |a: f32| a as u32);
    t.add(VOP1 + 0x08, "v_cvt_i32_f32", |a: f32| a as i32);
    t.fast(VOP1 + 0x0a, "v_cvt_f16_f32", |a: f32| Half::narrow(a.wide()));
    t.fast(VOP1 + 0x0b, "v_cvt_f32_f16", |a: Half| a.wide() as f32);
    t.add(VOP1 + 0x0c, "v_cvt_rpi_i32_f32", |a: f32| (a.wide() + 0.5).floor() as i32);
    t.add(VOP1 + 0x0d, "v_cvt_flr_i32_f32", |a: f32| a.floor() as i32);
    t.add(VOP1 + 0x0e, "v_cvt_off_f32_i4", |a: i32| (a << 28 >> 28) as f32 / 16.0);
    t.add(VOP1 + 0x0f, "v_cvt_f32_f64", f32::narrow);
    t.add(VOP1 + 0x10, "v_cvt_f64_f32", f32::wide);
    for byte in 0..4 {
        let name = format!("v_cvt_f32_ubyte{byte}");
        t.add(VOP1 + 0x11 + byte, &name, move |a: u32| f32::from(a.wrapping_shr(8 * byte) as u8));
    }
    t.add(VOP1 + 0x15, "v_cvt_u32_f64", |a: f64| a as u32);
    t.add(VOP1 + 0x16, "v_cvt_f64_u32", |a: u32| f64::from(a));
    t.add(VOP1 + 0x39, "v_cvt_f16_u16", |a: u16| Half::narrow(a.into()));
    t.add(VOP1 + 0x3a, "v_cvt_f16_i16", |a: i16| Half::narrow(a.into()));
    t.add(VOP1 + 0x3b, "v_cvt_u16_f16", |a: Half| a.wide() as u16);
    t.add(VOP1 + 0x3c, "v_cvt_i16_f16", |a: Half| a.wide() as i16);
    t.add(VOP1 + 0x4d, "v_cvt_norm_i16_f16", signed_norm::<Half>);
    t.add(VOP1 + 0x4e, "v_cvt_norm_u16_f16", unsigned_norm::<Half>);

    t.add(0x2a0, "v_pack_b32_f16", |a: Half, b: Half| [a, b]);
    t.add(0x294, "v_cvt_pknorm_i16_f32", |a: f32, b: f32| pack([a, b], signed_norm));
    t.add(0x295, "v_cvt_pknorm_u16_f32", |a: f32, b: f32| pack([a, b], unsigned_norm));
    t.add(0x296, "v_cvt_pkrtz_f16_f32", |a: f32, b: f32| [a, b].map(Half::toward_zero));
    t.add(0x297, "v_cvt_pk_u16_u32", |a: u32, b: u32| pack([a, b], |x| x.min(0xffff) as u16));
    t.add(0x298, "v_cvt_pk_i16_i32", |a: i32, b: i32| {
        pack([a, b], |x| x.clamp(-0x8000, 0x7fff) as u16)
    });
    t.add(0x299, "v_cvt_pknorm_i16_f16", |a: Half, b: Half| pack([a, b], signed_norm));
    t.add(0x29a, "v_cvt_pknorm_u16_f16", |a: Half, b: Half| pack([a, b], unsigned_norm));
    t.add(VOP1 + 0x4f, "v_sat_pk_u8_i16", |a: i32| {
        (a << 16 >> 16).clamp(0, 255) | (a >> 16).clamp(0, 255) << 8
    });
    t.add(0x1dd, "v_cvt_pk_u8_f32", |a: f32, byte: u32, into: u32| {
        let at = byte % 4 * 8;
        into & !(0xff << at) | u32::from(a.round_ties_even() as u8) << at
    });
    t.like(0x1f0, "v_cvt_pkaccum_u8_f32", "v_cvt_pk_u8_f32").form(Form::Accumulate);

    t.add(VOP1 + 0x5b, "v_cvt_f32_bf16", bf16::to_f32).since(Gfx950);
    t.fast(0x267, "v_cvt_pk_f16_f32", |a: f32, b: f32| {
        [Half::narrow(a.wide()), Half::narrow(b.wide())]
    }).since(Gfx950);
    t.add(0x268, "v_cvt_pk_bf16_f32", |a: f32, b: f32| [a, b].map(bf16::from_f32)).since(Gfx950);
    for (code, name, low, high) in [(0x265, "i8", -128, 127), (0x266, "u8", 0, 255)] {
        t.add(code, &format!("v_ashr_pk_{name}_i32"), move |a: i32, b: i32, by: u32| {
            u16::from_le_bytes([a, b].map(|value| value.wrapping_shr(by).clamp(low, high) as u8))
        }).since(Gfx950);
    }

    // The other conversions of 8-bit floats are in `isa/conversion.rs`.
    for (arch, formats) in [(Gfx942, [&E4M3_FNUZ, &E5M2_FNUZ]), (Gfx950, [&E4M3, &E5M2])] {
        for ((index, name), format) in (0..).zip(["fp8", "bf8"]).zip(formats) {
            t.add(VOP1 + 0x54 + index, &format!("v_cvt_f32_{name}"), move |a: u32| {
                format.widen(a as u8)
            }).only(arch);
            t.add(VOP1 + 0x56 + index, &format!("v_cvt_pk_f32_{name}"), move |a: u16| {
                a.to_le_bytes().map(|byte| format.widen(byte))
            }).only(arch);
        }
    }
}

fn pack<T: Copy>([lower, upper]: [T; 2], convert: impl Fn(T) -> u16) -> u32 {
    u32::from(convert(lower)) | u32::from(convert(upper)) << 16
}

fn signed_norm<F: Float>(value: F) -> u16 {
    (value.wide().clamp(-1.0, 1.0) * 32767.0).round_ties_even() as i16 as u16
}

fn unsigned_norm<F: Float>(value: F) -> u16 {
    (value.wide() * 65535.0).round_ties_even() as u16
}
