//! A module whose kernel prints.

use std::process::Command;

/// Tests that may run at once give different names.
pub fn code(name: &str) -> &'static [u8] {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/promises/printing.hip");
    let code = format!("{}/{name}.hsaco", env!("CARGO_TARGET_TMPDIR"));
    let mut hipcc = Command::new("hipcc");
    hipcc.args(["--genco", "--offload-arch=gfx90a", "-O1", source, "-o", &code]);
    assert!(hipcc.status().unwrap().success());
    std::fs::read(code).unwrap().leak()
}
