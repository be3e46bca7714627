//! Reads AMD code objects and offload bundles, and [NVIDIA's images](nvidia).
//!
//! An *image* is what a program hands to its runtime: one code object, or a bundle of them for
//! several targets, perhaps compressed. [`select`] takes an image to the [`CodeObject`] for a GPU.
//! All input is untrusted, and none of it causes a panic.

#![forbid(unsafe_code)]

mod bundle;
mod elf;
mod kernel;
mod length;
mod mangled;
pub mod nvidia;
mod target;

use std::borrow::Cow;

pub use self::bundle::{host_targets, select, targets};
pub use self::elf::{CodeObject, Global, Relocation, RelocationValue, Segment};
pub use self::kernel::{Descriptor, HiddenArg, Kernel};
pub use self::length::{EMPTY_SECTIONS, image_len};
pub use self::mangled::pointer_parameters;
pub use self::target::Target;

/// Why an image cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The bytes are something else.
    #[error("the image is neither a code object nor a bundle of them")]
    Unrecognised,
    /// The image is damaged.
    #[error("the image is malformed: {0}")]
    Malformed(String),
    /// The image is of a kind or version that this crate does not read.
    #[error("{0} is not supported")]
    Unsupported(String),
    /// The image, or what it expands to, is above the limit for a module.
    #[error("the image is larger than {} MiB", evenbeat_core::limits::MODULE_BYTES >> 20)]
    TooLarge,
    /// The image has no code for the GPU.
    #[error("the image has no code for {gpu}; it has [{}]", found.join(", "))]
    NoCode {
        /// The GPU's target.
        gpu: String,
        /// The targets of the image.
        found: Vec<String>,
    },
}

impl Error {
    fn malformed(why: impl ToString) -> Self {
        Self::Malformed(why.to_string())
    }

    fn check_expanded(bytes: Vec<u8>, stated: u64) -> Result<Cow<'static, [u8]>, Self> {
        match bytes.len() as u64 == stated {
            true => Ok(bytes.into()),
            false => Err(Self::malformed("it does not expand to the size that it states")),
        }
    }

    fn truncated() -> Self {
        Self::malformed("it is cut short")
    }
}

impl From<object::Error> for Error {
    fn from(error: object::Error) -> Self {
        Self::malformed(error)
    }
}

/// The `len` bytes at `at`.
fn slice(bytes: &[u8], at: u64, len: u64) -> Result<&[u8], Error> {
    let range = || Some(usize::try_from(at).ok()?..usize::try_from(at.checked_add(len)?).ok()?);
    range().and_then(|range| bytes.get(range)).ok_or_else(Error::truncated)
}

/// The little-endian number in the `len` bytes at `at`.
fn number(bytes: &[u8], at: u64, len: u64) -> Result<u64, Error> {
    Ok(slice(bytes, at, len)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}
