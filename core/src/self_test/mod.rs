//! Checks evenbeat's own kernels on a GPU before it is trusted with a session, and measures their
//! speed.

mod common;
mod known_answers;
mod speed;

pub use self::known_answers::{HOST_BYTES, PRIVATE_BYTES, self_test};
pub use self::speed::{CipherTimes, time_cipher};
