//! Sets of streams, one on each GPU, for work that is split among them.

use std::ops::{Deref, Range, RangeBounds};

use bytemuck::Pod;

use super::{Buffer, Error, ErrorKind, Event, Gpu, Stream};

/// One stream on each of some GPUs, at least one. It is a slice of them, and the first is its *main*
/// stream. It owns them, or borrows them from a larger set, which it then cannot outlive:
///
/// ```compile_fail,E0505
/// # use evenbeat_api as evenbeat;
/// # fn run(session: &evenbeat::Session) -> Result<(), evenbeat::Error> {
/// let all = session.streams()?;
/// let some = all.active(100, 64);
/// drop(all);
/// some.wait()
/// # }
/// ```
pub struct StreamSet<'a>(Held<'a>);

enum Held<'a> {
    Owned(Vec<Stream>),
    Borrowed(&'a [Stream]),
}

/// A value for the GPUs of a [`StreamSet`].
pub enum Placed<T> {
    /// One serves all.
    Shared(T),
    /// Each has its own.
    PerGpu(Vec<T>),
}

/// Orders the main stream of a set against the rest, either way and any number of times.
pub struct Barrier<'a> {
    streams: &'a [Stream],
    /// One for each stream.
    events: Vec<Event>,
}

/// Sets of streams that branch off one main stream. It is a slice of them, and may have none.
pub struct StreamPool<'a> {
    main: &'a Stream,
    sets: Vec<StreamSet<'static>>,
}

impl StreamSet<'_> {
    /// The first streams, as many as a job is worth: one for each `threshold` items or part of that.
    pub fn active(&self, items: usize, threshold: usize) -> StreamSet<'_> {
        StreamSet(Held::Borrowed(&self[..items.div_ceil(threshold.max(1)).clamp(1, self.len())]))
    }

    /// New streams on the same GPUs.
    pub fn sibling(&self) -> Result<StreamSet<'static>, Error> {
        StreamSet::on(self.iter().map(Stream::gpu))
    }

    /// Waits until the work so far in all of them is done.
    pub fn wait(&self) -> Result<(), Error> {
        self.iter().try_for_each(Stream::wait)
    }

    /// The items of each stream. The first `items % len` have one more than the others.
    pub fn split(&self, items: usize) -> Vec<Range<usize>> {
        let start = |stream: usize| stream * (items / self.len()) + stream.min(items % self.len());
        (0..self.len()).map(|stream| start(stream)..start(stream + 1)).collect()
    }

    /// Copies each GPU's [share](Self::split) of a buffer to it.
    ///
    /// This, [`broadcast`](Self::broadcast) and [`gather`](Self::gather) are in the order of the main
    /// stream, and each GPU's part is also in the order of its own. None waits.
    pub fn scatter<T: Pod>(&self, from: &Buffer<T>) -> Result<Placed<Buffer<T>>, Error> {
        self.deal(from, self.split(from.len()))
    }

    /// Copies all of a buffer to each GPU.
    pub fn broadcast<T: Pod>(&self, from: &Buffer<T>) -> Result<Placed<Buffer<T>>, Error> {
        self.deal(from, vec![0..from.len(); self.len()])
    }

    /// Copies each GPU's buffer in turn to one that is as long as all of them.
    pub fn gather<T: Pod>(&self, from: &Placed<Buffer<T>>, to: &Buffer<T>) -> Result<(), Error> {
        let parts = match from {
            Placed::Shared(whole) => std::slice::from_ref(whole),
            Placed::PerGpu(parts) if parts.len() == self.len() => parts,
            Placed::PerGpu(_) => {
                return Err(Error::new(ErrorKind::Invalid, "each GPU needs one buffer"));
            }
        };
        to.check(self[0].gpu(), parts.iter().map(Buffer::len).sum())?;
        let barrier = self.barrier()?;
        let mut start = 0;
        barrier.fan_out()?;
        for (stream, part) in self.iter().zip(parts) {
            stream.copy_part((part, 0), (to, start), part.len())?;
            start += part.len();
        }
        barrier.fan_in()
    }

    /// A barrier for these streams.
    pub fn barrier(&self) -> Result<Barrier<'_>, Error> {
        let events =
            self.iter().map(|stream| Event::new(stream.gpu())).collect::<Result<_, _>>()?;
        Ok(Barrier { streams: self, events })
    }

    /// A number of [siblings](Self::sibling), for work that branches off the main stream.
    pub fn pool(&self, sets: usize) -> Result<StreamPool<'_>, Error> {
        Ok(StreamPool {
            main: &self[0],
            sets: (0..sets).map(|_| self.sibling()).collect::<Result<_, _>>()?,
        })
    }

    pub(super) fn on<'a>(gpus: impl Iterator<Item = &'a Gpu>) -> Result<StreamSet<'static>, Error> {
        Ok(StreamSet(Held::Owned(gpus.map(Gpu::stream).collect::<Result<_, _>>()?)))
    }

    fn deal<T: Pod>(
        &self,
        from: &Buffer<T>,
        shares: Vec<Range<usize>>,
    ) -> Result<Placed<Buffer<T>>, Error> {
        let barrier = self.barrier()?;
        barrier.fan_out()?;
        let copy = |(stream, share): (&Stream, Range<usize>)| {
            let part = Buffer::allocate(stream.gpu(), share.len())?;
            stream.copy_part((from, share.start), (&part, 0), share.len()).map(|()| part)
        };
        let parts = self.iter().zip(shares).map(copy).collect::<Result<_, _>>()?;
        barrier.fan_in().map(|()| Placed::PerGpu(parts))
    }
}

