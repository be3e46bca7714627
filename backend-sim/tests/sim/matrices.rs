//! Every matrix instruction that LLVM knows, beside a plain product.
//!
//! The matrices are put into registers by the formulas of AMD's manuals, entry by entry. Their
//! entries are small, so every sum is exact. `tests/triton` checks the layouts by a compiler's code.

use std::collections::BTreeSet;

use evenbeat_backend_sim::Arch::{self, Gfx90a, Gfx942, Gfx950};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use crate::decoder::spell;
use crate::one_wave::{OneWave, REGISTERS, Registers, assemble};

const SEED: u64 = 0x3f3a;
/// The first register of each operand.
const A: usize = 0;
const B: usize = 8;
const EXTRA: usize = 16;
const C: usize = 32;
const D: usize = 64;
const MIXED: [&str; 5] = ["fp8", "bf8", "fp6", "bf6", "fp4"];

#[test]
fn every_instruction_multiplies() {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(SEED);
    for (arch, count) in [(Gfx90a, 27), (Gfx942, 46), (Gfx950, 68)] {
        let names = mnemonics(arch);
        assert_eq!(names.len(), count, "{arch}");
        let cases: Vec<_> = names.iter().flat_map(|it| Case::plain(arch, it).forms()).collect();
        let texts: Vec<_> = cases.iter().map(Case::text).collect();
        let mut wave = OneWave::new(arch);
        for ((case, text), mut code) in cases.iter().zip(&texts).zip(assemble(arch, &texts)) {
            if case.scaled() && case.constant_scales {
                // The manual allows constants here, and LLVM 22 does not.
                code[8..12].copy_from_slice(&(246u32 | 240 << 9).to_le_bytes());
            }
            let (given, expected) = case.registers(&mut random);
            let got = wave.run_code(&code, &given).unwrap();
            got.assert_equal(&expected, &format!("seed {SEED:#x}, {arch}, {text}"));
        }
    }
}

#[test]
fn denormals_and_short_mantissas_are_as_each_target_has_them() {
    const FLUSH: &str = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 0\n";
    let half = "v_mfma_f32_16x16x16f16 v[64:67], v[0:1], v[8:9], 0";
    let single = "v_mfma_f32_16x16x4f32 v[64:67], v0, v8, 0";
    let short = "v_mfma_f32_16x16x8_xf32 v[64:67], v[0:1], v[8:9], 0";
    let one = 1f32.to_bits();
    for (arch, text, a, b, expected) in [
        (Gfx90a, half, 1, 0x3c00, 0),
        (Gfx942, half, 1, 0x3c00, 0x3380_0000),
        (Gfx942, single, 1, one, 1),
        (Gfx942, &format!("{FLUSH}{single}"), 1, one, 0),
        (Gfx942, short, one + 0x3fff, one, one + 0x2000),
    ] {
        let mut given = Registers(vec![[0; 64]; 2 * REGISTERS]);
        given.0[A][0] = a;
        given.0[B][0] = b;
        assert_eq!(
            OneWave::new(arch).run(text, &given).unwrap().0[D][0],
            expected,
            "{arch} {text}"
        );
    }
}

#[test]
fn what_amd_leaves_undefined_is_refused() {
    let mut wave = OneWave::new(Gfx950);
    for (text, why) in [
        ("v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[6:7], 0 blgp:1", "cbsz:0 abid:0 blgp:1"),
        ("v_mfma_f32_16x16x1_4b_f32 v[0:15], v4, v6, 0 cbsz:3", "cbsz:3 abid:0 blgp:0"),
        ("v_mfma_f32_16x16x1_4b_f32 v[0:15], v4, v6, 0 cbsz:1 abid:2", "cbsz:1 abid:2 blgp:0"),
        ("v_mfma_ld_scale_b32 v0, v1", "no matrix instruction after it"),
    ] {
        let fault = wave.run(text, &Registers::default()).err().unwrap().to_string();
        assert!(fault.contains("does not execute v_mfma") && fault.ends_with(why), "{fault}");
    }
}

fn mnemonics(arch: Arch) -> BTreeSet<String> {
    let lines = spell(arch, (0..128).map(|opcode| 0x0482_1100_d380_0040 | opcode << 16));
    let names = lines.iter().filter_map(|line| line.split(' ').next());
    let names = names.filter(|name| name.contains("mfma") && name.contains('x'));
    let scaled = |name: &str| name.ends_with("f8f6f4").then(|| name.replace("mfma", "mfma_scale"));
    names.flat_map(|name| scaled(name).into_iter().chain([name.to_owned()])).collect()
}

