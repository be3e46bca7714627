//! Texture and surface objects. Each is a small allocation that holds its [descriptors](crate::descriptor),
//! and its handle is the address of that.

use evenbeat_core::device::{ArrayShape, Format, Geometry, Region, Sampler, View};
use evenbeat_guest::Until;
use evenbeat_guest_common::abi::Abi;
use evenbeat_guest_common::entry::refuse;
use evenbeat_guest_common::ffi::{In, Out, Ptr, require, require_or};
use evenbeat_guest_common::memory::PITCH_ALIGNMENT;
use evenbeat_guest_common::state::textures::{ChannelFormat, Resource, Texture};
use evenbeat_guest_common::status::{Error, Result, Status};
use evenbeat_guest_common::texture::{self, Source, Use};

use super::array::MOST;
use crate::descriptor::{Layout, Texel};
use crate::entry::api;
use crate::runtime::Runtime;

/// The most bytes of linear memory in a texture.
pub const MOST_LINEAR: u32 = i32::MAX as u32;
/// The words of an object: twelve for its image, and eight for its sampler.
const WORDS: usize = 20;

/// `hipResourceDesc`.
#[repr(C)]
pub struct ResourceDesc {
    kind: u32,
    start: Ptr,
    channels: ChannelFormat,
    sizes: [u64; 3],
}

/// `hipTextureDesc`.
#[derive(Default)]
#[repr(C)]
pub struct TextureDesc {
    pub address_modes: [u32; 3],
    pub filter: u32,
    pub reads_fractions: u32,
    pub srgb: u32,
    pub border: [u32; 4],
    pub normalised: u32,
    pub anisotropy: u32,
    pub level_filter: u32,
    pub levels: [u32; 3],
}

impl ResourceDesc {
    fn resource(&self) -> Result<Resource> {
        let Self { kind, start, channels, mut sizes } = *self;
        if kind < Resource::LINEAR {
            return Ok(Resource { kind, start, ..Resource::default() });
        }
        if kind == Resource::LINEAR {
            sizes[1..].fill(0);
        }
        let format = channels.format().ok_or(Error::InvalidValue)?;
        Ok(Resource { kind, start, format, sizes, ..Resource::default() })
    }
}

impl TextureDesc {
    pub fn sampler(&self) -> Sampler {
        let Self { address_modes, filter, border, anisotropy, level_filter, levels, .. } = *self;
        let flags = (u32::from(self.reads_fractions == 0) * Sampler::AS_INTEGER)
            | (u32::from(self.normalised != 0) * Sampler::NORMALISED)
            | (u32::from(self.srgb != 0) * Sampler::SRGB);
        Sampler { address_modes, filter, flags, anisotropy, level_filter, levels, border }
    }

    pub fn of(sampler: Sampler) -> Self {
        let Sampler { address_modes, filter, flags, anisotropy, level_filter, levels, border } =
            sampler;
        Self {
            address_modes,
            filter,
            reads_fractions: (flags & Sampler::AS_INTEGER == 0).into(),
            srgb: (flags & Sampler::SRGB != 0).into(),
            border,
            normalised: (flags & Sampler::NORMALISED != 0).into(),
            anisotropy,
            level_filter,
            levels,
        }
    }
}

pub fn create(
    rt: &Runtime,
    out: Out<u64>,
    resource: In<ResourceDesc>,
    sampler: In<TextureDesc>,
    view: In<View>,
) -> Result {
    let resource = out.check().and(resource.get())?.resource()?;
    out.set(with_view(
        rt,
        Texture::new(resource, sampler.get()?.sampler(), view.get().ok().copied()),
    )?)
}

/// The same, from the structures of the driver's interface.
pub fn create_as_driver(
    rt: &Runtime,
    out: Out<u64>,
    resource: In<Resource>,
    sampler: In<Sampler>,
    view: In<View>,
) -> Result {
    require_or(!out.is_null(), Error::NotInitialized)?;
    require_or(!resource.is_null() && !sampler.is_null(), Error::InvalidContext)?;
    out.set(with_view(
        rt,
        Texture::new(*resource.get()?, *sampler.get()?, view.get().ok().copied()),
    )?)
}

pub fn get_resource(rt: &Runtime, out: Out<ResourceDesc>, handle: u64) -> Result {
    let Resource { kind, start, format, sizes, .. } = rt.texture(handle, Use::Texture)?.resource;
    let channels = ChannelFormat::of(format).unwrap_or_default();
    out.set(ResourceDesc { kind, start, channels, sizes })
}

pub fn get_sampler(rt: &Runtime, out: Out<TextureDesc>, handle: u64) -> Result {
    out.set(TextureDesc::of(rt.texture(handle, Use::Texture)?.sampler))
}

pub fn most_linear_width(
    rt: &Runtime,
    out: Out<u64>,
    channels: In<ChannelFormat>,
    device: i32,
) -> Result {
    let element = out.check().and(channels.get())?.format().and_then(Format::bytes);
    Layout::of(rt.process.gpu(rt.gpu(device)?))?;
    out.set(u64::from(MOST_LINEAR) / element.ok_or(Error::InvalidValue)?)
}

