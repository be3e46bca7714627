//! Our decoder beside LLVM's: the same mnemonic, length and registers, or a refusal by name.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use evenbeat_backend_sim::{Arch, describe};

use crate::compiler::{llvm, output};

pub fn agrees_on_file(arch: Arch, file: &Path) {
    agrees_on_listing(arch, &disassemble(arch, file));
}

/// What LLVM makes of each of these that is an instruction.
pub fn spell(arch: Arch, instructions: impl Iterator<Item = u128>) -> Vec<String> {
    let listing = list(arch, instructions);
    listing.lines().filter_map(Line::parse).map(|line| line.text.to_owned()).collect()
}

fn agrees_on_listing(arch: Arch, listing: &str) {
    let lines: BTreeSet<_> = listing.lines().filter_map(Line::parse).collect();
    assert!(!lines.is_empty());
    let wrong: Vec<_> = lines.iter().filter_map(|line| line.disagreement(arch)).collect();
    assert!(wrong.is_empty(), "on {arch}:\n{}", wrong.join("\n"));
}

/// Each encoding's fixed bits, the shift and count of its opcodes, and fillings of its operands.
/// LLVM rejects an instruction whose unused fields are not zero, so there are several.
type Encoding = (u128, u32, u128, &'static [u128]);

const CDNA: &[Encoding] = &[
    (0x8000_0000, 23, 0x60, &[0x08_0402]),
    (0xb000_0000, 23, 0x1d, &[0x04_0001, 1]),
    (0xbe80_0000, 8, 0x40, &[0x04_0002, 2, 0x04_0000]),
    (0xbf00_0000, 16, 0x20, &[0x0402]),
    (0xbf80_0000, 16, 0x20, &[0]),
    (0xc000_0000, 18, 0x100, &[0x02_0402, 0x0400, 0x08 << 32 | 0x0402, 0]),
    (0, 25, 0x3e, &[0x0c_0902, 0x0606_0602_000c_08f9, 0xff00_e402_000c_08fa]),
    (0x7c00_0000, 17, 0x100, &[0x0902, 0x0606_8802_0000_08f9]),
    (0x7e00_0000, 9, 0x80, &[0x0c_0102, 0, 0x0006_0602_000c_00f9]),
    (0xd000_0000, 16, 0x300, &[0x0422_0902 << 32 | 6, 0x22_0902 << 32 | 6, 0x02_0902 << 32 | 6]),
    (0xd000_0000, 16, 0x300, &[0x0902 << 32 | 6, 0x0802 << 32 | 6, 0x0102 << 32 | 6]),
    (0xd380_4000, 16, 0x80, &[0x1c22_0902 << 32 | 6, 0x1802_0902 << 32 | 6, 0x1800_0102 << 32]),
    (0xd380_0000, 16, 0x80, &[0x0482_1102 << 32 | 0x40, 0x1c82_1102 << 32 | 0x8040]),
    (0xd800_0000, 17, 0x100, &[0, 1 << 16, 0x0806_0402 << 32, 0x0800_0402 << 32, 0x0402 << 32]),
    (0xdc00_0000, 18, 0x80, &[0, 0x0800_0402_0001_0000, 0x087f_0002_0000_4000]),
    (
        0xdc00_8000,
        18,
        0x80,
        &[0x007f_0402 << 32, 0x0886_0402_0001_0000, 0x007f_0002_0000_2000, 0x0006_0002 << 32],
    ),
    (
        0xe000_0000,
        18,
        0x80,
        &[0, 0x0902_0402_0000_3000, 0x0902_0002_0001_1000, 0x0902_0402_0000_2000],
    ),
    (0xf000_0100, 18, 0x80, &[0, 0x0082_0402_0000_4e00, 0x0002_0402_0000_0200]),
];

const RDNA: &[Encoding] = &[
    (0x8000_0000, 23, 0x60, &[0x08_0402, 0x7c_7d7c]),
    (0xb000_0000, 23, 0x1d, &[0x04_0001, 1]),
    (0xbe80_0000, 8, 0x80, &[0x04_0002, 2, 0x04_0000, 0x04_0083, 0xc1]),
    (0xbf00_0000, 16, 0x80, &[0x0402, 0x04ff]),
    (0xbf80_0000, 16, 0x80, &[0, 0xffff]),
    (0, 25, 0x3e, &[0x0c_0902, 0x010d_0982, 0xff00_e402_000c_08fa, 0x82_000c_08e9]),
    (0x7c00_0000, 17, 0x100, &[0x0902, 0x01_0982]),
    (0x7e00_0000, 9, 0x80, &[0x0c_0102, 0x010c_0182, 0]),
    (0xd400_0000, 16, 0x400, &[0x0422_0902 << 32 | 6, 0x22_0902 << 32 | 6, 0x02_0902 << 32 | 6]),
    (
        0xd400_0000,
        16,
        0x400,
        &[0x0902 << 32 | 6, 0x0102 << 32 | 6, 0x02 << 32 | 6, 0x02_0902 << 32 | 0x7e],
    ),
    (0xd400_0000, 16, 0x400, &[0x0421_ff02 << 32 | 6, 0xff00_e402_0422_08fa << 32 | 6]),
    (0xcc00_4000, 16, 0x80, &[0x1c22_0902 << 32 | 6, 0x1802_0902 << 32 | 6, 0x1bfe_0902 << 32]),
    (0xc800_0000, 17, 0x200, &[0x0608_0b03_0000_0902]),
    (
        0xd800_0000,
        18,
        0x100,
        &[0, 1 << 17, 0x0806_0402 << 32, 0x0800_0402 << 32, 0x0402 << 32, 0x0800_0002 << 32],
    ),
];
const GFX11: &[Encoding] = &[
    (0xf400_0000, 18, 0x100, &[0xf8 << 56 | 0x0402, 0x10 << 56 | 0x0402, 0]),
    (0xdc00_0000, 18, 0x80, &[0x087c_0402_0000_4000, 0x0086_0402_0001_0000, 0x0806_0402_0002_4000]),
    (0xe000_0000, 18, 0x100, &[0, 0x09c2_0402_0000_4000, 0x7c42_0402 << 32, 0x0982_0402 << 32]),
    (
        0xf000_0100,
        18,
        0x100,
        &[0x0002_0402_0000_0e04, 0x1002_0402_0000_0014, 0x0d0b_0907_1002_0402_0000_0e09],
    ),
];
const GFX12: &[Encoding] = &[
    (0xf400_0000, 13, 0x40, &[0xf8 << 56 | 0x0402, 0x10 << 56 | 0x0402, 0]),
    (
        0xec00_0000,
        14,
        0x100,
        &[0x2_0210_0008_0000_007c, 0x2_0202_0000_0100_0006, 0x2_0210_0008_0200_0006, 0x0200_007c],
    ),
    (
        0xc400_0000,
        14,
        0x100,
        &[0x2_c090_1004_0000_0009, 0x2_4080_1004_0000_007c, 0x2_4000_1004_0000_007c],
    ),
    (0xd040_0000, 14, 0x100, &[0x0d0b_0907_0000_1004_0380_0001, 0x0d0b_0907_0000_1004_0000_0005]),
    (0xe440_0000, 14, 0x100, &[0x0d0b_0907_0800_1004_0380_0002, 0x0d0b_0907_0800_1004_0000_0001]),
];

#[test]
fn every_opcode_is_decoded_or_refused_by_name() {
    for arch in Arch::ALL {
        let encodings = match arch {
            Arch::Gfx1100 => [RDNA, GFX11].concat(),
            Arch::Gfx1201 => [RDNA, GFX12].concat(),
            _ => CDNA.to_vec(),
        };
        let instructions = encodings.into_iter().flat_map(|(fixed, shift, count, fillings)| {
            (0..count).flat_map(move |op| fillings.iter().map(move |it| fixed | op << shift | it))
        });
        agrees_on_listing(arch, &list(arch, instructions));
    }
}

fn list(arch: Arch, instructions: impl Iterator<Item = u128>) -> String {
    let mut source = String::new();
    for bits in instructions {
        // The label and the filler bring the disassembler back in step.
        writeln!(source, "at{}: .octa {bits}\ns_nop 0", source.len()).unwrap();
    }
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("all.s"), source).unwrap();
    let flags = format!("-triple=amdgcn-amd-amdhsa -mcpu={arch} -filetype=obj all.s -o all.o");
    output(Command::new(llvm("llvm-mc", arch)).args(flags.split(' ')).current_dir(&dir));
    disassemble(arch, &dir.path().join("all.o"))
}

