//! One session on the server, from its acceptance to its end.

use std::sync::mpsc::Receiver;
use std::time::Instant;

use evenbeat_core::device::{Direction, GpuId};

use evenbeat_core::terms::Terms;
use tracing::{info, warn};

use super::ends::{ServerSink, ServerSource};
use super::{Lease, crew};
use crate::clock::Clock;
use crate::handshake::{Channel, HandshakeError, Line, OPEN_TIME, STEP_TIME, Start, lines};
use crate::link::Link;

/// A session's other connections, as they arrive.
pub(super) type Joins = Receiver<(Line, Channel)>;

/// Logs hold only what the wire shows too: never what the program did, nor whether it faulted.
pub(super) fn run(
    lease: &Lease<'_>,
    mut channel: Channel,
    terms: &Terms,
    first: GpuId,
    joins: Joins,
) -> Result<(), HandshakeError> {
    channel.send(&Ok::<_, String>(lease.id))?;
    let mut wires = Vec::new();
    for expected in lines(terms, first) {
        if wires.is_empty() {
            wires.push(channel.wire(terms, lease.id, expected)?);
            continue;
        }
        let joined = joins.recv_timeout(2 * STEP_TIME).ok().filter(|(line, _)| *line == expected);
        let (_, mut joining) =
            joined.ok_or_else(|| channel.refuse("a connection did not arrive".into()))?;
        joining.send(&Ok::<_, String>(()))?;
        wires.push(joining.wire(terms, lease.id, expected)?);
    }
    drop(joins);

    let commands = lease.gpus.iter().map(|&gpu| (lease.shared.config.worker)(gpu as u32));
    let (children, rings, gpus) =
        crew::start(commands, terms, &wires).map_err(|reason| channel.refuse(reason))?;
    channel.send(&Ok::<_, String>(&gpus))?;
    // The session's other servers may still be opening their GPUs.
    let Start = channel.receive(Instant::now() + OPEN_TIME + STEP_TIME)?;
    let link = Link::new(terms, Clock::starting());
    children.iter().for_each(|child| child.start_clock(link.clock));
    drop(channel);

    let name = lease.gpus.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    info!("GPU {name}: a session has begun in {} mode", terms.mode);
    let ends = wires.into_iter().zip(rings).map(|(wire, (to_worker, from_worker))| {
        let child = &children[wire.gpu.index() - first.index()];
        let source =
            ServerSource::new(terms.flow(wire.connection, Direction::Down), from_worker, child);
        let sink = ServerSink::new(terms.flow(wire.connection, Direction::Up), to_worker);
        (wire, source, sink)
    });
    match link.run(terms, Direction::Down, ends.collect(), |_| {}) {
        Ok(()) => info!("GPU {name}: the session has ended"),
        Err(failure) => warn!("GPU {name}: the session broke off: {failure}"),
    }
    Ok(())
}
