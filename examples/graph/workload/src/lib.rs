//! Breadth-first search, shortest paths and PageRank, for the example, `evenbeat demo` and
//! `evenbeat bench`.
//!
//! A [`Solver`] launches the kernels of `kernels.hip` on a [`Graph`]. It does so through a [`Runner`],
//! which is [`Remote`] in a session. [`cpu`] gives the answers to check it against.

#![allow(missing_docs, reason = "it is an example, to be read as source")]

pub mod cpu;
mod graph;
mod runner;
mod solver;

pub use self::graph::*;
pub use self::runner::*;
pub use self::solver::*;
