//! Processes that share a session: their loads, and the restarts that their faults and kills cause.

mod isolation;
mod loads;
mod preloads;
mod restarts;
mod room;
mod runs;
mod shared_queues;
#[path = "../promises/speaker.rs"]
mod speaker;
mod transfers;
mod zeros;

use evenbeat_backend_sim::SimConfig;
use evenbeat_core::client::{Diagnostic, RunId};
use evenbeat_core::device::GpuId;
use evenbeat_core::length::Length;
use evenbeat_core::params::Mode;
use evenbeat_core::schedule::Schedule;
use evenbeat_sim_session::process::noise;
use evenbeat_sim_session::sim::{RECORD, SimSession, ms, params};

/// Has the present process load its code, and use every lane of every GPU. Nothing may be wrong.
fn work(sim: &mut SimSession) {
    sim.load_probe();
    let expected = sim.flood(4);
    let gpus = GpuId::all(sim.nodes.len());
    let places: Vec<_> =
        gpus.map(|gpu| (sim.stream_on(gpu), sim.allocate_on(gpu, 3 * RECORD))).collect();
    let bytes = noise(sim.now.as_micros() as u64, 3 * RECORD);
    sim.upload(places[0].0, places[0].1, &bytes);
    places.windows(2).for_each(|pair| _ = sim.copy_to_peer(pair[0], pair[1]));
    let (stream, last) = places[places.len() - 1];
    assert!(sim.read(stream, last) == bytes);
    sim.settle_all();
    assert_eq!(sim.check(&expected), 4 * 15_003);
}

fn diagnostics(sim: &mut SimSession) -> Vec<Diagnostic> {
    std::iter::from_fn(|| sim.client.diagnostic(RunId::FIRST)).collect()
}

/// Few ticks and a very slow GPU, since polling kernels are costly to simulate.
fn for_minutes() -> SimSession {
    for_minutes_on(SimConfig::default())
}

fn for_minutes_on(config: SimConfig) -> SimSession {
    let mut params = params(Mode::Encrypted, 1, Length::Ladder);
    let Schedule { commands, up, down, .. } = &mut params.schedule;
    [commands, up, down].into_iter().for_each(|lane| lane.interval = ms(400));
    let config = SimConfig { slowdown: 5000, ..config };
    let mut sim = SimSession::with_gpu(params, &config);
    sim.poll_every(ms(400));
    sim.load_probe();
    sim
}

/// Polling kernels are costly to simulate.
fn with_slow_gpu() -> SimSession {
    let config = SimConfig { slowdown: 10, ..SimConfig::default() };
    let mut sim = SimSession::with_gpu(params(Mode::Encrypted, 1, Length::Ladder), &config);
    sim.load_probe();
    sim
}
