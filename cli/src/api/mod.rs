//! The safe Rust API, on the same guest logic as the drop-in libraries.

mod buffer;
mod error;
mod gpu;
mod graph;
mod session;
mod sets;
mod stream;

pub use self::buffer::{Arg, Buffer, Window};
pub use self::error::{Error, ErrorKind};
pub use self::gpu::{Gpu, Kernel, Module};
pub use self::graph::{Graph, Instance, Node, Work};
pub use self::session::{Options, Session};
pub use self::sets::{Barrier, Placed, StreamPool, StreamSet};
pub use self::stream::{Event, Grid, Stream};
