//! Decides when each record of a flow is sent, and when the work on it starts.
//!
//! In a padded mode the answer follows from the flow's ticks alone. The pacer is never told what a
//! record holds, so the program has no way to move one.

use std::time::Duration;

use crate::params::{Flow, Mode, TickSchedule};

/// The last part of the wait for a tick is a spin of up to this long. A core wakes from sleep sooner
/// when its neighbours are busy, and that would show the program's load.
const FINAL_SPIN: Duration = Duration::from_micros(100);
/// A sender wakes at least this long before its tick, so that waking late does not delay its work.
const LEAST_AWAKE: Duration = Duration::from_micros(60);
/// A record that is sealed whole gets this many times the usual lead.
const WRAPPED_LEADS: u32 = 3;
/// A flow that resumes leaves this long before its first tick, for its thread to start and finish a
/// record. If that record were late, its time would show whether it repeats lost content.
const RESUME_DELAY: Duration = Duration::from_millis(25);

/// Without padding: an empty record is sent after this much silence, so that the other end notices a
/// dead link or a dropped record.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// Without padding: how often an idle sender looks for something to say, such as the session's end.
const IDLE_POLL: Duration = Duration::from_millis(20);
/// Without padding: how often a sender whose window is full looks for a receipt.
const RECEIPT_POLL: Duration = Duration::from_millis(1);

/// What the driver of a [`Sender`](super::Sender) must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendStep {
    /// Wait until there is content, but for at most this long, and poll again.
    AwaitContent(Duration),
    /// Sleep for this long, and poll again.
    Sleep(Duration),
    /// Fill, seal and send one record at these times, and poll again.
    Send(RecordTimes),
    /// The last record has been sent.
    Finished,
}

/// The times of the work on one record.
///
/// All but `due` count back from `due`, since the first record is started before the session is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordTimes {
    /// When it is to be sent, from the session's start.
    pub due: Duration,
    /// Whether `due` is a tick of a padded flow, so that any lateness is worth measuring.
    pub is_fixed: bool,
    /// The wait before it is filled and sealed.
    pub before_seal: Wait,
    /// If its content cannot be had this long before `due`, it is cover.
    pub content_cutoff: Duration,
    /// The wait before it is sent.
    pub before_send: Wait,
}

/// A sleep and then a spin. Each ends this long before a record is due, or at once if that is past.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// The end of the sleep.
    pub sleep_until: Duration,
    /// The end of the spin.
    pub spin_until: Duration,
}

/// What the next record can hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Supply {
    /// New content, if there is any.
    Open,
    /// Content that was lost.
    Repeat,
    /// None, until a receipt has come.
    WindowFull,
}

/// What gives a record its time. It is chosen once, from the mode.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cadence {
    /// Every tick has a record.
    EveryTick,
    /// A record waits for the next tick, and a tick with nothing to say has none.
    NextTick,
    /// A record leaves as soon as there is something to say.
    Immediate,
}

pub(super) struct Pacer {
    cadence: Cadence,
    ticks: TickSchedule,
    lead: Duration,
    stage_budget: Duration,
    /// The index of the next record's tick.
    tick: u64,
    /// When the latest record was due.
    latest: Duration,
    /// Whether the driver has already been told to wait for the next record's content.
    has_waited: bool,
    pub(super) is_finished: bool,
}

impl Pacer {
    pub(super) fn new(flow: &Flow) -> Self {
        let cadence = match flow.mode {
            Mode::Managed | Mode::Encrypted => Cadence::EveryTick,
            Mode::Batched if flow.carries_commands() => Cadence::NextTick,
            Mode::Batched | Mode::Baseline => Cadence::Immediate,
        };
        Self {
            cadence,
            ticks: flow.sends(),
            lead: flow.lead(),
            stage_budget: flow.stage_budget(),
            tick: 0,
            latest: Duration::ZERO,
            has_waited: false,
            is_finished: false,
        }
    }

    pub(super) fn poll(&mut self, now: Duration, supply: Supply, is_wrapped: bool) -> SendStep {
        if self.is_finished {
            return SendStep::Finished;
        }
        if !std::mem::take(&mut self.has_waited)
            && let Some(wait) = self.wait_for_content(supply)
        {
            self.has_waited = true;
            return wait;
        }
        SendStep::Send(self.times(self.due(now), is_wrapped))
    }

    /// Whether a record that is due then must be sent even if it has nothing to say.
    pub(super) fn needs_record(&self, due: Duration) -> bool {
        self.cadence == Cadence::EveryTick || due >= self.latest + HEARTBEAT
    }

    /// Spends the next tick on a record, and returns its index.
    pub(super) fn take_tick(&mut self, due: Duration, is_last: bool) -> u64 {
        self.latest = due;
        self.is_finished = is_last;
        self.tick += 1;
        self.tick - 1
    }

    /// Goes on after a cut. The ticks that were missed are never sent.
    pub(super) fn resume(&mut self, now: Duration) {
        self.tick = self.tick.max(self.ticks.index_from(now + RESUME_DELAY));
        self.has_waited = false;
        self.is_finished = false;
    }

    fn wait_for_content(&self, supply: Supply) -> Option<SendStep> {
        match (self.cadence, supply) {
            (Cadence::EveryTick, _) | (_, Supply::Repeat) => None,
            (_, Supply::Open) => Some(SendStep::AwaitContent(IDLE_POLL)),
            (_, Supply::WindowFull) => Some(SendStep::Sleep(RECEIPT_POLL)),
        }
    }

    /// When the next record is sent. A padded flow that is behind leaves no tick out: it catches up.
    fn due(&self, now: Duration) -> Duration {
        match self.cadence {
            Cadence::EveryTick => self.ticks.tick(self.tick),
            Cadence::NextTick => self.ticks.tick_from(now.max(self.latest + self.ticks.period)),
            Cadence::Immediate => now,
        }
    }

    fn times(&self, due: Duration, is_wrapped: bool) -> RecordTimes {
        let lead = if is_wrapped { self.lead * WRAPPED_LEADS } else { self.lead };
        // With a lead this short there is no time to sleep again once the record is sealed.
        let spin = if lead <= LEAST_AWAKE { lead } else { FINAL_SPIN.min(self.stage_budget / 2) };
        RecordTimes {
            due,
            is_fixed: self.cadence == Cadence::EveryTick,
            before_seal: Wait { sleep_until: lead.max(LEAST_AWAKE), spin_until: lead },
            content_cutoff: lead - lead.min(self.stage_budget) / 2,
            before_send: Wait { sleep_until: spin, spin_until: Duration::ZERO },
        }
    }
}
