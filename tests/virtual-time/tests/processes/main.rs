//! Processes that share a session: their loads, and the restarts that their faults and kills cause.

mod loads;
mod restarts;

use evenbeat_core::client::News;
use evenbeat_core::device::GpuId;
use evenbeat_sim_session::process::noise;
use evenbeat_sim_session::world::{RECORD, World};

/// Has the present process load its code, and use every lane of every GPU. Nothing may be wrong.
fn work(world: &mut World) {
    world.load_probe();
    let expected = world.flood(4);
    let gpus = GpuId::all(world.sites.len());
    let places: Vec<_> =
        gpus.map(|gpu| (world.stream_on(gpu), world.allocate_on(gpu, 3 * RECORD))).collect();
    let bytes = noise(world.now.as_micros() as u64, 3 * RECORD);
    world.upload(places[0].0, places[0].1, &bytes);
    places.windows(2).for_each(|pair| _ = world.carry(pair[0], pair[1]));
    let (stream, last) = places[places.len() - 1];
    assert!(world.read(stream, last) == bytes);
    world.settle_all();
    assert_eq!(world.check(&expected), 4 * 15_003);
}

fn news(world: &mut World) -> Vec<News> {
    std::iter::from_fn(|| world.client.news()).collect()
}
