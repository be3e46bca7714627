//! How reading an image fails.

use std::borrow::Cow;
use std::io;
use std::path::PathBuf;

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
    /// The code for the GPU, once expanded, is above the limit for a module.
    #[error("the image is larger than {} MiB", evenbeat_core::limits::MODULE_BYTES >> 20)]
    TooLarge,
    /// The image, with its code for all targets, is above the limit for a bundle.
    #[error("the bundle is larger than {} GiB", evenbeat_core::limits::BUNDLE_BYTES >> 30)]
    BundleTooLarge,
    /// The file that holds the image cannot be read.
    #[error("the code cannot be read: {0}")]
    Unreadable(String),
    /// The code was moved to archives, and none that is installed has it for the GPU.
    #[error("no archive has {key:?} for {gpu}; it should be in one of {wanted:?}")]
    NoArchive {
        /// The GPU's target.
        gpu: String,
        /// The name of the code in an archive.
        key: String,
        /// Where such an archive is looked for.
        wanted: Vec<PathBuf>,
    },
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
    pub(crate) fn malformed(why: impl ToString) -> Self {
        Self::Malformed(why.to_string())
    }

    pub(crate) fn check_expanded(bytes: Vec<u8>, stated: u64) -> Result<Cow<'static, [u8]>, Self> {
        match bytes.len() as u64 == stated {
            true => Ok(bytes.into()),
            false => Err(Self::wrong_size()),
        }
    }

    pub(crate) fn wrong_size() -> Self {
        Self::malformed("it does not expand to the size that it states")
    }

    pub(crate) fn truncated() -> Self {
        Self::malformed("it is cut short")
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::truncated(),
            _ => Self::Unreadable(error.to_string()),
        }
    }
}

impl From<object::Error> for Error {
    fn from(error: object::Error) -> Self {
        Self::malformed(error)
    }
}
