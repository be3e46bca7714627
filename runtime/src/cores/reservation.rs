//! The cores that each session of this process holds, and what that leaves for its other threads.

use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::params::SessionParams;
use evenbeat_ipc::ulimit::blame;
use parking_lot::Mutex;
use rustix::process::{Pid, getppid};
use rustix::thread::CpuSet;

use super::cpu_set::{members, set_of};
use super::demand::Demand;
use super::evict::Evictor;
use super::machine::{Grant, Machine};
use super::pin::Placement;
use super::shares::Shares;

/// Overrides the number of CPUs that each end's clock takes.
const VARIABLE: &str = "EVENBEAT_CLOCK_CPUS";

/// How often to look for new sessions, and for threads that have moved onto the clock's cores.
const EVICT_EVERY: Duration = Duration::from_millis(200);

static RESERVATIONS: Mutex<Reservations> = Mutex::new(Reservations {
    division: None,
    parent: None,
    included: Vec::new(),
    excluded: None,
    carriers: Vec::new(),
    is_watched: false,
});

/// The cores of one end of a session. Dropping it gives them back.
pub struct Reservation {
    /// `None` if this end has no clock. An error says why it has no cores.
    grant: Option<Result<Grant, Shortfall>>,
    _shares: Vec<UnixDatagram>,
}

/// A process that is kept off the clock's cores. Drop this when it ends, since another may get its ID.
pub struct Included(Pid);

/// Why a clock has no cores of its own.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Shortfall {
    /// The user has asked for none.
    #[error("{VARIABLE} is 0")]
    Disabled,
    /// The rate is too high for what the machine can spare.
    #[error("the rate needs {needed:.1} CPUs at this end, and only {kept:.1} can be kept for it")]
    TooFewCpus {
        /// The CPUs that the clock would keep busy.
        needed: f64,
        /// Those that it can have.
        kept: f64,
    },
    /// The clock and the program must share a CPU.
    #[error("there is only one CPU")]
    OneCpu,
    /// A call on the system failed, in its words.
    #[error("{0}")]
    System(String),
}

/// All of this process's.
struct Reservations {
    /// While it has reservations.
    division: Option<Division>,
    parent: Option<Pid>,
    included: Vec<Pid>,
    excluded: Option<Pid>,
    carriers: Vec<Pid>,
    /// Whether the thread that runs [`watch`] is alive.
    is_watched: bool,
}

/// How the process's CPUs are divided between its clocks and all its other threads.
struct Division {
    machine: Machine,
    shares: Shares,
    grants: Vec<Grant>,
    /// What was last left for all other threads.
    rest: CpuSet,
    evictor: Evictor,
}

/// Keeps this process's parent and all its descendants off the clock's cores too, for as long as it
/// is the parent.
pub fn include_parent(parent: Pid) {
    RESERVATIONS.lock().parent = Some(parent);
}

/// Does the same for any process of this user. When it returns, that has left those cores.
pub fn include(process: Pid) -> Included {
    let mut reservations = RESERVATIONS.lock();
    reservations.included.push(process);
    reservations.divide();
    Included(process)
}

/// Leaves a child and its descendants all their CPUs, in place of any child named before. It is for a
/// server, which could not keep cores for its own clock once it had been moved off them.
pub fn exclude_child(child: Pid) {
    RESERVATIONS.lock().excluded = Some(child);
}

/// Has a child that may carry packets run on the clock's cores, with its descendants. It must not be
/// waited for until this process's sessions have ended.
pub fn add_carrier(child: Pid) {
    RESERVATIONS.lock().carriers.push(child);
}

/// The CPUs that this process may keep busy, those of its clocks included.
pub fn usable_cpus() -> usize {
    let count = |machine: &Machine| machine.usable().count() as usize;
    let known = RESERVATIONS.lock().division.as_ref().map(|division| count(&division.machine));
    known.or_else(|| Machine::of_this_process().ok().as_ref().map(count)).unwrap_or(1)
}

impl Reservation {
    /// For the end that `sends` one way, on a number of links, on checked parameters. When it returns, all
    /// other threads have left those cores, and so all that they start will keep off them.
    pub fn take(params: &SessionParams, sends: Direction, links: usize) -> Self {
        let mut shares = Vec::new();
        let grant = params.mode.pads_wire().then(|| {
            let demand = as_chosen(Demand::of(params, sends, links))?;
            RESERVATIONS.lock().grant(&demand, &mut shares)
        });
        Self { grant, _shares: shares }
    }

