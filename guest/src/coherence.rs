//! Keeps memory that both the host and kernels touch coherent at synchronisation points.
//!
//! Each such buffer has a copy on the GPU, and a *twin* on the host that holds what the two last
//! agreed on. A push sends what the host has changed since, before GPU work that could read it. A
//! pull takes what the GPU has changed, after a wait. So the two sides may write different bytes
//! of one buffer at the same time.
//!
//! Both go through one stream of their own, which orders them, and which waits for none of the
//! program's.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{mem, ptr, slice};

use evenbeat_core::device::{DeviceAddr, Extent, Region};
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::{GpuOp, Op, Point, StreamId};

use crate::address_space::{self, pointer};
use crate::link::Link;
use crate::transfer::{Role, Transfer};
use crate::{Error, lock};

/// The host's memory is compared in blocks of this size.
const BLOCK: usize = 4096;
/// While the GPU may be writing a buffer, this many changed runs are sent exactly.
const EXACT_RUNS: usize = 256;
/// Beyond them, runs closer than this are joined, which rewrites the bytes between.
const NEAR: usize = 64;
/// The same distance while the GPU's copy is known to equal the twin, and joining is harmless.
const FAR: usize = 64 << 10;

pub(crate) struct Coherence {
    link: Arc<Link>,
    /// Spares a program with no such memory the lock.
    used: AtomicBool,
    /// Taken before the link's state, and held through a pull.
    shared: Mutex<Shared>,
}

#[derive(Default)]
struct Shared {
    stream: Option<StreamId>,
    /// The end of that stream.
    last: Option<Point>,
    mirrors: BTreeMap<DeviceAddr, Mirror>,
    /// The last operation in each stream whose writes no pull is sure to have seen.
    writers: BTreeMap<StreamId, u64>,
    /// Such operations that have had their push, and have yet to be given their place.
    entering: usize,
}

/// The shared buffers that an operation on the GPU may write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writes {
    None,
    /// The one at this host address.
    One(DeviceAddr),
    Any,
}

struct Mirror {
    host: Extent,
    on_gpu: DeviceAddr,
    twin: Extent,
    /// Whether the GPU's copy may differ from the twin.
    written: bool,
}

impl Coherence {
    pub(crate) fn new(link: Arc<Link>) -> Self {
        Self { link, used: AtomicBool::new(false), shared: Mutex::default() }
    }

    /// Starts to keep host memory and an unused range of GPU memory the same.
    ///
    /// # Safety
    ///
    /// The host memory stays valid until it is [unshared](Self::unshare).
    pub(crate) unsafe fn share(&self, host: Extent, on_gpu: DeviceAddr) -> Result<(), Error> {
        self.used.store(true, Ordering::Release);
        let Some(mut shared) = self.shared()? else { return Ok(()) };
        let stream = match shared.stream {
            Some(stream) => stream,
            None => self.link.state()?.order.create_stream(StreamKind::NonBlocking)?,
        };
        shared.stream = Some(stream);
        let twin = address_space::map(host.len)?;
        shared.mirrors.insert(host.addr, Mirror { host, on_gpu, twin, written: false });
        let zeros = GpuOp::Fill { to: Region::linear(on_gpu, host.len), pattern: [0; 4] };
        shared.last = Some(self.link.admit(stream)?.append(Op::Gpu(zeros)));
        Ok(())
    }

    pub(crate) fn unshare(&self, host: DeviceAddr) -> Result<(), Error> {
        let Some(mut shared) = self.shared()? else { return Ok(()) };
        let _mirror = shared.mirrors.remove(&host);
        self.link.settle(shared.last.as_slice())
    }

    /// Sends the host's changes, and enqueues an operation that waits for them.
    pub(crate) fn enqueue(
        &self,
        stream: StreamId,
        op: GpuOp,
        writes: Writes,
    ) -> Result<Point, Error> {
        let append = |after: Option<Point>| {
            if let Some(point) = after {
                drop(self.link.order(|order, emit| order.wait(stream, point, emit))?);
            }
            Ok(self.link.admit(stream)?.append(Op::Gpu(op)))
        };
        let Some(mut shared) = self.shared()? else { return append(None) };
        let last = self.push(&mut shared)?;
        if writes == Writes::None {
            drop(shared);
            return append(last);
        }
        for (&host, mirror) in &mut shared.mirrors {
            mirror.written |= [Writes::Any, Writes::One(host)].contains(&writes);
        }
        // A full stream may be waiting for a host function, which needs the lock.
        shared.entering += 1;
        drop(shared);
        let appended = append(last);
        let mut shared = lock(&self.shared);
        shared.entering -= 1;
        if let Ok(point) = appended {
            let count = shared.writers.entry(point.stream).or_default();
            *count = point.count.max(*count);
        }
        appended
    }

    /// Sends the host's changes to kernels that have been launched already, if there are any.
    pub(crate) fn push_to_running(&self) -> Result<(), Error> {
        let Some(mut shared) = self.shared()?.filter(|it| it.has_writers()) else { return Ok(()) };
        self.push(&mut shared).map(drop)
    }

    /// Sends the host's changes, and waits for them to arrive.
    pub(crate) fn flush(&self) -> Result<(), Error> {
        let last = self.shared()?.map(|mut shared| self.push(&mut shared)).transpose()?;
        self.link.settle(last.flatten().as_slice())
    }

