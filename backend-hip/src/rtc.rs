//! Compiles our kernels with hipRTC, for a GPU that has no shipped code.

use std::ffi::{CString, NulError, c_char, c_int, c_uint};
use std::ptr::null;

use evenbeat_core::device::DeviceError;
use libloading::Library;

use crate::runtime::{Runtime, search_paths};

/// The code object of `source` for `arch`.
pub fn compile(hip: &Runtime, source: &str, arch: &str) -> Result<Vec<u8>, DeviceError> {
    // SAFETY: hipRTC's initialisers ask nothing of the process.
    let open = |path| unsafe { Library::new(path) }.ok();
    let own = search_paths("libhiprtc.so", &[hip.version()?.0]).into_iter().find_map(open);
    // It shares the compiler with the runtime, so it stays loaded. Early runtimes contain it.
    let library = own.map_or(&hip.library, |library| Box::leak(Box::new(library)));
    build(library, source, arch).map_err(|why| {
        DeviceError::Unavailable(format!(
            "evenbeat ships no kernels for {arch}, and hipRTC could not compile them: {why}"
        ))
    })
}

type Program = usize;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut Program,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_uint;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_uint;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_uint;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_uint;
type Get = unsafe extern "C" fn(Program, *mut u8) -> c_uint;

/// Why hipRTC gave no code.
#[derive(Debug, thiserror::Error)]
enum CompileError {
    #[error(transparent)]
    ZeroByte(#[from] NulError),
    #[error(transparent)]
    MissingFunction(#[from] libloading::Error),
    #[error("error {0}")]
    Call(c_uint),
    #[error("error {status}\n{log}")]
    Source { status: c_uint, log: String },
}

fn build(library: &Library, source: &str, arch: &str) -> Result<Vec<u8>, CompileError> {
    let source = CString::new(source)?;
    let target = CString::new(format!("--gpu-architecture={arch}"))?;
    let options = [target.as_ptr(), c"-O3".as_ptr(), c"-std=c++17".as_ptr()];
    let name = c"builtins.hip".as_ptr();
    let mut program = 0;
    // SAFETY: each type is that of hipRTC's function of the name, the strings outlive the calls,
    // and the program is used only until it is destroyed.
    unsafe {
        let create = library.get::<Create>(b"hiprtcCreateProgram")?;
        let compile = library.get::<Compile>(b"hiprtcCompileProgram")?;
        let destroy = library.get::<Destroy>(b"hiprtcDestroyProgram")?;
        check(create(&mut program, source.as_ptr(), name, 0, null(), null()))?;
        let built = match compile(program, options.len() as c_int, options.as_ptr()) {
            0 => read(library, program, "hiprtcGetCode"),
            status => {
                let log = read(library, program, "hiprtcGetProgramLog").unwrap_or_default();
                let log = String::from_utf8_lossy(&log);
                Err(CompileError::Source { status, log: log.trim_end_matches(['\0', '\n']).into() })
            }
        };
        destroy(&mut program);
        built
    }
}

/// # Safety
///
/// The program is live, and `getter` fills as many bytes as its namesake with `Size` gives.
unsafe fn read(library: &Library, program: Program, getter: &str) -> Result<Vec<u8>, CompileError> {
    let mut len = 0;
    // SAFETY: the caller vouches for it.
    unsafe {
        check(library.get::<GetSize>(format!("{getter}Size").as_bytes())?(program, &mut len))?;
        // Some versions end a log with a zero that they do not count.
        let mut bytes = vec![0; len + 1];
        check(library.get::<Get>(getter.as_bytes())?(program, bytes.as_mut_ptr()))?;
        bytes.truncate(len);
        Ok(bytes)
    }
}

fn check(status: c_uint) -> Result<(), CompileError> {
    if status == 0 { Ok(()) } else { Err(CompileError::Call(status)) }
}

#[cfg(all(test, not(feature = "hip-sys")))]
mod tests {
    use evenbeat_codeobj::CodeObject;
    use evenbeat_hsa_sim::Rocm;
    use evenbeat_kernels::{Kernel, SOURCE};

    use super::*;

    fn started() -> &'static Runtime {
        let hip = Runtime::get().unwrap();
        hip.select(0).unwrap();
        hip
    }

    fn builds(arch: &str, wave_size: u32) {
        let image = compile(started(), SOURCE, arch).unwrap();
        let file = evenbeat_codeobj::select(&image, &arch.parse().unwrap()).unwrap();
        let kernels = CodeObject::parse(&file).unwrap().kernels;
        for name in Kernel::ALL.map(Kernel::name) {
            let kernel = kernels.iter().find(|kernel| kernel.info.name == name).expect(name);
            assert_eq!((kernel.wave_size, kernel.info.private_bytes), (wave_size, 0), "{name}");
        }
    }

    #[test]
    fn rocm_6_builds_for_narrow_waves() {
        Rocm::six("gfx90a").isolate(&[], || builds("gfx1201", 32));
    }

    #[test]
    fn rocm_5_builds_for_wide_waves() {
        Rocm::five().isolate(&[], || builds("gfx908:sramecc+:xnack-", 64));
    }

    #[test]
    fn a_failure_names_the_target_and_quotes_the_compiler() {
        Rocm::six("gfx90a").isolate(&[], || {
            let error = compile(started(), "#error no good", "gfx908").unwrap_err().to_string();
            assert!(error.starts_with("evenbeat ships no kernels for gfx908"), "{error}");
            assert!(error.contains("error: no good"), "{error}");
        });
    }
}
