//! Arrays.
//!
//! Every array is an allocation with its elements in rows, so a copy to or from one is a plain copy. AMD's
//! GPUs read that as it is. On NVIDIA the server's driver also makes a *twin* in its own layout, and a
//! kernel carries each copy on to that, or fetches from it first.

use std::sync::Arc;

use evenbeat_core::device::{ARRAY_KERNELS, ArrayShape, Format, Made, Object, Region, Texels};
use evenbeat_guest::{Args, GpuId, Grid, Module, StreamId, lock};

use crate::abi::Abi;
use crate::entry::refuse_call;
use crate::ffi::{In, Out, Ptr, require, require_or};
use crate::runtime::Runtime;
use crate::state::textures::{Array, ChannelFormat, PublicArray, Twin};
use crate::status::{Error, Result};

const COPY_THREADS: u32 = 256;

/// `CUDA_ARRAY_DESCRIPTOR` and `HIP_ARRAY_DESCRIPTOR`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PlaneShape {
    pub size: [u64; 2],
    pub format: Format,
}

/// A box of elements in an array.
pub(crate) struct Part {
    pub(crate) array: Arc<Array>,
    pub(crate) origin: [u64; 3],
    pub(crate) region: Region,
}

pub fn create_plane(rt: &Runtime, out: Out<Ptr>, shape: In<PlaneShape>) -> Result {
    let &PlaneShape { size: [width, height], format } = shape.get()?;
    rt.create_array(out, ArrayShape { size: [width, height, 0], format, flags: 0 })
}

pub fn create(rt: &Runtime, out: Out<Ptr>, shape: In<ArrayShape>) -> Result {
    rt.create_array(out, *shape.get()?)
}

/// Waits for all work on its GPU.
pub fn destroy(rt: &Runtime, handle: Ptr) -> Result {
    require_or(
        !handle.is_null(),
        if rt.abi == Abi::Cuda { Error::InvalidHandle } else { Error::InvalidValue },
    )?;
    let array = rt.array(handle).or(Err(rt.abi.stale()))?;
    require(!array.is_level)?;
    rt.free_arrays(&[array])
}

pub fn get_shape(rt: &Runtime, out: Out<ArrayShape>, handle: Ptr) -> Result {
    out.set(rt.array(handle)?.shape)
}

pub fn get_plane_shape(rt: &Runtime, out: Out<PlaneShape>, handle: Ptr) -> Result {
    let ArrayShape { size: [width, height, depth], format, .. } = rt.array(handle)?.shape;
    require(depth == 0 || rt.abi != Abi::Cuda)?;
    out.set(PlaneShape { size: [width, height], format })
}

pub fn create_mipmapped(rt: &Runtime, out: Out<Ptr>, shape: In<ArrayShape>, levels: u32) -> Result {
    let shape = *out.check().and(shape.get())?;
    let levels = rt.make_arrays(shape, Some(levels.min(shape.most_levels()).max(1)))?;
    let handle = Ptr::of(levels.as_ptr());
    lock(&rt.textures).mipmapped.insert(handle, levels);
    out.set(handle)
}

pub fn get_level(rt: &Runtime, out: Out<Ptr>, handle: Ptr, level: u32) -> Result {
    let textures = lock(&rt.textures);
    let levels = textures.mipmapped.get(&handle).ok_or(Error::InvalidHandle)?;
    out.set(levels.get(level as usize).ok_or(Error::InvalidValue)?.handle())
}

pub fn destroy_mipmapped(rt: &Runtime, handle: Ptr) -> Result {
    let levels = lock(&rt.textures).mipmapped.remove(&handle);
    rt.free_arrays(&levels.ok_or(Error::InvalidHandle)?)
}

impl Runtime {
    pub fn array(&self, handle: Ptr) -> Result<Arc<Array>> {
        lock(&self.textures).arrays.get(&handle).cloned().ok_or(Error::InvalidHandle)
    }

    /// Makes one on the current GPU.
    pub fn create_array(&self, out: Out<Ptr>, shape: ArrayShape) -> Result {
        out.check()?;
        out.set(self.make_arrays(shape, None)?[0].handle())
    }

    /// Forgets all arrays and textures on a GPU. The caller then frees its allocations.
    pub(crate) fn forget_textures(&self, gpu: GpuId) {
        let mut all = lock(&self.textures);
        all.arrays.retain(|_, array| array.gpu != gpu);
        all.mipmapped.retain(|_, levels| levels[0].gpu != gpu);
        all.textures.retain(|(on, _), _| *on != gpu);
        all.surfaces.retain(|(on, _), _| *on != gpu);
        all.recent.retain(|(_, module, _)| module.gpu() != gpu);
    }

