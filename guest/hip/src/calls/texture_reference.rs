//! Texture references. One is a variable on both sides. Binding it makes a [texture](super::texture) from
//! the settings in the host's, and copies that, with the new handle, to the GPU's.

use std::sync::atomic::AtomicU64;

use evenbeat_core::device::{Extent, Format, Region, Sampler};
use evenbeat_guest::{Until, lock};
use evenbeat_guest_common::array::PlaneShape;
use evenbeat_guest_common::ffi::{Handle, In, Out, Ptr, require};
use evenbeat_guest_common::state::textures::{ChannelFormat, Resource, Texture};
use evenbeat_guest_common::status::{Error, Result};
use evenbeat_guest_common::texture::{self, Use};

use super::texture::{TextureDesc, make};
use crate::runtime::Runtime;
use crate::state::modules::ReferenceWords;

/// `HIP_TRSA_OVERRIDE_FORMAT`.
const OVERRIDE_FORMAT: u32 = 1;
/// `HIP_AD_FORMAT_FLOAT`.
const FLOAT: u32 = 0x20;

/// `textureReference`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Reference {
    normalised: u32,
    reads_fractions: u32,
    filter: u32,
    address_modes: [u32; 3],
    channels: ChannelFormat,
    srgb: u32,
    anisotropy: u32,
    level_filter: u32,
    levels: [u32; 3],
    object: u64,
    channel_count: u32,
    code: u32,
}

const _: () = assert!(size_of::<Reference>() == size_of::<ReferenceWords>());

impl Reference {
    fn sampler(&self) -> Sampler {
        let Self { normalised, reads_fractions, filter, address_modes, srgb, .. } = *self;
        let Self { anisotropy, level_filter, levels, .. } = *self;
        let border = [0; 4];
        let desc = TextureDesc {
            address_modes,
            filter,
            reads_fractions,
            srgb,
            border,
            normalised,
            anisotropy,
            level_filter,
            levels,
        };
        desc.sampler()
    }

    /// The one that the driver's interface sets.
    fn format(&self) -> Format {
        Format { code: self.code, channels: self.channel_count }
    }
}

fn read(at: &Out<Reference>) -> Result<Reference> {
    at.get_at(0)
}

fn change(at: &Out<Reference>, change: impl FnOnce(&mut Reference)) -> Result {
    let mut reference = read(at)?;
    change(&mut reference);
    at.set(reference)
}

pub fn of_module(rt: &Runtime, out: Out<Ptr>, module: Handle, name: In<u8>) -> Result {
    let name = out.check().and(name.name())?;
    let code = rt.module(module)?;
    let variable = rt.process.modules().global(&code, &name)?;
    require(variable.len == size_of::<Reference>() as u64)?;
    let mut modules = lock(&rt.modules);
    let all = &mut modules.loaded.get_mut(&(module, code.gpu())).ok_or(Error::NotFound)?.references;
    if let Some((words, _)) = all.iter().find(|(_, it)| *it == variable) {
        return out.set(Ptr::of(words.as_ptr()));
    }
    let words: Box<ReferenceWords> = Box::new([0; _].map(AtomicU64::new));
    let at = Ptr::of(words.as_ptr());
    all.push((words, variable));
    let first = Reference { reads_fractions: 1, channel_count: 1, code: FLOAT, ..<_>::default() };
    Out::at(at).set(first).and(out.set(at))
}

pub fn of_symbol(rt: &Runtime, out: Out<Ptr>, symbol: Ptr) -> Result {
    out.check().and_then(|()| variable(rt, symbol)).and_then(|_| out.set(symbol))
}

/// As in AMD's runtime, only an aligned address can be bound.
pub fn get_offset(_: &Runtime, out: Out<u64>, at: Out<Reference>) -> Result {
    at.check().and_then(|()| out.set(0))
}

pub fn set_filter(_: &Runtime, at: Out<Reference>, filter: u32) -> Result {
    change(&at, |it| it.filter = filter)
}

pub fn get_filter(_: &Runtime, out: Out<u32>, at: Out<Reference>) -> Result {
    out.set(read(&at)?.filter)
}

pub fn get_flags(_: &Runtime, out: Out<u32>, at: Out<Reference>) -> Result {
    out.set(read(&at)?.sampler().flags)
}

pub fn set_flags(_: &Runtime, at: Out<Reference>, flags: u32) -> Result {
    let TextureDesc { normalised, reads_fractions, srgb, .. } =
        TextureDesc::of(Sampler { flags, ..Sampler::default() });
    change(&at, |it| *it = Reference { normalised, reads_fractions, srgb, ..*it })
}

pub fn set_format(_: &Runtime, at: Out<Reference>, code: u32, channel_count: u32) -> Result {
    change(&at, |it| *it = Reference { channel_count, code, ..*it })
}

