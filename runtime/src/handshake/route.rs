//! Finds out how packets can travel to a server, and how fast, each time that a link is connected.
//!
//! The client leads. It proves its UDP address if it can, has trains of packets sent both ways at once,
//! and names the [`Route`] that it has chosen. None of that depends on the program.

use std::time::{Duration, Instant};

use evenbeat_core::device::Direction;
use evenbeat_core::link::STEP_TIME;
use evenbeat_core::params::SessionParams;
use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::wire::{
    DATAGRAM_BYTES, DATAGRAM_CEILING, Finding, PathSecret, Route, Survey, Transport,
};

use super::channel::TlsChannel;
use super::error::{HandshakeError, HandshakeFault};
use super::messages::{Estimate, Proof, RouteStep};
use super::trains::Trains;
use crate::datagram::{Datagrams, Port};

/// A client knocks this often, for this long and four round trips more, before it takes UDP to be blocked.
const KNOCK_EVERY: Duration = Duration::from_millis(100);
const KNOCK_TIME: Duration = Duration::from_secs(1);
/// How long a server waits for a response that was sent just before the question about it.
const PROOF_TIME: Duration = Duration::from_millis(100);
/// The most steps that a server takes.
const MOST_STEPS: usize = 128;
/// TCP is tried beside datagrams only under a ceiling above the first, on a link that carries the second.
const TCP_CEILING: Rate = Rate::megabits(1000);
const TCP_LINK: Rate = Rate::megabits(200);
const NEAR: Duration = Duration::from_millis(20);

/// What a client is looking for.
#[derive(Clone, Copy)]
pub(crate) struct Goal {
    pub(crate) ceiling: Rates,
    /// Without padding there is no rate to find, and the route is TCP.
    pub(crate) is_padded: bool,
    pub(crate) tcp_paths: u8,
    pub(crate) allows_datagrams: bool,
}

/// A route, with its socket if it is one of datagrams.
pub(crate) struct Routed {
    pub(crate) route: Route,
    pub(crate) datagrams: Option<Datagrams>,
}

/// What each direction of one transport was found to carry, where that is less than the ceiling.
type Measured = [Option<Rate>; 2];

impl Goal {
    /// For a new session, or for one that resumes and must keep its number of paths.
    pub(crate) fn of(params: &SessionParams, paths: Option<u8>) -> Self {
        Self {
            ceiling: params.ceiling(),
            is_padded: params.mode.pads_wire(),
            tcp_paths: paths.unwrap_or(Route::tcp_paths(params)),
            allows_datagrams: params.mode.pads_wire() && paths.is_none_or(|paths| paths == 1),
        }
    }

    /// The rates, up and down together, that a route would start at.
    fn total(&self, transport: Transport, measured: Measured) -> u64 {
        let ceilings = [self.ceiling.up, self.ceiling.down].map(|rate| transport.limit(rate));
        measured.into_iter().zip(ceilings).map(|(rate, ceiling)| rate.unwrap_or(ceiling).0).sum()
    }
}

/// The client's side. It also returns the round trip.
pub(crate) fn find(
    channel: &mut TlsChannel,
    secret: &PathSecret,
    goal: Goal,
) -> Result<(Routed, Duration), HandshakeError> {
    let asked = Instant::now();
    channel.send(&RouteStep::Begin)?;
    let has_port = channel.answer::<Proof>(STEP_TIME)? != Proof::NoPort;
    let round_trip = asked.elapsed();
    let mut trains = Trains::new(secret, Direction::Up);
    let mut best = None;
    if has_port
        && goal.allows_datagrams
        && let Ok(socket) = Datagrams::to_server(channel.socket().peer_addr()?, secret)
        && knock(channel, &socket, &mut trains, KNOCK_TIME + 4 * round_trip)?
    {
        let sizes = [Transport::Datagrams, Transport::SmallDatagrams];
        for transport in sizes.into_iter().skip((!socket.fits(DATAGRAM_BYTES)).into()) {
            if let Some(measured) =
                survey(channel, Some(&socket), &mut trains, transport, goal.ceiling)?
            {
                best = Some((Route { transport, paths: 1, measured }, socket));
                break;
            }
        }
    }
    let routed = match best {
        Some((route, socket)) if !is_tcp_worth_trying(&goal, &route) => {
            Routed { route, datagrams: Some(socket) }
        }
        best => {
            let tcp = over_tcp(channel, &mut trains, &goal)?;
            let total = |route: &Route| goal.total(route.transport, route.measured);
            // TCP's trains are over before it is up to speed. So where datagrams have met their own limit,
            // it is given the benefit of the doubt, unless the link is so long that loss would cripple it.
            let is_too_fast = goal.ceiling.up.max(goal.ceiling.down) > DATAGRAM_CEILING;
            let is_better = |route: &Route| {
                let is_outgrown = is_too_fast && route.measured == [None; 2] && round_trip < NEAR;
                total(route) >= total(&tcp) && !is_outgrown
            };
            match best.filter(|(route, _)| is_better(route)) {
                Some((route, socket)) => Routed { route, datagrams: Some(socket) },
                None => Routed { route: tcp, datagrams: None },
            }
        }
    };
    channel.send(&RouteStep::Choose(routed.route))?;
    Ok((routed, round_trip))
}

