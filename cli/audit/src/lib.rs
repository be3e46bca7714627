//! Measures what a session leaks: runs a program on several secret inputs, records what each
//! observer sees, and tries to tell the inputs apart. `evenbeat audit` is its command line.
//!
//! The parts, in the order in which data passes through them:
//!
//! 1. The subject is one of the built-in [`victims`], or a user's [`program`].
//! 2. [`trials`] runs it in windows of equal length, in a [`Testbed`](trials::Testbed). That is a
//!    [`simulated`] session under virtual time, or a real one with [`observers`] on it and its
//!    cores divided into [`machines`].
//! 3. What the observers saw becomes a [`trace`], and a [`store`] keeps the traces in a file.
//! 4. [`attack`] trains a classifier on them and runs permutation tests.
//! 5. [`report`] says what was found.
//!
//! Start with [`trials::record`] and [`attack::attack`].

#![deny(unsafe_code)]

pub mod attack;
pub mod machines;
pub mod observers;
pub mod program;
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
