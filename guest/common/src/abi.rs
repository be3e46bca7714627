//! Which vendor's interface a drop-in library offers, and in which version.

use evenbeat_core::device::{ArrayShape, DeviceInfo, Vendor};
use evenbeat_guest::StreamId;

use crate::status::{Error, Result};

/// What the shared code has to ask of the library that it is part of.
pub struct VendorHooks {
    /// The interface that the program expects.
    pub abi: fn() -> Abi,
    /// The null stream of this thread's context, if the vendor's contexts have their own. It fails unless
    /// this thread may use a default stream.
    pub null_stream: fn() -> Result<Option<StreamId>>,
    /// Whether that context was told that its copies and fills are always to wait.
    pub syncs_memops: fn() -> bool,
    /// Fails unless a GPU can have such an array, and gives what a row is rounded up to: for the pitch of
    /// rows, and for that of layers.
    pub array_rows: fn(&DeviceInfo, &ArrayShape) -> Result<[u64; 2]>,
}

/// The interface whose structures, numbers and habits the program expects. Each version of HIP has
/// come closer to CUDA, so that is last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Abi {
    V5 = 5,
    V6 = 6,
    V7 = 7,
    Cuda,
}

impl Abi {
    /// The error for a stream or an event that has been destroyed.
    pub fn stale(self) -> Error {
        if self == Self::Cuda { Error::InvalidHandle } else { Error::ContextIsDestroyed }
    }

    pub fn vendor(self) -> Vendor {
        if self == Self::Cuda { Vendor::Nvidia } else { Vendor::Amd }
    }
}
