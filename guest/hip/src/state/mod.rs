//! The state that only HIP keeps. Nothing here is an exported call.

pub mod image;
pub mod modules;
pub mod registry;
