//! Which CPUs a clock gets, and which are left for everything else.

use std::io;

use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu};

use super::cpu_set::{members, set_of};
use super::demand::Demand;
use super::shares::{Claims, PER_CPU};

/// The tenths of the cores that all clocks together leave, rounded up.
const TENTHS_LEFT: usize = 3;
/// Light clocks take a core each until one core in this many has a clock. Then they share.
const SPREAD: usize = 3;
/// A clock gets more than it needs only up to about one CPU in this many.
const GENEROUS: usize = 3;

/// What a process may use.
pub(super) struct Machine {
    allowed: CpuSet,
    /// The CPUs of each core, in the order of preference. The last core gets no clock, unless it is
    /// the only one.
    cores: Vec<Vec<usize>>,
    /// The whole CPUs that its cgroup may keep busy, if they are fewer than it is allowed. Past that
    /// the kernel stops all its threads, the clock's too.
    quota: Option<usize>,
}

/// The CPUs of one clock.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Grant {
    pub(super) cpus: CpuSet,
    shares: usize,
    /// The number of CPUs that it will keep busy.
    pub(super) load: f64,
    /// Whether it shares none of its CPUs.
    pub(super) is_whole: bool,
}

/// How many of a machine's CPUs its clocks may have together.
pub(crate) fn clock_cpus(cpus: usize) -> f64 {
    (cpus - (cpus * TENTHS_LEFT).div_ceil(10)) as f64
}

impl Grant {
    /// The number of CPUs that it may keep busy.
    pub(super) fn capacity(&self) -> f64 {
        self.shares as f64 / PER_CPU as f64
    }

    /// What it can use, among `all` the clocks of its process. Those that need whole CPUs pool them,
    /// as do the ends of a session with its own server: a thread then more often finds one free.
    pub(super) fn pooled(self, all: &[Self]) -> Self {
        let join = |pool: Self, other: &Self| Self {
            cpus: set_of(members(&pool.cpus).chain(members(&other.cpus))),
            shares: pool.shares + other.shares,
            load: pool.load + other.load,
            ..pool
        };
        let empty = Self { cpus: CpuSet::new(), shares: 0, load: 0.0, ..self };
        let pool = all.iter().filter(|other| other.is_whole).fold(empty, join);
        if self.is_whole && pool.fits() { pool } else { self }
    }

    pub(super) fn fits(&self) -> bool {
        self.load <= self.capacity()
    }
}

impl Machine {
    pub(super) fn of_this_process() -> io::Result<Self> {
        let allowed = sched_getaffinity(Some(getpid()))?;
        // This is the least of the thread's CPUs and the quota of each cgroup above it.
        let parallelism = std::thread::available_parallelism()?.get();
        let quota =
            (parallelism < sched_getaffinity(None)?.count() as usize).then_some(parallelism);
        Ok(Self::new(cores_of(&allowed), quota, sched_getcpu()))
    }

    /// Containers cannot see each other's shares. They still spread out, since each starts from the
    /// CPU that the kernel has put it on.
    fn new(mut cores: Vec<Vec<usize>>, quota: Option<usize>, current: usize) -> Self {
        let allowed = set_of(cores.iter().flatten().copied());
        if quota == Some(1) && allowed.is_set(current) {
            cores = vec![vec![current]];
        } else if let [only] = &cores[..] {
            cores = only.iter().map(|&cpu| vec![cpu]).collect();
        }
        // The first core takes most of a machine's interrupts.
        cores.rotate_left(1);
        let others = cores.len() - 1;
        let start = cores[..others].iter().position(|core| core.contains(&current));
        cores[..others].rotate_left(start.unwrap_or(0));
        Self { allowed, cores, quota }
    }

    pub(super) fn allowed(&self) -> CpuSet {
        self.allowed
    }

    /// Those that any thread is put on.
    pub(super) fn usable(&self) -> CpuSet {
        set_of(self.cores.iter().flatten().copied())
    }

    /// Takes as much of a demand as there is room for, beside this process's `other` clocks.
    pub(super) fn grant(
        &self,
        demand: &Demand,
        other: &[Grant],
        claims: &mut impl Claims,
    ) -> Grant {
        let held: usize = other.iter().map(|grant| grant.shares).sum();
        let room = match (self.cores.len(), self.quota) {
            (1, _) => PER_CPU / 2,
            (_, Some(quota)) => quota.saturating_sub(1) * PER_CPU,
            (_, None) => usize::MAX,
        };
        let generous = (self.quota.unwrap_or(self.allowed.count() as usize) + 1) / GENEROUS;
        let count = demand.wanted.min(generous).max(demand.needed);
        let count = count.min(room.saturating_sub(held) / demand.shares);
        let is_whole = demand.shares == PER_CPU;
        let mut grant = Grant { cpus: CpuSet::new(), shares: 0, load: demand.load, is_whole };
        let mut tried = CpuSet::new();
        while (grant.cpus.count() as usize) < count {
            let Some(cpu) = self.best(demand, &grant.cpus, &tried, claims) else { break };
            tried.set(cpu);
            if claims.take(cpu, demand.shares) {
                grant.cpus.set(cpu);
                grant.shares += demand.shares;
            }
        }
        grant
    }

