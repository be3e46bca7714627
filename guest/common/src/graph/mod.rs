//! The calls on graphs. The graphs themselves are the process's.

pub mod capture;
mod handle;
pub mod instance;
pub mod memory;
pub mod node;
mod structure;
pub mod user_object;

pub use self::handle::{graph_id, node_id};
pub use self::structure::*;
