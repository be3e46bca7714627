//! A drop-in `libcuda.so.1`: the C interface of NVIDIA's driver on [`evenbeat_guest_common`].
//!
//! NVIDIA's runtime and libraries run unchanged above it. The root package's build script links
//! this crate into a shared library, which also serves as `libnvidia-ml.so.1`.
//!
//! # The parts
//!
//! | modules | hold |
//! | --- | --- |
//! | `calls`, `refused`, `nvml` | the tables of exported functions |
//! | `lookup`, `symbol` | `cuGetProcAddress`, by which NVIDIA's runtime finds most of them |
//! | `entry` | what each call runs in: a check that it has the session or the context that it needs |
//! | `context`, `copy`, `launch`, `library`, `module` and others | the calls that are CUDA's own, by subject |
//! | `undocumented` | all that rests on behaviour that NVIDIA does not document |
//! | `loader`, `managed_code` | the way from a handle to a loaded function or variable |
//! | `runtime`, `state`, `current_context` | the runtime that both vendors share, and the state that only CUDA adds |
//!
//! Start with the table in `calls.rs`, and follow `cuLaunchKernel`.
//!
//! # Adding a call
//!
//! Write a function that takes the runtime and then the C arguments: in `guest/common` if HIP has
//! the same call, or else in the module for its subject. Move its name from `refused.rs` to the
//! table in `calls.rs`, in the group for what it needs. Give it a case in `tests/cuda`.

// The entry points have NVIDIA's names.
#![allow(non_snake_case)]

mod array;
mod calls;
mod context;
mod copy;
mod current_context;
mod device;
mod entry;
mod function;
mod graph;
mod image;
mod init;
mod jit;
mod launch;
mod library;
mod limits;
mod link;
mod loader;
mod lookup;
mod managed_code;
mod memory;
mod module;
mod nvml;
mod occupancy;
mod refused;
mod runtime;
mod state;
mod status;
mod stream;
mod symbol;
mod undocumented;
