//! Each thread's context.

use std::cell::Cell;

use evenbeat_guest::{GpuId, StreamId};
use evenbeat_guest_common::ffi::{Class, Handle};

thread_local! {
    /// It has no destructor, so calls work in the thread's other destructors.
    static CURRENT: Cell<Handle> = const { Cell::new(Handle::NULL) };
}

/// A handle holds its GPU below the number of its null stream, which is zero for the primary context.
const GPU_BITS: u32 = 8;

/// The handle of a GPU's primary context.
pub fn primary(gpu: GpuId) -> Handle {
    context_of(StreamId::new(gpu, 0))
}

/// The handle of the context that has a null stream.
pub fn context_of(null: StreamId) -> Handle {
    Handle::new(Class::Context, (null.0 - null.null().0) << GPU_BITS | u64::from(null.gpu().0))
}

/// The inverse of that.
pub fn null_of(context: Handle) -> Option<StreamId> {
    let number = context.number(Class::Context)?;
    Some(StreamId::new(GpuId(number as u8), number >> GPU_BITS))
}

/// This thread's context, or null.
pub fn current() -> Handle {
    CURRENT.get()
}

pub fn set_thread_context(context: Handle) {
    CURRENT.set(context);
}