    /// An array, or the levels of one.
    fn make_arrays(&self, shape: ArrayShape, levels: Option<u32>) -> Result<Vec<Arc<Array>>> {
        let gpu = self.current();
        let alignments = (self.hooks.array_rows)(self.process.gpu(gpu), &shape)?;
        let element = shape.geometry().and(shape.format.bytes()).ok_or(Error::InvalidValue)?;
        let object = Object::Array(shape, levels);
        let made = (self.abi == Abi::Cuda).then(|| self.process.modules().make(gpu, &object));
        let made = made.transpose()?;
        let mut arrays = Vec::new();
        let outcome = (0..levels.unwrap_or(1)).try_for_each(|level| {
            let shape = shape.level(level);
            let twin = made.as_ref().map(|it| self.twin(it, level)).transpose()?;
            let [width, height, depth] = shape.size.map(|side| side.max(1));
            let width = width.saturating_mul(element);
            let [row_pitch, layer_row] =
                alignments.map(|it| width.checked_next_multiple_of(it).unwrap_or(u64::MAX));
            let layer_pitch = layer_row.saturating_mul(height);
            let addr = self.allocate(gpu, layer_pitch.saturating_mul(depth), 0)?;
            let storage = Region { addr, width, height, depth, row_pitch, layer_pitch };
            let public = PublicArray {
                data: addr.into(),
                channels: ChannelFormat::of(shape.format).unwrap_or_default(),
                kind: 0,
                size: shape.size.map(|side| side as u32),
                format: shape.format,
                unused: [0; 2],
                flags: shape.flags,
            };
            let is_level = levels.is_some();
            arrays.push(Arc::new(Array { public, gpu, shape, storage, is_level, twin }));
            Ok(())
        });
        if let Err(error) = outcome {
            return self.free_arrays(&arrays).and(Err(error));
        }
        lock(&self.textures).arrays.extend(arrays.iter().map(|it| (it.handle(), it.clone())));
        Ok(arrays)
    }

    fn twin(&self, (module, made): &(Module, Made), level: u32) -> Result<Twin> {
        let Made::Array(number, surfaces) = made else { return Err(Error::Unknown) };
        let [into, out_of] = ARRAY_KERNELS.map(|name| self.process.modules().kernel(module, name));
        let surface = *surfaces.get(level as usize).ok_or(Error::Unknown)?;
        Ok(Twin { number: *number, level, surface, kernels: [into?, out_of?] })
    }

    fn free_arrays(&self, arrays: &[Arc<Array>]) -> Result {
        for array in arrays {
            let mut textures = lock(&self.textures);
            textures.arrays.remove(&array.handle());
            // The server gives the twin's number to another.
            let number = array.twin.as_ref().map(|twin| twin.number);
            textures.recent.retain(|(object, module, _)| {
                let is_of_it = matches!(object, Object::Texture(Texels::Array(it, _), ..) if Some(*it) == number);
                !is_of_it || module.gpu() != array.gpu
            });
            drop(textures);
            self.process.memory().free(array.storage.addr)?;
        }
        Ok(())
    }
}

impl Array {
    /// The size of an element.
    pub fn element(&self) -> u64 {
        self.storage.width / self.shape.size[0]
    }

    /// The box at an origin and of a size, whose first numbers count bytes.
    pub(crate) fn part(self: Arc<Self>, origin: [u64; 3], size: [u64; 3]) -> Result<Part> {
        let Region { addr, width, height, depth, row_pitch, layer_pitch } = self.storage;
        let mut axes = origin.into_iter().zip(size).zip([width, height, depth]);
        require(axes.all(|((start, len), side)| start.saturating_add(len) <= side))?;
        require(self.twin.is_none() || (origin[0] | size[0]).is_multiple_of(self.element()))?;
        let addr = addr.offset(origin[0] + origin[1] * row_pitch + origin[2] * layer_pitch);
        let [width, height, depth] = size;
        let region = Region { addr, width, height, depth, row_pitch, layer_pitch };
        Ok(Part { array: self, origin, region })
    }

    fn handle(&self) -> Ptr {
        Ptr::of(self)
    }
}

impl Part {
    pub(crate) const TO_TWIN: usize = 0;
    pub(crate) const FROM_TWIN: usize = 1;

    /// Fails if it has a twin, since a copy is then two steps.
    pub(crate) fn check_is_plain(&self) -> Result {
        if self.array.twin.is_some() { Err(refuse_call("with an array")) } else { Ok(()) }
    }

    /// Copies it one way between the allocation and the twin, if there is one, in stream order.
    pub(crate) fn carry(&self, rt: &Runtime, stream: StreamId, way: usize) -> Result {
        let Some(Twin { surface, kernels, .. }) = &self.array.twin else { return Ok(()) };
        let Region { addr, width, height, depth, row_pitch, layer_pitch } = self.region;
        let [x, y, z] = self.origin;
        let [x, width] = [x, width].map(|bytes| bytes / self.array.element());
        let words = [*surface, addr.0, row_pitch, layer_pitch, x, y, z, width, height, depth];
        let args = Args::copy_of(words.map(u64::to_ne_bytes).as_flattened());
        let blocks = [(width * height * depth).div_ceil(COPY_THREADS.into()) as u32, 1, 1];
        let grid = Grid { blocks, block: [COPY_THREADS, 1, 1], ..Grid::default() };
        let launch = |stream| rt.process.launches().launch(stream, &kernels[way], grid, args);
        Ok(rt.process.streams().run_on(self.array.gpu, stream, launch)?)
    }
}
