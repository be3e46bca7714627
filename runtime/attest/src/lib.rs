//! Evidence that a server runs in a confidential VM with confidential GPUs, and the client's checks of it.
//!
//! A handshake gives both ends a [`Challenge`]. The server has each GPU sign a nonce that comes from it, and
//! then has the CPU sign a hash of the challenge and of all that its GPUs said. That is the [`Evidence`].
//! [`Evidence::verify`] is the only way to get [`Claims`], and [`Policy::admit`] also holds them to what
//! the user expects. Start in `evidence.rs`.
//!
//! | file | job |
//! | --- | --- |
//! | `snp`, `tdx`, `nvidia` | read one vendor's report, and check its signature and what must always hold |
//! | `intel` | Intel's signed tables of the firmware that is up to date |
//! | `certificates` | chains up to a pinned root, their dates and their revocation |
//! | `claims`, `policy` | what evidence proves, and what a user accepts |
//! | [`gather`] | asks Linux for the CPU's report, and reads the certificates that go with it |
//! | [`simulated`] | makes all three kinds under the test root |
//!
//! Verifying reads no clock, file or socket.

#![forbid(unsafe_code)]

mod certificates;
mod claims;
mod error;
mod evidence;
pub mod gather;
mod intel;
mod nvidia;
mod policy;
mod reader;
pub mod simulated;
mod snp;
mod tdx;
#[cfg(test)]
mod tests;

pub use certificates::Roots;
pub use claims::{Claims, CpuClaims, GpuClaims, SnpClaims, SnpFirmware, TdxClaims, Version};
pub use error::{Check, Rejection};
pub use evidence::{Challenge, CpuEvidence, EVIDENCE_BYTES, Evidence, GpuEvidence, GpuMode};
pub use policy::{Policy, PolicyError};
