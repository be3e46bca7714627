//! HIP's C interface, as far as we use it. Every number here is the same in ROCm 5, 6 and 7.
//!
//! Enumerations are integers, since a newer runtime returns values that we do not know.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::Library;

/// `hipError_t`.
pub type Status = c_uint;

macro_rules! handles {
    ($($name:ident)*) => {$(
        #[derive(Clone, Copy, PartialEq, Default)]
        #[repr(transparent)]
        pub struct $name(usize);
    )*};
}
handles!(Stream Event Module Function Allocation);

/// `hipMemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    pub kind: c_uint,
    pub id: c_int,
}

/// `hipMemAllocationProp`.
#[repr(C)]
pub struct AllocationKind {
    pub kind: c_uint,
    pub shareable_as: c_uint,
    pub location: Location,
    pub unused: [usize; 2],
}

/// `hipMemAccessDesc`.
#[repr(C)]
pub struct Access {
    pub location: Location,
    pub flags: c_uint,
}

/// Room for `hipDeviceProp_t` in either layout.
#[repr(C, align(8))]
pub struct Properties(pub [u8; 1472]);

impl Properties {
    /// Where `gcnArchName` lies after `hipGetDeviceProperties`.
    pub const OLD_ARCH_AT: usize = 396;
    /// Where it lies after `hipGetDevicePropertiesR0600`.
    pub const ARCH_AT: usize = 1160;
}

/// Declares constants, each with its name in `hip-sys`.
macro_rules! constants {
    ($($name:ident = $value:literal, $($theirs:ident)::+;)*) => {$(
        pub const $name: c_uint = $value;
        #[cfg(feature = "hip-sys")]
        const _: () = assert!($name == hip_sys::hiprt::$($theirs)::+ as c_uint);
    )*};
}

constants! {
    SUCCESS = 0, hipError_t::hipSuccess;
    BAD_MEMORY_CELL = 214, hipError_t::hipErrorECCNotCorrectable;
    NOT_FOUND = 500, hipError_t::hipErrorNotFound;
    NOT_READY = 600, hipError_t::hipErrorNotReady;
    ILLEGAL_ADDRESS = 700, hipError_t::hipErrorIllegalAddress;
    LAUNCH_TIMEOUT = 702, hipError_t::hipErrorLaunchTimeOut;
    CONTEXT_DESTROYED = 709, hipError_t::hipErrorContextIsDestroyed;
    ASSERT = 710, hipError_t::hipErrorAssert;
    LAUNCH_FAILURE = 719, hipError_t::hipErrorLaunchFailure;

    EVENT_DISABLE_TIMING = 2, hipEventDisableTiming;
    HOST_TO_DEVICE = 1, hipMemcpyKind::hipMemcpyHostToDevice;
    DEVICE_TO_HOST = 2, hipMemcpyKind::hipMemcpyDeviceToHost;
    PINNED = 1, hipMemAllocationType::hipMemAllocationTypePinned;
    ON_DEVICE = 1, hipMemLocationType::hipMemLocationTypeDevice;
    READ_WRITE = 3, hipMemAccessFlags::hipMemAccessFlagsProtReadWrite;
    LEAST_GRANULE = 0, hipMemAllocationGranularity_flags::hipMemAllocationGranularityMinimum;

    CLOCK_KHZ = 5, hipDeviceAttribute_t::hipDeviceAttributeClockRate;
    COOPERATIVE = 10, hipDeviceAttribute_t::hipDeviceAttributeCooperativeLaunch;
    L2_BYTES = 19, hipDeviceAttribute_t::hipDeviceAttributeL2CacheSize;
    BLOCK_X = 26, hipDeviceAttribute_t::hipDeviceAttributeMaxBlockDimX;
    BLOCK_Y = 27, hipDeviceAttribute_t::hipDeviceAttributeMaxBlockDimY;
    BLOCK_Z = 28, hipDeviceAttribute_t::hipDeviceAttributeMaxBlockDimZ;
    GRID_X = 29, hipDeviceAttribute_t::hipDeviceAttributeMaxGridDimX;
    GRID_Y = 30, hipDeviceAttribute_t::hipDeviceAttributeMaxGridDimY;
    GRID_Z = 31, hipDeviceAttribute_t::hipDeviceAttributeMaxGridDimZ;
    BLOCK_THREADS = 56, hipDeviceAttribute_t::hipDeviceAttributeMaxThreadsPerBlock;
    UNIT_THREADS = 57, hipDeviceAttribute_t::hipDeviceAttributeMaxThreadsPerMultiProcessor;
    MEMORY_BUS_BITS = 59, hipDeviceAttribute_t::hipDeviceAttributeMemoryBusWidth;
    MEMORY_CLOCK_KHZ = 60, hipDeviceAttribute_t::hipDeviceAttributeMemoryClockRate;
    UNITS = 63, hipDeviceAttribute_t::hipDeviceAttributeMultiprocessorCount;
    PCI_BUS = 67, hipDeviceAttribute_t::hipDeviceAttributePciBusId;
    PCI_SLOT = 68, hipDeviceAttribute_t::hipDeviceAttributePciDeviceId;
    PCI_DOMAIN = 69, hipDeviceAttribute_t::hipDeviceAttributePciDomainID;
    BLOCK_REGISTERS = 71, hipDeviceAttribute_t::hipDeviceAttributeMaxRegistersPerBlock;
    BLOCK_SHARED_BYTES = 74, hipDeviceAttribute_t::hipDeviceAttributeMaxSharedMemoryPerBlock;
    WAVE_SIZE = 87, hipDeviceAttribute_t::hipDeviceAttributeWarpSize;
    VIRTUAL_MEMORY = 89, hipDeviceAttribute_t::hipDeviceAttributeVirtualMemoryManagementSupported;
    UNIT_SHARED_BYTES = 10002,
        hipDeviceAttribute_t::hipDeviceAttributeMaxSharedMemoryPerMultiprocessor;
    TIMER_KHZ = 10017, hipDeviceAttribute_t::hipDeviceAttributeWallClockRate;
}