    /// The CPUs for all threads but the clocks'. Other processes' clocks are spared too, since
    /// their wires would show this program's load.
    pub(super) fn rest(&self, own: &[Grant], is_claimed: impl Fn(usize) -> bool) -> CpuSet {
        if own.is_empty() {
            return self.allowed;
        } else if self.cores.len() == 1 {
            return self.usable();
        }
        let is_own = |core: &&Vec<usize>| {
            core.iter().any(|&cpu| own.iter().any(|grant| grant.cpus.is_set(cpu)))
        };
        let mut spare =
            self.most_claimed().saturating_sub(self.cores.iter().filter(is_own).count());
        let left = self.cores.iter().filter(|core| !is_own(core)).filter(|core| {
            let is_spared = spare > 0 && core.iter().any(|&cpu| is_claimed(cpu));
            spare -= usize::from(is_spared);
            !is_spared
        });
        let clocks = own.iter().map(|grant| grant.shares).sum::<usize>().div_ceil(PER_CPU);
        let most = self.quota.map_or(usize::MAX, |quota| quota.saturating_sub(clocks).max(1));
        set_of(left.flatten().copied().take(most))
    }

    fn most_claimed(&self) -> usize {
        self.cores.len() - (self.cores.len() * TENTHS_LEFT).div_ceil(10)
    }

    /// The best CPU to add to those that a clock `has`. In order of preference: a sibling of one that it
    /// has, a free core while few are claimed, a share of a claimed core, and any free core.
    fn best(
        &self,
        demand: &Demand,
        has: &CpuSet,
        tried: &CpuSet,
        claims: &impl Claims,
    ) -> Option<usize> {
        let is_claimed = |core: &Vec<usize>| core.iter().any(|&cpu| claims.taken(cpu) > 0);
        let claimed = self.cores.iter().filter(|core| is_claimed(core)).count();
        let rank = |core: &Vec<usize>| match is_claimed(core) {
            true if core.iter().any(|&cpu| has.is_set(cpu)) => Some(0),
            false if claimed < self.cores.len().div_ceil(SPREAD) => Some(1),
            true => Some(2),
            false => (claimed < self.most_claimed()).then_some(3),
        };
        let open = self.cores.iter().take((self.cores.len() - 1).max(1));
        let ranked = open.filter_map(|core| Some((rank(core)?, core)));
        let cpus = ranked.flat_map(|(rank, core)| core.iter().map(move |&cpu| (rank, cpu)));
        cpus.map(|(rank, cpu)| (rank, claims.taken(cpu), cpu))
            .filter(|&(_, taken, cpu)| !tried.is_set(cpu) && taken + demand.shares <= PER_CPU)
            .min_by_key(|&(rank, taken, _)| (rank, taken))
            .map(|(.., cpu)| cpu)
    }
}

/// The CPUs that this process may use, with those of one core together.
pub fn allowed_cores() -> io::Result<Vec<Vec<usize>>> {
    Ok(cores_of(&sched_getaffinity(None)?))
}

