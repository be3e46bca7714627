//! Writes each target's seeds into its folder under `fuzz/corpus`.

use std::path::Path;
use std::{fs, io};

// Code that was built for fuzzing calls into it.
use libfuzzer_sys as _;

fn main() -> io::Result<()> {
    for target in evenbeat_fuzz::TARGETS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target.name);
        fs::create_dir_all(&folder)?;
        for (index, seed) in (target.seeds)().iter().enumerate() {
            fs::write(folder.join(format!("seed-{index}")), seed)?;
        }
    }
    Ok(())
}
