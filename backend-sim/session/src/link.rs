//! Both ends of the link to one server, and the network's answer to attempts to resume it.
//!
//! This stands in for the runtime's link thread. The core's [`LinkState`], [`Redial`] and [`ResumeWait`]
//! make every decision. A handshake that succeeds takes no time.

use std::ops::Range;
use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::failure::Failure;
use evenbeat_core::link::{
    AttemptFailure, AttemptStage, CutReason, FlowFault, LinkState, Reaction, Redial, RedialStep,
    ResumeWait,
};
use evenbeat_core::params::SessionParams;
use evenbeat_core::restart::{Generation, GenerationBarrier};

use crate::wire::Wire;

pub struct SimLink {
    pub client: LinkEnd,
    pub server: LinkEnd,
    /// What an attempt to resume meets.
    pub path: Path,
    /// When each attempt began.
    pub attempts: Vec<Duration>,
    /// Times at which it is going to be [cut](crate::sim::SimSession::cut).
    pub planned_cuts: Vec<Range<Duration>>,
    /// When the path opens, and both ends learn that their old connections have closed.
    pub(crate) heals: Option<Duration>,
    /// What the server's flows up have named, and when the workers for that will have started.
    pub(crate) barrier: GenerationBarrier,
    pub(crate) restarts: Option<(Duration, Generation)>,
}

/// What becomes of a new connection to the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Open,
    /// The attempt gets as far as this stage, and then times out.
    Hangs(AttemptStage),
    NothingListens,
    /// A server answers that does not know the session.
    Rejects,
    /// The handshake succeeds, but every record that goes this way is lost.
    LosesRecords(Direction),
}

pub struct LinkEnd {
    pub state: LinkState,
    /// When each outage began for this end, and why.
    pub cuts: Vec<(Duration, CutReason)>,
    /// When this end was done with the link, and why if it was lost.
    pub outcome: Option<(Duration, Result<(), Failure>)>,
    sends: Direction,
    phase: Phase,
    must_close: bool,
    /// Failures that have yet to be reported.
    pub(crate) breaks: Vec<Failure>,
}

/// Each time is that at which the end next acts by itself.
enum Phase {
    Carrying,
    /// The senders have stopped, and the receivers have until then.
    Lingering(Duration),
    /// With the failure that the attempt in hand will have by then.
    Redialling(Duration, Redial, Option<AttemptFailure>),
    Waiting(Duration, ResumeWait),
    Over,
}

impl SimLink {
    pub(crate) fn new(params: &SessionParams) -> Self {
        Self {
            client: LinkEnd::new(params, Direction::Up),
            server: LinkEnd::new(params, Direction::Down),
            path: Path::Open,
            attempts: Vec::new(),
            planned_cuts: Vec::new(),
            heals: None,
            barrier: GenerationBarrier::new(
                usize::from(params.gpus) * params.connections().count(),
            ),
            restarts: None,
        }
    }

    /// When the link next acts by itself. A server that waits for a client which is done counts only if
    /// it is `followed`.
    pub(crate) fn next_event(&self, followed: bool) -> Option<Duration> {
        let next_cut = self.planned_cuts.iter().map(|cut| cut.start).min();
        let is_alone =
            self.client.outcome.is_some() && matches!(self.server.phase, Phase::Waiting(..));
        let server = self.server.next_wake().filter(|_| followed || !is_alone);
        [next_cut, self.heals, self.client.next_wake(), server].into_iter().flatten().min()
    }

    /// Does all that is due, given all of the link's wires.
    pub(crate) fn advance(&mut self, now: Duration, wires: &mut [&mut Wire]) {
        self.client.watch_threads(now, wires);
        self.server.watch_threads(now, wires);
        self.server.await_client(now);
        while self.redial(now, wires) {}
    }

    /// Takes the client's next step, and says whether one was due.
    fn redial(&mut self, now: Duration, wires: &mut [&mut Wire]) -> bool {
        let Phase::Redialling(wake, redial, failure) = &mut self.client.phase else { return false };
        if now < *wake {
            return false;
        }
        let noted = failure.take().map_or(Ok(()), |failure| redial.on_failure(failure, now));
        match noted.and_then(|()| redial.poll(&self.client.state, now)) {
            Err(lost) => self.client.finish(now, Err(lost)),
            Ok(RedialStep::Sleep(time)) => *wake = now + time,
            Ok(RedialStep::Attempt) => {
                self.attempts.push(now);
                match self.path {
                    Path::Open | Path::LosesRecords(_) => self.reach_server(now, wires),
                    Path::Hangs(stage) => {
                        *wake = now + redial.timeout(stage, now);
                        *failure = Some(AttemptFailure::Other("it timed out".into()));
                    }
                    Path::NothingListens => {
                        *failure = Some(AttemptFailure::NothingListens("it was refused".into()));
                    }
                    Path::Rejects => *failure = Some(AttemptFailure::Rejected("no".into())),
                }
            }
        }
        true
    }