/// Groups CPUs by the core that they are hardware threads of.
fn cores_of(cpus: &CpuSet) -> Vec<Vec<usize>> {
    let mut cores: Vec<(String, Vec<usize>)> = Vec::new();
    for cpu in members(cpus) {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        let siblings = std::fs::read_to_string(path).unwrap_or_else(|_| cpu.to_string());
        match cores.iter_mut().find(|(other, _)| *other == siblings) {
            Some((_, core)) => core.push(cpu),
            None => cores.push((siblings, vec![cpu])),
        }
    }
    cores.into_iter().map(|(_, core)| core).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use evenbeat_core::device::Direction::{self, Down, Up};
    use evenbeat_core::params::SessionParams;
    use evenbeat_core::rate::Rates;
    use evenbeat_core::schedule::{DEFAULT_CEILING, PRESETS, Schedule, Tempo};

    use super::*;

    type Table = BTreeMap<usize, usize>;

    impl Claims for Table {
        fn taken(&self, cpu: usize) -> usize {
            self.get(&cpu).copied().unwrap_or(0)
        }

        fn take(&mut self, cpu: usize, count: usize) -> bool {
            *self.entry(cpu).or_default() += count;
            true
        }
    }

    /// Siblings are numbered as on x86: a whole round of cores apart.
    fn machine(cores: usize, threads: usize, quota: Option<usize>) -> Machine {
        let core = |core| (0..threads).map(|thread| core + thread * cores).collect();
        Machine::new((0..cores).map(core).collect(), quota, 0)
    }

    fn demand(preset: &str, sends: Direction) -> Demand {
        let schedule = Schedule::preset(preset).unwrap();
        Demand::of(&SessionParams { schedule, ..SessionParams::default() }, sends, 1)
    }

    /// The CPUs of a client's clock and of its own server's, and the rest.
    fn divide(machine: &Machine, preset: &str, table: &mut Table) -> [Vec<usize>; 3] {
        let client = machine.grant(&demand(preset, Up), &[], table);
        let server = machine.grant(&demand(preset, Down), &[client], table);
        let rest = machine.rest(&[client, server], |cpu| table.taken(cpu) > 0);
        [client.cpus, server.cpus, rest].map(|set| members(&set).collect())
    }

    #[test]
    fn a_light_schedule_takes_what_a_machine_can_spare() {
        let cases: [(_, [&[usize]; 3]); 8] = [
            ((1, 1, None), [&[0], &[0], &[0]]),
            ((1, 2, None), [&[1], &[1], &[0]]),
            ((2, 1, None), [&[1], &[1], &[0]]),
            ((4, 1, None), [&[1], &[2], &[0, 3]]),
            ((4, 2, None), [&[1, 5], &[2, 6], &[0, 3, 4, 7]]),
            ((64, 1, Some(1)), [&[0], &[0], &[0]]),
            ((64, 1, Some(2)), [&[1], &[2], &[3]]),
            ((64, 1, Some(4)), [&[1], &[2], &[3, 4, 5]]),
        ];
        for ((cores, threads, quota), expected) in cases {
            let divided = divide(&machine(cores, threads, quota), "wan", &mut Table::new());
            assert_eq!(divided, expected, "{cores} cores of {threads}, under {quota:?}");
        }
    }

    #[test]
    fn with_no_flags_two_cores_hold_both_ends_and_one_core_holds_a_client() {
        let rates = Rates { up: DEFAULT_CEILING, down: DEFAULT_CEILING };
        let schedule = Schedule::derive(rates, Tempo::Slow);
        let params = SessionParams { schedule, rates: Some(rates), ..SessionParams::default() };
        for (cores, ends) in [(2, &[Up, Down][..]), (1, &[Up])] {
            let mut table = Table::new();
            for &sends in ends {
                let demand = Demand::of(&params, sends, 1);
                let grant = machine(cores, 1, None).grant(&demand, &[], &mut table);
                assert!(grant.fits(), "{cores} cores, {sends:?}");
            }
        }
    }

    #[test]
    fn sixteen_cores_hold_both_ends_of_every_preset() {
        for (preset, _) in PRESETS {
            let [client, server, rest] = divide(&machine(16, 1, None), preset, &mut Table::new());
            assert!(client.len() as f64 >= demand(preset, Up).load, "{preset}");
            assert!(
                server.len() as f64 >= demand(preset, Down).load && rest.len() >= 5,
                "{preset}"
            );
        }
    }

    #[test]
    fn sessions_spread_out_and_then_share() {
        let machine = machine(6, 1, None);
        let mut table = Table::new();
        let mut take = || machine.grant(&demand("wan", Up).on(1), &[], &mut table);
        let cpus: Vec<_> = (0..17).map(|_| members(&take().cpus).next()).collect();
        let expected = [1, 2, 1, 2, 1, 2, 1, 2, 3, 3, 3, 3, 4, 4, 4, 4].map(Some);
        assert_eq!((&cpus[..16], cpus[16]), (&expected[..], None));
    }

    #[test]
    fn no_program_shares_a_core_with_a_clock_or_is_left_without_one() {
        let shapes = (2..=20).flat_map(|cores| [(cores, 1), (cores, 2)]);
        for ((cores, threads), (preset, _)) in shapes.flat_map(|it| PRESETS.map(|of| (it, of))) {
            let machine = machine(cores, threads, None);
            let mut table = Table::new();
            for session in 0..3 {
                let [.., rest] = divide(&machine, preset, &mut table);
                let is_apart = |cpu: &usize| table.keys().all(|clock| clock % cores != cpu % cores);
                assert!(
                    rest.iter().all(is_apart) && rest.len() * 10 >= cores * threads * TENTHS_LEFT,
                    "session {session} of {preset} on {cores} cores of {threads}: {table:?}"
                );
            }
        }
    }

    #[test]
    fn claims_on_every_core_still_leave_the_program_some() {
        let machine = machine(10, 1, None);
        let own = machine.grant(&demand("wan", Up), &[], &mut Table::new());
        assert_eq!(machine.rest(&[own], |_| true).count(), 3);
    }
}