impl Deref for StreamSet<'_> {
    type Target = [Stream];

    fn deref(&self) -> &[Stream] {
        match &self.0 {
            Held::Owned(streams) => streams,
            Held::Borrowed(streams) => streams,
        }
    }
}

impl<T> Placed<T> {
    /// The value for the stream at an index. Like indexing, it panics if there is none.
    pub fn on(&self, index: usize) -> &T {
        match self {
            Self::Shared(value) => value,
            Self::PerGpu(values) => &values[index],
        }
    }
}

impl Barrier<'_> {
    /// Holds the other streams until the main stream's work so far is done.
    pub fn fan_out(&self) -> Result<(), Error> {
        self.streams[0].mark(&self.events[0])?;
        self.streams[1..].iter().try_for_each(|stream| stream.follow(&self.events[0]))
    }

    /// Holds the main stream until the other streams' work so far is done.
    pub fn fan_in(&self) -> Result<(), Error> {
        let mut others = self.streams.iter().zip(&self.events).skip(1);
        others.try_for_each(|(stream, event)| {
            stream.mark(event).and_then(|()| self.streams[0].follow(event))
        })
    }
}

impl StreamPool<'_> {
    /// Holds some of the sets, or all with `..`, until the main stream's work so far is done.
    pub fn fork(&self, sets: impl RangeBounds<usize>) -> Result<(), Error> {
        let mut streams = self.streams(sets)?;
        let start = self.main.record()?;
        streams.try_for_each(|stream| stream.follow(&start))
    }

    /// Holds the main stream until the work so far in some of the sets is done.
    pub fn join(&self, sets: impl RangeBounds<usize>) -> Result<(), Error> {
        self.streams(sets)?.try_for_each(|stream| self.main.follow(&stream.record()?))
    }

    fn streams(
        &self,
        sets: impl RangeBounds<usize>,
    ) -> Result<impl Iterator<Item = &Stream>, Error> {
        let chosen = self.sets.get((sets.start_bound().cloned(), sets.end_bound().cloned()));
        let why =
            || Error::new(ErrorKind::Invalid, format!("the pool has {} sets", self.sets.len()));
        Ok(chosen.ok_or_else(why)?.iter().flat_map(|set| set.iter()))
    }
}

impl Deref for StreamPool<'_> {
    type Target = [StreamSet<'static>];

    fn deref(&self) -> &Self::Target {
        &self.sets
    }
}
