//! How fast the wire runs.
//!
//! Two things move the rate. A [`Controller`] follows the network, from loss and delay, and is never
//! told what the packets hold. A [`Governor`] follows the program, but only if the user has granted it
//! bits to leak, and only at public moments. The [`Ledger`] states what those and the other choices
//! that depend on the program can have leaked.

mod controller;
mod epoch;
mod governor;
mod ladder;
mod ledger;
mod moments;
mod path;
mod rival;
mod units;

pub use self::controller::{Controller, Sample};
pub use self::governor::{Governor, LOW_RATE, MOST_LEAK_BITS, Spent};
pub use self::ledger::{Ledger, Loads, PaddedLoads};
pub use self::units::{Rate, Rates};
