//! A server whose simulated GPUs say that they are H100s, so that NVIDIA's runtime can be tested
//! with no GPU. Memory, copies, streams and events work. A kernel is not run, but written down.
//!
//!     stand_in LAUNCHES GPUS EVENBEAT ARGS...    runs `EVENBEAT run --server ... ARGS...`
//!
//! With `STAND_IN_IS_FULL` set, its GPUs have no memory for modules.

mod cubin;

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::process::{Command, ExitCode};
use std::time::Duration;

use evenbeat::{Mode, SecretKey};
use evenbeat_backend_sim::{SimConfig, SimGpu};
use evenbeat_core::device::*;
use evenbeat_core::failure::LoadFault;
use evenbeat_core::monitor::Sensors;
use evenbeat_runtime::server::{Config, GpuSummary, Server};

/// The units in each of an H100's groups, less the reserved ones.
const GROUPS: [u32; 11] = [18, 18, 16, 16, 16, 16, 16, 2, 2, 2, 2];

struct StandIn {
    sim: SimGpu,
    info: DeviceInfo,
    modules: HashMap<ModuleId, ModuleInfo>,
    /// Where the next variable goes: above the arena, in the simulator's.
    variables: DeviceAddr,
    launches: File,
}

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().collect();
    let launches = args[1].clone();
    if args.len() == 2 {
        evenbeat_runtime::worker::run(|setup| Ok(Box::new(StandIn::open(setup, &launches)?)))
            .unwrap();
        return ExitCode::SUCCESS;
    }
    let folder = tempfile::tempdir().unwrap();
    let key = SecretKey::generate();
    let client = SecretKey::generate();
    let public = key.public().to_string();
    let key_file = folder.path().join("key");
    client.save(&key_file).unwrap();
    let worker = Box::new(move |_| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg(&launches);
        command
    });
    let clients = vec![client.public()];
    let modes = vec![Mode::Encrypted, Mode::Baseline];
    let gpus = GpuSummary::unopened(args[2].parse().unwrap(), true);
    let config = Config { key, clients, modes, gpus, worker };
    let server = Server::bind("127.0.0.1:0", config).unwrap();
    let address = server.address().unwrap().to_string();
    std::thread::spawn(move || server.run());

    let mut run = Command::new(&args[3]);
    run.args(["run", "--server", &address, "--server-key", &public, "--gpus", &args[2]]);
    let status = run.arg("--key").arg(key_file).args(&args[4..]).status().unwrap();
    ExitCode::from(status.code().unwrap_or(255) as u8)
}

impl StandIn {
    fn open(setup: Setup, launches: &str) -> Result<Self, DeviceError> {
        const VARIABLE_BYTES: u64 = 256 << 20;
        let setup = Setup { arena_bytes: Some((8 << 30) + VARIABLE_BYTES), ..setup };
        let sim = SimGpu::open(&SimConfig::default(), &setup)?;
        let numbers = include_str!("h100.txt").lines().skip(1).flat_map(str::split_whitespace);
        let attributes: Vec<_> =
            [None].into_iter().chain(numbers.map(|it| it.parse().ok())).collect();
        let read = |number: usize| attributes[number].unwrap_or(0i32) as u32;
        let clusters = |blocks| {
            (1..=32).map(move |size| {
                GROUPS
                    .iter()
                    .filter(|&&units| units >= size)
                    .map(|units| units * blocks / size)
                    .sum()
            })
        };
        let arena = Extent { len: sim.info().arena.len - VARIABLE_BYTES, ..sim.info().arena };
        let info = DeviceInfo {
            vendor: Vendor::Nvidia,
            name: "NVIDIA H100 80GB HBM3".into(),
            arch: "sm_90".into(),
            arena,
            page_bytes: sim.info().page_bytes,
            compute_units: GROUPS.iter().sum(),
            wave_size: read(10),
            max_block: [2, 3, 4].map(read),
            max_grid: [5, 6, 7].map(read),
            block_shared_bytes: read(97),
            unit_shared_bytes: read(81),
            unit_threads: read(39),
            unit_registers: read(82),
            nvidia: NvidiaInfo {
                version: 13000,
                driver: Some("580.65.06".into()),
                link: Some([5, 16]),
                clusters: (1..=8).map(|blocks| clusters(blocks).collect()).collect(),
                attributes,
            },
            ..sim.info().clone()
        };
        let launches = File::options().append(true).create(true).open(launches).unwrap();
        Ok(Self {
            sim,
            info,
            modules: HashMap::new(),
            variables: arena.addr.offset(arena.len),
            launches,
        })
    }
}

