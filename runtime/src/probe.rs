//! Measures the link between a client and a server as a session's handshake would, with no session and
//! no GPU.

use std::time::Duration;

use evenbeat_core::link::STEP_TIME;
use evenbeat_core::rate::Rates;
use evenbeat_core::wire::Transport;

use crate::client::Remote;
use crate::datagram::Port;
use crate::handshake::route::{self, Goal};
use crate::handshake::{ClientKeys, HandshakeError, Hello, Offer, TlsChannel};
use crate::identity::SecretKey;
use crate::net::dial;
use crate::server::GpuSummary;

/// What a client has found out about a server.
#[derive(Clone, Debug)]
pub struct Findings {
    /// The GPUs that it offers.
    pub gpus: Vec<GpuSummary>,
    /// The CPUs that it may use.
    pub cpus: usize,
    /// `None` if it has a session, whose link a measurement would disturb.
    pub link: Option<LinkFindings>,
}

/// What the link to it carries.
#[derive(Clone, Copy, Debug)]
pub struct LinkFindings {
    /// On an idle link.
    pub round_trip: Duration,
    /// How a session's packets would travel.
    pub transport: Transport,
    /// Up and down at once, on one path, and at most the ceiling that was tried.
    pub rates: Rates,
}

/// Tries the link up to a ceiling. It takes some ten round trips, and a few tenths of a second.
pub fn measure(
    server: &Remote,
    key: &SecretKey,
    ceiling: Rates,
) -> Result<Findings, HandshakeError> {
    let keys = ClientKeys { key: key.clone(), server: server.key };
    let mut channel =
        keys.greet(dial(server.addresses.iter().copied())?, &Hello::Probe, STEP_TIME)?;
    let Offer { gpus, cpus, is_free } = channel.answer(STEP_TIME)?;
    let link = is_free.then(|| {
        let secret = channel.export_probe()?;
        let goal = Goal { ceiling, is_padded: true, tcp_paths: 1, allows_datagrams: true };
        let (routed, round_trip) = route::find(&mut channel, &secret, goal)?;
        let transport = routed.route.transport;
        let most = ceiling.map(|rate| transport.limit(rate));
        let [up, down] = routed.route.measured;
        let rates = Rates { up: up.unwrap_or(most.up), down: down.unwrap_or(most.down) };
        Ok::<_, HandshakeError>(LinkFindings { round_trip, transport, rates })
    });
    Ok(Findings { gpus, cpus: cpus.into(), link: link.transpose()? })
}

pub(crate) fn answer(
    mut channel: TlsChannel,
    offer: &Offer,
    port: Option<&Port>,
) -> Result<(), HandshakeError> {
    channel.accept(offer)?;
    if offer.is_free {
        let secret = channel.export_probe()?;
        route::answer(&mut channel, &secret, port)?;
    }
    Ok(())
}
