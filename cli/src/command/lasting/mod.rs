//! Sessions that outlive their commands: `evenbeat up`, `run --session`, `status NAME` and `down`.
//!
//! | part | job |
//! | --- | --- |
//! | `up`, `down` | Those commands. |
//! | `entry` | The files by which a name leads to a daemon. |
//! | `control` | How a command reaches that daemon, and what it may ask. |
//! | `daemon` | The process that holds the session, from its start to its end. |
//! | `host` | Its answers to commands. |
//! | `log` | Passes its standard error to a file, and to the commands that are running. |
//! | `report` | What it says for `status`. |

pub mod control;
pub mod daemon;
pub mod down;
mod entry;
mod host;
mod log;
mod report;
pub mod up;

use std::time::Duration;

pub use self::entry::{Name, names};
pub use self::report::Report;

/// To the second below an hour, and to the minute from there.
pub fn spoken(time: Duration) -> String {
    let seconds = (time + Duration::from_millis(500)).as_secs();
    let parts = match seconds {
        0..60 => return format!("{seconds} s"),
        60..3570 => [(seconds / 60, "min"), (seconds % 60, "s")],
        _ => [((seconds + 30) / 3600, "h"), ((seconds + 30) / 60 % 60, "min")],
    };
    let parts = parts.iter().filter(|(count, _)| *count > 0);
    Vec::from_iter(parts.map(|(count, unit)| format!("{count} {unit}"))).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_has_at_most_two_units() {
        let times = [0, 59, 60, 95, 3580, 8 * 3600 - 2, 8 * 3600 + 600];
        let words = ["0 s", "59 s", "1 min", "1 min 35 s", "1 h", "8 h", "8 h 10 min"];
        assert_eq!(times.map(Duration::from_secs).map(spoken), words);
    }
}
