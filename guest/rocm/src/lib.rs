//! Drop-ins for `libhsa-runtime64.so`, `librocm_smi64.so` and `libamd_smi.so`, as far as they say which
//! GPUs there are. They show the session's, and run nothing.
//!
//! The root package's build script links this crate into each of the three, with the symbols in
//! `hsa.txt`, `rocm_smi.txt` and `amd_smi.txt`, and makes a function for each that is marked as refused.
//!
//! | module | holds |
//! | --- | --- |
//! | `gpus` | the session's GPUs, and how a call finds one |
//! | `readings` | their sensors |
//! | `hsa`, `rocm_smi`, `amd_smi` | the calls of each library |
//!
//! Start with `gpus`.

/// Exports functions whose bodies give a `Result`, which `$enter` turns into the library's own code.
macro_rules! calls {
    ($enter:ident; $($(#[$doc:meta])* $name:ident($($arg:ident: $type:ty),*) => $body:expr;)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $type),*) -> u32 {
            $enter(|| $body)
        }
    )*};
}

mod amd_smi;
mod gpus;
mod hsa;
mod readings;
mod rocm_smi;

use evenbeat_guest_common::entry::{quietly, refuse};
use evenbeat_guest_common::ffi::In;

/// What every refused export calls. Monitors ask for all that a GPU might have, and expect refusals.
#[unsafe(no_mangle)]
extern "C" fn evenbeat_refuse(name: In<u8>) {
    quietly(|| Ok(Some(name.name()?).filter(|it| it.starts_with("hsa_")).map(|it| refuse(&it))));
}
