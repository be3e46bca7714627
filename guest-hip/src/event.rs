//! Events.

use std::sync::Arc;

use evenbeat_guest::{EventId, StreamId};

use crate::entry::api;
use crate::ffi::{Class, Handle, Out, require, require_or};
use crate::runtime::current;
use crate::status::{Error, Result, Status};

const BLOCKING_SYNC: u32 = 0x1;
const DISABLE_TIMING: u32 = 0x2;
const INTERPROCESS: u32 = 0x4;
/// During a capture, this makes a node of a record or a wait, in place of an edge.
const EXTERNAL: u32 = 1;
/// How far an event's writes are flushed. At most one may be given, and all are met.
const SCOPES: u32 = 0xe000_0000;

/// A handle holds, above its event's number, the GPU that was current when that was made.
const GPU_SHIFT: u32 = 48;

pub fn event_id(event: Handle) -> Result<EventId> {
    let number = event.number(Class::Event).ok_or(Error::InvalidHandle)?;
    Ok(EventId(number % (1 << GPU_SHIFT)))
}

/// The same, for an event that is to be recorded in a stream, which must be on its GPU.
pub fn event_for(event: Handle, stream: StreamId) -> Result<EventId> {
    let gpu = event.number(Class::Event).map(|number| number >> GPU_SHIFT);
    require_or(gpu == Some(stream.gpu().0.into()), Error::InvalidHandle).and(event_id(event))
}

#[unsafe(no_mangle)]
extern "C" fn hipEventCreate(event: Out<Handle>) -> Status {
    hipEventCreateWithFlags(event, 0)
}

/// An event may be made for other processes, though handing it to one is refused.
#[unsafe(no_mangle)]
extern "C" fn hipEventCreateWithFlags(event: Out<Handle>, flags: u32) -> Status {
    api(|rt| {
        event.check()?;
        let timed = flags & DISABLE_TIMING == 0;
        require(flags & !(BLOCKING_SYNC | DISABLE_TIMING | INTERPROCESS | SCOPES) == 0)?;
        require((flags & SCOPES).count_ones() <= 1 && !(timed && flags & INTERPROCESS != 0))?;
        event.set(Handle::new(
            Class::Event,
            u64::from(current().0) << GPU_SHIFT | rt.process.create_event(timed)?.0,
        ))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipEventDestroy(event: Handle) -> Status {
    api(|rt| {
        require_or(!event.is_null(), Error::InvalidHandle)?;
        let destroyed = event_id(event).is_ok_and(|id| rt.process.destroy_event(id).is_ok());
        require_or(destroyed, Error::ContextIsDestroyed)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventRecord(event: Handle, stream: Handle) -> Status {
    hipEventRecordWithFlags(event, stream, 0)
}

#[unsafe(no_mangle)]
extern "C" fn hipEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) -> Status {
    api(|rt| {
        let stream =
            require(flags <= EXTERNAL).and(event_id(event)).and_then(|_| rt.stream(stream))?;
        let id = event_for(event, stream)?;
        let node = || Ok(rt.process.record_work(id)?.with_note(Arc::new(event)));
        if flags != EXTERNAL || !rt.process.capture(stream, node)? {
            rt.process.record(id, stream)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipEventSynchronize(event: Handle) -> Status {
    api(|rt| {
        rt.process.synchronize_event(event_id(event)?)?;
        rt.trim_pools()
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipEventQuery(event: Handle) -> Status {
    api(|rt| require_or(rt.process.has_happened(event_id(event)?)?, Error::NotReady))
}

#[unsafe(no_mangle)]
extern "C" fn hipEventElapsedTime(ms: Out<f32>, start: Handle, stop: Handle) -> Status {
    api(|rt| {
        ms.check()?;
        ms.set(rt.process.elapsed_ms(event_id(start)?, event_id(stop)?)? as f32)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> Status {
    api(|rt| {
        let (id, stream) = (event_id(event)?, rt.stream_or(stream, Error::InvalidHandle)?);
        let node = || Ok(rt.process.wait_work(id)?.with_note(Arc::new(event)));
        match flags {
            0 => Ok(rt.process.wait_event(stream, id)?),
            _ => require(flags == EXTERNAL && rt.process.capture(stream, node)?),
        }
    })
}
