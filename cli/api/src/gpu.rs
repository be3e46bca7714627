//! A GPU and the code on it.

use std::sync::Arc;

use evenbeat_core::device::DeviceInfo;
use evenbeat_guest::{self as guest, GpuId, Process};

use super::{Error, ErrorKind};

/// One of a session's GPUs. Queries cost no round trip.
#[derive(Clone)]
pub struct Gpu {
    pub(super) process: Arc<Process>,
    pub(super) id: GpuId,
}

impl Gpu {
    /// Its product name.
    pub fn name(&self) -> &str {
        &self.info().name
    }

    /// The target to build code for, without features: `gfx90a`, `gfx942`, `sm_90`.
    pub fn arch(&self) -> &str {
        let arch = &self.info().arch;
        arch.split_once(':').map_or(arch, |(processor, _)| processor)
    }

    /// The compute units that kernels run on, the reserved ones left out.
    pub fn compute_units(&self) -> u32 {
        self.info().compute_units
    }

    /// The memory that buffers can take in all.
    pub fn memory_bytes(&self) -> u64 {
        self.info().arena.len
    }

    /// Loads a code object or an offload bundle for an AMD GPU, or PTX, a cubin or a fat binary
    /// for an NVIDIA one. It stays loaded until the session ends.
    ///
    /// A load shows on the server's bus, so load all code first, in the opening phase.
    pub fn load(&self, image: &[u8]) -> Result<Module, Error> {
        let module = self.process.modules().load(self.id, image).map_err(Error::guest)?;
        self.process.modules().wait_loaded(&module).map_err(Error::guest)?;
        Ok(Module { gpu: self.clone(), module })
    }

    /// Waits for all its streams.
    pub fn wait(&self) -> Result<(), Error> {
        self.process.streams().synchronize_gpu(self.id).map_err(Error::guest)
    }

    pub(super) fn all(process: Process) -> Vec<Self> {
        let process = Arc::new(process);
        GpuId::all(process.gpus().len()).map(|id| Self { process: process.clone(), id }).collect()
    }

    pub(super) fn check_session(&self, other: &Self) -> Result<(), Error> {
        let same = Arc::ptr_eq(&self.process, &other.process);
        same.then_some(())
            .ok_or_else(|| Error::new(ErrorKind::Invalid, "it belongs to another session"))
    }

    fn info(&self) -> &DeviceInfo {
        self.process.gpu(self.id)
    }
}

/// Code on a GPU. It is unloaded once it, its kernels and its variables have all been dropped.
pub struct Module {
    pub(super) gpu: Gpu,
    pub(super) module: guest::Module,
}

impl Module {
    /// A kernel, by its symbol. Declare it `extern "C"` to keep that from being mangled.
    pub fn kernel(&self, name: &str) -> Result<Kernel, Error> {
        let kernel = self.gpu.process.modules().kernel(&self.module, name).map_err(Error::guest)?;
        Ok(Kernel { gpu: self.gpu.clone(), kernel })
    }
}

/// A function that a [`Stream`](crate::Stream) can launch.
#[derive(Clone)]
pub struct Kernel {
    pub(super) gpu: Gpu,
    pub(super) kernel: guest::Kernel,
}
