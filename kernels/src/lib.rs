//! evenbeat's own GPU kernels: their source, their built code, and how to launch them.
//!
//! They seal and open records, move data between slots and the program's memory, and report
//! progress. [`Builtin`](evenbeat_core::device::Builtin) says what each must do, and
//! `docs/kernels.md` how the cipher works and how to rebuild the code.
//!
//! The source is the `.h` files beside this one, and the built code is checked in. A back end loads
//! [`amd_code`] or [`PTX`], or compiles [`SOURCE`] for a GPU that has neither. It finds each
//! [`Kernel`] by name, and asks [`Plan`] for the grid and the argument of each launch.
//!
//! Start with `plan.rs`, which mirrors the argument structures of the source.

#![forbid(unsafe_code)]

mod kernel;
mod plan;
mod walk;

use std::ffi::CStr;

pub use self::kernel::Kernel;
pub use self::plan::Plan;

/// The code object for an AMD target such as `gfx90a` or `gfx942:sramecc+:xnack-`, if one is
/// shipped. It runs whatever the target's features are.
pub fn amd_code(arch: &str) -> Option<&'static [u8]> {
    // Drivers read an ELF file's headers in place.
    #[repr(align(8))]
    struct Aligned<T: ?Sized>(T);

    let code: &'static Aligned<[u8]> = match arch.split(':').next()? {
        "gfx90a" => const { &Aligned(*include_bytes!("../code/builtins.gfx90a.hsaco")) },
        "gfx942" => const { &Aligned(*include_bytes!("../code/builtins.gfx942.hsaco")) },
        "gfx950" => const { &Aligned(*include_bytes!("../code/builtins.gfx950.hsaco")) },
        "gfx1100" => const { &Aligned(*include_bytes!("../code/builtins.gfx1100.hsaco")) },
        "gfx1201" => const { &Aligned(*include_bytes!("../code/builtins.gfx1201.hsaco")) },
        _ => return None,
    };
    Some(&code.0)
}

/// The code for every NVIDIA GPU from compute capability 7.0 on.
pub const PTX: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("../code/builtins.ptx"), "\0").as_bytes())
    {
        Ok(ptx) => ptx,
        Err(_) => panic!("PTX is text"),
    };

/// The source as one text that includes nothing, for hipRTC. It needs C++17.
pub const SOURCE: &str = concat!(
    include_str!("prelude.h"),
    include_str!("tags.h"),
    include_str!("copy.h"),
    include_str!("patch.h"),
    include_str!("scan.h"),
    include_str!("reduce.h"),
    include_str!("ghash.h"),
    include_str!("aes.h"),
    include_str!("key.h"),
    include_str!("gcm.h"),
);
