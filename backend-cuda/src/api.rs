//! The driver's entry points, types and error codes, as `cuda.h` declares them.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use evenbeat_core::device::{ArrayShape, DeviceError, Format, Sampler, View};
use evenbeat_core::failure::FaultKind;
use libloading::Library;

pub const LIBRARY: &str = "libcuda.so.1";

/// A `CUresult`. It is an integer because a newer driver has codes that we do not know.
pub type Status = i32;
pub const SUCCESS: Status = 0;
pub const INVALID_VALUE: Status = 1;
pub const NOT_FOUND: Status = 500;
pub const NOT_READY: Status = 600;

/// A context, stream, event, module, function or resource descriptor.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Handle(pub usize);

/// `CUdevResource`, with the one field that we read.
#[repr(C, align(8))]
pub struct Resource {
    private: [u8; 96],
    pub units: u32,
    rest: [u8; 44],
}

impl Default for Resource {
    fn default() -> Self {
        Self { private: [0; 96], units: 0, rest: [0; 44] }
    }
}

/// `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub struct AllocationProperties {
    pub kind: u32,
    pub handle_types: u32,
    pub location: Location,
    pub unused: [u64; 2],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    pub location: Location,
    pub flags: u32,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2D {
    pub from: CopySide,
    pub to: CopySide,
    pub width: u64,
    pub height: u64,
}

/// The fields of that for its source, or for its destination.
#[derive(Default)]
#[repr(C)]
pub struct CopySide {
    pub corner: [u64; 2],
    pub memory_type: u32,
    pub host: usize,
    pub gpu: u64,
    pub array: Handle,
    pub pitch: u64,
}

/// `CUDA_RESOURCE_DESC`.
#[derive(Default)]
#[repr(C)]
pub struct ResourceDescription {
    pub kind: u32,
    /// An array or an address.
    pub start: u64,
    pub format: Format,
    pub sizes: [u64; 3],
    pub unused: [u64; 12],
}

/// The front of a structure, and the zeros that end it.
#[repr(C)]
pub struct Padded<T>(pub T, pub [u32; 16]);

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    id: [u32; 2],
    value: [u32; 16],
}

impl LaunchAttribute {
    pub fn cooperative() -> Self {
        Self::new(2, [1, 0, 0])
    }

    pub fn cluster(blocks: [u8; 3]) -> Self {
        Self::new(4, blocks.map(u32::from))
    }

    pub fn priority(priority: i32) -> Self {
        Self::new(8, [priority as u32, 0, 0])
    }

    fn new(id: u32, first: [u32; 3]) -> Self {
        Self { id: [id, 0], value: std::array::from_fn(|at| first.get(at).copied().unwrap_or(0)) }
    }
}

/// Calls an entry point, and turns its status into a `Result`.
macro_rules! call {
    ($api:expr, $name:ident($($arg:expr),* $(,)?)) => {
        $api.check(stringify!($name), ($api.$name)($($arg),*))
    };
}

/// The same for an entry point whose first parameter receives its result.
macro_rules! get {
    ($api:expr, $name:ident($($arg:expr),* $(,)?)) => {{
        let mut result = Default::default();
        $crate::api::call!($api, $name(&raw mut result, $($arg),*)).map(|()| result)
    }};
}

pub(crate) use {call, get};

macro_rules! entry_points {
    ($($name:ident($($param:ty),*);)*) => {
        /// The loaded driver.
        #[derive(Clone)]
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($param),*) -> Status,)*
        }

        impl Api {
            pub fn load(library: &str) -> Result<Self, DeviceError> {
                let library = open_library(library)?;
                let lacks = |name: &str| DeviceError::Unavailable(format!(
                    "NVIDIA's driver has no {name}: it must support CUDA 12.5 or later"
                ));
                // SAFETY: each type is the one that `cuda.h` declares for that symbol.
                Ok(unsafe { Self {
                    $($name: *library
                        .get(stringify!($name).as_bytes())
                        .map_err(|_| lacks(stringify!($name)))?,)*
                } })
            }
        }
    };
}

