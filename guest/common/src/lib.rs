//! The calls that HIP and CUDA's driver have in common, and the state behind them.
//!
//! HIP was modelled on CUDA, so the two share most arguments, structures and error codes. Each such
//! call is written here once, as a plain function on an [`evenbeat_guest::Process`]. A drop-in
//! library exports it under its vendor's name with [`bind`], and adds the calls that are its own.
//! Where the two vendors differ in a detail, a function asks the [`Abi`](abi::Abi).
//!
//! # The parts
//!
//! | modules | hold |
//! | --- | --- |
//! | [`devices`], [`memory`], [`pool`], [`virtual_memory`], [`advice`], [`stream`], [`stream_value`], [`event`], [`ipc`], [`array`](mod@array), [`texture`], [`graph`], `limits`, [`profiler`] | the calls, by subject |
//! | [`copy`], [`strided`], [`fill`], [`arguments`] | the shared halves of calls whose arguments differ between vendors |
//! | `placement`, `access`, `missing` | where virtual memory's bytes lie, what kernels may do with them, and launches of kernels that the GPU lacks |
//! | [`monitor`] | what the vendors' management libraries and `evenbeat status` show |
//! | [`nccl`] | the calls of NCCL and RCCL |
//! | [`runtime`], [`state`], [`gpu_choice`] | the process's attachment, and what is kept beside it |
//! | [`entry`], [`ffi`], [`status`], [`stderr`], [`abi`], [`own_name`] | the C boundary: panics, pointers, handles and error codes |
//!
//! # Adding a call that both vendors have
//!
//! Write a function that takes `rt: &Runtime` and then the C arguments in order, as the types in
//! [`ffi`]. [`event::elapsed_time`] is a short example. `docs/hip.md` and `docs/cuda.md` have the steps
//! that export it from each library.

// A public function does what the vendors document for the call that it is named after.
#![allow(missing_docs)]

pub mod abi;
mod access;
pub mod advice;
pub mod arguments;
pub mod array;
pub mod copy;
pub mod devices;
pub mod entry;
pub mod event;
pub mod ffi;
pub mod fill;
pub mod gpu_choice;
pub mod graph;
pub mod ipc;
mod limits;
pub mod memory;
mod missing;
pub mod monitor;
pub mod nccl;
pub mod own_name;
mod placement;
pub mod pool;
pub mod profiler;
pub mod runtime;
pub mod state;
pub mod status;
pub mod stderr;
pub mod stream;
pub mod stream_value;
pub mod strided;
pub mod texture;
pub mod virtual_memory;
