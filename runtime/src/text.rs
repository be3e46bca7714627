//! Reads the small files that people write.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The largest file that lists keys.
const TRUSTED_BYTES: usize = 1 << 20;

/// A file that says whose keys to trust, and so is refused if every user may write to it.
pub fn read_trusted_text(path: &Path) -> io::Result<String> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() && metadata.mode() & 0o002 != 0 {
        return Err(io::Error::other("any user can write to it; run `chmod o-w` on it"));
    }
    read_text(file, TRUSTED_BYTES)
}

/// A file's text, with plain spaces and line ends, and no byte order mark.
pub(crate) fn read_text(file: File, most_bytes: usize) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(most_bytes as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > most_bytes {
        return Err(io::Error::other(format!("it may be at most {} KiB", most_bytes >> 10)));
    } else if is_utf16(&bytes) {
        return Err(io::Error::other(UTF16));
    }
    // A comment in another encoding does no harm, and anywhere else the parser names the line.
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n");
    Ok(text.trim_start_matches('\u{feff}').replace('\u{a0}', " "))
}

pub(crate) const UTF16: &str = "it is UTF-16; save it as UTF-8";

pub(crate) fn is_utf16(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff")
}