entry_points! {
    cuInit(u32);
    cuDriverGetVersion(*mut u32);
    cuGetErrorString(Status, *mut *const c_char);
    cuDeviceGetCount(*mut i32);
    cuDeviceGet(*mut i32, i32);
    cuDeviceGetName(*mut c_char, i32, i32);
    cuDeviceGetPCIBusId(*mut c_char, i32, i32);
    cuDeviceGetAttribute(*mut i32, u32, i32);
    cuDevicePrimaryCtxRetain(*mut Handle, i32);
    cuDevicePrimaryCtxRelease_v2(i32);
    cuCtxGetStreamPriorityRange(*mut i32, *mut i32);
    cuCtxSetCurrent(Handle);
    cuCtxCreate_v2(*mut Handle, u32, i32);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxSetLimit(u32, usize);
    cuCtxGetLimit(*mut u64, u32);
    cuCtxDestroy_v2(Handle);
    cuDeviceGetDevResource(i32, *mut Resource, u32);
    cuDevSmResourceSplitByCount(*mut Resource, *mut u32, *const Resource, *mut Resource, u32, u32);
    cuDevResourceGenerateDesc(*mut Handle, *mut Resource, u32);
    cuGreenCtxCreate(*mut Handle, Handle, i32, u32);
    cuGreenCtxDestroy(Handle);
    cuGreenCtxStreamCreate(*mut Handle, Handle, u32, i32);
    cuStreamCreate(*mut Handle, u32);
    cuStreamDestroy_v2(Handle);
    cuStreamQuery(Handle);
    cuStreamSynchronize(Handle);
    cuStreamWaitEvent(Handle, Handle, u32);
    cuEventCreate(*mut Handle, u32);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuMemGetInfo_v2(*mut u64, *mut u64);
    cuMemAlloc_v2(*mut u64, u64);
    cuMemFree_v2(u64);
    cuMemHostAlloc(*mut *mut u8, usize, u32);
    cuMemFreeHost(*mut u8);
    cuMemGetAllocationGranularity(*mut u64, *const AllocationProperties, u32);
    cuMemAddressReserve(*mut u64, u64, u64, u64, u64);
    cuMemAddressFree(u64, u64);
    cuMemCreate(*mut u64, u64, *const AllocationProperties, u64);
    cuMemRelease(u64);
    cuMemMap(u64, u64, u64, u64, u64);
    cuMemUnmap(u64, u64);
    cuMemSetAccess(u64, u64, *const Access, usize);
    cuMemcpyHtoDAsync_v2(u64, *const u8, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut u8, u64, usize, Handle);
    cuMemcpyDtoH_v2(*mut [u64; 2], u64, usize);
    cuMemcpyDtoDAsync_v2(u64, u64, usize, Handle);
    cuMemcpy2DAsync_v2(*const Copy2D, Handle);
    cuMemsetD8Async(u64, u8, usize, Handle);
    cuMemsetD32Async(u64, u32, usize, Handle);
    cuLinkCreate_v2(u32, *mut u32, *mut usize, *mut Handle);
    cuLinkAddData_v2(Handle, u32, *mut u8, usize, *const c_char, u32, *mut u32, *mut usize);
    cuLinkComplete(Handle, *mut *const u8, *mut usize);
    cuLinkDestroy(Handle);
    cuModuleLoadDataEx(*mut Handle, *const c_void, u32, *mut u32, *mut usize);
    cuModuleUnload(Handle);
    cuModuleGetFunctionCount(*mut u32, Handle);
    cuModuleEnumerateFunctions(*mut Handle, u32, Handle);
    cuModuleGetGlobal_v2(*mut u64, *mut u64, Handle, *const c_char);
    cuArray3DCreate_v2(*mut Handle, *const ArrayShape);
    cuArrayDestroy(Handle);
    cuMipmappedArrayCreate(*mut Handle, *const ArrayShape, u32);
    cuMipmappedArrayGetLevel(*mut Handle, Handle, u32);
    cuMipmappedArrayDestroy(Handle);
    cuSurfObjectCreate(*mut u64, *const ResourceDescription);
    cuSurfObjectDestroy(u64);
    cuTexObjectCreate(*mut u64, *const ResourceDescription, *const Padded<Sampler>, *const Padded<View>);
    cuTexObjectDestroy(u64);
    cuFuncLoad(Handle);
    cuFuncGetName(*mut *const c_char, Handle);
    cuFuncGetParamInfo(Handle, usize, *mut usize, *mut usize);
    cuFuncGetAttribute(*mut i32, u32, Handle);
    cuFuncSetAttribute(Handle, u32, i32);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut u32, Handle, u32, usize);
    cuOccupancyMaxActiveClusters(*mut u32, Handle, *const LaunchConfig);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *mut *const u8, *mut usize);
}

impl Api {
    /// Says what went wrong, and whether the context survived it.
    pub fn check(&self, call: &str, status: Status) -> Result<(), DeviceError> {
        if status == SUCCESS {
            return Ok(());
        }
        let mut text = ptr::null();
        // SAFETY: the driver gives a static string, or null for a code that it does not know.
        let text = unsafe {
            (self.cuGetErrorString)(status, &raw mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }.to_string_lossy()
        };
        Err(match fault_kind(status) {
            // The call that happens to report a fault did not cause it.
            Some(kind) => DeviceError::Fault(kind, format!("{text} (CUDA error {status})")),
            None => DeviceError::Refused(format!("{call}: {text} (CUDA error {status})")),
        })
    }
}

/// Loads a library for the rest of the process: the driver's threads outlive its contexts.
pub fn open_library(name: &str) -> Result<&'static Library, DeviceError> {
    // SAFETY: loading the driver runs only its own initialisers.
    match unsafe { Library::new(name) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(DeviceError::Unavailable(format!("no NVIDIA driver: {error}"))),
    }
}

/// The kind of an error that leaves the context dead.
fn fault_kind(status: Status) -> Option<FaultKind> {
    match status {
        // An illegal address, a misaligned one, and one in the wrong address space.
        700 | 716 | 717 => Some(FaultKind::Address),
        // An illegal instruction or program counter.
        715 | 718 => Some(FaultKind::Instruction),
        710 => Some(FaultKind::Assertion),
        // The "unspecified launch failure" that `trap` causes.
        719 => Some(FaultKind::Trap),
        // A driver shutting down, ECC, NVLink and contained errors, the watchdog, a destroyed
        // context, a broken stack, leaked tensor memory and a failed external device.
        4 | 214 | 220 | 226 | 702 | 709 | 714 | 721 | 911 => Some(FaultKind::Other),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unavailable(library: &str) -> String {
        match Api::load(library) {
            Err(DeviceError::Unavailable(message)) => message,
            _ => panic!("{library} is no driver"),
        }
    }

    #[test]
    fn a_missing_driver_is_named() {
        let message = unavailable("libevenbeat-absent.so.1");
        assert!(message.starts_with("no NVIDIA driver: libevenbeat-absent.so.1"), "{message}");
    }

    #[test]
    fn a_missing_entry_point_is_named() {
        assert!(unavailable("libm.so.6").contains("has no cuInit"));
    }
}
