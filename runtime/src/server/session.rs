//! One session on the server, from its acceptance to its end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use evenbeat_core::device::{Direction, GpuId};
use evenbeat_core::terms::Terms;
use evenbeat_ipc::ulimit::blame;
use tracing::{info, warn};

use super::Config;
use super::crew;
use super::door::Porter;
use super::ends::{ServerSink, ServerSource};
use super::roster::Lease;
use crate::clock::Clock;
use crate::cores::Reservation;
use crate::handshake::{Attempt, Channel, HandshakeError, OPEN_TIME, STEP_TIME, Start, lines};
use crate::link::{Duplex, Link, Mended};

/// A client nearby starts within this time of hearing about the GPUs.
const START_TIME: Duration = Duration::from_millis(100);

/// Logs hold only what the wire shows too: never what the program did, nor whether it faulted.
pub(super) fn run(
    config: &Config,
    lease: &Lease<'_>,
    mut porter: Porter,
    mut channel: Channel,
    terms: &Terms,
    first: GpuId,
) -> Result<(), HandshakeError> {
    let door = Arc::clone(&porter.door);
    channel.send(&Ok::<_, String>(door.id))?;
    let wires = porter.gather(&channel, terms, Attempt::FIRST, lines(terms, first));
    let wires = wires.map_err(|error| channel.refuse(blame(error)))?;

    let cores = Reservation::take(terms, Direction::Down, terms.gpus.into());
    let commands = lease.gpus.iter().map(|&gpu| (config.worker)(gpu as u32));
    let (children, rings, gpus) =
        crew::start(commands, terms, &wires).map_err(|reason| channel.refuse(blame(reason)))?;
    let duplexes = wires.into_iter().map(|wire| Duplex::new(terms, Direction::Down, wire));
    let duplexes: Vec<_> = duplexes
        .collect::<Result<_, _>>()
        .map_err(|error| channel.refuse(blame(format_args!("it has {error}"))))?;
    channel.send(&Ok::<_, String>(&gpus))?;
    // A clock that started late, by the time that waking takes, would add that to every wait.
    channel.expect(if terms.schedule.patience().is_zero() { Duration::ZERO } else { START_TIME });
    // The session's other servers may still be opening their GPUs.
    let Start = channel.receive(Instant::now() + OPEN_TIME + STEP_TIME)?;
    let link = door.link.get_or_init(|| Link::new(terms, Clock::starting(), &cores));
    children.iter().for_each(|child| child.start_clock(link.clock));
    lease.begin();
    drop(channel);

    let name = lease.gpus.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let client = door.client.map(|key| key.to_string()).unwrap_or_default();
    info!("GPU {name}: a session has begun in {} mode, for {client}", terms.mode);
    if let Some(why) = cores.shortfall() {
        warn!("GPU {name}: the clock has no cores of its own: {why}");
    }
    let ends = duplexes.iter().zip(rings).map(|(duplex, (to_worker, from_worker))| {
        let (gpu, connection) = duplex.line;
        let child = &children[gpu.index() - first.index()];
        let source = ServerSource::new(terms.flow(connection, Direction::Down), from_worker, child);
        (source, ServerSink::new(terms.flow(connection, Direction::Up), to_worker))
    });
    let ends = ends.collect();
    let outcome = link.run(
        duplexes,
        ends,
        |_| {},
        |cut, duplexes| {
            warn!("GPU {name}: the link is cut: {}", cut.reason);
            let mended = porter.mend(link, terms, cut, duplexes);
            if matches!(mended, Ok(Mended::Resumed)) {
                info!("GPU {name}: the link has resumed");
            }
            mended
        },
    );
    match &outcome {
        Ok(()) => info!("GPU {name}: the session has ended"),
        Err(failure) => warn!("GPU {name}: the session broke off: {failure}"),
    }
    lease.conclude(outcome);
    // A client that has just knocked is turned away, and learns the outcome when it tries again.
    drop(porter);
    Ok(())
}