    /// Takes the GPU's changes. It costs nothing if no work could have made any.
    pub(crate) fn pull(&self) -> Result<(), Error> {
        let Some(mut shared) = self.shared()?.filter(|it| it.has_writers()) else { return Ok(()) };
        let state = self.link.state()?;
        shared
            .writers
            .retain(|&stream, &mut count| !state.order.is_settled(Point { stream, count }));
        drop(state);
        let unfinished = shared.has_writers();
        let Shared { stream: Some(stream), last, mirrors, .. } = &mut *shared else {
            return Ok(());
        };
        for mirror in mirrors.values_mut().filter(|mirror| mirror.written) {
            mirror.written = unfinished;
            let Mirror { host, on_gpu, twin, .. } = *mirror;
            let (to, from) =
                (Region::linear(host.addr, host.len), Region::linear(on_gpu, host.len));
            // SAFETY: the lock keeps the mirror, and its twin, for this until it has settled.
            let sink = unsafe { Transfer::new(to, Role::Merge(twin.addr)) };
            *last = Some(self.link.admit(*stream)?.download(sink, from));
        }
        self.link.settle(last.as_slice())
    }

    fn push(&self, shared: &mut Shared) -> Result<Option<Point>, Error> {
        let Shared { stream: Some(stream), last, mirrors, .. } = shared else {
            return Ok(None);
        };
        for mirror in mirrors.values_mut() {
            for run in mirror.take_changes() {
                let at = |base: DeviceAddr| {
                    Region::linear(base.offset(run.start as u64), run.len() as u64)
                };
                // SAFETY: the twin lives until `unshare` has seen this settle. A later push may
                // change it first, but then sends those bytes again.
                let source = unsafe { Transfer::new(at(mirror.twin.addr), Role::Source) };
                *last = Some(self.link.admit(*stream)?.upload(at(mirror.on_gpu), source, false));
            }
        }
        Ok(*last)
    }

    fn shared(&self) -> Result<Option<MutexGuard<'_, Shared>>, Error> {
        self.link.socket.get()?;
        Ok(self.used.load(Ordering::Acquire).then(|| lock(&self.shared)))
    }
}

impl Shared {
    fn has_writers(&self) -> bool {
        self.entering > 0 || !self.writers.is_empty()
    }
}

impl Mirror {
    /// Brings the twin up to date, and says where it was not.
    fn take_changes(&mut self) -> Vec<Range<usize>> {
        let mut runs = Runs { all: Vec::new(), gap: if self.written { 0 } else { FAR } };
        let mut copy = [0; BLOCK];
        for start in (0..self.host.len as usize).step_by(BLOCK) {
            let len = BLOCK.min(self.host.len as usize - start);
            let [host, twin] =
                [self.host, self.twin].map(|it| pointer(it.addr).wrapping_add(start));
            // SAFETY: both blocks are valid. The program may be writing its own, so that is only
            // compared and copied; only this thread writes the twin, under the lock.
            unsafe {
                if libc::memcmp(host.cast(), twin.cast(), len) != 0 {
                    ptr::copy_nonoverlapping(host, copy.as_mut_ptr(), len);
                    runs.compare(start, &copy[..len], slice::from_raw_parts(twin, len));
                    ptr::copy_nonoverlapping(copy.as_ptr(), twin, len);
                }
            }
        }
        runs.all
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        // SAFETY: a mirror goes only after its transfers have settled or the session has failed.
        unsafe { address_space::unmap(self.twin) };
    }
}

/// Changed bytes in order, with those at most `gap` apart joined.
struct Runs {
    all: Vec<Range<usize>>,
    gap: usize,
}

impl Runs {
    fn compare(&mut self, start: usize, new: &[u8], old: &[u8]) {
        let mut changed = (0..new.len()).filter(|&at| new[at] != old[at]).map(|at| start + at);
        if self.gap < new.len() {
            changed.for_each(|at| self.add(at..at + 1));
        } else if let Some(first) = changed.next() {
            self.add(first..changed.next_back().unwrap_or(first) + 1);
        }
    }

    fn add(&mut self, run: Range<usize>) {
        match self.all.last_mut() {
            Some(last) if run.start - last.end <= self.gap => last.end = run.end,
            _ => self.all.push(run),
        }
        if self.gap == 0 && self.all.len() > EXACT_RUNS {
            self.gap = NEAR;
            mem::take(&mut self.all).into_iter().for_each(|run| self.add(run));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_other_byte(count: usize) -> Vec<Range<usize>> {
        let mut runs = Runs { all: Vec::new(), gap: 0 };
        runs.compare(0, &[1, 0].repeat(count), &[0, 0].repeat(count));
        runs.all
    }

    #[test]
    fn runs_are_exact_up_to_their_limit() {
        let exact: Vec<_> = (0..EXACT_RUNS).map(|i| 2 * i..2 * i + 1).collect();
        assert_eq!(every_other_byte(EXACT_RUNS), exact);
        let joined = 0..2 * EXACT_RUNS + 1;
        assert_eq!(every_other_byte(EXACT_RUNS + 1), [joined]);
    }
}
