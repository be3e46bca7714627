//! Decides when a flow counts as silent, or as too slow.

use std::time::Duration;

use super::error::{CutReason, FlowFault, LinkError};
use crate::flow::{Arrival, Receiver};
use crate::keys::Cipher;
use crate::params::Flow;

/// A flow that is this far behind its schedule is too slow for it, and breaks the link.
pub(super) const LAG_LIMIT: Duration = Duration::from_secs(10);
/// A flow that carries nothing for this long, beyond its own period, cuts the link. It is less than
/// [`LAG_LIMIT`], so that a single stall is either caught up with or resumed from.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// The two ends' clocks may differ by one part in this many.
const DRIFT: u32 = 1000;

/// Watches the sending end of a flow, on one connection.
pub struct SendWatchdog(Gaps);

/// Watches the receiving end of a flow, on one connection.
pub struct ReceiveWatchdog {
    gaps: Gaps,
    /// Only the records of a padded flow have a time at which they were due.
    lag_limit: Option<Duration>,
}

/// Measures the time from each record to the next.
struct Gaps {
    latest: Duration,
    longest: Duration,
}

impl SendWatchdog {
    /// For a connection that starts now.
    pub fn new(flow: &Flow, now: Duration) -> Self {
        Self(Gaps::new(flow, now))
    }

    /// How long a write may block.
    pub fn timeout(&self) -> Duration {
        SILENCE_LIMIT
    }

    /// What it means if a write has blocked for that long.
    pub fn on_timeout(&self) -> FlowFault {
        silence()
    }

    /// Call when the record that was due at `due` has been written.
    pub fn on_sent(&mut self, due: Duration, now: Duration) -> Result<(), FlowFault> {
        self.0.on_record(now)?;
        if now > due + LAG_LIMIT { Err(too_slow()) } else { Ok(()) }
    }
}

impl ReceiveWatchdog {
    /// For a connection that starts now.
    pub fn new(flow: &Flow, now: Duration) -> Self {
        Self { gaps: Gaps::new(flow, now), lag_limit: flow.mode.is_padded().then_some(LAG_LIMIT) }
    }

    /// How long to wait for the whole of the next record.
    pub fn timeout(&self) -> Duration {
        self.gaps.longest
    }

    /// What it means if that has not come in time.
    pub fn on_timeout(&self) -> FlowFault {
        silence()
    }

    /// Has the receiver open a record that has just been read, unless it has come too late.
    pub fn on_record<C: Cipher>(
        &mut self,
        receiver: &mut Receiver<C>,
        record: &mut [u8],
        now: Duration,
    ) -> Result<Arrival, FlowFault> {
        self.gaps.on_record(now)?;
        let arrival = receiver.open(record)?;
        // Or a relay could hold the GPU long after its client had gone, by doling out old records.
        let is_stale = |limit| now > arrival.due + arrival.due / DRIFT + limit;
        if self.lag_limit.is_some_and(is_stale) { Err(too_slow()) } else { Ok(arrival) }
    }
}

impl Gaps {
    fn new(flow: &Flow, now: Duration) -> Self {
        Self { latest: now, longest: SILENCE_LIMIT + flow.sends().period }
    }

    /// No timeout fires in a process that is stopped or suspended, and it wakes far behind. This check
    /// comes before the one for lag, so that such a link is resumed, and not taken for a slow one.
    fn on_record(&mut self, now: Duration) -> Result<(), FlowFault> {
        let before = std::mem::replace(&mut self.latest, now);
        if now > before + self.longest { Err(silence()) } else { Ok(()) }
    }
}

fn silence() -> FlowFault {
    FlowFault::Cut(CutReason::Silence(SILENCE_LIMIT))
}

fn too_slow() -> FlowFault {
    FlowFault::Break(LinkError::TooSlow(LAG_LIMIT).into())
}
