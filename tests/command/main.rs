//! The built command, on loopback, as a user runs it.
//!
//! With `EVENBEAT_TEST_BACKEND` set to `hip` or `cuda`, and `--test-threads 1`, the servers use a
//! real GPU.

mod allocations;
mod api;
mod attacks;
mod attestation;
mod formats;
mod graph;
mod graphs;
mod harness;
mod lasting;
mod launching;
mod limits;
mod metrics;
mod network;
mod progress;
mod qualify;
mod queue;
mod rates;
mod restarting;
mod resuming;
mod running;
mod sandbox;
mod serving;
mod setup;
mod several;
mod shape;
mod soak;
mod store;
mod ulimits;
mod unauthenticated;
