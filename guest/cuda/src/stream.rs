//! The calls on streams that only CUDA has.

use evenbeat_guest::lock;
use evenbeat_guest_common::ffi::{Handle, In, Out, require};
use evenbeat_guest_common::status::Result;
use evenbeat_guest_common::stream;

use crate::current_context::context_of;
use crate::launch::HINTS;
use crate::runtime::Runtime;
use crate::state::Value;

const PRIORITY: u32 = 8;

pub fn destroy(rt: &'static Runtime, stream: Handle) -> Result {
    let id = rt.stream(stream)?;
    stream::destroy(rt, stream).map(|()| _ = lock(&rt.stream_hints).remove(&id))
}

/// No stream is in a green context.
pub fn get_context(
    rt: &'static Runtime,
    stream: Handle,
    context: Out<Handle>,
    green: Out<Handle>,
) -> Result {
    require(!context.is_null() || !green.is_null())?;
    context.set_optional(context_of(rt.made_with(stream)?.null));
    green.set_optional(Handle::NULL);
    Ok(())
}

pub fn get_attribute(
    rt: &'static Runtime,
    stream: Handle,
    attribute: u32,
    value: Out<()>,
) -> Result {
    let id = require(HINTS.contains(&attribute)).and(rt.stream(stream))?;
    match lock(&rt.stream_hints).get(&id).and_then(|hints| hints.get(&attribute)) {
        None if attribute == PRIORITY => stream::get_priority(rt, stream, value.cast()),
        given => value.cast().set(given.copied().unwrap_or_default()),
    }
}

pub fn set_attribute(
    rt: &'static Runtime,
    stream: Handle,
    attribute: u32,
    value: In<Value>,
) -> Result {
    let id = require(HINTS.contains(&attribute)).and(rt.stream(stream))?;
    lock(&rt.stream_hints).entry(id).or_default().insert(attribute, *value.get()?);
    Ok(())
}

pub fn copy_attributes(rt: &'static Runtime, to: Handle, from: Handle) -> Result {
    let to = rt.stream(to)?;
    let from = rt.stream(from)?;
    let mut all = lock(&rt.stream_hints);
    let hints = all.get(&from).cloned().unwrap_or_default();
    all.insert(to, hints);
    Ok(())
}
