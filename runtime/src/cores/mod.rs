//! Keeps cores for the clock: the threads that send and receive records run there, and nothing
//! whose work depends on the program does.
//!
//! Each end of a padded session holds a reservation. `demand` says how much it needs, from the
//! parameters alone. `machine` chooses the cores, and `shares` makes that known to the machine's other
//! sessions. `sweep` moves every other thread of this process and its descendants off them, and
//! `pin` keeps a thread of the clock on them.

mod demand;
mod machine;
#[expect(unsafe_code, reason = "no safe crate in use has the scheduler's attributes")]
mod pin;
mod shares;
mod sweep;

use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use evenbeat_core::device::Direction;
use evenbeat_core::params::SessionParams;
use evenbeat_ipc::ulimit::blame;
use parking_lot::Mutex;
use rustix::process::{Pid, getppid};
use rustix::thread::CpuSet;

use self::demand::Demand;
use self::machine::{Grant, Machine};
pub(crate) use self::pin::{Pin, Placement, Role};
use self::shares::Shares;
use self::sweep::Sweep;

/// Overrides the number of CPUs that each end's clock takes.
const VARIABLE: &str = "EVENBEAT_CLOCK_CPUS";

/// How often to look for new sessions, and for threads that have moved onto the clock's cores.
const SWEEP_EVERY: Duration = Duration::from_millis(200);

static PROCESS: Mutex<Process> =
    Mutex::new(Process { division: None, parent: None, is_watched: false });

/// The cores of one end of a session. Dropping it gives them back.
pub struct Reservation {
    /// `None` if this end has no clock. An error says why it has no cores.
    grant: Option<Result<Grant, String>>,
    _shares: Vec<UnixDatagram>,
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
    /// For the end that `sends` one way, for a number of GPUs, on checked parameters. When it returns, all
    /// other threads have left those cores, and so all that they start will keep off them.
    pub fn take(params: &SessionParams, sends: Direction, gpus: usize) -> Self {
        let mut shares = Vec::new();
        let grant = params.mode.is_padded().then(|| {
            let demand = as_chosen(Demand::of(params, sends, gpus))?;
            PROCESS.lock().grant(&demand, &mut shares)
        });
        Self { grant, _shares: shares }
    }

    /// Why the program's load may reach this clock, if it may.
    pub fn shortfall(&self) -> Option<String> {
        match self.view()? {
            Err(why) => Some(why),
            Ok((grant, _)) if !grant.fits() => Some(format!(
                "the schedule needs {:.1} CPUs at this end, and only {:.1} can be kept for it",
                grant.load,
                grant.capacity()
            )),
            Ok((_, all)) => (all.count() == 1).then(|| "there is only one CPU".into()),
        }
    }

    /// Call once the session's other end has its cores, since that may be in this process.
    pub(crate) fn placement(&self) -> Option<Placement> {
        let (grant, all) = self.view()?.ok()?;
        Some(Placement { own: grant.fits().then_some(grant.cpus), all, is_light: !grant.is_whole })
    }

    /// The CPUs that the clock can use, and all that are in use.
    fn view(&self) -> Option<Result<(Grant, CpuSet), String>> {
        let grant = match self.grant.as_ref()? {
            Ok(grant) => grant,
            Err(why) => return Some(Err(why.clone())),
        };
        let process = PROCESS.lock();
        let Division { machine, grants, .. } = process.division.as_ref()?;
        Some(Ok((grant.pooled(grants), machine.usable())))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(Ok(grant)) = &self.grant {
            PROCESS.lock().release(grant);
        }
    }
}

impl Process {
    fn grant(&mut self, demand: &Demand, held: &mut Vec<UnixDatagram>) -> Result<Grant, String> {
        let Division { machine, shares, grants, .. } = match &mut self.division {
            Some(division) => division,
            none => none.insert(Division::new().map_err(blame)?),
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
        let shares = Shares::new()?;
        let sweep = Sweep::new();
        Ok(Self { rest: machine.allowed(), machine, shares, grants: Vec::new(), sweep })
    }
}

fn as_chosen(demand: Demand) -> Result<Demand, String> {
    let Some(text) = std::env::var_os(VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(demand);
    };
    match text.to_str().and_then(|text| text.trim().parse().ok()) {
        Some(0) => Err(format!("{VARIABLE} is 0")),
        Some(cpus) => Ok(demand.on(cpus)),
        None => {
            tracing::warn!("{VARIABLE} is not a number, and has no effect");
            Ok(demand)
        }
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
