//! Says which of our types is which of `hip-sys`'s, and checks that their layouts agree.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;

use hip_sys::hiprt as hip;

use crate::linked::Is;
use crate::sys;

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
    f32 => f32;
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
