//! Finds the bytes of an image, for which a program passes only a pointer or a path.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use evenbeat_core::limits::MODULE_BYTES;
use evenbeat_guest_common::ffi::In;
use evenbeat_guest_common::status::{Error, Result};

/// A fat binary may hold a module of the largest size for each of several GPUs.
const FILE_BYTES: u64 = 8 * MODULE_BYTES as u64;
const WRAPPER_MAGIC: u32 = 0x4662_43b1;

/// `__fatBinC_Wrapper_t`, in which `nvcc` puts the address of a program's fat binary.
#[repr(C)]
struct Wrapper {
    magic: u32,
    version: u32,
    image: In<u8>,
}

/// PTX, a cubin, a fat binary, or the fat binary of a wrapper.
pub fn at(image: &In<u8>) -> Result<&[u8]> {
    if is_wrapper(image) {
        // SAFETY: the magic says that this is a wrapper, which lasts as long as the argument.
        return binary_or_text(unsafe { &(*image.ptr().raw::<Wrapper>()).image });
    }
    if is_short(image) { Err(Error::InvalidImage) } else { binary_or_text(image) }
}

pub fn is_wrapper(image: &In<u8>) -> bool {
    !is_short(image) && image.array(4).is_ok_and(|magic| magic == WRAPPER_MAGIC.to_le_bytes())
}

pub fn read(path: &In<u8>) -> Result<Vec<u8>> {
    let mut image = Vec::new();
    File::open(OsStr::from_bytes(path.text()?.to_bytes()))
        .and_then(|file| file.take(FILE_BYTES).read_to_end(&mut image))
        .or(Err(Error::FileNotFound))?;
    Ok(image)
}

/// No image but text is shorter than its magic, and text stops at a zero.
fn is_short(image: &In<u8>) -> bool {
    (1..=4).any(|len| image.array(len).is_ok_and(|front| front[len - 1] == 0))
}

fn binary_or_text(image: &In<u8>) -> Result<&[u8]> {
    image.array(4)?;
    match evenbeat_codeobj::image_len(|len| image.array(len).ok()) {
        Err(evenbeat_codeobj::Error::Unrecognised) => Ok(image.text()?.to_bytes()),
        len => image.array(len.map_err(evenbeat_guest::Error::from)?),
    }
}
