//! The names of HIP's error codes.

use std::ffi::c_char;

use evenbeat_guest_common::ffi::{Out, require};
use evenbeat_guest_common::status::{Error, Status};

use crate::entry::local;

macro_rules! codes {
    (
        given { $($given:ident = $code:literal: $text:literal,)* }
        others { $($other:ident = $other_code:literal,)* }
    ) => {
        /// A code's name and description, each with a terminator. One that only AMD's runtime
        /// gives is described by its name.
        fn describe(status: Status) -> Option<[&'static str; 2]> {
            Some(match status {
                0 => ["hipSuccess\0", "no error\0"],
                $($code => [concat!("hipError", stringify!($given), "\0"), concat!($text, "\0")],)*
                $($other_code => [concat!("hipError", stringify!($other), "\0"); 2],)*
                _ => return None,
            })
        }
    };
}

codes! {
    given {
        InvalidValue = 1: "invalid argument",
        OutOfMemory = 2: "out of memory",
        NotInitialized = 3: "initialization error",
        Deinitialized = 4: "driver shutting down",
        InvalidConfiguration = 9: "invalid configuration argument",
        InvalidPitchValue = 12: "invalid pitch argument",
        InvalidSymbol = 13: "invalid device symbol",
        InvalidDevicePointer = 17: "invalid device pointer",
        InvalidMemcpyDirection = 21: "invalid copy direction for memcpy",
        MissingConfiguration = 52: "__global__ function call is not configured",
        InvalidDeviceFunction = 98: "invalid device function",
        NoDevice = 100: "no ROCm-capable device is detected",
        InvalidDevice = 101: "invalid device ordinal",
        InvalidImage = 200: "device kernel image is invalid",
        InvalidContext = 201: "invalid device context",
        NoBinaryForGpu = 209: "no kernel image is available for execution on the device",
        UnsupportedLimit = 215: "limit is not supported on this architecture",
        ContextAlreadyInUse = 216: "exclusive-thread device already in use by a different thread",
        FileNotFound = 301: "file not found",
        OperatingSystem = 304: "OS call failed or operation not supported on this OS",
        InvalidHandle = 400: "invalid resource handle",
        IllegalState = 401: "the operation cannot be performed in the present state",
        NotFound = 500: "named symbol not found",
        NotReady = 600: "device not ready",
        IllegalAddress = 700: "an illegal memory access was encountered",
        ContextIsDestroyed = 709: "context is destroyed",
        Assert = 710: "device-side assert triggered",
        HostMemoryAlreadyRegistered = 712:
            "part or all of the requested memory range is already mapped",
        HostMemoryNotRegistered = 713: "pointer does not correspond to a registered memory region",
        LaunchFailure = 719: "unspecified launch failure",
        CooperativeLaunchTooLarge = 720: "too many blocks in cooperative launch",
        NotSupported = 801: "operation not supported",
        StreamCaptureUnsupported = 900: "operation not permitted when stream is capturing",
        StreamCaptureInvalidated = 901: "operation failed due to a previous error during capture",
        StreamCaptureMerge = 902: "operation would result in a merge of separate capture sequences",
        StreamCaptureUnmatched = 903: "capture was not ended in the same stream as it began",
        StreamCaptureUnjoined = 904: "capturing stream has unjoined work",
        StreamCaptureIsolation = 905: "dependency created on uncaptured work in another stream",
        StreamCaptureImplicit = 906:
            "operation would make the legacy stream depend on a capturing blocking stream",
        CapturedEvent = 907:
            "operation not permitted on an event last recorded in a capturing stream",
        StreamCaptureWrongThread = 908:
            "attempt to terminate a thread-local capture sequence from another thread",
        GraphExecUpdateFailure = 910: "the graph cannot update this instantiated graph",
        Unknown = 999: "unknown error",
    }
    others {
        ProfilerDisabled = 5, ProfilerNotInitialized = 6, ProfilerAlreadyStarted = 7,
        ProfilerAlreadyStopped = 8, InsufficientDriver = 35, PriorLaunchFailure = 53,
        ContextAlreadyCurrent = 202, MapFailed = 205, UnmapFailed = 206, ArrayIsMapped = 207,
        AlreadyMapped = 208, AlreadyAcquired = 210, NotMapped = 211, NotMappedAsArray = 212,
        NotMappedAsPointer = 213, ECCNotCorrectable = 214, PeerAccessUnsupported = 217,
        InvalidKernelFile = 218, InvalidGraphicsContext = 219, InvalidSource = 300,
        SharedObjectSymbolNotFound = 302, SharedObjectInitFailed = 303, LaunchOutOfResources = 701,
        LaunchTimeOut = 702, PeerAccessAlreadyEnabled = 704, PeerAccessNotEnabled = 705,
        SetOnActiveProcess = 708, RuntimeMemory = 1052, RuntimeOther = 1053,
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(status: Status) -> *const c_char {
    describe_any(status)[0]
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(status: Status) -> *const c_char {
    describe_any(status)[1]
}

#[unsafe(no_mangle)]
extern "C" fn hipDrvGetErrorName(status: Status, name: Out<*const c_char>) -> Status {
    local(|| name.set(hipGetErrorName(status)).and(require(describe(status).is_some())))
}

#[unsafe(no_mangle)]
extern "C" fn hipDrvGetErrorString(status: Status, text: Out<*const c_char>) -> Status {
    local(|| text.set(hipGetErrorString(status)).and(require(describe(status).is_some())))
}

fn describe_any(status: Status) -> [*const c_char; 2] {
    let texts = describe(status).or(describe(Error::Unknown as Status));
    texts.unwrap_or(["\0"; 2]).map(|text| text.as_ptr().cast())
}
