//! Textures and surfaces.
//!
//! On NVIDIA a texture is an entry in a table of the driver's, so the server makes it as it does a late
//! load. On AMD it is a few words in GPU memory, which HIP's library writes itself.

use std::sync::Arc;

use evenbeat_core::device::{DeviceAddr, Format, Made, Object, Sampler, Texels, View};
use evenbeat_guest::{GpuId, Module, lock};

use crate::abi::Abi;
use crate::ffi::{In, Out, Ptr, require};
use crate::runtime::Runtime;
use crate::state::textures::{Array, Resource, Texture};
use crate::status::{Error, Result};

/// The textures that stay on the server after the program has destroyed them.
const RECENT: usize = 256;

/// Which of the two a handle names.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Texture,
    Surface,
}

/// What a [`Resource`] names, once it has been checked.
pub enum Source {
    /// An array, and whether it stands for all the levels of which it is the first.
    Array(Arc<Array>, bool),
    /// Memory on the current GPU.
    Linear(DeviceAddr, Format, u64),
    /// The same, by its width in elements, its height and its pitch.
    Pitched(DeviceAddr, Format, [u64; 3]),
}

/// Makes a texture on NVIDIA.
pub fn create(
    rt: &Runtime,
    out: Out<u64>,
    resource: In<Resource>,
    sampler: In<Sampler>,
    view: In<View>,
) -> Result {
    let (&resource, &sampler) = (out.check().and(resource.get())?, sampler.get()?);
    let view = view.get().ok().copied();
    let texels = match rt.source(&resource)? {
        Source::Array(array, has_levels) => {
            let twin = array.twin.as_ref().ok_or(Error::InvalidValue)?;
            Texels::Array(twin.number, (!has_levels).then_some(twin.level))
        }
        Source::Linear(addr, format, bytes) => Texels::Linear(addr, format, bytes),
        Source::Pitched(addr, format, sizes) => Texels::Pitched(addr, format, sizes),
    };
    let (module, handle) = rt.texture_on_server(Object::Texture(texels, sampler, view))?;
    let texture = Texture { resource, sampler, view, count: 0, _module: Some(module) };
    rt.add_texture(Use::Texture, handle, texture);
    out.set(handle)
}

/// Makes a surface on NVIDIA. An array has one from the start, for copies, and the program gets that.
pub fn create_surface(rt: &Runtime, out: Out<u64>, resource: In<Resource>) -> Result {
    let &resource = out.check().and(resource.get())?;
    let Source::Array(array, false) = rt.source(&resource)? else {
        return Err(Error::InvalidValue);
    };
    let handle = array.twin.as_ref().ok_or(Error::InvalidValue)?.surface;
    rt.add_texture(Use::Surface, handle, Texture::new(resource, Sampler::default(), None));
    out.set(handle)
}

pub fn destroy(rt: &Runtime, handle: u64, kind: Use) -> Result {
    if handle == 0 {
        return Ok(());
    }
    let key = rt.texture_key(handle);
    let mut textures = lock(&rt.textures);
    let all = if kind == Use::Texture { &mut textures.textures } else { &mut textures.surfaces };
    // NVIDIA's driver takes any number.
    let Some(texture) = all.get_mut(&key) else { return require(rt.abi == Abi::Cuda) };
    texture.count -= 1;
    if texture.count == 0 {
        all.remove(&key);
    }
    drop(textures);
    if rt.abi == Abi::Cuda { Ok(()) } else { Ok(rt.process.memory().free(DeviceAddr(handle))?) }
}

pub fn get_resource(rt: &Runtime, out: Out<Resource>, handle: u64, kind: Use) -> Result {
    out.set(rt.texture(handle, kind)?.resource)
}

pub fn get_sampler(rt: &Runtime, out: Out<Sampler>, handle: u64) -> Result {
    out.set(rt.texture(handle, Use::Texture)?.sampler)
}

