//! The order of work: streams, events, and waits for them.
//!
//! The rules of that order are the core's `Order`, which lies in the channel's state. These types
//! add what involves the rest of the process: captures, shared memory, and several GPUs.

mod events;
mod streams;
mod waiter;

pub use self::events::Events;
pub use self::streams::Streams;
pub(crate) use self::waiter::Waiter;
