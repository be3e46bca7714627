//! Schedule files, times and sizes as people write them, and parameters as a client sends them.

use std::time::Duration;

use evenbeat_core::client::Client;
use evenbeat_core::device::{DeviceInfo, Direction};
use evenbeat_core::link::{LinkState, program_ended};
use evenbeat_core::params::SessionParams;
use evenbeat_core::schedule::{PRESETS, Schedule, parse_duration, parse_size};
use evenbeat_core::wire::{LARGEST_PACKET, Path, Route, Transport};
use evenbeat_core::{codec, worker};

/// The input is tried as each of them. Parameters that pass must be fit to use.
pub fn check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let is_scalar = parse_duration(&text).is_ok() | parse_size(&text).is_ok();
    let params = match Schedule::from_toml(&text) {
        Ok(schedule) => Some(SessionParams { schedule, ..SessionParams::default() }),
        Err(error) => {
            assert!((1..=text.split('\n').count()).contains(&error.line), "{error}");
            codec::decode(input).ok().filter(|params: &SessionParams| params.check().is_ok())
        }
    };
    let Some(params) = params else { return is_scalar };
    assert_eq!(params.check(), Ok(()));
    let end = program_ended(&mut [&mut LinkState::new(&params, Direction::Up)], Duration::ZERO);
    let paths = Route::tcp_paths(&params);
    for direction in [Direction::Up, Direction::Down] {
        for flow in params.ring_connections().map(|connection| params.flow(connection, direction)) {
            assert!(flow.window > 0 && flow.handovers().tick_from(end) >= end);
        }
        for path in (0..paths).map(|index| Path::new(&params, paths, index, direction)) {
            assert!(path.ticks.tick_from(end) >= end && path.lead < path.ticks.period);
            assert!(path.largest_packet(Transport::Tcp) <= LARGEST_PACKET);
        }
    }
    worker::setup(&params);
    Client::new(&params, vec![DeviceInfo::default()]);
    true
}

/// The presets, in both forms.
pub fn seeds() -> Vec<Vec<u8>> {
    let params = |name| SessionParams {
        schedule: Schedule::preset(name).unwrap(),
        ..SessionParams::default()
    };
    let presets =
        PRESETS.iter().flat_map(|&(name, text)| [text.into(), codec::encode(&params(name))]);
    presets.chain(["2h 30m", "1.5 µs", "1.5GB"].map(Vec::from)).collect()
}
