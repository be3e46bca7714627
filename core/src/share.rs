//! What a process asks of its client in order to share memory and events with the session's others.
//!
//! They have one arena, so shared memory has the same address in each, and no GPU hears of any of this.

use serde::{Deserialize, Serialize};

use crate::device::{Extent, GpuId};
use crate::program::Point;

/// An exported allocation or event. No number is used twice in a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShareId(pub u64);

/// A question about shared memory or a shared event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ShareRequest {
    /// Names an allocation that the process has. It keeps that name for as long as it lasts.
    ExportMemory(GpuId, Extent),
    /// Gives the process that allocation too. It lasts until each that has it has freed it or gone.
    ImportMemory(ShareId),
    /// Makes an event that has happened.
    ExportEvent,
    /// Gives the process that event too.
    ImportEvent(ShareId),
    /// Undoes one of those two.
    CloseEvent(ShareId),
    /// Moves an event to a point, already enqueued, of this process.
    Record(ShareId, Point),
    /// Asks whether an event has happened.
    Query(ShareId),
}

/// The answer to a [`ShareRequest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ShareAnswer {
    /// The name of what was exported.
    Exported(ShareId),
    /// The allocation that was imported.
    Memory(GpuId, Extent),
    /// The request about an event is met. For a query, the event has happened.
    Done,
    /// The event has yet to happen.
    Pending,
    /// No process has such a thing any more, or its contents went in a restart.
    Gone,
    /// The session has [`SHARED_EVENTS`](crate::limits::SHARED_EVENTS).
    Full,
}
