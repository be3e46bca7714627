//! Submits a kernel through whichever of HIP's three calls can express its shape.

use std::ffi::c_void;
use std::ptr::null_mut;

use evenbeat_backend_driver::Dispatch;
use evenbeat_core::device::{DeviceAddr, DeviceError};
use zeroize::Zeroizing;

use super::module::Function;
use crate::image::{check_arguments, refused};
use crate::runtime::{Runtime, call};
use crate::sys;

pub fn launch(
    hip: &Runtime,
    queue: sys::Stream,
    function: &Function,
    dispatch: &Dispatch<'_>,
    hostcalls: DeviceAddr,
) -> Result<(), DeviceError> {
    let &Dispatch { grid, block, short_by, shared_bytes: shared, cooperative, args, .. } = dispatch;
    check_arguments(&function.name, function.kernarg_bytes)?;
    // The runtime reads wherever the kernel's metadata says, whatever length it is given.
    let mut buffer = Zeroizing::new(vec![0; function.kernarg_bytes.max(args.len())]);
    buffer[..args.len()].copy_from_slice(args);
    let mut len = args.len();
    for &(offset, place) in &function.buffers {
        buffer[offset..][..8].copy_from_slice(&hostcalls.offset(place).0.to_le_bytes());
        len = len.max(offset + 8);
    }
    let mut extra = sys::extra(buffer.as_ptr(), &len);
    let extra = extra.as_mut_ptr().cast();
    let kernel = function.handle;
    let [bx, by, bz] = block;

    if cooperative {
        let launch = hip.hipModuleLaunchCooperativeKernel;
        let launch = launch.ok_or_else(|| refused("a cooperative launch needs ROCm 5.5"))?;
        let param = |offset| buffer.as_ptr().wrapping_add(offset as usize) as *mut c_void;
        let mut params: Vec<_> = function.params.iter().map(|p| param(p.offset)).collect();
        let [x, y, z] = grid;
        let params = params.as_mut_ptr();
        // SAFETY: the handles are live, and each argument points into the buffer.
        let status = unsafe { launch(kernel, x, y, z, bx, by, bz, shared, queue, params) };
        hip.check("hipModuleLaunchCooperativeKernel", status)
    } else if short_by != [0; 3] {
        let launch = hip.hipExtModuleLaunchKernel;
        let launch = launch.ok_or_else(|| refused("this runtime cannot launch a partial block"))?;
        let threads = |i: usize| grid[i].wrapping_mul(block[i]).wrapping_sub(short_by[i].into());
        let [x, y, z] = [0, 1, 2].map(threads);
        let shared = shared as usize;
        let none = <_>::default();
        // SAFETY: the handles are live, and the buffer holds every argument.
        let status = unsafe {
            launch(kernel, x, y, z, bx, by, bz, shared, queue, null_mut(), extra, none, none, 0)
        };
        hip.check("hipExtModuleLaunchKernel", status)
    } else {
        let [x, y, z] = grid;
        let params = null_mut();
        // SAFETY: the handles are live, and the buffer holds every argument.
        unsafe {
            call!(
                hip,
                hipModuleLaunchKernel(kernel, x, y, z, bx, by, bz, shared, queue, params, extra)
            )
        }
    }
}

/// The blocks of a launch that one unit holds at once.
pub fn resident_blocks(
    hip: &Runtime,
    function: &Function,
    dispatch: &Dispatch<'_>,
) -> Result<u32, DeviceError> {
    let threads = dispatch.block.iter().product::<u32>() as i32;
    let kernel = function.handle;
    let shared = dispatch.shared_bytes as usize;
    let mut each = 0;
    // SAFETY: the function is live, and the pointer is to a local.
    unsafe {
        call!(
            hip,
            hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(&mut each, kernel, threads, shared)
        )
    }?;
    Ok(each.max(0) as u32)
}
