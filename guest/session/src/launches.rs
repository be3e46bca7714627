//! Launching kernels, and how much of one a GPU holds at once.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use evenbeat_core::device::{BadLaunch, DeviceInfo, Launch, Vendor};
use evenbeat_core::limits::ARGUMENT_BYTES;
use evenbeat_core::program::{GpuOp, Request, StreamId};

use crate::args::Args;
use crate::capture::Captures;
use crate::coherence::{CoherenceSet, Writes};
use crate::error::{Error, Unsupported};
use crate::gpus::Gpus;
use crate::kernel::{Grid, Kernel};
use crate::memory::PointerSharing;
use crate::work::{Action, Work};

/// NVIDIA splits a compute unit's registers among four SIMDs.
const SIMDS: u32 = 4;

/// Checks and enqueues launches.
pub struct Launches {
    pub(crate) gpus: Arc<Gpus>,
    pub(crate) coherence: Arc<CoherenceSet>,
    pub(crate) pointers: Arc<PointerSharing>,
    pub(crate) captures: Arc<Captures>,
}

impl Launches {
    /// Enqueues a launch. `args` are laid out as
    /// [`KernelInfo::params`](evenbeat_core::device::KernelInfo::params) says.
    pub fn launch(
        &self,
        stream: StreamId,
        kernel: &Kernel,
        grid: Grid,
        args: Args,
    ) -> Result<(), Error> {
        if kernel.gpu != stream.gpu() {
            return Err(Error::WrongGpu);
        }
        if self.captures.capture(stream, || self.launch_work(kernel, grid, &args))? {
            return Ok(());
        }
        let launch = GpuOp::Launch(self.prepare(kernel, grid, args)?);
        self.coherence.of(kernel.gpu).enqueue(stream, launch, Writes::Any).map(drop)
    }

    /// Says that a local GPU might start dependent kernels before a stream's latest has ended. Here they
    /// wait for it, so if it polls for them the client ends that with an error.
    pub fn note_dependants(&self, stream: StreamId) -> Result<(), Error> {
        if self.captures.info(stream)?.is_some() {
            self.note_dependants_in_graphs();
            return Ok(());
        }
        let channel = &self.captures.channel;
        let state = channel.state()?;
        let busy = state.order.frontier(stream)?.into_iter().filter(|end| end.stream == stream);
        busy.for_each(|end| channel.send(&Request::HoldsDependants(end)));
        Ok(())
    }

    /// The same, for the kernels of every graph from now on.
    pub fn note_dependants_in_graphs(&self) {
        self.captures.has_dependants.store(true, Ordering::Relaxed);
    }

    /// A node's launch, on the kernel's GPU. `args` are laid out as for [`launch`](Self::launch).
    pub fn launch_work(&self, kernel: &Kernel, grid: Grid, args: &[u8]) -> Result<Work, Error> {
        let action = Action::Launch(kernel.clone(), grid, Bytes::copy_from_slice(args));
        Ok(Work::on_gpu(
            action,
            kernel.gpu(),
            Some(GpuOp::Launch(self.prepare(kernel, grid, Args::lasting(args))?)),
        ))
    }

    /// The threads of a kernel that one compute unit has the registers and the room for.
    pub fn resident_threads(&self, kernel: &Kernel) -> u32 {
        let gpu = self.gpus.get(kernel.gpu());
        if gpu.vendor == Vendor::Amd {
            return kernel.info().amd.resident_threads(gpu);
        }
        let wave = gpu.wave_size.max(1);
        let waves_per_simd = gpu.waves_by_registers(wave, kernel.info().registers);
        gpu.unit_threads.min(waves_per_simd.max(1) * SIMDS * wave)
    }

    /// The blocks of a kernel that one compute unit holds at once.
    pub fn resident_blocks(&self, kernel: &Kernel, threads: u32, shared_bytes: u64) -> u32 {
        let gpu = self.gpus.get(kernel.gpu());
        if threads == 0 || threads > gpu.max_block_threads {
            return 0;
        }
        let shared = shared_bytes.saturating_add(kernel.info().shared_bytes.into());
        if gpu.vendor == Vendor::Amd {
            return kernel.info().amd.resident_blocks(gpu, threads, shared);
        }
        let whole_waves = threads.next_multiple_of(gpu.wave_size.max(1));
        let by_shared = u64::from(gpu.unit_shared_bytes).checked_div(allotted(gpu, shared));
        let by_threads = self.resident_threads(kernel) / whole_waves;
        let by_count = kernel.info().nvidia.unit_blocks;
        by_threads.min(by_count).min(by_shared.map_or(u32::MAX, |blocks| blocks as u32))
    }

    /// Checks a launch, and makes its arguments fit for the GPU.
    fn prepare(&self, kernel: &Kernel, grid: Grid, mut args: Args) -> Result<Launch, Error> {
        if args.len() > ARGUMENT_BYTES {
            return Err(BadLaunch::Arguments { expected: ARGUMENT_BYTES, given: args.len() }.into());
        }
        self.pointers.share_arguments(kernel, &mut args)?;

        let Grid { blocks, block, short_by, cluster, shared_bytes, cooperative } = grid;
        let launch = Launch {
            module: kernel.module.id,
            kernel: kernel.index,
            grid: blocks,
            block,
            short_by,
            cluster,
            shared_bytes,
            cooperative,
            owner: Default::default(),
            args: args.freeze(),
        };
        launch.check(self.gpus.get(kernel.gpu), kernel.info())?;
        if cooperative {
            self.check_resident(kernel, grid)?;
        }
        Ok(launch)
    }

    fn check_resident(&self, kernel: &Kernel, grid: Grid) -> Result<(), Error> {
        if !self.gpus.get(kernel.gpu).cooperative {
            return Err(Unsupported::CooperativeLaunch.into());
        }
        let threads = grid.block.iter().product();
        let per_unit = self.resident_blocks(kernel, threads, grid.shared_bytes.into());
        let most = u64::from(per_unit) * u64::from(self.gpus.get(kernel.gpu).compute_units);
        let blocks: u128 = grid.blocks.iter().map(|&n| u128::from(n)).product();
        if blocks > most.into() { Err(Error::NotResident(most)) } else { Ok(()) }
    }
}

/// The shared memory that a block takes from its unit on an NVIDIA GPU.
fn allotted(gpu: &DeviceInfo, bytes: u64) -> u64 {
    const RESERVED_SHARED_MEMORY_PER_BLOCK: u32 = 111;
    let reserved = gpu.nvidia.attribute(RESERVED_SHARED_MEMORY_PER_BLOCK);
    let granule = match reserved {
        None => 1,
        // That is so before Ampere.
        Some(0) => 256,
        Some(_) => 128,
    };
    (bytes.min(u32::MAX.into()) + u64::from(reserved.unwrap_or(0) as u32)).next_multiple_of(granule)
}
