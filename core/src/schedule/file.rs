//! Schedules as people write them: TOML, with units.

use std::time::Duration;

use serde::Deserialize;
use serde::de::{self, Deserializer};
use toml::de::{DeTable, DeValue};

use super::derive::OPENING;
use super::lanes::{InvalidSchedule, Lane, Schedule, WINDOWS};
use super::units::{parse_duration, parse_size};

/// The largest schedule file.
pub const FILE_BYTES: usize = 64 << 10;

const VERSION: u32 = 1;
/// A window that is left out covers this round trip, as far as `DEFAULT_WINDOW_BYTES` allow.
const DEFAULT_ROUND_TRIP: Duration = Duration::from_millis(250);
const DEFAULT_WINDOW_BYTES: u32 = 64 << 20;

/// What is wrong with a schedule file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ScheduleError {
    /// Counted from one.
    pub line: usize,
    /// The problem.
    pub problem: FileProblem,
}

/// Why a schedule file is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FileProblem {
    /// It is longer than [`FILE_BYTES`].
    #[error("a schedule is at most 64 KiB")]
    TooLarge,
    /// It is not TOML, or has the wrong keys or kinds of value. The text is the parser's.
    #[error("{0}")]
    Syntax(String),
    /// It is in another version of the format.
    #[error("this is format version {0}, and this evenbeat reads {VERSION}")]
    Version(u32),
    /// A value breaks a limit.
    #[error(transparent)]
    Invalid(InvalidSchedule),
}

impl Schedule {
    /// Reads and checks a schedule file.
    pub fn from_toml(text: &str) -> Result<Self, ScheduleError> {
        let at = |offset: usize, problem| {
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            ScheduleError { line, problem }
        };
        let syntax = |error: toml::de::Error| {
            let problem = FileProblem::Syntax(error.message().trim_end().into());
            at(error.span().map_or(0, |span| span.start), problem)
        };
        if text.len() > FILE_BYTES {
            return Err(at(0, FileProblem::TooLarge));
        }
        // The version comes first, since a later format would otherwise fail on its new keys.
        let Versioned { version } = toml::from_str(text).map_err(syntax)?;
        if let Some(version) = version.filter(|&version| version != VERSION) {
            return Err(at(offset_of(text, "version"), FileProblem::Version(version)));
        }
        let File { commands, up, down, peers, connections, opening, .. } =
            toml::from_str(text).map_err(syntax)?;
        let schedule = Self {
            commands: lane(DataLane {
                interval: commands.interval,
                record: commands.record,
                window: commands.window,
            }),
            up: lane(up),
            down: lane(down),
            peers: lane(peers.unwrap_or(up)),
            launches: commands.launches,
            connections: connections.unwrap_or(1),
            opening: opening.map_or(OPENING, |Time(opening)| opening),
        };
        schedule
            .check()
            .map_err(|broken| at(offset_of(text, &broken.key), FileProblem::Invalid(broken)))?;
        Ok(schedule)
    }
}

#[derive(Deserialize)]
struct Versioned {
    version: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: Option<u32>,
    connections: Option<u8>,
    opening: Option<Time>,
    commands: CommandLane,
    up: DataLane,
    down: DataLane,
    peers: Option<DataLane>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CommandLane {
    interval: Time,
    record: Size,
    window: Option<u32>,
    launches: u32,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
struct DataLane {
    interval: Time,
    record: Size,
    window: Option<u32>,
}

#[derive(Clone, Copy)]
struct Time(Duration);

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_duration(&scalar(deserializer)?).map(Self).map_err(de::Error::custom)
    }
}

#[derive(Clone, Copy)]
struct Size(u32);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let size = parse_size(&scalar(deserializer)?).map_err(de::Error::custom)?;
        Ok(Self(size.try_into().unwrap_or(u32::MAX)))
    }
}

/// A string or a bare number, as text.
fn scalar<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => Ok(text),
        toml::Value::Integer(number) => Ok(number.to_string()),
        other => Err(de::Error::custom(format!(
            "expected a string with a unit, not a {}",
            other.type_str()
        ))),
    }
}

fn lane(DataLane { interval: Time(interval), record: Size(record), window }: DataLane) -> Lane {
    let window = window.unwrap_or_else(|| {
        let in_flight = DEFAULT_ROUND_TRIP.as_nanos().div_ceil(interval.as_nanos().max(1)) as u32;
        in_flight.min(DEFAULT_WINDOW_BYTES / record.max(1)).clamp(4, *WINDOWS.end())
    });
    Lane { interval, record, window }
}

/// Where the value of a dotted key starts.
fn offset_of(text: &str, key: &str) -> usize {
    let Ok(root) = DeTable::parse(text) else { return 0 };
    let mut table = root.get_ref();
    let mut offset = 0;
    for value in key.split('.') {
        let Some(value) = table.get(value) else { break };
        offset = value.span().start;
        if let DeValue::Table(inner) = value.get_ref() {
            table = inner;
        }
    }
    offset
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "\
[commands]
interval = \"250us\"
record = 4096
launches = 8
[up]
interval = \"1.5 ms\"
record = \"1 MiB\"
[down]
interval = \"1s\"
record = \"64kib\"
window = 7
";

    #[test]
    fn units_and_defaults() {
        let lane = |micros, record, window| Lane {
            interval: Duration::from_micros(micros),
            record,
            window,
        };
        let expected = Schedule {
            commands: lane(250, 4096, 1000),
            up: lane(1500, 1 << 20, 64),
            down: lane(1_000_000, 64 << 10, 7),
            peers: lane(1500, 1 << 20, 64),
            launches: 8,
            connections: 1,
            opening: OPENING,
        };
        assert_eq!(Schedule::from_toml(TEXT), Ok(expected.clone()));
        let from_windows =
            format!("\u{feff}{}", TEXT.replace('\n', " \r\n\r\n").replace("us", "µs"));
        assert_eq!(Schedule::from_toml(&from_windows), Ok(expected));
    }

    #[test]
    fn version_1_still_reads() {
        let lane = |micros, record, window| Lane {
            interval: Duration::from_micros(micros),
            record,
            window,
        };
        let expected = Schedule {
            commands: lane(2500, 4096, 30),
            up: lane(5000, 32 << 10, 40),
            down: lane(7500, 48 << 10, 34),
            peers: lane(3000, 64 << 10, 84),
            launches: 16,
            connections: 2,
            opening: Duration::from_millis(150),
        };
        let text = include_str!("../../../tests/fixtures/schedule-1.toml");
        assert_eq!(Schedule::from_toml(text), Ok(expected));
    }

    #[test]
    fn errors_name_their_line() {
        for (from, to, line, words) in [
            ("launches", "lanches", 4, "unknown field `lanches`"),
            ("launches = 8", "launches = 251", 4, "each microsecond"),
            ("\"250us\"", "250", 2, "not a time"),
            ("\"1.5 ms\"", "\"0ms\"", 6, "`up.interval` must be from 20us"),
            ("\"1 MiB\"", "\"17 MiB\"", 7, "`up.record` must be from 1 KiB"),
            ("\"1 MiB\"", "\"5 GiB\"", 7, "`up.record` must be from 1 KiB"),
            ("4096", "4097", 3, "multiple of 16"),
            ("window = 7", "window = 4097", 11, "`down.window`"),
            ("[commands]", "\nversion = 2\nnew = 1\n[commands]", 2, "format version 2"),
        ] {
            let error = Schedule::from_toml(&TEXT.replace(from, to)).unwrap_err();
            assert!(error.line == line && error.to_string().contains(words), "{to}: {error}");
        }
    }
}
