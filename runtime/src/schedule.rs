//! Finds a schedule by name or by path.

use std::fs::File;
use std::io;
use std::path::Path;

use evenbeat_core::schedule::{FILE_BYTES, PRESETS, Schedule};

use crate::text::read_text;

/// The first presets come before any file. The rest give way to a schedule file of their name, so
/// that adding one never changes what a user's command means.
const FIRM_PRESETS: usize = 4;

/// The preset of that name, or else the schedule in that file.
pub fn load_schedule(name_or_path: &Path) -> Result<Schedule, String> {
    let is_firm = PRESETS[..FIRM_PRESETS].iter().any(|(name, _)| name_or_path.as_os_str() == *name);
    match name_or_path.to_str().and_then(Schedule::preset) {
        Some(preset) if is_firm => Ok(preset),
        Some(preset) => Ok(read_file(name_or_path).unwrap_or(preset)),
        None => read_file(name_or_path),
    }
}

fn read_file(name_or_path: &Path) -> Result<Schedule, String> {
    let shown = name_or_path.display();
    let text = File::open(name_or_path).and_then(|file| read_text(file, FILE_BYTES));
    let text = text.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            let presets = PRESETS.map(|(name, _)| name).join(", ");
            format!("{shown} is neither a file nor a preset ({presets})")
        }
        _ => format!("{shown}: {error}"),
    })?;
    Schedule::from_toml(&text).map_err(|error| format!("{shown}: {error}"))
}
