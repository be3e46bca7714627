//! Events.

use std::sync::Arc;

use evenbeat_guest::{EventId, StreamId};

use crate::ffi::{Class, Handle, Out, require, require_or};
use crate::runtime::Runtime;
use crate::status::{Error, Result};

const BLOCKING_SYNC: u32 = 0x1;
const DISABLE_TIMING: u32 = 0x2;
const INTERPROCESS: u32 = 0x4;
/// During a capture, this makes a node of a record or a wait, in place of an edge.
const EXTERNAL: u32 = 1;
/// How far an event's writes are flushed. At most one may be given, and all are met.
const SCOPES: u32 = 0xe000_0000;
/// A handle holds, above its event's number, the GPU that was current when that was made.
const GPU_SHIFT: u32 = 48;
/// The bit below that says whether it may be given to other processes.
const SHAREABLE: u64 = 1 << 47;

pub(crate) fn event_id(event: Handle) -> Result<EventId> {
    let number = event.number(Class::Event).ok_or(Error::InvalidHandle)?;
    Ok(EventId(number % SHAREABLE))
}

/// The same, for an event that is to be recorded in a stream, which must be on its GPU.
pub fn event_for(event: Handle, stream: StreamId) -> Result<EventId> {
    let gpu = event.number(Class::Event).map(|number| number >> GPU_SHIFT);
    require_or(gpu == Some(stream.gpu().0.into()), Error::InvalidHandle).and(event_id(event))
}

pub(crate) fn is_shareable(event: Handle) -> bool {
    event.number(Class::Event).is_some_and(|number| number & SHAREABLE != 0)
}

/// The handle of an event on the current GPU.
pub(crate) fn handle_of(rt: &Runtime, event: EventId, is_shareable: bool) -> Handle {
    let number = event.0 | if is_shareable { SHAREABLE } else { 0 };
    Handle::new(Class::Event, u64::from(rt.current().0) << GPU_SHIFT | number)
}

pub fn create_with_flags(rt: &Runtime, event: Out<Handle>, flags: u32) -> Result {
    event.check()?;
    let timed = flags & DISABLE_TIMING == 0;
    require(flags & !(BLOCKING_SYNC | DISABLE_TIMING | INTERPROCESS | SCOPES) == 0)?;
    require((flags & SCOPES).count_ones() <= 1 && !(timed && flags & INTERPROCESS != 0))?;
    event.set(handle_of(rt, rt.process.events().create(timed)?, flags & INTERPROCESS != 0))
}

pub fn destroy(rt: &Runtime, event: Handle) -> Result {
    require_or(!event.is_null(), Error::InvalidHandle)?;
    let destroyed = event_id(event).is_ok_and(|id| rt.process.events().destroy(id).is_ok());
    require_or(destroyed, rt.abi.stale())
}

pub fn record_with_flags(
    rt: &'static Runtime,
    event: Handle,
    stream: Handle,
    flags: u32,
) -> Result {
    let stream = require(flags <= EXTERNAL).and(event_id(event)).and_then(|_| rt.stream(stream))?;
    let id = event_for(event, stream)?;
    let node = || Ok(rt.process.events().record_work(id)?.with_note(Arc::new(event)));
    if flags != EXTERNAL || !rt.process.captures().capture(stream, node)? {
        rt.process.events().record(id, stream)?;
    }
    Ok(())
}

pub fn synchronize(rt: &Runtime, event: Handle) -> Result {
    rt.process.events().synchronize(event_id(event)?)?;
    rt.trim_pools()
}

pub fn query(rt: &Runtime, event: Handle) -> Result {
    require_or(rt.process.events().has_happened(event_id(event)?)?, Error::NotReady)
}

pub fn elapsed_time(rt: &Runtime, ms: Out<f32>, start: Handle, stop: Handle) -> Result {
    ms.check()?;
    ms.set(rt.process.events().elapsed_ms(event_id(start)?, event_id(stop)?)? as f32)
}

pub fn stream_wait_event(
    rt: &'static Runtime,
    stream: Handle,
    event: Handle,
    flags: u32,
) -> Result {
    let id = event_id(event)?;
    let stream = rt.stream_or(stream, Error::InvalidHandle)?;
    let node = || Ok(rt.process.events().wait_work(id)?.with_note(Arc::new(event)));
    match flags {
        0 => Ok(rt.process.events().enqueue_wait(stream, id)?),
        _ => require(flags == EXTERNAL && rt.process.captures().capture(stream, node)?),
    }
}