    fn reach_server(&mut self, now: Duration, wires: &mut [&mut Wire]) {
        if self.server.outcome.is_none() {
            let reaction = self.server.state.on_redial();
            self.server.react(reaction);
            self.server.watch_threads(now, wires);
        }
        if let Some((_, outcome)) = &self.server.outcome {
            return self.client.finish(now, outcome.clone());
        }
        assert!(matches!(self.server.phase, Phase::Waiting(..)), "the server ignores its client");
        self.server.state.on_end_announced(self.client.state.end_to_announce(now));
        for wire in wires {
            wire.resume(now);
            if self.path == Path::LosesRecords(wire.flow.direction) {
                wire.sever();
            }
        }
        for end in [&mut self.client, &mut self.server] {
            end.state.on_connected();
            end.phase = Phase::Carrying;
        }
    }
}

impl LinkEnd {
    fn new(params: &SessionParams, sends: Direction) -> Self {
        Self {
            state: LinkState::new(params),
            cuts: Vec::new(),
            outcome: None,
            sends,
            phase: Phase::Carrying,
            must_close: false,
            breaks: Vec::new(),
        }
    }

    /// One of this end's threads has stopped early.
    pub(crate) fn on_fault(&mut self, fault: FlowFault) {
        let reaction = self.state.on_fault(fault);
        self.react(reaction);
    }

    fn react(&mut self, reaction: Reaction) {
        match reaction {
            Reaction::Ignore => {}
            Reaction::CloseConnections => self.must_close = true,
            Reaction::Report(failure) => self.breaks.push(failure),
        }
    }

    fn next_wake(&self) -> Option<Duration> {
        match self.phase {
            Phase::Lingering(wake) | Phase::Redialling(wake, ..) | Phase::Waiting(wake, _) => {
                Some(wake)
            }
            Phase::Carrying | Phase::Over => None,
        }
    }

    /// Closes the connections once this end's threads have stopped or must, and asks what follows.
    fn watch_threads(&mut self, now: Duration, wires: &mut [&mut Wire]) {
        let must_close = std::mem::take(&mut self.must_close);
        let outgoing = || wires.iter().filter(|wire| wire.flow.direction == self.sends);
        let incoming = || wires.iter().filter(|wire| wire.flow.direction != self.sends);
        let is_sending = outgoing().any(|wire| wire.sending.is_running());
        if matches!(self.phase, Phase::Carrying) && !is_sending {
            self.phase = Phase::Lingering(now + self.state.linger());
        }
        let closes = match self.phase {
            Phase::Carrying => must_close,
            Phase::Lingering(until) => {
                must_close || now >= until || !incoming().any(|wire| wire.receiving.is_running())
            }
            _ => false,
        };
        if !closes {
            return;
        }
        let all_received = incoming().all(|wire| wire.receiving.receiver.has_received());
        for wire in wires {
            if wire.flow.direction == self.sends { wire.close(now) } else { wire.receiving.stop() }
        }
        match self.state.on_closed(now, all_received) {
            Err(failure) => self.finish(now, Err(failure)),
            Ok(None) => self.finish(now, Ok(())),
            Ok(Some(outage)) => {
                self.cuts.push((now, outage.reason.clone()));
                match self.sends {
                    Direction::Up => {
                        let redial = Redial::new(outage, "its address".into());
                        self.phase = Phase::Redialling(now, redial, None);
                    }
                    Direction::Down => self.listen(now, ResumeWait::new(outage)),
                }
            }
        }
    }

    /// For the server: no attempt has come since it began to listen.
    fn await_client(&mut self, now: Duration) {
        if !matches!(self.phase, Phase::Waiting(wake, _) if wake <= now) {
            return;
        }
        if let Phase::Waiting(_, wait) = std::mem::replace(&mut self.phase, Phase::Over) {
            match wait.on_quiet(&self.state, now) {
                Some(_) => self.finish(now, Ok(())),
                None => self.listen(now, wait),
            }
        }
    }

    fn listen(&mut self, now: Duration, wait: ResumeWait) {
        match wait.poll(&self.state, now) {
            Ok(time) => self.phase = Phase::Waiting(now + time, wait),
            Err(failure) => self.finish(now, Err(failure)),
        }
    }

    fn finish(&mut self, now: Duration, outcome: Result<(), Failure>) {
        self.breaks.extend(outcome.clone().err());
        self.outcome = Some((now, outcome));
        self.phase = Phase::Over;
    }
}
