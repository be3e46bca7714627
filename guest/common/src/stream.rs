//! Streams, and the host functions in them.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::ptr;

use evenbeat_core::limits::GPUS;
use evenbeat_guest::{GpuId, StreamId, StreamKind, Streams, in_host_function, lock};

use crate::abi::Abi;
use crate::entry::{is_per_thread, quietly};
use crate::ffi::{Class, Handle, HostFunction, Out, Ptr, require, require_or};
use crate::graph::node::host_work;
use crate::runtime::Runtime;
use crate::state::Stream;
use crate::status::{Error, Result, Status};

const LEGACY: Handle = Handle(1);
const PER_THREAD: Handle = Handle(2);
const NON_BLOCKING: u32 = 1;

pub type Callback = Option<extern "C" fn(Handle, Status, Ptr)>;

thread_local! {
    /// This thread's own stream on each GPU. The runtime beside it tells a forked child that the
    /// stream was its parent's.
    static OWN_STREAMS: [Cell<Option<(&'static Runtime, StreamId)>>; GPUS as usize] =
        const { [const { Cell::new(None) }; GPUS as usize] };
    static THREAD_END: ThreadEnd = const { ThreadEnd };
}

impl Runtime {
    /// The stream that a handle names in this thread.
    pub fn stream(&'static self, handle: Handle) -> Result<StreamId> {
        match handle {
            Handle::NULL | LEGACY | PER_THREAD => {
                let null = self.null_stream()?;
                let follows_the_call = handle.is_null() || self.abi != Abi::Cuda;
                match handle == PER_THREAD || (follows_the_call && is_per_thread()) {
                    true => self.thread_stream(null),
                    false => Ok(null),
                }
            }
            _ => handle
                .number(Class::Stream)
                .map(StreamId)
                .filter(|id| lock(&self.streams).contains_key(id))
                .ok_or(self.abi.stale()),
        }
    }

    /// The same, if a default stream is to be that of some GPU.
    pub(crate) fn stream_on(&'static self, gpu: GpuId, handle: Handle) -> Result<StreamId> {
        let own = self.null_stream().ok().filter(|null| null.gpu() == gpu);
        let null = own.unwrap_or(StreamId::new(gpu, 0));
        match handle {
            Handle::NULL | LEGACY => Ok(null),
            PER_THREAD => self.thread_stream(null),
            _ => self.stream(handle),
        }
    }

    /// The same, for the calls in which HIP gives another error for a bad handle.
    pub fn stream_or(&'static self, handle: Handle, error: Error) -> Result<StreamId> {
        self.stream(handle).map_err(|own| if self.abi == Abi::Cuda { own } else { error })
    }

    /// AMD's runtime waits for the stream's work here, and NVIDIA's driver does not.
    pub fn destroy_stream(&self, id: StreamId) -> Result {
        lock(&self.streams).remove(&id).ok_or(Error::ContextIsDestroyed)?;
        if self.abi != Abi::Cuda
            && !in_host_function()
            && self.process.captures().info(id)?.is_none()
        {
            self.process.streams().synchronize(id)?;
        }
        Ok(self.process.streams().destroy(id)?)
    }

    fn null_stream(&self) -> Result<StreamId> {
        Ok((self.hooks.null_stream)()?.unwrap_or_else(|| StreamId::new(self.current(), 0)))
    }

    fn create_stream(&self, stream: Stream) -> Result<StreamId> {
        let id = self.process.streams().create_in(
            stream.null,
            match stream.flags {
                0 => StreamKind::Blocking,
                NON_BLOCKING => StreamKind::NonBlocking,
                _ => return Err(Error::InvalidValue),
            },
        )?;
        lock(&self.streams).insert(id, stream);
        Ok(id)
    }

    fn thread_stream(&'static self, null: StreamId) -> Result<StreamId> {
        let gpu = null.gpu();
        if let Some((owner, id)) = OWN_STREAMS.with(|own| own[gpu.index()].get())
            && ptr::eq(owner, self)
            && lock(&self.streams).get(&id).is_some_and(|stream| stream.null == null)
        {
            return Ok(id);
        }
        // SAFETY: the call takes nothing, and cannot fail.
        let thread = Some(unsafe { libc::pthread_self() });
        // It may have used this context before another on the same GPU.
        let is_own = |(_, it): &(&StreamId, &Stream)| it.null == null && it.thread == thread;
        let earlier = lock(&self.streams).iter().find(is_own).map(|(&id, _)| id);
        let create = || self.create_stream(Stream { null, thread, flags: 0, priority: 0 });
        let id = earlier.map_or_else(create, Ok)?;
        OWN_STREAMS.with(|own| own[gpu.index()].set(Some((self, id))));
        // This fails in a thread that is already ending, whose stream then stays.
        let _ = THREAD_END.try_with(|_| ());
        Ok(id)
    }

    /// What a stream was made with. A null stream has the defaults.
    pub fn made_with(&'static self, handle: Handle) -> Result<Stream> {
        let id = self.stream(handle)?;
        let null = Stream { null: id, thread: None, flags: 0, priority: 0 };
        Ok(lock(&self.streams).get(&id).copied().unwrap_or(null))
    }
}

/// Destroys a thread's own streams when the thread ends.
struct ThreadEnd;

impl Drop for ThreadEnd {
    fn drop(&mut self) {
        for (owner, id) in
            OWN_STREAMS.with(|own| own.each_ref().map(Cell::take)).into_iter().flatten()
        {
            if Runtime::attached().is_some_and(|runtime| ptr::eq(owner, runtime)) {
                quietly(|| owner.destroy_stream(id));
            }
        }
    }
}

pub fn create_with_priority(
    rt: &Runtime,
    stream: Out<Handle>,
    flags: u32,
    priority: i32,
) -> Result {
    stream.check()?;
    let priority = priority.clamp(*priorities(rt).start(), *priorities(rt).end());
    let id = rt.create_stream(Stream { null: rt.null_stream()?, thread: None, flags, priority })?;
    stream.set(Handle::new(Class::Stream, id.0))
}

pub fn destroy(rt: &'static Runtime, stream: Handle) -> Result {
    require_or(![Handle::NULL, LEGACY, PER_THREAD].contains(&stream), Error::InvalidHandle)?;
    rt.destroy_stream(rt.stream(stream)?)
}

pub fn device_get_stream_priority_range(
    rt: &Runtime,
    lowest: Out<i32>,
    highest: Out<i32>,
) -> Result {
    lowest.set_optional(*priorities(rt).end());
    highest.set_optional(*priorities(rt).start());
    Ok(())
}

pub fn get_flags(rt: &'static Runtime, stream: Handle, flags: Out<u32>) -> Result {
    require(!flags.is_null() && (!stream.is_null() || is_per_thread() || rt.abi == Abi::Cuda))?;
    flags.set(rt.made_with(stream)?.flags)
}

pub fn get_priority(rt: &'static Runtime, stream: Handle, priority: Out<i32>) -> Result {
    priority.check().and_then(|()| priority.set(rt.made_with(stream)?.priority))
}

pub fn get_device(rt: &'static Runtime, stream: Handle, device: Out<i32>) -> Result {
    device.check().and(rt.stream(stream)).and_then(|id| device.set(rt.ordinal(id.gpu())))
}

pub fn get_id(rt: &'static Runtime, stream: Handle, id: Out<u64>) -> Result {
    id.set(rt.stream_or(stream, Error::InvalidHandle)?.0)
}

/// In ROCm 5, this and the next also cover the null stream's work, if the stream is a blocking one.
pub fn synchronize(rt: &'static Runtime, stream: Handle) -> Result {
    let wait = if rt.abi == Abi::V5 { Streams::wait_for_turn } else { Streams::synchronize };
    let stream = rt.stream(stream)?;
    if !rt.process.streams().spare_wait(stream)? {
        wait(rt.process.streams(), stream)?;
    }
    rt.trim_pools()
}

pub fn query(rt: &'static Runtime, stream: Handle) -> Result {
    let is_done = if rt.abi == Abi::V5 { Streams::has_turn } else { Streams::is_idle };
    require_or(is_done(rt.process.streams(), rt.stream(stream)?)?, Error::NotReady)
}

pub fn add_callback(
    rt: &'static Runtime,
    stream: Handle,
    callback: Callback,
    data: Ptr,
    flags: u32,
) -> Result {
    let callback = callback.filter(|_| flags == 0).ok_or(Error::InvalidValue)?;
    Ok(rt.process.streams().call_with_outcome(rt.stream(stream)?, move |outcome| {
        callback(stream, outcome.map_or_else(|error| Error::from(error) as Status, |()| 0), data)
    })?)
}

pub fn launch_host_func(
    rt: &'static Runtime,
    stream: Handle,
    function: HostFunction,
    data: Ptr,
) -> Result {
    let call = function.ok_or(Error::InvalidValue)?;
    let stream = rt.stream(stream)?;
    if !rt.process.captures().capture(stream, || Ok(host_work(call, data)))? {
        rt.process.streams().call(stream, move || call(data))?;
    }
    Ok(())
}

/// From the highest to the lowest. A priority is kept for the program to read back.
fn priorities(rt: &Runtime) -> RangeInclusive<i32> {
    if rt.abi == Abi::Cuda { -5..=0 } else { -1..=1 }
}
