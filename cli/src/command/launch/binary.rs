//! The binary that a server of some architecture is to run.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use aws_lc_rs::digest;

pub struct Binary {
    file: File,
    pub bytes: u64,
    /// SHA-256 in hexadecimal, as `sha256sum` prints it.
    pub hash: String,
}

impl Binary {
    /// This one, or the one that was installed beside it. `arch` is as `uname -m` prints it.
    pub fn find(arch: &str) -> Result<Option<Self>> {
        let is_ours = arch == std::env::consts::ARCH;
        let path = if is_ours { Some("/proc/self/exe".into()) } else { foreign_path(arch) };
        let Some(path) = path.filter(|path| path.is_file()) else { return Ok(None) };
        let read = || {
            let mut file = File::open(&path)?;
            let mut hash = digest::Context::new(&digest::SHA256);
            let mut block = vec![0; 1 << 20];
            while let len @ 1.. = file.read(&mut block)? {
                hash.update(&block[..len]);
            }
            let bytes = file.metadata()?.len();
            io::Result::Ok(Some(Self { file, bytes, hash: hex::encode(hash.finish()) }))
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Passes all of it to a function, a block at a time.
    pub fn send(&self, mut write: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut block = vec![0; 1 << 20];
        for offset in (0..self.bytes).step_by(block.len()) {
            let block = &mut block[..(self.bytes - offset).min(1 << 20) as usize];
            self.file.read_exact_at(block, offset)?;
            write(block)?;
        }
        Ok(())
    }
}

/// `PREFIX/lib/evenbeat/ARCH/evenbeat`, if this is `PREFIX/bin/evenbeat`. The server chooses `arch`.
pub fn foreign_path(arch: &str) -> Option<PathBuf> {
    let is_name = arch.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let ours = std::env::current_exe().ok().filter(|_| is_name)?;
    Some(ours.parent()?.parent()?.join("lib/evenbeat").join(arch).join("evenbeat"))
}
