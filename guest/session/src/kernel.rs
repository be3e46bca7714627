//! Modules, their kernels, and the shape of a launch.

use std::sync::{Arc, Mutex, Weak};

use evenbeat_core::device::{GpuId, KernelInfo};
use evenbeat_core::program::Request;

use crate::buffers::Buffers;
use crate::channel::{Channel, Loaded, Loading};
use crate::os::lock;

/// Code that is on the GPU or on its way. It stays there while any clone or any of its kernels
/// lives, and until the work that was enqueued by then is done.
#[derive(Clone)]
pub struct Module(pub(crate) Arc<Lease>);

/// Dropping the last reference to it unloads the module.
pub(crate) struct Lease {
    pub(crate) loading: Loading,
    pub(crate) gpu: GpuId,
    pub(crate) channel: Weak<Channel>,
    pub(crate) buffers: Weak<Mutex<Buffers>>,
}

impl Drop for Lease {
    /// A module that has yet to load stays until its process ends.
    fn drop(&mut self) {
        let channel = self.channel.upgrade().filter(|channel| channel.check_not_forked().is_ok());
        let (Some(channel), Some(buffers)) = (channel, self.buffers.upgrade()) else { return };
        let Some(Ok(loaded)) = self.loading.get() else { return };
        let mut buffers = lock(&buffers);
        loaded.info.globals.iter().for_each(|global| buffers.forget_variable(global.extent.addr));
        drop(buffers);
        channel.send(&Request::Unload(self.gpu, loaded.id));
    }
}

impl Module {
    /// The GPU that it is for.
    pub fn gpu(&self) -> GpuId {
        self.0.gpu
    }

    /// Whether the GPU has taken or refused it.
    pub fn has_answer(&self) -> bool {
        self.0.loading.get().is_some()
    }
}

/// A kernel of a loaded module.
#[derive(Clone)]
pub struct Kernel {
    pub(crate) module: Arc<Loaded>,
    pub(crate) index: u32,
    pub(crate) gpu: GpuId,
    pub(crate) _lease: Arc<Lease>,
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

/// The shape of a launch. Its fields are those of
/// [`Launch`](evenbeat_core::device::Launch).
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
