//! Reads the files in which GPU code travels: AMD's code objects and offload bundles, and
//! [NVIDIA's images](nvidia).
//!
//! An *image* is what a program hands to its runtime: one code object, or a bundle of them for
//! several targets, perhaps compressed. The program's side uses this crate to find an image's end
//! and to pick out the code for the server's GPU. The back ends use it to check that code before a
//! driver sees it. All input is untrusted, and none of it causes a panic.
//!
//! The usual path, and the order in which to read:
//!
//! 1. [`image_len`] finds where an image ends, given only its start.
//! 2. [`select`] takes from it the code object that best suits a [`Target`].
//! 3. [`CodeObject::parse`] gives that object's segments, relocations, variables and [`Kernel`]s.
//!
//! [`HostFile`] finds all the code in an executable or a library, or in its [`kpack`] archives. [`host_targets`] says which GPUs
//! that is for, and [`pointer_parameters`] which of
//! a kernel's parameters its C++ name shows to be pointers.

#![forbid(unsafe_code)]

mod bundle;
mod elf;
mod error;
mod expand;
mod fields;
mod host;
mod kernel;
pub mod kpack;
mod length;
mod mangled;
pub mod nvidia;
mod search;
mod target;
mod zstd;

pub use self::bundle::{select, select_from_file, targets};
pub use self::elf::{CodeObject, Global, Relocation, RelocationValue, Segment};
pub use self::error::Error;
pub use self::host::{Embedded, HostFile, host_targets};
pub use self::kernel::{Descriptor, HiddenArg, Kernel};
pub use self::length::{EMPTY_SECTIONS, image_len};
pub use self::mangled::pointer_parameters;
pub use self::target::Target;
pub use self::zstd::SLACK_BYTES;
