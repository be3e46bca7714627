//! The client's end of a session. It keeps to the schedule whatever becomes of the program.
//!
//! A [`Session`] runs the core's [`Client`](evenbeat_core::client::Client) behind one lock, in `shared`.
//!
//! | part | job |
//! | --- | --- |
//! | `dial` | The handshake with each server. |
//! | `session` | Runs a link to each server, on a thread of its own. |
//! | `redial` | Resumes a link that has been cut. |
//! | `ends` | Fills records from the client, and hands it those that arrive. |
//! | `process` | Reads the requests of each attached process, and writes its notices. |
//! | `buffers`, `receive_pool` | The shared memory in which large copies travel. |

mod buffers;
mod dial;
mod ends;
mod process;
mod receive_pool;
#[cfg(test)]
mod receive_pool_tests;
mod redial;
mod session;
mod shared;
mod sync;

pub use self::dial::{ConnectError, Remote};
pub use self::session::Session;
