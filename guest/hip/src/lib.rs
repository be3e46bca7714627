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
//! | `entry` | what each runs in: `api` attaches to the session, catches panics and sets the last error |
//! | `loader` | the way from a stub or a handle to a loaded kernel or variable |
//! | `runtime`, `state` | the runtime that both vendors share, and the state that only HIP adds |
//! | `version` | whether the program expects ROCm 5, 6 or 7 |
//!
//! Start with `hipLaunchKernel` in `calls/launch.rs`.
//!
//! # Adding a call
//!
//! 1. If CUDA has the same call, write it in `guest/common`, and add a line to the table in
//!    `calls/common.rs`. Otherwise write it in the file of `calls` for its subject, like this one:
//!
//!    ```text
//!    #[unsafe(no_mangle)]
//!    extern "C" fn hipMemPtrGetInfo(ptr: Ptr, len: Out<u64>) -> Status {
//!        api(|rt| len.set(rt.locate(ptr)?.buffer.extent.len))
//!    }
//!    ```
//! 2. In `exports.txt`, move its name from `refused` to `supported`, under the same symbol version.
//! 3. Add it to the table in `docs/hip.md`, and give it a case in `tests/hip`.

// The entry points have HIP's names.
#![allow(non_snake_case)]

mod calls;
mod entry;
mod loader;
mod runtime;
mod state;
mod version;
