//! Finding a GPU, and what never changes about it. Its place on the bus and its UUID are the session's.

use evenbeat_core::device::Vendor;
use evenbeat_guest_common::ffi::{Class, Handle, In, Out, padded, require};
use evenbeat_guest_common::gpu_choice::{pci_bus_id, uuid_text};
use evenbeat_guest_common::monitor::{Gpu, gpus_of};
use evenbeat_guest_common::status::{Error, Result};

use super::{enter, gpu, nth, set_text};

/// Numbers of `CUdevice_attribute`.
const HAS_ECC: u32 = 32;
const CAPABILITY: [u32; 2] = [75, 76];
const PRODUCTS: [u32; 2] = [139, 140];

/// `NVML_TOPOLOGY_SYSTEM`: copies between GPUs go by way of the host.
const FAR_APART: u32 = 50;
const P2P_NOT_SUPPORTED: u32 = 5;

/// `nvmlPciInfo_t` before version 3 added a longer ID.
#[repr(C)]
struct ShortPci {
    id: [u8; 16],
    place: [u32; 3],
    products: [u32; 2],
}

#[repr(C)]
struct Pci(ShortPci, [u8; 32]);

/// `nvmlPciInfoExt_t`.
#[repr(C)]
struct ExtendedPci {
    version: u32,
    place: [u32; 3],
    products: [u32; 2],
    class: [u32; 2],
    id: [u8; 32],
}

calls! {
    enter;
    nvmlDeviceGetCount | nvmlDeviceGetCount_v2(count: Out<u32>) =>
        count.set(gpus_of(Vendor::Nvidia)?.len() as u32);
    nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2(index: u32, device: Out<Handle>) =>
        device.set(handle(nth(index.into())?));
    /// The domain may have four digits or eight.
    nvmlDeviceGetHandleByPciBusId | nvmlDeviceGetHandleByPciBusId_v2(
        id: In<u8>, device: Out<Handle>
    ) => find(&id, &device, |gpu, id| id.to_lowercase().ends_with(&pci_bus_id(gpu.id)));
    nvmlDeviceGetHandleByUUID(uuid: In<u8>, device: Out<Handle>) =>
        find(&uuid, &device, |gpu, uuid| uuid_text(gpu.id) == uuid);

    nvmlDeviceGetIndex | nvmlDeviceGetMinorNumber(of: Handle, index: Out<u32>) =>
        index.set(gpu(of)?.id.0.into());
    nvmlDeviceGetName(of: Handle, name: Out<u8>, room: u32) =>
        set_text(&name, room, &gpu(of)?.info.name);
    nvmlDeviceGetUUID(of: Handle, uuid: Out<u8>, room: u32) =>
        set_text(&uuid, room, &uuid_text(gpu(of)?.id));
    nvmlDeviceGetCudaComputeCapability(of: Handle, major: Out<u32>, minor: Out<u32>) =>
        gpu(of).map(capability).and_then(|it| major.set(it[0]).and(minor.set(it[1])));
    nvmlDeviceGetArchitecture(of: Handle, family: Out<u32>) => family.set(architecture(gpu(of)?));
    nvmlDeviceGetNumGpuCores(of: Handle, count: Out<u32>) => count.set(cores(gpu(of)?));
    nvmlDeviceGetMemoryBusWidth(of: Handle, bits: Out<u32>) =>
        bits.set(gpu(of)?.info.memory_bus_bits);
    nvmlDeviceGetEccMode(of: Handle, now: Out<u32>, pending: Out<u32>) =>
        gpu(of).map(|it| attribute(it, HAS_ECC)).and_then(|it| now.set(it).and(pending.set(it)));
    /// Zero is the default mode, no virtualisation, no MIG, an unknown brand, and one GPU on a board.
    nvmlDeviceGetComputeMode | nvmlDeviceGetVirtualizationMode | nvmlDeviceIsMigDeviceHandle
        | nvmlDeviceGetMaxMigDeviceCount | nvmlDeviceGetBrand | nvmlDeviceGetMultiGpuBoard(
        of: Handle, value: Out<u32>
    ) => gpu(of).and_then(|_| value.set(0));

    nvmlDeviceGetPciInfo | nvmlDeviceGetPciInfo_v2(of: Handle, out: Out<()>) =>
        out.cast().set(pci(gpu(of)?).0);
    nvmlDeviceGetPciInfo_v3(of: Handle, out: Out<()>) => out.cast().set(pci(gpu(of)?));
    nvmlDeviceGetPciInfoExt(of: Handle, out: Out<()>) => get_extended_pci(gpu(of)?, &out.cast());
    nvmlDeviceGetCurrPcieLinkGeneration | nvmlDeviceGetMaxPcieLinkGeneration(
        of: Handle, generation: Out<u32>
    ) => generation.set(gpu(of)?.info.nvidia.link.ok_or(Error::NotSupported)?[0]);
    nvmlDeviceGetCurrPcieLinkWidth | nvmlDeviceGetMaxPcieLinkWidth(of: Handle, lanes: Out<u32>) =>
        lanes.set(gpu(of)?.info.nvidia.link.ok_or(Error::NotSupported)?[1]);

    /// No GPU can do anything to another's memory.
    nvmlDeviceGetP2PStatus(of: Handle, peer: Handle, _ability: u32, status: Out<u32>) =>
        status.set(if gpu(of)?.id == gpu(peer)?.id { 0 } else { P2P_NOT_SUPPORTED });
    nvmlDeviceGetTopologyCommonAncestor(of: Handle, peer: Handle, level: Out<u32>) =>
        level.set(if gpu(of)?.id == gpu(peer)?.id { 0 } else { FAR_APART });
    nvmlDeviceGetGpuFabricInfoV(of: Handle, out: Out<u32>) =>
        gpu(of).and_then(|_| get_no_fabric(&out));
    /// No CPU of this machine is nearer to the GPU than any other.
    nvmlDeviceGetCpuAffinity | nvmlDeviceGetCpuAffinityWithinScope(
        of: Handle, words: u32, set: Out<u64>
    ) => gpu(of).and_then(|_| get_usable_cpus(words as usize, &set));
    nvmlDeviceSetCpuAffinity | nvmlDeviceClearCpuAffinity(of: Handle) => gpu(of).map(drop);
}

