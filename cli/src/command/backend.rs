//! Choosing a back end, and opening its GPU in this process or in a worker.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::ValueEnum;
use evenbeat_backend_sim::{Arch, SimConfig, SimGpu};
use evenbeat_core::device::{Device, DeviceError, Setup};
use evenbeat_core::schedule::parse_size;

/// A driver writes the GPU's memory to a file itself, whatever the process's limits say.
const NO_GPU_CORE_FILES: [(&str, &str); 3] = [
    ("HSA_DISABLE_COREDUMP_ON_EXCEPTION", "1"),
    ("CUDA_ENABLE_COREDUMP_ON_EXCEPTION", "0"),
    ("CUDA_ENABLE_USER_TRIGGERED_COREDUMP", "0"),
];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Backend {
    /// The simulated AMD GPU
    Sim,
    /// An AMD GPU, through ROCm
    Hip,
    /// An NVIDIA GPU
    Cuda,
}

/// The GPUs that a server offers.
#[derive(Clone, Default, PartialEq, clap::Args)]
pub struct GpuArgs {
    /// The kind of GPU [default: a real one if there is one, else sim]
    #[arg(long)]
    pub backend: Option<Backend>,
    /// The driver's number for each GPU; repeat one to share a card [default: 0,1,2 and so on]
    #[arg(long, value_name = "N,N", value_delimiter = ',')]
    pub devices: Vec<u32>,
    /// The memory of each GPU that a session can allocate [default: nearly all that is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub arena: Option<u64>,
    /// The compute units of each GPU that only evenbeat's kernels use; with 0, the program's kernels
    /// delay those [default: 8 on NVIDIA]
    #[arg(long, value_name = "N")]
    pub reserved_units: Option<u32>,
    /// The simulator's target: gfx90a, gfx942, gfx950, gfx1100 or gfx1201
    /// [default: the program's, else gfx90a]
    #[arg(long, value_name = "TARGET")]
    pub sim_arch: Option<Arch>,
    /// Have the simulator run evenbeat's own kernels as their machine code, which is far slower
    #[arg(long)]
    pub sim_machine_code: bool,
    /// Have the simulator's copies block and be slow, as in NVIDIA's confidential mode
    #[arg(long)]
    pub sim_blocking_copies: bool,
    /// Variables that the driver gets beside those of this process.
    #[arg(skip)]
    pub environment: Vec<(String, String)>,
}

impl GpuArgs {
    /// Settles the back end, and says which it is if the user did not.
    pub fn choose(self) -> Self {
        let (chosen, words) = self.choose_quietly();
        words.iter().for_each(|words| say!("{words}"));
        chosen
    }

    /// The same, but leaves the saying to the caller.
    pub fn choose_quietly(mut self) -> (Self, Option<String>) {
        let mut words = None;
        if self.backend.is_none() {
            // The question loads the driver's library, so it is put to a process of its own.
            let has = |&backend: &Backend| {
                let environment = self.environment.clone();
                let mut probe =
                    Self { backend: Some(backend), environment, ..Self::default() }.worker(0);
                let quiet = probe
                    .arg("--probe")
                    .stdin(Stdio::null())
                    .stdout(Stdio::null())
                    .stderr(Stdio::null());
                quiet.status().is_ok_and(|status| status.success())
            };
            self.backend = [Backend::Hip, Backend::Cuda].into_iter().find(has);
            words = Some(match self.backend {
                Some(backend) => format!("using the {} back end", backend.name()),
                None => "found no GPU, so using the simulator".into(),
            });
        }
        (Self { backend: Some(self.backend()), ..self }, words)
    }

    pub fn backend(&self) -> Backend {
        self.backend.unwrap_or(Backend::Sim)
    }

    /// A variable of the driver's environment.
    pub fn variable(&self, name: &str) -> Option<String> {
        let own = self.environment.iter().find(|(it, _)| it == name);
        own.map(|(_, value)| value.clone()).or_else(|| std::env::var(name).ok())
    }

