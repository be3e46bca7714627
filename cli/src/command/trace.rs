//! The file of `run --trace`. The program's processes append the events.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, ensure};

/// Dropping it ends the array. Perfetto also reads a file that lacks that end.
pub struct TraceFile {
    pub path: PathBuf,
    file: File,
}

impl TraceFile {
    /// It shows all that a session hides, so a new one is for its user alone.
    pub fn create(path: &Path) -> Result<Self> {
        let create = || {
            ensure!(path.is_file() || !path.exists(), "it is not a regular file");
            let mut file = File::options().append(true).create(true).mode(0o600).open(path)?;
            file.set_len(0)?;
            let pid = std::process::id();
            writeln!(
                file,
                r#"[{{"ph":"M","pid":{pid},"name":"process_name","args":{{"name":"evenbeat"}}}}"#
            )?;
            Ok(Self { path: absolute(path)?, file })
        };
        create().with_context(|| format!("cannot write the trace to {}", path.display()))
    }
}

impl Drop for TraceFile {
    fn drop(&mut self) {
        let _ = self.file.write_all(b"]\n");
    }
}