#[derive(Clone)]
struct Case<'a> {
    arch: Arch,
    name: &'a str,
    size: usize,
    depth: usize,
    blocks: usize,
    /// The formats of A, B and D.
    formats: [&'a str; 3],
    /// Whether A, B, and C with D, are in accumulation registers.
    accumulators: [bool; 3],
    /// Whether C is the constant 2.
    constant: bool,
    /// Whether the scales are the constants 4 and a half.
    constant_scales: bool,
    scale_bytes: [usize; 2],
    cbsz: usize,
    abid: usize,
    blgp: usize,
}

impl<'a> Case<'a> {
    /// From a name like `v_mfma_f32_32x32x4_2b_f16`, or gfx90a's `v_mfma_f32_32x32x4f16`.
    fn plain(arch: Arch, name: &'a str) -> Self {
        let (head, tail) = name.split_once('x').unwrap();
        let (size, tail) = tail.split_once('x').unwrap();
        let (depth, tail) = tail.split_at(tail.find(|c: char| !c.is_ascii_digit()).unwrap());
        let [size, depth] = [size, depth].map(|number| number.parse::<usize>().unwrap());
        let inputs: Vec<_> =
            tail.split('_').filter(|it| it.starts_with(char::is_alphabetic)).collect();
        let stated = tail.split('_').find_map(|part| part.strip_suffix('b')?.parse().ok());
        let a_lane_holds = match (inputs[0], tail.ends_with("1k")) {
            ("f32" | "f64", _) => 1,
            ("bf16", false) => 2,
            _ => 4,
        };
        let blocks =
            if arch == Gfx90a { 64 * a_lane_holds / (size * depth) } else { stated.unwrap_or(1) };
        Self {
            arch,
            name,
            size,
            depth,
            blocks,
            formats: [inputs[0], inputs[inputs.len() - 1], head.rsplit('_').nth(1).unwrap()],
            accumulators: [false; 3],
            constant: false,
            constant_scales: false,
            scale_bytes: [0; 2],
            cbsz: 0,
            abid: 0,
            blgp: 0,
        }
    }

    fn sparse(&self) -> bool {
        self.name.starts_with("v_smfmac")
    }

    fn scaled(&self) -> bool {
        self.name.contains("scale")
    }

    fn mixed(&self) -> bool {
        self.name.ends_with("f8f6f4")
    }

    /// Every value that its three controls may have, with the operands in all their places.
    fn forms(self) -> Vec<Self> {
        let doubles = self.formats[0] == "f64";
        let mut forms = vec![self.clone(); 4];
        if self.mixed() {
            let pairs = (0..25).map(|n| (n / 5, n % 5));
            let form = |(cbsz, blgp): (usize, usize)| {
                let formats = [MIXED[cbsz], MIXED[blgp], "f32"];
                let scale_bytes = [cbsz % 4, blgp % 4];
                let constant_scales = cbsz == blgp && cbsz % 4 == 0;
                Self { cbsz, blgp, formats, scale_bytes, constant_scales, ..self.clone() }
            };
            forms = pairs.map(form).collect();
        } else if self.sparse() {
            forms.extend((1..4).map(|abid| Self { abid, ..self.clone() }));
            forms.push(Self { cbsz: 1, abid: 1, ..self.clone() });
        } else if !doubles {
            for cbsz in 1..=self.blocks.ilog2() as usize {
                forms.extend((0..1 << cbsz).map(|abid| Self { cbsz, abid, ..self.clone() }));
            }
        }
        let has_blgp = match self.arch {
            Gfx90a => !doubles,
            _ => doubles || self.blocks > 1 || self.formats[0] == "f32",
        };
        forms.extend((1..8).filter(|_| has_blgp).map(|blgp| Self { blgp, ..self.clone() }));
        for (n, form) in forms.iter_mut().enumerate() {
            form.accumulators = [n % 4 == 1, n % 3 == 2, n % 2 == 1];
            form.constant = n % 5 == 2 && !self.sparse();
        }
        forms
    }

