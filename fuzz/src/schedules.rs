//! Schedule files, times and sizes as people write them, and terms as a client sends them.

use std::time::Duration;

use evenbeat_core::client::Client;
use evenbeat_core::device::{DeviceInfo, Direction};
use evenbeat_core::ending::Ending;
use evenbeat_core::schedule::{PRESETS, Schedule, parse_duration, parse_size};
use evenbeat_core::terms::Terms;
use evenbeat_core::{codec, worker};

/// The input is tried as each of them. Terms that pass must be fit to use.
pub fn check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let is_scalar = parse_duration(&text).is_ok() | parse_size(&text).is_ok();
    let terms = match Schedule::from_toml(&text) {
        Ok(schedule) => Some(Terms { schedule, ..Terms::default() }),
        Err(error) => {
            assert!((1..=text.split('\n').count()).contains(&error.line), "{error}");
            codec::decode(input).ok().filter(|terms: &Terms| terms.check().is_ok())
        }
    };
    let Some(terms) = terms else { return is_scalar };
    assert_eq!(terms.check(), Ok(()));
    let mut ending = Ending::new(&terms);
    let end = ending.program_ended(Duration::ZERO);
    for connection in worker::port_connections(&terms) {
        for flow in [Direction::Up, Direction::Down].map(|way| terms.flow(connection, way)) {
            let beat = flow.sends();
            assert!(flow.window > 0 && beat.tick(beat.index_from(end)) >= end);
            assert!(terms.schedule.bytes_per_second(flow.direction).is_normal());
        }
    }
    worker::setup(&terms);
    Client::new(&terms, vec![DeviceInfo::default()]);
    true
}

/// The presets, in both forms.
pub fn seeds() -> Vec<Vec<u8>> {
    let terms = |name| Terms { schedule: Schedule::preset(name).unwrap(), ..Terms::default() };
    let presets =
        PRESETS.iter().flat_map(|&(name, text)| [text.into(), codec::encode(&terms(name))]);
    presets.chain(["2h 30m", "1.5 µs", "1.5GB"].map(Vec::from)).collect()
}
