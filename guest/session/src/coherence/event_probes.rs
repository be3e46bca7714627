//! A probe's result, and the table that keeps one for each event.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use evenbeat_core::limits::STREAMS;
use evenbeat_core::order::EventId;
use evenbeat_core::program::{Point, StreamId};

use super::download::ListDownload;
use crate::os::lock;

/// A scan that changes nothing, and the download of what it found.
pub(crate) struct Probe {
    pub(super) download: ListDownload,
    /// The writers that come before it.
    pub(super) follows: Vec<Point>,
    /// Set if those are all the writers. Its patches are good only while the version stays the
    /// same.
    pub(super) version: Option<Version>,
    /// Keeps its list from being used again while those patches may be needed.
    pub(super) holder: Option<Arc<()>>,
}

/// Changes with any push, pull, writer, or change of what is shared.
pub(super) type Version = (u64, Option<Point>);

/// New events get probes until a stream has had this many, and the host has asked about none.
const UNUSED_IN_A_ROW: u32 = 8;

#[derive(Default)]
pub(crate) struct EventProbes(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// The probe just before each event, for the events that have had one.
    events: HashMap<EventId, EventProbe>,
    /// Each stream's probes since the host last asked about an event in it.
    unused: HashMap<StreamId, u32>,
}

#[derive(Default)]
struct EventProbe {
    probe: Option<Arc<Probe>>,
    was_used: bool,
}

impl EventProbes {
    /// False for an event whose probe went unused, and for a new one in a stream whose probes do. cuDNN
    /// makes hundreds in a call that only streams wait for, and a probe beside kernels costs a round trip.
    pub(crate) fn is_worth_probing(&self, event: EventId, stream: StreamId) -> bool {
        let table = lock(&self.0);
        let is_asked_about = || table.unused.get(&stream) < Some(&UNUSED_IN_A_ROW);
        table.events.get(&event).map_or_else(is_asked_about, |watched| watched.was_used)
    }

    /// Keeps the probe of an event that has just been recorded at a point.
    pub(crate) fn set(&self, event: EventId, point: Option<Point>, probe: Option<Probe>) {
        let Table { events, unused } = &mut *lock(&self.0);
        if let Some(probe) = &probe {
            // Most of these streams have been destroyed.
            if unused.len() >= STREAMS {
                unused.clear();
            }
            let count = unused.entry(probe.point().stream).or_default();
            *count = count.saturating_add(1);
        }
        let probe = probe.filter(|probe| probe.is_just_before(point));
        if probe.is_some() || events.contains_key(&event) {
            events.entry(event).or_default().probe = probe.map(Arc::new);
        }
    }

    /// The probe of an event that the host has found to have happened at a point.
    pub(crate) fn get_for_use(&self, event: EventId, point: Option<Point>) -> Option<Arc<Probe>> {
        let Table { events, unused } = &mut *lock(&self.0);
        point.and_then(|point| unused.remove(&point.stream));
        let watched = events.get_mut(&event)?;
        watched.was_used = true;
        watched.probe.clone().filter(|probe| probe.is_just_before(point))
    }

    pub(crate) fn forget(&self, event: EventId) {
        lock(&self.0).events.remove(&event);
    }
}

impl Probe {
    pub(crate) fn point(&self) -> Point {
        self.download.point
    }

    /// Whether nothing but an event's own stamp lies between it and that event's point.
    fn is_just_before(&self, event: Option<Point>) -> bool {
        event == Some(Point { count: self.point().count + 1, ..self.point() })
    }
}
