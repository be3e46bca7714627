//! Events.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use evenbeat_core::device::GpuId;
use evenbeat_core::order::{EventId, StreamKind};
use evenbeat_core::program::{Op, Point, StreamId};
use evenbeat_core::share::{ShareAnswer, ShareId, ShareRequest};

use super::streams::Streams;
use super::waiter::Waiter;
use crate::capture::Captures;
use crate::channel::Channel;
use crate::coherence::{CoherenceSet, EventProbes};
use crate::error::{Error, wrong_answer};
use crate::gpus::Gpus;
use crate::os::lock;
use crate::work::{Action, Work};

/// Makes events, records them in streams, and waits for them.
pub struct Events {
    pub(crate) channel: Arc<Channel>,
    pub(crate) gpus: Arc<Gpus>,
    pub(crate) coherence: Arc<CoherenceSet>,
    pub(crate) waiter: Arc<Waiter>,
    pub(crate) streams: Arc<Streams>,
    pub(crate) captures: Arc<Captures>,
    pub(crate) probes: EventProbes,
    /// Those that other processes may have. The client knows where they are.
    pub(crate) shared: Mutex<HashMap<EventId, ShareId>>,
}

impl Events {
    /// Makes an event.
    pub fn create(&self, timed: bool) -> Result<EventId, Error> {
        Ok(self.channel.state()?.order.create_event(timed)?)
    }

    /// Forgets an event, without waiting.
    pub fn destroy(&self, event: EventId) -> Result<(), Error> {
        self.channel.state()?.order.destroy_event(event)?;
        self.probes.forget(event);
        let name = lock(&self.shared).remove(&event);
        name.map_or(Ok(()), |name| self.channel.share(ShareRequest::CloseEvent(name)).map(drop))
    }

    /// Names an untimed event, so that the session's other processes can [import](Self::import) it.
    /// Any of them may then record it or wait for it.
    pub fn export(&self, event: EventId) -> Result<ShareId, Error> {
        self.check(event)?;
        let mut shared = lock(&self.shared);
        if let Some(&name) = shared.get(&event) {
            return Ok(name);
        }
        let ShareAnswer::Exported(name) = self.channel.share(ShareRequest::ExportEvent)? else {
            return Err(wrong_answer());
        };
        shared.insert(event, name);
        self.publish(name, self.point_of(event)?).map(|()| name)
    }

    /// Gives this process an exported event. It lasts until every process that has it has destroyed
    /// it or gone.
    pub fn import(&self, name: ShareId) -> Result<EventId, Error> {
        let event = self.create(false)?;
        if let Err(error) = self.channel.share(ShareRequest::ImportEvent(name)) {
            return self.destroy(event).and(Err(error));
        }
        lock(&self.shared).insert(event, name);
        Ok(event)
    }

    /// Fails unless the event exists.
    pub fn check(&self, event: EventId) -> Result<(), Error> {
        self.point_of(event).map(drop)
    }

    /// Moves an event to the end of a stream.
    pub fn record(&self, event: EventId, stream: StreamId) -> Result<(), Error> {
        if self.captures.capture_record(event, stream)? {
            return Ok(());
        }
        // A probe would add to the time between timed events.
        let timed = self.channel.state()?.order.event(event)?.timed;
        let is_wanted = !timed && self.probes.is_worth_probing(event, stream);
        let coherence = self.coherence.get(stream.gpu()).filter(|_| is_wanted);
        let probe = coherence.and_then(|coherence| coherence.probe_for_event(stream));
        let state = self.channel.order(|order, emit| order.record(event, stream, emit))?;
        let point = state.order.event(event)?.point;
        drop(state);
        self.probes.set(event, point, probe);
        self.name_of(event)?.map_or(Ok(()), |name| self.publish(name, point))
    }

    /// Holds a stream until the position where an event is now. An event that was never recorded
    /// holds nothing.
    pub fn enqueue_wait(&self, stream: StreamId, event: EventId) -> Result<(), Error> {
        if self.captures.capture_wait(stream, event)? {
            return Ok(());
        }
        if let Some(name) = self.name_of(event)? {
            // Host memory keeps its order only along waits that this process knows the ends of.
            if let Some(own) = self.point_of(event)? {
                self.streams.follow(stream, own)?;
            }
            self.channel.admit(stream)?.append(Op::WaitForShared(name));
            // Another process may move the event as soon as this call has returned.
            return self.channel.share(ShareRequest::Query(name)).map(drop);
        }
        let point = self.point_of(event)?.unwrap_or(Point { stream, count: 0 });
        self.streams.follow(stream, point)
    }

