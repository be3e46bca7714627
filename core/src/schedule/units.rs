//! Times and sizes as people write them, in files and on the command line.

use std::time::Duration;

/// Text that is not the quantity that was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnitError {
    /// From [`parse_duration`].
    #[error("{0:?} is not a time, such as \"250us\" or \"5s\"")]
    NotATime(String),
    /// From [`parse_size`].
    #[error("{0:?} is not a size, such as \"64 KiB\"")]
    NotASize(String),
}

/// Reads a time such as `250us`, `1.5 ms` or `2h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    // The Greek letter and the micro sign look alike.
    let plain = text.trim().replace(['µ', 'μ'], "u");
    humantime::parse_duration(&plain).map_err(|_| UnitError::NotATime(text.into()))
}

/// Reads a size such as `4096`, `64 KiB` or `1.5GB`.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|size| size.as_u64()).map_err(|_| UnitError::NotASize(text.into()))
}
