//! Exchanges changes while kernels run, so that either side may poll for the other's writes.
//!
//! A thread goes round the shared memory for as long as the GPU may have changes. It rests three
//! times as long as it works, and holds no lock while it waits for the GPU.

use std::sync::{Arc, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

use evenbeat_core::device::{DeviceAddr, Region};
use evenbeat_core::program::Point;

use super::{Coherence, Shared};
use crate::address_space::address;
use crate::changes::{Changes, Look};
use crate::transfer::{Role, Transfer};
use crate::{Error, lock, thread};

/// A program that synchronises more often than this is left alone.
const QUIET: Duration = Duration::from_millis(50);
const REST_FACTOR: u32 = 3;
const LEAST_REST: Duration = Duration::from_millis(5);
/// A step that something else held up must not stop the exchange for long.
const LONGEST_REST: Duration = Duration::from_secs(2);
/// The most that one step downloads, and so the most that the program's own pull can wait behind.
const STEP_BYTES: u64 = 256 << 10;
const STEP_PIECES: usize = 16;

/// A pull or the end of a buffer has made what was found stale, or the session has failed.
struct Overtaken;

impl From<Error> for Overtaken {
    fn from(_: Error) -> Self {
        Self
    }
}

/// Part of a buffer, on its way from the GPU.
struct Piece {
    buffer: DeviceAddr,
    on_gpu: DeviceAddr,
    /// The twin as it was when the download took its place among the pushes.
    old: Vec<u8>,
    new: Vec<u8>,
}

struct Exchange<'a> {
    coherence: &'a Coherence,
    epoch: u64,
    /// What its last step has earned. It comes before the next, so that no news waits for it.
    rest: Duration,
}

impl Coherence {
    /// Starts the thread if it is needed. If none can be had, the next launch tries again.
    pub(super) fn start_exchange(self: &Arc<Self>, shared: &mut Shared) {
        if !shared.exchanging && shared.is_written() {
            let this = self.clone();
            shared.exchanging = thread::spawn(c"evenbeat-share", move || this.exchange()).is_ok();
        }
    }

    fn exchange(&self) {
        loop {
            let mut shared = lock(&self.shared);
            shared.exchanging = shared.is_written() && self.link.state().is_ok();
            if !shared.exchanging {
                return;
            }
            let mut exchange = Exchange { coherence: self, epoch: shared.epoch, rest: QUIET };
            drop(shared);
            while exchange.push().and_then(|()| exchange.pull()).is_ok() {}
        }
    }
}

impl<'a> Exchange<'a> {
    fn push(&mut self) -> Result<(), Overtaken> {
        let (mut shared, start) = self.begin_step()?;
        let last = self.coherence.push(&mut shared)?;
        drop(shared);
        self.end_step(last, start)
    }

    fn pull(&mut self) -> Result<(), Overtaken> {
        let shared = self.shared()?;
        let state = self.coherence.link.state()?;
        let settled = |(&stream, &count)| state.order.is_settled(Point { stream, count });
        let finished = shared.entering == 0 && shared.writers.iter().all(settled);
        let before = (shared.writers.clone(), shared.last);
        drop((state, shared));

        let changes = match finished {
            true => Changes::at_rest(self.look()?),
            false => Changes::gather(|| self.look())?,
        };
        let mut shared = self.shared()?;
        for (buffer, patch) in changes.iter() {
            shared.mirrors.get_mut(buffer).ok_or(Overtaken)?.take_from_gpu(patch);
        }
        if finished
            && shared.entering == 0
            && (&shared.writers, shared.last) == (&before.0, before.1)
        {
            shared.writers.clear();
            shared.mirrors.values_mut().for_each(|mirror| mirror.written = false);
            shared.epoch += 1;
        }
        Ok(())
    }

    /// What the GPU has changed.
    fn look(&mut self) -> Result<Look, Overtaken> {
        let (mut look, mut next) = (Look::default(), Some(DeviceAddr(0)));
        while let Some(from) = next {
            let (shared, start) = self.begin_step()?;
            let mut pieces;
            (pieces, next) = pieces_from(&shared, from);
            let mut last = shared.last;
            for piece in &mut pieces {
                let (stream, len) = (last.ok_or(Overtaken)?.stream, piece.new.len() as u64);
                let to = Region::linear(address(piece.new.as_mut_ptr()), len);
                // SAFETY: the piece is kept until this has settled or the session has failed.
                let sink = unsafe { Transfer::new(to, Role::Sink(None)) };
                let from = Region::linear(piece.on_gpu, len);
                last = Some(self.coherence.link.admit(stream)?.download(sink, from));
            }
            drop(shared);
            self.end_step(last, start)?;
            pieces.iter().for_each(|it| look.compare(it.buffer, it.on_gpu, &it.new, &it.old));
        }
        Ok(look)
    }

    fn begin_step(&mut self) -> Result<(MutexGuard<'a, Shared>, Instant), Overtaken> {
        sleep(self.rest);
        Ok((self.shared()?, Instant::now()))
    }

    fn end_step(&mut self, last: Option<Point>, start: Instant) -> Result<(), Overtaken> {
        self.coherence.link.settle(last.as_slice())?;
        self.rest = (start.elapsed() * REST_FACTOR).clamp(LEAST_REST, LONGEST_REST);
        Ok(())
    }

    fn shared(&self) -> Result<MutexGuard<'a, Shared>, Overtaken> {
        Some(lock(&self.coherence.shared)).filter(|it| it.epoch == self.epoch).ok_or(Overtaken)
    }
}

/// One step's pieces from a host address on, and where the next step starts.
fn pieces_from(shared: &Shared, from: DeviceAddr) -> (Vec<Piece>, Option<DeviceAddr>) {
    let first = shared.mirrors.range(..=from).next_back().map_or(from, |(&buffer, _)| buffer);
    let (mut pieces, mut room) = (Vec::new(), STEP_BYTES);
    for (&buffer, mirror) in shared.mirrors.range(first..).filter(|(_, mirror)| mirror.written) {
        let start = from.0.saturating_sub(buffer.0).min(mirror.host.len);
        // No word is split, so that none is seen half changed.
        let most = (buffer.0 + start + room) / 8 * 8;
        let end = most.saturating_sub(buffer.0).clamp(start, mirror.host.len);
        if end > start {
            let old = mirror.twin()[start as usize..end as usize].to_vec();
            let new = vec![0; old.len()];
            pieces.push(Piece { buffer, on_gpu: mirror.on_gpu.offset(start), old, new });
            room -= end - start;
        }
        if end < mirror.host.len || pieces.len() == STEP_PIECES {
            return (pieces, Some(buffer.offset(end)));
        }
    }
    (pieces, None)
}
