//! Modules and launches.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, Once, Weak};

use bytes::Bytes;
use evenbeat_core::device::{
    BadLaunch, Extent, GpuId, KernelInfo, Launch, ModuleId, ModuleInfo, Vendor,
};
use evenbeat_core::limits::{ARGUMENT_BYTES, PIECE_BYTES};
use evenbeat_core::program::{GpuOp, Question, Request, StreamId};

use crate::buffers::{Buffers, Kind};
use crate::coherence::Writes;
use crate::link::{Link, Loading};
use crate::{Args, Error, Process, lock};

/// Code that is on the GPU or on its way. It stays there while any clone or any of its kernels lives,
/// and until the work that was enqueued by then is done.
#[derive(Clone)]
pub struct Module(Arc<Lease>);

struct Lease {
    loading: Loading,
    gpu: GpuId,
    link: Weak<Link>,
    buffers: Weak<Mutex<Buffers>>,
}

impl Drop for Lease {
    /// One that has yet to load stays until its process ends.
    fn drop(&mut self) {
        let link = self.link.upgrade().filter(|link| link.socket.get().is_ok());
        let (Some(link), Some(buffers)) = (link, self.buffers.upgrade()) else { return };
        let Some(Ok(loaded)) = self.loading.get() else { return };
        let mut buffers = lock(&buffers);
        loaded.info.globals.iter().for_each(|global| buffers.forget_variable(global.extent.addr));
        drop(buffers);
        link.send(&Request::Unload(self.gpu, loaded.id));
    }
}

impl Module {
    /// The GPU that it is for.
    pub fn gpu(&self) -> GpuId {
        self.0.gpu
    }
}

/// A kernel of a loaded module.
#[derive(Clone)]
pub struct Kernel {
    module: Arc<Loaded>,
    index: u32,
    gpu: GpuId,
    _lease: Arc<Lease>,
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.module, &other.module) && self.index == other.index
    }
}

impl Kernel {
    /// The GPU that it is on.
    pub fn gpu(&self) -> GpuId {
        self.gpu
    }

    /// Its arguments and needs.
    pub fn info(&self) -> &KernelInfo {
        &self.module.info.kernels[self.index as usize]
    }

    /// Whether it is certain that the argument at an offset is a pointer.
    pub(crate) fn declares_pointer(&self, offset: u32) -> bool {
        let KernelInfo { name, params, pointers, .. } = self.info();
        let by_name = || {
            let declared = evenbeat_codeobj::pointer_parameters(name)?;
            let index =
                params.iter().position(|param| param.offset == offset && param.size == 8)?;
            Some(declared.len() == params.len() && declared[index])
        };
        pointers.contains(&offset) || by_name() == Some(true)
    }
}

/// The shape of a launch. Its fields are those of [`Launch`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grid {
    /// Blocks in the grid.
    pub blocks: [u32; 3],
    /// Threads in a block.
    pub block: [u32; 3],
    /// Threads missing from the last block of each dimension.
    pub short_by: [u16; 3],
    /// Blocks in a cluster, or zeros for none.
    pub cluster: [u8; 3],
    /// Bytes of shared memory per block, beyond what the kernel declares.
    pub shared_bytes: u32,
    /// Whether all blocks must be resident at once.
    pub cooperative: bool,
}

