//! Keeps cores for the clock: the threads that send and receive records run there, and nothing
//! whose work depends on the program does.
//!
//! Each end of a padded session holds a [`Reservation`]. [`demand`] says how much it needs, from the
//! terms alone. [`machine`] chooses the cores, and [`shares`] makes that known to the machine's other
//! sessions. [`sweep`] moves every other thread of this process and its descendants off them, and
//! [`pin`] keeps a thread of the clock on them.

mod demand;
mod machine;
#[expect(unsafe_code, reason = "no safe crate in use has the scheduler's attributes")]
mod pin;
mod shares;
mod sweep;

use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::terms::Terms;
use parking_lot::Mutex;
use rustix::process::{Pid, getppid};
use rustix::thread::CpuSet;

use self::demand::Demand;
use self::machine::{Grant, Machine};
pub(crate) use self::pin::{Pin, Placement, Role};
use self::shares::Shares;
use self::sweep::Sweep;

/// Overrides the number of CPUs that each end's clock takes.
pub const VARIABLE: &str = "EVENBEAT_CLOCK_CPUS";

/// How often to look for new sessions, and for threads that have moved onto the clock's cores.
const SWEEP_EVERY: Duration = Duration::from_millis(200);

static PROCESS: Mutex<Process> =
    Mutex::new(Process { division: None, parent: None, is_watched: false });

/// The cores of one end of a session. Dropping it gives them back.
pub struct Reservation {
    /// `None` if this end has no clock, or was told to keep no cores.
    grant: Option<Grant>,
    placement: Option<Placement>,
    shortfall: Option<String>,
    shares: Vec<UnixDatagram>,
}

struct Process {
    /// While it has reservations.
    division: Option<Division>,
    parent: Option<Pid>,
    is_watched: bool,
}

struct Division {
    machine: Machine,
    shares: Shares,
    grants: Vec<Grant>,
    /// What was last left for all other threads.
    rest: CpuSet,
    sweep: Sweep,
}

/// Keeps this process's parent and all its descendants off the clock's cores too, for as long as it
/// is the parent.
pub fn include_parent(parent: Pid) {
    PROCESS.lock().parent = Some(parent);
}

impl Reservation {
    /// For the end that `sends` one way, for a number of GPUs, on checked terms. When it returns, all
    /// other threads have left those cores, and so all that they start will keep off them.
    pub fn take(terms: &Terms, sends: Direction, gpus: usize) -> Self {
        let mut reservation =
            Self { grant: None, placement: None, shortfall: None, shares: Vec::new() };
        if terms.mode.is_padded() {
            reservation.shortfall = reservation.fill(Demand::of(terms, sends, gpus)).err();
        }
        reservation
    }

    /// Why the program's load may reach this clock, if it may.
    pub fn shortfall(&self) -> Option<&str> {
        self.shortfall.as_deref()
    }

    pub(crate) fn placement(&self) -> Option<Placement> {
        self.placement
    }

    fn fill(&mut self, mut demand: Demand) -> Result<(), String> {
        if let Some(text) = std::env::var_os(VARIABLE).filter(|text| !text.is_empty()) {
            match text.to_str().and_then(|text| text.trim().parse().ok()) {
                Some(0) => return Err(format!("{VARIABLE} is 0")),
                Some(cpus) => demand = demand.on(cpus),
                None => tracing::warn!("{VARIABLE} is not a number, and has no effect"),
            }
        }
        let mut process = PROCESS.lock();
        let division = match &mut process.division {
            Some(division) => division,
            none => none.insert(
                Division::new().map_err(|error| format!("its cores are unknown: {error}"))?,
            ),
        };
        let Division { machine, shares, grants, .. } = division;
        let grant = machine.grant(&demand, grants, &mut shares.claiming(&mut self.shares));
        grants.push(grant);
        let fits = grant.capacity() >= demand.load;
        let own = fits.then_some(grant.cpus);
        self.placement = Some(Placement { own, all: machine.usable() });
        self.grant = Some(grant);
        let shortfall = match fits {
            true if machine.usable().count() > 1 => Ok(()),
            true => Err("there is only one CPU".into()),
            false => Err(format!(
                "the schedule needs {:.1} CPUs at this end, and only {:.1} can be kept for it",
                demand.load,
                grant.capacity()
            )),
        };
        process.divide();
        if !process.is_watched {
            process.is_watched = crate::spawn("cores", watch).is_ok();
        }
        shortfall
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Some(grant) = self.grant else { return };
        let mut process = PROCESS.lock();
        self.shares.clear();
        let Some(Division { grants, .. }) = &mut process.division else { return };
        let place = grants.iter().position(|other| *other == grant);
        place.map(|place| grants.swap_remove(place));
        process.divide();
        process.division.take_if(|division| division.grants.is_empty());
    }
}

impl Process {
    fn divide(&mut self) {
        let Some(Division { machine, shares, grants, rest, sweep }) = &mut self.division else {
            return;
        };
        let before = std::mem::replace(rest, machine.rest(grants, |cpu| shares.taken(cpu) > 0));
        let parent = self.parent.filter(|&parent| getppid() == Some(parent));
        sweep.run(parent, &machine.allowed(), &before, rest);
    }
}

impl Division {
    fn new() -> std::io::Result<Self> {
        let machine = Machine::of_this_process()?;
        let (shares, sweep) = (Shares::new()?, Sweep::new());
        Ok(Self { rest: machine.allowed(), machine, shares, grants: Vec::new(), sweep })
    }
}

fn watch() {
    loop {
        std::thread::sleep(SWEEP_EVERY);
        let mut process = PROCESS.lock();
        if process.division.is_none() {
            process.is_watched = false;
            return;
        }
        process.divide();
    }
}

/// The CPUs that this process may use, with those of one core together.
pub fn allowed_cores() -> std::io::Result<Vec<Vec<usize>>> {
    rustix::thread::sched_getaffinity(None).map(|set| machine::cores_of(&set)).map_err(Into::into)
}

fn members(set: &CpuSet) -> impl Iterator<Item = usize> {
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu))
}

fn set_of(cpus: impl IntoIterator<Item = usize>) -> CpuSet {
    let mut set = CpuSet::new();
    cpus.into_iter().for_each(|cpu| set.set(cpu));
    set
}
