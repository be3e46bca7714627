//! [`Device`](evenbeat_core::device::Device) for real GPUs, written once over the few calls that
//! differ between vendors' drivers.
//!
//! A back end implements [`Driver`], which is a thin layer over its vendor's API, and passes it to
//! [`DriverDevice::open`]. Everything that need not differ is here: checking handles and launches,
//! remembering a fault, launching evenbeat's own kernels, and clearing memory at both ends of a
//! session.
//!
//! Start with [`Driver`], whose safety contract covers all use of pinned memory. Then:
//!
//! | file | job |
//! | --- | --- |
//! | `open` | takes every stream, event and buffer from the driver, and uses each once |
//! | `device` | the calls of an open device, and closing it |
//! | `pinned` | pinned memory as an owned value, which can be lent to another thread |
//! | `shared_words` | pinned memory that kernels write as it is read |
//! | `pages` | the thread that moves pages of the arena |
//! | `watchdog` | ends the process if the driver stops taking the pipeline's work |

mod device;
mod driver;
mod open;
mod pages;
mod pinned;
mod shared_words;
mod watchdog;

pub use self::device::DriverDevice;
pub use self::driver::{Dispatch, Driver, Module, Pager, Units};
pub use self::shared_words::SharedWords;
