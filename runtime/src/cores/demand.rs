//! How much CPU the clock of one end needs. It follows from the parameters, and so is public.

use evenbeat_core::device::Direction;
use evenbeat_core::params::{Flow, SessionParams};

use super::shares::PER_CPU;

/// The seconds of CPU for a record and for each of its bytes, fitted to the presets on a Xeon. A
/// sender's record includes the spin before its tick.
const SENDING: (f64, f64) = (55e-6, 0.6e-9);
const RECEIVING: (f64, f64) = (15e-6, 0.33e-9);
/// A clock takes this many CPUs for each that it keeps busy: on any machine, and on a large one.
const HEADROOM: f64 = 1.25;
const AMPLE_HEADROOM: f64 = 2.0;
/// Commands and data can have their ticks together. On one CPU the second record would wait for
/// the first, and so show how fast that CPU is running.
const SIDE_BY_SIDE: usize = 2;
/// Where ticks are short, the receivers are at work then too.
const SIDE_BY_SIDE_WHEN_LOW_LATENCY: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    /// The CPUs that it keeps busy.
    pub(super) load: f64,
    /// The CPUs that it asks of any machine.
    pub(super) needed: usize,
    /// Those that it asks of a large one.
    pub(super) wanted: usize,
    /// The shares that it takes of each.
    pub(super) shares: usize,
}

impl Demand {
    pub(super) fn of(params: &SessionParams, sends: Direction, gpus: usize) -> Self {
        let cost = |flow: Flow| {
            let (record, byte) = if flow.direction == sends { SENDING } else { RECEIVING };
            (record + byte * flow.record_bytes() as f64) / flow.sends().period.as_secs_f64()
        };
        let flows = params.connections().flat_map(|connection| {
            [Direction::Up, Direction::Down].map(|direction| params.flow(connection, direction))
        });
        let load = gpus as f64 * flows.map(cost).sum::<f64>();
        let needed = (load * HEADROOM).ceil() as usize;
        let ample = (load * AMPLE_HEADROOM).ceil() as usize;
        if params.schedule.spin_budget().is_zero() {
            let shares = (load * HEADROOM * PER_CPU as f64 / needed as f64).ceil() as usize;
            Self { load, needed, wanted: ample.max(SIDE_BY_SIDE), shares: shares.min(PER_CPU) }
        } else {
            Self { load, needed, wanted: ample.max(SIDE_BY_SIDE_WHEN_LOW_LATENCY), shares: PER_CPU }
        }
    }

    /// The same, on a number of CPUs that the user has chosen.
    pub(super) fn on(self, cpus: usize) -> Self {
        let shares = if cpus < self.needed { PER_CPU } else { self.shares };
        Self { load: self.load.min(cpus as f64), needed: cpus, wanted: cpus, shares }
    }
}

#[cfg(test)]
mod tests {
    use evenbeat_core::schedule::Schedule;

    use super::*;

    #[test]
    fn each_end_asks_for_more_than_it_was_measured_to_use() {
        for (preset, measured) in [
            ("wan", [0.11, 0.10]),
            ("launch", [0.4, 0.4]),
            ("wait", [1.4, 1.7]),
            ("train", [1.6, 1.5]),
            ("fast", [4.4, 3.0]),
            ("upload", [5.2, 3.1]),
            ("download", [3.1, 5.3]),
        ] {
            let params = SessionParams {
                schedule: Schedule::preset(preset).unwrap(),
                ..SessionParams::default()
            };
            for (sends, used) in [Direction::Up, Direction::Down].into_iter().zip(measured) {
                let Demand { needed, shares, .. } = Demand::of(&params, sends, 1);
                let asked = (needed * shares) as f64 / PER_CPU as f64;
                assert!(used < asked && asked < used + 2.0, "{preset} {sends:?}: {asked}");
            }
        }
    }
}
