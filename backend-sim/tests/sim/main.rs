//! The simulator's tests.

mod bench;
mod conformance;
mod timing;
