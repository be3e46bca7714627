//! The simulator's tests.

mod compiler;
mod conformance;
mod constant_time;
mod decoder;
mod faults;
mod host_calls;
mod rig;
mod semantics;
mod timing;
mod traced;
