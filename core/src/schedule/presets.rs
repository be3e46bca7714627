//! The schedules that ship with evenbeat.

use super::lanes::Schedule;

/// The shipped schedules, by name.
pub const PRESETS: [(&str, &str); 11] = [
    ("wan", include_str!("../../schedules/wan.toml")),
    ("lan", include_str!("../../schedules/lan.toml")),
    ("max", include_str!("../../schedules/max.toml")),
    ("paper", include_str!("../../schedules/paper.toml")),
    ("train", include_str!("../../schedules/train.toml")),
    ("fast", include_str!("../../schedules/fast.toml")),
    ("bulk", include_str!("../../schedules/bulk.toml")),
    ("launch", include_str!("../../schedules/launch.toml")),
    ("upload", include_str!("../../schedules/upload.toml")),
    ("download", include_str!("../../schedules/download.toml")),
    ("wait", include_str!("../../schedules/wait.toml")),
];

impl Schedule {
    /// A shipped schedule.
    pub fn preset(name: &str) -> Option<Self> {
        let (_, text) = PRESETS.iter().find(|(preset, _)| *preset == name)?;
        Some(Self::from_toml(text).expect("the presets are valid"))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn presets_and_files_keep_their_documented_rates() {
        let megabits = |schedule: Schedule| {
            let rates = schedule.rates();
            [rates.up, rates.down].map(|rate| (rate.0 as f64 / 1e6).round() as u64)
        };
        for (name, expected) in [
            ("wan", [104, 104]),
            ("lan", [9797, 9797]),
            ("train", [9619, 1754]),
            ("fast", [33_800, 2056]),
            ("wait", [3420, 1376]),
            ("launch", [1050, 1050]),
            ("upload", [56_457, 1053]),
            ("download", [1053, 56_457]),
            ("max", [14_113, 14_113]),
            ("bulk", [25_946, 25_946]),
            ("paper", [288, 288]),
        ] {
            assert_eq!(megabits(Schedule::preset(name).unwrap()), expected, "{name}");
        }
        let file = Schedule::from_toml(include_str!("../../../tests/fixtures/schedule-1.toml"));
        assert_eq!(megabits(file.unwrap()), [66, 66]);
        let paper = Schedule::preset("paper").unwrap();
        assert_eq!((paper.launches, paper.commands.interval), (32, Duration::from_millis(15)));
        assert_eq!((paper.down.record, paper.down.interval), (1 << 20, Duration::from_millis(30)));
    }
}
