//! The `_spt` calls, which a program built with `-fgpu-default-stream=per-thread` makes. Each is
//! the plain call, with the thread's own stream in place of the null stream.

use evenbeat_guest_common::arguments::Params;
use evenbeat_guest_common::entry::per_thread;
use evenbeat_guest_common::ffi::{Dim3, Handle, In, Pitched, Ptr, Size3};
use evenbeat_guest_common::status::Status;

use super::strided::Copy3D;
use super::{copy, fill, launch, strided};

macro_rules! per_thread_forms {
    ($($module:ident::$plain:ident($($arg:ident: $type:ty),*);)*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!(stringify!($plain), "_spt"))]
            extern "C" fn per_thread_form($($arg: $type),*) -> Status {
                per_thread(|| $module::$plain($($arg),*))
            }
        };
    )*};
}

per_thread_forms! {
    copy::hipMemcpy(to: Ptr, from: Ptr, len: u64, kind: u32);
    copy::hipMemcpyAsync(to: Ptr, from: Ptr, len: u64, kind: u32, on: Handle);
    copy::hipMemcpyToSymbol(to: Ptr, from: Ptr, len: u64, offset: u64, kind: u32);
    copy::hipMemcpyToSymbolAsync(to: Ptr, from: Ptr, len: u64, offset: u64, kind: u32, on: Handle);
    copy::hipMemcpyFromSymbol(to: Ptr, from: Ptr, len: u64, offset: u64, kind: u32);
    copy::hipMemcpyFromSymbolAsync(
        to: Ptr, from: Ptr, len: u64, offset: u64, kind: u32, on: Handle
    );
    strided::hipMemcpy2D(
        to: Ptr, to_pitch: u64, from: Ptr, from_pitch: u64, width: u64, height: u64, kind: u32
    );
    strided::hipMemcpy2DAsync(
        to: Ptr, to_pitch: u64, from: Ptr, from_pitch: u64, width: u64, height: u64, kind: u32,
        on: Handle
    );
    strided::hipMemcpy3D(copy: In<Copy3D>);
    strided::hipMemcpy3DAsync(copy: In<Copy3D>, on: Handle);
    fill::hipMemset(to: Ptr, value: i32, len: u64);
    fill::hipMemsetAsync(to: Ptr, value: i32, len: u64, on: Handle);
    fill::hipMemset2D(to: Ptr, pitch: u64, value: i32, width: u64, height: u64);
    fill::hipMemset2DAsync(to: Ptr, pitch: u64, value: i32, width: u64, height: u64, on: Handle);
    fill::hipMemset3D(to: Pitched, value: i32, size: Size3);
    fill::hipMemset3DAsync(to: Pitched, value: i32, size: Size3, on: Handle);
    launch::hipLaunchKernel(
        stub: Ptr, blocks: Dim3, block: Dim3, params: Params, shared: u64, on: Handle
    );
    launch::hipLaunchCooperativeKernel(
        stub: Ptr, blocks: Dim3, block: Dim3, params: Params, shared: u32, on: Handle
    );
}
