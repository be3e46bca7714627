//! The driver's own copies and fills. The caller has made its context current.

use std::ptr::NonNull;

use evenbeat_core::device::{Builtin, DeviceError, Direction, Region};

use crate::api::{Api, Copy2D, CopySide, Handle, INVALID_VALUE, call};

/// Values of `CUmemorytype`.
const HOST: u32 = 1;
const GPU: u32 = 2;

/// # Safety
///
/// That of [`Driver::copy`](evenbeat_backend_driver::Driver::copy).
pub unsafe fn dma(
    api: &Api,
    stream: Handle,
    direction: Direction,
    host: NonNull<u8>,
    Region { addr, width, height, row_pitch, .. }: Region,
) -> Result<(), DeviceError> {
    let host = host.as_ptr();
    let len = width as usize;
    let on_host = CopySide {
        memory_type: HOST,
        host: host.expose_provenance(),
        pitch: width,
        ..CopySide::default()
    };
    let on_gpu =
        CopySide { memory_type: GPU, gpu: addr.0, pitch: row_pitch, ..CopySide::default() };
    // SAFETY: the caller promises the pinned bytes, and the driver checks the GPU's side.
    unsafe {
        let (from, to) = match (direction, height) {
            (Direction::Up, 1) => {
                return call!(api, cuMemcpyHtoDAsync_v2(addr.0, host, len, stream));
            }
            (Direction::Down, 1) => {
                return call!(api, cuMemcpyDtoHAsync_v2(host, addr.0, len, stream));
            }
            (Direction::Up, _) => (on_host, on_gpu),
            (Direction::Down, _) => (on_gpu, on_host),
        };
        call!(api, cuMemcpy2DAsync_v2(&Copy2D { from, to, width, height }, stream))
    }
}

/// Submits a copy or a fill of one row as a local program's would be, so that it gets past whatever
/// that does. Says whether it could.
pub fn replace_builtin(api: &Api, stream: Handle, kernel: &Builtin) -> Result<bool, DeviceError> {
    let is_row = |region: &Region| region.width > 0 && region.bytes() == region.width;
    // SAFETY: these calls take only numbers, and the driver checks the addresses.
    let status = unsafe {
        match *kernel {
            Builtin::Copy { from, to } if is_row(&to) => {
                (api.cuMemcpyDtoDAsync_v2)(to.addr.0, from.addr.0, to.width as usize, stream)
            }
            Builtin::Fill { to, pattern } if is_row(&to) && pattern == [pattern[0]; 4] => {
                (api.cuMemsetD8Async)(to.addr.0, pattern[0], to.width as usize, stream)
            }
            Builtin::Fill { to, pattern }
                if is_row(&to) && (to.addr.0 | to.width).is_multiple_of(4) =>
            {
                let word = u32::from_le_bytes(pattern);
                (api.cuMemsetD32Async)(to.addr.0, word, to.width as usize / 4, stream)
            }
            _ => return Ok(false),
        }
    };
    // The driver takes no range that spans two reservations, as pages that have left the arena may.
    if status == INVALID_VALUE {
        Ok(false)
    } else {
        api.check("a copy or fill", status).map(|()| true)
    }
}