    /// Why the program's load may reach this clock, if it may.
    pub fn shortfall(&self) -> Option<Shortfall> {
        match self.view()? {
            Err(why) => Some(why),
            Ok((grant, _)) if !grant.fits() => {
                Some(Shortfall::TooFewCpus { needed: grant.load, kept: grant.capacity() })
            }
            Ok((_, all)) => (all.count() == 1).then_some(Shortfall::OneCpu),
        }
    }

    /// Call once the session's other end has its cores, since that may be in this process.
    pub(crate) fn placement(&self) -> Option<Placement> {
        let (grant, all) = self.view()?.ok()?;
        Some(Placement { own: grant.fits().then_some(grant.cpus), all, is_light: !grant.is_whole })
    }

    /// The CPUs that the clock can use, and all that are in use.
    fn view(&self) -> Option<Result<(Grant, CpuSet), Shortfall>> {
        let grant = match self.grant.as_ref()? {
            Ok(grant) => grant,
            Err(why) => return Some(Err(why.clone())),
        };
        let process = RESERVATIONS.lock();
        let Division { machine, grants, .. } = process.division.as_ref()?;
        Some(Ok((grant.pooled(grants), machine.usable())))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(Ok(grant)) = &self.grant {
            RESERVATIONS.lock().release(grant);
        }
    }
}

impl Drop for Included {
    fn drop(&mut self) {
        let included = &mut RESERVATIONS.lock().included;
        if let Some(place) = included.iter().position(|&process| process == self.0) {
            included.swap_remove(place);
        }
    }
}

impl Reservations {
    fn grant(&mut self, demand: &Demand, held: &mut Vec<UnixDatagram>) -> Result<Grant, Shortfall> {
        let Division { machine, shares, grants, .. } = match &mut self.division {
            Some(division) => division,
            none => none.insert(Division::new().map_err(|error| Shortfall::System(blame(error)))?),
        };
        let grant = machine.grant(demand, grants, &mut shares.claiming(held));
        grants.push(grant);
        self.divide();
        self.is_watched = self.is_watched || crate::spawn("cores", watch).is_ok();
        Ok(grant)
    }

    fn release(&mut self, grant: &Grant) {
        let Some(Division { grants, .. }) = &mut self.division else { return };
        if let Some(place) = grants.iter().position(|other| other == grant) {
            grants.swap_remove(place);
        }
        self.divide();
        self.division.take_if(|division| division.grants.is_empty());
    }

    /// Works out which CPUs are left, and moves all other threads onto those.
    fn divide(&mut self) {
        let Some(Division { machine, shares, grants, rest, evictor }) = &mut self.division else {
            return;
        };
        let before = std::mem::replace(rest, machine.rest(grants, |cpu| shares.taken(cpu) > 0));
        let parent = self.parent.filter(|&parent| getppid() == Some(parent));
        let fitting = grants.iter().filter(|grant| grant.fits());
        let clock = set_of(fitting.flat_map(|grant| members(&grant.cpus)));
        let clock = if clock.count() > 0 { clock } else { machine.allowed() };
        let carriers = (&self.carriers[..], &clock);
        let others = parent.into_iter().chain(self.included.iter().copied());
        evictor.run((others, self.excluded), carriers, &machine.allowed(), &before, rest);
    }
}

impl Division {
    fn new() -> std::io::Result<Self> {
        let machine = Machine::of_this_process()?;
        let shares = Shares::new()?;
        let evictor = Evictor::new();
        Ok(Self { rest: machine.allowed(), machine, shares, grants: Vec::new(), evictor })
    }
}

/// Applies the user's choice of a number of CPUs, if there is one.
fn as_chosen(demand: Demand) -> Result<Demand, Shortfall> {
    let Some(text) = std::env::var_os(VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(demand);
    };
    match text.to_str().and_then(|text| text.trim().parse().ok()) {
        Some(0) => Err(Shortfall::Disabled),
        Some(cpus) => Ok(demand.on(cpus)),
        None => {
            tracing::warn!("{VARIABLE} is not a number, and has no effect");
            Ok(demand)
        }
    }
}

fn watch() {
    loop {
        std::thread::sleep(EVICT_EVERY);
        let mut process = RESERVATIONS.lock();
        if process.division.is_none() {
            process.is_watched = false;
            return;
        }
        process.divide();
    }
}
