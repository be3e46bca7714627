//! Waiting for the GPU, and polling it. Both are synchronisation points for shared memory.

use std::sync::Arc;

use evenbeat_core::device::GpuId;
use evenbeat_core::program::{Point, Request};

use crate::channel::Channel;
use crate::coherence::CoherenceSet;
use crate::error::Error;

/// Waits for points in streams.
pub(crate) struct Waiter {
    pub(crate) channel: Arc<Channel>,
    pub(crate) coherence: Arc<CoherenceSet>,
}

impl Waiter {
    /// Waits for some points. Shared memory is made coherent before and after.
    pub(crate) fn wait(&self, points: &[Point]) -> Result<(), Error> {
        let current = self.settle(points)?;
        self.coherence.pull_except(current)
    }

    /// A wait without its pull. If the wait brought one GPU's changes along, it gives that GPU.
    pub(crate) fn settle(&self, points: &[Point]) -> Result<Option<GpuId>, Error> {
        let Some(gpu) = points.first().map(|point| point.stream.gpu()) else {
            return self.channel.check().map(|()| None);
        };
        self.coherence.iter().try_for_each(|gpu| gpu.end_holds())?;
        self.coherence.push_to_running()?;
        self.count_wait(points)?;
        if points.iter().any(|point| point.stream.gpu() != gpu) {
            return self.channel.settle(points).map(|()| None);
        }
        Ok(self.coherence.of(gpu).settle_with_changes(points)?.then_some(gpu))
    }

    /// Whether some points have been reached. If so, `pull` takes the GPU's changes.
    pub(crate) fn poll(
        &self,
        points: &[Point],
        pull: impl FnOnce() -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let state = self.channel.state()?;
        let done = points.iter().all(|&point| state.order.looks_done(point));
        drop(state);
        if done {
            pull()?;
        } else {
            // The work may be waiting for something that the host has written.
            self.coherence.push_to_running()?;
        }
        Ok(done)
    }

    /// Has the client count a wait, for its advice to the user. A wait with more work behind it
    /// leaves the GPU busy, so it costs nothing and is not counted.
    fn count_wait(&self, points: &[Point]) -> Result<(), Error> {
        let state = self.channel.state()?;
        if let Some(end) = points.iter().find(|&&point| state.order.is_unsettled_end(point)) {
            self.channel.send(&Request::Waiting(end.stream.gpu()));
        }
        Ok(())
    }
}
