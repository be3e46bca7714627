//! The thread that reads a GPU's sensors, so that the worker's own never waits for one.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::{Builder, Scope};
use std::time::{Duration, Instant};

use evenbeat_core::monitor::{Readings, Sampler};

use crate::clock::Clock;

/// Dropping it ends the thread.
pub(super) struct SensorThread {
    readings: Receiver<Readings>,
    _stop: SyncSender<()>,
}

impl SensorThread {
    pub(super) fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        mut sampler: Sampler,
        clock: Clock,
    ) -> io::Result<Self> {
        let (post, readings) = mpsc::sync_channel(1);
        let (_stop, stopped) = mpsc::sync_channel(0);
        let _ = post.try_send(sampler.readings());
        let until = move |due| {
            clock.instant_before(due, Duration::ZERO).saturating_duration_since(Instant::now())
        };
        Builder::new().name("sensors".into()).spawn_scoped(scope, move || {
            while stopped.recv_timeout(until(sampler.due())) == Err(RecvTimeoutError::Timeout) {
                if sampler.poll(clock.now()) {
                    // The worker is behind only while it loads code.
                    let _ = post.try_send(sampler.readings());
                }
            }
        })?;
        Ok(Self { readings, _stop })
    }

    /// The readings that are to be reported, if new ones have come.
    pub(super) fn take(&self) -> Option<Readings> {
        self.readings.try_recv().ok()
    }
}
