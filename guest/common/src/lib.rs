//! The calls that HIP and CUDA's driver have in common, and the state behind them.
//!
//! HIP was modelled on CUDA, so the two share most arguments, structures and error codes. A drop-in
//! library gives each function here its vendor's name with [`bind`], and adds the calls that are
//! its own. Where the two differ in a detail, a function asks the [`Abi`](face::Abi).

// A public function does what the vendors document for the call that it is named after.
#![allow(missing_docs)]

pub mod advice;
pub mod arguments;
pub mod copy;
pub mod devices;
pub mod entry;
pub mod event;
pub mod face;
pub mod ffi;
pub mod fill;
pub mod graph;
pub mod memory;
mod missing;
pub mod pool;
pub mod runtime;
pub mod status;
pub mod stream;
pub mod stream_value;
pub mod strided;
pub mod virtual_memory;
