//! Gives the library the name and the symbol version that AMD's HIP runtime asks the loader for.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let script = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("versions");
    // The loader insists that the version exists, and then accepts symbols that have none.
    fs::write(&script, "ROCR_1 {};\n")?;
    println!("cargo::rustc-link-arg-cdylib=-Wl,--version-script={}", script.display());
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libhsa-runtime64.so.1");
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
