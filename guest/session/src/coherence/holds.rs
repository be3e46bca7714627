//! Holds launches back until a thorough push covers them.
//!
//! Only such a push finds what another process has written, and it costs by what is mapped. So most
//! launches of a busy process make none. They wait at a *hold* in the client instead, which the next
//! one releases: that of a later launch, of a wait, or of this module's thread once one is due.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, TryLockError, Weak};
use std::time::{Duration, Instant};

use evenbeat_core::failure::Failure;
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::{Point, StreamId};

use super::state::{Coherence, SyncState};
use crate::error::Error;
use crate::host::Look;
use crate::os::{lock, thread};

/// The time between attempts to take the lock of a push.
const RETRY: Duration = Duration::from_micros(100);
/// A kernel may be polling for a launch that does not follow it, and a large push waits for kernels to
/// end. So this many such launches are spared a hold, each time that the GPU has been idle.
const MOST_SPARED: u32 = 16;

#[derive(Default)]
pub(super) struct Holds {
    spared: u32,
    /// Their stream, and the way to their thread.
    started: Option<(StreamId, Sender<Hold>)>,
    /// The one that no push has released yet.
    open: Option<(Point, SyncSender<Option<Point>>)>,
}

struct Hold {
    point: Point,
    due: Instant,
    /// Brings the end of the push that releases it, if that sent anything.
    pushed: Receiver<Option<Point>>,
}

impl Holds {
    pub(super) fn stream(&self) -> Option<StreamId> {
        self.started.as_ref().map(|&(stream, _)| stream)
    }

    /// Call it after a thorough push.
    pub(super) fn release(&mut self, pushed: Option<Point>) {
        self.open.take().into_iter().for_each(|(_, release)| _ = release.send(pushed));
    }
}

impl Coherence {
    /// Whether a stream's next launch may be held. On an idle GPU it would only start later.
    pub(super) fn may_hold(&self, sync: &mut SyncState, stream: StreamId) -> Result<bool, Error> {
        if !sync.may_have_changes() {
            sync.holds.spared = 0;
            return Ok(false);
        }
        if sync.holds.spared == MOST_SPARED {
            return Ok(true);
        }
        let order = &self.channel.state()?.order;
        let is_ahead = |it| order.is_settled(it) || order.follows(stream, it) == Ok(true);
        let is_last = sync.enqueuing == 0 && sync.writers().all(is_ahead);
        sync.holds.spared += u32::from(!is_last);
        Ok(is_last)
    }

    /// Lets held launches go now, since the program is about to wait.
    pub(crate) fn end_holds(&self) -> Result<(), Error> {
        let held = self.lock_if_used()?.filter(|it| it.holds.open.is_some());
        held.map_or(Ok(()), |mut sync| self.push(&mut sync, Look::Thorough).map(drop))
    }

    /// A point by which the GPU has all that anybody has written so far.
    pub(super) fn hold(self: &Arc<Self>, sync: &mut SyncState) -> Result<Option<Point>, Error> {
        if let Some((point, _)) = sync.holds.open {
            return Ok(Some(point));
        }
        if sync.holds.started.is_none() {
            sync.holds.started = self.start_holds();
        }
        let Some((stream, thread)) = &sync.holds.started else {
            return self.push(sync, Look::Thorough).map(|_| None);
        };
        // The stream has room soon, since the holds ahead are released and need no lock.
        let point = self.channel.admit(*stream)?.hold();
        let (release, pushed) = sync_channel(1);
        let _ = thread.send(Hold { point, due: lock(&self.host.tracker).due(), pushed });
        sync.holds.open = Some((point, release));
        Ok(Some(point))
    }

    fn start_holds(self: &Arc<Self>) -> Option<(StreamId, Sender<Hold>)> {
        let (sender, holds) = channel();
        let this = Arc::downgrade(self);
        // One thread serves them all, since the page faults of a new one would bring on a scan.
        thread::spawn(c"evenbeat-hold", move || serve(&this, &holds)).ok()?;
        let mut state = self.channel.state().ok()?;
        Some((state.order.create_stream(self.gpu, StreamKind::NonBlocking).ok()?, sender))
    }

    fn pass(&self, Hold { point, due, pushed }: Hold) -> Result<(), Error> {
        let mut patience = due.saturating_duration_since(Instant::now());
        let end = loop {
            match pushed.recv_timeout(std::mem::replace(&mut patience, RETRY)) {
                Ok(end) => break end,
                Err(RecvTimeoutError::Timeout) => self.push_for(point)?,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        };
        self.channel.settle(end.as_slice())?;
        self.channel.release(point)
    }

    /// It must not wait for the lock, whose owner may be waiting for room behind this hold.
    fn push_for(&self, hold: Point) -> Result<(), Error> {
        let mut sync = match self.sync.try_lock() {
            Ok(sync) => sync,
            Err(TryLockError::Poisoned(sync)) => sync.into_inner(),
            Err(TryLockError::WouldBlock) => return Ok(()),
        };
        if sync.holds.open.as_ref().is_some_and(|&(open, _)| open == hold) {
            self.push(&mut sync, Look::Thorough)?;
        }
        Ok(())
    }
}

fn serve(coherence: &Weak<Coherence>, holds: &Receiver<Hold>) {
    for hold in holds {
        let Some(this) = coherence.upgrade() else { return };
        if let Err(error) = this.pass(hold) {
            let why = format!("the host's writes could not be sent ahead of a launch: {error}");
            this.channel.fail(Failure::HostMemory(why));
            return;
        }
    }
}