/// The server's side.
pub(crate) fn answer(
    channel: &mut TlsChannel,
    secret: &PathSecret,
    port: Option<&Port>,
) -> Result<Routed, HandshakeError> {
    let local = channel.socket().local_addr()?;
    let claim = port.map(|port| port.claim(local, secret));
    let mut socket = None;
    let mut trains = Trains::new(secret, Direction::Down);
    for _ in 0..MOST_STEPS {
        match channel.receive(Instant::now() + STEP_TIME)? {
            RouteStep::Begin => {
                channel.accept(&claim.as_ref().map_or(Proof::NoPort, |_| Proof::Awaited))?
            }
            RouteStep::AskForProof => {
                socket = claim.as_ref().and_then(|claim| claim.socket(PROOF_TIME));
                channel.accept(&socket.as_ref().map_or(Proof::Awaited, |_| Proof::Given))?;
            }
            RouteStep::Trains(transport, [up, down]) => {
                let socket = socket.as_ref().filter(|_| transport != Transport::Tcp);
                let has_socket = socket.is_some() || transport == Transport::Tcp;
                if !(has_socket && up.is_sound(transport) && down.is_sound(transport)) {
                    break;
                }
                let rate = trains.exchange(channel.socket(), socket, transport, down, up)?;
                channel.accept(&Estimate::from(rate))?;
            }
            RouteStep::Choose(route) => {
                let datagrams = socket.filter(|_| route.transport != Transport::Tcp);
                if datagrams.is_none() && route.transport != Transport::Tcp {
                    break;
                }
                return Ok(Routed { route, datagrams });
            }
        }
    }
    Err(HandshakeFault::BadRoute.into())
}

/// Sends datagrams until the server has challenged their address and taken the response. Says whether
/// it has.
fn knock(
    channel: &mut TlsChannel,
    socket: &Datagrams,
    trains: &mut Trains,
    time: Duration,
) -> Result<bool, HandshakeError> {
    let deadline = Instant::now() + time;
    socket.socket().set_read_timeout(Some(KNOCK_EVERY))?;
    let mut room = [0; DATAGRAM_BYTES];
    while Instant::now() < deadline {
        let _ = socket.send(&trains.knock());
        match socket.socket().recv(&mut room) {
            Ok(len) if socket.take_proof(&room[..len]) => {
                channel.send(&RouteStep::AskForProof)?;
                if channel.answer::<Proof>(STEP_TIME)? == Proof::Given {
                    return Ok(true);
                }
            }
            // Nothing listens there, as at the near end of a tunnel.
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => break,
            _ => {}
        }
    }
    Ok(false)
}

fn is_tcp_worth_trying(goal: &Goal, datagrams: &Route) -> bool {
    let ceilings = [goal.ceiling.up, goal.ceiling.down];
    let is_fast = |(ceiling, measured): (Rate, Option<Rate>)| {
        ceiling > TCP_CEILING && measured.is_none_or(|rate| rate >= TCP_LINK)
    };
    ceilings.into_iter().zip(datagrams.measured).any(is_fast)
}

fn over_tcp(
    channel: &mut TlsChannel,
    trains: &mut Trains,
    goal: &Goal,
) -> Result<Route, HandshakeError> {
    let mut measured = [None; 2];
    if goal.is_padded {
        // One connection is measured, against its own share of the ceiling.
        let share = goal.ceiling.map(|rate| Rate(rate.0 / u64::from(goal.tcp_paths)).bounded());
        measured = survey(channel, None, trains, Transport::Tcp, share)?.unwrap_or_default();
    }
    Ok(Route { transport: Transport::Tcp, paths: goal.tcp_paths, measured })
}

/// Measures one transport, unless it is blocked one way or the other.
fn survey(
    channel: &mut TlsChannel,
    socket: Option<&Datagrams>,
    trains: &mut Trains,
    transport: Transport,
    ceiling: Rates,
) -> Result<Option<Measured>, HandshakeError> {
    let mut surveys = [ceiling.up, ceiling.down].map(|rate| Survey::new(transport, rate));
    loop {
        let [up, down] = surveys.each_ref().map(Survey::train);
        if up.packets == 0 && down.packets == 0 {
            break;
        }
        channel.send(&RouteStep::Trains(transport, [up, down]))?;
        surveys[1].on_estimate(trains.exchange(channel.socket(), socket, transport, up, down)?);
        surveys[0].on_estimate(channel.answer::<Estimate>(2 * STEP_TIME)?.into());
    }
    let [up, down] = surveys.map(|survey| match survey.finding() {
        Finding::Blocked => None,
        Finding::Limited(rate) => Some(Some(rate)),
        Finding::Clear => Some(None),
    });
    Ok(up.zip(down).map(Into::into))
}
