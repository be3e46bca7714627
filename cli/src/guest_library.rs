//! The drop-in libraries that this binary carries, and how a program is made to load them.

use std::ffi::{CStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use evenbeat_core::device::{DeviceInfo, Vendor};
use evenbeat_ipc::ulimit::with_file_size;
use rustix::fs::{StatVfsMountFlags, statvfs};
use tempfile::TempDir;

use crate::driver_files;

macro_rules! built {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!(env!("OUT_DIR"), "/", $name)))),*]
    };
}

/// Each file's name and contents. The auditor, from `guest/session/ld_audit.c`, knows the others' names.
static FILES: [(&str, &[u8]); 8] = built!(
    "audit.so",
    "libamdhip64.so",
    "libcuda.so.1",
    "libhsa-runtime64.so",
    "librocm_smi64.so",
    "libamd_smi.so",
    "libnccl.so",
    "librccl.so"
);

const LIBRARY_FILE: &str = "libamdhip64.so";
const CUDA_FILE: &str = "libcuda.so.1";
const AUDITOR_FILE: &str = "audit.so";
/// Under this name, the binary stands in for that command.
pub const NVIDIA_SMI: &str = "nvidia-smi";

/// Holds the libraries' files. Keep it until the program has ended.
pub struct Guard {
    files: TempDir,
}

impl Guard {
    pub fn folder(&self) -> &Path {
        self.files.path()
    }
}

/// Makes a command, and its descendants, load our libraries in place of HIP, HSA, CUDA, NCCL, RCCL and the vendors'
/// management libraries, and find the session's GPUs in the files of AMD's driver. A library for another
/// vendor than the session's says that there is no GPU.
///
/// This sets `EVENBEAT_HIP_LIBRARY` and `EVENBEAT_CUDA_LIBRARY`, and adds to `LD_AUDIT`, and for NVIDIA to `PATH`. On aarch64 with a glibc
/// before 2.35 it sets `LD_BIND_NOW`. The loader's other settings, and programs that load no such library, are left as they are.
pub fn inject(command: &mut Command, gpus: &[DeviceInfo]) -> io::Result<Guard> {
    let largest = FILES.iter().map(|(_, bytes)| bytes.len()).max().unwrap_or(0);
    let files = with_file_size(largest as u64, || unpack_somewhere(gpus))?;
    let mut auditors = OsString::from(files.path().join(AUDITOR_FILE));
    let given = command.get_envs().find(|(name, _)| *name == "LD_AUDIT");
    let others = given.map_or_else(|| env::var_os("LD_AUDIT"), |(_, value)| value.map(Into::into));
    if let Some(others) = others.filter(|others| !others.is_empty()) {
        auditors.push(":");
        auditors.push(others);
    }
    command.env("LD_AUDIT", auditors).env("EVENBEAT_HIP_LIBRARY", files.path().join(LIBRARY_FILE));
    command.env("EVENBEAT_CUDA_LIBRARY", files.path().join(CUDA_FILE));
    if cfg!(target_arch = "aarch64") && glibc_version().is_some_and(|it| it < (2, 35)) {
        // Beside an auditor, its loader makes each lazily bound call lose the address for a large
        // result, and half of each vector argument (glibc's bug 26643).
        command.env("LD_BIND_NOW", "1");
    }
    if gpus.iter().all(|gpu| gpu.vendor == Vendor::Nvidia) {
        offer_nvidia_smi(command, &files.path().join("bin"))?;
    }
    Ok(Guard { files })
}

fn glibc_version() -> Option<(u32, u32)> {
    // SAFETY: it gives a constant string.
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    let mut numbers = version.to_str().ok()?.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// It goes at the end of `PATH`, since NVIDIA's has more options.
fn offer_nvidia_smi(command: &mut Command, folder: &Path) -> io::Result<()> {
    let (Some(mut path), Ok(ours)) = (env::var_os("PATH"), env::current_exe()) else {
        return Ok(());
    };
    fs::create_dir(folder).and_then(|()| symlink(ours, folder.join(NVIDIA_SMI)))?;
    path.push(":");
    path.push(folder);
    command.env("PATH", path);
    Ok(())
}

/// The user's own folders come first. A descendant that outlives the files still has their names,
/// and in a shared directory another user could take those up.
fn unpack_somewhere(gpus: &[DeviceInfo]) -> io::Result<TempDir> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let own = [variable("XDG_RUNTIME_DIR"), cache];
    if let Some(files) = own.iter().flatten().find_map(|folder| unpack(folder, gpus).ok()) {
        return Ok(files);
    }
    let folder = env::temp_dir();
    unpack(&folder, gpus).map_err(|error| {
        let folder = folder.display();
        let why =
            format!("cannot put the drop-in libraries in {folder}: {error}; set TMPDIR to another");
        io::Error::new(error.kind(), why)
    })
}

fn unpack(folder: &Path, gpus: &[DeviceInfo]) -> io::Result<TempDir> {
    if folder.as_os_str().as_bytes().iter().any(|byte| b":$".contains(byte)) {
        return Err(io::Error::other("the loader cannot take a path with `:` or `$`"));
    }
    if statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    let private = Permissions::from_mode(0o700);
    let files =
        tempfile::Builder::new().prefix("evenbeat-").permissions(private).tempdir_in(folder)?;
    FILES.iter().try_for_each(|(name, bytes)| fs::write(files.path().join(name), bytes))?;
    driver_files::write(&files.path().join("root"), gpus, &files.path().join(LIBRARY_FILE))?;
    Ok(files)
}
