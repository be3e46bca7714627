//! How a device fails.

use serde::{Deserialize, Serialize};

use crate::failure::{FaultKind, LoadFault};

/// Why a call on a [`Device`](super::Device), or opening one, failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum DeviceError {
    /// There is no driver or no GPU. Only opening fails like this.
    #[error("{0}")]
    Unavailable(String),
    /// This call did nothing, and the device is still usable.
    #[error("{0}")]
    Refused(String),
    /// The driver would not [load](super::Device::load) a module, and the device is still usable.
    /// An image that fails a back end's own checks is [refused](Self::Refused).
    #[error("{1}")]
    NotLoaded(LoadFault, String),
    /// The context is dead.
    #[error("GPU fault: {1}")]
    Fault(FaultKind, String),
}

impl DeviceError {
    /// Gives a driver's refusal of one of the calls of a load the kind that its status says.
    pub fn in_load(self, status: i64) -> Self {
        match self {
            Self::Refused(why) => Self::NotLoaded(LoadFault::of_status(status), why),
            other => other,
        }
    }
}
