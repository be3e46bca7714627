//! Names for real instructions that the simulator does not execute.

use crate::Arch;

/// The mnemonic, or family of mnemonics, of an instruction that starts with this word.
pub fn name(arch: Arch, word: u32) -> Option<&'static str> {
    let opcode = |shift: u32, bits: u32| word >> shift & ((1 << bits) - 1);
    Some(match word >> 23 {
        0x0fc..=0x0ff if opcode(9, 8) == 0x37 => "v_screen_partition_4se_b32",
        0x129 | 0x170 => "s_cbranch_*_fork",
        0x12b => "s_rfe_restore_b64",
        0x17d if opcode(8, 8) == 0x1f => "s_rfe_b64",
        0x17d if opcode(8, 8) == 0x2e => "s_cbranch_join",
        0x17e if opcode(16, 7) == 0x10 => "s_setvskip",
        0x17f => match opcode(16, 7) {
            0x0b => "s_setkill",
            0x11 => "s_sendmsghalt",
            0x17..=0x1a => "s_cbranch_cdbg*",
            0x1b | 0x1e => "s_endpgm_*",
            _ => return None,
        },
        0x180..=0x187 => match opcode(18, 8) {
            0x05..=0x07 | 0x15..=0x17 => "s_scratch_*",
            0x10..=0x12 => "s_store_*",
            0x18..=0x1a => "s_buffer_store_*",
            0x26 | 0x27 => "s_atc_probe*",
            0x28 | 0x29 => "s_dcache_discard*",
            0x40..=0x6c => "s_buffer_atomic_*",
            0x80..=0xac => "s_atomic_*",
            _ => return None,
        },
        0x1a0..=0x1a6 => match opcode(16, 10) {
            0x177 => "v_screen_partition_4se_b32",
            0x1c4..=0x1c7 => "v_cube*",
            0x1e5..=0x1e7 => "v_*qsad_*",
            0x2a4..=0x2a7 if arch >= Arch::Gfx942 => "v_cvt_sr_*",
            0x237
            | 0x238
            | 0x23e
            | 0x242
            | 0x243
            | 0x246
            | 0x247
            | 0x24e
            | 0x24f
            | 0x254
            | 0x255
            | 0x25c..=0x25f
                if arch == Arch::Gfx950 =>
            {
                "v_cvt_scalef32_sr_*"
            }
            _ => return None,
        },
        0x1b0..=0x1b7 => match opcode(17, 8) {
            0x1d | 0xb6 => "ds_*_addtid_b32",
            0x7e => "ds_condxchg32_rtn_b64",
            0x98..=0x9c => "ds_gws_sema_*",
            0xbd => "ds_consume",
            0xbe => "ds_append",
            _ => return None,
        },
        0x1c0..=0x1c7 if matches!(opcode(18, 7), 8..=0xf | 0x26 | 0x27) => "buffer_*_format_*",
        0x1d0..=0x1d7 => "tbuffer_*",
        0x1e0..=0x1e7 => "image_* (an image instruction)",
        _ => return None,
    })
}
