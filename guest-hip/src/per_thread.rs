//! The `_spt` calls, which a program built with `-fgpu-default-stream=per-thread` makes. Each is
//! its plain twin, with the thread's own stream in place of the null stream.

use std::cell::Cell;

use crate::ffi::{Dim3, Handle, In, Out, Pitched, Ptr, Size3};
use crate::launch::Params;
use crate::status::Status;
use crate::stream::{Callback, HostFunction};
use crate::strided::Copy3D;
use crate::{copy, event, fill, graph, launch, stream, strided};

thread_local! {
    static IS_DEFAULT: Cell<bool> = const { Cell::new(false) };
}

/// Whether the call in progress is one of these.
pub fn is_default() -> bool {
    IS_DEFAULT.get()
}

macro_rules! twins {
    ($($module:ident::$plain:ident($($arg:ident: $type:ty),*);)*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!(stringify!($plain), "_spt"))]
            extern "C" fn twin($($arg: $type),*) -> Status {
                IS_DEFAULT.set(true);
                let status = $module::$plain($($arg),*);
                IS_DEFAULT.set(false);
                status
            }
        };
    )*};
}

twins! {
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
    event::hipEventRecord(event: Handle, on: Handle);
    event::hipStreamWaitEvent(on: Handle, event: Handle, flags: u32);
    stream::hipStreamQuery(on: Handle);
    stream::hipStreamSynchronize(on: Handle);
    stream::hipStreamGetFlags(on: Handle, flags: Out<u32>);
    stream::hipStreamGetPriority(on: Handle, priority: Out<i32>);
    stream::hipStreamAddCallback(on: Handle, callback: Callback, data: Ptr, flags: u32);
    stream::hipLaunchHostFunc(on: Handle, function: HostFunction, data: Ptr);
    graph::hipGraphLaunch(instance: Handle, on: Handle);
    graph::hipStreamBeginCapture(on: Handle, mode: u32);
    graph::hipStreamEndCapture(on: Handle, graph: Out<Handle>);
    graph::hipStreamIsCapturing(on: Handle, status: Out<u32>);
    graph::hipStreamGetCaptureInfo(on: Handle, status: Out<u32>, id: Out<u64>);
    graph::hipStreamGetCaptureInfo_v2(
        on: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, frontier: Out<Ptr>,
        count: Out<usize>
    );
}
