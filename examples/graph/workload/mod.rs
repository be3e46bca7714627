//! The graph algorithms, on the GPU and on the CPU. `evenbeat demo` and `evenbeat bench` run them
//! too.

pub mod cpu;
mod graph;
mod runner;
mod solver;

pub use self::graph::*;
pub use self::runner::*;
pub use self::solver::*;
