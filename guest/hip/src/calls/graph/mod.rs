//! The calls on graphs whose structures are HIP's own.

mod instance;
mod kernel;
mod node;
