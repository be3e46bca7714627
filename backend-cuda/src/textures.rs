//! The driver's arrays, surfaces and textures. The caller has made its context current.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ptr;

use evenbeat_backend_driver::Module;
use evenbeat_core::device::{
    ArrayShape, DeviceError, Geometry, Made, ModuleInfo, Sampler, Texels, View,
};
use evenbeat_core::failure::LoadFault;

use crate::api::{Api, Handle, Padded, ResourceDescription, get};
use crate::array_kernels;
use crate::image::Image;
use crate::module::{self, Function, Loader};

/// Values of `CUresourcetype`.
const ARRAY: u32 = 0;
const MIPMAPPED: u32 = 1;
const LINEAR: u32 = 2;
const PITCHED: u32 = 3;

#[derive(Default)]
pub struct Textures {
    arrays: BTreeMap<u32, Array>,
    textures: Vec<u64>,
    /// The kernels for each geometry and size of element that there has been.
    kernels: HashMap<(Geometry, u64), Module<Function>>,
}

#[derive(Default)]
struct Array {
    /// What its levels are parts of, if it has levels of detail.
    mipmapped: Option<Handle>,
    levels: Vec<Handle>,
    surfaces: Vec<u64>,
}

impl Textures {
    pub fn make_array(
        &mut self,
        api: &Api,
        shape: ArrayShape,
        levels: Option<u32>,
    ) -> Result<Module<Function>, DeviceError> {
        let has_levels = levels.is_none_or(|it| (1..=shape.most_levels()).contains(&it));
        let key = shape.geometry().zip(shape.format.bytes()).filter(|_| has_levels);
        let key = key.ok_or_else(|| invalid("an array of no known shape or format"))?;
        let kernels = match self.kernels.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let image = Image::check(array_kernels::source(key.0, key.1));
                let image = image.map_err(|bad| DeviceError::Refused(bad.to_string()))?;
                new.insert(module::load(api, &image, 0)?.1)
            }
        };
        let mut array = Array::default();
        // Our copies go through a surface.
        let shape = ArrayShape { flags: shape.flags | ArrayShape::SURFACE, ..shape };
        array.create(&Loader(api), &shape, levels).inspect_err(|_| array.destroy(api))?;
        // The least that is free, so that a program's loop sends the same descriptions again.
        let number = (0..).zip(self.arrays.keys()).take_while(|(at, it)| at == *it).count() as u32;
        let made = Made::Array(number, array.surfaces.clone());
        self.arrays.insert(number, array);
        let info = ModuleInfo { kernels: kernels.info.kernels.clone(), ..made.info() };
        Ok(Module { info, functions: kernels.functions.clone(), handle: 0 })
    }

    pub fn make_texture(
        &mut self,
        api: &Api,
        texels: Texels,
        sampler: Sampler,
        view: Option<View>,
    ) -> Result<Made, DeviceError> {
        let linear = |kind, start, format, sizes| ResourceDescription {
            kind,
            start,
            format,
            sizes,
            ..ResourceDescription::default()
        };
        let resource = match texels {
            Texels::Array(number, level) => {
                let found = self.arrays.get(&number).and_then(|array| match level {
                    Some(level) => Some(whole(ARRAY, *array.levels.get(level as usize)?)),
                    None => Some(whole(MIPMAPPED, array.mipmapped?)),
                });
                found.ok_or_else(|| invalid("a texture of no array"))?
            }
            Texels::Linear(addr, format, bytes) => linear(LINEAR, addr.0, format, [bytes, 0, 0]),
            Texels::Pitched(addr, format, sizes) => linear(PITCHED, addr.0, format, sizes),
        };
        let view = view.map(|view| Padded(view, [0; 16]));
        let view = view.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the structures outlive the call, an array in them is ours, and the driver checks the rest.
        let texture = unsafe {
            get!(Loader(api), cuTexObjectCreate(&resource, &Padded(sampler, [0; 16]), view))?
        };
        self.textures.push(texture);
        Ok(Made::Texture(texture))
    }

    /// Undoes the making of something that no kernel uses.
    pub fn destroy(&mut self, api: &Api, made: &Made) {
        match made {
            Made::Array(number, _) => {
                self.arrays.remove(number).into_iter().for_each(|it| it.destroy(api))
            }
            Made::Texture(texture) => {
                for texture in self.textures.extract_if(.., |it| it == texture) {
                    // SAFETY: the texture is ours, and has just been forgotten.
                    unsafe { (api.cuTexObjectDestroy)(texture) };
                }
            }
            Made::Limit | Made::Linked(..) | Made::Compiled(..) => {}
        }
    }

    pub fn destroy_all(&mut self, api: &Api) {
        let Self { arrays, textures, kernels } = std::mem::take(self);
        // SAFETY: each is ours, and has just been forgotten.
        unsafe {
            textures.into_iter().for_each(|texture| _ = (api.cuTexObjectDestroy)(texture));
            kernels.values().for_each(|module| _ = (api.cuModuleUnload)(Handle(module.handle)));
        }
        arrays.values().for_each(|array| array.destroy(api));
    }
}

impl Array {
    fn create(
        &mut self,
        api: &Loader,
        shape: &ArrayShape,
        levels: Option<u32>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the structures outlive the calls, and each handle has just been made.
        unsafe {
            if let Some(levels) = levels {
                let whole =
                    *self.mipmapped.insert(get!(api, cuMipmappedArrayCreate(shape, levels))?);
                for level in 0..levels {
                    self.levels.push(get!(api, cuMipmappedArrayGetLevel(whole, level))?);
                }
            } else {
                self.levels.push(get!(api, cuArray3DCreate_v2(shape))?);
            }
            for &level in &self.levels {
                self.surfaces.push(get!(api, cuSurfObjectCreate(&whole(ARRAY, level)))?);
            }
        }
        Ok(())
    }

    /// Call it once.
    fn destroy(&self, api: &Api) {
        // SAFETY: each is ours, and goes before what it was made from.
        unsafe {
            self.surfaces.iter().for_each(|&surface| _ = (api.cuSurfObjectDestroy)(surface));
            match self.mipmapped {
                Some(whole) => _ = (api.cuMipmappedArrayDestroy)(whole),
                None => self.levels.iter().for_each(|&array| _ = (api.cuArrayDestroy)(array)),
            }
        }
    }
}

fn whole(kind: u32, array: Handle) -> ResourceDescription {
    ResourceDescription { kind, start: array.0 as u64, ..ResourceDescription::default() }
}

fn invalid(what: &str) -> DeviceError {
    DeviceError::NotLoaded(LoadFault::InvalidValue, what.into())
}
