//! One session on the server, from its acceptance to its end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use evenbeat_core::device::{Direction, GpuId};
use evenbeat_core::link::{Outage, Recovery, STEP_TIME};
use evenbeat_core::params::SessionParams;
use evenbeat_core::rate::Governor;
use evenbeat_core::store::{CodeStore, KeepName};
use tracing::{info, warn};

use super::config::Config;
use super::error::{Refusal, ServeError};
use super::handoff::Handoff;
use super::leases::Lease;
use super::process::WorkerProcess;
use super::stores::{Stores, Unlocked};
use super::workers::{Provisions, WorkerSet};
use crate::clock::Clock;
use crate::cores::Reservation;
use crate::handshake::{Attempt, OPEN_TIME, Start, TlsChannel};
use crate::link::{Link, PathEnd};
use crate::store::{Root, SharedWorkspace};

/// A client nearby starts within this time of the server's last answer.
const START_TIME: Duration = Duration::from_millis(100);

/// Logs hold only what the wire shows too: never what the program did, nor whether it faulted.
pub(super) fn run(
    (config, root): (&Config, Option<&Root>),
    lease: &Lease<'_>,
    mut handoff: Handoff,
    mut channel: TlsChannel,
    (params, first, keep): (&SessionParams, GpuId, Option<&KeepName>),
) -> Result<(), ServeError> {
    let session = Arc::clone(&handoff.session);
    let secret = channel.export_session(params, session.id, first)?;
    let stores = root.zip(session.client).map(|(root, client)| Stores { root, client });
    let cores = Reservation::take(params, Direction::Down, 1);
    let command = |gpu: usize| (config.worker)(lease.gpus[gpu] as u32);
    let started = WorkerProcess::start_all((0..params.gpus.into()).map(command))
        .map_err(|error| Refusal::Worker(error).send(&mut channel))?;
    channel.accept(&started.iter().map(|(_, share)| share).collect::<Vec<_>>())?;
    let unlocked = Unlocked::agree(&mut channel, stores, (keep, params.gpus))?;
    let client = channel.receive(Instant::now() + STEP_TIME)?;
    let workspace =
        SharedWorkspace::new().map_err(|error| Refusal::NoMemory(error).send(&mut channel))?;
    let attested = std::mem::take(&mut handoff.attested);
    let provisions =
        Provisions { client, workspace: &workspace, to_keep: unlocked.orders(), attested };
    let (code, started) = std::thread::scope(|scope| {
        let open_code = || unlocked.open_code(&workspace.get());
        let code = std::thread::Builder::new().name("store".into()).spawn_scoped(scope, open_code);
        let started = WorkerSet::start((&command, started), params, first, secret, provisions);
        (code.ok().and_then(|code| code.join().expect("opening a store does not panic")), started)
    });
    let (workers, rings) = started.map_err(|error| Refusal::Worker(error).send(&mut channel))?;
    channel.accept(&workers.gpus)?;
    channel.accept(&workers.longer_tick())?;
    let opened = [code.as_ref().map(CodeStore::summary)].into_iter().chain(workers.kept.clone());
    channel.accept(&unlocked.summaries(opened))?;
    let connected = handoff
        .connect(&mut channel, params, Attempt::FIRST)
        .map_err(|error| Refusal::Connections(error).send(&mut channel))?;
    let paths = PathEnd::all(params, Direction::Down, connected)
        .map_err(|error| Refusal::NoMemory(error).send(&mut channel))?;
    channel.accept(&())?;
    // The server's clock starts when it reads `Start`. The time that it took to wake for that would
    // be added to every wait, which matters on a low-latency schedule.
    let is_low_latency = !params.schedule.spin_budget().is_zero();
    channel.stay_awake(if is_low_latency { START_TIME } else { Duration::ZERO });
    // The session's other servers may still be opening their GPUs.
    let Start = channel.receive(Instant::now() + OPEN_TIME + STEP_TIME)?;
    let clock = Clock::starting();
    let governor = Arc::new(Governor::new(0, params.length).into());
    let link = Link::new(params, (Direction::Down, paths.len()), clock, &cores, governor);
    let link = session.link.get_or_init(|| link);
    let (endpoints, exchange) = workers.begin(clock, rings, &paths);
    lease.begin();
    drop(channel);

    let name = lease.gpus.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let client = session.client.map(|key| key.to_string()).unwrap_or_default();
    info!("GPU {name}: a session has begun in {} mode, for {client}", params.mode);
    if let Some(why) = cores.shortfall() {
        warn!("GPU {name}: the clock has no cores of its own: {why}");
    }
    let outcome = std::thread::scope(|scope| {
        let supervise = move || workers.supervise(link.clock, exchange);
        std::thread::Builder::new().name("workers".into()).spawn_scoped(scope, supervise)?;
        let recover = |outage: Outage, paths: &mut [PathEnd]| {
            warn!("GPU {name}: the link is cut: {}", outage.reason);
            lease.count(|figures| figures.cuts += 1);
            let recovery = handoff.recover(link, params, outage, paths);
            if recovery == Ok(Recovery::Resumed) {
                lease.count(|figures| figures.resumptions += 1);
                info!("GPU {name}: the link has resumed");
            }
            recovery
        };
        let outcome = link.run(paths, endpoints, |_| {}, recover);
        if let Some(damaged @ 1..) = link.status().map(|status| status.damaged) {
            warn!("GPU {name}: {damaged} datagrams failed to verify, and counted as lost");
        }
        match &outcome {
            Ok(()) => info!("GPU {name}: the session has ended"),
            Err(failure) => warn!("GPU {name}: the session broke off: {failure}"),
        }
        lease.conclude(outcome);
        // A connection that has just been handed over is closed. Its client learns the outcome when it
        // tries again.
        drop(handoff);
        if let Some((stores, code)) = stores.zip(code) {
            stores.save_code(code, &workspace.get());
        }
        Ok(())
    });
    if let Some(Stores { root, client }) = stores.filter(|_| keep.is_some()) {
        root.trim(client);
    }
    outcome
}
