//! A drop-in `libamdhip64.so`: HIP's C interface on [`evenbeat_guest_common`].
//!
//! The root package's build script links this crate into a shared library, with the symbols and
//! versions in `exports.txt`. It also generates a function for each symbol that the file marks as
//! refused. Where HIP's documentation is silent, a call checks its arguments in the order of AMD's
//! runtime, and gives the same error code.
//!
//! # The parts
//!
//! | module | holds |
//! | --- | --- |
//! | `calls` | the exported functions, by subject |
//! | `descriptor` | the words by which a GPU knows an image and a sampler |
//! | `entry` | what each runs in: `api` attaches to the session, catches panics and sets the last error |
//! | `loader` | the way from a stub or a handle to a loaded kernel or variable |
//! | `runtime`, `state` | the runtime that both vendors share, and the state that only HIP adds |
//! | `tuning` | a notice for libraries that choose kernels by the count of units |
//! | `version` | whether the program expects ROCm 5, 6 or 7 |
//!
//! Start with `hipLaunchKernel` in `calls/launch.rs`.
//!
//! `docs/hip.md` has the steps for adding a call.

// The entry points have HIP's names.
#![allow(non_snake_case)]

mod calls;
mod descriptor;
mod entry;
mod loader;
mod runtime;
mod state;
mod tuning;
mod version;
