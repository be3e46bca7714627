//! A loaded kernel: its packet, and the arguments that a runtime fills in.

use evenbeat_backend_driver::Dispatch;
use evenbeat_codeobj::Kernel;
use evenbeat_core::device::{AmdKernel, DeviceAddr, DeviceInfo, Param};

use super::hostcalls::Layout;
use super::queue::Place;
use super::sys;

/// What HIP gives a kernel whose compiler could not bound its stack.
pub const STACK_BYTES: u32 = 1024;
/// The most that HIP lets a program raise that to.
pub const MOST_STACK_BYTES: u64 = (128 << 10) - 16;

pub struct Function {
    pub name: String,
    /// The size of its explicit and hidden arguments together.
    pub kernarg_bytes: usize,
    pub calls_host: bool,
    descriptor: u64,
    hidden: Vec<(Hidden, Param)>,
    shared_bytes: u32,
    private_bytes: u32,
    has_dynamic_stack: bool,
    needs: AmdKernel,
}

/// The hidden arguments that are not zero. A number is an axis.
#[derive(Clone, Copy)]
enum Hidden {
    Blocks(u8),
    BlockThreads(u8),
    Remainder(u8),
    Dimensions,
    SharedBytes,
    SharedBase,
    PrivateBase,
    Queue,
    Hostcalls,
    PrintBuffer,
    HeapState,
    GridBarrier,
}

impl Function {
    pub fn new(kernel: &Kernel, descriptor: u64) -> Self {
        let hidden = kernel.hidden.iter();
        Self {
            name: kernel.info.name.clone(),
            kernarg_bytes: kernel.kernarg_bytes as usize,
            calls_host: kernel.info.calls_host,
            descriptor,
            hidden: hidden.filter_map(|arg| Some((Hidden::named(&arg.kind)?, arg.param))).collect(),
            shared_bytes: kernel.info.shared_bytes,
            private_bytes: kernel.info.private_bytes,
            has_dynamic_stack: kernel.dynamic_stack,
            needs: kernel.info.amd,
        }
    }

    /// Its packet, but for the arguments. It has no signal, so nothing tells the host of its end.
    pub fn packet(&self, dispatch: &Dispatch<'_>, stack_bytes: u32) -> sys::Kernel {
        let least_private = if self.has_dynamic_stack { stack_bytes } else { 0 };
        let [x, y, z] = dispatch.block.map(|threads| threads as u16);
        sys::Kernel {
            block: [x, y, z, 0],
            threads: threads(dispatch),
            private_bytes: self.private_bytes.max(least_private),
            shared_bytes: self.shared_bytes + dispatch.shared_bytes,
            descriptor: self.descriptor,
            ..Default::default()
        }
    }

    /// Writes all its arguments, which must fit, into a queue's slot. Only a cooperative launch has a barrier.
    pub fn fill(
        &self,
        slot: &mut [u8],
        place: Place,
        dispatch: &Dispatch<'_>,
        hostcalls: Layout,
        barrier: DeviceAddr,
    ) {
        let (explicit, rest) = slot[..self.kernarg_bytes].split_at_mut(dispatch.args.len());
        explicit.copy_from_slice(dispatch.args);
        rest.fill(0);
        let threads = threads(dispatch).map(u64::from);
        let block = dispatch.block.map(u64::from);
        for &(kind, Param { offset, size }) in &self.hidden {
            let value = match kind {
                Hidden::Blocks(axis) => threads[axis as usize] / block[axis as usize],
                Hidden::BlockThreads(axis) => block[axis as usize],
                Hidden::Remainder(axis) => threads[axis as usize] % block[axis as usize],
                Hidden::Dimensions => 3,
                Hidden::SharedBytes => dispatch.shared_bytes.into(),
                Hidden::SharedBase => place.shared_base.into(),
                Hidden::PrivateBase => place.private_base.into(),
                Hidden::Queue => place.queue,
                Hidden::Hostcalls => hostcalls.buffer(place.number).0,
                Hidden::PrintBuffer => hostcalls.print_buffer().0,
                Hidden::HeapState => hostcalls.heap_state().0,
                Hidden::GridBarrier => barrier.0,
            };
            let len = size.min(8) as usize;
            slot[offset as usize..][..len].copy_from_slice(&value.to_le_bytes()[..len]);
        }
    }

    /// The blocks of a launch that one of HIP's units holds at once.
    pub fn resident_blocks(&self, gpu: &DeviceInfo, dispatch: &Dispatch<'_>) -> u32 {
        let shared_bytes = u64::from(self.shared_bytes) + u64::from(dispatch.shared_bytes);
        self.needs.resident_blocks(gpu, dispatch.block.iter().product(), shared_bytes)
    }
}

impl Hidden {
    fn named(kind: &str) -> Option<Self> {
        let kind = kind.strip_prefix("hidden_")?;
        let axis = ["_x", "_y", "_z"].iter().position(|axis| kind.ends_with(axis));
        Some(match (axis.map_or(kind, |_| &kind[..kind.len() - 2]), axis.map(|it| it as u8)) {
            ("block_count", Some(axis)) => Self::Blocks(axis),
            ("group_size", Some(axis)) => Self::BlockThreads(axis),
            ("remainder", Some(axis)) => Self::Remainder(axis),
            ("grid_dims", None) => Self::Dimensions,
            ("dynamic_lds_size", None) => Self::SharedBytes,
            ("shared_base", None) => Self::SharedBase,
            ("private_base", None) => Self::PrivateBase,
            ("queue_ptr", None) => Self::Queue,
            ("hostcall_buffer", None) => Self::Hostcalls,
            ("printf_buffer", None) => Self::PrintBuffer,
            ("heap_v1", None) => Self::HeapState,
            ("multigrid_sync_arg", None) => Self::GridBarrier,
            _ => return None,
        })
    }
}

fn threads(dispatch: &Dispatch<'_>) -> [u32; 3] {
    let Dispatch { grid, block, short_by, .. } = dispatch;
    [0, 1, 2].map(|i| grid[i].wrapping_mul(block[i]).wrapping_sub(short_by[i].into()))
}