impl Process {
    /// The code that a GPU needs out of an image, which may be a bundle for several.
    pub fn select<'a>(&self, gpu: GpuId, image: &'a [u8]) -> Result<Cow<'a, [u8]>, Error> {
        match self.gpu(gpu).vendor {
            Vendor::Amd => Ok(evenbeat_codeobj::select(image, &self.gpu(gpu).arch.parse()?)?),
            Vendor::Nvidia => Ok(evenbeat_codeobj::nvidia::select(image, &self.gpu(gpu).arch)?),
        }
    }

    /// Sends the [selected](Self::select) code of an image, without waiting for the GPU.
    pub fn load(&self, gpu: GpuId, image: &[u8]) -> Result<Module, Error> {
        let code = self.select(gpu, image)?;
        let loading = Loading::default();
        let question = {
            let mut state = self.link.state()?;
            let question = Question(state.number());
            state.loads.insert(question, loading.clone());
            question
        };
        let _alone = lock(&self.loading);
        for part in code.chunks(PIECE_BYTES) {
            self.link.send(&Request::Code(gpu, Bytes::copy_from_slice(part)));
        }
        self.link.send(&Request::Load(question, gpu));
        let link = Arc::downgrade(&self.link);
        Ok(Module(Arc::new(Lease { loading, gpu, link, buffers: Arc::downgrade(&self.buffers) })))
    }

    /// Waits for the GPU to take or refuse a module.
    pub fn wait_loaded(&self, module: &Module) -> Result<(), Error> {
        self.loaded(module).map(drop)
    }

    /// All the kernels of a module. Waits for the module.
    pub fn kernels(&self, module: &Module) -> Result<Vec<Kernel>, Error> {
        let loaded = self.loaded(module)?;
        loaded.info.kernels.iter().map(|kernel| self.kernel(module, &kernel.name)).collect()
    }

    /// Whether a module has variables that the host can name. Waits for the module.
    pub fn has_variables(&self, module: &Module) -> Result<bool, Error> {
        Ok(!self.loaded(module)?.info.globals.is_empty())
    }

    /// The mangled names of a module's variables. Waits for the module.
    pub fn global_names(&self, module: &Module) -> Result<Vec<String>, Error> {
        Ok(self.loaded(module)?.info.globals.iter().map(|global| global.name.clone()).collect())
    }

    /// A kernel, by its mangled name. Waits for the module.
    pub fn kernel(&self, module: &Module, name: &str) -> Result<Kernel, Error> {
        let lease = module.0.clone();
        let gpu = module.gpu();
        let module = self.loaded(module)?;
        let index = *module.by_name.get(name).ok_or_else(|| Error::NoSymbol(name.into()))?;
        let mut buffers = self.buffers()?;
        module.noted.call_once(|| {
            let variables = module.info.globals.iter().filter(|global| global.extent.len > 0);
            variables.for_each(|global| buffers.note_variable(gpu, global.extent));
        });
        Ok(Kernel { module, index, gpu, _lease: lease })
    }

    /// A variable, by its mangled name, which copies can use from now on. Waits for the module.
    pub fn global(&self, module: &Module, name: &str) -> Result<Extent, Error> {
        let gpu = module.gpu();
        let module = self.loaded(module)?;
        let global = module.info.globals.iter().find(|global| global.name == name);
        let extent = global.ok_or_else(|| Error::NoSymbol(name.into()))?.extent;
        let mut buffers = self.buffers()?;
        if extent.len > 0 && !buffers.overlaps(extent) {
            buffers.insert(gpu, extent, Kind::Global, 0);
        }
        Ok(extent)
    }

    /// Enqueues a launch. `args` are laid out as [`KernelInfo::params`] says.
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
        if self.capture(stream, || self.launch_work(kernel, grid, &args))? {
            return Ok(());
        }
        let launch = GpuOp::Launch(self.prepare(kernel, grid, args)?);
        self.coherence[kernel.gpu.index()].enqueue(stream, launch, Writes::Any).map(drop)
    }

    /// Checks a launch, and makes its arguments fit for the GPU.
    pub(crate) fn prepare(
        &self,
        kernel: &Kernel,
        grid: Grid,
        mut args: Args,
    ) -> Result<Launch, Error> {
        if args.len() > ARGUMENT_BYTES {
            return Err(BadLaunch::Arguments { expected: ARGUMENT_BYTES, given: args.len() }.into());
        }
        self.share_arguments(kernel, &mut args)?;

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
            args: args.freeze(),
        };
        launch.check(self.gpu(kernel.gpu), kernel.info())?;
        if cooperative {
            self.check_resident(kernel, grid)?;
        }
        Ok(launch)
    }

    fn loaded(&self, module: &Module) -> Result<Arc<Loaded>, Error> {
        self.link.wait_for(|_| module.0.loading.get().cloned())?.0.map_err(Error::Refused)
    }

    fn check_resident(&self, kernel: &Kernel, grid: Grid) -> Result<(), Error> {
        if !self.gpu(kernel.gpu).cooperative {
            return Err(Error::Unsupported("cooperative launch on this GPU"));
        }
        let threads = grid.block.iter().product();
        let per_unit = self.resident_blocks(kernel, threads, grid.shared_bytes.into());
        let most = u64::from(per_unit) * u64::from(self.gpu(kernel.gpu).compute_units);
        let blocks: u128 = grid.blocks.iter().map(|&n| u128::from(n)).product();
        if blocks > most.into() { Err(Error::NotResident(most)) } else { Ok(()) }
    }
}

pub(crate) struct Loaded {
    id: ModuleId,
    info: ModuleInfo,
    by_name: HashMap<String, u32>,
    /// Tells the table of buffers about the variables.
    noted: Once,
}

impl Loaded {
    pub(crate) fn new(id: ModuleId, info: ModuleInfo) -> Self {
        let by_name = info.kernels.iter().map(|kernel| kernel.name.clone()).zip(0..).collect();
        Self { id, info, by_name, noted: Once::new() }
    }
}