    /// The entries along K that A or B stores.
    fn stored(&self, side: usize) -> usize {
        if side == 0 && self.sparse() { self.depth / 2 } else { self.depth }
    }

    fn bits(&self, side: usize) -> usize {
        let name = self.formats[side];
        name.trim_start_matches(char::is_alphabetic).parse().unwrap()
    }

    fn text(&self) -> String {
        let Self { name, size, blocks, cbsz, abid, blgp, .. } = *self;
        let operand = |side: usize, first: usize, width: usize| {
            let last = first + size * width * blocks * self.bits(side) / (64 * 32) - 1;
            format!("{}[{first}:{last}]", if self.accumulators[side] { 'a' } else { 'v' })
        };
        let third = match (self.sparse(), self.constant, self.formats[2]) {
            (true, ..) => format!("v{EXTRA}"),
            (_, true, "i32") => "2".into(),
            (_, true, _) => "2.0".into(),
            _ => operand(2, C, size),
        };
        let [a, b] = [(0, A), (1, B)].map(|(side, first)| operand(side, first, self.stored(side)));
        // No lane is on, since the execution mask must not matter.
        let mut text =
            format!("s_mov_b64 exec, 0\n{name} {}, {a}, {b}, {third}", operand(2, D, size));
        if self.scaled() {
            let [[a0, a1], [b0, b1]] = self.scale_bytes.map(|byte| [byte % 2, byte / 2]);
            text +=
                &format!(", v{EXTRA}, v{} op_sel:[{a0},{b0},0] op_sel_hi:[{a1},{b1},0]", EXTRA + 1);
        }
        for (control, value) in [("cbsz", cbsz), ("abid", abid), ("blgp", blgp)] {
            text += &match (control, self.formats[0]) {
                _ if value == 0 => continue,
                ("blgp", "f64") => {
                    format!(" neg:[{},{},{}]", value & 1, value >> 1 & 1, value >> 2)
                }
                _ => format!(" {control}:{value}"),
            };
        }
        text
    }

    /// The lane and the item of entry `k` of row `i` of A, or of column `i` of B.
    fn input(&self, side: usize, block: usize, i: usize, k: usize) -> (usize, usize) {
        let groups = 64 / (self.size * self.blocks);
        let in_lane = self.stored(side) / groups;
        // The manual's tables, where a lane has 32 bytes: they go round the lanes 16 at a time.
        let run = if in_lane * self.bits(side) == 256 { in_lane / 2 } else { in_lane };
        let lane = i + self.size * (block + self.blocks * (k / run % groups));
        (lane, k % run + run * (k / run / groups))
    }

    /// The lane and the item of an entry of C or D.
    fn output(&self, block: usize, i: usize, j: usize) -> (usize, usize) {
        let Self { size, blocks, .. } = *self;
        if self.formats[2] == "f64" {
            return (j + size * (block + blocks * (i % 4)), i / 4);
        }
        let blocks_in_item = 64usize.div_ceil(size * size / 4);
        let rows_in_item = 64 / blocks_in_item / size;
        let groups = size / (4 * rows_in_item);
        let lane = j + size * (i / 4 % rows_in_item + rows_in_item * (block % blocks_in_item));
        (lane, i % 4 + 4 * (i / (4 * rows_in_item) + groups * (block / blocks_in_item)))
    }

    /// The lane that B is read from in place of this one.
    fn b_lane(&self, lane: usize) -> usize {
        match self.blgp {
            _ if self.mixed() || self.formats[0] == "f64" => lane,
            0 => lane,
            1 | 2 => lane % 32 + 32 * (self.blgp - 1),
            3 => (lane + 16) % 64,
            _ => lane % 16 + 16 * (self.blgp - 4),
        }
    }

