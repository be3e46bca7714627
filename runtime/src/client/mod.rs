//! The client's end of a session. It keeps to the schedule whatever becomes of the program.
//!
//! A [`Session`] runs the core's [`Client`](evenbeat_core::client::Client) behind one lock, in `shared`.
//!
//! | part | job |
//! | --- | --- |
//! | `request` | Turns a wish for a rate into parameters that both machines can keep. |
//! | `queue` | Waits for servers that are busy. |
//! | `dial` | The handshake with each server. `stores` is its part that gives the stores' keys. |
//! | `session` | Runs a link to each server, on a thread of its own. |
//! | `redial` | Resumes a link that has been cut. |
//! | `paths`, `ends` | Where each path's sender and receiver get and put records. |
//! | `sealer`, `dispatcher` | Seal records of data for the GPU, and open those that arrive for the client. |
//! | `run` | Admits one program's processes, and gives what its user is to be told. |
//! | `process` | Reads the requests of each attached process, and writes its notices. |
//! | `files`, `libraries` | Find the program's libraries, and read their GPU code for the client to preload. |
//! | `buffers`, `receive_pool` | The shared memory in which large copies travel. |

mod buffers;
mod dial;
mod dispatcher;
mod ends;
mod files;
mod libraries;
mod paths;
mod process;
mod queue;
mod receive_pool;
#[cfg(test)]
mod receive_pool_tests;
mod redial;
mod request;
mod run;
mod sealer;
mod session;
mod shared;
mod stores;
mod sync;

pub use self::dial::{ConnectError, Launch, Remote};
pub use self::request::{Machines, SessionRequest, Speed};
pub use self::run::Run;
pub use self::session::Session;
