//! Whole sessions under virtual time: the shipped state machines, joined in memory to the simulator.

mod integrity;
mod pages;
mod peers;
mod printing;
mod resumption;
mod semantics;
mod shape;
mod speaker;

use evenbeat_core::params::Mode;
use evenbeat_core::wire::Transport;
use evenbeat_sim_session::sim::MODES;

/// Each mode over TCP, and each padded one as datagrams too.
fn modes_and_transports() -> impl Iterator<Item = (Mode, Transport)> {
    let both = |mode| [(mode, Transport::Tcp), (mode, Transport::Datagrams)];
    MODES
        .into_iter()
        .flat_map(both)
        .filter(|&(mode, way)| mode.pads_wire() || way == Transport::Tcp)
}
