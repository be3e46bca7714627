//! One session on the server, from its acceptance to its end.

use std::sync::mpsc::Receiver;
use std::time::Instant;

use evenbeat_core::device::Direction;
use evenbeat_core::keys::GpuSecrets;
use evenbeat_core::terms::{Connection, Terms};
use tracing::{info, warn};

use super::Lease;
use super::child::Child;
use super::ends::{ServerSink, ServerSource};
use crate::clock::Clock;
use crate::handshake::{Channel, HandshakeError, STEP_TIME, Start};
use crate::link::Link;

/// A session's data connections, as they arrive.
pub(super) type Joins = Receiver<(Connection, Channel)>;

/// Logs hold only what the wire shows too: never what the program did, nor whether it faulted.
pub(super) fn run(
    lease: &Lease<'_>,
    mut channel: Channel,
    terms: &Terms,
    joins: Joins,
) -> Result<(), HandshakeError> {
    channel.send(&Ok::<_, String>(lease.id))?;
    let mut wires = vec![channel.wire(terms, lease.id, Connection::COMMANDS)?];
    for expected in terms.connections().skip(1) {
        let joined = joins
            .recv_timeout(2 * STEP_TIME)
            .ok()
            .filter(|(connection, _)| *connection == expected);
        let (_, mut joining) =
            joined.ok_or_else(|| channel.refuse("a data connection did not arrive".into()))?;
        joining.send(&Ok::<_, String>(()))?;
        wires.push(joining.wire(terms, lease.id, expected)?);
    }
    drop(joins);

    let secrets = wires
        .iter()
        .map(|wire| GpuSecrets { up: wire.up.gpu.clone(), down: wire.down.gpu.clone() });
    let command = (lease.shared.config.worker)(lease.gpu as u32);
    let (child, rings, gpu) =
        Child::start(command, terms, secrets.collect()).map_err(|reason| channel.refuse(reason))?;
    channel.send(&Ok::<_, String>(&gpu))?;
    let Start = channel.receive(Instant::now() + STEP_TIME)?;
    let link = Link::new(terms, Clock::starting());
    child.start_clock(link.clock);
    drop(channel);

    info!("GPU {}: a session has begun in {} mode", lease.gpu, terms.mode);
    let ends = wires.into_iter().zip(rings).map(|(wire, (to_worker, from_worker))| {
        let source =
            ServerSource::new(terms.flow(wire.connection, Direction::Down), from_worker, &child);
        let sink = ServerSink::new(terms.flow(wire.connection, Direction::Up), to_worker);
        (wire, source, sink)
    });
    match link.run(terms, Direction::Down, ends.collect(), |_| {}) {
        Ok(()) => info!("GPU {}: the session has ended", lease.gpu),
        Err(failure) => warn!("GPU {}: the session broke off: {failure}", lease.gpu),
    }
    Ok(())
}
