//! The safe Rust API, on the same guest logic as the drop-in libraries.

mod error;
mod gpu;
mod session;
mod stream;

pub use self::error::{Error, ErrorKind};
pub use self::gpu::{Gpu, Kernel, Module};
pub use self::session::{Options, Session};
pub use self::stream::{Arg, Buffer, Event, Grid, Stream};
