//! The wire on networks that lose, delay, reorder and narrow: what it shows, and what it carries.

mod addresses;
mod ciphertext;
mod leaks;
mod speed;
mod traces;

use std::time::Duration;

use evenbeat_sim_session::link::SimLink;
use evenbeat_sim_session::network::Network;

/// The time and size of each packet, wire by wire.
type Traces = Vec<Vec<(Duration, usize)>>;

const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Gives each wire of a link a network with this round trip and chance of loss.
fn far_away(link: &mut SimLink, round_trip: Duration, loss: f64) {
    for (wire, seed) in link.wires_mut().zip(1..) {
        wire.network = Network::seeded(seed);
        wire.network.delay = round_trip / 2;
        wire.network.loss = loss;
    }
}

fn traces_of(link: &SimLink) -> Traces {
    link.wires().map(|wire| wire.trace()).collect()
}
