//! The built-in GPU kernels: their built code, their source, and how to launch them.

#![forbid(unsafe_code)]

mod plan;
mod walk;

use std::ffi::CStr;

pub use self::plan::Plan;

/// One entry point of the built code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is the `Builtin` of the same name")]
pub enum Kernel {
    NoOp,
    Progress,
    InstallKey,
    Seal,
    Open,
    CopyIn,
    CopyOut,
    Copy,
    Fill,
    Patch,
    Scan,
    Snapshot,
}

impl Kernel {
    /// Every kernel, each at the index that `kernel as usize` gives.
    pub const ALL: [Self; 12] = [
        Self::NoOp,
        Self::Progress,
        Self::InstallKey,
        Self::Seal,
        Self::Open,
        Self::CopyIn,
        Self::CopyOut,
        Self::Copy,
        Self::Fill,
        Self::Patch,
        Self::Scan,
        Self::Snapshot,
    ];

    /// Its symbol in the built code.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoOp => "evenbeat_no_op",
            Self::Progress => "evenbeat_progress",
            Self::InstallKey => "evenbeat_install_key",
            Self::Seal => "evenbeat_seal",
            Self::Open => "evenbeat_open",
            Self::CopyIn => "evenbeat_copy_in",
            Self::CopyOut => "evenbeat_copy_out",
            Self::Copy => "evenbeat_copy",
            Self::Fill => "evenbeat_fill",
            Self::Patch => "evenbeat_patch",
            Self::Scan => "evenbeat_scan",
            Self::Snapshot => "evenbeat_snapshot",
        }
    }
}

/// The code object for an AMD target such as `gfx90a` or `gfx942:sramecc+:xnack-`, if one is
/// shipped. It runs whatever the target's features are.
pub fn amd_code(arch: &str) -> Option<&'static [u8]> {
    // Drivers read an ELF file's headers in place.
    #[repr(align(8))]
    struct Aligned<T: ?Sized>(T);

    let code: &'static Aligned<[u8]> = match arch.split(':').next()? {
        "gfx90a" => const { &Aligned(*include_bytes!("../code/builtins.gfx90a.hsaco")) },
        "gfx942" => const { &Aligned(*include_bytes!("../code/builtins.gfx942.hsaco")) },
        "gfx1100" => const { &Aligned(*include_bytes!("../code/builtins.gfx1100.hsaco")) },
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
    include_str!("ghash.h"),
    include_str!("aes.h"),
    include_str!("key.h"),
    include_str!("gcm.h"),
);
