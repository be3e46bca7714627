//! What stops a kernel.

use std::fmt;

use evenbeat_core::device::DeviceError;
use evenbeat_core::failure::FaultKind;

/// A GPU fault: its kind, and words that say where it happened and why.
// Boxed, since every instruction returns a `Result` of it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.1)]
pub struct Fault(Box<(FaultKind, String)>);

impl Fault {
    /// Its kind.
    pub fn kind(&self) -> FaultKind {
        self.0.0
    }

    #[cold]
    pub(crate) fn new(kind: FaultKind, cause: impl fmt::Display) -> Self {
        Self(Box::new((kind, cause.to_string())))
    }

    #[cold]
    pub(crate) fn unmapped(addr: u64, len: usize) -> Self {
        Self::new(FaultKind::Address, format_args!("no memory for {len} bytes at {addr:#x}"))
    }

    /// Says where it happened.
    #[cold]
    pub(crate) fn within(self, location: impl fmt::Display) -> Self {
        Self::new(self.kind(), format_args!("{location}: {self}"))
    }
}

impl From<Fault> for DeviceError {
    fn from(fault: Fault) -> Self {
        let (kind, words) = *fault.0;
        Self::Fault(kind, words)
    }
}
