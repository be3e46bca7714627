//! The simulator's tests.

mod bench;
mod timing;
