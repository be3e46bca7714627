//! The observers of a session on real clocks.
//!
//! [`capture`] watches the wire through a packet socket, and [`tap`] watches the bus from inside the
//! worker. Each runs in the process that it watches, and writes to a file through a [`recorder`].

pub mod capture;
#[allow(unsafe_code, reason = "it reads a ring that the kernel writes")]
pub(crate) mod packets;
pub mod recorder;
pub mod tap;
