//! Streams, and the host functions in them.

use std::cell::Cell;
use std::ptr;

use evenbeat_core::limits::GPUS;
use evenbeat_guest::{Process, StreamId, StreamKind, in_host_function, lock};

use crate::entry::{api, quietly, refuse};
use crate::ffi::{Class, Handle, In, Out, Ptr, require, require_or};
use crate::graph::host_work;
use crate::library::Abi;
use crate::per_thread;
use crate::runtime::{Runtime, current};
use crate::status::{Error, Result, Status};

const LEGACY: Handle = Handle(1);
const PER_THREAD: Handle = Handle(2);
const NON_BLOCKING: u32 = 1;
const HIGHEST_PRIORITY: i32 = -1;
const LOWEST_PRIORITY: i32 = 1;

pub type HostFunction = Option<extern "C" fn(Ptr)>;
pub type Callback = Option<extern "C" fn(Handle, Status, Ptr)>;

/// What a stream was made with.
#[derive(Clone, Copy, Default)]
pub struct Stream {
    flags: u32,
    priority: i32,
}

thread_local! {
    /// For each GPU. The runtime is there to tell a forked child that the stream was its parent's.
static OWN_STREAMS: [Cell<Option<(&'static Runtime, StreamId)>>; GPUS as usize] =
        const { [const { Cell::new(None) }; GPUS as usize] };
    static THREAD_END: ThreadEnd = const { ThreadEnd };

}

impl Runtime {
    /// The stream that a handle names in this thread.
    pub fn stream(&'static self, handle: Handle) -> Result<StreamId> {
        match handle {
            Handle::NULL | LEGACY if !per_thread::is_default() => Ok(StreamId::new(current(), 0)),
            Handle::NULL | LEGACY | PER_THREAD => self.thread_stream(),
            _ => handle
                .number(Class::Stream)
                .map(StreamId)
                .filter(|id| lock(&self.streams).contains_key(id))
                .ok_or(Error::ContextIsDestroyed),
        }
    }

    /// The same, for the calls that give another error for a bad handle.
    pub fn stream_or(&'static self, handle: Handle, error: Error) -> Result<StreamId> {
        self.stream(handle).map_err(|_| error)
    }

    /// As in AMD's runtime, this waits for the stream's work.
    pub fn destroy_stream(&self, id: StreamId) -> Result {
        lock(&self.streams).remove(&id).ok_or(Error::ContextIsDestroyed)?;
        if !in_host_function() && self.process.capture_info(id)?.is_none() {
            self.process.synchronize_stream(id)?;
        }
        Ok(self.process.destroy_stream(id)?)
    }

    fn create_stream(&self, stream: Stream) -> Result<StreamId> {
        let id = self.process.create_stream(
            current(),
            match stream.flags {
                0 => StreamKind::Blocking,
                NON_BLOCKING => StreamKind::NonBlocking,
                _ => return Err(Error::InvalidValue),
            },
        )?;
        lock(&self.streams).insert(id, stream);
        Ok(id)
    }

    fn thread_stream(&'static self) -> Result<StreamId> {
        if let Some((owner, id)) = OWN_STREAMS.with(|own| own[current().index()].get())
            && ptr::eq(owner, self)
            && lock(&self.streams).contains_key(&id)
        {
            return Ok(id);
        }
        let id = self.create_stream(Stream::default())?;
        OWN_STREAMS.with(|own| own[current().index()].set(Some((self, id))));
        // This fails in a thread that is already ending, whose stream then stays.
        let _ = THREAD_END.try_with(|_| ());
        Ok(id)
    }

    fn made_with(&'static self, handle: Handle) -> Result<Stream> {
        let id = self.stream(handle)?;
        Ok(lock(&self.streams).get(&id).copied().unwrap_or_default())
    }

    /// One bit for each compute unit.
    fn all_units(&self) -> impl Iterator<Item = u32> {
        let units = self.process.gpu(current()).compute_units;
        (0..units).step_by(32).map(move |first| u32::MAX >> 32u32.saturating_sub(units - first))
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

#[unsafe(no_mangle)]
extern "C" fn hipStreamCreate(stream: Out<Handle>) -> Status {
    hipStreamCreateWithPriority(stream, 0, 0)
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamCreateWithFlags(stream: Out<Handle>, flags: u32) -> Status {
    hipStreamCreateWithPriority(stream, flags, 0)
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamCreateWithPriority(
    stream: Out<Handle>,
    flags: u32,
    priority: i32,
) -> Status {
    api(|rt| {
        stream.check()?;
        let priority = priority.clamp(HIGHEST_PRIORITY, LOWEST_PRIORITY);
        stream.set(Handle::new(Class::Stream, rt.create_stream(Stream { flags, priority })?.0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipExtStreamCreateWithCUMask(
    stream: Out<Handle>,
    words: u32,
    mask: In<u32>,
) -> Status {
    api(|rt| {
        require_or(!stream.is_null(), Error::InvalidHandle)?;
        require(words > 0)?;
        let mask = mask.array(words as usize)?;
        let chosen = || rt.all_units().zip(mask).map(|(all, word)| all & word);
        // A mask that chooses no unit means all of them.
        if !chosen().eq(rt.all_units()) && chosen().any(|word| word != 0) {
            return Err(refuse("hipExtStreamCreateWithCUMask with only some compute units"));
        }
        stream.set(Handle::new(Class::Stream, rt.create_stream(Stream::default())?.0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipExtStreamGetCUMask(stream: Handle, words: u32, mask: Out<u32>) -> Status {
    api(|rt| {
        require(!mask.is_null() && words as usize >= rt.all_units().count())?;
        rt.stream(stream)?;
        rt.all_units().enumerate().try_for_each(|(index, word)| mask.set_at(index, word))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamDestroy(stream: Handle) -> Status {
    api(|rt| {
        require_or(![Handle::NULL, LEGACY, PER_THREAD].contains(&stream), Error::InvalidHandle)?;
        rt.destroy_stream(rt.stream(stream)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetStreamPriorityRange(lowest: Out<i32>, highest: Out<i32>) -> Status {
    api(|_| {
        lowest.offer(LOWEST_PRIORITY);
        highest.offer(HIGHEST_PRIORITY);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamGetFlags(stream: Handle, flags: Out<u32>) -> Status {
    api(|rt| {
        require(!flags.is_null() && (!stream.is_null() || per_thread::is_default()))?;
        flags.set(rt.made_with(stream)?.flags)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamGetPriority(stream: Handle, priority: Out<i32>) -> Status {
    api(|rt| priority.check().and_then(|()| priority.set(rt.made_with(stream)?.priority)))
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamGetDevice(stream: Handle, device: Out<i32>) -> Status {
    api(|rt| device.check().and(rt.stream(stream)).and_then(|id| device.set(id.gpu().0.into())))
}

#[unsafe(no_mangle)]
extern "C" fn hipGetStreamDeviceId(stream: Handle) -> i32 {
    quietly(|| Runtime::get()?.stream(stream)).map_or(-1, |id| id.gpu().0.into())
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamGetId(stream: Handle, id: Out<u64>) -> Status {
    api(|rt| id.set(rt.stream_or(stream, Error::InvalidHandle)?.0))
}

/// In ROCm 5, this and the next also cover the null stream's work, if the stream is a blocking one.
#[unsafe(no_mangle)]
pub extern "C" fn hipStreamSynchronize(stream: Handle) -> Status {
    api(|rt| {
        let wait = if Abi::get() == Abi::V5 {
            Process::wait_for_turn
        } else {
            Process::synchronize_stream
        };
        wait(&rt.process, rt.stream(stream)?)?;
        rt.trim_pools()
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamQuery(stream: Handle) -> Status {
    api(|rt| {
        let is_done = if Abi::get() == Abi::V5 { Process::has_turn } else { Process::is_idle };
        require_or(is_done(&rt.process, rt.stream(stream)?)?, Error::NotReady)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamAddCallback(
    stream: Handle,
    callback: Callback,
    data: Ptr,
    flags: u32,
) -> Status {
    api(|rt| {
        let callback = callback.filter(|_| flags == 0).ok_or(Error::InvalidValue)?;
        Ok(rt.process.call_with_outcome(rt.stream(stream)?, move |outcome| {
            callback(
                stream,
                outcome.map_or_else(|error| Error::from(error) as Status, |()| 0),
                data,
            )
        })?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipLaunchHostFunc(stream: Handle, function: HostFunction, data: Ptr) -> Status {
    api(|rt| {
        let (call, stream) = (function.ok_or(Error::InvalidValue)?, rt.stream(stream)?);
        if !rt.process.capture(stream, || Ok(host_work(call, data)))? {
            rt.process.call(stream, move || call(data))?;
        }
        Ok(())
    })
}