/// The `extra` list of a launch, which gives the arguments as one buffer.
pub fn extra(args: *const u8, len: &usize) -> [usize; 5] {
    const BUFFER: usize = 1;
    const SIZE: usize = 2;
    const END: usize = 3;
    [BUFFER, args.expose_provenance(), SIZE, std::ptr::from_ref(len).expose_provenance(), END]
}

type Pointer = *mut c_void;

/// Declares the table of functions. An `optional` one is missing from some runtime that we
/// support, and has the names to look for, best first.
macro_rules! functions {
    (
        required { $($name:ident($($arg:ident: $type:ty),*) -> $result:ty;)* }
        optional { $($maybe:ident = $names:expr, ($($maybe_type:ty),*);)* }
    ) => {
        #[allow(non_snake_case)]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($arg: $type),*) -> $result,)*
            $(pub $maybe: Option<unsafe extern "C" fn($($maybe_type),*) -> Status>,)*
        }

        impl Functions {
            /// # Safety
            ///
            /// The library is a HIP runtime, and stays loaded.
            pub unsafe fn find(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type is that of HIP's function of the name.
                unsafe {
                    Ok(Self {
                        $(
                            #[cfg(not(feature = "hip-sys"))]
                            $name: *library.get(stringify!($name).as_bytes())?,
                            #[cfg(feature = "hip-sys")]
                            $name: crate::linked::bind!($name($($arg: $type),*) -> $result),
                        )*
                        $($maybe: $names.iter().find_map(|name| {
                            library.get(name.as_bytes()).ok().map(|symbol| *symbol)
                        }),)*
                    })
                }
            }
        }
    };
}

