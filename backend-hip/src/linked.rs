//! Binds our table of functions to `hip-sys`, which is generated from HIP's headers. The crate
//! does not compile if a signature or a layout of ours differs from theirs.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;

use hip_sys::hiprt as hip;

use crate::sys;

/// Says that C passes this type as it passes `Theirs`.
pub trait Is<Theirs> {}

/// The function of this name in `hip-sys`, with our types. Theirs has Rust enums, which cannot
/// hold a newer runtime's codes.
macro_rules! bind {
    ($name:ident($($arg:ident: $type:ty),*) -> $result:ty) => {{
        #[allow(non_camel_case_types, clippy::type_complexity)]
        unsafe fn retype<R, $($arg),*>(
            theirs: unsafe extern "C" fn($($arg),*) -> R,
        ) -> unsafe extern "C" fn($($type),*) -> $result
        where
            $result: crate::linked::Is<R>,
            $($type: crate::linked::Is<$arg>,)*
        {
            // SAFETY: the bounds make both the same C function.
            unsafe { std::mem::transmute_copy(&theirs) }
        }
        retype(hip_sys::hiprt::$name)
    }};
}
pub(crate) use bind;

impl<A: Is<B>, B> Is<*mut B> for *mut A {}
impl<A: Is<B>, B> Is<*const B> for *const A {}

macro_rules! pairs {
    ($($ours:ty => $($theirs:ty),+;)*) => {$($(
        impl Is<$theirs> for $ours {}
        const _: () = assert!(size_of::<$ours>() == size_of::<$theirs>());
        const _: () = assert!(align_of::<$ours>() == align_of::<$theirs>());
    )+)*};
}

pairs! {
    c_void => c_void;
    c_char => c_char;
    c_int => c_int;
    u64 => u64;
    usize => usize;
    c_uint => c_uint, hip::hipError_t, hip::hipDeviceAttribute_t, hip::hipMemcpyKind,
        hip::hipMemAllocationGranularity_flags;
    sys::Stream => hip::hipStream_t;
    sys::Event => hip::hipEvent_t;
    sys::Module => hip::hipModule_t;
    sys::Function => hip::hipFunction_t;
    sys::Allocation => hip::hipMemGenericAllocationHandle_t;
    sys::Location => hip::hipMemLocation;
    sys::AllocationKind => hip::hipMemAllocationProp;
    sys::Access => hip::hipMemAccessDesc;
}

const _: () = {
    assert!(offset_of!(sys::Location, id) == offset_of!(hip::hipMemLocation, id));
    assert!(offset_of!(sys::Access, flags) == offset_of!(hip::hipMemAccessDesc, flags));
    type Theirs = hip::hipMemAllocationProp;
    assert!(offset_of!(sys::AllocationKind, kind) == offset_of!(Theirs, type_));
    assert!(offset_of!(sys::AllocationKind, location) == offset_of!(Theirs, location));
    assert!(sys::Properties::OLD_ARCH_AT == offset_of!(hip::hipDeviceProp_t, gcnArchName));
    assert!(size_of::<sys::Properties>() >= size_of::<hip::hipDeviceProp_t>());
};