fn disassemble(arch: Arch, file: &Path) -> String {
    output(
        Command::new(llvm("llvm-objdump", arch)).arg("-d").arg(format!("--mcpu={arch}")).arg(file),
    )
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Line<'a> {
    text: &'a str,
    bytes: Vec<u8>,
}

impl<'a> Line<'a> {
    /// From `\tv_mov_b32_e32 v1, 0   // 000000001604: 7E020280`.
    fn parse(line: &'a str) -> Option<Self> {
        let (text, comment) = line.strip_prefix('\t')?.split_once("//")?;
        let words =
            comment.split_whitespace().skip(1).map_while(|w| u32::from_str_radix(w, 16).ok());
        let bytes = words.flat_map(u32::to_le_bytes).collect();
        (!text.starts_with('.') && !text.contains("/*")).then(|| Self { text: text.trim(), bytes })
    }

    fn disagreement(&self, arch: Arch) -> Option<String> {
        // An image's addresses may be a list in brackets.
        let text = self.text.replace(" [", " ").replace("]]", "]");
        let words = text.split(|c: char| " ,|()-.".contains(c));
        let words = words.map(|it| if it.contains('[') { it } else { it.trim_end_matches(']') });
        let suffixes = ["_dpp", "_sdwa", "_e32", "_e64"];
        let mnemonics = self.text.split(" :: ").map(|half| half.split(' ').next().unwrap());
        let name = mnemonics.collect::<Vec<_>>().join(" :: ");
        let name = suffixes.iter().fold(&name[..], |name, suffix| name.trim_end_matches(suffix));
        let mut registers: BTreeSet<_> = words.filter(|word| is_register(word)).collect();
        // LLVM does not spell this operand.
        registers.extend(name.contains("v_dual_cndmask").then_some("vcc_lo"));
        let agrees = match describe(arch, &self.bytes) {
            Ok(ours) => {
                let same =
                    ours.registers.iter().map(String::as_str).collect::<BTreeSet<_>>() == registers;
                (same && ours.name == name && ours.len == self.bytes.len())
                    .then_some(())
                    .ok_or(format!("{ours:?}"))
            }
            Err(fault) => {
                let fault = fault.to_string();
                let refused = fault.strip_prefix("the simulator does not execute ").unwrap_or("?");
                let pattern = refused.split(' ').next().unwrap();
                matches(pattern, name).then_some(()).ok_or(fault)
            }
        };
        agrees.err().map(|ours| format!("{} {:02x?}: {ours}", self.text, self.bytes))
    }
}

fn is_register(word: &str) -> bool {
    let numbered = word.strip_prefix(['s', 'v', 'a']).map(|rest| rest.trim_start_matches('['));
    let named = ["vcc", "exec", "m0", "flat_scratch", "xnack_mask", "ttmp"];
    numbered.is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
        || named.iter().any(|name| word.starts_with(name))
}

/// A star stands for any text.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else { return pattern == name };
    name.strip_prefix(head).is_some_and(|rest| (0..=rest.len()).any(|i| matches(tail, &rest[i..])))
}