pub fn get_format(_: &Runtime, code: Out<u32>, count: Out<u32>, at: Out<Reference>) -> Result {
    let format = code.check().and(count.check()).and(read(&at))?.format();
    code.set(format.code).and(count.set(format.channels))
}

pub fn set_address_mode(_: &Runtime, at: Out<Reference>, axis: u32, mode: u32) -> Result {
    require(axis < 3)?;
    change(&at, |it| it.address_modes[axis as usize] = mode)
}

pub fn get_address_mode(_: &Runtime, mode: Out<u32>, at: Out<Reference>, axis: u32) -> Result {
    mode.set(*read(&at)?.address_modes.get(axis as usize).ok_or(Error::InvalidValue)?)
}

/// What it is bound to, which must be an array or must not be.
pub fn get_start(rt: &Runtime, out: Out<Ptr>, at: Out<Reference>, is_array: bool) -> Result {
    let resource = rt.texture(read(&at)?.object, Use::Texture)?.resource;
    require((resource.kind == Resource::ARRAY) == is_array)?;
    out.set(resource.start)
}

/// The runtime's interface names a format in each call.
pub fn named(channels: In<ChannelFormat>) -> Result<Option<Format>> {
    channels.get()?.format().map(Some).ok_or(Error::InvalidValue)
}

/// The length that the headers give by default reaches to the allocation's end.
pub fn bind_linear(
    rt: &'static Runtime,
    offset: Out<u64>,
    at: Out<Reference>,
    (ptr, len): (Ptr, u64),
    format: Option<Format>,
) -> Result {
    let len = if len == u64::from(u32::MAX) { rt.locate(ptr)?.room() } else { len };
    bind(rt, at, Resource::LINEAR, ptr, [len, 0, 0], format).map(|()| offset.set_optional(0))
}

pub fn bind_pitched(
    rt: &'static Runtime,
    offset: Out<u64>,
    at: Out<Reference>,
    (ptr, sizes): (Ptr, [u64; 3]),
    format: Option<Format>,
) -> Result {
    bind(rt, at, Resource::PITCHED, ptr, sizes, format).map(|()| offset.set_optional(0))
}

pub fn set_address_2d(
    rt: &'static Runtime,
    at: Out<Reference>,
    shape: In<PlaneShape>,
    ptr: Ptr,
    pitch: u64,
) -> Result {
    let &PlaneShape { size: [width, height], format } = shape.get()?;
    bind(rt, at, Resource::PITCHED, ptr, [width, height, pitch], Some(format))
}

pub fn bind_array(
    rt: &'static Runtime,
    at: Out<Reference>,
    array: Ptr,
    format: Option<Format>,
) -> Result {
    bind(rt, at, Resource::ARRAY, array, [0; 3], format)
}

pub fn set_array(rt: &'static Runtime, at: Out<Reference>, array: Ptr, flags: u32) -> Result {
    require(flags == OVERRIDE_FORMAT).and_then(|()| bind_array(rt, at, array, None))
}

/// Waits for all work on the GPU, if it is bound.
pub fn unbind(rt: &Runtime, at: Out<Reference>) -> Result {
    let object = read(&at)?.object;
    // A reset may have destroyed it.
    if rt.texture(object, Use::Texture).is_ok() {
        texture::destroy(rt, object, Use::Texture)?;
    }
    change(&at, |it| it.object = 0)
}

/// With no format, it has the reference's own.
fn bind(
    rt: &'static Runtime,
    at: Out<Reference>,
    kind: u32,
    start: Ptr,
    sizes: [u64; 3],
    format: Option<Format>,
) -> Result {
    let Extent { addr, len } = variable(rt, at.ptr())?;
    let reference = read(&at)?;
    let format = format.unwrap_or(reference.format());
    let resource = Resource { kind, start, format, sizes, ..Resource::default() };
    unbind(rt, Out::at(at.ptr()))?;
    let object = make(rt, Texture::new(resource, reference.sampler(), None), Some(format))?;
    at.set(Reference { object, ..reference })?;
    let [to, from] = [addr, at.ptr().addr()?].map(|addr| Region::linear(addr, len));
    rt.copy(rt.stream(Handle::NULL)?, to, from, Until::Done)
}

/// The GPU's side of one.
fn variable(rt: &Runtime, at: Ptr) -> Result<Extent> {
    let modules = lock(&rt.modules);
    let mut all = modules.loaded.values().flat_map(|it| &it.references);
    let found = all.find(|(words, _)| Ptr::of(words.as_ptr()) == at).map(|(_, it)| *it);
    drop(modules);
    let found = found.map_or_else(|| rt.variable(at), Ok)?;
    require(found.len == size_of::<Reference>() as u64).map(|()| found)
}
