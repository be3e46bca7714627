//! Whole sessions under virtual time: the shipped state machines, joined in memory to the simulator.

mod integrity;
mod pages;
mod peers;
mod resumption;
mod semantics;
mod shape;
