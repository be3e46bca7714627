//! Gathers an audit's trials, session by session.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenbeat::Mode;
use evenbeat_audit::SeededRng;
use evenbeat_audit::machines::Machines;
use evenbeat_audit::simulated::Simulated;
use evenbeat_audit::store::{Clock, LONGEST_WINDOW, Setup, Store};
use evenbeat_audit::trials::{Plan, Testbed, fit_window, record, time_inputs};
use evenbeat_backend_sim::SimConfig;
use evenbeat_core::length::step_from;
use evenbeat_core::params::SessionParams;
use evenbeat_core::schedule::{Lane, Schedule, Tempo};
use evenbeat_runtime::client::{SessionRequest, Speed};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rand_xoshiro::rand_core::SeedableRng;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::live::Live;
use super::{Args, Subject};
use crate::command::backend::{Backend, GpuArgs};
use crate::command::speed;

/// Trials are kept at the end of each session, so this is the most that a crash can lose.
const SESSION_TIME: Duration = Duration::from_secs(60);
/// Each run of a program loads its modules again, and a session has room for only so many.
const SESSION_RUNS: usize = 200;

pub struct Campaign<'a> {
    args: &'a Args,
    subject: &'a Subject<'a>,
    store: &'a mut Store,
    request: SessionRequest,
    gpu: GpuArgs,
    clock: Clock,
    machines: Machines,
    window: Option<Duration>,
    rng: SeededRng,
    notes: BTreeSet<String>,
}

impl<'a> Campaign<'a> {
    pub fn new(args: &'a Args, subject: &'a Subject<'a>, store: &'a mut Store) -> Result<Self> {
        let request = speed::request(args.speed.setting())?;
        args.gpu.check(1)?;
        let mut gpu = args.gpu.clone();
        let needs_real_clocks = match subject {
            Subject::Victim(victim) => args.real_clocks || victim.needs_real_clocks(),
            Subject::Program(program) => {
                gpu = gpu.choose();
                gpu.sim_arch = gpu.sim_arch.or_else(|| program.arch());
                true
            }
        };
        let clock = match gpu.backend() {
            Backend::Sim if needs_real_clocks => Clock::RealWithSimulator,
            Backend::Sim => Clock::Virtual,
            _ => Clock::Real,
        };
        let machines = Machines::find()?;
        let rng = SeededRng::from_seed(evenbeat_runtime::random());
        if let Some(why) = machines.no_capture.as_ref().filter(|_| clock != Clock::Virtual) {
            say!("watching the wire with a relay, since a packet socket needs CAP_NET_RAW: {why}");
        }
        let notes = BTreeSet::new();
        let window = args.window.or(store.setup().map(|setup| setup.window));
        Ok(Self { args, subject, store, request, gpu, clock, machines, window, rng, notes })
    }

