//! The schedules that ship with evenbeat.

use super::lanes::Schedule;

/// The shipped schedules, by name. The first is the default.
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

impl Default for Schedule {
    fn default() -> Self {
        Self::preset(PRESETS[0].0).expect("the first preset exists")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::device::Direction;

    #[test]
    fn presets_cost_what_their_names_say() {
        let megabits =
            |name| Schedule::preset(name).unwrap().bytes_per_second(Direction::Up) * 8e-6;
        assert!((95.0..110.0).contains(&megabits("wan")));
        assert!((9_500.0..10_000.0).contains(&megabits("lan")));
        assert!(megabits("max") > megabits("lan"));
        let paper = Schedule::preset("paper").unwrap();
        assert_eq!((paper.launches, paper.commands.interval), (32, Duration::from_millis(15)));
        assert_eq!((paper.down.record, paper.down.interval), (1 << 20, Duration::from_millis(30)));
    }
}
