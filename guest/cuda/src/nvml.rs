//! As much of NVML as PyTorch needs to count GPUs and to report on their memory.
//!
//! As with NVIDIA's, it sees all the session's GPUs whatever `CUDA_VISIBLE_DEVICES` says.

use std::ffi::c_char;

use evenbeat_guest::GpuId;
use evenbeat_guest_common::bind;
use evenbeat_guest_common::entry::{refuse, status};
use evenbeat_guest_common::ffi::{Class, Handle, In, Out, require_or};
use evenbeat_guest_common::gpu_choice::{pci_bus_id, uuid_text};
use evenbeat_guest_common::status::{Error, Result};

use crate::runtime::Runtime;

/// `nvmlReturn_t`.
type Return = u32;

const INVALID_ARGUMENT: Return = 2;
const NOT_SUPPORTED: Return = 3;
const NOT_FOUND: Return = 6;
const INSUFFICIENT_SIZE: Return = 7;
const DRIVER_NOT_LOADED: Return = 9;
const GPU_IS_LOST: Return = 15;

/// `nvmlPciInfo_t`.
#[repr(C)]
struct Pci {
    short_id: [u8; 16],
    place: [u32; 3],
    products: [u32; 2],
    id: [u8; 32],
}

macro_rules! calls {
    ($rt:ident; $($name:ident($($arg:ident),*) $(= $path:path)? $(=> $body:expr)?;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: u64),*) -> Return {
            enter(|$rt| bind!($rt, $name($($arg),*) $(= $path)? $(=> $body)?))
        }
    )*};
}

calls! {
    rt;
    nvmlInit() = attach;
    nvmlInit_v2() = attach;
    nvmlInitWithFlags() = attach;
    nvmlShutdown() = attach;
    nvmlSystemGetCudaDriverVersion(version) => Out::set(&version, rt.version());
    nvmlSystemGetCudaDriverVersion_v2(version) => Out::set(&version, rt.version());
    nvmlDeviceGetCount(count) = get_count;
    nvmlDeviceGetCount_v2(count) = get_count;
    nvmlDeviceGetHandleByIndex(index, device) = by_index;
    nvmlDeviceGetHandleByIndex_v2(index, device) = by_index;
    nvmlDeviceGetHandleByPciBusId(id, device) = by_bus;
    nvmlDeviceGetHandleByPciBusId_v2(id, device) = by_bus;
    nvmlDeviceGetHandleByUUID(uuid, device) = by_uuid;
    nvmlDeviceGetIndex(device, index) => Out::<u32>::set(&index, gpu(rt, device)?.0.into());
    nvmlDeviceGetName(device, name, room) => text(name, room, &rt.process.gpu(gpu(rt, device)?).name);
    nvmlDeviceGetUUID(device, uuid, room) => text(uuid, room, &uuid_text(gpu(rt, device)?));
    nvmlDeviceGetPciInfo_v3(device, pci) = get_pci;
    nvmlDeviceGetCudaComputeCapability(device, major, minor) = get_capability;
    nvmlDeviceGetP2PStatus(device, peer, ability, status) = get_peer_status;
    nvmlDeviceGetMemoryInfo(device, memory) = get_memory;
    nvmlDeviceGetMemoryInfo_v2(device, memory) = get_memory_with_reserve;
    nvmlDeviceGetComputeRunningProcesses(device, count) = list_processes;
    nvmlDeviceGetComputeRunningProcesses_v2(device, count) = list_processes;
    nvmlDeviceGetComputeRunningProcesses_v3(device, count) = list_processes;
}

macro_rules! refused {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Return {
            enter(|_| Err(refuse(stringify!($name))))
        }
    )*};
}

