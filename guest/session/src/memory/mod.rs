//! Allocating, freeing and looking up memory, on the GPU and on the host.
//!
//! Host and GPU memory share one space of addresses, so the [`AddressMap`] can say what any pointer
//! is.

mod address_map;
mod device;
mod host;
mod pages;
mod pointers;
mod removal;

pub use self::address_map::AddressMap;
pub use self::device::Memory;
pub use self::host::HostMemory;
pub use self::pages::Pages;
pub(crate) use self::pointers::PointerSharing;