fn handle(gpu: Gpu) -> Handle {
    Handle::new(Class::Device, gpu.id.0.into())
}

fn find(name: &In<u8>, device: &Out<Handle>, is_named: fn(Gpu, &str) -> bool) -> Result {
    let name = name.name()?;
    let found = gpus_of(Vendor::Nvidia)?.into_iter().find(|&gpu| is_named(gpu, &name));
    device.set(handle(found.ok_or(Error::NotFound)?))
}

fn attribute(gpu: Gpu, number: u32) -> u32 {
    gpu.info.nvidia.attribute(number).unwrap_or(0) as u32
}

fn capability(gpu: Gpu) -> [u32; 2] {
    CAPABILITY.map(|number| attribute(gpu, number))
}

/// `nvmlDeviceArchitecture_t`, which numbers Maxwell 3 and Blackwell 10.
fn architecture(gpu: Gpu) -> u32 {
    match capability(gpu) {
        [5, _] => 3,
        [6, _] => 4,
        [7, ..5] => 5,
        [7, _] => 6,
        [8, ..9] => 7,
        [8, _] => 8,
        [9, _] => 9,
        [10..=12, _] => 10,
        _ => u32::MAX,
    }
}

/// Those of the units that the program has.
fn cores(gpu: Gpu) -> u32 {
    let each = if matches!(capability(gpu), [6 | 8, 0] | [7, _]) { 64 } else { 128 };
    gpu.info.compute_units.saturating_mul(each)
}

fn pci(gpu: Gpu) -> Pci {
    let id = pci_bus_id(gpu.id);
    let products = PRODUCTS.map(|number| attribute(gpu, number));
    let short = ShortPci { id: padded(&id), place: [0, gpu.id.0.into(), 0], products };
    Pci(short, padded(&format!("0000{id}")))
}

fn get_extended_pci(gpu: Gpu, out: &Out<ExtendedPci>) -> Result {
    const CONTROLLER_3D: [u32; 2] = [3, 2];
    let Pci(ShortPci { place, products, .. }, id) = pci(gpu);
    let version = Out::at(out.ptr()).get_at(0)?;
    require(size_in(version) == size_of::<ExtendedPci>())?;
    out.set(ExtendedPci { version, place, products, class: CONTROLLER_3D, id })
}

/// All zeros is what a GPU outside a fabric gives, in the first three versions of the structure.
fn get_no_fabric(out: &Out<u32>) -> Result {
    let version = out.get_at(0)?;
    require((1..=3).contains(&(version >> 24)) && size_in(version) <= 64)?;
    (1..size_in(version) / 4).try_for_each(|at| out.set_at(at, 0))
}

/// A structure's first word has its size below its version.
fn size_in(version: u32) -> usize {
    version as usize & 0xff_ffff
}

/// Those that this thread may use, which leaves out the session's own.
fn get_usable_cpus(words: usize, out: &Out<u64>) -> Result {
    let mut usable = [0_u64; 128];
    // SAFETY: the array is as long as we say.
    let status =
        unsafe { libc::sched_getaffinity(0, size_of_val(&usable), usable.as_mut_ptr().cast()) };
    require(status == 0 && words > 0)?;
    (0..words).try_for_each(|at| out.set_at(at, usable.get(at).copied().unwrap_or(0)))
}
