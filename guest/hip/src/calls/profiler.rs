//! Profilers. A program goes on under one, which records nothing of the GPU.

use evenbeat_guest_common::profiler;
use evenbeat_guest_common::status::Status;
use evenbeat_guest_common::stderr::print_once;

use crate::entry::api;

#[unsafe(no_mangle)]
extern "C" fn hipProfilerStart() -> Status {
    api(|rt| profiler::start(rt))
}

#[unsafe(no_mangle)]
extern "C" fn hipProfilerStop() -> Status {
    api(|rt| profiler::stop(rt))
}

/// How roctracer hooks into the runtime. As there, the last error is left alone.
macro_rules! hooks {
    ($($name:ident => $success:literal,)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> u32 {
            print_once("ROCm's profilers see nothing of a remote GPU; use `evenbeat run --trace FILE`");
            $success
        }
    )*};
}

hooks! {
    hipEnableActivityCallback => 1,
    hipInitActivityCallback => 0,
    hipRegisterActivityCallback => 0,
    hipRegisterApiCallback => 0,
    hipRemoveActivityCallback => 0,
    hipRemoveApiCallback => 0,
    hipRegisterTracerCallback => 0,
}