    /// Returns notes for the report.
    pub fn run(mut self) -> Result<BTreeSet<String>> {
        let stop = Arc::default();
        let over = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            // The first signal lets the trials so far be kept, and the second does not wait.
            signal_hook::flag::register_conditional_default(signal, Arc::clone(&over))?;
            signal_hook::flag::register(signal, Arc::clone(&over))?;
            signal_hook::flag::register(signal, Arc::clone(&stop))?;
        }
        let Args { mode, no_control, trials, .. } = *self.args;
        let control = (mode != Mode::Baseline && !no_control).then_some(Mode::Baseline);
        let inputs = self.subject.inputs().len();
        for mode in [mode].into_iter().chain(control) {
            let mut left = (trials as usize).div_ceil(inputs);
            let bar = progress_bar(mode, left * inputs)?;
            while left > 0 {
                left -=
                    self.session(mode, left, &bar, &stop).map_err(|error| self.noting(error))?;
            }
        }
        over.store(true, Ordering::SeqCst);
        Ok(self.notes)
    }

    /// Returns the number of rounds that it added.
    fn session(
        &mut self,
        mode: Mode,
        most: usize,
        bar: &ProgressBar,
        stop: &AtomicBool,
    ) -> Result<usize> {
        self.request.params.mode = mode;
        let inputs = self.subject.inputs().len();
        let (mut testbed, params, gpu) = self.testbed(stop)?;
        let window = self.warm_up(&mut *testbed, &params, inputs)?;
        let setup = self.setup(&params, gpu, window);
        self.store.admit(&setup).with_context(|| self.store_name())?;
        let runs = SESSION_TIME.div_duration_f64(window) as usize;
        let is_program = matches!(self.subject, Subject::Program(_));
        let runs = if is_program { runs.min(SESSION_RUNS) } else { runs };
        let plan = Plan { params: &params, inputs, window, rounds: (runs / inputs).clamp(1, most) };
        let (batch, outcome) = record(testbed, &plan, &mut self.rng, || {
            bar.inc(inputs as u64);
            !stop.load(Ordering::SeqCst)
        });
        let rounds = batch.rounds.len();
        self.store.add(batch).with_context(|| self.store_name())?;
        ensure!(!stop.load(Ordering::SeqCst), "the audit was interrupted");
        outcome.map(|()| rounds).map_err(anyhow::Error::from_boxed)
    }

    /// Also returns the session's parameters and the GPU's name.
    fn testbed<'r>(
        &mut self,
        stop: &'r AtomicBool,
    ) -> Result<(Box<dyn Testbed + 'r>, SessionParams, String)>
    where
        'a: 'r,
    {
        if let (Clock::Virtual, Subject::Victim(victim)) = (self.clock, self.subject) {
            let arch = self.gpu.sim_arch.unwrap_or_default();
            let machine_code_builtins = self.gpu.sim_machine_code;
            let config = SimConfig { arch, machine_code_builtins, ..SimConfig::default() };
            let params = virtual_params(&self.request);
            let testbed =
                Simulated::start(victim, &params, &config).map_err(anyhow::Error::from_boxed)?;
            let name = testbed.gpu_name().into();
            return Ok((Box::new(testbed), params, name));
        }
        let testbed = Live::start(self.subject, &self.gpu, &self.request, &self.machines, stop)?;
        let note = |why| format!("The client's clock had no cores of its own: {why}.");
        self.notes.extend(testbed.shortfall().map(note));
        let name = testbed.gpu_name().map_err(anyhow::Error::from_boxed)?;
        let params = testbed.params().clone();
        Ok((Box::new(testbed), params, name))
    }

    /// Runs each input until caches are warm, and returns the length of a trial.
    fn warm_up(
        &mut self,
        testbed: &mut dyn Testbed,
        params: &SessionParams,
        inputs: usize,
    ) -> Result<Duration> {
        let mut time =
            || time_inputs(testbed, inputs, &mut self.rng).map_err(anyhow::Error::from_boxed);
        let mut times = time()?;
        let wanted = match self.window {
            Some(window) => window,
            None => {
                times = time()?;
                let slowest = time()?.into_iter().chain(times.clone()).max().unwrap_or_default();
                slowest * 3 / 2 + params.schedule.commands.interval
            }
        };
        let steps: Vec<_> = times.into_iter().map(step_from).collect();
        if params.mode.pads_wire() && steps.iter().any(|&step| step != steps[0]) {
            let note = "These inputs seem to end on different steps of the ladder, which a window \
                does not show. Give `evenbeat run` a --duration.";
            self.notes.insert(note.into());
        }
        let window = fit_window(params, wanted);
        ensure!(window <= LONGEST_WINDOW, "a window is at most {LONGEST_WINDOW:?}, not {window:?}");
        Ok(*self.window.insert(window))
    }

    fn setup(&self, params: &SessionParams, gpu: String, window: Duration) -> Setup {
        let (program, files) = match self.subject {
            Subject::Victim(victim) => (victim.name.into(), 0),
            Subject::Program(program) => (program.name(), program.checksum()),
        };
        let Schedule { commands, up, down, launches, connections, .. } = params.schedule;
        let [commands, up, down] = [commands, up, down].map(|Lane { interval, record, window }| {
            format!("{record} bytes every {interval:?} (window {window})")
        });
        let is_virtual = self.clock == Clock::Virtual;
        Setup {
            program,
            inputs: self.subject.inputs(),
            files,
            gpu,
            clock: self.clock,
            cores: if is_virtual { "not modelled".into() } else { self.machines.describe() },
            schedule: format!(
                "commands {commands}, {launches} launches; up {up}; down {down}; \
                 data connections: {connections}; at most {}",
                speed::both_ways(params.ceiling())
            ),
            window,
            evenbeat: env!("CARGO_PKG_VERSION").into(),
        }
    }

    fn store_name(&self) -> String {
        self.args.keep.as_ref().map_or("the trials".into(), |path| format!("{path:?}"))
    }

    /// Says what an error has left the user with.
    fn noting(&self, error: anyhow::Error) -> anyhow::Error {
        let kept: usize = self.store.batches().iter().map(|batch| batch.trials().count()).sum();
        match &self.args.keep {
            Some(path) if kept > 0 => {
                error.context(format!("stopped with {kept} trials in {path:?}"))
            }
            _ => error,
        }
    }
}

/// Under virtual time no machine limits the rate, and the slow tempo has a fifth of the ticks to simulate.
fn virtual_params(request: &SessionRequest) -> SessionParams {
    let rates = request.ceiling(&speed::machines_like_this(1, true));
    let mut params = SessionParams { rates: Some(rates), ..request.params.clone() };
    if request.speed != Speed::Scheduled {
        params.schedule = Schedule::derive(rates, Tempo::Slow);
    }
    params
}

/// It is drawn on a clock of its own, and not when a trial ends.
fn progress_bar(mode: Mode, trials: usize) -> Result<ProgressBar> {
    let style =
        ProgressStyle::with_template("{prefix:<10} {wide_bar} {pos}/{len} trials, {eta} left")?;
    let bar = ProgressBar::new(trials as u64).with_style(style).with_prefix(mode.to_string());
    let bar = bar.with_finish(ProgressFinish::AndClear);
    match bar.is_hidden() {
        true => say!("running {trials} trials in `{mode}` mode"),
        false => bar.enable_steady_tick(Duration::from_millis(250)),
    }
    Ok(bar)
}
