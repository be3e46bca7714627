//! The names of CUDA's error codes.

use evenbeat_guest_common::ffi::{Out, Ptr, require};
use evenbeat_guest_common::status::{Result, Status};

macro_rules! codes {
    ($($name:ident = $code:literal $(: $text:literal)?,)*) => {
        /// A code's name and description, each with a terminator. Programs search for the words of
        /// the common ones. The others are described by their names.
        fn describe(status: Status) -> Option<[&'static str; 2]> {
            Some(match status {
                0 => ["CUDA_SUCCESS\0", "no error\0"],
                $($code => {
                    let name = concat!("CUDA_ERROR_", stringify!($name), "\0");
                    [name, [$(concat!($text, "\0"),)? name][0]]
                })*
                _ => return None,
            })
        }
    };
}

codes! {
    INVALID_VALUE = 1: "invalid argument",
    OUT_OF_MEMORY = 2: "out of memory",
    NOT_INITIALIZED = 3: "initialization error",
    DEINITIALIZED = 4: "driver shutting down",
    NO_DEVICE = 100: "no CUDA-capable device is detected",
    INVALID_DEVICE = 101: "invalid device ordinal",
    INVALID_IMAGE = 200: "device kernel image is invalid",
    INVALID_CONTEXT = 201: "invalid device context",
    NO_BINARY_FOR_GPU = 209: "no kernel image is available for execution on the device",
    UNSUPPORTED_LIMIT = 215: "limit is not supported on this architecture",
    PEER_ACCESS_UNSUPPORTED = 217: "peer access is not supported between these two devices",
    INVALID_PTX = 218: "a PTX JIT compilation failed",
    UNSUPPORTED_PTX_VERSION = 222: "the provided PTX was compiled with an unsupported toolchain.",
    FILE_NOT_FOUND = 301: "file not found",
    INVALID_HANDLE = 400: "invalid resource handle",
    NOT_FOUND = 500: "named symbol not found",
    NOT_READY = 600: "device not ready",
    ILLEGAL_ADDRESS = 700: "an illegal memory access was encountered",
    LAUNCH_OUT_OF_RESOURCES = 701: "too many resources requested for launch",
    CONTEXT_IS_DESTROYED = 709: "context is destroyed",
    ASSERT = 710: "device-side assert triggered",
    LAUNCH_FAILED = 719: "unspecified launch failure",
    COOPERATIVE_LAUNCH_TOO_LARGE = 720: "too many blocks in cooperative launch",
    NOT_SUPPORTED = 801: "operation not supported",
    STREAM_CAPTURE_UNSUPPORTED = 900: "operation not permitted when stream is capturing",
    STREAM_CAPTURE_INVALIDATED = 901: "operation failed due to a previous error during capture",
    UNKNOWN = 999: "unknown error",
    PROFILER_DISABLED = 5, PROFILER_NOT_INITIALIZED = 6, PROFILER_ALREADY_STARTED = 7,
    PROFILER_ALREADY_STOPPED = 8, STUB_LIBRARY = 34, CALL_REQUIRES_NEWER_DRIVER = 36,
    DEVICE_UNAVAILABLE = 46, DEVICE_NOT_LICENSED = 102, CONTEXT_ALREADY_CURRENT = 202,
    MAP_FAILED = 205, UNMAP_FAILED = 206, ARRAY_IS_MAPPED = 207, ALREADY_MAPPED = 208,
    ALREADY_ACQUIRED = 210, NOT_MAPPED = 211, NOT_MAPPED_AS_ARRAY = 212,
    NOT_MAPPED_AS_POINTER = 213, ECC_UNCORRECTABLE = 214, CONTEXT_ALREADY_IN_USE = 216,
    INVALID_GRAPHICS_CONTEXT = 219, NVLINK_UNCORRECTABLE = 220, JIT_COMPILER_NOT_FOUND = 221,
    JIT_COMPILATION_DISABLED = 223, UNSUPPORTED_EXEC_AFFINITY = 224,
    UNSUPPORTED_DEVSIDE_SYNC = 225, CONTAINED = 226, INVALID_SOURCE = 300,
    SHARED_OBJECT_SYMBOL_NOT_FOUND = 302, SHARED_OBJECT_INIT_FAILED = 303, OPERATING_SYSTEM = 304,
    ILLEGAL_STATE = 401, LOSSY_QUERY = 402, LAUNCH_TIMEOUT = 702,
    LAUNCH_INCOMPATIBLE_TEXTURING = 703, PEER_ACCESS_ALREADY_ENABLED = 704,
    PEER_ACCESS_NOT_ENABLED = 705, PRIMARY_CONTEXT_ACTIVE = 708, TOO_MANY_PEERS = 711,
    HOST_MEMORY_ALREADY_REGISTERED = 712, HOST_MEMORY_NOT_REGISTERED = 713,
    HARDWARE_STACK_ERROR = 714, ILLEGAL_INSTRUCTION = 715, MISALIGNED_ADDRESS = 716,
    INVALID_ADDRESS_SPACE = 717, INVALID_PC = 718, TENSOR_MEMORY_LEAK = 721, NOT_PERMITTED = 800,
    SYSTEM_NOT_READY = 802, SYSTEM_DRIVER_MISMATCH = 803, COMPAT_NOT_SUPPORTED_ON_DEVICE = 804,
    MPS_CONNECTION_FAILED = 805, MPS_RPC_FAILURE = 806, MPS_SERVER_NOT_READY = 807,
    MPS_MAX_CLIENTS_REACHED = 808, MPS_MAX_CONNECTIONS_REACHED = 809, MPS_CLIENT_TERMINATED = 810,
    CDP_NOT_SUPPORTED = 811, CDP_VERSION_MISMATCH = 812, STREAM_CAPTURE_MERGE = 902,
    STREAM_CAPTURE_UNMATCHED = 903, STREAM_CAPTURE_UNJOINED = 904, STREAM_CAPTURE_ISOLATION = 905,
    STREAM_CAPTURE_IMPLICIT = 906, CAPTURED_EVENT = 907, STREAM_CAPTURE_WRONG_THREAD = 908,
    TIMEOUT = 909, GRAPH_EXEC_UPDATE_FAILURE = 910, EXTERNAL_DEVICE = 911,
    INVALID_CLUSTER_SIZE = 912, FUNCTION_NOT_LOADED = 913, INVALID_RESOURCE_TYPE = 914,
    INVALID_RESOURCE_CONFIGURATION = 915, KEY_ROTATION = 916,
}

pub fn get_name(status: Status, name: Out<Ptr>) -> Result {
    write_allocation(name, describe(status).map(|texts| texts[0]))
}

pub fn get_text(status: Status, text: Out<Ptr>) -> Result {
    write_allocation(text, describe(status).map(|texts| texts[1]))
}

fn write_allocation(out: Out<Ptr>, text: Option<&'static str>) -> Result {
    out.set(text.map_or(Ptr::NULL, |text| Ptr::of(text.as_ptr()))).and(require(text.is_some()))
}
