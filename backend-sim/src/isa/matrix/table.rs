//! The matrix opcodes.

use std::ops::RangeInclusive;

use super::layout::Shape;
use crate::Arch::{self, Gfx90a, Gfx942, Gfx950};

#[derive(Clone, Copy)]
pub struct Op {
    pub shape: Shape,
    /// The formats of A and B, as its mnemonic has them.
    pub inputs: &'static str,
    pub sparse: bool,
}

/// The formats, the targets, and the opcode, size, depth and blocks of each shape.
type Family = (&'static str, RangeInclusive<Arch>, &'static [(u32, usize, usize, usize)]);

#[rustfmt::skip]
const DENSE: &[Family] = &[
    ("f64", Gfx90a..=Gfx950, &[(0x6e, 16, 4, 1), (0x6f, 4, 4, 4)]),
    ("f32", Gfx90a..=Gfx950, &[
        (0x40, 32, 1, 2), (0x41, 16, 1, 4), (0x42, 4, 1, 16), (0x44, 32, 2, 1), (0x45, 16, 4, 1),
    ]),
    ("xf32", Gfx942..=Gfx942, &[(0x3e, 16, 8, 1), (0x3f, 32, 4, 1)]),
    ("f16", Gfx90a..=Gfx950, &[
        (0x48, 32, 4, 2), (0x49, 16, 4, 4), (0x4a, 4, 4, 16), (0x4c, 32, 8, 1), (0x4d, 16, 16, 1),
    ]),
    ("f16", Gfx950..=Gfx950, &[(0x54, 16, 32, 1), (0x55, 32, 16, 1)]),
    ("bf16", Gfx90a..=Gfx90a, &[
        (0x68, 32, 2, 2), (0x69, 16, 2, 4), (0x6b, 4, 2, 16), (0x6c, 32, 4, 1), (0x6d, 16, 8, 1),
    ]),
    ("bf16_1k", Gfx90a..=Gfx90a, &[
        (0x63, 32, 4, 2), (0x64, 16, 4, 4), (0x65, 4, 4, 16), (0x66, 32, 8, 1), (0x67, 16, 16, 1),
    ]),
    ("bf16", Gfx942..=Gfx950, &[
        (0x5d, 32, 4, 2), (0x5e, 16, 4, 4), (0x5f, 4, 4, 16), (0x60, 32, 8, 1), (0x61, 16, 16, 1),
    ]),
    ("bf16", Gfx950..=Gfx950, &[(0x35, 16, 32, 1), (0x37, 32, 16, 1)]),
    ("i8", Gfx90a..=Gfx950, &[(0x50, 32, 4, 2), (0x51, 16, 4, 4), (0x52, 4, 4, 16)]),
    ("i8", Gfx90a..=Gfx90a, &[(0x54, 32, 8, 1), (0x55, 16, 16, 1)]),
    ("i8", Gfx942..=Gfx950, &[(0x56, 32, 16, 1), (0x57, 16, 32, 1)]),
    ("i8", Gfx950..=Gfx950, &[(0x36, 16, 64, 1), (0x38, 32, 32, 1)]),
    ("bf8_bf8", Gfx942..=Gfx950, &[(0x70, 16, 32, 1), (0x74, 32, 16, 1)]),
    ("bf8_fp8", Gfx942..=Gfx950, &[(0x71, 16, 32, 1), (0x75, 32, 16, 1)]),
    ("fp8_bf8", Gfx942..=Gfx950, &[(0x72, 16, 32, 1), (0x76, 32, 16, 1)]),
    ("fp8_fp8", Gfx942..=Gfx950, &[(0x73, 16, 32, 1), (0x77, 32, 16, 1)]),
    ("f8f6f4", Gfx950..=Gfx950, &[(0x2d, 16, 128, 1), (0x2e, 32, 64, 1)]),
];

#[rustfmt::skip]
const SPARSE: &[Family] = &[
    ("f16", Gfx942..=Gfx950, &[(0x62, 16, 32, 1), (0x64, 32, 16, 1)]),
    ("bf16", Gfx942..=Gfx950, &[(0x66, 16, 32, 1), (0x68, 32, 16, 1)]),
    ("i8", Gfx942..=Gfx950, &[(0x6a, 16, 64, 1), (0x6c, 32, 32, 1)]),
    ("bf8_bf8", Gfx942..=Gfx950, &[(0x78, 16, 64, 1), (0x7c, 32, 32, 1)]),
    ("bf8_fp8", Gfx942..=Gfx950, &[(0x79, 16, 64, 1), (0x7d, 32, 32, 1)]),
    ("fp8_bf8", Gfx942..=Gfx950, &[(0x7a, 16, 64, 1), (0x7e, 32, 32, 1)]),
    ("fp8_fp8", Gfx942..=Gfx950, &[(0x7b, 16, 64, 1), (0x7f, 32, 32, 1)]),
    ("f16", Gfx950..=Gfx950, &[(0x5a, 16, 64, 1), (0x5b, 32, 32, 1)]),
    ("bf16", Gfx950..=Gfx950, &[(0x39, 16, 64, 1), (0x46, 32, 32, 1)]),
    ("i8", Gfx950..=Gfx950, &[(0x3a, 16, 128, 1), (0x47, 32, 64, 1)]),
    ("bf8_bf8", Gfx950..=Gfx950, &[(0x3b, 16, 128, 1), (0x4b, 32, 64, 1)]),
    ("bf8_fp8", Gfx950..=Gfx950, &[(0x3c, 16, 128, 1), (0x4e, 32, 64, 1)]),
    ("fp8_bf8", Gfx950..=Gfx950, &[(0x3d, 16, 128, 1), (0x4f, 32, 64, 1)]),
    ("fp8_fp8", Gfx950..=Gfx950, &[(0x43, 16, 128, 1), (0x53, 32, 64, 1)]),
];

impl Op {
    /// By its opcode in the VOP3P encoding.
    pub fn find(arch: Arch, opcode: u32) -> Option<Self> {
        let find = |families: &[Family], sparse| {
            let mut families = families.iter().filter(|(_, targets, _)| targets.contains(&arch));
            families.find_map(|&(inputs, _, shapes)| {
                let &(_, size, depth, blocks) = shapes.iter().find(|shape| shape.0 == opcode)?;
                Some(Self { shape: Shape { size, depth, blocks }, inputs, sparse })
            })
        };
        find(DENSE, false).or_else(|| find(SPARSE, true))
    }

    pub fn name(self, arch: Arch) -> String {
        let Self { shape: Shape { size, depth, blocks }, inputs, sparse } = self;
        let stem = if sparse { "smfmac" } else { "mfma" };
        let output = match inputs {
            "i8" => "i32",
            "f64" => "f64",
            _ => "f32",
        };
        let between = match (arch, blocks) {
            (Gfx90a, _) => String::new(),
            (_, 1) => "_".into(),
            _ => format!("_{blocks}b_"),
        };
        format!("v_{stem}_{output}_{size}x{size}x{depth}{between}{inputs}")
    }
}
