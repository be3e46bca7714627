//! How fast the wire runs.

mod units;

pub use self::units::{Rate, Rates};
