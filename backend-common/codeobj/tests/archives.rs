//! Finds code in kpack archives, whole and damaged.

use std::fs;
use std::path::Path;

use evenbeat_codeobj::Error;
use evenbeat_codeobj::kpack::{Archives, Reference};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::json;

const SEED: u64 = 0x5eed;

/// Each object is its wrapper's number, its target and its contents.
fn archive(objects: &[(u32, &str, &str)]) -> Vec<u8> {
    let mut frames = (objects.len() as u32).to_le_bytes().to_vec();
    let mut toc = json!({});
    for (ordinal, (number, target, code)) in objects.iter().enumerate() {
        let mut frame = Vec::with_capacity(zstd_safe::compress_bound(code.len()));
        zstd_safe::compress(&mut frame, code.as_bytes(), 1).unwrap();
        frames.extend([&(frame.len() as u32).to_le_bytes()[..], &frame].concat());
        toc[format!("lib.so#{number}")][target] =
            json!({"type": "hsaco", "ordinal": ordinal, "original_size": code.len()});
    }
    let table = json!({
        "toc": toc, "compression_scheme": "zstd-per-kernel", "zstd_offset": 16, "zstd_size": frames.len(),
    });
    let table = rmp_serde::to_vec(&table).unwrap();
    [b"KPAK\x01\0\0\0", &(16 + frames.len()).to_le_bytes()[..], &frames, &table].concat()
}

fn code(folder: &Path, number: u32, gpu: &str) -> Result<String, Error> {
    let paths = ["@GFXARCH@.kpack", "all.kpack"];
    let bytes = rmp_serde::to_vec(&json!({"kernel_name": "lib.so", "kpack_search_paths": paths}));
    let bytes = bytes.unwrap();
    // In a program, the byte after a reference may not be mapped.
    let reference = Reference::read(|len| Some(&bytes[..len])).unwrap();
    let code =
        Archives::default().code(&folder.join("lib.so"), &reference, number, &gpu.parse()?)?;
    Ok(String::from_utf8_lossy(&code).into())
}

#[test]
fn the_closest_target_that_has_the_code_is_chosen() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, objects| fs::write(folder.path().join(name), archive(objects)).unwrap();
    write("gfx942:xnack+.kpack", &[(0, "gfx942:xnack+", "retrying")]);
    write("gfx942.kpack", &[(0, "gfx942", "plain 0"), (1, "gfx942", "plain 1")]);
    write("all.kpack", &[(0, "gfx9-4-generic", "generic")]);
    let code = |number, gpu| code(folder.path(), number, gpu);
    assert_eq!(code(0, "gfx942:sramecc+:xnack+").unwrap(), "retrying");
    assert_eq!(code(1, "gfx942:sramecc+:xnack+").unwrap(), "plain 1");
    assert_eq!(code(0, "gfx942:sramecc+:xnack-").unwrap(), "plain 0");
    assert_eq!(code(0, "gfx950:xnack-").unwrap(), "generic");
    assert!(matches!(code(1, "gfx950"), Err(Error::NoArchive { .. })));

    fs::write(folder.path().join("gfx950.kpack"), "something else").unwrap();
    assert_eq!(code(0, "gfx950").unwrap(), "generic");
    assert!(code(1, "gfx950").unwrap_err().to_string().contains("gfx950.kpack"));
}

#[test]
fn what_is_past_a_limit_is_refused_before_it_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("all.kpack");
    let refusal = || code(folder.path(), 0, "gfx942").unwrap_err().to_string();
    let mut bytes = archive(&[(0, "gfx942", "code")]);
    bytes[16..20].copy_from_slice(&(1_u32 << 20 | 1).to_le_bytes());
    fs::write(&path, bytes).unwrap();
    assert!(refusal().contains("over 1048576 objects"));
    fs::File::options().write(true).open(&path).unwrap().set_len(1 << 30).unwrap();
    assert!(refusal().contains("a table of over 128 MiB"));
    let endless = [&b"\x81\xabkernel_name\xdb\xff\xff\xff\xff"[..], &[b'x'; 64 << 10]].concat();
    assert!(Reference::read(|len| Some(&endless[..len])).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(SEED),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damage_gives_an_error_or_code_of_the_stated_size(at: Index, byte: u8) {
        let folder = tempfile::tempdir().unwrap();
        let mut bytes = archive(&[(0, "gfx942", "first"), (1, "gfx942", "second")]);
        *at.get_mut(&mut bytes) = byte;
        fs::write(folder.path().join("all.kpack"), bytes).unwrap();
        if let Ok(code) = code(folder.path(), 1, "gfx942") {
            prop_assert!(code.chars().count() <= "second".len(), "seed {SEED:#x}");
        }
    }
}
