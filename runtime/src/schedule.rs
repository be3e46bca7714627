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
    if let Some(preset) = preset_before(name_or_path, name_or_path) {
        return Ok(preset);
    }
    let shown = name_or_path.display();
    let text = read(name_or_path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            let presets = PRESETS.map(|(name, _)| name).join(", ");
            format!("{shown} is neither a file nor a preset ({presets})")
        }
        _ => format!("{shown}: {error}"),
    })?;
    Schedule::from_toml(&text).map_err(|error| format!("{shown}: {error}"))
}

/// The preset of a name that could also mean `file`, unless it gives way to that file.
pub fn preset_before(name: &Path, file: &Path) -> Option<Schedule> {
    let name = name.to_str()?;
    let is_firm = PRESETS[..FIRM_PRESETS].iter().any(|&(firm, _)| name == firm);
    // A program or a folder called `train` is no schedule, but a schedule with a mistake is one.
    let is_schedule =
        |text: String| text.contains("[commands]") || Schedule::from_toml(&text).is_ok();
    Schedule::preset(name)
        .filter(|_| is_firm || !(file.is_file() && read(file).is_ok_and(is_schedule)))
}

fn read(path: &Path) -> io::Result<String> {
    read_text(File::open(path)?, FILE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_preset_gives_way_only_to_a_schedule_of_its_name() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        let schedule = PRESETS[0].1;
        let winners = || ["lan", "train"].map(|name| preset_before(name.as_ref(), &file).is_some());
        assert_eq!(winners(), [true, true]);
        for (text, train_wins) in [
            (schedule, false),
            (&schedule.replace("launches", "lunches"), false),
            ("#!/bin/sh\nexec python3 train.py\n", true),
        ] {
            std::fs::write(&file, text).unwrap();
            assert_eq!(winners(), [true, train_wins], "{text}");
        }
        assert!(preset_before("train".as_ref(), folder.path()).is_some());
    }
}
