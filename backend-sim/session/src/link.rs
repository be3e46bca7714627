//! Both ends of the link to one server, and the network's answer to attempts to resume it.
//!
//! This stands in for the runtime's link thread. The core's [`LinkState`], [`Redial`] and [`ResumeWait`]
//! make every decision. A handshake that succeeds takes no time.

use std::ops::Range;
use std::time::Duration;

use evenbeat_core::device::{Direction, Key};
use evenbeat_core::failure::Failure;
use evenbeat_core::link::{
    AttemptFailure, AttemptStage, CutReason, LinkState, PathFault, Reaction, Redial, RedialStep,
    ResumeWait,
};
use evenbeat_core::params::SessionParams;
use evenbeat_core::rate::Governor;
use evenbeat_core::wire::{Feedback, Path, Route};

use crate::records::Records;
use crate::threads::Surroundings;
use crate::wire::Wire;

pub struct SimLink {
    pub client: LinkEnd,
    pub server: LinkEnd,
    /// One for each path.
    pub up: Vec<Wire>,
    pub down: Vec<Wire>,
    /// What the next handshake finds. Its number of paths must stay.
    pub route: Route,
    /// What an attempt to resume meets.
    pub dial: Dial,
    /// When each attempt began.
    pub attempts: Vec<Duration>,
    /// Times at which it is going to be [cut](crate::sim::SimSession::cut).
    pub planned_cuts: Vec<Range<Duration>>,
    /// When the way opens, and both ends learn that their old connections have closed.
    pub(crate) heals: Option<Duration>,
}

/// What becomes of a new connection to the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dial {
    Open,
    /// The attempt gets as far as this stage, and then times out.
    Hangs(AttemptStage),
    NothingListens,
    /// A server answers that does not know the session.
    Rejects,
    /// The handshake succeeds, but every packet that goes this way is lost.
    LosesPackets(Direction),
}

pub struct LinkEnd {
    pub state: LinkState,
    /// When each outage began for this end, and why.
    pub cuts: Vec<(Duration, CutReason)>,
    /// When this end was done with the link, and why if it was lost.
    pub outcome: Option<(Duration, Result<(), Failure>)>,
    sends: Direction,
    /// One for each path.
    feedback: Vec<Feedback>,
    phase: Phase,
    must_close: bool,
    /// Failures that have yet to be reported.
    pub breaks: Vec<Failure>,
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
    /// `server` keeps the keys of a session's links apart.
    pub fn new(params: &SessionParams, route: Route, server: u8) -> Self {
        assert!(route.fits(params));
        let wires = |direction| {
            let wire = |index| {
                let secret = Key(std::array::from_fn(|at| [server, index][at % 2]));
                Wire::new(Path::new(params, route.paths, index, direction), &route, secret)
            };
            (0..route.paths).map(wire).collect()
        };
        Self {
            client: LinkEnd::new(params, Direction::Up, route.paths),
            server: LinkEnd::new(params, Direction::Down, route.paths),
            up: wires(Direction::Up),
            down: wires(Direction::Down),
            route,
            dial: Dial::Open,
            attempts: Vec::new(),
            planned_cuts: Vec::new(),
            heals: None,
        }
    }

    pub fn wires(&self) -> impl Iterator<Item = &Wire> {
        self.up.iter().chain(&self.down)
    }

    pub fn wires_mut(&mut self) -> impl Iterator<Item = &mut Wire> {
        self.up.iter_mut().chain(&mut self.down)
    }

    /// Lets both ends take all that has arrived.
    pub fn receive(&mut self, now: Duration, records: &mut dyn Records) {
        for (wires, end) in [(&mut self.up, &mut self.server), (&mut self.down, &mut self.client)] {
            for (index, wire) in wires.iter_mut().enumerate() {
                while let Some(outcome) = wire.receive(now, &mut end.surroundings(index, records)) {
                    match outcome {
                        Ok(failure) => end.breaks.extend(failure),
                        Err(fault) => end.on_fault(fault),
                    }
                    if end.sends == Direction::Up {
                        records.on_packet_down(now);
                    }
                }
            }
        }
    }

    /// Lets both ends send all that is due. The governor is the client's.
    pub fn send(&mut self, now: Duration, records: &mut dyn Records, governor: &mut Governor) {
        for (wires, end) in [(&mut self.up, &mut self.client), (&mut self.down, &mut self.server)] {
            for (index, wire) in wires.iter_mut().enumerate() {
                while let Some(outcome) =
                    wire.send(now, &mut end.surroundings(index, records), governor)
                {
                    outcome.unwrap_or_else(|fault| end.on_fault(fault));
                }
            }
        }
    }