pub fn get_view(rt: &Runtime, out: Out<View>, handle: u64) -> Result {
    let view = rt.texture(handle, Use::Texture)?.view;
    require(view.is_some() || rt.abi != Abi::Cuda)?;
    out.set(view.unwrap_or_default())
}

impl Texture {
    /// One that needs nothing of the server's driver.
    pub fn new(resource: Resource, sampler: Sampler, view: Option<View>) -> Self {
        Self { resource, sampler, view, count: 0, _module: None }
    }
}

impl Runtime {
    pub fn texture(&self, handle: u64, kind: Use) -> Result<Texture> {
        let key = self.texture_key(handle);
        let textures = lock(&self.textures);
        let all = if kind == Use::Texture { &textures.textures } else { &textures.surfaces };
        all.get(&key).cloned().ok_or(Error::InvalidValue)
    }

    /// Notes one that has been made on the current GPU.
    pub fn add_texture(&self, kind: Use, handle: u64, texture: Texture) {
        let mut textures = lock(&self.textures);
        let all =
            if kind == Use::Texture { &mut textures.textures } else { &mut textures.surfaces };
        let count = all.get(&(self.current(), handle)).map_or(0, |it| it.count) + 1;
        all.insert((self.current(), handle), Texture { count, ..texture });
    }

    /// Looks a resource up, and checks that the current GPU's kernels can read all of it.
    pub fn source(&self, resource: &Resource) -> Result<Source> {
        let &Resource { kind, start, format, sizes, .. } = resource;
        require(!start.is_null())?;
        let array = |array: Arc<Array>, has_levels| {
            require(array.gpu == self.current()).map(|()| Source::Array(array, has_levels))
        };
        let element = || format.bytes().ok_or(Error::InvalidValue);
        match kind {
            Resource::ARRAY => array(self.array(start)?, false),
            Resource::MIPMAPPED => {
                let first = lock(&self.textures).mipmapped.get(&start).map(|it| it[0].clone());
                array(first.ok_or(Error::InvalidHandle)?, true)
            }
            Resource::LINEAR => Ok(Source::Linear(
                element().and_then(|_| self.texels_at(start, sizes[0]))?,
                format,
                sizes[0],
            )),
            Resource::PITCHED => {
                let [width, height, pitch] = sizes;
                let row = width.saturating_mul(element()?);
                require(height > 0 && (1..=pitch).contains(&row))?;
                let bytes = pitch.saturating_mul(height - 1).saturating_add(row);
                Ok(Source::Pitched(self.texels_at(start, bytes)?, format, sizes))
            }
            _ => Err(Error::InvalidValue),
        }
    }

    fn texels_at(&self, start: Ptr, bytes: u64) -> Result<DeviceAddr> {
        let pos = self.locate(start)?;
        // NVIDIA's driver lets a texture reach past its allocation.
        require(self.abi == Abi::Cuda || bytes <= pos.room())?;
        if pos.buffer.kind.is_host() {
            return Ok(self.process.host_memory().reach(pos, self.current())?);
        }
        require(pos.buffer.gpu == self.current()).map(|()| pos.addr())
    }

    /// On AMD the handle is an address, which says its GPU.
    fn texture_key(&self, handle: u64) -> (GpuId, u64) {
        let pos = self.process.addresses().locate(DeviceAddr(handle));
        (pos.map_or(self.current(), |pos| pos.buffer.gpu), handle)
    }

    fn texture_on_server(&self, object: Object) -> Result<(Module, u64)> {
        let gpu = self.current();
        let is_it = |it: &&(Object, Module, u64)| it.0 == object && it.1.gpu() == gpu;
        if let Some((_, module, handle)) = lock(&self.textures).recent.iter().find(is_it) {
            return Ok((module.clone(), *handle));
        }
        let (module, Made::Texture(handle)) = self.process.modules().make(gpu, &object)? else {
            return Err(Error::Unknown);
        };
        let recent = &mut lock(&self.textures).recent;
        recent.truncate(RECENT - 1);
        recent.push_front((object, module.clone(), handle));
        Ok((module, handle))
    }
}
