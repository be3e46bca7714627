//! The files that a server and its workers need, for each back end. [`evenbeat_sandbox`] takes the rest away.

mod libraries;

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{env, io};

use anyhow::{Context, Result, bail};
use evenbeat_attest::gather::REPORTS;
use evenbeat_core::device::DeviceError;
use evenbeat_sandbox::{Access, Role, Sandbox};

use super::backend::{Backend, GpuArgs};

const SWITCH: &str = "EVENBEAT_SANDBOX";
/// More paths to read and write, for a driver or a profiler that is installed in an unusual way.
const MORE_PATHS: &str = "EVENBEAT_SANDBOX_PATHS";

/// Where libraries are, and what the kernel says of the machine.
const SYSTEM: &[&str] = &["/usr", "/lib", "/lib64", "/nix/store", "/gnu/store", "/proc", "/sys"];
const LOADER: &[&str] = &["/etc/ld.so.cache", "/etc/ld.so.preload"];
const DEVICES: &[&str] = &["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"];
/// For the name of an address to listen on.
const RESOLVER: &[&str] = &["/etc/hosts", "/etc/nsswitch.conf", "/etc/resolv.conf"];

type Paths = Vec<(PathBuf, Access)>;

/// What a server uses after its start.
pub struct ServerNeeds<'a> {
    /// Only to warn if a worker could read it.
    pub key: Option<&'a Path>,
    pub allowed: Option<&'a Path>,
    pub certificates: Option<&'a Path>,
    pub store: Option<&'a Path>,
    /// Whether its client's connections may come through its standard streams.
    pub has_tunnel: bool,
}

/// Confines a server, and with it every worker that it starts. No thread may have started.
pub fn confine_server(gpu: &GpuArgs, server: &ServerNeeds<'_>) -> Result<()> {
    if !is_on()? {
        say!("warning: {SWITCH} is off, so the server and its workers have no sandbox");
        return Ok(());
    }
    say_what_is_missing();
    let backend = gpu.backend();
    let libraries = match backend {
        Backend::Sim => libraries::paths(),
        _ => super::worker::libraries(gpu)?,
    };
    let mut paths = needs(backend, libraries);
    for secret in server.key.into_iter().chain(server.store) {
        if let Some(folder) = readable_in(&paths, secret) {
            say!(
                "warning: workers can read all in {}, so move {}",
                folder.display(),
                secret.display()
            );
        }
    }
    paths.extend(each(RESOLVER, Access::Read));
    paths.push(("/proc/self/exe".into(), Access::Load));
    // A rule cannot name what only a later worker will have.
    match backend {
        Backend::Sim => {}
        Backend::Hip => {
            paths.extend([(env::temp_dir(), Access::Own), ("/opt".into(), Access::List)])
        }
        Backend::Cuda => paths.push(("/proc".into(), Access::Use)),
    }
    // An editor puts a new file in the old one's place, and a link may be pointed elsewhere.
    let allowed = server.allowed.filter(|it| it.is_file());
    let allowed = allowed.into_iter().flat_map(|it| [std::path::absolute(it), it.canonicalize()]);
    paths.extend(allowed.flatten().filter_map(|it| Some((it.parent()?.into(), Access::Read))));
    if let Some(folder) = server.certificates {
        paths.extend([(folder.into(), Access::Load), (REPORTS.into(), Access::Own)]);
    }
    paths.extend(server.store.map(made));
    let role = Role::Server {
        gathers_evidence: server.certificates.is_some(),
        connects: server.has_tunnel,
    };
    for gap in (Sandbox { role, paths }).enter().context(cannot_enter())? {
        say!("warning: {gap}");
    }
    Ok(())
}

/// Once a server with no tunnel listens.
pub fn forbid_tcp_sockets() -> Result<()> {
    match is_on()? {
        true => evenbeat_sandbox::forbid_tcp_sockets().context(cannot_enter()),
        false => Ok(()),
    }
}

/// Confines a worker before it starts its driver. It may write in `folders`.
pub fn confine_worker<'a>(
    gpu: &GpuArgs,
    folders: impl IntoIterator<Item = &'a Path>,
) -> Result<()> {
    if !is_on()? {
        return Ok(());
    }
    let mut paths: Paths = folders.into_iter().map(|folder| (folder.into(), Access::Own)).collect();
    match gpu.backend() {
        Backend::Sim => {}
        Backend::Hip => {
            let folder = compiler_folder().context("cannot make a folder for ROCm's compiler")?;
            // SAFETY: no other thread has started, and the driver's library is not loaded yet.
            unsafe {
                env::set_var("TMPDIR", &folder);
                env::set_var("AMD_COMGR_CACHE_DIR", folder.join("cache"));
            }
            paths.push((folder, Access::Own));
        }
        // The driver names its threads there, and does not start if it cannot.
        Backend::Cuda => paths.push(("/proc/self/task".into(), Access::Use)),
    }
    paths.extend(needs(gpu.backend(), driver_libraries(gpu)));
    Sandbox { role: Role::Worker, paths }.enter().map(drop).context(cannot_enter())
}

/// Loads a driver's library, and says where that and all others are.
pub fn driver_libraries(gpu: &GpuArgs) -> Vec<PathBuf> {
    // After a boot, NVIDIA's library makes its devices by running a program of root's.
    let has_devices = ["/dev/nvidia-uvm", "/dev/dxg"].iter().any(|it| Path::new(it).exists());
    if gpu.backend() == Backend::Cuda && !has_devices {
        let mut first = gpu.worker(0);
        first.arg("--check").env(SWITCH, "off").stdin(Stdio::null());
        let _ = first.output();
    }
    load_driver(gpu.backend());
    libraries::paths()
}