    /// When anything next happens on it. A sender without padding looks for content every `idle`. A
    /// server that waits for a client which is done counts only if it is `followed`.
    pub fn next_event(
        &self,
        now: Duration,
        idle: Duration,
        followed: bool,
        records: &mut dyn Records,
    ) -> Option<Duration> {
        let next_cut = self.planned_cuts.iter().map(|cut| cut.start).min();
        let is_alone =
            self.client.outcome.is_some() && matches!(self.server.phase, Phase::Waiting(..));
        let server = self.server.next_wake().filter(|_| followed || !is_alone);
        let on_wires = self.wires().map(|wire| wire.next_event(now, idle, records));
        on_wires.chain([next_cut, self.heals, self.client.next_wake(), server]).flatten().min()
    }

    /// Lets it close or resume, as far as that is due.
    pub fn advance(&mut self, now: Duration) {
        self.client.watch_threads(now, &mut self.up, &mut self.down);
        self.server.watch_threads(now, &mut self.down, &mut self.up);
        self.server.await_client(now);
        while self.redial(now) {}
    }

    /// Takes the client's next step, and says whether one was due.
    fn redial(&mut self, now: Duration) -> bool {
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
                match self.dial {
                    Dial::Open | Dial::LosesPackets(_) => self.reach_server(now),
                    Dial::Hangs(stage) => {
                        *wake = now + redial.timeout(stage, now);
                        *failure = Some(AttemptFailure::Other("it timed out".into()));
                    }
                    Dial::NothingListens => {
                        *failure = Some(AttemptFailure::NothingListens("it was refused".into()));
                    }
                    Dial::Rejects => *failure = Some(AttemptFailure::Rejected("no".into())),
                }
            }
        }
        true
    }

    fn reach_server(&mut self, now: Duration) {
        if self.server.outcome.is_none() {
            let reaction = self.server.state.on_redial();
            self.server.react(reaction);
            self.server.watch_threads(now, &mut self.down, &mut self.up);
        }
        if let Some((_, outcome)) = &self.server.outcome {
            return self.client.finish(now, outcome.clone());
        }
        assert!(matches!(self.server.phase, Phase::Waiting(..)), "the server ignores its client");
        for wire in self.up.iter_mut().chain(&mut self.down) {
            wire.resume(&self.route, now);
            if self.dial == Dial::LosesPackets(wire.path.direction) {
                wire.sever();
            }
        }
        for end in [&mut self.client, &mut self.server] {
            end.state.on_connected();
            end.feedback.fill_with(Feedback::default);
            end.phase = Phase::Carrying;
        }
    }
}

impl LinkEnd {
    fn new(params: &SessionParams, sends: Direction, paths: u8) -> Self {
        Self {
            state: LinkState::new(params, sends),
            feedback: (0..paths).map(|_| Feedback::default()).collect(),
            cuts: Vec::new(),
            outcome: None,
            sends,
            phase: Phase::Carrying,
            must_close: false,
            breaks: Vec::new(),
        }
    }

    fn surroundings<'a>(
        &'a mut self,
        path: usize,
        records: &'a mut dyn Records,
    ) -> Surroundings<'a> {
        Surroundings { feedback: &mut self.feedback[path], link: &mut self.state, records }
    }

    fn on_fault(&mut self, fault: PathFault) {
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
    fn watch_threads(&mut self, now: Duration, outgoing: &mut [Wire], incoming: &mut [Wire]) {
        let must_close = std::mem::take(&mut self.must_close);
        let is_sending = outgoing.iter().any(|wire| wire.sending.is_running());
        let is_receiving = incoming.iter().any(|wire| wire.receiving.is_running());
        if matches!(self.phase, Phase::Carrying) && !is_sending {
            self.phase = Phase::Lingering(now + self.state.linger());
        }
        let closes = match self.phase {
            Phase::Carrying => must_close,
            Phase::Lingering(until) => must_close || now >= until || !is_receiving,
            _ => false,
        };
        if !closes {
            return;
        }
        if is_receiving {
            // Closing the sockets ends a receiver as the other end's closing them would.
            let _ = self.state.on_fault(PathFault::Cut(CutReason::Closed));
        }
        let all_carried = outgoing.iter().all(|wire| wire.sending.sender.has_got_through());
        outgoing.iter_mut().for_each(|wire| wire.close(now));
        incoming.iter_mut().for_each(|wire| wire.receiving.stop());
        match self.state.on_closed(now, all_carried) {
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