    /// Whether an event is in a stream, or the stream is known to be waiting for it.
    pub fn is_awaited_by(&self, stream: StreamId, event: EventId) -> Result<bool, Error> {
        let Some(point) = self.point_of(event)? else { return Ok(true) };
        Ok(self.channel.state()?.order.follows(stream, point)?)
    }

    /// Waits for an event.
    pub fn synchronize(&self, event: EventId) -> Result<(), Error> {
        self.captures.refuse_event(event)?;
        if let Some(name) = self.name_of(event)? {
            let stream = self.streams.create(GpuId(0), StreamKind::NonBlocking)?;
            let end = self.channel.admit(stream).map(|mut it| it.append(Op::WaitForShared(name)));
            return end.and_then(|end| self.waiter.wait(&[end])).and(self.streams.destroy(stream));
        }
        let point = self.point_of(event)?;
        let current = self.waiter.settle(point.as_slice())?;
        self.pull_for(event, point, current)
    }

    /// Whether an event has happened. True of one never recorded.
    pub fn has_happened(&self, event: EventId) -> Result<bool, Error> {
        self.captures.refuse_event(event)?;
        if let Some(name) = self.name_of(event)? {
            return match self.channel.share(ShareRequest::Query(name))? {
                ShareAnswer::Done => self.coherence.pull().map(|()| true),
                _ => self.coherence.push_to_running().map(|()| false),
            };
        }
        let point = self.point_of(event)?;
        self.waiter.poll(point.as_slice(), || self.pull_for(event, point, None))
    }

    /// Milliseconds from one event to another by the GPU's timer; negative if `stop` came first.
    pub fn elapsed_ms(&self, start: EventId, stop: EventId) -> Result<f64, Error> {
        let state = self.channel.state()?;
        let events = [state.order.event(start)?, state.order.event(stop)?];
        let [Some(gpu), Some(other)] = events.map(|event| Some(event.point?.stream.gpu())) else {
            return Err(Error::Untimed);
        };
        if gpu != other || events.iter().any(|event| !event.timed) {
            return Err(Error::Untimed);
        }
        let [Some(start), Some(stop)] = events.map(|event| event.stamp) else {
            drop(state);
            return self.coherence.push_to_running().and(Err(Error::NotReady));
        };
        Ok(stop.wrapping_sub(start) as i64 as f64 / f64::from(self.gpus.get(gpu).timer_khz))
    }

    /// The work of a graph's node that records an event.
    pub fn record_work(&self, event: EventId) -> Result<Work, Error> {
        self.check(event).map(|()| Work::in_process(Action::Record(event)))
    }

    /// The work of a graph's node that waits for an event.
    pub fn wait_work(&self, event: EventId) -> Result<Work, Error> {
        self.check(event).map(|()| Work::in_process(Action::Wait(event)))
    }

    /// Takes the GPU's changes from before an event, which has happened at `point`. `current` is a
    /// GPU whose changes the host is known to have.
    fn pull_for(
        &self,
        event: EventId,
        point: Option<Point>,
        mut current: Option<GpuId>,
    ) -> Result<(), Error> {
        if let Some(probe) = self.probes.get_for_use(event, point).filter(|_| current.is_none()) {
            let gpu = probe.point().stream.gpu();
            current = self.coherence.of(gpu).agrees_with(&probe)?.then_some(gpu);
        }
        self.coherence.pull_except(current)
    }

    fn name_of(&self, event: EventId) -> Result<Option<ShareId>, Error> {
        self.channel.check_not_forked().map(|()| lock(&self.shared).get(&event).copied())
    }

    fn publish(&self, name: ShareId, point: Option<Point>) -> Result<(), Error> {
        point.map_or(Ok(()), |it| self.channel.share(ShareRequest::Record(name, it)).map(drop))
    }

    fn point_of(&self, event: EventId) -> Result<Option<Point>, Error> {
        Ok(self.channel.state()?.order.event(event)?.point)
    }
}
