//! The safe Rust API. Users get it from the `evenbeat` package, whose first page has the examples.
//!
//! It is a thin layer of owning types over `evenbeat-guest`, which the drop-in libraries use too, so
//! a Rust program behaves in a session as a HIP or CUDA program does. Start with [`Session`], which
//! gives each [`Gpu`]. A GPU loads a [`Module`] and makes a [`Stream`] or a [`Graph`], and a stream
//! makes each [`Buffer`].

#![forbid(unsafe_code)]

mod buffer;
mod error;
mod gpu;
mod graph;
mod session;
mod sets;
mod stream;

pub use bytemuck::Pod;
pub use evenbeat_core::params::{Mode, UnknownMode};
pub use evenbeat_runtime::identity::{KeyFileError, ParseKeyError, PublicKey, SecretKey};

pub use self::buffer::{Arg, Buffer, Window};
pub use self::error::{Error, ErrorKind};
pub use self::gpu::{Gpu, Kernel, Module};
pub use self::graph::{Graph, Instance, Node, Work};
pub use self::session::{Options, Session};
pub use self::sets::{Barrier, Placed, StreamPool, StreamSet};
pub use self::stream::{Event, Grid, Stream};
