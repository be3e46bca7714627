//! One session on the server, from its acceptance to its end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use evenbeat_core::device::{Direction, GpuId};
use evenbeat_core::link::{Outage, Recovery, STEP_TIME};
use evenbeat_core::params::SessionParams;
use tracing::{info, warn};

use super::config::Config;
use super::error::{Refusal, ServeError};
use super::handoff::Handoff;
use super::leases::Lease;
use super::workers::WorkerSet;
use crate::clock::Clock;
use crate::cores::Reservation;
use crate::handshake::{Attempt, OPEN_TIME, Start, TlsChannel, connection_ids};
use crate::link::{ConnectionEnd, Link};

/// A client nearby starts within this time of being told about the GPUs.
const START_TIME: Duration = Duration::from_millis(100);

/// Logs hold only what the wire shows too: never what the program did, nor whether it faulted.
pub(super) fn run(
    config: &Config,
    lease: &Lease<'_>,
    mut handoff: Handoff,
    mut channel: TlsChannel,
    params: &SessionParams,
    first: GpuId,
) -> Result<(), ServeError> {
    let session = Arc::clone(&handoff.session);
    channel.accept(&session.id)?;
    let sockets = handoff
        .gather(&channel, params, Attempt::FIRST, connection_ids(params, first))
        .map_err(|error| Refusal::Connections(error).send(&mut channel))?;

    let cores = Reservation::take(params, Direction::Down, params.gpus.into());
    let command = |gpu: usize| (config.worker)(lease.gpus[gpu] as u32);
    let (workers, rings) = WorkerSet::start(&command, params, &sockets)
        .map_err(|error| Refusal::Worker(error).send(&mut channel))?;
    let connections: Vec<_> = sockets
        .into_iter()
        .map(|socket| ConnectionEnd::new(params, Direction::Down, socket))
        .collect::<Result<_, _>>()
        .map_err(|error| Refusal::NoMemory(error).send(&mut channel))?;
    channel.accept(&workers.gpus)?;
    // The server's clock starts when it reads `Start`. The time that it took to wake for that would
    // be added to every wait, which matters on a low-latency schedule.
    let is_low_latency = !params.schedule.spin_budget().is_zero();
    channel.stay_awake(if is_low_latency { START_TIME } else { Duration::ZERO });
    // The session's other servers may still be opening their GPUs.
    let Start = channel.receive(Instant::now() + OPEN_TIME + STEP_TIME)?;
    let link = session.link.get_or_init(|| Link::new(params, Clock::starting(), &cores));
    let (endpoints, exchange) = workers.begin(link.clock, rings);
    lease.begin();
    drop(channel);

    let name = lease.gpus.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let client = session.client.map(|key| key.to_string()).unwrap_or_default();
    info!("GPU {name}: a session has begun in {} mode, for {client}", params.mode);
    if let Some(why) = cores.shortfall() {
        warn!("GPU {name}: the clock has no cores of its own: {why}");
    }
    std::thread::scope(|scope| {
        let supervise = move || workers.supervise(link.clock, exchange);
        std::thread::Builder::new().name("workers".into()).spawn_scoped(scope, supervise)?;
        let recover = |outage: Outage, connections: &mut [ConnectionEnd]| {
            warn!("GPU {name}: the link is cut: {}", outage.reason);
            let recovery = handoff.recover(link, params, outage, connections);
            if recovery == Ok(Recovery::Resumed) {
                info!("GPU {name}: the link has resumed");
            }
            recovery
        };
        let outcome = link.run(connections, endpoints, |_| {}, recover);
        match &outcome {
            Ok(()) => info!("GPU {name}: the session has ended"),
            Err(failure) => warn!("GPU {name}: the session broke off: {failure}"),
        }
        lease.conclude(outcome);
        // A connection that has just been handed over is closed. Its client learns the outcome when it
        // tries again.
        drop(handoff);
        Ok(())
    })
}
