//! Measures what a session leaks: runs a program on several secret inputs, records what each
//! observer sees, and tries to tell the inputs apart.

#![forbid(unsafe_code)]

pub mod attack;
pub mod report;
pub mod simulated;
pub mod store;
pub mod trace;
pub mod trials;
pub mod victims;

/// The source of every shuffle and sample.
pub type SeededRng = rand_xoshiro::Xoshiro256PlusPlus;

/// Why a program, a session or an observer failed.
pub type Error = Box<dyn std::error::Error + Send + Sync>;