/// Arrays and textures are only numbers, since no kernel runs.
fn make(ModuleId(number): ModuleId, object: &Object) -> Result<ModuleInfo, DeviceError> {
    let kernel = |name: &str| KernelInfo {
        name: name.into(),
        params: (0..10).map(|at| Param { offset: 8 * at, size: 8 }).collect(),
        max_block_threads: 1024,
        ..KernelInfo::default()
    };
    match *object {
        Object::Limit(..) => Ok(Made::Limit.info()),
        // Its log shows what it was asked.
        Object::Compiled(ref options, _) => Ok(Made::Compiled(format!("{options:?}"), 128).info()),
        Object::Link(..) => Err(Object::unsupported()),
        Object::Texture(..) => Ok(Made::Texture(number.into()).info()),
        Object::Array(_, levels) => {
            let made = Made::Array(number, vec![1; levels.unwrap_or(1) as usize]);
            Ok(ModuleInfo { kernels: ARRAY_KERNELS.map(kernel).into(), ..made.info() })
        }
    }
}

impl Device for StandIn {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn sensors(&mut self) -> Sensors {
        self.sim.sensors()
    }

    fn load(&mut self, module: ModuleId, image: &[u8]) -> Result<ModuleInfo, DeviceError> {
        if std::env::var_os("STAND_IN_IS_FULL").is_some() {
            return Err(DeviceError::NotLoaded(LoadFault::OutOfMemory, "it is full".into()));
        }
        if let Some(object) = Object::in_image(image)? {
            writeln!(self.launches, "load {} bytes", image.len()).unwrap();
            return Ok(self.modules.entry(module).or_insert(make(module, &object)?).clone());
        }
        let code = evenbeat_codeobj::nvidia::code(image, "sm_90").ok();
        let info = code.and_then(|code| cubin::read(&code, &mut self.variables));
        let info = info.ok_or_else(|| DeviceError::Refused("the stand-in takes no PTX".into()))?;
        writeln!(self.launches, "load {} bytes", image.len()).unwrap();
        Ok(self.modules.entry(module).or_insert(info).clone())
    }

    fn spare_bytes(&mut self) -> Result<u64, DeviceError> {
        self.sim.spare_bytes()
    }

    fn unload(&mut self, module: ModuleId) -> Result<(), DeviceError> {
        writeln!(self.launches, "unload").unwrap();
        self.modules.remove(&module);
        Ok(())
    }

    fn launch(&mut self, queue: Queue, launch: &Launch) -> Result<(), DeviceError> {
        let Launch { grid, block, cluster, shared_bytes, args, .. } = launch;
        let name = &self.modules[&launch.module].kernels[launch.kernel as usize].name;
        let args: String = args.iter().take(32).map(|byte| format!("{byte:02x}")).collect();
        let line = format!("{name} {grid:?} {block:?} {cluster:?} {shared_bytes} {args}\n");
        self.launches.write_all(line.as_bytes()).unwrap();
        self.sim.builtin(queue, &Builtin::NoOp)
    }

    fn private_memory(&self) -> DeviceAddr {
        self.sim.private_memory()
    }

    fn builtin(&mut self, queue: Queue, kernel: &Builtin) -> Result<(), DeviceError> {
        self.sim.builtin(queue, kernel)
    }

    fn host_buffer(&mut self, buffer: HostBuffer) -> &mut [u8] {
        self.sim.host_buffer(buffer)
    }

    fn lend(&mut self, buffer: HostBuffer) -> LentBuffer {
        self.sim.lend(buffer)
    }

    fn take_back(&mut self, lent: LentBuffer) -> HostBuffer {
        self.sim.take_back(lent)
    }

    fn dma(&mut self, queue: Queue, dma: Dma) -> Result<(), DeviceError> {
        self.sim.dma(queue, dma)
    }

    fn signal(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.sim.signal(queue, fence)
    }

    fn reached(&mut self, fence: Fence) -> Result<bool, DeviceError> {
        self.sim.reached(fence)
    }

    fn wait(&mut self, queue: Queue, fence: Fence) -> Result<(), DeviceError> {
        self.sim.wait(queue, fence)
    }

    fn elapsed(&mut self, from: Fence, to: Fence) -> Result<i64, DeviceError> {
        self.sim.elapsed(from, to)
    }

    fn move_page(&mut self, step: Option<PageMove>) -> Result<(), DeviceError> {
        self.sim.move_page(step)
    }

    fn page_moved(&mut self) -> Result<Option<bool>, DeviceError> {
        self.sim.page_moved()
    }

    fn drain(&mut self) -> Result<(), DeviceError> {
        self.sim.drain()
    }

    fn advance(&mut self, now: Duration) -> Option<Duration> {
        self.sim.advance(now)
    }
}
