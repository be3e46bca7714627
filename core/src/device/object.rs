//! What a program has the driver make, other than a module: linked code, a limit, an array or a texture.
//!
//! The bus can see each being made, as it can a load. So an [`Object`] travels and is
//! [loaded](super::Device::load) as the image of a module is, and follows all the rules for those.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::error::DeviceError;
use super::info::ModuleInfo;
use super::texture::{ArrayShape, Sampler, Texels, View};
use crate::codec::{decode, encode};
use crate::failure::LoadFault;

/// No code object and no text starts so.
const MAGIC: &[u8] = b"\x7fevenbeat";

/// Something for a driver to make. Only NVIDIA's is asked for any but a limit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Object {
    /// Raises a limit for the rest of the session, unless it is that high already.
    Limit(Limit, u64),
    /// Links some inputs into a cubin.
    Link(JitOptions, Vec<LinkInput>),
    /// An array, or one with so many levels of detail. Its module has the two [`ARRAY_KERNELS`].
    Array(ArrayShape, Option<u32>),
    /// A texture.
    Texture(Texels, Sampler, Option<View>),
    /// The module of an image with PTX, compiled with some options.
    Compiled(JitOptions, Bytes),
}

/// What a driver has made of an [`Object`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Made {
    /// The limit is that high.
    Limit,
    /// The cubin, and the linker's log.
    Linked(Bytes, String),
    /// The number by which [`Texels`] name the array, and a surface for each of its levels.
    Array(u32, Vec<u64>),
    /// What a kernel names the texture by.
    Texture(u64),
    /// The compiler's log, and what it made of [`THREADS_PER_BLOCK`].
    Compiled(String, u32),
}

/// A limit that kernels run under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    /// The bytes of each thread's stack.
    Stack,
    /// The bytes that `malloc` can give.
    Heap,
    /// The launches that kernels may have made and that have yet to start.
    PendingLaunches,
}

/// Each is a `CUjit_option` whose value is a [number](is_numeric_option), and that value.
pub type JitOptions = Vec<(u32, u32)>;

/// One input of a link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkInput {
    /// Its `CUjitInputType`.
    pub kind: u32,
    /// What the linker's log calls it.
    pub name: String,
    /// Its contents.
    pub bytes: Bytes,
    /// The options for it alone.
    pub options: JitOptions,
}

/// The kernels that copy a box of elements into an array, and out of it. Each thread takes one element.
/// Their parameters have 8 bytes each: the level's surface; the address of the box's first element in
/// linear memory, and the pitches of rows and layers there; the box's origin; and its size.
pub const ARRAY_KERNELS: [&str; 2] = ["evenbeat_to_array", "evenbeat_from_array"];

/// The `CUjit_option` whose number the compiler may change.
pub const THREADS_PER_BLOCK: u32 = 1;

/// Whether a `CUjit_option` takes a number, and so means the same in another process.
pub fn is_numeric_option(option: u32) -> bool {
    matches!(option, 0 | 1 | 7..=16 | 20..=24 | 29..=34)
}

impl Object {
    /// What is sent in place of a module's image.
    pub fn image(&self) -> Vec<u8> {
        [MAGIC, &encode(self)].concat()
    }

    /// The object that an image stands for, if it stands for one. It may be padded.
    pub fn in_image(image: &[u8]) -> Result<Option<Self>, DeviceError> {
        let object = image.strip_prefix(MAGIC).map(decode).transpose();
        object.map_err(|_| DeviceError::Refused("a malformed description of an object".into()))
    }

    /// The error of a driver that has no such thing.
    pub fn unsupported() -> DeviceError {
        DeviceError::NotLoaded(LoadFault::NotSupported, "this GPU has no such object".into())
    }
}

impl Made {
    /// Describes the module that stands for it. A limit and a cubin can serve any process, and be made
    /// again after a restart or ahead of a later run.
    pub fn info(self) -> ModuleInfo {
        let has_state = matches!(self, Self::Array(..) | Self::Texture(_));
        ModuleInfo { has_state, made: Some(self), ..ModuleInfo::default() }
    }
}

impl Limit {
    /// Meets a request for a limit that a back end has fixed at `most`.
    pub fn within(self, wanted: u64, most: u64) -> Result<(), DeviceError> {
        if wanted <= most {
            return Ok(());
        }
        let (kind, what) = match self {
            Self::Stack => (LoadFault::InvalidValue, "bytes of stack for each thread"),
            Self::Heap => (LoadFault::OutOfMemory, "bytes of heap"),
            Self::PendingLaunches => (LoadFault::NotSupported, "pending launches"),
        };
        Err(DeviceError::NotLoaded(kind, format!("kernels here have at most {most} {what}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_is_found_in_its_padded_image_and_in_no_code() {
        let object = Object::Limit(Limit::Heap, 1 << 40);
        let mut image = object.image();
        assert!(Object::in_image(&image[..image.len() - 1]).is_err());
        image.resize(1000, 0);
        assert_eq!(Object::in_image(&image), Ok(Some(object)));
        assert_eq!(Object::in_image(b"\x7fELF\x02\x01\x01\0\0\0"), Ok(None));
    }
}