    /// Before and after.
    fn registers(&self, random: &mut impl RngCore) -> (Registers, Registers) {
        let mut given = Registers::default();
        let first = |side: usize, at: usize| at + REGISTERS * usize::from(self.accumulators[side]);
        let mut fill = |side: usize, at: usize, items: usize| -> Vec<Vec<f64>> {
            let mut item = |lane, item| {
                let value = any_value(self.formats[side], random);
                let bits = encode(self.arch, self.formats[side], value);
                given.set(first(side, at), lane, item, self.bits(side), bits);
                value
            };
            (0..64).map(|lane| (0..items).map(|n| item(lane, n)).collect()).collect()
        };
        let items = |width: usize| self.size * width * self.blocks / 64;
        let a = fill(0, A, items(self.stored(0)));
        let b = fill(1, B, items(self.depth));
        let c = fill(2, if self.sparse() { D } else { C }, items(self.size));
        for word in given.0[EXTRA..EXTRA + 2].as_flattened_mut() {
            let pairs = [0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110];
            let indices = (0..8).map(|n| pairs[random.next_u32() as usize % 6] << (4 * n)).sum();
            *word = if self.sparse() {
                indices
            } else {
                0x7e7e_7e7e + (random.next_u32() & 0x0303_0303)
            };
        }

        let sign =
            |bit: usize| if self.formats[0] == "f64" && self.blgp & bit != 0 { -1.0 } else { 1.0 };
        let mut expected = given.clone();
        for n in 0..self.blocks * self.size * self.size {
            let [block, i, j] =
                [n / self.size / self.size, n / self.size % self.size, n % self.size];
            let a_block =
                if self.blocks > 1 { block >> self.cbsz << self.cbsz | self.abid } else { 0 };
            let (lane, item) = self.output(block, i, j);
            let mut sum = sign(4) * if self.constant { 2.0 } else { c[lane][item] };
            for step in 0..self.stored(0) {
                let (a_lane, a_item) = self.input(0, a_block, i, step);
                let k = self.column_of_a(&given, step, a_lane, a_item);
                let (b_lane, b_item) = self.input(1, block, j, k);
                let scale = self.scale(&given, 0, i, k) * self.scale(&given, 1, j, k);
                sum +=
                    sign(1) * a[a_lane][a_item] * sign(2) * b[self.b_lane(b_lane)][b_item] * scale;
            }
            let bits = encode(self.arch, self.formats[2], sum);
            expected.set(first(2, D), lane, item, self.bits(2), bits);
        }
        (given, expected)
    }

    fn column_of_a(&self, given: &Registers, step: usize, lane: usize, item: usize) -> usize {
        if !self.sparse() {
            return step;
        }
        let set_bits = self.size * self.depth / 64;
        let set = if self.cbsz == 0 { self.abid % (32 / set_bits) } else { 0 };
        step / 2 * 4 + (given.0[EXTRA][lane] >> (set * set_bits + 2 * item)) as usize % 4
    }

    fn scale(&self, given: &Registers, side: usize, i: usize, k: usize) -> f64 {
        if !self.scaled() {
            return 1.0;
        }
        let bytes = given.0[EXTRA + side][i + self.size * (k / 32)].to_le_bytes();
        let exponent = i32::from(bytes[self.scale_bytes[side]]) - 127;
        if self.constant_scales { [4.0, 0.5][side] } else { 2f64.powi(exponent) }
    }
}

/// One that the format holds exactly.
fn any_value(format: &str, random: &mut impl RngCore) -> f64 {
    let any = random.next_u32();
    match format {
        "i8" => (any as i8).into(),
        "i32" => (any as i32).into(),
        _ => {
            [0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][any as usize % 7] * [1.0, -1.0][any as usize >> 31]
        }
    }
}

/// The bits of a value that the format holds exactly. Integers wrap.
pub fn encode(arch: Arch, format: &str, value: f64) -> u64 {
    let (exponent_bits, mantissa_bits) = match format {
        "i8" | "i32" => return value as i64 as u64,
        "f64" => return value.to_bits(),
        "f32" | "xf32" => return (value as f32).to_bits().into(),
        "bf16" => (8, 7),
        "f16" => (5, 10),
        "fp8" => (4, 3),
        "bf8" => (5, 2),
        "fp6" => (2, 3),
        "bf6" => (3, 2),
        _ => (2, 1),
    };
    let bias = (1 << (exponent_bits - 1)) - 1 + i32::from(arch == Gfx942 && format.ends_with('8'));
    let exponent = (value.abs().log2().floor() as i32).max(1 - bias);
    let significand = value.abs() * 2f64.powi(mantissa_bits - exponent);
    assert_eq!(significand.fract(), 0.0, "{format} does not hold {value}");
    let magnitude = (((exponent + bias - 1) as u64) << mantissa_bits) + significand as u64;
    u64::from(value.is_sign_negative()) << (exponent_bits + mantissa_bits) | magnitude
}
