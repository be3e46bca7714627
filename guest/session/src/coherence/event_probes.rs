//! A probe's result, and the table that keeps one for each event.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use evenbeat_core::order::EventId;
use evenbeat_core::program::Point;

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

/// The probe just before each event, for the events that have had one.
#[derive(Default)]
pub(crate) struct EventProbes(Mutex<HashMap<EventId, EventProbe>>);

#[derive(Default)]
struct EventProbe {
    probe: Option<Arc<Probe>>,
    was_used: bool,
}

impl EventProbes {
    /// False for an event whose probe went unused. cuDNN records many that only streams wait for,
    /// and each probe takes submissions in a batch.
    pub(crate) fn is_worth_probing(&self, event: EventId) -> bool {
        lock(&self.0).get(&event).is_none_or(|watched| watched.was_used)
    }

    /// Keeps the probe of an event that has just been recorded at a point.
    pub(crate) fn set(&self, event: EventId, point: Option<Point>, probe: Option<Probe>) {
        let probe = probe.filter(|probe| probe.is_just_before(point));
        let mut all = lock(&self.0);
        if probe.is_some() || all.contains_key(&event) {
            all.entry(event).or_default().probe = probe.map(Arc::new);
        }
    }

    /// The probe of an event that the host has found to have happened at a point.
    pub(crate) fn get_for_use(&self, event: EventId, point: Option<Point>) -> Option<Arc<Probe>> {
        let mut all = lock(&self.0);
        let watched = all.get_mut(&event)?;
        watched.was_used = true;
        watched.probe.clone().filter(|probe| probe.is_just_before(point))
    }

    pub(crate) fn forget(&self, event: EventId) {
        lock(&self.0).remove(&event);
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
