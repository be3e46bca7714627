//! How a task fails.

use crate::device::DeviceError;
use crate::failure::Failure;

/// Why a task was cut short.
#[derive(Debug, thiserror::Error)]
pub(super) enum TaskError {
    /// The GPU cannot be used any more, so the worker ends.
    #[error(transparent)]
    Gpu(#[from] DeviceError),
    /// The GPU still works, so the worker goes on with cover alone.
    #[error(transparent)]
    Session(#[from] Failure),
}
