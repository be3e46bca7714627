//! A drop-in `libamdhip64.so`: HIP's C interface on [`evenbeat_guest_common`].
//!
//! The root package's build script links this crate into a shared library, with the symbols and
//! versions in `exports.txt`. Where HIP's documentation is silent, a call checks its arguments in
//! the order of AMD's runtime and gives the same error code.

// The entry points have HIP's names.
#![allow(non_snake_case)]

mod attribute;
mod common;
mod context;
mod copy;
mod device;
mod entry;
mod fill;
mod function;
mod graph;
mod launch;
mod library;
mod memory;
mod module;
mod per_thread;
mod pointer;
mod properties;
mod registry;
mod rtc;
mod runtime;
mod status;
mod stream;
mod strided;