#[unsafe(no_mangle)]
extern "C" fn hipCreateSurfaceObject(out: Out<u64>, resource: In<ResourceDesc>) -> Status {
    api(|rt| {
        let layout = Layout::of(rt.process.gpu(rt.current()))?;
        let resource = out.check().and(resource.get())?.resource()?;
        let Source::Array(array, _) = rt.source(&resource)? else {
            return Err(Error::InvalidValue);
        };
        let ArrayShape { format, flags, .. } = array.shape;
        require(flags == 0 || flags & ArrayShape::SURFACE != 0)?;
        let geometry = array.shape.geometry().ok_or(Error::InvalidValue)?;
        let image =
            layout.image(Texel::new(format, Sampler::AS_INTEGER)?, geometry, &array.storage);
        out.set(place(rt, Use::Surface, &image?, Texture::new(resource, Sampler::default(), None))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDestroySurfaceObject(handle: u64) -> Status {
    api(|rt| texture::destroy(rt, handle, Use::Surface))
}

#[unsafe(export_name = "_Z22hipCreateSurfaceObjectPP13__hip_surfacePK15hipResourceDesc")]
extern "C" fn create_surface_in_cpp(out: Out<u64>, resource: In<ResourceDesc>) -> Status {
    hipCreateSurfaceObject(out, resource)
}

#[unsafe(export_name = "_Z23hipDestroySurfaceObjectP13__hip_surface")]
extern "C" fn destroy_surface_in_cpp(handle: u64) -> Status {
    hipDestroySurfaceObject(handle)
}

/// Makes a texture. A view can only give an array's elements another format of their size.
fn with_view(rt: &Runtime, texture: Texture) -> Result<u64> {
    const CODES: [u32; 8] = [1, 8, 2, 9, 3, 10, 16, 32];
    require(texture.view.is_none() || texture.resource.kind < Resource::LINEAR)?;
    let format = texture.view.and_then(|view| view.format.checked_sub(1)).map(|at| {
        let code = CODES.get(at as usize / 3).ok_or_else(|| refuse("a compressed texture"));
        code.map(|&code| Format { code, channels: 1 << (at % 3) })
    });
    make(rt, texture, format.transpose()?)
}

/// Makes a texture on the current GPU, which may read an array in another format than its own.
pub fn make(rt: &Runtime, texture: Texture, seen_as: Option<Format>) -> Result<u64> {
    let gpu = rt.process.gpu(rt.current());
    let layout = Layout::of(gpu)?;
    let mut sampler = texture.sampler;
    if sampler.anisotropy != 0 || f32::from_bits(sampler.levels[0]) != 0.0 {
        return Err(refuse("a texture with anisotropy or a bias to its level"));
    }
    if rt.abi < Abi::V7 {
        sampler.address_modes = [sampler.address_modes[0]; 3];
    }
    let image = match rt.source(&texture.resource)? {
        Source::Array(array, _) => {
            if array.shape.size[2] > 0 && sampler.filter != 0 && gpu.arch.starts_with("gfx90a") {
                return Err(refuse("on gfx90a, a linear filter for an array with depth or layers"));
            }
            let texel = Texel::new(seen_as.unwrap_or(array.shape.format), sampler.flags)?;
            require(texel.bytes() == array.element())?;
            layout.image(
                texel,
                array.shape.geometry().ok_or(Error::InvalidValue)?,
                &array.storage,
            )?
        }
        Source::Linear(addr, format, bytes) => {
            let texel = Texel::new(format, sampler.flags)?;
            require(addr.0.is_multiple_of(PITCH_ALIGNMENT))?;
            require((texel.bytes()..=MOST_LINEAR.into()).contains(&bytes))?;
            sampler = Sampler::default();
            layout.buffer(texel, addr.0, bytes / texel.bytes())?
        }
        Source::Pitched(addr, format, [width, height, row_pitch]) => {
            let texel = Texel::new(format, sampler.flags)?;
            require((addr.0 | row_pitch).is_multiple_of(PITCH_ALIGNMENT))?;
            require(width <= MOST[0].into() && height <= MOST[1].into())?;
            let row = Region::linear(addr, width * texel.bytes());
            layout.image(texel, Geometry::Plane, &Region { height, row_pitch, ..row })?
        }
    };
    place(rt, Use::Texture, &[&image[..], &layout.sampler(&sampler)?].concat(), texture)
}

/// Puts an object in GPU memory, without waiting for the program's streams.
fn place(rt: &Runtime, kind: Use, front: &[u32], texture: Texture) -> Result<u64> {
    let mut words = [0; WORDS];
    words[..front.len()].copy_from_slice(front);
    let len = size_of_val(&words) as u64;
    let addr = rt.allocate(rt.current(), len, 0)?;
    let [to, from] = [addr, Ptr::of(words.as_ptr()).addr()?].map(|it| Region::linear(it, len));
    rt.copy(rt.device(rt.current()).own_stream, to, from, Until::Done)?;
    rt.add_texture(kind, addr.0, texture);
    Ok(addr.0)
}
