//! PTX, cubins and fat binaries, as the server checks them before NVIDIA's driver sees them.

// It is private to its crate, and only a machine with that driver reaches it there.
#[path = "../../backend-cuda/src/image.rs"]
mod image;
#[path = "../../backend-cuda/src/relocations.rs"]
mod relocations;

use self::image::Image;
use crate::program::PROBE;

const PTX: &[u8] = include_bytes!("../../backend-common/conformance/code/probe.ptx");

/// The driver must get an accepted image's own bytes, aligned, and then a NUL.
pub fn check(input: &[u8]) -> bool {
    let Ok(code) = evenbeat_codeobj::nvidia::code(input, "sm_90") else { return false };
    let input = &*code;
    let Ok(mut image) = Image::check(input) else { return false };
    // SAFETY: an image holds its bytes and at least one more.
    let passed = unsafe { std::slice::from_raw_parts(image.as_ptr().cast(), input.len() + 1) };
    assert!(image.as_ptr().cast::<u64>().is_aligned() && passed.split_last() == Some((&0, input)));
    if image.redirect([1 << 40, 2 << 40], |_| None).is_ok() {
        assert!(image.loses_text || input.starts_with(b"\x7fELF"), "PTX must be compiled first");
    }
    true
}

/// Our own PTX, an ELF file, and a fat binary of both.
pub fn seeds() -> Vec<Vec<u8>> {
    let entry = |kind: usize, code: &[u8]| {
        let header = [64 << 32 | kind, code.len(), 0, 90 << 32, 0, 0, 0, 0].map(usize::to_le_bytes);
        [header.as_flattened(), code].concat()
    };
    let entries = [entry(1, PTX), entry(2, PROBE)].concat();
    let header = [0x0010_0001_ba55_ed50, entries.len()].map(usize::to_le_bytes);
    vec![PTX.into(), PROBE.into(), [header.as_flattened(), &entries].concat()]
}
