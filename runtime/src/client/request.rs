//! Turns what a user asks for into a session's parameters, given the machines at both ends.

use std::str::FromStr;
use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::params::SessionParams;
use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::schedule::{
    DEFAULT_CEILING, LOCAL_CEILING, Schedule, Tempo, UnitError, parse_rates,
};
use evenbeat_core::store::KeepName;

use crate::cores::{clock_cpus, clock_load};

/// `Speed::Max` stops here. One worker's thread cannot feed a GPU much faster.
const MAX_CEILING: Rate = Rate::megabits(25_000);
/// With fewer CPUs, a server has none to spare for a worker that never sleeps.
const QUICK_SERVER_CPUS: usize = 4;
const QUICK_CLIENT_CPUS: usize = 2;

/// What a client asks for.
#[derive(Clone, Debug, Default)]
pub struct SessionRequest {
    /// Its schedule and rates count only with [`Speed::Scheduled`].
    pub params: SessionParams,
    /// Where the schedule and the rates come from.
    pub speed: Speed,
    /// The length of the opening phase, in place of the schedule's.
    pub opening: Option<Duration>,
    /// Whether the server runs on the client's own cores.
    pub is_local: bool,
    /// The name under which the servers are to keep large uploads.
    pub keep: Option<KeepName>,
    /// How long to wait in the queues of servers that are busy. With zero it joins none.
    pub wait: Duration,
}

/// The ceiling of a session's rate. One that either machine cannot keep is lowered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Speed {
    /// [`DEFAULT_CEILING`], or with a local server on real GPUs what the free cores carry, up to [`LOCAL_CEILING`].
    #[default]
    Default,
    /// These rates, for all servers together.
    Rates(Rates),
    /// What the machines can keep.
    Max,
    /// That of the parameters.
    Scheduled,
}

/// What a client knows of the machines of a session.
#[derive(Clone, Copy, Debug)]
pub struct Machines {
    /// The CPUs that the client may use.
    pub client_cpus: usize,
    /// The fewest that any server may.
    pub server_cpus: usize,
    /// How many servers there are.
    pub servers: usize,
    /// Whether any of their GPUs is the simulator.
    pub is_simulated: bool,
}

impl FromStr for Speed {
    type Err = UnitError;

    /// Reads `max`, or what [`parse_rates`] does.
    fn from_str(text: &str) -> Result<Self, UnitError> {
        match text.trim().eq_ignore_ascii_case("max") {
            true => Ok(Self::Max),
            false => parse_rates(text).map(Self::Rates),
        }
    }
}

impl From<SessionParams> for SessionRequest {
    fn from(params: SessionParams) -> Self {
        Self { params, speed: Speed::Scheduled, ..Self::default() }
    }
}

impl SessionRequest {
    /// The ceiling for each server, before the machines' limits.
    pub fn ceiling(&self, machines: &Machines) -> Rates {
        let whole = match self.speed {
            Speed::Scheduled => return self.params.ceiling(),
            Speed::Rates(rates) => rates,
            Speed::Max => Rates::both(MAX_CEILING),
            Speed::Default if self.is_local && !machines.is_simulated => Rates::both(LOCAL_CEILING),
            Speed::Default => Rates::both(DEFAULT_CEILING),
        };
        whole.map(|rate| Rate(rate.0 / machines.servers as u64).bounded())
    }

    /// The parameters with the highest ceiling that the machines can keep. Any machine is taken to keep
    /// the default.
    pub fn settle(&self, machines: &Machines) -> SessionParams {
        let is_quick =
            machines.server_cpus >= QUICK_SERVER_CPUS && machines.client_cpus >= QUICK_CLIENT_CPUS;
        let tempo = if is_quick { Tempo::Quick } else { Tempo::Slow };
        let mut rates = self.ceiling(machines);
        let params_at = |rates, tempo| {
            let mut params = SessionParams { rates: Some(rates), ..self.params.clone() };
            if self.speed != Speed::Scheduled {
                params.schedule = Schedule::derive(rates, tempo);
            }
            params.schedule.opening = self.opening.unwrap_or(params.schedule.opening);
            params
        };
        let near = Tempo::for_near_link(self.params.mode, rates).map(|it| params_at(rates, it));
        if let Some(params) = near.filter(|params| is_quick && self.is_kept(params, machines)) {
            return params;
        }
        loop {
            let params = params_at(rates, tempo);
            let most = Rate(rates.up.max(rates.down).0 * 9 / 10).max(DEFAULT_CEILING);
            let lower = rates.least(Rates::both(most));
            if lower == rates || !params.mode.pads_wire() || self.is_kept(&params, machines) {
                return params;
            }
            rates = lower;
        }
    }

    fn is_kept(&self, params: &SessionParams, machines: &Machines) -> bool {
        let client = clock_load(params, Direction::Up, machines.servers);
        let server = clock_load(params, Direction::Down, 1);
        if !self.is_local {
            return client <= clock_cpus(machines.client_cpus)
                && server <= clock_cpus(machines.server_cpus);
        }
        // Unasked, the clocks leave most of the machine to the program and the worker.
        let share = if self.speed == Speed::Default { 0.6 } else { 1.0 };
        client + server <= share * clock_cpus(machines.client_cpus)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled(speed: Speed, is_local: bool, cpus: usize, servers: usize) -> SessionParams {
        let machines =
            Machines { client_cpus: cpus, server_cpus: cpus, servers, is_simulated: false };
        let params = SessionRequest { speed, is_local, ..Default::default() }.settle(&machines);
        assert_eq!(params.check(), Ok(()));
        params
    }

    #[test]
    fn the_default_to_other_machines_is_for_all_servers_together() {
        for cpus in [1, 2, 16, 256] {
            let rates = |servers| settled(Speed::Default, false, cpus, servers).ceiling();
            assert_eq!([rates(1), rates(4)], [100, 25].map(|it| Rates::both(Rate::megabits(it))));
        }
    }

    #[test]
    fn a_shorter_tick_never_costs_rate() {
        for cpus in 4..=32 {
            let params = settled(Speed::Default, true, cpus, 1);
            let is_short = params.schedule.commands.interval < Duration::from_micros(200);
            assert!(!is_short || params.ceiling().up == LOCAL_CEILING, "{cpus}");
            assert!(is_short || cpus < 16, "{cpus}");
        }
    }

    #[test]
    fn a_small_machine_gets_a_lower_ceiling_and_keeps_its_slower_direction() {
        let local =
            [1, 4, 8, 16, 64].map(|cpus| settled(Speed::Default, true, cpus, 1).ceiling().up);
        assert!(local.is_sorted() && local[1] < LOCAL_CEILING, "{local:?}");
        assert_eq!((local[0], local[3], local[4]), (DEFAULT_CEILING, LOCAL_CEILING, LOCAL_CEILING));
        let asked = Rates { up: Rate::megabits(40_000), down: Rate::megabits(500) };
        let kept = [2, 64].map(|cpus| settled(Speed::Rates(asked), false, cpus, 1).ceiling());
        assert!(
            kept[0].up < LOCAL_CEILING && kept[0].down == asked.down && kept[1] == asked,
            "{kept:?}"
        );
    }
}