functions! {
    required {
        hipInit(flags: c_uint) -> Status;
        hipRuntimeGetVersion(version: *mut c_int) -> Status;
        hipGetErrorName(status: Status) -> *const c_char;
        hipGetDeviceCount(count: *mut c_int) -> Status;
        hipSetDevice(gpu: c_int) -> Status;
        hipDeviceGetName(name: *mut c_char, room: c_int, gpu: c_int) -> Status;
        hipDeviceGetAttribute(value: *mut c_int, attribute: c_uint, gpu: c_int) -> Status;
        hipMemGetInfo(free: *mut usize, total: *mut usize) -> Status;
        hipMalloc(addr: *mut Pointer, len: usize) -> Status;
        hipFree(addr: Pointer) -> Status;
        hipHostMalloc(addr: *mut Pointer, len: usize, flags: c_uint) -> Status;
        hipHostFree(addr: Pointer) -> Status;
        hipMemcpyAsync(
            to: Pointer, from: *const c_void, len: usize, kind: c_uint, stream: Stream
        ) -> Status;
        hipMemcpy2DAsync(
            to: Pointer, to_pitch: usize, from: *const c_void, from_pitch: usize, width: usize,
            height: usize, kind: c_uint, stream: Stream
        ) -> Status;
        hipMemGetAllocationGranularity(
            granule: *mut usize, kind: *const AllocationKind, which: c_uint
        ) -> Status;
        hipMemAddressReserve(
            addr: *mut Pointer, len: usize, align: usize, hint: Pointer, flags: u64
        ) -> Status;
        hipMemAddressFree(addr: Pointer, len: usize) -> Status;
        hipMemCreate(
            allocation: *mut Allocation, len: usize, kind: *const AllocationKind, flags: u64
        ) -> Status;
        hipMemRelease(allocation: Allocation) -> Status;
        hipMemMap(
            addr: Pointer, len: usize, offset: usize, allocation: Allocation, flags: u64
        ) -> Status;
        hipMemUnmap(addr: Pointer, len: usize) -> Status;
        hipMemSetAccess(addr: Pointer, len: usize, access: *const Access, count: usize) -> Status;
        hipExtStreamCreateWithCUMask(stream: *mut Stream, words: u32, mask: *const u32) -> Status;
        hipStreamDestroy(stream: Stream) -> Status;
        hipStreamQuery(stream: Stream) -> Status;
        hipStreamSynchronize(stream: Stream) -> Status;
        hipStreamWaitEvent(stream: Stream, event: Event, flags: c_uint) -> Status;
        hipEventCreateWithFlags(event: *mut Event, flags: c_uint) -> Status;
        hipEventDestroy(event: Event) -> Status;
        hipEventRecord(event: Event, stream: Stream) -> Status;
        hipEventQuery(event: Event) -> Status;
        hipEventElapsedTime(ms: *mut f32, from: Event, to: Event) -> Status;
        hipModuleLoadData(module: *mut Module, image: *const c_void) -> Status;
        hipModuleUnload(module: Module) -> Status;
        hipModuleGetFunction(function: *mut Function, module: Module, name: *const c_char) -> Status;
        hipModuleGetGlobal(
            addr: *mut Pointer, len: *mut usize, module: Module, name: *const c_char
        ) -> Status;
        hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
            blocks: *mut c_int, function: Function, threads: c_int, shared: usize
        ) -> Status;
        hipModuleLaunchKernel(
            function: Function, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint,
            bz: c_uint, shared: c_uint, stream: Stream, params: *mut Pointer, extra: *mut Pointer
        ) -> Status;
    }
    optional {
        hipDeviceSetLimit = ["hipDeviceSetLimit"], (c_uint, usize);
        hipGetDeviceProperties = ["hipGetDeviceProperties"], (*mut Properties, c_int);
        hipGetDevicePropertiesR0600 = ["hipGetDevicePropertiesR0600"], (*mut Properties, c_int);
        hipModuleLaunchCooperativeKernel = ["hipModuleLaunchCooperativeKernel"],
            (Function, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Stream, *mut Pointer);
        hipExtModuleLaunchKernel = [
            "hipExtModuleLaunchKernel",
            "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j",
        ], (
            Function, u32, u32, u32, u32, u32, u32, usize, Stream, *mut Pointer, *mut Pointer,
            Event, Event, u32
        );
    }
}
