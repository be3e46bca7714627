//! The sealed store: what crosses the wire only once, what observers see of it, and what a host that
//! tampers with it can do.

mod code;
mod format;
mod harm;
mod keep;
mod remembered;
mod shape;

use evenbeat_core::length::Length;
use evenbeat_core::params::{EPOCH_BYTES, Mode, SessionParams};
use evenbeat_sim_session::process::{PROBE, noise};
use evenbeat_sim_session::sim::{SimSession, ms, params};

const MIB: u64 = 1 << 20;
/// Two whole pieces, and a short one whose size is not aligned.
const TENSOR: u64 = 2 * (256 << 10) + 1001;

/// With records that carry a few megabytes in little time.
fn quick(mode: Mode) -> SessionParams {
    let mut params = params(mode, 1, Length::Fixed(ms(250)));
    params.schedule.commands.record = 4 << 10;
    params.schedule.up.record = 32 << 10;
    params.schedule.down.record = 32 << 10;
    SessionParams { epoch_bytes: EPOCH_BYTES, ..params }
}

fn encrypted() -> SessionParams {
    quick(Mode::Encrypted)
}

/// Code that differs with the seed, and loads as the probe does.
fn code(seed: u64) -> &'static [u8] {
    [PROBE, &noise(seed, 16)].concat().leak()
}

/// Uploads a tensor to new memory, and checks what the GPU then has.
fn place(sim: &mut SimSession, seed: u64, len: u64) {
    let stream = sim.stream();
    let region = sim.allocate(len);
    let bytes = noise(seed, len);
    sim.upload(stream, region, &bytes);
    assert!(sim.read(stream, region) == bytes, "tensor {seed} is wrong");
}

/// Loads the code with this seed, and places the tensor.
fn model(sim: &mut SimSession, seed: u64) {
    sim.load(code(seed)).unwrap();
    place(sim, seed, TENSOR);
}

/// The bytes of code and of data that have crossed the wire.
fn sent(sim: &SimSession) -> (u64, u64) {
    let transfers = sim.client.transfers();
    assert_eq!((transfers.code.left, transfers.up.left), (0, 0));
    (transfers.code.done, transfers.up.done)
}

/// What [`model`] sends if the stores have none of it.
fn all() -> (u64, u64) {
    (code(0).len() as u64, TENSOR)
}
