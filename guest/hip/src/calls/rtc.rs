//! hipRTC, which AMD's library exports as well as `libhiprtc`. It needs no GPU, so calls are passed
//! on to that library if this machine has it.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem;

use evenbeat_guest_common::entry::quietly;
use evenbeat_guest_common::ffi::Ptr;
use evenbeat_guest_common::status::Error;
use evenbeat_guest_common::stderr::print_once;

use crate::version::{abi, look_up};

/// `HIPRTC_ERROR_INTERNAL_ERROR`.
const FAILED: u32 = 11;

type Any = *const c_void;

macro_rules! forward {
    ($($name:ident($($arg:ident: $type:ty),*) -> $result:ty = $failed:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $type),*) -> $result {
            type Function = extern "C" fn($($type),*) -> $result;
            let Some(function) = find(stringify!($name)) else { return $failed };
            // SAFETY: this is the function's signature in `hiprtc.h`.
            let function = unsafe { mem::transmute::<*mut (), Function>(function.raw()) };
            function($($arg),*)
        }
    )*};
    ($($name:ident($($arg:ident: $type:ty),*);)*) => {
        forward! { $($name($($arg: $type),*) -> u32 = FAILED;)* }
    };
}

forward! {
    hiprtcGetErrorString(result: u32) -> *const c_char = c"libhiprtc is not installed".as_ptr();
}

forward! {
    hiprtcVersion(major: Any, minor: Any);
    hiprtcCreateProgram(program: Any, source: Any, name: Any, count: i32, headers: Any, names: Any);
    hiprtcDestroyProgram(program: Any);
    hiprtcAddNameExpression(program: Any, expression: Any);
    hiprtcCompileProgram(program: Any, count: i32, options: Any);
    hiprtcGetLoweredName(program: Any, expression: Any, name: Any);
    hiprtcGetProgramLog(program: Any, log: Any);
    hiprtcGetProgramLogSize(program: Any, size: Any);
    hiprtcGetCode(program: Any, code: Any);
    hiprtcGetCodeSize(program: Any, size: Any);
    hiprtcGetBitcode(program: Any, code: Any);
    hiprtcGetBitcodeSize(program: Any, size: Any);
    hiprtcLinkCreate(count: u32, options: Any, values: Any, link: Any);
    hiprtcLinkAddFile(link: Any, kind: u32, path: Any, count: u32, options: Any, values: Any);
    hiprtcLinkAddData(
        link: Any, kind: u32, image: Any, size: usize, name: Any, count: u32, options: Any,
        values: Any
    );
    hiprtcLinkComplete(link: Any, code: Any, size: Any);
    hiprtcLinkDestroy(link: Any);
}

fn find(name: &str) -> Option<Ptr> {
    quietly(|| {
        let library = format!("libhiprtc.so.{}", abi() as u8);
        let [library, symbol] = [&*library, name].map(|it| CString::new(it).unwrap_or_default());
        let libraries: [&CStr; 2] = [&library, c"libhiprtc.so"];
        libraries.iter().find_map(|library| look_up(library, &symbol)).ok_or_else(|| {
            print_once(&format!("{name} needs {}, which was not found", library.to_string_lossy()));
            Error::NotSupported
        })
    })
}