    /// Checks that these can be the arguments for a number of GPUs.
    pub fn check(&self, gpus: u32) -> anyhow::Result<()> {
        if self.reserved_units == Some(0) {
            say!(
                "warning: with no reserved units, the bus shows how long the program's kernels run"
            );
        }
        let named = self.devices.len();
        ensure!(
            [0, gpus as usize].contains(&named),
            "--devices names {named} GPUs, and --gpus is {gpus}"
        );
        let shared = (1..named).any(|at| self.devices[..at].contains(&self.devices[at]));
        ensure!(!shared || self.arena.is_some(), "GPUs that share a card need --arena");
        Ok(())
    }

    /// The command for a worker on one of the GPUs.
    pub fn worker(&self, gpu: u32) -> Command {
        self.on_gpu("worker", gpu)
    }

    /// The command for a subcommand that opens one of the GPUs.
    pub fn on_gpu(&self, subcommand: &str, gpu: u32) -> Command {
        let gpu = self.devices.get(gpu as usize).copied().unwrap_or(gpu);
        let mut command = super::myself(subcommand);
        command.args(["--backend", &self.backend().name(), "--index", &gpu.to_string()]);
        command.args(self.settings());
        command.envs(NO_GPU_CORE_FILES).envs(self.environment.iter().cloned());
        command.envs(self.backend().environment().iter().copied());
        command
    }

    /// The flags that give another subcommand these arguments.
    pub fn flags(&self) -> Vec<String> {
        let backend = format!("--backend={}", self.backend().name());
        let devices = self.devices.iter().map(|gpu| format!("--devices={gpu}"));
        [backend].into_iter().chain(devices).chain(self.settings()).collect()
    }

    fn settings(&self) -> impl Iterator<Item = String> {
        let settings = [
            self.arena.map(|bytes| format!("--arena={bytes}")),
            self.reserved_units.map(|units| format!("--reserved-units={units}")),
            self.sim_arch.map(|arch| format!("--sim-arch={arch}")),
            self.sim_machine_code.then(|| "--sim-machine-code".into()),
            self.sim_blocking_copies.then(|| "--sim-blocking-copies".into()),
        ];
        settings.into_iter().flatten()
    }

    /// Starts this subcommand afresh, unless it has the environment that a worker gives its driver.
    pub fn restart_for_driver(&self, subcommand: &str, name_backend: bool) -> std::io::Result<()> {
        let wanted = self.backend().environment();
        if wanted.iter().all(|&(name, value)| std::env::var(name).as_deref() == Ok(value)) {
            return Ok(());
        }
        let mut again = super::myself(subcommand);
        again.args(name_backend.then(|| format!("--backend={}", self.backend().name())));
        Err(again.args(std::env::args_os().skip(2)).envs(wanted.iter().copied()).exec())
    }

    pub fn open(&self, gpu: u32, setup: Setup) -> Result<Box<dyn Device>, DeviceError> {
        let reserved_units = setup.reserved_units.or(self.reserved_units);
        let setup =
            Setup { arena_bytes: setup.arena_bytes.or(self.arena), reserved_units, ..setup };
        Ok(match self.backend() {
            Backend::Sim => {
                let arch = self.sim_arch.unwrap_or_default();
                let machine_code_builtins = self.sim_machine_code;
                let blocking_copies = self.sim_blocking_copies;
                let config = SimConfig {
                    arch,
                    machine_code_builtins,
                    blocking_copies,
                    ..SimConfig::default()
                };
                Box::new(SimGpu::open(&config, &setup)?.waiting_with(spin))
            }
            Backend::Hip => evenbeat_backend_hip::open(gpu, &setup)?,
            Backend::Cuda => Box::new(evenbeat_backend_cuda::open(gpu, &setup)?),
        })
    }
}

/// As a driver waits. A sleep would overshoot by more than a copy takes.
fn spin(time: Duration) {
    let end = Instant::now() + time;
    while Instant::now() < end {
        std::hint::spin_loop();
    }
}

impl Backend {
    pub fn is_present(self) -> bool {
        match self {
            Self::Sim => true,
            Self::Hip => evenbeat_backend_hip::is_present(),
            Self::Cuda => evenbeat_backend_cuda::is_present(),
        }
    }

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    fn environment(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Sim => &[],
            Self::Hip => evenbeat_backend_hip::ENVIRONMENT,
            Self::Cuda => evenbeat_backend_cuda::ENVIRONMENT,
        }
    }
}