/// For a server, whose workers say nothing themselves.
pub fn say_what_is_missing() {
    if let Some(missing) = evenbeat_sandbox::missing().filter(|_| is_on().is_ok_and(|on| on)) {
        say!("warning: {missing}");
    }
}

/// Adds to an error in opening a GPU, since a driver would not say that it was refused a file.
pub fn with_hint(backend: Backend, error: DeviceError) -> DeviceError {
    let hint = |why| {
        format!(
            "{why} (if other programs can use this GPU, try {SWITCH}=off in the server's environment)"
        )
    };
    match error {
        _ if !(is_on().is_ok_and(|on| on) && load_driver(backend)) => error,
        DeviceError::Unavailable(why) => DeviceError::Unavailable(hint(why)),
        // ROCm's compiler needs files for each later step too.
        DeviceError::Refused(why) if backend == Backend::Hip => DeviceError::Refused(hint(why)),
        _ => error,
    }
}

/// Says whether there is one.
fn load_driver(backend: Backend) -> bool {
    match backend {
        Backend::Sim => false,
        Backend::Hip => evenbeat_backend_hip::load_library(),
        Backend::Cuda => evenbeat_backend_cuda::is_present(),
    }
}

/// The folder through which a process with these paths can read a file, which need not exist yet.
fn readable_in(paths: &Paths, file: &Path) -> Option<PathBuf> {
    let file = file.canonicalize().or_else(|_| std::path::absolute(file)).ok()?;
    let readable = paths.iter().filter(|(_, access)| *access != Access::List);
    readable.flat_map(|(path, _)| path.canonicalize()).find(|folder| file.starts_with(folder))
}

/// Any user could make a folder of its usual name.
fn is_mps_folder(folder: &Path) -> bool {
    let user = rustix::process::geteuid().as_raw();
    folder.symlink_metadata().is_ok_and(|it| it.is_dir() && [0, user].contains(&it.uid()))
        && folder.join("control").symlink_metadata().is_ok_and(|it| it.file_type().is_socket())
}

fn is_on() -> Result<bool> {
    match env::var_os(SWITCH).unwrap_or_default().to_str() {
        Some("" | "on") => Ok(true),
        Some("off") => Ok(false),
        _ => bail!("{SWITCH} must be on or off"),
    }
}

fn cannot_enter() -> String {
    format!("cannot enter the sandbox, which {SWITCH}=off does without")
}

/// What a worker needs, and so its server too.
fn needs(backend: Backend, libraries: Vec<PathBuf>) -> Paths {
    let variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let mut paths: Paths = libraries.into_iter().map(|it| (it, Access::Load)).collect();
    paths.extend(each(SYSTEM, Access::Load).chain(each(LOADER, Access::Read)));
    paths.extend(each(DEVICES, Access::Use));
    paths.push(("/dev".into(), Access::List));
    match backend {
        Backend::Sim => {}
        Backend::Hip => {
            paths.extend(each(&["/dev/kfd", "/dev/dri", "/dev/dxg"], Access::Use));
            let roots = named("/opt", "rocm").chain(named("/opt", "amdgpu"));
            paths.extend(roots.chain(variable("ROCM_PATH")).map(|it| (it, Access::Load)));
        }
        Backend::Cuda => {
            let devices = named("/dev", "nvidia").chain(["/dev/dxg".into()]);
            paths.extend(devices.map(|it| (it, Access::Use)));
            paths.push(("/etc/nvidia".into(), Access::Load));
            let cache = || Some(env::home_dir()?.join(".nv/ComputeCache"));
            paths.extend(variable("CUDA_CACHE_PATH").or_else(cache).as_deref().map(made));
            let mps = variable("CUDA_MPS_PIPE_DIRECTORY").unwrap_or("/tmp/nvidia-mps".into());
            if is_mps_folder(&mps) {
                paths.extend([(mps, Access::Own), ("/dev/shm".into(), Access::Own)]);
            }
        }
    }
    let more = variable(MORE_PATHS).unwrap_or_default();
    paths.extend(
        env::split_paths(&more)
            .flat_map(|it| [Access::Load, Access::Use, Access::Own].map(|how| (it.clone(), how))),
    );
    paths
}

fn each(paths: &[&str], access: Access) -> impl Iterator<Item = (PathBuf, Access)> {
    paths.iter().map(move |&path| (path.into(), access))
}

/// Those in a folder whose names start so.
fn named(folder: &str, start: &str) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(move |it| it.file_name().to_string_lossy().starts_with(start))
        .map(|it| it.path())
}

/// A folder to write in, which must be there before it can have a rule.
fn made(folder: &Path) -> (PathBuf, Access) {
    let _ = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    (folder.into(), Access::Own)
}

/// ROCm compiles kernels of its own in temporary files. This keeps it from everyone else's.
fn compiler_folder() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let (folder, _) = made(&env::temp_dir().join(format!("evenbeat-rocm-{user}")));
    match folder.symlink_metadata() {
        Ok(found) if found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0 => {
            Ok(folder)
        }
        // Another user has taken the name.
        _ => Ok(tempfile::Builder::new().prefix("evenbeat-rocm-").tempdir()?.keep()),
    }
}
