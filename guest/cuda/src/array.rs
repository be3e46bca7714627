//! What is CUDA's own about arrays. The server's driver checks the rest.

use evenbeat_core::device::{ArrayShape, DeviceInfo, Format};
use evenbeat_guest_common::entry::refuse_call;
use evenbeat_guest_common::ffi::Out;
use evenbeat_guest_common::status::{Error, Result};

use crate::runtime::Runtime;

/// The largest element, which a kernel reads or writes at once.
const ROW_ALIGNMENT: u64 = 16;
const MAXIMUM_TEXTURE1D_WIDTH: u32 = 21;
const MAXIMUM_SURFACE1D_WIDTH: u32 = 55;
const MAXIMUM_TEXTURE1D_LINEAR_WIDTH: u32 = 69;

/// Copies go through a surface, which arrays of some kinds cannot have.
pub fn rows(gpu: &DeviceInfo, shape: &ArrayShape) -> Result<[u64; 2]> {
    if matches!(shape.format.code, 0x91..=0xb5) {
        return Err(refuse_call("with a compressed format or one for video"));
    }
    let known = ArrayShape::LAYERED | ArrayShape::SURFACE | ArrayShape::CUBE | ArrayShape::GATHER;
    if shape.flags & !known != 0 {
        return Err(refuse_call("of a sparse array, or of one for graphics"));
    }
    let [surface, texture] = [MAXIMUM_SURFACE1D_WIDTH, MAXIMUM_TEXTURE1D_WIDTH]
        .map(|it| gpu.nvidia.attribute(it).unwrap_or(0) as u64);
    if matches!(shape.size, [width, 0, 0] if width > surface && width <= texture) {
        return Err(refuse_call(&format!("in one dimension of over {surface} elements")));
    }
    Ok([ROW_ALIGNMENT; 2])
}

pub fn most_linear_width(rt: &Runtime, out: Out<u64>, format: Format, device: i32) -> Result {
    format.bytes().ok_or(Error::InvalidValue)?;
    out.set(rt.attribute(rt.gpu(device)?, MAXIMUM_TEXTURE1D_LINEAR_WIDTH)? as u64)
}
