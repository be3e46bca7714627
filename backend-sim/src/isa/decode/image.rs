//! The instructions on images, and on buffers with a format, for every target that has them.

use super::decoder::Decoder;
use crate::isa::image::{self, Action, Resource};
use crate::isa::inst::Inst;
use crate::isa::operand::Type;
use crate::{Arch, Fault};

/// Each with its opcode on gfx90a, if it has one, and on RDNA.
const OPCODES: [(&str, Option<u32>, u32); 9] = [
    ("load", Some(0), 0),
    ("load_mip", Some(1), 1),
    ("store", Some(8), 6),
    ("store_mip", Some(9), 7),
    ("sample", Some(0x20), 0x1b),
    ("sample_d", None, 0x1c),
    ("sample_l", None, 0x1d),
    ("sample_lz", None, 0x1f),
    ("gather4_lz", None, 0x32),
];

/// The fields of an instruction on an image, wherever its target has them.
struct Fields {
    opcode: u32,
    results: u32,
    data: u32,
    resource: u32,
    sampler: u32,
    counts_elements: bool,
    /// The first bit of each field that names an address. The last one names all that are left.
    addresses: &'static [u32],
    /// The bits that ask for a short descriptor, for halves, for a status or for accumulators.
    refused: &'static [u32],
}

/// The fields of an instruction on a buffer.
pub struct BufferFields {
    pub opcode: u32,
    pub data: u32,
    pub index: u32,
    pub resource: u32,
    pub base: u32,
    pub offset: u32,
    /// Whether it has an index, and nothing else that is optional.
    pub is_plain: bool,
}

pub fn decode_image(d: &mut Decoder) -> Result<Inst, Fault> {
    let fields = fields(d);
    let is_rdna = d.arch.is_rdna();
    let is_it = |it: &&(_, _, _)| Some(fields.opcode) == if is_rdna { Some(it.2) } else { it.1 };
    let stem = OPCODES.iter().find(is_it).map_or("*", |it| it.0);
    d.name = format!("image_{stem}").into();
    let samples = !stem.starts_with("load") && !stem.starts_with("store");
    // gfx12 has one encoding with a sampler and one without.
    if stem == "*" || d.arch == Arch::Gfx1201 && samples != d.flag(29) {
        return Err(d.refused());
    }
    let gathers = stem.starts_with("gather");
    if fields.results == 0 || fields.refused.iter().any(|&bit| d.flag(bit)) {
        return Err(d.unsupported("this modifier"));
    }
    let has_level = stem.ends_with("mip");
    let (axes, has_layer, coordinates) = if is_rdna {
        let (axes, has_layer) = match d.field(if d.arch == Arch::Gfx1201 { 0..3 } else { 2..5 }) {
            dim @ 0..=2 => (dim + 1, false),
            dim @ (4 | 5) => (dim - 3, true),
            _ => return Err(d.unsupported("a cube or several samples")),
        };
        // Gradients and a sample's level change nothing in an image of one level.
        let gradients = if stem.ends_with("_d") { 2 * axes } else { 0 };
        let after = u32::from(has_layer) + u32::from(has_level || stem.ends_with("_l"));
        let mut all = addresses(d, fields.addresses, gradients + axes + after)?;
        (Some(axes as usize), has_layer, all.split_off(gradients as usize))
    } else {
        let first = d.vector(d.field(32..40), 1, false);
        (None, d.flag(14), (first..first + 4).collect())
    };
    let action = if samples {
        let sampler = d.scalar(fields.sampler, 4);
        Action::Sample { sampler, counts_elements: fields.counts_elements, gathers }
    } else if stem.starts_with("load") {
        Action::Load
    } else {
        Action::Store
    };
    let register = d.scalar(fields.resource, 8);
    Ok(Inst::Image(Box::new(image::Inst {
        arch: d.arch,
        action,
        resource: Resource::Image { register, axes, has_layer, has_level },
        data: d.vectors(
            fields.data,
            if gathers { 4 } else { fields.results.count_ones() },
            false,
        )?,
        results: fields.results,
        coordinates,
    })))
}

/// `opcode` is below 8.
pub fn decode_formatted(d: &mut Decoder, fields: &BufferFields) -> Result<Inst, Fault> {
    let (verb, action) =
        if fields.opcode < 4 { ("load", Action::Load) } else { ("store", Action::Store) };
    let words = fields.opcode % 4 + 1;
    d.name = format!("buffer_{verb}_format_{}", &"xyzw"[..words as usize]).into();
    if !fields.is_plain {
        return Err(d.unsupported("more than an index"));
    }
    let register = d.scalar(fields.resource, 4);
    let base = d.source(fields.base, Type::Int32)?;
    Ok(Inst::Image(Box::new(image::Inst {
        arch: d.arch,
        action,
        resource: Resource::Buffer { register, base, offset: fields.offset },
        data: d.vectors(fields.data, words, false)?,
        results: (1 << words) - 1,
        coordinates: vec![d.vector(fields.index, 1, false)],
    })))
}

fn fields(d: &mut Decoder) -> Fields {
    if d.arch == Arch::Gfx1201 {
        d.len = 12;
        let samples = d.flag(29);
        return Fields {
            opcode: d.field(14..22),
            results: d.field(22..26),
            data: d.field(32..40),
            resource: d.field(41..48),
            sampler: d.field(55..62),
            counts_elements: d.flag(13),
            addresses: if samples { &[64, 72, 80, 88] } else { &[64, 72, 80, 88, 56] },
            refused: if samples { &[3, 4, 5, 6, 40] } else { &[4, 5, 6, 55] },
        };
    }
    let gfx9 = Fields {
        opcode: d.field(18..25) | d.field(0..1) << 7,
        results: d.field(8..12),
        data: d.field(40..48),
        resource: 4 * d.field(48..53),
        sampler: 4 * d.field(53..58),
        counts_elements: d.flag(12),
        addresses: &[32],
        refused: &[15, 16, 17, 63],
    };
    if !d.arch.is_rdna() {
        return gfx9;
    }
    let is_scattered = d.flag(0);
    d.len = if is_scattered { 12 } else { 8 };
    Fields {
        opcode: d.field(18..26),
        sampler: 4 * d.field(58..63),
        counts_elements: d.flag(7),
        addresses: if is_scattered { &[32, 64, 72, 80, 88] } else { &[32] },
        refused: &[15, 16, 17, 53, 54],
        ..gfx9
    }
}

fn addresses(d: &mut Decoder, fields: &[u32], count: u32) -> Result<Vec<u16>, Fault> {
    let mut all = Vec::new();
    for (index, &at) in (0..count).zip(fields) {
        let words = if index as usize + 1 == fields.len() { count - index } else { 1 };
        let first = d.vectors(d.field(at..at + 8), words, false)?;
        all.extend(first..first + words as u16);
    }
    Ok(all)
}
