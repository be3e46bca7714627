//! A drop-in `libcuda.so.1`: the C interface of NVIDIA's driver on [`evenbeat_guest_common`].
//!
//! NVIDIA's runtime and libraries run unchanged above it. The root package's build script links
//! this crate into a shared library, which also serves as `libnvidia-ml.so.1`.

// The entry points have NVIDIA's names.
#![allow(non_snake_case)]

mod calls;
mod context;
mod copy;
mod device;
mod entry;
mod function;
mod graph;
mod image;
mod launch;
mod library;
mod limits;
mod lookup;
mod memory;
mod nvml;
mod occupancy;
mod refused;
mod runtime;
mod status;
mod stream;
mod undocumented;
