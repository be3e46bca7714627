//! The public schedule: the size and rate of every record and batch.
//!
//! A [`Schedule`] has one [`Lane`] for each kind of traffic. It is [derived](Schedule::derive) from a
//! rate, or is a preset, or is read from a file by [`Schedule::from_toml`].

mod derive;
mod file;
mod lanes;
mod presets;
mod units;

pub use self::derive::{DEFAULT_CEILING, LOCAL_CEILING, Tempo};
pub use self::file::{FILE_BYTES, FileProblem, ScheduleError};
pub(crate) use self::lanes::SHORT_INTERVAL;
pub use self::lanes::{InvalidSchedule, LONGEST_OPENING, Lane, Schedule, ScheduleLimit};
pub use self::presets::PRESETS;
pub use self::units::{UnitError, parse_duration, parse_rates, parse_size};
