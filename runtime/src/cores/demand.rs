//! How much CPU the clock of one end needs. It follows from the parameters, and so is public.

use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::params::SessionParams;
use evenbeat_core::rate::Rate;
use evenbeat_core::wire::{Path, Route, Transport};

use super::shares::PER_CPU;

/// The seconds of CPU for a tick, for a byte over TCP and for a byte in datagrams, fitted on a Xeon. A
/// sender's tick includes the spin before it.
const SENDING: [f64; 3] = [60e-6, 0.6e-9, 2e-9];
const RECEIVING: [f64; 3] = [15e-6, 0.35e-9, 1.6e-9];
/// Above this rate, a session takes TCP wherever datagrams are too much for its machines.
const DATAGRAMS: Rate = Rate::megabits(1000);
/// A clock takes this many CPUs for each that it keeps busy: on any machine, and on a large one.
const HEADROOM: f64 = 1.25;
const AMPLE_HEADROOM: f64 = 2.0;
/// On one CPU a sender could find its receiver at work.
const SIDE_BY_SIDE: usize = 2;
/// With ticks this short, another clock's spin would take much of each. So a clock shares no CPU.
const TOO_SHORT_TO_SHARE: Duration = Duration::from_micros(250);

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
    pub(super) fn of(params: &SessionParams, sends: Direction, links: usize) -> Self {
        let load = links as f64 * load_of_link(params, sends);
        let needed = (load * HEADROOM).ceil() as usize;
        let wanted = ((load * AMPLE_HEADROOM).ceil() as usize).max(SIDE_BY_SIDE);
        let shares = match params.schedule.commands.interval > TOO_SHORT_TO_SHARE {
            true => (load * HEADROOM * PER_CPU as f64 / needed as f64).ceil() as usize,
            false => PER_CPU,
        };
        Self { load, needed, wanted, shares: shares.min(PER_CPU) }
    }

    /// The same, on a number of CPUs that the user has chosen.
    pub(super) fn on(self, cpus: usize) -> Self {
        let shares = if cpus < self.needed { PER_CPU } else { self.shares };
        Self { load: self.load.min(cpus as f64), needed: cpus, wanted: cpus, shares }
    }
}

/// The CPUs that the clock of the end that `sends` one way needs for some links, with its headroom.
pub(crate) fn clock_load(params: &SessionParams, sends: Direction, links: usize) -> f64 {
    Demand::of(params, sends, links).load * HEADROOM
}

fn load_of_link(params: &SessionParams, sends: Direction) -> f64 {
    let paths = Route::tcp_paths(params);
    let ceiling = params.ceiling();
    let is_datagrams = ceiling.up.max(ceiling.down) <= DATAGRAMS;
    let cost = |path: Path| {
        let [tick, tcp, datagrams] = if path.direction == sends { SENDING } else { RECEIVING };
        let bytes = path.ceiling(Transport::Tcp).0 as f64 / 8.0;
        tick / path.ticks.period.as_secs_f64() + bytes * if is_datagrams { datagrams } else { tcp }
    };
    let both = |index| [sends, sends.opposite()].map(|way| Path::new(params, paths, index, way));
    (0..paths).flat_map(both).map(cost).sum()
}
