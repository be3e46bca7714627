//! The VOP3P encoding: pairs of values, mixed precision, dot products and accumulation registers.

use super::Arithmetic;
use super::decode::{assemble, clamp_if, long_sources};
use super::modifiers::{Dest, Part, Pick, Rest, Source};
use super::table::{self, Form, Op, Table, VOP2, VOP3P};
use crate::Fault;
use crate::isa::Inst;
use crate::isa::decoder::Decoder;
use crate::isa::float::{Float, Half};
use crate::isa::operand::Type;

pub fn decode_vop3p(d: &mut Decoder) -> Result<Inst, Fault> {
    let op = table::find(d, VOP3P + d.field(16..23))?;
    let dest = d.field(0..8);
    let codes = long_sources(d)?;
    let halves = [0, 1, 2].map(|index| Halves {
        from_upper: [d.flag(11 + index), d.flag([59, 60, 14][index as usize])],
        neg: [d.flag(61 + index), d.flag(8 + index)],
    });
    let mut inst = match op.form {
        Form::Packed | Form::PackedMove => pairs(d, op, codes, dest, halves)?,
        Form::Mixed { upper } => mixed(d, op, codes, dest, halves, upper)?,
        Form::Accumulators(..) => assemble(d, op, codes, dest, 0)?,
        _ => dot_product(assemble(d, op, codes, dest, 0)?, op, halves),
    };
    clamp_if(d, 15, op, &mut inst)?;
    Ok(Inst::Vector(inst))
}

/// What a source gives to the lower half of the result, and to the upper.
#[derive(Clone, Copy)]
struct Halves {
    from_upper: [bool; 2],
    neg: [bool; 2],
}

fn pairs(
    d: &mut Decoder,
    op: &'static Op,
    codes: [u32; 3],
    dest: u32,
    halves: [Halves; 3],
) -> Result<Arithmetic, Fault> {
    let ty = op.sources[0];
    let whole = if ty.bits() == 16 { ty } else { Type::SinglePair };
    let mut sources = [Vec::new(), Vec::new()];
    for (code, mut halves) in codes.into_iter().zip(halves).take(op.sources.len()) {
        let operand = d.source(code, whole)?;
        if op.form == Form::PackedMove {
            halves.from_upper[1] = halves.from_upper[0];
        }
        for (side, sources) in sources.iter_mut().enumerate() {
            let mut source = Source::new(operand, ty);
            match (halves.from_upper[side], ty.bits()) {
                (false, _) => {}
                (true, 16) => source.pick = Pick::Unsigned(Part::half(true)),
                (true, _) => source.operand = operand.upper(),
            }
            source.set_sign(false, halves.neg[side]);
            sources.push(source);
        }
    }
    let [lower, mut upper_sources] = sources;
    if op.form == Form::PackedMove {
        upper_sources.reverse();
    }
    let dest = Dest::new(d.vector(dest, whole.words(), false), ty);
    Ok(Arithmetic { upper_sources, ..Arithmetic::new(op, lower, Some(dest)) })
}

/// Here the fields for the upper half say instead that a source is a half, and take its magnitude.
fn mixed(
    d: &mut Decoder,
    op: &'static Op,
    codes: [u32; 3],
    dest: u32,
    halves: [Halves; 3],
    to_upper: bool,
) -> Result<Arithmetic, Fault> {
    let mut sources = Vec::new();
    for (code, Halves { from_upper: [upper, half], neg: [neg, abs] }) in
        codes.into_iter().zip(halves)
    {
        let operand = d.source(code, if half { Type::Half } else { Type::Single })?;
        let mut source = Source::new(operand, Type::Single);
        if half {
            source.pick = Pick::Widened(Part::half(upper));
        }
        source.set_sign(abs, neg);
        sources.push(source);
    }
    let mut dest = Dest::new(d.vector(dest, 1, false), op.value.unwrap_or(Type::Single));
    if dest.ty == Type::Half {
        (dest.part, dest.rest) = (Part::half(to_upper), Rest::Kept);
    }
    Ok(Arithmetic::new(op, sources, Some(dest)))
}

fn dot_product(mut inst: Arithmetic, op: &Op, halves: [Halves; 3]) -> Arithmetic {
    for (index, (source, halves)) in inst.sources.iter_mut().zip(halves).enumerate() {
        if index < 2 && op.name.starts_with("v_dot2") {
            let [lower, upper] = halves.from_upper.map(Part::half);
            source.pick = Pick::Halves(lower, upper);
        }
        match source.ty {
            Type::HalfPair => {
                source.neg = u32::from(halves.neg[0]) << 15 | u32::from(halves.neg[1]) << 31;
            }
            Type::Single => source.set_sign(false, halves.neg[0]),
            _ => {}
        }
    }
    inst
}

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
