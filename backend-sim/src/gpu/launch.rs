//! Does a runtime's part of a launch: the dispatch packet and the hidden arguments.

use std::sync::Arc;

use evenbeat_codeobj::{HiddenArg, Kernel};
use evenbeat_core::device::{KernelInfo, Launch};

use super::engine::StartedWork;
use super::{hostcall, layout};
use crate::arch::{PRIVATE_APERTURE, SHARED_APERTURE};
use crate::{Dispatch, Fault, Machine};

// Offsets in a queue's launch area, which starts with the packet.
const QUEUE: u64 = 0x100;
const GRID_SYNC: u64 = 0x200;
const KERNARG: u64 = 0x1000;

pub struct LoadedKernel {
    pub info: KernelInfo,
    hidden: Vec<HiddenArg>,
    kernarg_bytes: u32,
    descriptor: u64,
}

impl LoadedKernel {
    pub fn new(kernel: Kernel, base: u64) -> Self {
        let Kernel { info, hidden, kernarg_bytes, descriptor_addr, .. } = kernel;
        Self { info, hidden, kernarg_bytes, descriptor: base + descriptor_addr }
    }
}

/// A launch that has passed its checks.
pub struct KernelLaunch {
    pub kernel: Arc<LoadedKernel>,
    pub launch: Launch,
}

impl KernelLaunch {
    /// Fills the launch area of a queue, for its item number `id`.
    pub fn start(
        &self,
        machine: &mut Machine,
        queue: usize,
        id: u64,
    ) -> Result<StartedWork, Fault> {
        let Self { kernel, launch } = self;
        let area = layout::launch_area(queue);
        let threads = |i: usize| {
            launch.grid[i].wrapping_mul(launch.block[i]).wrapping_sub(launch.short_by[i].into())
        };
        let dispatch = Dispatch {
            descriptor: kernel.descriptor,
            kernarg: area + KERNARG,
            grid: std::array::from_fn(threads),
            block: launch.block.map(|n| n as u16),
            shared_bytes: kernel.info.shared_bytes + launch.shared_bytes,
            packet: area,
            queue: area + QUEUE,
            id,
        };
        let mut args = launch.args.to_vec();
        args.resize(args.len().max(kernel.kernarg_bytes as usize) + 8, 0);
        for HiddenArg { kind, param } in &kernel.hidden {
            let value = self.hidden(kind, &dispatch).to_le_bytes();
            let len = value.len().min(param.size as usize);
            args[param.offset as usize..][..len].copy_from_slice(&value[..len]);
        }
        let memory = &mut machine.memory;
        memory.write(dispatch.kernarg, &args)?;
        memory.write(dispatch.packet, &self.packet(&dispatch))?;
        // The high words of both apertures, where an `amd_queue_t` has them.
        let apertures = SHARED_APERTURE >> 32 | PRIVATE_APERTURE;
        memory.set_word(dispatch.queue + 0x40, apertures)?;
        if launch.cooperative {
            // The device library's `mg_info`: four words for several grids, a barrier and its blocks.
            let info = [0, 0, 0, 0, 0, launch.grid.into_iter().map(u64::from).product()];
            memory.write(area + GRID_SYNC, info.map(u64::to_le_bytes).as_flattened())?;
        }
        Ok(StartedWork::Kernel {
            grid: Box::new(machine.new_grid(&dispatch)?),
            cooperative: launch.cooperative,
            calls_host: kernel.info.calls_host,
        })
    }

    fn hidden(&self, kind: &str, dispatch: &Dispatch) -> u64 {
        let kind = kind.trim_start_matches("hidden_");
        let axis = ["_x", "_y", "_z"].iter().position(|axis| kind.ends_with(axis));
        if let Some(i) = axis {
            let grid = u64::from(dispatch.grid[i]);
            let block = u64::from(dispatch.block[i]);
            return match &kind[..kind.len() - 2] {
                "block_count" => grid / block,
                "group_size" => block,
                "remainder" => grid % block,
                _ => 0,
            };
        }
        match kind {
            "grid_dims" => dimensions(dispatch).into(),
            "dynamic_lds_size" => self.launch.shared_bytes.into(),
            "shared_base" => SHARED_APERTURE >> 32,
            "private_base" => PRIVATE_APERTURE >> 32,
            "queue_ptr" => dispatch.queue,
            "hostcall_buffer" => hostcall::BUFFER,
            "printf_buffer" => hostcall::FULL_PRINTF_BUFFER,
            "heap_v1" => hostcall::HEAP_STATE,
            "multigrid_sync_arg" if self.launch.cooperative => dispatch.packet + GRID_SYNC,
            _ => 0,
        }
    }

    /// An `hsa_kernel_dispatch_packet_t`.
    fn packet(&self, dispatch: &Dispatch) -> Vec<u8> {
        const KERNEL_DISPATCH: u16 = 2;
        let [x, y, z] = dispatch.block;
        let grid = dispatch.grid;
        let halves = [KERNEL_DISPATCH, dimensions(dispatch), x, y, z, 0].map(u16::to_le_bytes);
        let words =
            [grid[0], grid[1], grid[2], self.kernel.info.private_bytes, dispatch.shared_bytes];
        let addresses = [dispatch.descriptor, dispatch.kernarg, 0, 0].map(u64::to_le_bytes);
        [
            halves.as_flattened(),
            words.map(u32::to_le_bytes).as_flattened(),
            addresses.as_flattened(),
        ]
        .concat()
    }
}

fn dimensions(dispatch: &Dispatch) -> u16 {
    dispatch.grid.iter().rposition(|&threads| threads > 1).map_or(1, |last| last as u16 + 1)
}
