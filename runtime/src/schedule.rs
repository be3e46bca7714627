//! Finds a schedule by name or by path.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use evenbeat_core::schedule::{FILE_BYTES, PRESETS, Schedule, ScheduleError};

use crate::text::read_text;

/// Why a name or a path gave no schedule.
#[derive(Debug, thiserror::Error)]
pub enum LoadScheduleError {
    /// No preset has that name, and there is no such file.
    #[error("{} is neither a file nor a preset ({})", .0.display(), preset_names())]
    NotFound(PathBuf),
    /// The file could not be read as text.
    #[error("{}: {}", .0.display(), .1)]
    Unreadable(PathBuf, io::Error),
    /// The file has a mistake.
    #[error("{}: {}", .0.display(), .1)]
    Invalid(PathBuf, ScheduleError),
}

/// The preset of exactly that name, or else the schedule in that file. So `fast` is always the
/// preset, and `./fast` is always a file.
pub fn load_schedule(name_or_path: &Path) -> Result<Schedule, LoadScheduleError> {
    if let Some(preset) = preset_named(name_or_path) {
        return Ok(preset);
    }
    let path = || name_or_path.to_owned();
    let text = File::open(name_or_path).and_then(|file| read_text(file, FILE_BYTES));
    let text = text.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => LoadScheduleError::NotFound(path()),
        _ => LoadScheduleError::Unreadable(path(), error),
    })?;
    Schedule::from_toml(&text).map_err(|error| LoadScheduleError::Invalid(path(), error))
}

/// The preset that [`load_schedule`] gives for a name, if it gives one.
pub fn preset_named(name: &Path) -> Option<Schedule> {
    Schedule::preset(name.to_str()?)
}

fn preset_names() -> String {
    PRESETS.map(|(name, _)| name).join(", ")
}
