//! Finds a schedule by name or by path.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use evenbeat_core::schedule::{FILE_BYTES, PRESETS, Schedule};

/// The preset of that name, or else the schedule in that file.
pub fn load_schedule(name_or_path: &Path) -> Result<Schedule, String> {
    if let Some(preset) = name_or_path.to_str().and_then(Schedule::preset) {
        return Ok(preset);
    }
    let (mut bytes, shown) = (Vec::new(), name_or_path.display());
    let read = File::open(name_or_path)
        .and_then(|file| file.take(FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            let presets = PRESETS.map(|(name, _)| name).join(", ");
            format!("{shown} is neither a file nor a preset ({presets})")
        }
        _ => format!("{shown}: {error}"),
    })?;
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(format!("{shown} is UTF-16; save it as UTF-8"));
    }
    // A comment in another encoding does no harm, and anywhere else the parser names the line.
    Schedule::from_toml(&String::from_utf8_lossy(&bytes))
        .map_err(|error| format!("{shown}: {error}"))
}
