//! One session on the server, from its acceptance to its end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use evenbeat_core::device::{Direction, GpuId};
use evenbeat_core::params::SessionParams;
use evenbeat_ipc::ulimit::blame;
use tracing::{info, warn};

use super::Config;
use super::crew::Crew;
use super::door::Porter;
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
    params: &SessionParams,
    first: GpuId,
) -> Result<(), HandshakeError> {
    let door = Arc::clone(&porter.door);
    channel.send(&Ok::<_, String>(door.id))?;
    let wires = porter.gather(&channel, params, Attempt::FIRST, lines(params, first));
    let wires = wires.map_err(|error| channel.refuse(blame(error)))?;

    let cores = Reservation::take(params, Direction::Down, params.gpus.into());
    let command = |gpu: usize| (config.worker)(lease.gpus[gpu] as u32);
    let (crew, rings) =
        Crew::start(&command, params, &wires).map_err(|reason| channel.refuse(blame(reason)))?;
    let duplexes = wires.into_iter().map(|wire| Duplex::new(params, Direction::Down, wire));
    let duplexes: Vec<_> = duplexes
        .collect::<Result<_, _>>()
        .map_err(|error| channel.refuse(blame(format_args!("it has {error}"))))?;
    channel.send(&Ok::<_, String>(&crew.gpus))?;
    // A clock that started late, by the time that waking takes, would add that to every wait.
    channel.expect(if params.schedule.spin_budget().is_zero() {
        Duration::ZERO
    } else {
        START_TIME
    });
    // The session's other servers may still be opening their GPUs.
    let Start = channel.receive(Instant::now() + OPEN_TIME + STEP_TIME)?;
    let link = door.link.get_or_init(|| Link::new(params, Clock::starting(), &cores));
    let (ends, handover) = crew.begin(link.clock, rings);
    lease.begin();
    drop(channel);

    let name = lease.gpus.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let client = door.client.map(|key| key.to_string()).unwrap_or_default();
    info!("GPU {name}: a session has begun in {} mode, for {client}", params.mode);
    if let Some(why) = cores.shortfall() {
        warn!("GPU {name}: the clock has no cores of its own: {why}");
    }
    std::thread::scope(|scope| {
        let tend = move || crew.tend(link.clock, handover);
        std::thread::Builder::new().name("crew".into()).spawn_scoped(scope, tend)?;
        let outcome = link.run(
            duplexes,
            ends,
            |_| {},
            |cut, duplexes| {
                warn!("GPU {name}: the link is cut: {}", cut.reason);
                let mended = porter.mend(link, params, cut, duplexes);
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
    })
}
