//! Copies and fills.
//!
//! A copy goes where its addresses say. Within a GPU it is an operation like a launch. To or from
//! the host it becomes a [`Transfer`](crate::channel::Transfer), whose bytes the service thread
//! moves later. On the host alone it is a host function.

mod copies;
mod side;

pub use self::copies::{Copies, Until};
