//! Whole sessions under virtual time: the shipped state machines, joined in memory to the simulator.

mod bus;
mod integrity;
mod nonces;
mod peers;
mod process;
mod semantics;
mod shape;
mod wire;
mod world;
