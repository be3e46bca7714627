//! Why a module did not load. The process and the session go on.

use serde::{Deserialize, Serialize};

use crate::limits::{
    CODE_BYTES, CODE_OBJECTS, LOAD_ATTEMPTS, LOAD_WAIT, MODULE_BYTES, MODULES, TABLE_BYTES,
};

/// Why the client, the worker or the driver would not load a module.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum LoadError {
    /// No code came before the request.
    #[error("the module is empty")]
    Empty,
    /// It is past [`MODULE_BYTES`].
    #[error("a module is at most {} MiB", MODULE_BYTES >> 20)]
    TooLarge,
    /// The session's code would pass [`CODE_BYTES`] or [`CODE_OBJECTS`].
    #[error("a session sends at most {CODE_OBJECTS} different modules, of {} GiB in all", CODE_BYTES >> 30)]
    SessionFull,
    /// The GPU has [`MODULES`] already.
    #[error("a GPU has at most {MODULES} modules at once")]
    TooMany,
    /// Every module number has been used.
    #[error("the session has used up its loads")]
    OutOfNumbers,
    /// Its description is past [`TABLE_BYTES`].
    #[error("its table of kernels is larger than {} MiB", TABLE_BYTES >> 20)]
    TableTooLarge,
    /// The GPU did not empty within [`LOAD_WAIT`].
    #[error("code cannot load while a kernel runs, and one has run for {} minutes", LOAD_WAIT.as_secs() / 60)]
    KernelRunning,
    /// It may be what kills the workers.
    #[error("{LOAD_ATTEMPTS} of the GPU's workers died before they had loaded it")]
    WorkersDied,
    /// The driver refused it, in these words.
    #[error("{1}")]
    Driver(LoadFault, String),
}

/// The kinds of error that a driver gives for a load. Both vendors have the same number for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LoadFault {
    /// The GPU's memory outside the arena is full.
    OutOfMemory,
    /// The image is damaged, or of an unknown kind.
    InvalidImage,
    /// The code is for another GPU.
    WrongGpu,
    /// The source does not compile.
    InvalidPtx,
    /// The driver has no compiler, or may not use it.
    NoCompiler,
    /// The source is newer than the driver.
    PtxVersion,
    /// The code uses a symbol that nothing defines.
    UndefinedSymbol,
    /// The same, in the words of NVIDIA's driver for code that has yet to be linked.
    NotFound,
    /// Any other reason.
    Other,
    /// The description of an [`Object`](crate::device::Object) is wrong.
    InvalidValue,
    /// The GPU has no such object.
    NotSupported,
    /// The inputs of a link do not fit together.
    InvalidSource,
}

impl LoadFault {
    /// The kind of a `CUresult` or a `hipError_t`.
    pub fn of_status(status: i64) -> Self {
        match status {
            1 => Self::InvalidValue,
            2 => Self::OutOfMemory,
            200 => Self::InvalidImage,
            209 => Self::WrongGpu,
            218 => Self::InvalidPtx,
            221 | 223 => Self::NoCompiler,
            222 => Self::PtxVersion,
            300 => Self::InvalidSource,
            302 => Self::UndefinedSymbol,
            500 => Self::NotFound,
            801 => Self::NotSupported,
            _ => Self::Other,
        }
    }
}

impl LoadError {
    /// Replaces control characters in a server's words.
    pub(crate) fn printable(self) -> Self {
        match self {
            Self::Driver(kind, text) => Self::Driver(kind, super::printable(&text)),
            other => other,
        }
    }
}
