//! The simulator's tests.

mod compiler;
mod conformance;
mod constant_time;
mod decoder;
mod faults;
mod harness;
mod host_calls;
mod semantics;
mod timing;
mod traced;
