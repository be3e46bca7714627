//! How a device fails.

use serde::{Deserialize, Serialize};

use crate::failure::FaultKind;

/// Why a call on a [`Device`](super::Device), or opening one, failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum DeviceError {
    /// There is no driver or no GPU. Only opening fails like this.
    #[error("{0}")]
    Unavailable(String),
    /// This call did nothing, and the device is still usable.
    #[error("{0}")]
    Refused(String),
    /// The context is dead.
    #[error("GPU fault: {1}")]
    Fault(FaultKind, String),
}
