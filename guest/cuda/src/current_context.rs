//! Each thread's context.

use std::cell::Cell;

use evenbeat_guest::GpuId;
use evenbeat_guest_common::ffi::{Class, Handle};

thread_local! {
    /// It has no destructor, so calls work in the thread's other destructors.
    static CURRENT: Cell<Handle> = const { Cell::new(Handle::NULL) };
}

/// The handle of a GPU's primary context.
pub fn primary(gpu: GpuId) -> Handle {
    Handle::new(Class::Context, gpu.0.into())
}

/// This thread's context, or null.
pub fn current() -> Handle {
    CURRENT.get()
}

pub fn set_thread_context(context: Handle) {
    CURRENT.set(context);
}
