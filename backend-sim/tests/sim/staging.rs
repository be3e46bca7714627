//! What moves a matrix into place: loads to shared memory, transposing reads and swaps of rows.

use evenbeat_backend_sim::Arch::{Gfx90a, Gfx942, Gfx950};

use crate::one_wave::{DATA, OneWave, Registers};

/// Makes `s[4:7]` a buffer of the first 1,000 bytes of the data, with a stride of 64.
fn buffer() -> String {
    format!("s_mov_b32 s4, {DATA}\ns_mov_b32 s5, 64 << 16\ns_mov_b32 s6, 1000\ns_mov_b32 s7, 0\n")
}

#[test]
fn loads_to_shared_memory_lie_lane_after_lane() {
    let data: Vec<_> = (0..2048).map(|n| (n * 7 + n / 256 + 128) as u8).collect();
    for (arch, load, bytes, m0) in [
        (Gfx90a, "global_load_dword v0, s[4:5] offset:8 lds", 4, 256),
        (Gfx90a, "buffer_load_dword v0, s[4:7], 0 offen offset:8 lds", 4, 256),
        (Gfx942, "global_load_lds_dword v0, s[4:5] offset:8", 4, 256),
        (Gfx942, "global_load_lds_ushort v0, s[4:5] offset:8", 2, 256),
        (Gfx942, "buffer_load_ubyte v0, s[4:7], 0 offen offset:8 lds", 1, 256),
        (Gfx950, "global_load_lds_dwordx3 v0, s[4:5] offset:8", 12, 256),
        (Gfx950, "global_load_lds_dwordx4 v0, s[4:5] offset:8", 16, 150 << 10),
        (Gfx950, "buffer_load_dwordx4 v0, s[4:7], 0 offen offset:8 lds", 16, 150 << 10),
    ] {
        let stride = if bytes > 4 { 16 } else { 4 };
        let mut given = Registers::default();
        given.0[0] = std::array::from_fn(|lane| (63 - lane as u32) * 20);
        given.0[1] = std::array::from_fn(|lane| m0 + 8 + lane as u32 * stride);
        let [write, read] = match stride {
            4 => ["ds_write_b32 v1, v4", "ds_read_b32 v4, v1"],
            _ => ["ds_write_b128 v1, v[4:7]", "ds_read_b128 v[4:7], v1"],
        };
        let mut setup = buffer();
        if load.starts_with("global") {
            setup += "s_mov_b32 s5, 0\n";
        }
        let text = format!(
            "{setup}{write}\ns_mov_b32 m0, {m0}\ns_mov_b32 exec_hi, -2\n{load}\ns_mov_b64 exec, -1\n{read}"
        );
        let mut expected = given.clone();
        for lane in (0..64).filter(|&lane| lane != 32) {
            for n in 0..bytes.max(4) {
                let at = given.0[0][lane] as usize + 8 + n;
                let present = n < bytes && (at < 1000 || load.starts_with("global"));
                expected.set(4, lane, n, 8, if present { data[at].into() } else { 0 });
            }
        }
        let mut wave = OneWave::new(arch);
        wave.machine.memory.write(DATA, &data).unwrap();
        wave.run(&text, &given).unwrap().assert_equal(&expected, &format!("{arch}, {load}"));
    }
}

#[test]
fn a_transposing_read_gives_each_lane_a_column() {
    let mut wave = OneWave::new(Gfx950);
    for (bits, lane_bits) in [(16, 64), (8, 64), (4, 64), (6, 96)] {
        let mut given = Registers::default();
        given.0[0] = std::array::from_fn(|lane| 16 * lane as u32);
        let rows = lane_bits / bits;
        let entry = |tile: usize, row: usize, column: usize| {
            (((tile * 16 + row) * 16 + column) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40
        };
        let places = (0..64).flat_map(|lane| (0..rows).map(move |row| (lane / 16, row, lane % 16)));
        // Each row of a tile is written by as many neighbouring lanes as it takes.
        for (tile, row, column) in places.clone() {
            let lane = 16 * tile + row * (16 / rows) + column / rows;
            given.set(4, lane, column % rows, bits, entry(tile, row, column));
        }
        let mut expected = given.clone();
        for (tile, row, column) in places {
            expected.set(8, 16 * tile + column, row, bits, entry(tile, row, column));
        }
        let read =
            format!("ds_read_b{lane_bits}_tr_b{bits} v[8:{}], v0 offset:32", 7 + lane_bits / 32);
        let text = format!("ds_write_b128 v0, v[4:7] offset:32\n{read}");
        wave.run(&text, &given).unwrap().assert_equal(&expected, &read);
        let fault = wave.run(&format!("s_mov_b32 exec_lo, 1\n{read}"), &given).err().unwrap();
        assert!(fault.to_string().ends_with("needs every lane"), "{fault}");
    }
}

#[test]
fn rows_of_lanes_are_swapped_between_two_registers() {
    let mut wave = OneWave::new(Gfx950);
    let given = Registers::default();
    // The rows of the first register are 0 to 3, and those of the second 4 to 7.
    for (width, rows) in [(16, [0, 4, 2, 6, 1, 5, 3, 7]), (32, [0, 1, 4, 5, 2, 3, 6, 7])] {
        let mut expected = given.clone();
        for (n, word) in expected.0[..2].as_flattened_mut().iter_mut().enumerate() {
            *word = given.0.as_flattened()[16 * rows[n / 16] + n % 16];
        }
        let text = format!("v_permlane{width}_swap_b32 v0, v1");
        wave.run(&text, &given).unwrap().assert_equal(&expected, &text);
        let fault = wave.run(&format!("s_mov_b32 exec_lo, 1\n{text}"), &given).err().unwrap();
        assert!(fault.to_string().ends_with("a lane that is off"), "{fault}");
    }
}