// Those that PyTorch, NCCL and common monitors look for.
refused! {
    nvmlDeviceGetClockInfo nvmlDeviceGetFieldValues nvmlDeviceGetGpuFabricInfoV
    nvmlDeviceGetMaxClockInfo nvmlDeviceGetMigMode nvmlDeviceGetNvLinkCapability
    nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetNvLinkRemotePciInfo
    nvmlDeviceGetNvLinkRemotePciInfo_v2 nvmlDeviceGetNvLinkState
    nvmlDeviceGetPlatformInfo nvmlDeviceGetPowerManagementLimit nvmlDeviceGetPowerUsage
    nvmlDeviceGetTemperature nvmlDeviceGetUtilizationRates nvmlSystemGetConfComputeSettings
    nvmlSystemGetConfComputeState nvmlSystemGetDriverVersion nvmlSystemGetNVMLVersion
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: Return) -> *const c_char {
    let text = match code {
        0 => c"Success",
        INVALID_ARGUMENT => c"Invalid Argument",
        NOT_SUPPORTED => c"Not Supported",
        NOT_FOUND => c"Not Found",
        INSUFFICIENT_SIZE => c"Insufficient Size",
        DRIVER_NOT_LOADED => c"Driver Not Loaded",
        GPU_IS_LOST => c"GPU is lost",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

fn enter(call: impl FnOnce(&'static Runtime) -> Result) -> Return {
    let codes = [
        (Error::InvalidValue, INVALID_ARGUMENT),
        (Error::NotSupported, NOT_SUPPORTED),
        (Error::NotFound, NOT_FOUND),
        (Error::OutOfMemory, INSUFFICIENT_SIZE),
        (Error::NoDevice, DRIVER_NOT_LOADED),
    ];
    match status(|| call(Runtime::get()?)) {
        0 => 0,
        status => {
            codes.iter().find(|(error, _)| *error as u32 == status).map_or(GPU_IS_LOST, |it| it.1)
        }
    }
}

/// Every call attaches if need be, and the attachment lasts as long as the process.
fn attach(_: &Runtime) -> Result {
    Ok(())
}

fn all(rt: &Runtime) -> impl Iterator<Item = GpuId> {
    GpuId::all(rt.process.gpus().len())
}

fn handle(gpu: GpuId) -> Handle {
    Handle::new(Class::Device, gpu.0.into())
}

fn gpu(rt: &Runtime, device: Handle) -> Result<GpuId> {
    all(rt).find(|&gpu| handle(gpu) == device).ok_or(Error::InvalidValue)
}

fn text(out: Out<u8>, room: u32, text: &str) -> Result {
    require_or(room as usize > text.len(), Error::OutOfMemory)?;
    out.set_text(text, room as usize)
}

fn get_count(rt: &Runtime, count: Out<u32>) -> Result {
    count.set(all(rt).count() as u32)
}

fn by_index(rt: &Runtime, index: u32, device: Out<Handle>) -> Result {
    device.set(handle(all(rt).nth(index as usize).ok_or(Error::InvalidValue)?))
}

/// The domain may have four digits or eight.
fn by_bus(rt: &Runtime, id: In<u8>, device: Out<Handle>) -> Result {
    let id = id.name()?.to_lowercase();
    device.set(handle(all(rt).find(|&gpu| id.ends_with(&pci_bus_id(gpu))).ok_or(Error::NotFound)?))
}

fn by_uuid(rt: &Runtime, uuid: In<u8>, device: Out<Handle>) -> Result {
    let uuid = uuid.name()?;
    device.set(handle(all(rt).find(|&gpu| uuid_text(gpu) == uuid).ok_or(Error::NotFound)?))
}

fn get_pci(rt: &Runtime, device: Handle, pci: Out<Pci>) -> Result {
    fn padded<const N: usize>(text: String) -> [u8; N] {
        std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
    }
    const PRODUCTS: [u32; 2] = [139, 140];
    let gpu = gpu(rt, device)?;
    pci.set(Pci {
        short_id: padded(pci_bus_id(gpu)),
        place: [0, gpu.0.into(), 0],
        products: PRODUCTS.map(|attribute| rt.attribute(gpu, attribute).unwrap_or(0) as u32),
        id: padded(format!("0000{}", pci_bus_id(gpu))),
    })
}

fn get_capability(rt: &Runtime, device: Handle, major: Out<i32>, minor: Out<i32>) -> Result {
    let capability = rt.capability(gpu(rt, device)?)?;
    major.set(capability[0]).and(minor.set(capability[1]))
}

/// No GPU can do anything to another's memory.
fn get_peer_status(
    rt: &Runtime,
    device: Handle,
    peer: Handle,
    _ability: u32,
    status: Out<u32>,
) -> Result {
    const P2P_NOT_SUPPORTED: u32 = 5;
    let is_itself = gpu(rt, device)? == gpu(rt, peer)?;
    status.set(if is_itself { 0 } else { P2P_NOT_SUPPORTED })
}

/// The arena's bytes: all, free and used.
fn memory(rt: &Runtime, device: Handle) -> Result<[u64; 3]> {
    let gpu = gpu(rt, device)?;
    let total = rt.process.gpu(gpu).arena.len;
    let free = rt.process.memory().free_bytes(gpu)?;
    Ok([total, free, total.saturating_sub(free)])
}

fn get_memory(rt: &Runtime, device: Handle, out: Out<[u64; 3]>) -> Result {
    out.set(memory(rt, device)?)
}

/// The structure starts with its version, which stays.
fn get_memory_with_reserve(rt: &Runtime, device: Handle, out: Out<u64>) -> Result {
    let [total, free, used] = memory(rt, device)?;
    (1..).zip([total, 0, free, used]).try_for_each(|(at, bytes)| out.set_at(at, bytes))
}

/// The GPU's own list has only the server's worker, which is no process of this machine. PyTorch
/// asks for it as it reports running out of memory, and takes a refusal for a bug.
fn list_processes(rt: &Runtime, device: Handle, count: Out<u32>) -> Result {
    gpu(rt, device).and_then(|_| count.set(0))
}
