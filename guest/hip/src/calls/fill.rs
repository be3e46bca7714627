//! Fills.

use evenbeat_guest_common::ffi::{Handle, Pitched, Ptr, Size3};
use evenbeat_guest_common::fill::Fill;
use evenbeat_guest_common::status::Status;

use crate::entry::api;

/// A fill of one, two or three dimensions, in the null stream or in a given one.
macro_rules! fills {
    ($($now:ident, $later:ident($($arg:ident: $type:ty),*) = $fill:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $now($($arg: $type),*) -> Status {
            api(|rt| $fill.run(rt, None))
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn $later($($arg: $type,)* stream: Handle) -> Status {
            api(|rt| $fill.run(rt, Some(stream)))
        }
    )*};
}

fills! {
    hipMemset, hipMemsetAsync(to: Ptr, value: i32, len: u64) = Fill::row(to, [value as u8], len);
    hipMemsetD8, hipMemsetD8Async(to: Ptr, value: u8, count: u64) = Fill::row(to, [value], count);
    hipMemsetD16, hipMemsetD16Async(to: Ptr, value: u16, count: u64) =
        Fill::row(to, value.to_ne_bytes(), count);
    hipMemsetD32, hipMemsetD32Async(to: Ptr, value: u32, count: u64) =
        Fill::row(to, value.to_ne_bytes(), count);
    hipMemset2D, hipMemset2DAsync(to: Ptr, pitch: u64, value: i32, width: u64, height: u64) =
        Fill::row(to, [value as u8], width).rows(height, pitch);
    hipMemsetD2D8, hipMemsetD2D8Async(to: Ptr, pitch: u64, value: u8, count: u64, height: u64) =
        Fill::row(to, value.to_ne_bytes(), count).rows(height, pitch);
    hipMemsetD2D16, hipMemsetD2D16Async(to: Ptr, pitch: u64, value: u16, count: u64, height: u64) =
        Fill::row(to, value.to_ne_bytes(), count).rows(height, pitch);
    hipMemsetD2D32, hipMemsetD2D32Async(to: Ptr, pitch: u64, value: u32, count: u64, height: u64) =
        Fill::row(to, value.to_ne_bytes(), count).rows(height, pitch);
    hipMemset3D, hipMemset3DAsync(to: Pitched, value: i32, size: Size3) =
        Fill::row(to.ptr, [value as u8], size.0[0])
            .rows(size.0[1], to.pitch)
            .layers(size.0[2], to.height);
}
